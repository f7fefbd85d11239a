"""The ranges of matmuls and reductions, whose order of summation is the backend's to choose."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...dialects.core.types import Element, type_of
from ...dialects.epi import Matmul, ReductionOp
from ...dialects.reference.functions import groups_in
from ...dialects.reference.matmul import contract, spread_scales
from ...dialects.reference.reduce import reduce_last
from ...dialects.reference.types import Array, convert
from .functions import quotient
from .ranges import ANY_FLOAT, HUGE, NAN, TINY, ULP, Range, absolute, corners, negate

F32_BITS = 24
_FP8_ACCUMULATOR_BITS = 13
_FP8_PROMOTION_INTERVAL = 128


def quantum_of(values: Array) -> Array:
    """The greatest power of two that divides each finite value; infinite for zero."""
    fraction, exponent = np.frexp(values)
    mantissa = (fraction * 2.0**53).astype(np.int64)
    return np.where(values == 0, np.inf, np.ldexp((mantissa & -mantissa) * 1.0, exponent - 53))


def _chain(terms: int) -> float:
    """How many roundings of a sum may all err the same way. In longer chains they mostly cancel."""
    return min(terms, 16 * math.sqrt(terms))


def truncations(terms: int) -> float:
    """The same for the tensor cores, whose errors all go towards zero."""
    return min(terms, 8 * math.sqrt(terms) + terms / 4) + 4


def _as_tf32(x: Range) -> Range:
    """The values as they are, truncated to tf32, or rounded to it."""
    bits = [np.asarray(end, np.float32).view(np.uint32) for end in x.ends]
    narrowed = ((each + np.uint32(bias)) & np.uint32(0xFFFFE000) for each in bits for bias in (0, 0x1000))
    return x.joined(Range.spanning(each.view(np.float32).astype(np.float64) for each in narrowed), x.finite)


def scaled_operands(op: Matmul, operands: Sequence[Range]) -> list[Range]:
    factors = [each.converted(Element.f32).rounded() for each in operands[:2]]
    if op.attr("precision") == "tf32":
        factors = [_as_tf32(each) for each in factors]
    for side, given in enumerate(operands[-2:] if op.scales else ()):
        shape = factors[side].low.shape
        scales = given.map(lambda array, at=side, to=shape: spread_scales(op, at, array, to))
        factors[side] = corners(np.multiply, factors[side], scales)
    return factors


def matmul_range(op: Matmul, operands: Sequence[Range]) -> Range:
    element = op.type.element
    lows = [each.low for each in operands]
    a, b = scaled_operands(op, operands)

    def multiplied(left: Array, right: Array) -> Array:
        return contract(op, np.asarray(left, np.float64), np.asarray(right, np.float64), lows)

    def reached(in_a: Array, in_b: Array) -> Array:
        return multiplied(in_a, np.ones(in_b.shape)) + multiplied(np.ones(in_a.shape), in_b) > 0

    (a_mid, a_radius), (b_mid, b_radius) = (
        [np.where(x.finite, part / 2, 0) for part in (x.high + x.low, x.high - x.low)] for x in (a, b)
    )
    middle, spread = multiplied(a_mid, b_mid), np.zeros(())
    if a_radius.any() or b_radius.any():
        spread = multiplied(np.abs(a_mid), b_radius) + multiplied(a_radius, np.abs(b_mid) + b_radius)
    if element.is_float:
        mass = multiplied(np.abs(a_mid), np.abs(b_mid)) + spread
        quantum = quantum_of(a_mid).min(initial=np.inf) * quantum_of(b_mid).min(initial=np.inf)
        error = _accumulation_error(op, a_mid.shape[-1], middle, mass, 0 if spread.any() else quantum)
        result = Range.of(middle - spread - error, middle + spread + error).rounded()
        result = result.replaced(mass + error > HUGE, ANY_FLOAT)
    else:
        result = Range.point(convert(middle.astype(np.int64), element), element)
        result = result.replaced(spread > 0, Range.anything(element))
    if not (a.finite.all() and b.finite.all()):
        special = Range.point(multiplied(a.low, b.low), element)
        special = special.replaced(reached(~a.certain, ~b.certain), ANY_FLOAT)
        result = result.replaced(reached(~a.finite, ~b.finite), special)
    unknown_groups = op.ends is not None and not operands[2].certain.all()
    return result.replaced(np.full(middle.shape, unknown_groups), Range.anything(element))


def _accumulation_error(op: Matmul, terms: int, total: Array, mass: Array, quantum: float) -> Array:
    """What tensor cores lose in a sum of multiples of `quantum`, whose magnitudes add up to `mass`.

    They truncate, and no partial sum is above `(mass + |total|) / 2`. For fp8 they keep fewer bits, until
    the partial sum is added to an f32 one. A sum whose every part fits those bits is exact.
    """
    size = np.abs(total)
    error, bits = truncations(terms) * ULP * (mass + size) / 2 + terms * TINY, F32_BITS
    if type_of(op.operands[0]).element.bits <= 8:
        run = terms if op.attr("fast_accum") else min(terms, _FP8_PROMOTION_INTERVAL)
        bits = _FP8_ACCUMULATOR_BITS
        error = error + 2.0 ** -(bits + 1) * ((run / 32 + 8) * mass + run * size)
    return np.where((mass == 0) | ((mass < quantum * 2.0**bits) & (quantum >= TINY)), 0, error)


def reduction_range(op: ReductionOp, operand: Range, sizes: Mapping[str, int], fast: bool) -> Range:
    element, kind = op.compute_element, op.kind
    operand = operand if kind in ("sum", "mean") else operand.rounded()
    x = operand.converted(element).map(lambda array: groups_in(op, array, sizes))
    terms = x.low.shape[-1]
    if terms == 0 or (not element.is_float and x.certain.all()):
        return Range.point(reduce_last(kind, convert(x.low, element)), op.reduced_type.element)
    match kind:
        case "argmax" | "argmin":
            return _first_greatest(x, kind == "argmin")
        case "max" | "any":
            return Range.of(x.low.max(axis=-1), x.high.max(axis=-1), x.nan.any(axis=-1))
        case "min" | "all":
            return Range.of(x.low.min(axis=-1), x.high.min(axis=-1), x.nan.any(axis=-1))
        case _ if not element.is_float:
            ends = Range.spanning(reduce_last(kind, convert(end, element)).astype(np.int64) for end in x.ends)
            unwrapped = (
                kind == "sum" and np.abs(x.low * 1.0).sum(axis=-1) + np.abs(x.high * 1.0).sum(axis=-1) < 2**31
            )
            return ends.replaced(~(x.certain.all(axis=-1) | unwrapped), Range.anything(element))
        case "sum":
            return sum_range(x)
        case "mean":
            return quotient(sum_range(x), Range.of(float(terms), float(terms)), fast)
        case "prod":
            return _product(x)
        case _:
            true = Range.of(reduce_last(kind, x.low), reduce_last(kind, x.high), x.nan.any(axis=-1))
            return true.padded(4 * ULP, ULP * (_chain(terms) / 2 + 8 * math.log(terms) + 32))


def sum_range(x: Range) -> Range:
    """A rounded sum never falls when a term rises, so each end is the sum of the terms' ends."""
    ends: list[Array] = []
    overflows = np.zeros((), np.bool_)
    for end, direction in ((x.low, -1), (x.high, 1)):
        finite = np.where(np.isfinite(end), end, 0)
        mass = np.abs(finite).sum(axis=-1)
        error = _chain(end.shape[-1]) * ULP / 2 * mass
        exact = mass < quantum_of(finite).min(axis=-1) * 2.0**F32_BITS
        total = end.sum(axis=-1) + direction * np.where(exact, 0, error)
        ends.append(np.where(np.isnan(total), direction * np.inf, total))
        overflows = overflows | (mass + error > HUGE)
    clash = (x.low == -np.inf).any(axis=-1) & (x.high == np.inf).any(axis=-1)
    certain_clash = (x.high == -np.inf).any(axis=-1) & (x.low == np.inf).any(axis=-1)
    result = Range.of(ends[0], ends[1], x.nan.any(axis=-1) | clash).rounded().replaced(overflows, ANY_FLOAT)
    return result.replaced(x.only_nan.any(axis=-1) | certain_clash, NAN)


def _product(x: Range) -> Range:
    terms, size = x.low.shape[-1], absolute(x)
    peak = np.maximum(size.high, 1).prod(axis=-1)  # no partial product is greater
    trough = np.where(size.high == 0, 1, np.minimum(size.low, 1)).prod(axis=-1)
    digits = np.where(size.high == 0, 1, size.high / quantum_of(size.high)).prod(axis=-1)
    exact = x.certain.all(axis=-1) & (digits < 2.0**F32_BITS)
    positive = Range.of(size.low.prod(axis=-1), size.high.prod(axis=-1)).padded(
        np.where(exact, 0, min(terms * ULP, 0.5)), np.where(trough < 2 * TINY, terms * TINY * peak, 0)
    )
    signed = positive.replaced((x.high < 0).sum(axis=-1) % 2 == 1, negate(positive))
    result = signed.joined(negate(signed), x.holds(0).any(axis=-1))
    wild = (peak > HUGE / 2) | x.nan.any(axis=-1)
    return result.replaced(wild, ANY_FLOAT).replaced(x.only_nan.any(axis=-1), NAN)


def _first_greatest(x: Range, reverse: bool) -> Range:
    """From the first to the last index that may hold the first greatest value. NaN is the greatest."""
    if x.is_float:
        x = (negate(x) if reverse else x).clipped(-2 * HUGE, 2 * HUGE)
        low, high = np.where(x.only_nan, np.inf, x.low), np.where(x.nan, np.inf, x.high)
    else:
        low, high = (~x.high, ~x.low) if reverse else (x.low, x.high)
    so_far = np.maximum.accumulate(low, axis=-1)
    possible = high >= so_far[..., -1:]
    possible[..., 1:] &= high[..., 1:] > so_far[..., :-1]
    return Range.of(possible.argmax(axis=-1), possible.shape[-1] - 1 - possible[..., ::-1].argmax(axis=-1))
