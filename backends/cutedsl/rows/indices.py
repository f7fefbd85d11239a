"""A row kernel's indices as sums of digits, and how they change within the block that a thread holds.

A block starts at a multiple of its shape. So where a digit's step and span suit that shape, the digit is one
value found at run time for the whole block, plus an offset that is known now.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.division import Divisor, divide
from ..core.dsl import Value
from ..core.graph import Node, Steps

Pair = tuple[int, int]
"""A number of rows, and of positions along a loop."""
_ANY_WIDTH = 1 << 10
"""Stands for a symbolic step, which the kernel checks to be a multiple of the block's width."""


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive rows, by consecutive positions along a loop. All of them are `inside` or none is.

    It may say that it lies `after` another block, by a 32-bit number of positions.
    """

    first: tuple[Value, Value | None]
    shape: Pair
    inside: Value
    after: "tuple[Block, Value] | None" = None

    def points(self) -> list["Point"]:
        return [Point(self, (i, j)) for i in range(self.shape[0]) for j in range(self.shape[1])]


class Point(NamedTuple):
    block: Block
    offsets: Pair


def side_of(coordinate: str) -> int:
    """A coordinate's place in a `Pair`."""
    return int(coordinate != "m")


@dataclass(frozen=True, eq=False)
class Digit:
    """Adds `source // step % size * weight` to a position. With no `size`, it does not wrap.

    The source is a coordinate's name, a constant, or a node that computes the position.
    """

    source: str | int | Node
    step: Divisor | int
    size: Divisor | int | None
    weight: Value | int

    @property
    def span(self) -> int | None:
        """After how many positions it repeats, if that is literal."""
        return self.step * self.size if isinstance(self.step, int) and isinstance(self.size, int) else None

    @property
    def is_coordinate(self) -> bool:
        return isinstance(self.source, str) and self.step == 1 and self.size is None

    def run(self, grain: int) -> int:
        """How many values it counts through, from a multiple of that many, in an aligned run of positions."""
        return max(math.gcd(grain, self.span or 0) // self.step, 1) if isinstance(self.step, int) else 1

    def is_static(self, grains: Pair) -> bool:
        """Whether it is the same in every block."""
        return isinstance(self.source, str) and grains[side_of(self.source)] % (self.span or _ANY_WIDTH) == 0

    def offset(self, offsets: Pair, grains: Pair) -> int:
        """How much it exceeds its value at the start of the grain that has these offsets."""
        if not isinstance(self.source, str) or not isinstance(self.step, int):
            return 0
        side = side_of(self.source)
        return offsets[side] % grains[side] // self.step % self.run(grains[side])

    def at(self, point: Point, grains: Pair) -> Value | int:
        """Its value, unless that is computed."""
        if not isinstance(self.source, str):
            assert isinstance(self.source, int)
            return self.source
        side, offset = side_of(self.source), self.offset(point.offsets, grains)
        if self.is_static(grains):
            return offset
        first = point.block.first[side]
        assert first is not None
        value, _ = divide(first + point.offsets[side] // grains[side] * grains[side], self.step)
        return (value if self.size is None else divide(value, self.size)[1]) + offset

    def conditions(self, shape: Pair, grains: Pair) -> Iterator[Value]:
        """What must hold of the symbolic sizes for `at` to be right."""
        if not isinstance(self.source, str) or shape[side := side_of(self.source)] == 1:
            return
        if isinstance(self.step, Divisor):
            yield (self.step.size % shape[side]).equals(0)
        elif isinstance(self.size, Divisor):
            yield (self.size.size % self.run(grains[side])).equals(0)


Axis = Sequence[Digit]


def digit(
    source: str | int | Node, step: Value | int = 1, size: Value | int | None = None, weight: Value | int = 1
) -> Digit:
    def divisor(size: Value | int) -> Divisor | int:
        return Divisor(size) if isinstance(size, Value) else max(size, 1)

    return Digit(source, divisor(step), None if size is None else divisor(size), weight)


def steps_of(digits: Iterable[Digit]) -> Steps:
    """The coordinates on which the digits depend, each with the aligned run that shares their values."""
    steps: dict[str, int] = {}
    for each in digits:
        own = each.source.steps if isinstance(each.source, Node) else {}
        if isinstance(each.source, str):
            own = {each.source: each.step if isinstance(each.step, int) else _ANY_WIDTH}
        steps |= {name: math.gcd(steps.get(name, 0), step) for name, step in own.items()}
    return steps


def grains_of(digits: Iterable[Digit], shape: Pair) -> Pair:
    """The largest parts of a block in which every digit is a fixed offset from its first value."""
    grains = list(shape)
    for each in digits:
        edges: Iterable[tuple[str, int]] = ()
        if isinstance(each.source, Node):
            edges = each.source.steps.items()
        elif isinstance(each.source, str):
            literal = (edge for edge in (each.step, each.span) if isinstance(edge, int))
            edges = [(each.source, edge) for edge in literal if edge.bit_count() > 1]
        for name, edge in edges:
            grains[side_of(name)] = math.gcd(grains[side_of(name)], edge)
    return grains[0], grains[1]
