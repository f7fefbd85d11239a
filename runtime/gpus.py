"""Which GPUs a machine has, found without starting the driver in this process.

Once a process has started it, the children that it forks cannot use a GPU, and `CUDA_VISIBLE_DEVICES` is
fixed. So until then another process asks: this file, run as a script with the standard library alone.
"""

import ctypes
import functools
import os
import subprocess
import sys

DRIVER = "libcuda.so.1"
_NOT_INITIALIZED, _MAJOR, _MINOR = 3, 75, 76  # the driver's own numbers
_NUMBERING = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def capabilities(ask_another: bool = True) -> list[int]:
    """Each GPU's compute capability, as 10 * major + minor.

    Without `ask_another`, the list is empty until this process has started the driver.
    """
    library, count = driver(), ctypes.c_int()
    if library is None:
        return []
    status = library.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALIZED and ask_another:
        return list(_from_another_process(*map(os.environ.get, _NUMBERING)))
    return [] if status else [_capability(library, index) for index in range(count.value)]


def current() -> int:
    """The number of the GPU whose context this thread has, or 0."""
    library, index = driver(), ctypes.c_int()
    return 0 if library is None or library.cuCtxGetDevice(ctypes.byref(index)) else index.value


def cuda_major() -> int | None:
    """The newest major release of CUDA that the driver runs, or None if there is no driver."""
    library, version = driver(), ctypes.c_int()
    return (
        None
        if library is None or library.cuDriverGetVersion(ctypes.byref(version))
        else version.value // 1000
    )


def driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER)
    except OSError:
        return None


def _capability(library: ctypes.CDLL, index: int) -> int:
    handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.cuDeviceGet(ctypes.byref(handle), index)
    library.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, handle)
    library.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, handle)
    return 10 * major.value + minor.value


@functools.cache
def _from_another_process(*_numbering: str | None) -> tuple[int, ...]:
    command = [sys.executable, "-I", "-S", __file__, DRIVER]
    return tuple(map(int, subprocess.run(command, capture_output=True, text=True).stdout.split()))


if __name__ == "__main__":
    DRIVER = sys.argv[1]
    ctypes.CDLL(DRIVER).cuInit(0)
    print(*capabilities(ask_another=False))
