"""Devices, memory and events through cuda-bindings, for callers that have no framework."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import dlpack
from .elements import BY_DTYPE, numpy_dtype
from .native import CUDA


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

    return driver


def _cuda(function: str, *arguments: object) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results[0] if results else None


def device_count() -> int:
    """0 where there is no driver, too."""
    try:
        _cuda("cuInit", 0)
    except (RuntimeError, OSError):
        return 0
    return _cuda("cuDeviceGetCount")


@functools.cache
def _handle(device: int) -> Any:
    _cuda("cuInit", 0)
    return _cuda("cuDeviceGet", device)


@functools.cache
def _primary_context(device: int) -> Any:
    return _cuda("cuDevicePrimaryCtxRetain", _handle(device))


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    _cuda("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _cuda("cuCtxPopCurrent")


@contextlib.contextmanager
def _event() -> Iterator[Any]:
    event = _cuda("cuEventCreate", 0)
    try:
        yield event
    finally:
        _cuda("cuEventDestroy", event)


def device_name(device: int) -> str:
    return _cuda("cuDeviceGetName", 256, _handle(device)).partition(b"\0")[0].decode()


def device_attribute(device: int, name: str) -> int:
    """`name` is the driver's, after `CU_DEVICE_ATTRIBUTE_`."""
    attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _cuda("cuDeviceGetAttribute", attribute, _handle(device))


def device_capability(device: int) -> int:
    """As 10 * major + minor."""
    major, minor = (device_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def synchronize(device: int, stream: int) -> None:
    with _on(device):
        _cuda("cuStreamSynchronize", _driver().CUstream(stream))


def write(device: int, address: int, array: Any) -> None:
    """Copies a contiguous NumPy array to the device, in the default stream."""
    if array.nbytes:
        with _on(device):
            _cuda("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)


def read(device: int, address: int, array: Any) -> None:
    """Fills a contiguous NumPy array, once the device has finished its work."""
    with _on(device):
        _cuda("cuCtxSynchronize")
        if array.nbytes:
            _cuda("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)


def fill(device: int, address: int, byte: int, count: int) -> None:
    if count:
        with _on(device):
            _cuda("cuMemsetD8", address, byte, count)


def replay_seconds(works: Sequence[Callable[[int], object]], device: int, rounds: int) -> list[list[float]]:
    """Captures what each work queues on the stream that it is given, and gives each one's time in each round.

    The order rotates from round to round. All is queued before any wait, so that the device never idles.
    """
    relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with _on(device), contextlib.ExitStack() as cleanup:
        stream = _cuda("cuStreamCreate", 0)
        cleanup.callback(_cuda, "cuStreamDestroy", stream)
        replays = []
        for work in works:
            _cuda("cuStreamBeginCapture", stream, relaxed)
            try:
                work(int(stream))
            finally:
                graph = _cuda("cuStreamEndCapture", stream)
            cleanup.callback(_cuda, "cuGraphDestroy", graph)
            replays.append(_cuda("cuGraphInstantiate", graph, 0))
            cleanup.callback(_cuda, "cuGraphExecDestroy", replays[-1])
        order = [(turn + i) % len(works) for turn in range(rounds) for i in range(len(works))]
        events = [cleanup.enter_context(_event()) for _ in range(len(order) + 1)]
        for replay in replays:  # the first replay also uploads the graph
            _cuda("cuGraphLaunch", replay, stream)
        _cuda("cuEventRecord", events[0], stream)
        for index, end in zip(order, events[1:], strict=True):
            _cuda("cuGraphLaunch", replays[index], stream)
            _cuda("cuEventRecord", end, stream)
        _cuda("cuEventSynchronize", events[-1])
        times: list[list[float]] = [[] for _ in works]
        for index, (start, end) in zip(order, itertools.pairwise(events), strict=True):
            times[index].append(_cuda("cuEventElapsedTime", start, end) / 1e3)
        return times


def _free(device: int, function: str, *arguments: object) -> None:
    with _on(device):
        _cuda(function, *arguments)


class StreamMemory:
    """Memory for work on one stream. Neither its allocation nor its release waits for the device."""

    def __init__(self, size: int, device: int, stream: int) -> None:
        handle = _driver().CUstream(stream)
        with _on(device):
            pointer = _cuda("cuMemAllocAsync", size, handle)
        self.address = int(pointer)
        weakref.finalize(self, _free, device, "cuMemFreeAsync", pointer, handle).atexit = False


class DeviceArray:
    """A contiguous array in GPU memory, which any framework can take through DLPack.

    `dtype` is a NumPy or ml_dtypes name. `stream` is the one on which a kernel last wrote the array.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, device: int = 0) -> None:
        if dtype not in BY_DTYPE:
            raise TypeError(f"a DeviceArray needs one of {', '.join(BY_DTYPE)}, got {dtype}")
        self.shape, self.dtype, self.device, self.stream = tuple(shape), dtype, device, 0
        self.nbytes = math.prod(shape) * BY_DTYPE[dtype].bits // 8
        with _on(device):
            self._pointer = _cuda("cuMemAlloc", max(self.nbytes, 1))
        self.address = int(self._pointer)
        weakref.finalize(self, _free, device, "cuMemFree", self._pointer).atexit = False

    @staticmethod
    def from_numpy(array: Any, device: int = 0) -> "DeviceArray":
        import numpy

        host = numpy.asarray(array, order="C")
        result = DeviceArray(host.shape, host.dtype.name, device)
        write(device, result.address, host)
        synchronize(device, 0)
        return result

    def numpy(self) -> Any:
        """A copy on the host, once the device has finished its work."""
        import numpy

        host = numpy.empty(self.shape, numpy_dtype(self.dtype))
        read(self.device, self.address, host)
        return host

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place")
        if stream != -1 and (stream or 1) != (self.stream or 1):
            with _on(self.device), _event() as written:
                _cuda("cuEventRecord", written, _driver().CUstream(self.stream))
                _cuda("cuStreamWaitEvent", _driver().CUstream(stream or 0), written, 0)
        return dlpack.export(self, self.address, self.device, self.shape, BY_DTYPE[self.dtype], max_version)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
