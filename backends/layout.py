"""Where the elements of an accumulator tile live: which warp, lane and register holds each.

This is what CuTe calls a thread-value layout, seen from the tile. A row or column is written as mixed-radix
digits. Each digit is a mode of that layout, and belongs to the warp, the lane or the register.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

Owner = Literal["register", "lane", "warp"]


@dataclass(frozen=True)
class Digit:
    """A digit of a coordinate, equal to `index // weight % size` of its owner's index."""

    owner: Owner
    size: int
    weight: int


@dataclass(frozen=True)
class Grouping:
    """How groups of consecutive positions along one axis are combined.

    A warp first reduces its share of each run of `span` positions: in registers, then by exchanging
    with the lanes at the XOR distances in `shuffles`. That leaves `cells` values a group, held by
    different warps or in different runs. More than one must meet in shared memory.
    """

    span: int
    shuffles: tuple[int, ...]
    warps: tuple[Digit, ...]
    cells: int

    def cell(self, position: Any, warp: Any) -> Any:
        """The number of the cell that `warp` fills for `position`. A group's cells are consecutive."""
        cell = position // self.span
        for digit in self.warps:
            cell = cell * digit.size + warp // digit.weight % digit.size
        return cell


@dataclass(frozen=True)
class Axis:
    """A coordinate as mixed-radix digits, fastest first.

    A position is the sum of a thread's offset and one of `registers`, which all threads share.
    """

    digits: tuple[Digit, ...]

    @property
    def extent(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    def _strided(self, *owners: Owner) -> list[tuple[Digit, int]]:
        return [
            (digit, math.prod(faster.size for faster in self.digits[:i]))
            for i, digit in enumerate(self.digits)
            if digit.owner in owners and digit.size > 1
        ]

    def _offsets(self, *owners: Owner) -> dict[int, int]:
        """Each offset that these owners' digits reach, in order, with the owner's index there."""
        offsets = {0: 0}
        for digit, stride in self._strided(*owners):
            offsets = {
                offset + i * stride: index + i * digit.weight
                for i in range(digit.size)
                for offset, index in offsets.items()
            }
        return offsets

    @cached_property
    def registers(self) -> dict[int, int]:
        """Each offset within a thread, with its share of the register's number."""
        return self._offsets("register")

    @cached_property
    def lanes(self) -> dict[int, int]:
        """Each lane's offset, with its share of the lane's number."""
        return self._offsets("lane")

    @cached_property
    def threads(self) -> tuple[int, ...]:
        return tuple(self._offsets("lane", "warp"))

    def offset(self, owner: Owner, index: Any) -> Any:
        """What the number of a lane or warp adds to a position. The number may be a device value."""
        return sum(index // d.weight % d.size * stride for d, stride in self._strided(owner))

    def run(self, *owners: Owner) -> int:
        """How many consecutive positions differ only in these owners' digits."""
        length = 1
        for digit in self.digits:
            if digit.owner not in owners and digit.size > 1:
                break
            length *= digit.size
        return length

    def leaders(self, step: int) -> dict[int, int]:
        """For each register offset, the first that every thread has in the same run of `step` positions."""
        return _leaders(self, step)

    def grouping(self, group: int) -> Grouping:
        if self.extent % group:
            raise ValueError(f"groups of {group} do not fit a tile of {self.extent}")
        span, shuffles, warps = 1, [], []
        for digit in self.digits:
            taken = math.gcd(group // span, digit.size)
            span *= taken
            if digit.owner == "lane":
                shuffles += [digit.weight << bit for bit in range(taken.bit_length() - 1)]
            elif digit.owner == "warp" and taken > 1:
                warps.append(Digit("warp", taken, digit.weight))
            if taken < digit.size:
                break
        cells = group // span * math.prod(digit.size for digit in warps)
        return Grouping(span, tuple(shuffles), tuple(warps), cells)

    def holder(self, position: int) -> tuple[int, int]:
        """The register offset and lane offset that hold a position of the first warp."""
        return next((position - lane, lane) for lane in self.lanes if position - lane in self.registers)


@cache
def _leaders(axis: Axis, step: int) -> dict[int, int]:
    first: dict[tuple[int, ...], int] = {}
    return {
        register: first.setdefault(tuple((thread + register) // step for thread in axis.threads), register)
        for register in axis.registers
    }


@dataclass(frozen=True)
class AccumulatorLayout:
    """The value that a mainloop gives its epilogue.

    In `wgmma(64, 16, 1)`, lane 5 of warp 2 has the thread offset (33, 2), and every thread has the row
    offsets 0, 8 and the column offsets 0, 1, 8, 9. So its register 7 holds row 41, column 11.
    """

    rows: Axis
    columns: Axis

    def __post_init__(self) -> None:
        for owner in ("register", "lane", "warp"):
            expected = 1
            for digit in sorted(self._digits(owner), key=lambda digit: digit.weight):
                if digit.weight != expected:
                    raise ValueError(f"the {owner} digits must number each {owner} exactly once")
                expected *= digit.size
        if self.count("lane") != 32:
            raise ValueError("a warp has 32 lanes")

    def _digits(self, owner: Owner) -> list[Digit]:
        return [d for d in self.rows.digits + self.columns.digits if d.owner == owner and d.size > 1]

    def count(self, owner: Owner) -> int:
        return math.prod(digit.size for digit in self._digits(owner))

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    def register(self, row: int, column: int) -> int:
        """The number of the register at these register offsets."""
        return self.rows.registers[row] + self.columns.registers[column]

    def position(self, warp: int, lane: int, register: int) -> tuple[int, int]:
        row, column = (
            axis.offset("warp", warp) + axis.offset("lane", lane) + axis.offset("register", register)
            for axis in self.axes
        )
        return row, column

    def swapped(self) -> "AccumulatorLayout":
        """The layout when the tensor cores compute the transposed tile."""
        return AccumulatorLayout(self.columns, self.rows)

    def groupings(self, group: tuple[int, int]) -> tuple[Grouping, Grouping]:
        return self.rows.grouping(group[0]), self.columns.grouping(group[1])

    def level(self, group: tuple[int, int]) -> Literal["thread", "warp", "block"]:
        """The cheapest level that holds groups of this many rows and columns. "block" is the CTA."""
        rows, columns = self.groupings(group)
        if rows.cells * columns.cells > 1:
            return "block"
        return "warp" if rows.shuffles or columns.shuffles else "thread"

    def cells(self, group: tuple[int, int]) -> tuple[int, int]:
        """The shape of the table in shared memory where a tile's cells meet."""
        rows, columns = self.groupings(group)
        return self.rows.extent // group[0] * rows.cells, self.columns.extent // group[1] * columns.cells


_FRAGMENT_ROWS = (Digit("lane", 8, 4), Digit("register", 2, 2))
_FRAGMENT_COLUMNS = (Digit("register", 2, 1), Digit("lane", 4, 1))


def _share(extent: int, unit: int) -> int:
    if extent < unit or extent % unit:
        raise ValueError(f"a tile extent of {extent} is not a multiple of {unit}")
    return extent // unit


@cache
def wgmma(tile_m: int, tile_n: int, warpgroups: int) -> AccumulatorLayout:
    """Warpgroups that each take consecutive 64-row MMAs, across the whole tile."""
    mmas = Digit("register", _share(tile_m, 64 * warpgroups), tile_n // 2)
    return AccumulatorLayout(
        Axis((*_FRAGMENT_ROWS, Digit("warp", 4, 1), mmas, Digit("warp", warpgroups, 4))),
        Axis((*_FRAGMENT_COLUMNS, Digit("register", _share(tile_n, 8), 4))),
    )


@cache
def mma_sync(tile_m: int, tile_n: int, warps_m: int, warps_n: int, segments: int = 1) -> AccumulatorLayout:
    """A grid of warps that each cover, with 16x8 `mma.sync` fragments, a rectangle of each segment."""
    across = Digit("register", _share(tile_n, 8 * warps_n * segments), 4)
    repeats = [Digit("register", segments, 4 * across.size)] * (segments > 1)
    down = Digit("register", _share(tile_m, 16 * warps_m), 4 * across.size * segments)
    return AccumulatorLayout(
        Axis((*_FRAGMENT_ROWS, down, Digit("warp", warps_m, 1))),
        Axis((*_FRAGMENT_COLUMNS, across, Digit("warp", warps_n, warps_m), *repeats)),
    )
