"""Fits the named weights of a mainloop's cost model to the timings that `model_check.py` wrote.

It needs no GPU. It prints the fitted weights, to be copied into the model's `Weights`, and how well the old
and the new ones predict the times and choose among the candidates.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fgc.backends.schedule import Schedule
from fgc.backends.variant import Fields, Variant, frozen
from fgc.compiler import parse
from fgc.compiler.driver.program import Program
from fgc.passes.schedule.estimate import Estimates
from fgc.passes.schedule.mainloop import Mainloop, Request
from fgc.passes.schedule.mainloops import MAINLOOPS
from fgc.passes.schedule.problem import Shape
from fgc.passes.schedule.select_schedule import options_for
from report import markdown

_MODELLED = {each.name: each for each in MAINLOOPS if each.backend == "cutedsl" and each.name != "none"}
_PULL = 0.1
"""A weight that changes by a factor of e costs as much as one timing that is out by this share."""
_FAR = 1.3
"""A candidate this much slower than its screening's best counts half, since it is never chosen."""
_CYCLES_PER_MICROSECOND = 1755
_DRIFT_SHARE = 0.75
"""How much of an error that all of a screening's candidates share is put down to the clock."""
_STEP = 1e-3
_MOST_ITERATIONS = 40


@dataclasses.dataclass(frozen=True)
class Timings:
    """One program's. The card's clock drifts, so only ratios among candidates timed in turns count.

    `microseconds` has a row for each schedule and a column for each such screening, with NaN for none.
    """

    mainloop: Mainloop
    request: Request
    schedules: Sequence[Schedule]
    shapes: Sequence[Shape]
    microseconds: np.ndarray

    def estimates(self, weights: Any) -> np.ndarray:
        estimates = [self.mainloop.estimate(self.request, each, weights) for each in self.schedules]
        return np.where(np.isnan(self.microseconds), np.nan, Estimates(estimates).cycles(self.shapes))

    def errors(self, weights: Any) -> np.ndarray:
        """The logarithm of each estimate over its time, less their screening's mean."""
        importance = 1 / (1 + np.log(self.microseconds / np.nanmin(self.microseconds, 0)) / np.log(_FAR))
        errors = np.log(self.estimates(weights) / (self.microseconds * _CYCLES_PER_MICROSECOND))
        errors -= _DRIFT_SHARE * np.nansum(errors * importance, 0) / np.nansum(importance, 0)
        return (errors * importance)[~np.isnan(self.microseconds)]

    def speeds(self, weights: Any) -> np.ndarray:
        """In each screening, that of the model's choice over that of the fastest candidate."""
        chosen = np.nanargmin(self.estimates(weights), 0)
        return np.nanmin(self.microseconds, 0) / self.microseconds[chosen, np.arange(len(chosen))]


def timings(path: Path, mainloop: Mainloop) -> Iterator[Timings]:
    """Those of programs with one GEMM. It leaves out builds that `compile` turns down.

    Those spill, or have no room to move every tensor through shared memory.
    """
    results = json.loads(path.read_bytes())
    for name, text in results["programs"].items():
        program = Program(
            parse(text), fast_math=not results["options"]["exact"], schedule={"mainloop": mainloop.name}
        )
        gemm, *others = program.general.gemms
        screenings = [
            (case["sizes"], times)
            for case in results["cases"]
            for trials in (case["screenings"] if case["program"] == name else ())
            if len(times := dict(_timed(trials, mainloop))) > 1
        ]
        if others or not screenings:
            continue
        request = program.selection(Variant(), [sizes for sizes, _ in screenings]).request(gemm, 0)
        every = list(dict.fromkeys(fields for _, times in screenings for fields in times))
        staged = [
            len(options_for(dataclasses.replace(request, pinned=dict(each)))[0].copy_kinds) for each in every
        ]
        every = [fields for fields, count in zip(every, staged, strict=True) if count == max(staged)]
        table = np.array([[times.get(fields, np.nan) for _, times in screenings] for fields in every])
        schedules = [mainloop.checked(gemm, dict(fields), program.target) for fields in every]
        yield Timings(mainloop, request, schedules, request.shapes, table)


def _timed(trials: Sequence[Any], mainloop: Mainloop) -> Iterator[tuple[Fields, float]]:
    for trial in trials:
        fields = trial["schedules"][0]
        if fields["mainloop"] == mainloop.name and "microseconds" in trial and not trial["local_bytes"]:
            yield frozen(fields), trial["microseconds"]


def fit(start: Any, data: Sequence[Timings]) -> Any:
    """Levenberg-Marquardt on the weights' logarithms. One that the data says nothing about stays as it is."""
    names, values = zip(*dataclasses.asdict(start).items(), strict=True)

    def weights(changes: np.ndarray) -> Any:
        return dataclasses.replace(
            start, **dict(zip(names, (values * np.exp(changes)).tolist(), strict=True))
        )

    def residuals(changes: np.ndarray) -> np.ndarray:
        tried = weights(changes)
        return np.concatenate([*(each.errors(tried) for each in data), _PULL * changes])

    identity, changes, damping = np.eye(len(names)), np.zeros(len(names)), 1e-2
    for _ in range(_MOST_ITERATIONS):
        now = residuals(changes)
        slopes = np.stack([(residuals(changes + _STEP * unit) - now) / _STEP for unit in identity], axis=1)
        while damping < 1e3:
            step = np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now).clip(-0.5, 0.5)
            if np.linalg.norm(residuals(changes + step)) < 0.9995 * np.linalg.norm(now):
                changes, damping = changes + step, damping / 4
                break
            damping *= 4
        else:
            break
    return weights(changes)


def _quality(weights: Any, data: Sequence[Timings]) -> list[str]:
    errors, speeds = (
        np.concatenate([each.errors(weights) for each in data]),
        np.concatenate([each.speeds(weights) for each in data]),
    )
    return [f"{each:.3f}" for each in (np.sqrt(np.mean(errors**2)), np.mean(speeds), min(speeds))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files from model_check.py, to fit to")
    parser.add_argument("--check", type=Path, nargs="+", default=[], help="further ones, only to report on")
    parser.add_argument("--mainloop", choices=_MODELLED, default="wgmma")
    options = parser.parse_args(arguments)
    mainloop = _MODELLED[options.mainloop]
    try:
        fitted_to, held_out = (
            [each for path in paths for each in timings(path, mainloop)]
            for paths in (options.results, options.check)
        )
    except OSError as fault:
        sys.exit(f"error: cannot read {fault.filename}: {fault.strerror}")
    except (ValueError, KeyError) as fault:
        sys.exit(f"error: a file is not as model_check.py writes it: {fault!r}")
    if not fitted_to:
        sys.exit(f"error: no shape has two timings with mainloop={mainloop.name}")

    old, new = mainloop.weights, fit(mainloop.weights, fitted_to)
    for name, value in dataclasses.asdict(new).items():
        print(f"    {name}: float = {float(f'{value:.3g}'):g}  # was {getattr(old, name):g}")
    lines = (
        [what, str(sum(len(each.shapes) for each in data)), which, *_quality(weights, data)]
        for what, data in (("fitted to", fitted_to), ("held out", held_out))
        for which, weights in (("old", old), ("new", new))
        if data
    )
    header = ["timings", "screenings", "weights", "RMS error", "mean speed of the choice", "least"]
    print(f"\n{markdown(header, lines)}")


if __name__ == "__main__":
    main()
