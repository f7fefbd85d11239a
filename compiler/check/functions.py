"""How far each float function may be from its true value, with and without `fast_math`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...dialects.reference.pointwise import ON_FLOATS, gelu_gate
from ...dialects.reference.types import Array
from .ranges import ANY_FLOAT, NAN, TINY, ULP, ZERO, Range, corners, divide, multiply

_LEAST = 2.0**-149
_TANH_APPROX = 2.0**-10.9
_ONE = Range.of(1.0, 1.0)


@dataclass(frozen=True)
class _Increasing:
    """A function that never falls, and its errors. `fast_*` add to the others under `fast_math`."""

    ulps: float = 4
    ulps_per_unit: float = 0  # for each unit of the operand's magnitude
    absolute: float = 4 * _LEAST
    fast_relative: float = 2 * ULP
    fast_absolute: float = 0
    domain: float = -np.inf
    image: tuple[float, float] = (-np.inf, np.inf)


_POSITIVE = (0, np.inf)
_STEP = _Increasing(ulps=0, absolute=0, fast_relative=0)
_LOGARITHM = _Increasing(fast_absolute=4 * ULP, domain=0)

_INCREASING = {
    "floor": _STEP,
    "ceil": _STEP,
    "round": _STEP,
    "trunc": _STEP,
    "sqrt": _Increasing(ulps=0, absolute=0, domain=0, image=_POSITIVE),
    "exp": _Increasing(6, 1, image=_POSITIVE),
    "exp2": _Increasing(image=_POSITIVE),
    "expm1": _Increasing(ulps_per_unit=1, fast_absolute=4 * ULP, image=(-1, np.inf)),
    "log": _LOGARITHM,
    "log2": _LOGARITHM,
    "log1p": _Increasing(fast_absolute=4 * ULP, domain=-1),
    "tanh": _Increasing(fast_relative=_TANH_APPROX, image=(-1, 1)),
    "erf": _Increasing(image=(-1, 1)),
    "sigmoid": _Increasing(7, 1, fast_absolute=_TANH_APPROX / 2, image=(0, 1)),
    "softplus": _Increasing(8, 1, fast_absolute=4 * ULP, image=_POSITIVE),
}


def _increasing(name: str, x: Range, fast: bool) -> Range:
    rule = _INCREASING[name]
    flushes = fast and rule is not _STEP
    x = x.flushed() if flushes else x
    inside = x.clipped(rule.domain, np.inf).ends
    values = [ON_FLOATS[name](end) for end in inside]
    true = Range.of(values[0], values[-1], x.nan | (x.low < rule.domain)).replaced(x.high < rule.domain, NAN)
    relative = rule.ulps * ULP + fast * rule.fast_relative
    if rule.ulps_per_unit:
        relative = relative + rule.ulps_per_unit * ULP * np.fmin(x.magnitude, 128)
    result = true.padded(relative, rule.absolute + fast * rule.fast_absolute).clipped(*rule.image)
    return result.flushed() if flushes else result


def _periodic(name: str, x: Range, fast: bool) -> Range:
    """Sine and cosine, whose slope is at most 1."""
    middle, radius = ON_FLOATS[name]((x.low + x.high) / 2), (x.high - x.low) / 2
    true = Range.of(middle - radius, middle + radius).replaced(~x.finite, Range.of(-1.0, 1.0, True))
    absolute = 8 * ULP + 2 * ULP * np.fmin(x.magnitude, 1 / ULP) if fast else _LEAST
    limit = 1 + 8 * ULP * fast
    return true.padded(4 * ULP, absolute).clipped(-limit, limit).replaced(x.certain & ~x.finite, NAN)


def _reciprocal(x: Range, fast: bool) -> Range:
    return divide(_ONE, x.flushed()).padded(2 * ULP).flushed() if fast else divide(_ONE, x)


def quotient(a: Range, b: Range, fast: bool) -> Range:
    exact = divide(a, b)
    return exact.joined(multiply(a.flushed(), _reciprocal(b.rounded(), fast)).flushed()) if fast else exact


def power(a: Range, b: Range, fast: bool) -> Range:
    result = corners(np.power, a, b).joined(NAN, (a.low < 0) & (a.high > -np.inf) & (b.low % 1 > 0))
    for zero in (0.0, -0.0):
        result = result.joined(corners(np.power, Range.of(zero, zero), b), a.holds(0))
    wild = (
        (~b.certain & ((a.low < 0) | (a.holds(0) & (b.low < 0))))
        | (a.nan & b.holds(0))
        | (b.nan & a.holds(1))
    )
    relative = 8 * ULP
    if fast:
        exponent = np.fmin(np.abs(np.log2(result.magnitude)), 150)
        relative = np.fmin(4 * ULP * (4 + b.magnitude + exponent), 0.5)
    result = result.padded(relative, TINY if fast else 4 * _LEAST)
    return result.replaced(wild & ~(a.certain & b.certain), ANY_FLOAT)


def remainder(a: Range, b: Range) -> Range:
    """Exact, and monotonic for as long as the truncated quotient stays the same."""
    turns = corners(lambda x, y: np.trunc(x / y), a, b)
    smooth = turns.certain & (turns.magnitude < 1 / ULP) & ~b.holds(0)
    undefined = a.nan | b.nan | b.holds(0) | np.isinf(a.magnitude)
    limit = np.fmin(a.magnitude, b.magnitude)
    any_turn = Range.of(np.where(a.low < 0, -limit, 0), np.where(a.high > 0, limit, 0), undefined)
    settled = smooth | (a.certain & b.certain) | a.only_nan | b.only_nan
    return corners(np.fmod, a, b).replaced(~settled, any_turn)


def _tail(values: Sequence[Array], nan: Array, ulps_per_unit: float) -> Range:
    """From the first value to the last, of a function that falls off as exp(-u) does.

    An ulp of error in u costs the result u ulps, and u is about the logarithm of the result.
    """
    u = np.clip(-np.log(values[0]), 0, 128)
    return Range.of(values[0], values[-1], nan).padded((16 + ulps_per_unit * u) * ULP, 4 * _LEAST)


def gelu(x: Range, approximate: str, fast: bool) -> Range:
    gate = _tail([gelu_gate(end, approximate) for end in x.ends], x.nan, 6)
    if fast and approximate == "tanh":
        gate = gate.padded(0, _TANH_APPROX / 2)
    result = multiply(x, gate.clipped(0, 1)).joined(ZERO, x.magnitude < TINY)
    return result.padded(ULP, 2 * _LEAST).replaced(x.high == -np.inf, NAN)


def unary(name: str, x: Range, fast: bool) -> Range:
    match name:
        case "sin" | "cos":
            return _periodic(name, x, fast)
        case "recip":
            return _reciprocal(x, fast)
        case "rsqrt":
            return divide(_ONE, _increasing("sqrt", x, fast)).padded(4 * ULP)
        case "erfc":
            return _tail([ON_FLOATS[name](end) for end in x.ends[::-1]], x.nan, 3).clipped(0, 2)
        case "silu":
            return multiply(x, _increasing("sigmoid", x, fast))
        case _:
            return _increasing(name, x, fast)
