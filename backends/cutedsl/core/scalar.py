"""The pointwise ops on one element. Operands already have the type that the op computes in.

Functions named `fast_*` serve `fast_math`. All others keep their relative accuracy over the whole range of
f32, subnormal results included.
"""

import math
from collections.abc import Callable
from functools import partial

from . import formats
from .dsl import Value, compute, constant, library

_LOG2_E = math.log2(math.e)
_ERFC_TAIL = (0.5646794, 1.1090531, 2.272647, 0.46693382, 12.914479, -23.562683, 11.740447)
"""exp(x^2) erfc(x) / r as a minimax polynomial in r = 1 / (x + 2), lowest power first, for x >= 0."""
_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


def _instruction(name: str) -> Callable[..., Value]:
    def apply(*operands: Value) -> Value:
        return compute(f"{name} {', '.join(f'${i}' for i in range(len(operands) + 1))};", "f32", *operands)

    return apply


cast = formats.cast
bitcast = Value.view
select = Value.select
add, sub, mul = Value.__add__, Value.__sub__, Value.__mul__
and_, or_, xor = Value.__and__, Value.__or__, Value.__xor__
floor, ceil, round_, trunc = (_instruction(f"cvt.{mode}.f32.f32") for mode in ("rmi", "rpi", "rni", "rzi"))
sqrt, recip = _instruction("sqrt.rn.f32"), _instruction("rcp.rn.f32")
rsqrt, exp, exp2, expm1, log, log2, log1p, sin, cos, tanh, erf = (
    partial(library, name)
    for name in ("rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf")
)
fast_sqrt, fast_rsqrt, fast_recip, fast_exp2, fast_log2, fast_sin, fast_cos = (
    _instruction(f"{name}.approx.ftz.f32") for name in ("sqrt", "rsqrt", "rcp", "ex2", "lg2", "sin", "cos")
)
fast_tanh, _fma = _instruction("tanh.approx.f32"), _instruction("fma.rn.f32")


def unfused_mul(a: Value, b: Value) -> Value:
    """A multiplication that is always rounded, so that a value computed twice has the same bits."""
    return _instruction("mul.rn.f32")(a, b) if a.element == "f32" else a * b


def pick(condition: Value, chosen: Value, other: Value | int = 0) -> Value:
    return condition.select(chosen, other)


def neg(x: Value) -> Value:
    return _instruction("neg.f32")(x) if x.element == "f32" else 0 - x


def abs_(x: Value) -> Value:
    return library("absf", x) if x.element == "f32" else (x < 0).select(0 - x, x)


def not_(x: Value) -> Value:
    return x ^ -1


def min_(a: Value, b: Value) -> Value:
    return _instruction("min.NaN.f32")(a, b) if a.element == "f32" else a.binary("minsi", b)


def max_(a: Value, b: Value) -> Value:
    return _instruction("max.NaN.f32")(a, b) if a.element == "f32" else a.binary("maxsi", b)


def _plain_divisor(b: Value) -> Value:
    """`b`, or 1 where dividing by it is undefined or can overflow."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def div(a: Value, b: Value) -> Value:
    if a.element == "f32":
        return a.binary("divf", b)
    return b.equals(0).select(0, b.equals(-1).select(0 - a, a.binary("divsi", _plain_divisor(b))))


def fast_div(a: Value, b: Value) -> Value:
    return a * fast_recip(b) if a.element == "f32" else div(a, b)


def rem(a: Value, b: Value) -> Value:
    return a.binary("remf", b) if a.element == "f32" else a.binary("remsi", _plain_divisor(b))


def pow_(a: Value, b: Value) -> Value:
    return library("powf", a, b)


def _shift(instruction: str, x: Value, count: Value) -> Value:
    width = formats.BITS[x.element]
    clamped = count.binary("maxsi", 0).binary("minsi", width).to("i32")
    return compute(f"{instruction}{width} $0, $1, $2;", x.element, x, clamped)


shl, shr = partial(_shift, "shl.b"), partial(_shift, "shr.s")


def cmp(a: Value, b: Value, predicate: str) -> Value:
    if a.element == "f32":
        return a.compare(_PREDICATES[predicate], b)
    return a.compare(predicate if predicate in ("eq", "ne") else "s" + predicate, b)


def fast_exp(x: Value) -> Value:
    return fast_exp2(x * _LOG2_E)


def fast_log(x: Value) -> Value:
    return fast_log2(x) * math.log(2)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)). The hardware's exp2 and reciprocal are good to 2 ulp, but flush subnormals.

    So exp(-x) is the square of its root, and the denominator is scaled to keep its reciprocal normal.
    """
    root, scale = fast_exp2(x * (-_LOG2_E / 2)), constant(2.0**-32, "f32")
    return fast_recip(_fma(root * scale, root, scale)) * scale


def erfc(x: Value) -> Value:
    """exp(-x^2) times a slowly varying tail, in under half the instructions of libdevice's, with no branch.

    The exponential is applied as two roots, so that a subnormal result is rounded and not flushed.
    """
    r = fast_recip(abs_(x) + 2.0)
    *lower, tail = (constant(coefficient, "f32") for coefficient in _ERFC_TAIL)
    for coefficient in reversed(lower):
        tail = _fma(tail, r, coefficient)
    root = fast_exp2(x * x * (-_LOG2_E / 2))
    positive = unfused_mul(tail * r * root, root)
    return (x < 0.0).select(2.0 - positive, positive)


def fast_sigmoid(x: Value) -> Value:
    return fast_tanh(x * 0.5) * 0.5 + 0.5


def softplus(x: Value) -> Value:
    return max_(x, constant(0, "f32")) + log1p(exp(neg(abs_(x))))


COMBINE: dict[str, Callable[[Value, Value], Value]] = {"sum": add, "prod": mul, "max": max_, "min": min_}


def identity(kind: str, element: str) -> Value:
    """The result of a reduction over nothing."""
    limit = 1 << formats.BITS[element] - 1
    lowest, highest = (-math.inf, math.inf) if element == "f32" else (-limit, limit - 1)
    return constant({"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind], element)
