"""`fgc run`: build a program, run it on random inputs, and check every element of the results."""

import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..compiler import CompileError, interpret
from ..compiler.check import Mismatch, check
from ..compiler.driver.cubins import local_bytes, spill_report
from ..compiler.driver.explain import sizes_text
from ..compiler.driver.program import Program
from ..compiler.driver.roofline import Work
from ..compiler.driver.shapes import largest_tensor
from ..compiler.driver.variants import variants_of
from ..compiler.inputs import random_inputs
from ..compiler.storage import from_storage, to_storage
from ..dialects import epi
from ..dialects.core.ops import counted
from ..dialects.core.types import type_of
from ..runtime import DeviceArray, Kernel, device
from ..runtime.native import load_library

_CHECKER_BYTES = 128
"""Roughly what the checker holds for each element of the largest tensor."""
_MOST_MULTIPLICATIONS = 2**42
_MOST_INTERPRETED_ELEMENTS = 2**26
_ROUNDS, _CALLS = 9, 10


def run(module: ModuleOp, sizes: Mapping[str, int], **options: Any) -> None:
    """`options` are those of `variants_of`."""
    variants = variants_of(module, [], **options)
    program = variants.program
    function, entry, arch, fast_math = program.epi_function, program.entry, program.arch, program.fast_math
    obstacle = _obstacle(program)
    _refuse_absurd(function, sizes, interpreted=obstacle is not None)
    shown, variant = sizes_text(sizes), variants.for_contiguous(sizes)

    start = time.perf_counter()
    image = program.image(variant)
    kernel, spilled = Kernel([load_library(image)]), local_bytes(image)
    built = f"built for {arch} by {program.backend} in {time.perf_counter() - start:.1f} s"
    print(f"@{function.sym_name}: {built}" + f"; it {spill_report(spilled)}" * bool(spilled))
    if program.why_not_tcgen05:
        print(f"note: it has no tcgen05 kernels, because {program.why_not_tcgen05}")
    args = random_inputs(module, sizes, entry=entry)

    def verify(results: Any, what: str) -> None:
        try:
            check(module, args, results, entry=entry, fast_math=fast_math)
        except Mismatch as fault:
            raise RuntimeError(f"{what} is wrong{shown and f' at {shown}'}: {fault}") from None
        print(f"checked {what}{shown and f' at {shown}'}: every element is right")

    if obstacle:
        print(f"the kernel was NOT launched: {obstacle}")
        lowered = program.lower_checked(variant)
        verify(interpret(lowered.module, *args, entry=entry), "the lowered IR in the interpreter")
        return

    inputs = upload(args)
    results = kernel(*inputs)
    outputs = results if isinstance(results, tuple) else (results,)
    verify(download(outputs, function), f"the kernel on {device.device_name(0)}")
    seconds = _seconds_per_call(kernel, inputs, outputs)
    print(f"{seconds * 1e6:.1f} us a call, in {counted(kernel.launches, 'kernel')}")


def upload(args: Sequence[Any]) -> list[Any]:
    """The interpreter's arguments as a kernel's."""
    return [DeviceArray.from_numpy(to_storage(arg)) if isinstance(arg, np.ndarray) else arg for arg in args]


def download(outputs: Sequence[DeviceArray], function: epi.FuncOp) -> list[Any]:
    """A kernel's results as the interpreter's."""
    pairs = zip(outputs, function.returned, strict=True)
    return [from_storage(array.numpy(), type_of(value).element) for array, value in pairs]


def _obstacle(program: Program) -> str | None:
    """Why this machine cannot launch the kernel."""
    if not device.device_count():
        return "this machine has no CUDA GPU"
    if (found := device.device_capability(0)) != program.target.runs_on:
        return f"it needs {program.arch}, and {device.device_name(0)} is sm_{found}"
    return None


def _refuse_absurd(function: epi.FuncOp, sizes: Mapping[str, int], interpreted: bool) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = min(memory // _CHECKER_BYTES, _MOST_INTERPRETED_ELEMENTS if interpreted else math.inf)
    elements = max([largest_tensor(function, sizes), *sizes.values()])
    if elements > limit:
        raise CompileError(
            f"these sizes are too large to check here: a tensor has {elements:,} elements, "
            f"and the limit is {limit:,}"
        )
    multiplications = Work.of(function, sizes).operations // 2
    if multiplications > _MOST_MULTIPLICATIONS:
        raise CompileError(
            f"these sizes are too large to check here: they take {multiplications:,} multiplications, "
            f"and the limit is {_MOST_MULTIPLICATIONS:,}"
        )


def _seconds_per_call(kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[DeviceArray]) -> float:
    """Calls are replayed from a CUDA graph, so the time is the GPU's alone."""

    def calls(stream: int) -> None:
        for _ in range(_CALLS):
            kernel(*inputs, out=outputs, stream=stream)

    return statistics.median(device.replay_seconds([calls], 0, _ROUNDS)[0]) / _CALLS
