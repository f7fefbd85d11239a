"""CUDA graphs, through cuda-python."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .contexts import on
from .driver import bindings, cuda


def _relaxed_mode() -> Any:
    return bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Otherwise, making or destroying a graph would invalidate a capture that the caller has begun."""
    before = cuda("cuThreadExchangeStreamCaptureMode", _relaxed_mode())
    try:
        yield
    finally:
        cuda("cuThreadExchangeStreamCaptureMode", before)


def instantiated(work: Callable[[int], object], stream: Any) -> Any:
    """Captures what `work` queues on the stream, and runs none of it. The caller destroys the result."""
    cuda("cuStreamBeginCapture", stream, _relaxed_mode())
    try:
        work(int(stream))
    finally:
        graph = cuda("cuStreamEndCapture", stream)
    try:
        return cuda("cuGraphInstantiate", graph, 0)
    finally:
        cuda("cuGraphDestroy", graph)


def is_capturing(device: int, stream: int) -> bool:
    with on(device, stream):
        return bool(cuda("cuStreamIsCapturing", bindings().CUstream(stream)))


def _destroy(executable: Any) -> None:
    """The driver lets its pending launches finish."""
    with _beside_captures():
        cuda("cuGraphExecDestroy", executable)


class Graph:
    """What `work` queues on the stream that it is given, for launches on `stream`."""

    def __init__(self, work: Callable[[int], object], device: int, stream: int) -> None:
        self._device, self._stream = device, stream
        with on(device, stream), _beside_captures():
            # A default stream cannot be captured.
            own = cuda("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
            try:
                self._executable = instantiated(work, own)
            finally:
                cuda("cuStreamDestroy", own)
        weakref.finalize(self, _destroy, self._executable).atexit = False

    def launch(self) -> None:
        with on(self._device, self._stream):
            cuda("cuGraphLaunch", self._executable, bindings().CUstream(self._stream))
