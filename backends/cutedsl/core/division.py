"""Unsigned division by a size that is known only at run time, as a multiplication."""

from .dsl import Value, constant


class Divisor:
    """Making one takes a real division, so do that outside the loops. A size of 0 acts as 1."""

    def __init__(self, size: Value) -> None:
        self.size = size.binary("maxui", 1)
        sizes = {"i32": self.size.binary("minui", 0xFFFF_FFFF).to("i32"), "i64": self.size.to("i64")}
        self._inverses = {element: (each, constant(-1, element) // each) for element, each in sizes.items()}

    def divide(self, x: Value) -> tuple[Value, Value]:
        size, inverse = self._inverses[x.element]
        quotient = x.multiply_high(inverse)  # at most one too small
        remainder = x - quotient * size
        short = remainder.compare("uge", size)
        return quotient + short.to(x.element), remainder - short.select(size, 0)


def divide(x: Value, divisor: Divisor | int) -> tuple[Value, Value]:
    """The quotient and the remainder, in the type of `x`."""
    if isinstance(divisor, Divisor):
        return divisor.divide(x)
    return (x // divisor).to(x.element), (x % divisor).to(x.element)
