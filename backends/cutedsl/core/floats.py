"""Single f32 instructions, from which the longer functions are built.

`sum_`, `product` and `fma` round where they stand. ptxas may fuse `Value`'s own `+` and `*`.
"""

from collections.abc import Callable, Sequence

from .dsl import Value, as_value, compute, target


def instruction(name: str) -> Callable[..., Value]:
    """A PTX instruction on f32, whose operands may be numbers."""

    def apply(*operands: Value | float) -> Value:
        text = f"{name} {', '.join(f'${i}' for i in range(len(operands) + 1))};"
        return compute(text, "f32", *(as_value(each, "f32") for each in operands))

    return apply


sum_, product, fma = (instruction(f"{name}.rn.f32") for name in ("add", "mul", "fma"))
negated, magnitude = instruction("neg.f32"), instruction("abs.f32")
with_sign_of = instruction("copysign.f32")
"""The magnitude of its second operand, with the sign of its first."""
least, greatest = instruction("min.f32"), instruction("max.f32")
"""They ignore a NaN."""
minimum, maximum = instruction("min.NaN.f32"), instruction("max.NaN.f32")
nearest_integer = instruction("cvt.rni.f32.f32")

mufu_rcp, mufu_rsqrt, mufu_ex2, mufu_lg2 = (
    instruction(f"{name}.approx.ftz.f32") for name in ("rcp", "rsqrt", "ex2", "lg2")
)
"""They flush subnormals. PTX gives them 1 ulp, 2^-22.9, 2 ulp, and 2^-22 of 1 or of a larger result."""


def limited(x: Value, limit: float) -> Value:
    """`x` clamped to within `limit` of zero. NaN becomes `limit`."""
    if target().capability >= 86:
        return instruction("min.xorsign.abs.f32")(x, limit)
    return greatest(least(x, limit), -limit)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The lowest power comes first."""
    total = as_value(coefficients[-1], "f32")
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
