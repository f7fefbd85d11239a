"""A kernel that tunes each variant at the first call that wants it."""

import ctypes
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...backends.plan import Variant
from ...dialects.diagnostics import CompileError
from ...dialects.dims import bindings
from ...dialects.types import Element, type_of
from ...runtime.frame import Frame
from ...runtime.kernel import Kernel
from ...runtime.native import NO_VARIANT, Library, load_library
from ..program import Program, aligned, variant_of
from ..tuned import Variants, VariantsOn
from .keeping import tune_missing
from .lookup import Tuning, gpu_name
from .search import Request

_NEAR = 2
"""An entry serves a first call whose sizes are within this factor of its own."""


class TunedOnCall(Kernel):
    """It reads only the sizes and strides of the caller's tensors."""

    def __init__(self, targets: Sequence[Variants], variants_on: VariantsOn, path: Path) -> None:
        """Those of `targets`' shapes that the file has are not tuned again."""
        libraries = [
            load_library(variants.image(variant))
            for variants in targets
            for variant in dict.fromkeys([Variant(), *variants.shaped()])
        ]
        super().__init__(libraries, self._general)
        self._variants_on, self._path = variants_on, path
        self._settled = {
            (variants.program.target.runs_on, variant)
            for variants in targets
            for variant in variants.shaped()
            if variants.schedules(variant)
        }

    @staticmethod
    def _untried(library: Library) -> tuple[Library, int]:
        return library, NO_VARIANT  # so that the general variant is asked for, too

    def _general(self, capability: int, _: int) -> Library | None:
        """What a call on another kind of GPU starts from."""
        variants = self._variants_on(capability)
        return load_library(variants.image(Variant())) if variants else None

    def _serving(self, frame: Frame, capability: int) -> Library:
        key, wanted = (capability, frame.call.wanted), variant_of(frame.call.wanted)
        if (capability, wanted) not in self._settled:
            with self._building:
                if (capability, wanted) not in self._settled and (variants := self._variants_on(capability)):
                    request = self._request(variants.program, frame)
                    self._libraries[key] = self._tuned(variants.program, request, wanted, frame.call.device)
                    self._settled.add((capability, wanted))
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
        wanted = variant_of(frame.call.wanted)
        flipped = wanted.flipped & program.variant_for(sizes, aligned(wanted).flipped).flipped
        return Request(replace(wanted, flipped=flipped), [sizes], frozenset(transposed))

    def _tuned(self, program: Program, request: Request, wanted: Variant, device: int) -> Library:
        try:
            tune_missing(program, [request], self._path, device, _NEAR)
            gemms = Tuning(program, self._path).schedules(wanted, request.shapes, gpu_name(device))
        except (CompileError, RuntimeError, OSError) as fault:
            gemms, reason = (), fault.message if isinstance(fault, CompileError) else fault
            where = f"@{program.function.sym_name} runs untuned at {request.shapes[0]}"
            warnings.warn(f"{where}: {reason}", stacklevel=5)
        shapes = () if wanted == aligned(wanted) else request.shapes  # they decide the tensors' routes
        return load_library(program.image(wanted, gemms, shapes))
