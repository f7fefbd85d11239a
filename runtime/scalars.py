"""Python numbers as host scalars."""

import numbers
import struct
from typing import Any

_FORMATS = {"f32": "<f", "i1": "<B", "i32": "<i", "i64": "<q"}


def encode(value: Any, element: str) -> bytes:
    """The bytes of `value`. Raises TypeError for the wrong kind of number, OverflowError out of range."""
    if not isinstance(value, (float, int)) and type(value).__module__ == "numpy" and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (float, numbers.Real) if element == "f32" else (int, numbers.Integral)):
        raise TypeError
    if element == "i1" and value not in (0, 1):
        raise OverflowError
    try:
        return struct.pack(_FORMATS[element], value)
    except struct.error:
        raise OverflowError from None
