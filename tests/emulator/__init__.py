"""Runs the default backend's kernels on the CPU, from the real native entry down to their inline PTX.

It finds wrong values, accesses out of bounds, deadlocks, and stages that are read early or reused too soon.
A warp's lanes run in lockstep and fences do nothing, so it cannot find a missing `sync_warp` or fence. It
knows nothing of ptxas, or of speed.
"""

import ctypes
import warnings
from dataclasses import replace

import mock_cuda
import numpy as np
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.storage import from_storage, to_storage
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects.core.types import type_of
from fgc.runtime import Kernel, SlowPathWarning
from fgc.runtime.native import load_library

from .machine import Fault, Gpu, Memory
from .tracing import warp_function

__all__ = ["Emulated", "Fault", "on_device"]

_DEVICES = {"sm_90a": 0, "sm_80": 2}
"""Those of the mock driver."""
_HOSTED_AS = {"sm_100a": "sm_90a"}
"""The mock has no such device, and the host does the same for both."""
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(mock_cuda.Launched))


def on_device(array, padding=0, transposed=False):
    """A copy in the mock's memory, with `padding` elements after each row, or with its columns contiguous."""
    if not isinstance(array, np.ndarray):
        return array
    stored = to_storage(array)
    if not stored.ndim:
        copy = mock_cuda.empty((), stored.dtype.name)
    elif transposed and stored.ndim > 1:
        return on_device(stored.swapaxes(-1, -2), padding).swapaxes(-1, -2)
    else:
        *leading, columns = stored.shape
        copy = mock_cuda.empty((*leading, columns + padding), stored.dtype.name)[..., :columns]
    copy[...] = stored
    return copy


class Emulated:
    """One variant of a program, on a GPU with few SMs, so that each CTA takes several tiles.

    `options` are those of `lower`. `edit` changes the plan, whose kernels may also use `scratch`.
    """

    def __init__(self, module, multiprocessors=4, edit=lambda plan: plan, scratch=(), **options):
        self.module, self.multiprocessors, self.options = module, multiprocessors, options
        self.plan = plan = edit(lower(module, **options).plan)
        self.scratch = list(scratch)
        self.sources = [launch.source for launch in plan.launches]
        numbered = tuple(replace(launch, source=str(i)) for i, launch in enumerate(plan.launches))
        self.hosted = replace(plan, launches=numbered, arch=_HOSTED_AS.get(plan.arch, plan.arch))
        self.kernel = Kernel([load_library(mock_cuda.image(self.hosted))])

    def __call__(self, *tensors, out=None, seed=0, allowed=None):
        """Takes and gives tensors in the mock's memory. Of `out`, it may touch only the `allowed` parts."""
        driver, device, faults = mock_cuda.driver(), _DEVICES[self.hosted.arch], []
        arrays = [each for each in (*tensors, *(out or ())) if isinstance(each, np.ndarray)]
        for array in arrays:
            array.gpu = device
        if allowed is not None:
            arrays = [*(each for each in arrays if not any(each is result for result in out)), *allowed]

        @_Callback
        def run_kernel(launched):
            try:
                memory = Memory.of_host(mock_cuda.framework.allocated + arrays + self.scratch)
                function = warp_function(self.sources[int(launched[0].name)], self.plan.arch)
                with np.errstate(all="ignore"):
                    Gpu(launched[0], memory, seed).run(function)
            except Exception as fault:  # it cannot pass through C
                faults.append(fault)
            return 0

        hook = ctypes.c_void_p.in_dll(driver.library, "run_kernel")
        hook.value, mock_cuda.framework.allocated = ctypes.cast(run_kernel, ctypes.c_void_p).value, []
        try:
            with driver.inside(mock_cuda.green(self.multiprocessors, device)), warnings.catch_warnings():
                warnings.simplefilter("ignore", SlowPathWarning)
                results = self.kernel(*tensors, out=out)
        finally:
            hook.value, self.launched = None, driver.take()
        if faults:
            raise faults[0]
        return list(results) if isinstance(results, tuple) else [results]

    def checked(self, args, program=None, seed=0, **layout):
        """The results for the interpreter's arguments, which are checked against `program` or the module."""
        program = program or self.module
        stored = self(*(on_device(arg, **layout) for arg in args), seed=seed)
        types = map(type_of, epi_function(program, None).returned)
        results = [from_storage(np.asarray(x), held.element) for x, held in zip(stored, types, strict=True)]
        check(program, args, results, fast_math=self.options.get("fast_math", False))
        return results
