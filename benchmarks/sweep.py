"""Times plain GEMMs on seeded random layer shapes, called as a user would, against cuBLAS or `_grouped_mm`.

Each form has one kernel, from `compile(text, fast_math=True)`, with no `shapes`, pins or tuning.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import timing
import torch
from fgc.compiler import compile, parse
from fgc.compiler.driver.variants import Variants, variants_of
from fgc.passes.schedule.mainloops import scheduled_mainloop
from fgc.runtime import Kernel
from layers import PROGRAMS, Layer, random_layers
from report import sweep_table, write_results

_TOLERANCE = 2**-6
"""Of an element's size plus the deviation of all. Both sides round to bf16."""


@functools.cache
def _kernel(program: str) -> Kernel:
    return compile(PROGRAMS[program], fast_math=True)


@functools.cache
def _variants(program: str) -> Variants:
    return variants_of(parse(PROGRAMS[program]), [], fast_math=True)


def _build(layer: Layer) -> str:
    """Fills the disk cache with what a call will build, and describes its schedule."""
    variants = _variants(layer.program)
    variant = variants.for_contiguous(layer.sizes)
    for each in (variants.general, variant):
        variants.program.image(each)
    (gemm,) = variants.program.lower_checked(variant).gemms
    mainloop, schedule = scheduled_mainloop(gemm, "sweep")
    return mainloop.describe(gemm, schedule)


def measure(layer: Layer) -> dict[str, float]:
    """Raises RuntimeError if any element differs from the peer's by more than rounding."""
    kernel, args = _kernel(layer.program), layer.arguments("cuda")
    out = layer.output(args)
    wanted = layer.peer(args, torch.empty_like(out))().float()
    error = (kernel(*args, out=out) - wanted).abs_()
    if wrong := int((~(error <= _TOLERANCE * (wanted.abs() + wanted.std()))).sum()):
        raise RuntimeError(f"{wrong} elements are wrong for {layer}")
    del wanted, error
    copies = timing.rotated(args)
    calls = {
        "fgc": [functools.partial(kernel, *each, out=out) for each in copies],
        "peer": [layer.peer(each, out) for each in copies],
    }
    return timing.microseconds({name: timing.capture(each) for name, each in calls.items()})


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the shapes; fit the cost model on other seeds than 0")
    add("--count", type=int, default=120, help="how many shapes (default: %(default)s)")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that build beforehand")
    add("--build-only", action="store_true", help="stop once the builds are cached")
    add("-o", "--output", type=Path, default=Path("build/sweep.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options, start = _options(), time.perf_counter()
    if not torch.cuda.is_available():
        sys.exit("error: the sweep needs a CUDA GPU")
    layers = list(itertools.islice(random_layers(options.seed), options.count))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        schedules = list(pool.map(_build, layers))
    print(f"built after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    cases: list[dict[str, Any]] = []
    for layer, schedule in () if options.build_only else zip(layers, schedules, strict=True):
        times = {name: round(each, 2) for name, each in measure(layer).items()}
        described = {"model": layer.model, "form": layer.form, "program": layer.program, "sizes": layer.sizes}
        cases.append(described | {"schedule": schedule, "microseconds": times})
        write_results(options.output, {"seed": options.seed, "cases": cases})
    print(sweep_table(cases) if cases else "")


if __name__ == "__main__":
    main()
