"""Sets up backends/host/python.c, which makes a kernel's usual calls from PyTorch without running Python."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any

from .elements import STORAGE
from .native import NO_VARIANT, Library

_DEVICE_BITS = 6
_METH_FASTCALL = 0x80
_IS_NEG = "_ZN2at6native6is_negERKNS_6TensorE"
"""`at::native::is_neg(const at::Tensor&)`."""
_OBJECTS = (
    *("none", "yes", "no", "tuple", "list", "float_type", "int_type", "bool_type", "tensor", "parameter"),
    *(
        "requires_grad",
        "is_neg",
        "is_grad_enabled",
        "empty",
        "empty_keywords",
        "dtypes",
        "entries",
        "warn",
        "fail",
    ),
)


class _State(ctypes.Structure):
    """python.c's `quick_call`."""

    _fields_ = (
        ("framework", c_void_p),
        ("run", c_void_p),
        ("wanted", c_int64),
        ("device", c_int64),
        *((name, py_object) for name in _OBJECTS),
        ("is_negated", c_void_p),
    )


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


_new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_DEFINITIONS: dict[Library, _MethodDef] = {}
"""A built-in function points to its definition for as long as it lives."""


def _fail(message: bytes) -> None:
    raise RuntimeError(message.decode())


class QuickCall:
    """`function(arguments, out)` gives a call's results, or None if Python must make that call."""

    def __init__(self, library: Library, torch: Any, describers: int, warn: Callable[[bytes], None]) -> None:
        """`describers` is a `Describers`' address. `warn` gets a byte for each tensor: 1 if it was copied."""
        self._entries: dict[int, int] = {}
        names = [*(STORAGE[each.element].dtype for each in library.signature.results), "uint8"]
        self._state = _State(
            *(describers, library.run_address, NO_VARIANT, 0),
            *(None, True, False, tuple, list, float, int, bool, torch.Tensor, torch.nn.Parameter),
            *("requires_grad", "is_neg", torch.is_grad_enabled, torch.empty, ("dtype", "device")),
            *(tuple(getattr(torch, name) for name in names), self._entries, warn, _fail),
            ctypes.cast(ctypes.CDLL(torch._C.__file__)[_IS_NEG], c_void_p),
        )
        made = _MethodDef(b"quick_call", library.address_of("fgc_call_from_python"), _METH_FASTCALL)
        definition = ctypes.addressof(_DEFINITIONS.setdefault(library, made))
        self.function = _new_function(definition, (ctypes.addressof(self._state), self._state), None)

    def remember(self, wanted: int, device: int, library: Library) -> None:
        """Calls like this one may now come here, and run on this variant."""
        self._entries[wanted << _DEVICE_BITS | device] = library.run_address
        self._state.run, self._state.wanted, self._state.device = library.run_address, wanted, device

    def forget(self) -> None:
        self._entries.clear()
