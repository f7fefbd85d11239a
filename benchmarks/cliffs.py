"""Times programs against their bare GEMMs plus their other bytes, to find kinds of program that are slow.

The GEMMs are cuBLAS's, in bf16. The bytes are those of the arguments and results beyond such GEMMs' own.
"""

import argparse
import dataclasses
import math
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timing
import torch
from fgc.compiler import compile, parse, run_pipeline
from fgc.compiler.driver.roofline import Work
from fgc.compiler.driver.shapes import LAYER_SIZE, checked_sizes, size_names
from fgc.compiler.inputs import Recipe, recipes
from fgc.compiler.storage import to_storage
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects import epi
from fgc.dialects.core.types import type_of
from fgc.dialects.reference.arguments import shape_of
from fgc.runtime import SlowPathWarning
from fgc.tools.cli import parse_shape
from report import markdown, write_results
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

_BYTES_PER_MICROSECOND = 2.9e6
_DRAWN = 1_000_003
"""A larger tensor repeats this many values."""
_RANDOM_SIZES = {"K": 1024, "B": 2, "C": 2, "P": 512}
_FEATURES = [("pointwise",), ("reduce",), ("contract",), ("pointwise", "reduce", "contract"), ("cut",)]


class Case(NamedTuple):
    name: str
    text: str
    sizes: dict[str, int]

    @staticmethod
    def of(name: str, text: str, given: dict[str, int]) -> "Case":
        function = epi_function(parse(text), None)
        known = {name: size for name, size in given.items() if name in size_names(function)}
        return Case(name, text, checked_sizes(function, known, LAYER_SIZE))


def random_cases(seeds: range) -> list[Case]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from programs import random_program

    texts = {seed: random_program(seed, _FEATURES[seed % len(_FEATURES)]).text for seed in seeds}
    return [Case.of(f"seed {seed}", text, _RANDOM_SIZES) for seed, text in texts.items()]


def argument(recipe: Recipe, device: str = "cuda") -> Any:
    rng, count = np.random.default_rng(0), math.prod(recipe.shape)
    if recipe.on_host:
        return recipe.draw(rng)
    shape, drawn = recipe.shape, min(count, _DRAWN)
    if recipe.element.is_packed:  # two to a byte
        shape, count, drawn = (*shape[:-1], shape[-1] // 2), count // 2, 2 * drawn
    values = to_storage(dataclasses.replace(recipe, shape=(drawn,)).draw(rng))
    repeated = torch.from_numpy(values.view(np.uint8)).to(device).repeat(-(-count // _DRAWN))
    return repeated.view(getattr(torch, values.dtype.name))[:count].view(shape)


def _bare_operands(function: epi.FuncOp, sizes: dict[str, int]) -> list[list[torch.Tensor]]:
    """A, B and the result of each matmul, with any batch folded into M."""
    found = []
    for matmul in function.matmuls:
        *rows, n = shape_of(matmul.type, sizes)[matmul.grouped_axis == "k" :]
        m, k = math.prod(rows), shape_of(type_of(matmul.operands[0]), sizes)[-1]
        shapes = (m, k), (k, n), (m, n)
        found.append([torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes])
    return found


def _program(case: Case, passes: str) -> ModuleOp:
    run_pipeline(module := parse(case.text), passes)
    return module


def in_place(function: epi.FuncOp, args: list[Any]) -> list[Any]:
    """For `out`: a scatter writes to its destination, as its users' would."""
    given = dict[SSAValue, Any](zip(function.body.args, args, strict=True))
    ops = (value.owner for value in function.returned)
    return [given.get(op.operands[0]) if isinstance(op, epi.ScatterOp) else None for op in ops]


def _build(case: Case, fast_math: bool, passes: str) -> None:
    """Fills the disk cache with what a call will build."""
    compile(_program(case, passes), fast_math=fast_math, shapes=[case.sizes])


def measure(case: Case, fast_math: bool, passes: str) -> dict[str, Any]:
    kernel = compile(_program(case, passes), fast_math=fast_math)
    function = epi_function(parse(case.text), None)
    args = [argument(recipe) for recipe in recipes(function, case.sizes)]
    out, gemms = kernel(*args, out=in_place(function, args)), _bare_operands(function, case.sizes)
    graphs = {"fgc": timing.capture([lambda: kernel(*args, out=out)])}
    if gemms:
        graphs["bare"] = timing.capture([lambda: [torch.mm(a, b, out=c) for a, b, c in gemms]])
    times = timing.microseconds(graphs)
    others = max(Work.of(function, case.sizes).bytes - sum(t.nbytes for each in gemms for t in each), 0)
    least = times.get("bare", 0) + others / _BYTES_PER_MICROSECOND
    return case._asdict() | {"launches": kernel.launches, "microseconds": times["fgc"], "least": least}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", nargs=2, action="append", default=[], metavar=("FILE", "SIZES"), help="as M=512,N=1024")
    add("--random", type=int, default=0, metavar="COUNT", help="random programs, with sizes of about 4096")
    add("--seed", type=int, default=0, help="of the first random program")
    add("--passes", default="", help="a pipeline to run on each program first")
    add("--exact", action="store_true", help="build without fast_math")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that build beforehand")
    add("--build-only", action="store_true", help="stop once the builds are cached")
    add("-o", "--output", type=Path, default=Path("build/cliffs.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options = _options()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA GPU")
    cases = [Case.of(Path(f).stem, Path(f).read_text(), parse_shape(sizes)) for f, sizes in options.program]
    cases += random_cases(range(options.seed, options.seed + options.random))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_build, cases, [not options.exact] * len(cases), [options.passes] * len(cases)))
    if options.build_only:
        return
    warnings.simplefilter("ignore", SlowPathWarning)
    done: list[dict[str, Any]] = []
    for case in cases:
        done.append(measure(case, not options.exact, options.passes))
        write_results(options.output, {"cases": done})
    done.sort(key=lambda each: each["least"] / each["microseconds"])
    lines = (
        [name, str(launches), f"{time:.1f}", f"{least:.1f}", f"{least / time:.2f}"]
        for name, _, _, launches, time, least in map(dict.values, done)
    )
    print(markdown(["program", "kernels", "fgc, us", "bare GEMMs and bytes, us", "speed"], lines))


if __name__ == "__main__":
    main()
