"""The transcendental functions, with no branch.

Each keeps its relative accuracy over the whole range of f32, subnormal results included, even if every MUFU
instruction makes the worst error that PTX allows it. The polynomials are minimax fits, lowest power first.
"""

import math

from .dsl import Value, compute, constant
from .floats import (
    fma,
    instruction,
    magnitude,
    maximum,
    minimum,
    mufu_ex2,
    mufu_lg2,
    mufu_rcp,
    nearest_integer,
    negated,
    polynomial,
    product,
    sum_,
    with_sign_of,
)

LOG2_E, LN_2 = math.log2(math.e), math.log(2)

# fmt: off
_EXPM1 = (1, 0.50000006, 0.16666713, 0.041666213, 0.008330364, 0.0013896234, 0.00020366682, 2.472478e-05)
"""expm1(x) / x, for |x| <= 1."""
_LOG1P = (1, -0.49999776, 0.3333514, -0.25017354, 0.19953488, -0.16313525, 0.14434303, -0.1505124,
          0.13246371, -0.05471384)
"""log1p(x) / x, for |log2(1 + x)| <= 0.75."""
_LOG1P_TO_ONE = (1, -0.4999818, 0.33284035, -0.24536659, 0.17846525, -0.10901164, 0.044977583, -0.008776128)
"""log1p(x) / x, for x from 0 to 1."""
_TANH = (1, -0.33332014, 0.13302353, -0.05166094, 0.0147766)
"""tanh(x) / x in powers of x^2, for |x| <= 0.65."""
_ERF = (1.1283791, -0.3761218, 0.1127672, -0.026467457, 0.004275786)
"""erf(x) / x in powers of x^2, for |x| <= 0.7."""
_LOG2_ERFC = (-1.6279097, -0.91839886, -0.14857283, 0.028466072, -0.0010266614, -0.0013317395,
              0.00039619586, -3.9315044e-05)
"""log2(erfc(x)) / x for x >= 0, fitted to the absolute error of erfc. It falls without limit."""
_ERFC_TAIL = (0.5646794, 1.1090531, 2.272647, 0.46693382, 12.914479, -23.562683, 11.740447)
"""exp(x^2) erfc(x) / r in powers of r = 1 / (x + 2), for x >= 0."""
_SIN = (1, -0.16666615, 0.008330249, -0.00019313698)
"""sin(x) / x in powers of x^2, for |x| <= 1."""
_COS = (1, -0.49999997, 0.041666415, -0.0013882116, 2.4072817e-05)
"""cos(x) in powers of x^2, for |x| <= 1."""
_ATANH_TAIL = (0.9617967, 0.5770789, 0.41192147, 0.33662468)
"""2 log2(e) (atanh(u) - u) / u^3 in powers of u^2, for |u| <= 0.172."""
# fmt: on

# Without `.ftz`, ptxas scales subnormals around these by two predicated instructions.
exp2, rsqrt, _coarse_log2 = (instruction(f"{name}.approx.f32") for name in ("ex2", "rsqrt", "lg2"))


def exp(x: Value) -> Value:
    """The square of its root, so that a subnormal result is rounded and not flushed."""
    root = mufu_ex2(product(x, LOG2_E / 2))
    return product(root, root)


def expm1(x: Value) -> Value:
    far = sum_(mufu_ex2(product(x, LOG2_E)), -1)
    return (magnitude(x) < 1.0).select(product(x, polynomial(x, _EXPM1)), far)


def _logarithm(coarse: Value, excess: Value, of_two: float) -> Value:
    """That of `1 + excess`, in the base where 2 has `of_two`. MUFU's `coarse` log2 serves away from 1."""
    near = product(excess, polynomial(excess, [each * of_two / LN_2 for each in _LOG1P]))
    return (magnitude(coarse) < 0.75).select(near, coarse if of_two == 1 else product(coarse, of_two))


def log(x: Value) -> Value:
    return _logarithm(_coarse_log2(x), sum_(x, -1), LN_2)


def log2(x: Value) -> Value:
    return _logarithm(_coarse_log2(x), sum_(x, -1), 1)


def log1p(x: Value) -> Value:
    return _logarithm(mufu_lg2(sum_(x, 1)), x, LN_2)


def softplus(x: Value) -> Value:
    tail = exp(negated(magnitude(x)))
    return fma(tail, polynomial(tail, _LOG1P_TO_ONE), maximum(x, 0))


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)), with the denominator scaled by 2^-24 to keep it finite and its reciprocal normal."""
    return mufu_rcp(sum_(mufu_ex2(fma(x, -LOG2_E, -24)), 2.0**-24)) * 2.0**-24


def _odd_near_zero(x: Value, limit: float, coefficients: tuple[float, ...], far: Value) -> Value:
    return (magnitude(x) < limit).select(product(x, polynomial(product(x, x), coefficients)), far)


def offset_tanh(x: Value) -> Value:
    """For a sum with a constant: near zero, only its absolute error is small."""
    return with_sign_of(x, fma(mufu_rcp(sum_(mufu_ex2(product(magnitude(x), 2 * LOG2_E)), 1)), -2, 1))


def tanh(x: Value) -> Value:
    return _odd_near_zero(x, 0.65, _TANH, offset_tanh(x))


def offset_erf(x: Value) -> Value:
    """For a sum with a constant: near zero, only its absolute error is small."""
    size = magnitude(x)
    return with_sign_of(x, sum_(negated(mufu_ex2(product(size, polynomial(size, _LOG2_ERFC)))), 1))


def erf(x: Value) -> Value:
    return _odd_near_zero(x, 0.7, _ERF, offset_erf(x))


def erfc(x: Value) -> Value:
    """exp(-x^2) times a slowly varying tail. The exponential is applied as two roots, as in `exp`."""
    r = mufu_rcp(sum_(magnitude(x), 2))
    root = mufu_ex2(product(product(x, x), -LOG2_E / 2))
    positive = product(product(product(polynomial(r, _ERFC_TAIL), r), root), root)
    return (x < 0.0).select(sum_(negated(positive), 2), positive)


_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
"""The first 224 bits after the point."""


def _quarter_turns(x: Value) -> Value:
    """|x| / (pi / 2) modulo 4, with 62 bits after the point, for |x| >= 1.

    This is Payne and Hanek's reduction. The exponent picks 96 bits of 2 / pi: those before them add whole
    turns, and those after them nothing.
    """
    bits = x.view("i32")
    power = (bits >> 23) - 127
    table = [_TWO_OVER_PI >> 25 + 32 * i & 0xFFFFFFFF for i in reversed(range(7))]  # 25 zeros lead
    later, odd = ((power & bit).compare("ne", 0) for bit in (64, 32))
    five = [later.select(table[i + 2], table[i]) for i in range(5)]
    four = [odd.select(five[i + 1], five[i]) for i in range(4)]
    high, middle, low = (
        compute("shf.l.wrap.b32 $0, $1, $2, $3;", "i32", four[i + 1], four[i], power) for i in range(3)
    )
    significand = bits & 0x7FFFFF | 0x800000
    wide = significand.to("i64")
    return ((significand * high).to("i64") << 32) + wide * middle + (wide * low >> 32)


def _sine(x: Value, more_quarters: int) -> Value:
    """The sine of |x| plus some quarter turns."""
    turns, small = _quarter_turns(x), magnitude(x) < 1.0
    nearest = (turns >> 32).to("i32") + (1 << 29)  # in its top two bits
    rest = product((turns << 2).convert("sitofp", "f32"), math.pi / 2**65)
    angle = small.select(magnitude(x), fma(x, 0, rest))  # NaN unless x is finite
    quarters = small.select(0, nearest) + (more_quarters << 30)
    square = product(angle, angle)
    odd = (quarters & 1 << 30).compare("ne", 0)
    return _flipped(odd.select(polynomial(square, _COS), product(angle, polynomial(square, _SIN))), quarters)


def _flipped(x: Value, bits: Value) -> Value:
    """Negated where the top one of `bits` is set."""
    return (x.view("i32") ^ bits & 1 << 31).view("f32")


def sin(x: Value) -> Value:
    return _flipped(_sine(x, 0), x.view("i32"))


def cos(x: Value) -> Value:
    return _sine(x, 1)


_TWICE_LOG2_E = (2.88539, 3.851926e-08)
"""As the sum of two f32."""
_ROOT_HALF = 0x3F3504F3
_INTEGERS = 1.5 * 2**23
"""Adding this rounds to an integer, which is then in the low bits."""


def _long_log2(x: Value) -> tuple[Value, Value]:
    """As the sum of two f32, to about 2^-29 of itself. The first also serves zero, infinity and NaN."""
    subnormal = x < 2.0**-126
    x = subnormal.select(product(x, 2.0**24), x)
    shift = x.view("i32") - _ROOT_HALF & 0xFF800000
    exponent = fma(shift.convert("sitofp", "f32"), 2.0**-23, subnormal.select(-24, constant(0, "f32")))
    excess = sum_((x.view("i32") - shift).view("f32"), -1)

    # log(1 + excess) = 2 atanh(u + u_low), where u + u_low = excess / (2 + excess).
    inverse = mufu_rcp(sum_(excess, 2))
    u = product(excess, inverse)
    u_low = product(fma(negated(u), excess, fma(u, -2, excess)), inverse)
    square, (slope, slope_low) = product(u, u), _TWICE_LOG2_E
    high = fma(u, slope, exponent)
    low = fma(fma(square, slope, slope), u_low, fma(u, slope, sum_(exponent, negated(high))))
    low = fma(u, fma(square, polynomial(square, _ATANH_TAIL), slope_low), low)

    total, coarse = sum_(high, low), mufu_lg2(x)
    return (magnitude(coarse) < math.inf).select(total, coarse), sum_(low, sum_(high, negated(total)))


def _long_exp2(high: Value, low: Value) -> Value:
    """Of a sum. Its even part is applied as two equal factors, each of which is a normal number."""
    low = (magnitude(high) < 250.0).select(low, 0)
    high = minimum(maximum(high, -250), 250)
    half = fma(high, 0.5, _INTEGERS)
    factor = ((half.view("i32") << 23) + (127 << 23)).view("f32")
    rest = sum_(fma(sum_(half, -_INTEGERS), -2, high), low)
    return product(product(mufu_ex2(rest), factor), factor)


def pow_(a: Value, b: Value) -> Value:
    high, low = _long_log2(magnitude(a))
    power = product(b, high)
    size = _long_exp2(power, fma(b, low, fma(b, high, negated(power))))
    size = (b.equals(0) | magnitude(a).equals(1)).select(1, size)
    half, whole = product(b, 0.5), nearest_integer(b).equals(b)
    signed = nearest_integer(half).equals(half).select(size, with_sign_of(a, size))
    return whole.select(signed, ((a < 0.0) & (a > -math.inf)).select(math.nan, size))
