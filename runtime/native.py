"""The native entry through ctypes. The structures mirror backends/host/entry.h and exchange.h."""

import ctypes
import functools
import json
import re
import tempfile
from collections.abc import Callable
from ctypes import POINTER, c_char, c_double, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

ENTRY_REVISION = 2
"""`older_entry.py` says how revision 1 differs. It ignores the fields of `Call` after `message`."""
CPU, CUDA, CUDA_MANAGED = 1, 2, 13
ABSENT = ANY_VARIANT = -1
NO_VARIANT, RANK = -2, -3
UNALIGNED_SHIFT = 30
OK, NEED_RESULTS, OTHER_VARIANT, NEED_WORKSPACE, TYPE_ERROR, VALUE_ERROR, DRIVER_ERROR = range(7)
ERRORS = {TYPE_ERROR: TypeError, VALUE_ERROR: ValueError, DRIVER_ERROR: RuntimeError}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("tensors", POINTER(Tensor)),
        ("count", c_int64),
        ("stream", c_uint64),
        ("workspace", c_uint64),
        ("workspace_bytes", c_int64),
        ("variant", c_int64),
        ("swizzle", c_int64),
        ("result_shapes", POINTER(c_int64)),
        ("copied", POINTER(c_uint8)),
        ("copies", c_int64),
        ("workspace_needed", c_int64),
        ("wanted", c_int64),
        ("device", c_int64),
        ("message", c_char * 1024),
        ("sizes", POINTER(c_int64)),
        ("layouts", c_int64),
        ("rank", c_double),
    )


class Describers(ctypes.Structure):
    """exchange.h's `fgc_framework`."""

    _fields_ = (
        ("table", c_uint64 * 7),
        ("inset", c_int64),
        ("storage_bytes", c_void_p),
        ("storage_offset", c_void_p),
    )


class Exchange(ctypes.Structure):
    _fields_ = (
        ("framework", c_void_p),
        ("call", POINTER(Call)),
        ("handles", POINTER(c_uint64)),
        ("position", c_int64),
    )


class Wanted(NamedTuple):
    """What decides a call's variant. `fgc.backends.variant` knows the bits of `layouts`."""

    sizes: dict[str, int]
    layouts: int


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. A host scalar has no rank."""

    label: str
    type: str
    element: str
    rank: int | None


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    sizes: tuple[str, ...]  # the names that the arguments bind

    @property
    def first_tensor(self) -> int:
        return next(i for i, each in enumerate(self.arguments + self.results) if each.rank is not None)


class Library:
    """One variant's shared library, loaded from a private copy so that no file can change under it."""

    def __init__(self, image: bytes) -> None:
        self.image = image
        with tempfile.NamedTemporaryFile(prefix="fgc-", suffix=".so") as file:
            file.write(image)
            file.flush()
            library = ctypes.CDLL(file.name)
            self.describe = ctypes.PyDLL(file.name).fgc_describe  # calls into Python, so it keeps the GIL
        self._library, self.run_address = library, _address(library.fgc_run)
        self.run: Callable[[Any], int] = library.fgc_run
        description = json.loads(
            ctypes.string_at(ctypes.addressof(c_char.in_dll(library, "fgc_description")))
        )
        self.revision: int = description.get("entry", 1)
        self.arch: str = description["arch"]
        # The first release built for sm_90a alone, and its libraries have none of the next three.
        self.capability: int = description.get("capability") or int(re.findall(r"\d+", self.arch)[-1])
        self.backend: str | None = description.get("backend")
        self._capability_of = getattr(library, "fgc_capability", None)
        self.variant: int = description.get("variant", 0)  # of revision 1
        self.launches: int = description["launches"]
        self.signature = Signature(
            description["name"],
            tuple(Parameter(**fields) for fields in description["arguments"]),
            tuple(Parameter(**fields) for fields in description["results"]),
            tuple(description.get("sizes", ())),
        )

    def address_of(self, function: str) -> int:
        return _address(getattr(self._library, function))

    def describer(self, tensors: "ctypes.Array[Tensor]") -> Callable[[Any], int]:
        """`fgc_describe`, for a frame with these tensors."""
        return self.describe

    def capability_of(self, device: int) -> int:
        """A GPU's compute capability, or 0 if it cannot be told."""
        return self._capability_of(device) if self._capability_of else 0


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


@functools.cache
def load_library(image: bytes) -> Library:
    """Libraries stay loaded, because captured CUDA graphs refer to their kernels."""
    library = Library(image)
    if library.revision == 1:
        from .older_entry import guard

        guard(library)
    return library
