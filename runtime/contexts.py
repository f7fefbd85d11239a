"""Which context work belongs in. The rule is that of backends/host/contexts.c."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .driver import DEFAULT_STREAMS, bindings, cuda

_PRIMARIES: dict[int, Any] = {}


@functools.cache
def handle_of(device: int) -> Any:
    cuda("cuInit", 0)
    return cuda("cuDeviceGet", device)


def primary_is_active(device: int) -> bool:
    status, _, active = bindings().cuDevicePrimaryCtxGetState(handle_of(device))
    return not status and bool(active)


def primary(device: int) -> Any:
    """Retaining it again brings it back after a reset."""
    if device not in _PRIMARIES or not primary_is_active(device):
        _PRIMARIES[device] = cuda("cuDevicePrimaryCtxRetain", handle_of(device))
    return _PRIMARIES[device]


def _of_stream(device: int, stream: int) -> Any:
    handle, driver = handle_of(device), bindings()
    if stream not in DEFAULT_STREAMS:
        return cuda("cuStreamGetCtx", driver.CUstream(stream))
    current = cuda("cuCtxGetCurrent")
    if int(current) in (0, int(_PRIMARIES.get(device, 0))) or driver.cuCtxGetId(current)[0]:
        return primary(device)  # the thread has that one, or none that is alive
    return current if int(cuda("cuCtxGetDevice")) == int(handle) else primary(device)


@contextlib.contextmanager
def inside(context: Any) -> Iterator[None]:
    cuda("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        cuda("cuCtxPopCurrent")


def on(device: int, stream: int = 0) -> contextlib.AbstractContextManager[None]:
    """The stream's context. A default stream's is the current one if that is on the device."""
    return inside(_of_stream(device, stream))
