"""Calls a kernel with each tensor, and the workspace, between guard bands."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...compiler.check import Mismatch
from ...compiler.storage import from_storage, to_storage
from ...dialects import epi
from ...dialects.core.types import type_of
from ...dialects.reference.arguments import shape_of
from ...dialects.reference.types import DTYPES, Array
from ...runtime import DeviceArray, Kernel
from ...runtime.frame import Frame
from ...runtime.frameworks import FRAMEWORKS, Framework

_BAND_BYTES = 1 << 16
_NAN = 0xFF
"""A byte that makes NaN in every float type that has one, so a read of it spoils the results too."""


class _Guarded:
    """A tensor like `array`. An input has its values, and any other starts as NaN."""

    def __init__(self, label: str, array: Array, is_input: bool = False) -> None:
        self.label, self.shape, self.dtype, self._is_input = label, array.shape, array.dtype, is_input
        self._inside = slice(_BAND_BYTES, _BAND_BYTES + array.nbytes)
        self._before = np.full(array.nbytes + 2 * _BAND_BYTES, _NAN, np.uint8)
        if is_input:
            self._before[self._inside] = array.ravel().view(np.uint8)
        self._memory = DeviceArray.from_numpy(self._before)
        self.address = self._memory.address + _BAND_BYTES

    def read(self) -> Array:
        """Raises Mismatch if a kernel wrote where it may not."""
        after = self._memory.numpy()
        changed = after != self._before
        if self._is_input and (count := changed[self._inside].sum()):
            raise Mismatch(f"{self.label} was overwritten in {count} of its bytes")
        changed[self._inside] = False
        if (places := np.flatnonzero(changed)).size:
            raise Mismatch(
                f"the guard bands of {self.label} were overwritten in {places.size} of their bytes, first at "
                f"offset {places[0] - _BAND_BYTES} of its {after[self._inside].size} bytes"
            )
        return after[self._inside].view(self.dtype).reshape(self.shape)


class _GuardedTensors(Framework):
    def __init__(self) -> None:
        self.workspaces: list[_Guarded] = []

    def describe(self, frame: Frame, index: int, tensor: _Guarded) -> None:
        frame.set_tensor(index, tensor.address, 0, tensor.dtype.name, tensor.shape, None)

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        self.workspaces.append(memory := _Guarded("the workspace", np.empty(size, np.uint8)))
        return memory, memory.address


def guarded_call(
    kernel: Kernel, function: epi.FuncOp, sizes: Mapping[str, int], args: Sequence[Any]
) -> list[Array]:
    """On the first GPU. It takes and gives the interpreter's arrays. Raises Mismatch at a stray write."""
    framework = FRAMEWORKS[_Guarded] = _GuardedTensors()
    inputs = [
        _Guarded(f"argument {number}", to_storage(arg), is_input=True) if isinstance(arg, np.ndarray) else arg
        for number, arg in enumerate(args)
    ]
    types = [type_of(value) for value in function.returned]
    outputs = [
        _Guarded(f"result {number}", to_storage(np.empty(shape_of(each, sizes), DTYPES[each.element])))
        for number, each in enumerate(types)
    ]
    kernel(*inputs, out=outputs)
    for tensor in (*inputs, *framework.workspaces):
        if isinstance(tensor, _Guarded):
            tensor.read()
    return [from_storage(output.read(), each.element) for output, each in zip(outputs, types, strict=True)]
