"""Devices, memory and events through cuda-bindings, for callers that have no framework."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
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


def device_arch(device: int) -> str:
    """Such as `sm_90`."""
    attributes = _driver().CUdevice_attribute
    major = _cuda(
        "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, _handle(device)
    )
    minor = _cuda(
        "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, _handle(device)
    )
    return f"sm_{major}{minor}"


def synchronize(device: int, stream: int) -> None:
    with _on(device):
        _cuda("cuStreamSynchronize", _driver().CUstream(stream))


def replay_seconds(work: Callable[[int], object], device: int, rounds: int) -> list[float]:
    """Captures what `work` queues on the stream that it is given, and times each of several replays."""
    driver = _driver()
    with _on(device), _event() as start, _event() as end, contextlib.ExitStack() as cleanup:
        stream = _cuda("cuStreamCreate", 0)
        cleanup.callback(_cuda, "cuStreamDestroy", stream)
        _cuda("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            work(int(stream))
        finally:
            graph = _cuda("cuStreamEndCapture", stream)
        cleanup.callback(_cuda, "cuGraphDestroy", graph)
        replay = _cuda("cuGraphInstantiate", graph, 0)
        cleanup.callback(_cuda, "cuGraphExecDestroy", replay)
        times = []
        for _ in range(rounds):
            _cuda("cuEventRecord", start, stream)
            _cuda("cuGraphLaunch", replay, stream)
            _cuda("cuEventRecord", end, stream)
            _cuda("cuEventSynchronize", end)
            times.append(_cuda("cuEventElapsedTime", start, end) / 1e3)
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
        if result.nbytes:
            with _on(device):
                _cuda("cuMemcpyHtoD", result._pointer, host.ctypes.data, result.nbytes)
            synchronize(device, 0)
        return result

    def numpy(self) -> Any:
        """A copy on the host, once the device has finished its work."""
        import numpy

        host = numpy.empty(self.shape, numpy_dtype(self.dtype))
        with _on(self.device):
            _cuda("cuCtxSynchronize")
            if self.nbytes:
                _cuda("cuMemcpyDtoH", host.ctypes.data, self._pointer, self.nbytes)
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
