"""Calls whose sizes and layouts are fixed, so that making them again takes only their tensors' addresses."""

import ctypes
import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .frame import Frame
from .kernel import Kernel
from .native import ERRORS, Library, Tensor

ALIGNMENT = 256
"""Of the workspace. Addresses that differ by a multiple of this also take the same variant."""


class Placed(NamedTuple):
    """A tensor that starts `offset` bytes after the address with the number `base`."""

    base: int
    offset: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]


class PreparedCalls:
    """Calls that follow each other on one stream, and so share one workspace."""

    def __init__(
        self, calls: Iterable[tuple[Kernel, Sequence[object]]], addresses: Sequence[int], device: int
    ) -> None:
        """Each call has its arguments and then its results, as `Placed` or numbers. Nothing is launched.

        `addresses` stand for those of later runs, and must be aligned like them.
        """
        self._calls: list[tuple[Library, Frame]] = []
        self._scalars: list[int] = []  # their addresses on the host, which are numbered after the others
        self._bases: list[int] = []  # for each argument and result of each call
        for kernel, values in calls:
            frame = kernel._new_frame()
            bases = [self._describe(frame, *each, addresses, device) for each in enumerate(values)]
            if library := kernel._variant_for(frame):
                self._calls.append((library, frame))
                self._bases += bases
        self.workspace_bytes: int = max((frame.call.workspace_needed for _, frame in self._calls), default=0)
        self._data, self._running = self._gathered(), threading.Lock()

    def _describe(self, frame: Frame, index: int, value: object, bases: Sequence[int], device: int) -> int:
        """Gives the number of the value's address."""
        if not isinstance(value, Placed):
            frame.set_scalar(index, value)
            self._scalars.append(frame.tensors[index].data)
            return len(bases) + len(self._scalars) - 1
        frame.set_tensor(index, bases[value.base], device, value.dtype, value.shape, value.strides)
        frame.tensors[index].byte_offset = value.offset
        return value.base

    def _gathered(self) -> memoryview:
        """Moves all the calls' tensors into one array, and gives their `data` fields."""
        described = [each for _, frame in self._calls for each in frame.tensors]
        tensors, first = (Tensor * max(len(described), 1))(*described), 0
        for _, frame in self._calls:
            frame.call.tensors = ctypes.pointer(tensors[first])
            frame.call.workspace_bytes = self.workspace_bytes
            first += frame.call.count
        return memoryview(tensors).cast("B").cast("Q")[:: ctypes.sizeof(Tensor) // 8][:first]

    def __call__(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        data = array("Q", map([*addresses, *self._scalars].__getitem__, self._bases))
        with self._running:
            self._data[:] = data
            for library, frame in self._calls:
                call = frame.call
                call.workspace, call.stream = workspace, stream
                if status := library.run(frame.call_pointer):
                    raise ERRORS[status](call.message.decode())
