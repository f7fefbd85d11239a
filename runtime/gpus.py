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


def capabilities(ask_another: bool = True) -> list[int]:
    """Each GPU's compute capability, as 10 * major + minor.

    Without `ask_another`, the list is empty until this process has started the driver.
    """
    driver, count = _driver(), ctypes.c_int()
    if driver is None:
        return []
    status = driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALIZED and ask_another:
        return list(_from_another_process(os.environ.get("CUDA_VISIBLE_DEVICES")))
    return [] if status else [_capability(driver, index) for index in range(count.value)]


def current() -> int:
    """The number of the GPU whose context this thread has, or 0."""
    driver, index = _driver(), ctypes.c_int()
    return 0 if driver is None or driver.cuCtxGetDevice(ctypes.byref(index)) else index.value


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER)
    except OSError:
        return None


def _capability(driver: ctypes.CDLL, index: int) -> int:
    handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, handle)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, handle)
    return 10 * major.value + minor.value


@functools.cache
def _from_another_process(_visible: str | None) -> tuple[int, ...]:
    command = [sys.executable, "-I", "-S", __file__, DRIVER]
    return tuple(map(int, subprocess.run(command, capture_output=True, text=True).stdout.split()))


if __name__ == "__main__":
    DRIVER = sys.argv[1]
    ctypes.CDLL(DRIVER).cuInit(0)
    print(*capabilities(ask_another=False))
