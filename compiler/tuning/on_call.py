"""A kernel that tunes at a call whose sizes are far from any that its tuning file has."""

import ctypes
import warnings
from pathlib import Path
from typing import Any

from ...backends.variant import Variant, aligned, unpack_layouts
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.types import type_of
from ...runtime.frame import Frame
from ...runtime.kernel import Kernel
from ...runtime.native import Library
from ..driver.cache import default_tuning_file
from ..driver.libraries import libraries_of
from ..driver.program import Program
from ..driver.recipe import Recipe
from ..driver.variants import Variants
from .keeping import tune_missing
from .lookup import REACH, gpu_name
from .search import Request


class TunedOnCall(Kernel):
    """It reads only the sizes and strides of the caller's tensors. Pickles name this class."""

    def __init__(self, recipe: Recipe, path: Path | None) -> None:
        """No `path` means the cache's tuning file."""
        super().__init__(libraries_of(recipe.targets()), recipe)
        self._adopt(recipe, path)

    def _adopt(self, recipe: Recipe, path: Path | None) -> None:
        self._recipe, self._path = recipe, path
        self._searched: set[tuple[int, Variant]] = set()  # the untuned variants whose calls have been tuned
        self._from_file: dict[int, Variants] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"tuning": self._path and str(self._path)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(state["build"], state["tuning"] and Path(state["tuning"]))

    def _built_for(self, capability: int, frame: Frame) -> Library | None:
        """It searches once at most for the calls of each untuned variant, so that a range of M ends."""
        if not (variants := self._recipe.variants_on(capability)):
            return None
        program, call = variants.program, frame.wanted()
        layouts, device = unpack_layouts(call.layouts), frame.call.device
        untuned = variants.untuned(call.sizes, layouts)
        if (capability, untuned) not in self._searched:
            self._searched.add((capability, untuned))
            self._tune(program, self._request(program, frame), device)
        known = self._from_file.get(capability, variants)
        return self._recipe.library(program, known.for_call(call.sizes, layouts, gpu_name(device)))

    def _tune(self, program: Program, request: Request, device: int) -> None:
        path = self._path or default_tuning_file().absolute()
        try:
            tune_missing(program, [request], path, device, REACH)
            self._from_file[program.target.runs_on] = Variants(program, [], path)
        except (CompileError, RuntimeError, OSError) as fault:
            reason = fault.message if isinstance(fault, CompileError) else fault
            where = f"@{program.function.sym_name} runs untuned at {request.shapes[0]}"
            warnings.warn(f"{where}: {reason}", stacklevel=6)

    @staticmethod
    def _request(program: Program, frame: Frame) -> Request:
        transposed, call = set[int](), frame.wanted()
        for number, (argument, tensor) in enumerate(
            zip(program.function.body.args, frame.tensors, strict=False)
        ):
            strides = (
                list((ctypes.c_int64 * tensor.rank).from_address(tensor.strides)) if tensor.strides else []
            )
            packed = type_of(argument).element.is_packed
            if not packed and len(strides) > 1 and strides[-2] == 1 != strides[-1]:
                transposed.add(number)
        # The tuner's own tensors are unaligned only where their sizes make them so.
        layouts = unpack_layouts(call.layouts)
        layouts &= aligned(layouts) | program.layouts_for(call.sizes)
        return Request(layouts, [call.sizes], frozenset(transposed))
