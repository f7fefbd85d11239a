"""The set of values that a right kernel may hold in each element, and arithmetic on such sets.

Rounding never reverses an order, so rounding both ends of a range bounds every rounded value in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ...dialects.core.types import Element, integer_range
from ...dialects.reference.types import Array

ULP = 2.0**-23
"""The widest gap between neighbouring normal f32 values, relative to them."""
TINY = 2.0**-126
HUGE = float(np.finfo(np.float32).max)


def to_f32(values: Array) -> Array:
    return np.asarray(values).astype(np.float32).astype(np.float64)


@dataclass(frozen=True)
class Range:
    """Each element lies from `low` to `high`, or is NaN where `nan` is set. NaN ends leave only NaN.

    The ends are float64 for floats and int64 for integers. A zero stands for both of its signs.
    """

    low: Array
    high: Array
    nan: Array

    @staticmethod
    def of(low: Any, high: Any, nan: Any = False) -> Range:
        return Range(*np.broadcast_arrays(low, high, nan | np.isnan(low)))

    @staticmethod
    def point(values: Array, element: Element) -> Range:
        wide = np.asarray(values).astype(np.float64 if element.is_float else np.int64)
        return Range.of(wide, wide)

    @staticmethod
    def anything(element: Element) -> Range:
        return Range.of(-np.inf, np.inf, True) if element.is_float else Range.of(*integer_range(element))

    @staticmethod
    def spanning(candidates: Iterable[Array], nan: Any = False) -> Range:
        """The least range that holds all the candidates."""
        values = list(candidates)
        nan = reduce(np.logical_or, map(np.isnan, values), nan)
        return Range.of(reduce(np.fmin, values), reduce(np.fmax, values), nan)

    @property
    def is_float(self) -> bool:
        return self.low.dtype.kind == "f"

    @property
    def only_nan(self) -> Array:
        return np.isnan(self.low)

    @property
    def certain(self) -> Array:
        return ((self.low == self.high) & ~self.nan) | self.only_nan

    @property
    def finite(self) -> Array:
        return np.isfinite(self.low) & np.isfinite(self.high) & ~self.nan

    @property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def ends(self) -> tuple[Array, ...]:
        """Both ends, or one if they are equal throughout."""
        return (self.low,) if np.array_equal(self.low, self.high) else (self.low, self.high)

    def holds(self, values: Any) -> Array:
        return (self.low <= values) & (values <= self.high)

    def map(self, move: Callable[[Array], Array]) -> Range:
        """The range after `move` rearranges the elements."""
        return Range(move(self.low), move(self.high), move(self.nan))

    def replaced(self, where: Any, other: Range) -> Range:
        if not np.any(where):
            return self
        pairs = ((other.low, self.low), (other.high, self.high), (other.nan, self.nan))
        return Range.of(*(np.where(where, new, old) for new, old in pairs))

    def joined(self, other: Range, where: Any = True) -> Range:
        if not np.any(where):
            return self
        both = Range.of(np.fmin(self.low, other.low), np.fmax(self.high, other.high), self.nan | other.nan)
        return self.replaced(where, both)

    def rounded(self) -> Range:
        return Range.of(to_f32(self.low), to_f32(self.high), self.nan) if self.is_float else self

    def padded(self, relative: Any, absolute: Any = 0.0) -> Range:
        """The f32 values within this error."""
        low = self.low * (1 - np.copysign(relative, self.low)) - absolute
        high = self.high * (1 + np.copysign(relative, self.high)) + absolute
        return Range.of(low, high, self.nan).rounded()

    def clipped(self, low: float, high: float) -> Range:
        return Range.of(np.clip(self.low, low, high), np.clip(self.high, low, high), self.nan)

    def flushed(self) -> Range:
        """With zero wherever a subnormal is possible."""
        return self.joined(ZERO, (self.low < TINY) & (self.high > -TINY))

    def converted(self, element: Element) -> Range:
        """As an operand of an op that computes in `element`."""
        if element is Element.i1:
            return Range.of(_bit(~self.holds(0)), _bit((self.low != 0) | (self.high != 0) | self.nan))
        if element.is_float and not self.is_float:
            return Range.of(to_f32(self.low), to_f32(self.high))
        return self


ZERO = Range.of(0.0, 0.0)
NAN = Range.of(np.nan, np.nan)
ANY_FLOAT = Range.anything(Element.f32)


def _bit(truth: Array) -> Array:
    return np.asarray(truth).astype(np.int64)


def boolean(may_be_true: Array, may_be_false: Array) -> Range:
    return Range.of(_bit(~may_be_false), _bit(may_be_true))


def corners(function: Callable[[Array, Array], Array], a: Range, b: Range) -> Range:
    """The range of a function that is monotonic in each operand."""
    rights = b.ends
    return Range.spanning((function(x, y) for x in a.ends for y in rights), a.nan | b.nan)


def negate(a: Range) -> Range:
    return Range.of(-a.high, -a.low, a.nan)


def absolute(a: Range) -> Range:
    return Range.of(np.maximum(np.maximum(a.low, -a.high), 0), a.magnitude, a.nan)


def minimum(a: Range, b: Range) -> Range:
    return Range.of(np.minimum(a.low, b.low), np.minimum(a.high, b.high), a.nan | b.nan)


def maximum(a: Range, b: Range) -> Range:
    return Range.of(np.maximum(a.low, b.low), np.maximum(a.high, b.high), a.nan | b.nan)


def add(a: Range, b: Range) -> Range:
    if a.finite.all() or b.finite.all():
        return Range.of(a.low + b.low, a.high + b.high, a.nan | b.nan).rounded()
    return corners(np.add, a, b).rounded()


def multiply(a: Range, b: Range) -> Range:
    """Holds the product both rounded and exact, as a following sum may absorb it unrounded."""
    exact = corners(np.multiply, a, b)
    for zero, other in ((a, b), (b, a)):
        if not other.finite.all():
            undefined = zero.holds(0) & np.isinf(other.magnitude)
            exact = exact.joined(NAN, undefined).joined(ZERO, undefined & (other.low < other.high))
    return Range.of(
        np.minimum(exact.low, to_f32(exact.low)), np.maximum(exact.high, to_f32(exact.high)), exact.nan
    )


def divide(a: Range, b: Range) -> Range:
    """A correctly rounded quotient. A divisor that may be zero may be either zero."""
    a, b = a.rounded(), b.rounded()
    quotient = corners(np.divide, a, b).rounded()
    pole = b.holds(0) & ~a.only_nan
    if pole.any():
        unbounded = pole & (a.magnitude > 0)
        quotient = quotient.joined(Range.of(-np.inf, np.inf), unbounded).joined(NAN, pole & a.holds(0))
    return quotient.joined(ANY_FLOAT, quotient.only_nan & (a.low < a.high) & (b.low <= b.high))
