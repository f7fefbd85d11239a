"""A kernel that tunes each variant at the first call that wants it."""

import ctypes
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from ...backends.plan import Variant
from ...backends.size_class import SIZE_CLASSES
from ...dialects.diagnostics import CompileError
from ...dialects.dims import bindings
from ...dialects.types import Element, type_of
from ...runtime.frame import Frame
from ...runtime.kernel import Kernel
from ...runtime.native import Library, load_library, variant_code, variant_parts
from ..program import Program
from .keeping import tune_missing
from .lookup import Tuning, gpu_name
from .search import Request

_NEAR = 2
"""An entry serves a first call whose sizes are within this factor of its own."""
_NO_VARIANT = -2


class TunedOnCall(Kernel):
    """It reads only the sizes and strides of the caller's tensors."""

    def __init__(
        self, libraries: Sequence[Library], tuned: Collection[Variant], program: Program, path: Path
    ) -> None:
        super().__init__(libraries)
        self._program, self._path = program, path
        self._settled = {variant_code(SIZE_CLASSES.index(each.size_class), each.flipped) for each in tuned}
        self._last = libraries[0], _NO_VARIANT  # so that the general variant is asked for, too

    def _serving(self, frame: Frame) -> Library:
        wanted = frame.call.wanted
        if wanted not in self._settled:
            with self._building:
                if wanted not in self._settled:
                    self._libraries[wanted] = self._tuned(self._request(frame), frame.call.device)
                    self._settled.add(wanted)
        return self._libraries[wanted]

    def _request(self, frame: Frame) -> Request:
        types = [type_of(argument) for argument in self._program.function.body.args]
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
        index, flipped = variant_parts(frame.call.wanted)
        return Request(Variant(SIZE_CLASSES[index], flipped), [sizes], frozenset(transposed))

    def _tuned(self, request: Request, device: int) -> Library:
        program = self._program
        try:
            tune_missing(program, [request], self._path, device, _NEAR)
            gemms = Tuning(program, self._path).schedules(request.variant, request.shapes, gpu_name(device))
        except (CompileError, RuntimeError, OSError) as fault:
            gemms, reason = (), fault.message if isinstance(fault, CompileError) else fault
            where = f"@{program.function.sym_name} runs untuned at {request.shapes[0]}"
            warnings.warn(f"{where}: {reason}", stacklevel=5)
        return load_library(program.image(request.variant, gemms))
