"""The CUDA driver, through ctypes where cuda-python may be absent or binds too new a function."""

import ctypes
import functools
from typing import Any

from . import gpus

DEFAULT_STREAMS = (0, 1, 2)
"""The null, legacy and per-thread streams. Each means that stream of whichever context is current."""


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

    return driver


def cuda(function: str, *arguments: object) -> Any:
    """Gives the function's first result. Raises RuntimeError."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed: {status.name}")
    return results[0] if results else None


def seconds_between(start: Any, end: Any) -> float:
    """For two events. cuda-python binds this name to a function that drivers before CUDA 12.8 lack."""
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    if status := ctypes.CDLL(gpus.DRIVER).cuEventElapsedTime(ctypes.byref(milliseconds), *events):
        raise RuntimeError(f"cuEventElapsedTime failed: {bindings().CUresult(status).name}")
    return milliseconds.value / 1e3
