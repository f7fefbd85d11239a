"""Devices, memory and events through cuda-python, for callers that have no framework."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import contexts, dlpack, graphs
from .contexts import handle_of, on
from .driver import bindings, cuda, seconds_between
from .elements import BY_DTYPE, numpy_dtype
from .native import CUDA


def device_count() -> int:
    """0 where there is no driver, too."""
    try:
        cuda("cuInit", 0)
    except (RuntimeError, OSError):
        return 0
    return cuda("cuDeviceGetCount")


@contextlib.contextmanager
def _event() -> Iterator[Any]:
    event = cuda("cuEventCreate", 0)
    try:
        yield event
    finally:
        cuda("cuEventDestroy", event)


def device_name(device: int) -> str:
    return cuda("cuDeviceGetName", 256, handle_of(device)).partition(b"\0")[0].decode()


def device_attribute(device: int, name: str) -> int:
    """`name` is the driver's, after `CU_DEVICE_ATTRIBUTE_`."""
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return cuda("cuDeviceGetAttribute", attribute, handle_of(device))


def device_capability(device: int) -> int:
    """As 10 * major + minor."""
    major, minor = (device_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def synchronize(device: int, stream: int) -> None:
    with on(device, stream):
        cuda("cuStreamSynchronize", bindings().CUstream(stream))


def write(device: int, address: int, array: Any) -> None:
    """Copies a contiguous NumPy array to the device, in the default stream."""
    if array.nbytes:
        with on(device):
            cuda("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)


def read(device: int, address: int, array: Any) -> None:
    """Fills a contiguous NumPy array, once the current and the primary context have finished their work."""
    if contexts.primary_is_active(device):
        with contexts.inside(contexts.primary(device)):  # it waits for every green context, too
            cuda("cuCtxSynchronize")
    with on(device):
        cuda("cuCtxSynchronize")
        if array.nbytes:
            cuda("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)


def fill(device: int, address: int, byte: int, count: int) -> None:
    if count:
        with on(device):
            cuda("cuMemsetD8", address, byte, count)


def replay_seconds(works: Sequence[Callable[[int], object]], device: int, rounds: int) -> list[list[float]]:
    """Captures what each work queues on the stream that it is given, and gives each one's time in each round.

    The order rotates from round to round. All is queued before any wait, so that the device never idles.
    """
    with on(device), contextlib.ExitStack() as cleanup:
        stream = cuda("cuStreamCreate", 0)
        cleanup.callback(cuda, "cuStreamDestroy", stream)
        replays = []
        for work in works:
            replays.append(graphs.instantiated(work, stream))
            cleanup.callback(cuda, "cuGraphExecDestroy", replays[-1])
        order = [(turn + i) % len(works) for turn in range(rounds) for i in range(len(works))]
        events = [cleanup.enter_context(_event()) for _ in range(len(order) + 1)]
        for replay in replays:  # the first replay also uploads the graph
            cuda("cuGraphLaunch", replay, stream)
        cuda("cuEventRecord", events[0], stream)
        for index, end in zip(order, events[1:], strict=True):
            cuda("cuGraphLaunch", replays[index], stream)
            cuda("cuEventRecord", end, stream)
        cuda("cuEventSynchronize", events[-1])
        times: list[list[float]] = [[] for _ in works]
        for index, (start, end) in zip(order, itertools.pairwise(events), strict=True):
            times[index].append(seconds_between(start, end))
        return times


def _allocation_at(address: int) -> int | None:
    """The driver's id for it. An address is given out again after a reset of the device, and an id never."""
    status, number = bindings().cuPointerGetAttribute(
        bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, address
    )
    return None if status else int(number)


def _free(device: int, address: int, allocation: int | None) -> None:
    if _allocation_at(address) == allocation:
        with on(device):
            cuda("cuMemFree", address)


def _free_in_order(device: int, address: int, stream: int) -> None:
    with on(device, stream):
        cuda("cuMemFreeAsync", address, bindings().CUstream(stream))


class StreamMemory:
    """Memory for work on one stream. Neither its allocation nor its release waits for the device."""

    def __init__(self, size: int, device: int, stream: int) -> None:
        with on(device, stream):
            self.address = int(cuda("cuMemAllocAsync", size, bindings().CUstream(stream)))
        weakref.finalize(self, _free_in_order, device, self.address, stream).atexit = False


class DeviceArray:
    """A contiguous array in GPU memory, which any framework can take through DLPack.

    `dtype` is a NumPy or ml_dtypes name. `stream` is the one on which a kernel last wrote the array.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, device: int = 0) -> None:
        if dtype not in BY_DTYPE:
            raise TypeError(f"a DeviceArray needs one of {', '.join(BY_DTYPE)}, got {dtype}")
        self.shape, self.dtype, self.device, self.stream = tuple(shape), dtype, device, 0
        self.nbytes = math.prod(shape) * BY_DTYPE[dtype].bits // 8
        with on(device):
            self.address = int(cuda("cuMemAlloc", max(self.nbytes, 1)))
            self._allocation = _allocation_at(self.address)
        weakref.finalize(self, _free, device, self.address, self._allocation).atexit = False

    def is_lost(self) -> bool:
        """Whether its memory went with a context that was reset or destroyed."""
        return _allocation_at(self.address) != self._allocation

    def _require_memory(self) -> None:
        if self.is_lost():
            raise RuntimeError(f"{self} has no memory: its context was reset or destroyed")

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

        self._require_memory()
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
        self._require_memory()
        if stream != -1 and (stream or 1) != (self.stream or 1):
            consumer = on(self.device, stream or 0)  # chosen while the caller's context is still current
            with on(self.device, self.stream), _event() as written:
                cuda("cuEventRecord", written, bindings().CUstream(self.stream))
                with consumer:
                    cuda("cuStreamWaitEvent", bindings().CUstream(stream or 0), written, 0)
        return dlpack.export(self, self.address, self.device, self.shape, BY_DTYPE[self.dtype], max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle, has the values in memory of its own."""
        return DeviceArray.from_numpy, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
