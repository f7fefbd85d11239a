"""Element types as NumPy dtypes, and the conversions between them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ..core.types import Element, integer_range

Array: TypeAlias = np.ndarray[Any, Any]

DTYPES: dict[Element, np.dtype[Any]] = {
    Element.f32: np.dtype(np.float32),
    Element.f16: np.dtype(np.float16),
    Element.bf16: np.dtype(ml_dtypes.bfloat16),
    Element.f8E4M3FN: np.dtype(ml_dtypes.float8_e4m3fn),
    Element.f8E5M2: np.dtype(ml_dtypes.float8_e5m2),
    Element.f8E8M0FNU: np.dtype(ml_dtypes.float8_e8m0fnu),
    Element.f4E2M1FN: np.dtype(ml_dtypes.float4_e2m1fn),
    Element.i1: np.dtype(np.bool_),
    Element.i4: np.dtype(ml_dtypes.int4),
    Element.ui4: np.dtype(ml_dtypes.uint4),
    Element.i8: np.dtype(np.int8),
    Element.ui8: np.dtype(np.uint8),
    Element.i32: np.dtype(np.int32),
    Element.i64: np.dtype(np.int64),
}

_SATURATION = {Element.f8E4M3FN: 448.0, Element.f8E5M2: 57344.0, Element.f4E2M1FN: 6.0}


def convert(values: Any, element: Element) -> Array:
    """NumPy's own conversion: exact where it widens, and a test for zero towards i1."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(DTYPES[element], copy=False)


def cast(values: Array, to: Element, rounding: str | None = None) -> Array:
    """The meaning of `epi.cast`, on f32 or integer values."""
    with np.errstate(all="ignore"):
        if not to.is_float:
            return _to_integer(values, to)
        values = convert(values, Element.f32)
        if to is Element.f8E8M0FNU:
            fraction, exponent = np.frexp(np.clip(values.astype(np.float64), 2.0**-127, 2.0**127))
            biased = exponent + 126 + ((fraction > 0.5) & (rounding == "up"))
            return np.where(np.isnan(values), 255, biased).astype(np.uint8).view(DTYPES[to])
        if to is Element.f4E2M1FN:
            values = np.where(np.isnan(values), np.float32(0), values)
        limit = _SATURATION.get(to)
        return convert(values if limit is None else np.clip(values, -limit, limit), to)


def _to_integer(values: Array, to: Element) -> Array:
    low, high = integer_range(to)
    if values.dtype.kind == "f":
        whole = np.rint(np.where(np.isnan(values), 0, values))
        values = np.where(whole >= 2.0**63, high, np.maximum(whole, -(2.0**63)).astype(np.int64))
    return convert(np.clip(values.astype(np.int64), low, high), to)
