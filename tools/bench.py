"""`fgc bench`: time a program, and say how far that is from what the GPU could do."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..compiler.driver.cubins import local_bytes, spill_report
from ..compiler.driver.explain import sizes_text
from ..compiler.driver.roofline import Work
from ..compiler.driver.variants import variants_of
from ..compiler.tuning.search import FINAL_ROUNDS
from ..compiler.tuning.space import as_built
from ..compiler.tuning.trials import Bench, Trial
from ..dialects.core.ops import counted
from ..runtime.native import load_library
from .tune import schedules_text


def bench(module: ModuleOp, shapes: Sequence[Mapping[str, int]], **options: Any) -> None:
    """The kernel is the one that a call with each of `shapes` gets."""
    variants = variants_of(module, [], **options)
    program, wanted = variants.program, list(map(variants.for_contiguous, shapes))
    name = f"@{program.function.sym_name}"
    with contextlib.closing(Bench(program, shown=False)) as runner:
        for sizes, variant in zip(shapes, wanted, strict=True):
            tuned, trial = variant.tuned, Trial(as_built(program, variant), image=program.image(variant))
            runner.check_exactly([trial], sizes, frozenset())
            runner.time([trial], [sizes], frozenset(), FINAL_ROUNDS)
            where = f"{name}{f' at {sizes_text(sizes)}' * bool(sizes)} on {runner.gpu.name}"
            if trial.fault:
                raise RuntimeError(f"{where} {trial.fault}")
            for warning in runner.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            work, seconds = Work.of(program.epi_function, sizes), trial.mean_seconds
            least, bound = work.least_seconds(runner.gpu)
            kernels = counted(load_library(trial.image).launches, "kernel")
            lines = {
                "time": f"{seconds * 1e6:.1f} us a call, in {kernels}",
                "compute": f"{work.operations / seconds / 1e12:.1f} TFLOP/s",
                "bandwidth": f"{work.bytes / seconds / 1e9:.0f} GB/s",
                "roofline": f"{least / seconds:.0%} of its speed; {bound} would allow {least * 1e6:.1f} us",
                "schedule": f"{schedules_text(trial.gemms) or 'none'} ({'tuned' if tuned else 'untuned'})",
                "registers": spill_report(local_bytes(trial.image)),
                "target": f"{program.arch}, by {program.backend}",
            }
            print(where, *(f"  {label:<11}{text}" for label, text in lines.items()), sep="\n", flush=True)
