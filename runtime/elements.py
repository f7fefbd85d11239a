"""How each element type is stored, and what the frameworks call it."""

from typing import Any, NamedTuple


class Storage(NamedTuple):
    dtype: str  # the name that NumPy, ml_dtypes, PyTorch, CuPy and JAX share
    code: int  # DLPack's type code
    bits: int


STORAGE = {
    "f32": Storage("float32", 2, 32),
    "f16": Storage("float16", 2, 16),
    "bf16": Storage("bfloat16", 4, 16),
    "f8E4M3FN": Storage("float8_e4m3fn", 10, 8),
    "f8E5M2": Storage("float8_e5m2", 12, 8),
    "f8E8M0FNU": Storage("float8_e8m0fnu", 14, 8),
    "f4E2M1FN": Storage("uint8", 1, 8),
    "i1": Storage("bool", 6, 8),
    "i4": Storage("uint8", 1, 8),
    "ui4": Storage("uint8", 1, 8),
    "i8": Storage("int8", 0, 8),
    "ui8": Storage("uint8", 1, 8),
    "i32": Storage("int32", 0, 32),
    "i64": Storage("int64", 0, 64),
}
BY_DTYPE = {storage.dtype: storage for storage in STORAGE.values()}


def numpy_dtype(name: str) -> Any:
    import ml_dtypes
    import numpy

    return numpy.dtype(getattr(ml_dtypes, name, name))
