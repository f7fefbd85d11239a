"""How near the untuned schedule comes to the tuned one, on seeded random shapes or on given ones.

The results file has every candidate's time for each shape, and the model's estimate of it. `refit.py`
fits the model's weights to such files.
"""

import argparse
import contextlib
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import layers
from fgc.compiler import CompileError, parse
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.shapes import checked_sizes
from fgc.compiler.tuning.search import Outcome, Request, Tuner
from fgc.compiler.tuning.space import resolved
from fgc.compiler.tuning.trials import Trial
from fgc.tools.cli import parse_schedule, parse_shape
from report import write_results
from workloads import EXAMPLES, ROWS

PROGRAMS = ("bias_gelu", "swiglu", "residual_rms")
_RANGES = {"M": (16, 16384, 16), "N": (1024, 16384, 256), "K": (512, 8192, 64)}
"""The least, the most and the step of each size. Its logarithm is uniform."""

Cases = dict[str, list[dict[str, int]]]
"""The shapes of each program, by its text."""


def random_shapes(seed: int) -> Iterator[dict[str, int]]:
    rng = random.Random(seed)
    while True:
        yield {
            name: round(math.exp(rng.uniform(math.log(least), math.log(most))) / step) * step
            for name, (least, most, step) in _RANGES.items()
        }


def cases(options: argparse.Namespace) -> Cases:
    found: Cases = {}
    for name in options.rows:
        found.setdefault(ROWS[name].text, []).append(ROWS[name].sizes)
    for layer in itertools.islice(layers.random_layers(options.seed), options.layers):
        found.setdefault(layers.PROGRAMS[layer.program], []).append(layer.sizes)
    names = options.programs or (() if options.rows or options.layers else PROGRAMS)
    texts = [
        (Path(name) if name.endswith(".mlir") else EXAMPLES / f"{name}.mlir").read_text() for name in names
    ]
    for index, text in enumerate(texts):
        drawn = [sizes for _, sizes in zip(range(options.count), random_shapes(options.seed), strict=False)]
        found.setdefault(text, []).extend(options.shape or drawn[index :: len(texts)])
    return found


def _candidate(trial: Trial) -> dict[str, Any]:
    timed = {"fault": trial.fault} if trial.fault else {"microseconds": round(trial.seconds[0] * 1e6, 2)}
    return {"schedules": trial.gemms, **timed, "model_cycles": trial.cycles, "local_bytes": trial.local_bytes}


def record(program: Program, outcome: Outcome) -> dict[str, Any]:
    """Times can be compared within one screening, or within the final. Screenings start with the untuned."""
    untuned, winner = outcome.untuned, outcome.winner
    return {
        "program": program.function.sym_name,
        "sizes": outcome.request.shapes[0],
        "speed": 0 if untuned.fault else min(winner.mean_seconds / untuned.mean_seconds, 1),
        "untuned": _candidate(untuned),
        "tuned": _candidate(winner),
        "screenings": [[_candidate(trial) for trial in trials] for trials in outcome.screenings],
    }


def _line(case: Mapping[str, Any]) -> str:
    untuned, tuned = case["untuned"], case["tuned"]
    pairs = zip(untuned["schedules"], tuned["schedules"], strict=True)
    changes = (
        f"{name} {old[name]}>{new[name]}" for old, new in pairs for name in old if old[name] != new[name]
    )
    faults = [each for screening in case["screenings"] for each in screening if "fault" in each]
    sizes = "x".join(str(case["sizes"][name]) for name in sorted(case["sizes"], key="BGMNK".find))
    return (
        f"{case['program']:<14}{sizes:<20}"
        f"{untuned.get('microseconds', math.nan):8.1f}{tuned['microseconds']:8.1f}  {case['speed']:.3f}  "
        + ", ".join(changes)
        + "".join(f"\n    {each['schedules']} {each['fault']}" for each in faults[:3])
        + f"\n    and {len(faults) - 3} more faults" * (len(faults) > 3)
    )


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the random shapes; fit the model on other seeds than 0")
    add("--count", type=int, default=30, help="how many random shapes the programs share")
    add("--programs", nargs="+", metavar="NAME", help=f"examples or files (default: {' '.join(PROGRAMS)})")
    add("--shape", type=parse_shape, action="append", help="for each program, in place of random shapes")
    add("--rows", nargs="+", choices=ROWS, default=[], metavar="ROW", help="rows of the suite")
    add(
        "--layers", type=int, default=0, metavar="COUNT", help="shapes such as the sweep's, with its programs"
    )
    add("--candidates", type=int, default=16, help="the tilings for each shape (default: %(default)s)")
    add(
        "--share",
        action="store_true",
        help="time each shape on the tilings of the program's other shapes too",
    )
    add("--refine", action="store_true", help="then build and time neighbours of the best, as fgc tune does")
    add("--pin", type=parse_schedule, default={}, help="fields to pin in every candidate")
    add(
        "--schedule",
        type=parse_schedule,
        action="append",
        default=[],
        help="add a candidate with these fields",
    )
    add("--rounds", type=int, default=5, help="of the screening (default: %(default)s)")
    add("--exact", action="store_true", help="build without fast_math")
    add("--jobs", type=int, help="builds at a time (default: one for each core, up to 16)")
    add("-o", "--output", type=Path, default=Path("build/model_check.json"), help="the results file")
    return parser.parse_args()


def _measure(
    program: Program, shapes: list[dict[str, int]], options: argparse.Namespace
) -> Iterator[Outcome]:
    whole = [checked_sizes(program.function, sizes) for sizes in shapes]
    requests = [Request(program.layouts_for(sizes), [sizes]) for sizes in whole]
    gemms = len(resolved(program, requests[0].variant))
    with contextlib.closing(Tuner(program, jobs=options.jobs, shown=False)) as tuner:
        pinned = []
        for request in requests:
            pinned.append([])
            for fields in options.schedule:
                try:
                    pinned[-1].append(resolved(program, request.variant, [fields] * gemms))
                except CompileError as fault:
                    print(f"left out {fields}: {fault.message}", file=sys.stderr)
        built = [
            tuner.prepare(request, options.candidates, also)
            for request, also in zip(requests, pinned, strict=True)
        ]
        tuner.wait()  # so that no build takes the host from a timing
        for request, also in zip(requests, pinned, strict=True):
            shared = [each for schedules in built for each in schedules] * options.share
            yield tuner.tune(request, options.candidates, options.refine, also + shared, (options.rounds, 21))


def main() -> None:
    options, start = _options(), time.perf_counter()
    done: list[dict[str, Any]] = []
    programs: dict[str, str] = {}
    print("program, sizes, untuned and tuned microseconds, speed, and what tuning changed")
    for text, shapes in cases(options).items():
        program = Program(parse(text), fast_math=not options.exact, schedule=options.pin)
        name = program.function.sym_name
        if programs.setdefault(name, text) != text:
            sys.exit(f"error: two of the programs are named @{name}")
        try:
            for outcome in _measure(program, shapes, options) if shapes else ():
                done.append(record(program, outcome))
                mean = statistics.fmean(case["speed"] for case in done)
                settings = {name: value for name, value in vars(options).items() if name != "output"}
                results = {"options": settings, "mean_speed": mean, "programs": programs, "cases": done}
                write_results(options.output, results)
                print(f"{time.perf_counter() - start:4.0f} s  {_line(done[-1])}", flush=True)
        except (CompileError, RuntimeError) as fault:
            print(f"@{name} stopped: {fault}", file=sys.stderr)
    if not done:
        sys.exit("error: nothing was measured")
    speeds = [case["speed"] for case in done]
    mean, least = statistics.fmean(speeds), min(speeds)
    print(f"untuned over tuned speed on {len(done)} shapes: mean {mean:.3f}, least {least:.3f}")


if __name__ == "__main__":
    main()
