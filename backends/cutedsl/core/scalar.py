"""The pointwise ops on one element. Operands already have the type that the op computes in.

Functions named `fast_*` serve `fast_math`. A name such as `narrow_div` is a form of an op that
`passes/simplify/forms.py` chooses where it changes nothing that matters.
"""

import math
from collections.abc import Callable
from functools import partial

from . import floats, formats, functions, rounded
from .dsl import Value, compute, constant, library
from .floats import instruction

_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}

cast = formats.cast
bitcast = Value.view
select = Value.select
add, sub, mul = Value.__add__, Value.__sub__, Value.__mul__
and_, or_, xor = Value.__and__, Value.__or__, Value.__xor__
floor, ceil, round_, trunc = (instruction(f"cvt.{mode}.f32.f32") for mode in ("rmi", "rpi", "rni", "rzi"))

sqrt, recip = rounded.sqrt, rounded.recip
fraction_div, narrow_div, power_div = rounded.fraction_div, rounded.narrow_div, rounded.power_div
exp, exp2, expm1 = functions.exp, functions.exp2, functions.expm1
log, log2, log1p = functions.log, functions.log2, functions.log1p
rsqrt, pow_, sin, cos = functions.rsqrt, functions.pow_, functions.sin, functions.cos
sigmoid, softplus = functions.sigmoid, functions.softplus
tanh, erf, erfc = functions.tanh, functions.erf, functions.erfc
offset_tanh, offset_erf = functions.offset_tanh, functions.offset_erf

fast_sqrt, fast_rsqrt, fast_recip, fast_exp2, fast_log2, fast_sin, fast_cos = (
    instruction(f"{name}.approx.ftz.f32") for name in ("sqrt", "rsqrt", "rcp", "ex2", "lg2", "sin", "cos")
)
fast_tanh = instruction("tanh.approx.f32")


def unfused_mul(a: Value, b: Value) -> Value:
    """A multiplication that is always rounded, so that a value computed twice has the same bits."""
    return floats.product(a, b) if a.element == "f32" else a * b


def pick(condition: Value, chosen: Value, other: Value | int = 0) -> Value:
    return condition.select(chosen, other)


def neg(x: Value) -> Value:
    return floats.negated(x) if x.element == "f32" else 0 - x


def abs_(x: Value) -> Value:
    return library("absf", x) if x.element == "f32" else (x < 0).select(0 - x, x)


def not_(x: Value) -> Value:
    return x ^ -1


def min_(a: Value, b: Value) -> Value:
    return floats.minimum(a, b) if a.element == "f32" else a.binary("minsi", b)


def max_(a: Value, b: Value) -> Value:
    return floats.maximum(a, b) if a.element == "f32" else a.binary("maxsi", b)


def _plain_divisor(b: Value) -> Value:
    """`b`, or 1 where dividing by it is undefined or can overflow."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def div(a: Value, b: Value) -> Value:
    if a.element == "f32":
        return rounded.quotient(a, b)
    return b.equals(0).select(0, b.equals(-1).select(0 - a, a.binary("divsi", _plain_divisor(b))))


def fast_div(a: Value, b: Value) -> Value:
    return a * fast_recip(b) if a.element == "f32" else div(a, b)


def rem(a: Value, b: Value) -> Value:
    return a.binary("remf", b) if a.element == "f32" else a.binary("remsi", _plain_divisor(b))


def _shift(instruction: str, x: Value, count: Value) -> Value:
    width = formats.BITS[x.element]
    clamped = count.binary("maxsi", 0).binary("minsi", width).to("i32")
    return compute(f"{instruction}{width} $0, $1, $2;", x.element, x, clamped)


shl, shr = partial(_shift, "shl.b"), partial(_shift, "shr.s")


def foldable_shr(x: Value, count: Value) -> Value:
    """The same as `shr`, with no inline PTX, so that LLVM can merge it with the masks around it."""
    return x.binary("shrsi", count.binary("maxsi", 0).binary("minsi", formats.BITS[x.element] - 1))


def cmp(a: Value, b: Value, predicate: str) -> Value:
    if a.element == "f32":
        return a.compare(_PREDICATES[predicate], b)
    return a.compare(predicate if predicate in ("eq", "ne") else "s" + predicate, b)


def fast_exp(x: Value) -> Value:
    return fast_exp2(x * functions.LOG2_E)


def fast_log(x: Value) -> Value:
    return fast_log2(x) * functions.LN_2


def fast_sigmoid(x: Value) -> Value:
    return fast_tanh(x * 0.5) * 0.5 + 0.5


COMBINE: dict[str, Callable[[Value, Value], Value]] = {"sum": add, "prod": mul, "max": max_, "min": min_}


def identity(kind: str, element: str) -> Value:
    """The result of a reduction over nothing."""
    limit = 1 << formats.BITS[element] - 1
    lowest, highest = (-math.inf, math.inf) if element == "f32" else (-limit, limit - 1)
    return constant({"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind], element)
