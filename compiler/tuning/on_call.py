"""A kernel that tunes each variant at the first call that wants it."""

import ctypes
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...backends.variant import Variant
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.dims import bindings
from ...dialects.core.types import Element, type_of
from ...runtime.frame import Frame
from ...runtime.kernel import Kernel
from ...runtime.native import NO_VARIANT, Library, load_library
from ..driver.cache import default_tuning_file
from ..driver.program import Program
from ..driver.recipe import Recipe
from .keeping import tune_missing
from .lookup import Tuning, gpu_name
from .search import Request

_NEAR = 2
"""An entry serves a first call whose sizes are within this factor of its own."""


class TunedOnCall(Kernel):
    """It reads only the sizes and strides of the caller's tensors. Pickles name this class."""

    def __init__(self, recipe: Recipe, path: Path | None) -> None:
        """Those of the recipe's shapes that the file has are not tuned again. No `path` means the cache's."""
        targets = recipe.targets()
        libraries = [
            load_library(variants.image(variant))
            for variants in targets
            for variant in dict.fromkeys([Variant(), *variants.shaped()])
        ]
        super().__init__(libraries, recipe)
        self._recipe, self._path = recipe, path
        self._settled = {
            (variants.program.target.runs_on, each.code)
            for variants in targets
            for each in variants.shaped()
            if variants.schedules(each)
        }

    def __getstate__(self) -> dict[str, Any]:
        settled = sorted(self._settled)  # first, so that each has its library whatever other threads do
        return super().__getstate__() | {"settled": settled, "tuning": self._path and str(self._path)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._recipe, self._path = state["build"], state["tuning"] and Path(state["tuning"])
        self._settled = set(state["settled"])

    @staticmethod
    def _untried(library: Library) -> tuple[Library, int]:
        return library, NO_VARIANT  # so that the general variant is asked for, too

    def _serving(self, frame: Frame, capability: int) -> Library:
        key, wanted = (capability, frame.call.wanted), Variant.from_code(frame.call.wanted)
        if key not in self._settled:
            with self._building:
                if key not in self._settled and (variants := self._recipe.variants_on(capability)):
                    request = self._request(variants.program, frame)
                    self._libraries[key] = self._tuned(variants.program, request, wanted, frame.call.device)
                    self._settled.add(key)
        return self._libraries[key]

    @staticmethod
    def _request(program: Program, frame: Frame) -> Request:
        types = [type_of(argument) for argument in program.function.body.args]
        shapes, transposed = [], set()
        for number, (wanted, tensor) in enumerate(zip(types, frame.tensors, strict=False)):
            shape, strides = (
                list((ctypes.c_int64 * tensor.rank).from_address(address)) if address else []
                for address in (tensor.shape, tensor.strides)
            )
            if wanted.element is Element.f4E2M1FN:
                shape[-1] *= 2
            elif len(strides) > 1 and strides[-2] == 1 != strides[-1]:
                transposed.add(number)
            shapes.append(shape)
        bound = bindings([each.shape for each in types])
        sizes = {name: int(shapes[at.argument][at.axis] / at.scale) for name, at in bound.items()}
        # The tuner's own tensors are unaligned only where their sizes make them so.
        wanted = Variant.from_code(frame.call.wanted)
        layouts = wanted.layouts & program.variant_for(sizes, wanted.aligned.layouts).layouts
        return Request(replace(wanted, layouts=layouts), [sizes], frozenset(transposed))

    def _tuned(self, program: Program, request: Request, wanted: Variant, device: int) -> Library:
        path = self._path or default_tuning_file().absolute()
        try:
            tune_missing(program, [request], path, device, _NEAR)
            gemms = Tuning(program, path).schedules(wanted, request.shapes, gpu_name(device))
        except (CompileError, RuntimeError, OSError) as fault:
            gemms, reason = (), fault.message if isinstance(fault, CompileError) else fault
            where = f"@{program.function.sym_name} runs untuned at {request.shapes[0]}"
            warnings.warn(f"{where}: {reason}", stacklevel=5)
        shapes = () if wanted == wanted.aligned else request.shapes  # they decide the tensors' copy kinds
        return load_library(program.image(wanted, gemms, shapes))
