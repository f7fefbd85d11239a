"""Correctly rounded quotients and square roots over the whole range of f32, with no branch.

ptxas expands `div.rn`, `rcp.rn` and `sqrt.rn` to a call that few operands take, but that makes each element
a basic block of its own. Here powers of two move every operand into the range where no call is needed.

In that range, one Newton step from MUFU's reciprocal or reciprocal root rounds correctly. That is more than
PTX's error bounds imply, but ptxas's expansions depend on it too.
"""

import math
from typing import NamedTuple

from .dsl import Value, constant
from .floats import (
    fma,
    greatest,
    instruction,
    least,
    limited,
    magnitude,
    mufu_rcp,
    mufu_rsqrt,
    negated,
    product,
    with_sign_of,
)

_EXPONENT = 0x7F800000
_MAGNIFIED = 2.0**52
"""Makes a correction to a subnormal quotient a normal number, with 24 more bits below it."""
_SHRUNK = 2.0**-44
"""Keeps a huge dividend finite when it is scaled as its divisor is."""
_product_towards_zero = instruction("mul.rz.f32")


def _scaled_if(condition: Value, x: Value, scale: float) -> Value:
    return condition.select(product(x, scale), x)


def recip(x: Value) -> Value:
    """The step is not scaled, so a subnormal result is rounded once. Such a result needs the second order."""
    scale = (magnitude(x) < 1.0).select(constant(2.0**24, "f32"), 2.0**-24)
    seed = product(mufu_rcp(product(x, scale)), scale)
    error = fma(negated(x), seed, 1)
    return (magnitude(error) < math.inf).select(fma(seed, fma(error, error, error), seed), seed)


def sqrt(x: Value) -> Value:
    tiny = x < 2.0**-64
    x = _scaled_if(tiny, x, 2.0**64)
    inverse = mufu_rsqrt(x)
    seed, half = product(x, inverse), product(inverse, 0.5)
    root = fma(fma(negated(seed), seed, x), half, seed)
    return half.equals(inverse).select(x, _scaled_if(tiny, root, 2.0**-32))  # equal for zeros and infinity


class _Divisor(NamedTuple):
    """The work on a divisor alone, which ptxas does once for all the elements that share it.

    `scale` is the signed power of two that takes it to `size`, from 2^24 to 2^25. The remainder of even a
    subnormal quotient is then a multiple of the least subnormal. A divisor under 2^-103 falls short of 2^24,
    but has no quotient near the subnormals.
    """

    scale: Value
    size: Value  # finite, whatever the divisor
    inverse: Value  # correctly rounded

    @staticmethod
    def of(b: Value) -> "_Divisor":
        exponent = greatest(magnitude(b), 2.0**-103).view("i32") & _EXPONENT
        scale = with_sign_of(b, ((2 * 127 + 24 << 23) - exponent).view("f32"))
        scaled = product(b, scale)
        seed, size = mufu_rcp(scaled), least(scaled, 2.0**25)
        error = least(fma(negated(size), seed, 1), 1)  # not NaN where the divisor is zero
        return _Divisor(scale, size, fma(seed, error, seed))

    def estimate(self, scaled: Value) -> tuple[Value, Value]:
        """A scaled dividend's quotient to 1.5 ulp, and by how much that times `size` exceeds the dividend."""
        quotient = product(scaled, self.inverse)
        return quotient, fma(self.size, quotient, negated(scaled))

    def correction(self, excess: Value) -> Value:
        """`excess / size`, magnified. The inverse has two words, so a tie between subnormals stays a tie."""
        high = product(self.inverse, _MAGNIFIED)
        low = _product_towards_zero(fma(negated(self.size), self.inverse, 1), high)
        return fma(excess, high, product(excess, low))


def quotient(a: Value, b: Value) -> Value:
    divisor = _Divisor.of(b)
    scaled = product(a, divisor.scale)
    huge = magnitude(scaled) > 2.0**64
    estimate, excess = divisor.estimate(huge.select(product(a, product(divisor.scale, _SHRUNK)), scaled))
    correction = limited(divisor.correction(excess), 2.0**120)  # so that an infinite estimate stands
    return _scaled_if(huge, fma(correction, -1 / _MAGNIFIED, estimate), 1 / _SHRUNK)


def fraction_div(a: Value, b: Value) -> Value:
    """`a / b` where `a` is no larger than `b`."""
    divisor = _Divisor.of(b)
    estimate, excess = divisor.estimate(product(a, divisor.scale))
    return fma(divisor.correction(excess), -1 / _MAGNIFIED, estimate)


def narrow_div(a: Value, b: Value) -> Value:
    """`a / b` for a cast to a type of less range: a tie between subnormals may go either way, and a quotient
    over 2^103 may be infinite."""
    divisor = _Divisor.of(b)
    estimate, excess = divisor.estimate(product(a, divisor.scale))
    return fma(negated(limited(excess, 2.0**110)), least(divisor.inverse, 2.0**23), estimate)


def power_div(a: Value, b: Value) -> Value:
    """`a / b` where `b` is a power of two whose reciprocal is finite."""
    return product(a, recip(b))
