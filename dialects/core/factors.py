"""Axes as products of factors: the model behind broadcasts, reductions and contractions.

A kernel has a domain of named coordinates, such as a GEMM's `b`, `m` and `n`. A factor is one digit of
a coordinate, and an axis is a mixed-radix number made of factors. With `n` split as (N/128, 128), a
tensor of shape `M x N/128 x 128` has the index `[m], [n / 128], [n % 128]`. A broadcast lacks some
factors, a reduction removes some, a split fixes one to a constant, and a concat adds one.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from .dims import Dim, Facts, product

ONE = Dim.of(1)
PART = "part"
"""The source of a factor that is unrolled: each of its values is a separate value in the kernel."""
FREE = "free"
"""The source of a factor that a kernel may loop over in any order."""
UNORDERED = (PART, FREE)


@dataclass(frozen=True)
class TileNumber:
    """The source of a factor that counts a GEMM's tiles along "m" or "n"."""

    axis: str

    def __str__(self) -> str:
        return f"tile({self.axis})"


@dataclass(frozen=True)
class Computed:
    """The source of a factor that is an operand of the op: its computed index with this number."""

    number: int

    def __str__(self) -> str:
        return f"operand({self.number})"


@dataclass(frozen=True)
class Factor:
    """`source // step % size`. CuTe calls it a mode of a layout, and MLIR a term of an affine map.

    The source is a coordinate's name, a constant, `PART`, `FREE`, a `TileNumber` or a `Computed`. While a
    kernel's body is being built, it may also be an SSA value.
    """

    source: Hashable
    step: Dim
    size: Dim

    @staticmethod
    def of(source: Hashable, size: Dim | int) -> "Factor":
        return Factor(source, ONE, Dim.of(size))

    @property
    def span(self) -> Dim:
        return self.step * self.size

    @property
    def count(self) -> int:
        """The size of a constant or unrolled factor."""
        assert self.size.literal is not None
        return self.size.literal

    def split(self, low: Dim, high: Dim) -> tuple["Factor", "Factor"]:
        """The slow and the fast factor, of these sizes."""
        if isinstance(self.source, int):
            slow, fast = divmod(self.source, low.literal or 1)
            return Factor.of(slow, high), Factor.of(fast, low)
        step = ONE if self.source in UNORDERED else self.step * low
        return Factor(self.source, step, high), Factor(self.source, self.step, low)

    def joined(self, fast: "Factor") -> "Factor | None":
        """The one factor that this and the next faster one make, if there is one."""
        if isinstance(self.source, int) and isinstance(fast.source, int):
            return Factor.of(self.source * fast.count + fast.source, self.size * fast.size)
        if self.source == fast.source and (self.source in UNORDERED or self.step == fast.span):
            return Factor(self.source, fast.step, self.size * fast.size)
        return None


Axis: TypeAlias = tuple[Factor, ...]
"""Slowest factor first. An axis of size 1 has none."""
Index: TypeAlias = tuple[Axis, ...]


def axis(*factors: Factor) -> Axis:
    """The normal form: no factor of size 1, and no two neighbours that join."""
    result: list[Factor] = []
    for factor in factors:
        if factor.size != ONE:
            joined = result[-1].joined(factor) if result else None
            result[len(result) - bool(joined) :] = [joined or factor]
    return tuple(result)


def flat(index: Iterable[Axis]) -> Axis:
    return axis(*itertools.chain(*index))


def size_of(factors: Iterable[Factor]) -> Dim:
    return product(factor.size for factor in factors)


def weighted(factors: Axis) -> Iterator[tuple[Factor, Dim]]:
    """Each factor with what one step of it adds to the axis."""
    return ((factor, size_of(factors[i + 1 :])) for i, factor in enumerate(factors))


def row_major(source: Hashable, shape: Sequence[Dim]) -> Index:
    """The index at which `source` counts the elements of this shape."""
    return tuple(axis(Factor(source, product(shape[i + 1 :]), size)) for i, size in enumerate(shape))


def reshaped(index: Iterable[Axis], shape: Sequence[Dim], facts: Facts) -> Index | None:
    """The same element in another shape, unless a new axis would end in the middle of a factor."""
    rest, result = list(flat(index)), []
    for size in reversed(shape):
        taken: list[Factor] = []
        while size != ONE:
            if not rest:
                return None
            factor = rest.pop()
            if (left := facts.quotient(size, factor.size)) is None:
                if (high := facts.quotient(factor.size, size)) is None:
                    return None
                slow, factor = factor.split(size, high)
                rest.append(slow)
            taken.insert(0, factor)
            size = left or ONE
        result.append(tuple(taken))
    return None if rest else tuple(reversed(result))


def replaced(index: Index, position: int, new: Axis) -> Index:
    return (*index[:position], new, *index[position + 1 :])


def transposed(index: Index) -> Index:
    return (*index[:-2], index[-1], index[-2])


def broadcast_from(index: Index, shape: Sequence[Dim]) -> Index:
    """The index of the operand of this shape, for the result's element at `index`."""
    return tuple(() if size == ONE else index[i - len(shape)] for i, size in enumerate(shape))


def granularity(index: Index, source: str, extent: Dim) -> Dim | None:
    """How many consecutive positions of a coordinate share each element of the index.

    None unless the index has exactly the slowest factors of the coordinate, each once.
    """
    factors = [factor for each in index for factor in each if factor.source == source]
    while factors:
        slowest = next((factor for factor in factors if factor.span == extent), None)
        if slowest is None:
            return None
        factors.remove(slowest)
        extent = slowest.step
    return extent


def part_count(factors: Iterable[Factor]) -> int:
    return math.prod(factor.count for factor in factors if factor.source == PART)


def contracted(columns: Axis, chosen: Factor, facts: Facts) -> Axis | None:
    """The axis with a factor of its coordinate unrolled, and the rest of the coordinate closed up."""
    for i, factor in enumerate(columns):
        high, low = facts.quotient(factor.span, chosen.span), facts.quotient(chosen.step, factor.step)
        if factor.source == chosen.source and high and low:
            slower = (*columns[:i], Factor(factor.source, chosen.span, high))
            closed = (f if f.source == PART else replace(f, step=f.step / chosen.size) for f in slower)
            return axis(*closed, Factor.of(PART, chosen.size), replace(factor, size=low), *columns[i + 1 :])
    return None


def splits(columns: Axis) -> list[tuple[int, Dim]]:
    """For each unrolled factor, slowest first: its size, and the run of the coordinate inside it."""
    return [
        (factor.count, size_of(faster for faster in columns[i:] if faster.source != PART))
        for i, factor in enumerate(columns)
        if factor.source == PART
    ]


def unrolled(index: Index) -> Iterator[Index]:
    """The index for each choice of its `PART` factors, in row-major order."""

    def choices(factor: Factor) -> list[Factor]:
        return [Factor.of(i, factor.size) for i in range(factor.count)] if factor.source == PART else [factor]

    axes = ([axis(*chosen) for chosen in itertools.product(*map(choices, each))] for each in index)
    return itertools.product(*axes)


def sources(index: Iterable[Axis]) -> list[Hashable]:
    """What the index depends on, in order of appearance."""
    found = (factor.source for each in index for factor in each if not isinstance(factor.source, int))
    return list(dict.fromkeys(found))


def coordinate_of(source: Hashable) -> Hashable:
    """The coordinate that a source follows: itself, or the axis along which it numbers tiles."""
    return source.axis if isinstance(source, TileNumber) else source


def is_computed(axis: Axis) -> bool:
    return any(isinstance(factor.source, Computed) for factor in axis)
