"""Fits the named weights of a mainloop's cost model to the timings that `model_check.py` wrote.

It needs no GPU. It prints the fitted weights, to be copied into the model's `Weights`, and how well the old
and the new ones predict the times and choose among the candidates.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fgc.compiler import parse
from fgc.compiler.driver.lowering import gemms_of, selection
from fgc.compiler.driver.program import Program
from fgc.passes.schedule.mainloop import Mainloop
from fgc.passes.schedule.mainloops import MAINLOOPS
from report import markdown

_MODELLED = {each.name: each for each in MAINLOOPS if each.backend == "cutedsl"}
_PULL = 0.03
"""A weight that changes by a factor of e costs as much as one timing that is out by this share."""
_FAR = 1.3
"""A candidate this much slower than its screening's best counts half, since it is never chosen."""
_STEP = 1e-3
_MOST_ITERATIONS = 40


class Screening(NamedTuple):
    """Candidates that were timed in turns. The card's clock drifts, so only their ratios count."""

    microseconds: np.ndarray
    estimators: Sequence[Callable[[Any], float]]

    def estimates(self, weights: Any) -> np.ndarray:
        return np.array([estimate(weights) for estimate in self.estimators])

    def errors(self, weights: Any) -> np.ndarray:
        """The logarithm of each estimate over its time, less their mean."""
        importance = 1 / (1 + np.log(self.microseconds / self.microseconds.min()) / np.log(_FAR))
        errors = np.log(self.estimates(weights) / self.microseconds)
        return (errors - np.average(errors, weights=importance)) * importance

    def speed(self, weights: Any) -> float:
        """That of the model's choice, over that of the fastest candidate."""
        return self.microseconds.min() / self.microseconds[self.estimates(weights).argmin()]


def screenings(path: Path, mainloop: Mainloop) -> Iterator[Screening]:
    """Those of programs with one GEMM. Builds that spill are left out, as `compile` turns them down."""
    results = json.loads(path.read_bytes())
    programs = {
        name: Program(parse(text), fast_math=not results["options"]["exact"])
        for name, text in results["programs"].items()
    }
    for case in results["cases"]:
        program, sizes = programs[case["program"]], case["sizes"]
        gemm, *others = gemms_of(program.general.module)
        select = selection(program.arch, program.backend, program.variant_for(sizes), None, shapes=[sizes])
        request = select.request(gemm, 0)
        for trials in () if others else case["screenings"]:
            timed = [
                (trial["microseconds"], mainloop.checked(gemm, fields, program.target))
                for trial in trials
                if (fields := trial["schedules"][0])["mainloop"] == mainloop.name
                and "microseconds" in trial
                and not trial["local_bytes"]
            ]
            if len(timed) > 1:
                estimators = [mainloop.estimator(request, schedule) for _, schedule in timed]
                yield Screening(np.array([time for time, _ in timed]), estimators)


def fit(start: Any, data: Sequence[Screening]) -> Any:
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


def _quality(weights: Any, data: Sequence[Screening]) -> list[str]:
    errors, speeds = np.concatenate([each.errors(weights) for each in data]), [s.speed(weights) for s in data]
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
            [each for path in paths for each in screenings(path, mainloop)]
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
        [what, str(len(data)), which, *_quality(weights, data)]
        for what, data in (("fitted to", fitted_to), ("held out", held_out))
        for which, weights in (("old", old), ("new", new))
        if data
    )
    header = ["timings", "screenings", "weights", "RMS error", "mean speed of the choice", "least"]
    print(f"\n{markdown(header, lines)}")


if __name__ == "__main__":
    main()
