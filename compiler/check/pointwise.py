"""The range of a pointwise op's result, from the ranges of its operands."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from ...dialects.core.types import Element, integer_range, type_of
from ...dialects.epi import PointwiseOp
from ...dialects.reference.pointwise import ON_FLOATS, PREDICATES, pointwise
from ...dialects.reference.types import DTYPES, Array, convert
from . import functions
from .ranges import Range, absolute, add, boolean, maximum, minimum, multiply, negate


def pointwise_range(op: PointwiseOp, operands: Sequence[Range], fast: bool) -> Range:
    element = op.compute_element
    values = [each.converted(element) for each in operands]
    match op.mnemonic, values:
        case "select", (_, a, b):
            condition = operands[0]
            shape = np.broadcast_shapes(condition.low.shape, a.low.shape, b.low.shape)
            otherwise = b.map(lambda array: np.broadcast_to(array, shape))
            return otherwise.replaced(condition.low == 1, a).joined(a, ~condition.certain)
        case "min", (a, b):
            return minimum(a, b)
        case "max", (a, b):
            return maximum(a, b)
        case "relu", (a,):
            return maximum(a, Range.point(np.zeros(()), element))
        case "clamp", (a, low, high):
            return minimum(maximum(a, low), high)
        case "cmp", (a, b):
            return _compare(op.attr("pred"), a.rounded(), b.rounded())
        case "cast", (a,):
            return _cast(op, a)
        case "bitcast", (a,):
            return _bitcast(op, a)
        case _:
            return _on_floats(op, values, fast) if element.is_float else _on_integers(op, values)


def _on_floats(op: PointwiseOp, values: Sequence[Range], fast: bool) -> Range:
    a, b = values[0], values[-1]
    match op.mnemonic:
        case "neg":
            return negate(a)
        case "abs":
            return absolute(a)
        case "add":
            return add(a, b)
        case "sub":
            return add(a, negate(b))
        case "mul":
            return multiply(a, b)
        case "div":
            return functions.quotient(a, b, fast)
        case "rem":
            return functions.remainder(a.rounded(), b.rounded())
        case "pow":
            return functions.power(a.rounded(), b.rounded(), fast)
        case "gelu":
            return functions.gelu(a.rounded(), op.attr("approximate"), fast)
        case name:
            return functions.unary(name, a.rounded(), fast)


def _on_integers(op: PointwiseOp, values: Sequence[Range]) -> Range:
    """Exact where the operands are. Elsewhere a monotonic op that cannot wrap keeps its ends."""
    element, name = op.compute_element, op.mnemonic
    combinations = list(product(*(each.ends for each in values)))
    result = Range.spanning(pointwise(op, ends).astype(np.int64) for ends in combinations)
    if len(combinations) == 1 or element is Element.i1 or name == "not":
        return result
    a, b = values[0], values[-1]
    trusted = reduce(np.logical_and, (each.certain for each in values))
    if name in ("neg", "abs", "add", "sub", "mul"):
        unwrapped = Range.spanning(ON_FLOATS[name](*(end * 1.0 for end in ends)) for ends in combinations)
        trusted = trusted | (unwrapped.magnitude < min(integer_range(element)[1], 2.0**62))
        result = result.joined(Range.of(0, 0), name == "abs" and a.holds(0))
    elif name in ("shr", "div"):
        keeps_order = (a.low >= 0) | (a.high < 0) if name == "shr" and op.attr("logical") else True
        trusted = trusted | (b.certain & (b.low >= 0) & keeps_order)
    return result.replaced(~trusted, Range.anything(element))


def _compare(predicate: str, a: Range, b: Range) -> Range:
    nan, ordered = a.nan | b.nan, ~(a.only_nan | b.only_nan)
    if predicate in ("eq", "ne"):
        equal = (a.low <= b.high) & (b.low <= a.high)
        unequal = nan | (a.low != b.high) | (b.low != a.high)
        return boolean(equal, unequal) if predicate == "eq" else boolean(unequal, equal)
    one, other = PREDICATES[predicate](a.low, b.high), PREDICATES[predicate](a.high, b.low)
    return boolean((one | other) & ordered, ~(one & other) | nan)


def _cast(op: PointwiseOp, a: Range) -> Range:
    to = type_of(op.result).element
    if to is Element.f32:
        return a.converted(to)
    low, high, nan = (Range.point(pointwise(op, [end]), to) for end in (a.low, a.high, np.float32("nan")))
    return Range.of(low.low, high.high).joined(nan, a.nan)


def _bitcast(op: PointwiseOp, a: Range) -> Range:
    """Values of one sign are in the order of their bits, or its reverse, in every type."""
    source, to = op.compute_element, type_of(op.result).element
    if source is to:
        return a

    def recast(end: Array) -> Array:
        return Range.point(convert(end, source).view(DTYPES[to]), to).low

    low, high = recast(a.low), recast(a.high)
    result = Range.spanning([low, high])
    one_sign = (a.low > 0) | (a.high < 0) if source.is_float else (a.low >= 0) | (a.high < 0)
    ordered = one_sign & ~a.nan & (np.signbit(low) == np.signbit(high)) & (a.certain | ~result.nan)
    return result.replaced(~ordered, Range.anything(to))
