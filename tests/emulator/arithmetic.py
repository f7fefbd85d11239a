"""The PTX instructions on registers. The approximate ones are exact here."""

import ml_dtypes
import numpy as np

from .instructions import instruction
from .machine import signed

FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
_ROUNDINGS = {"rni": np.rint, "rmi": np.floor, "rpi": np.ceil, "rzi": np.trunc}
_ON_F32 = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.xorsign": lambda x, limit: np.where(np.isnan(x), limit, np.clip(x, -limit, limit)),
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def as_type(value, dtype):
    """The same bits, zero-extended or truncated."""
    size = np.dtype(dtype).itemsize
    return (value if value.itemsize == size else value.view(f"u{value.itemsize}").astype(f"u{size}")).view(
        dtype
    )


def _sources(o):
    return [o[i] for i in range(1, len(o.names))]


def _flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


def _on_f32(function):
    def run(o):
        flush = _flushed if "ftz" in o.opcode else lambda x: x
        exact = function(*(flush(each.view(np.float32).astype(np.float64)) for each in _sources(o)))
        near = exact.astype(np.float32)
        if ".rz" in o.opcode:
            near = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, np.float32(0)), near)
        o.set(flush(near))

    return run


for _name, _function in _ON_F32.items():
    instruction(rf"{_name}\.(.*\.)?f32$")(_on_f32(_function))


def _halves(word, dtype):
    """The two narrow floats in the low end of each word."""
    size = np.dtype(dtype).itemsize
    return word.astype(f"u{2 * size}").view(dtype).reshape(-1, 2).astype(np.float64)


def _paired(values, dtype):
    narrow = np.ascontiguousarray(values).astype(np.float32).astype(dtype)
    return narrow.view(f"u{2 * narrow.itemsize}")[:, 0].astype(np.uint32)


@instruction(r"cvt")
def _convert(o):
    *modifiers, to, source = o.opcode.split(".")[1:]
    x = o[1]
    if source == "f32" and to.endswith("x2"):
        dtype, pair = FLOATS[to[:-2]], np.stack([o[2], x], axis=1)
        largest = float(ml_dtypes.finfo(dtype).max) if "satfinite" in modifiers else np.inf
        o.set(_paired(np.clip(pair, -largest, largest), dtype))
    elif source.endswith("x2"):
        o.set(_paired(_halves(x, FLOATS[source[:-2]]), np.float16))
    elif source == "f16":
        o.set(_halves(x, np.float16)[:, 0].astype(np.float32))
    elif to == "tf32":
        o.set(x.view(np.uint32) + 0x1000 & 0xFFFFE000)
    elif to == "f32":
        o.set(_ROUNDINGS[modifiers[0]](x))
    elif source == "f32":
        limits = np.iinfo(f"i{int(to[1:]) // 8}")
        whole = np.nan_to_num(np.rint(x)).tolist()
        o.set(np.array([min(max(int(each), limits.min), limits.max) for each in whole], limits.dtype))
    else:
        o.set(x & 0xFFFF)


@instruction(r"fma\.rn\.b?f16x2")
def _fma_of_pairs(o):
    dtype = FLOATS[o.opcode.split(".")[-1][:-2]]
    a, b, c = (_halves(each, dtype) for each in _sources(o))
    o.set(_paired(a * b + c, dtype))


def _picked_bytes(low, high, picks):
    eight = np.stack([low, high], axis=1).view(np.uint8)
    places = np.stack([picks >> 4 * i & 7 for i in range(4)], axis=1)
    return np.take_along_axis(eight, places, axis=1).view("u4")[:, 0]


def _by_truth_table(a, b, c, table):
    rows = (i for i in range(8) if table[0] >> i & 1)
    return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)


_ON_INTEGERS = {
    r"mov\.": lambda x: x,
    r"not\.pred": np.logical_not,
    r"sub\.u32": np.subtract,
    r"selp": lambda a, b, chooses_a: np.where(chooses_a, a, b),
    r"mad\.wide\.u32": lambda a, b, c: a.astype(np.uint64) * b + c,
    r"setp\.lt\.u32": np.less,
    r"setp\.ne": np.not_equal,
    r"setp\.le\.s32": lambda a, b: signed(a) <= signed(b),
    r"popc": lambda x: np.bitwise_count(x).astype(np.uint32),
    r"brev": lambda x: np.array([int(f"{each:032b}"[::-1], 2) for each in x], np.uint32),
    r"clz": lambda x: np.array([32 - each.bit_length() for each in x.tolist()], np.uint32),
    r"bmsk\.clamp": lambda _, count: (np.uint32(1) << np.minimum(count, 32)) - 1,
    r"shl\.b": lambda x, count: x << count.astype(x.dtype),
    r"shr\.s": lambda x, count: signed(x) >> count.astype(signed(x).dtype),
    r"shf\.l\.wrap": lambda low, high, count: high << count % 32 | low >> 32 - count % 32,
    r"dp2a\.lo\.u32\.u32": lambda a, b, c: (a & 0xFFFF) * (b & 0xFF) + (a >> 16) * (b >> 8 & 0xFF) + c,
    r"prmt": _picked_bytes,
    r"lop3": _by_truth_table,
}
for _pattern, _function in _ON_INTEGERS.items():
    instruction(_pattern)(lambda o, function=_function: o.set(function(*_sources(o))))
