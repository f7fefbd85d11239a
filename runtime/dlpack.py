"""Reads and makes DLPack capsules."""

import ctypes
from types import SimpleNamespace
from typing import Any

from .elements import Storage
from .native import CUDA, Tensor

_READ_ONLY = 1


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    return _pointer(capsule, _name(capsule))


def contents(capsule: object) -> tuple[Tensor, bool]:
    """The tensor, which lives as long as the capsule, and whether it is read-only."""
    if _name(capsule) == b"dltensor":
        return Tensor.from_address(capsule_address(capsule)), False
    managed = _Versioned.from_address(capsule_address(capsule))
    return managed.tensor, bool(managed.flags & _READ_ONLY)


def request(value: Any, stream: int) -> object:
    """A capsule for `value`, whose producer makes it ready on `stream`."""
    stream = stream or 1  # DLPack's name for the default stream
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return value.__dlpack__(stream=stream)


def export(
    owner: object,
    address: int,
    device: int,
    shape: tuple[int, ...],
    storage: Storage,
    max_version: tuple[int, int] | None,
) -> object:
    """A capsule for contiguous device memory, which keeps `owner` alive.

    NumPy makes it, without touching the memory, because its deleter is safe on any thread and at exit.
    """
    import numpy

    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"<u{storage.bits // 8}"}
    array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    versioned = max_version and numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0"  # it has DLPack 1.0
    capsule = array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()
    tensor, _ = contents(capsule)
    tensor.device_type, tensor.device_id, tensor.code = CUDA, device, storage.code
    return capsule
