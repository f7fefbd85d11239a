"""Calls whose sizes and layouts are fixed, so that making them again takes only their tensors' addresses."""

import ctypes
import functools
import threading
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from . import graphs
from .frame import Frame
from .kernel import Kernel
from .native import ERRORS, Library, Tensor

ALIGNMENT = 256
"""Of the workspace. Addresses that differ by a multiple of this also take the same variant."""
_LEAST_CALLS_IN_A_GRAPH = 4
_RUNS_BEFORE_A_GRAPH = 2
_MOST_GRAPHS = 8
"""None is replaced, so addresses that keep changing cost a bounded number of captures."""
_MOST_COUNTED = 32


class Placed(NamedTuple):
    """A tensor that starts `offset` bytes after the address with the number `base`."""

    base: int
    offset: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]


class PreparedCalls:
    """Calls that follow each other on one stream, and so share one workspace.

    A caching allocator gives a loop the same addresses again and again. Those get a CUDA graph.
    """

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
        self._device, self._runs, self._graphs = device, Counter[Hashable](), dict[Hashable, graphs.Graph]()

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

    def _launch(self, data: "array[int]", workspace: int, stream: int) -> None:
        self._data[:] = data
        for library, frame in self._calls:
            call = frame.call
            call.workspace, call.stream = workspace, stream
            if status := library.run(frame.call_pointer):
                raise ERRORS[status](call.message.decode())

    def _has_recurred(self, key: Hashable) -> bool:
        if len(self._runs) > _MOST_COUNTED:
            self._runs.clear()
        self._runs[key] += 1
        return self._runs[key] > _RUNS_BEFORE_A_GRAPH

    def _wants_graph(self, key: Hashable) -> bool:
        has_room = len(self._calls) >= _LEAST_CALLS_IN_A_GRAPH and len(self._graphs) < _MOST_GRAPHS
        return key in self._graphs or (has_room and self._has_recurred(key))

    def __call__(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        data = array("Q", map([*addresses, *self._scalars].__getitem__, self._bases))
        key, launch = (data.tobytes(), workspace, stream), functools.partial(self._launch, data, workspace)
        with self._running:
            if not self._wants_graph(key) or graphs.is_capturing(self._device, stream):
                launch(stream)
                return
            if key not in self._graphs:
                self._graphs[key] = graphs.Graph(launch, self._device, stream)
            self._graphs[key].launch()
