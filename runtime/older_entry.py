"""Runs saved kernels whose native entry is of revision 1.

That entry loads its kernels once for each device, always launches in the primary context, and does not look
at a tensor's storage. Nor can it rank itself: a variant is a size class, with a call's layouts above its low
byte, and a call's `wanted` is such a number. Calls of newer libraries never come here.
"""

import ctypes
import threading
from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from . import gpus
from .driver import DEFAULT_STREAMS
from .native import CUDA, DRIVER_ERROR, UNALIGNED_SHIFT, Library, Tensor

_LOW_ADDRESS = 1 << 40
"""A tensor with no memory has its offset for an address. Real memory seldom lies below this."""


def nearest(libraries: Iterable[Library], wanted: int) -> Library:
    """Prefers a variant that takes no aligned tensor for unaligned, then the wanted or the general size
    class, then the fewest transposing copies, then the wanted class, and then the fewest aligning copies.
    """

    def parts(variant: int) -> tuple[int, int, int]:
        layouts, size_class = divmod(variant, 256)
        return size_class, *divmod(layouts, 1 << UNALIGNED_SHIFT)

    size_class, unaligned, transposed = parts(wanted)

    def distance(library: Library) -> tuple[int, ...]:
        its_class, its_unaligned, its_transposed = parts(library.variant)
        return (
            (its_unaligned & ~unaligned).bit_count(),
            its_class not in (size_class, 0),
            (its_transposed ^ transposed).bit_count(),
            its_class != size_class,
            (unaligned & ~its_unaligned).bit_count(),
        )

    return min(libraries, key=distance)


def guard(library: Library) -> None:
    describe = library.describe

    def describer(tensors: "ctypes.Array[Tensor]") -> Callable[[Any], int]:
        """It doubts a storage only if there may be none, because a full check would double a call's time."""
        words = memoryview(tensors).cast("B").cast("Q")
        addresses = words[:: len(words) // len(tensors)]
        return lambda exchange: describe(exchange) or min(addresses) < _LOW_ADDRESS

    library.describer = describer
    if driver := gpus.driver():  # without one, the entry says so
        library.run = _InPrimary(library, driver).run


class _InPrimary:
    def __init__(self, library: Library, driver: ctypes.CDLL) -> None:
        self._library, self._original, self._driver = library, library.run, driver
        self._first_tensor = library.signature.first_tensor
        self._runs: dict[tuple[int, int], Callable[[Any], int]] = {}  # by device and primary context's id
        self._primaries: dict[int, c_void_p] = {}
        self._loading = threading.Lock()

    def run(self, pointer: Any) -> int:
        call, context = pointer._obj, c_uint64()
        first = call.tensors[self._first_tensor]
        self._driver.cuCtxGetId(None, byref(context))
        if run := self._runs.get((first.device_id, context.value)):
            return run(pointer)
        primary = self._primary_id(first.device_id) if first.device_type == CUDA else None
        if primary is None:
            return self._original(pointer)  # it reports the fault
        device = c_int(-1)
        self._driver.cuCtxGetDevice(byref(device))
        if call.stream in DEFAULT_STREAMS and device.value == first.device_id and context.value != primary:
            call.device = first.device_id
            call.message = (
                f"@{self._library.signature.name[:200]}: the kernel needs the primary context, got the "
                "default stream of another: an older fgc saved it, so build it again"
            ).encode()
            return DRIVER_ERROR
        return self._run_in(first.device_id, primary)(pointer)

    def _primary_id(self, device: int) -> int | None:
        driver, handle, context = self._driver, self._primaries.setdefault(device, c_void_p()), c_uint64()
        if handle and not driver.cuCtxGetId(handle, byref(context)):
            return context.value
        if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(handle), device):
            return None
        return None if driver.cuCtxGetId(handle, byref(context)) else context.value

    def _run_in(self, device: int, primary: int) -> Callable[[Any], int]:
        """A reset unloads the kernels, and only a fresh copy of the library loads them again."""
        with self._loading:
            if (device, primary) not in self._runs:
                was_reset = any(known == device for known, _ in self._runs)
                self._runs[device, primary] = (
                    Library(self._library.image).run if was_reset else self._original
                )
        return self._runs[device, primary]
