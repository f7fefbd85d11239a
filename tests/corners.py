"""Programs, with their arguments, that apply every op to the values where its meaning has corners."""

import ml_dtypes
import numpy as np
from fgc.dialects.core.types import Element
from fgc.dialects.epi import POINTWISE
from fgc.dialects.epi.pointwise import Family
from fgc.dialects.epi.reduce import REDUCE_KINDS
from fgc.dialects.reference.types import DTYPES

_SIZES = [0, 1e-45, 2**-127, 1.5 * 2**-127, 2**-10, 0.25, 0.2500001, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2.5, 3.5]
_SIZES += [5, 7, 20, 88, 127.5, 255.5, 448, 465, 57344, 65520, 2**31, 2**63, 3e38, np.inf]
FLOATS = np.array(
    [*_SIZES, *(-size for size in _SIZES), np.nan, 1 + 2**-8, 1 + 3 * 2**-8, 6, 3, 2], np.float32
)
_OPTIONS = {
    "cmp": [f'{{pred = "{pred}"}}' for pred in ("eq", "ne", "lt", "le", "gt", "ge")],
    "gelu": ["", '{approximate = "tanh"}'],
}


def _integers(element):
    limits = np.iinfo(DTYPES[element])
    numbers = [0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 63, 64, 255, 256, -129, 2**24 + 1, limits.min, limits.max]
    return np.array(numbers, DTYPES[element])


def _function(arguments, ops, prologue=""):
    lines = "".join(f"  %r{i} = epi.{op}\n" for i, op in enumerate(ops))
    results = ", ".join(f"%r{i}" for i in range(len(ops)))
    return f"epi.func @f({arguments}) {{\n{prologue}{lines}  epi.return {results}\n}}"


def _casts(value):
    plain = [f"cast {value} {{to = {to}}}" for to in Element if to is not Element.f8E8M0FNU]
    return plain + [f'cast {value} {{to = f8E8M0FNU, round = "{way}"}}' for way in ("up", "down")]


def _every_op(element, values):
    """On every pair of `values`."""
    skipped = {Family.CAST, Family.BITCAST, Family.SELECT}
    skipped |= {Family.LOGIC, Family.SHIFT} if element.is_float else {Family.FLOAT}
    ops = [
        f"{name} {', '.join(['%a', '%b', '1'][: op.arity])} {option}"
        for name, op in POINTWISE.items()
        if op.family not in skipped
        for option in _OPTIONS.get(name, [""])
    ]
    arguments = f"%a: tensor<M x 1 x {element}>, %b: tensor<N x {element}>"
    return _function(arguments, ops + _casts("%b")), [values[:, None], values]


def _widening():
    """Every bit pattern of the 8-bit and 4-bit types, and a spread of the 16-bit ones."""
    narrow = [each for each in Element if each.bits < 32]
    patterns = np.arange(256, dtype=np.uint8)
    args = [
        (patterns * np.uint16(257) if each.bits == 16 else patterns & (1 << each.bits) - 1).view(DTYPES[each])
        for each in narrow
    ]
    arguments = ", ".join(f"%{each}: tensor<N x {each}>" for each in narrow)
    ops = [op for each in narrow for op in (f"cast %{each} {{to = f32}}", f"bitcast %{each} {{to = {each}}}")]
    return _function(arguments, ops), args


def _after_a_product(ops, shape="M x N"):
    """The ops see a zero product plus %c, whose rows hold ties, NaN and infinities."""
    rng = np.random.default_rng(0)
    c = rng.integers(-2, 3, (72, 320)).astype(np.float32)
    c[0, :64], c[1], c[2, 5], c[3, [9, 300]], c[4, 310], c[5] = FLOATS, -np.inf, np.inf, np.nan, -np.inf, 0
    operands = [np.zeros(size, ml_dtypes.bfloat16) for size in ((72, 8), (8, 320))]
    arguments = "%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %c: tensor<M x N x f32>"
    prologue = (
        f"%acc = epi.matmul %x, %w\n%sum = epi.add %acc, %c\n%v = epi.reshape %sum : tensor<{shape} x f32>\n"
    )
    return _function(arguments, ops, prologue), [*operands, c]


_REDUCTIONS = [f'reduce %v {{kind = "{kind}", axes = [-1]}}' for kind in REDUCE_KINDS]

PROGRAMS = {
    "f32": _every_op(Element.f32, FLOATS),
    "i32": _every_op(Element.i32, _integers(Element.i32)),
    "i64": _every_op(Element.i64, _integers(Element.i64)),
    "widening": _widening(),
    "casts in pairs": _after_a_product(_casts("%v")),
    "whole rows": _after_a_product(_REDUCTIONS),
    "groups": _after_a_product(_REDUCTIONS, "M x N/32 x 32"),
}

TAILS = [
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "recip", "sin", "cos", "tanh"),
    *("erf", "erfc", "sigmoid", "silu", "softplus", "gelu", 'gelu {approximate = "tanh"}'),
]


def across_the_range():
    """Each of `TAILS` on every bf16 value, and on a fine grid where the activations fall to zero."""
    every = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    values = np.concatenate([every, np.linspace(-110, 20, 2**18, dtype=np.float32)])
    ops = [f"{name} %x {options}" for name, _, options in (each.partition(" ") for each in TAILS)]
    return _function("%x: tensor<N x f32>", ops), [values]


ENDS = [
    [300],
    [0, 0, 1, 2, 2, 131, 299, 300, 300],
    [7, 140],
    [0, 0],
    [],
    [200, 50, -4, 260, 2**31 - 1, 3],
    [-(2**31), 301],
    [4 * i for i in range(70)],
    [0] * 63 + [129],
]
"""Group ends in 300 positions: empty, single, unaligned, short, decreasing and out of range."""
