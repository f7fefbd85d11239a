"""fp8 promotion: adds the result of each short MMA to f32 accumulators, times any block scales.

The tensor cores keep too few bits of a long fp8 sum. Scales come straight from global memory, a k-tile early,
unless they are staged as in `staged_scales.py`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ..core.dsl import Value, as_value, library
from ..core.formats import cast
from ..core.graph import KernelGraph, Scales
from ..core.parameters import Index, Tensor
from ..core.tile import ConsumerGroup, Point
from .tile_grids import WorkTile

Scale = Callable[[int, int], tuple[Value, ...]]
"""Gives the scale at a row and column of the thread's registers, as one factor or two."""


class Place(NamedTuple):
    """Where a scale is. It counts as 0 unless it is `inside` the operand."""

    tensor: Tensor
    at: Index
    inside: Value

    def read(self) -> Value:
        return self.tensor.read(self.at, self.inside)


class Promotion:
    """A segment of B is cut into runs of columns. If it is aligned, one scale serves each."""

    def __init__(self, graph: KernelGraph, consumers: ConsumerGroup, work: WorkTile) -> None:
        self.work, self.layout = work, consumers.mma_layout
        self.rows, self.segments = graph.scales.get("a", []), graph.scales.get("b", [])
        self.row, self.column = (
            as_value(axis.offset("warp", consumers.warp) + axis.offset("lane", consumers.lane))
            for axis in self.layout.axes
        )
        self.width = consumers.schedule.tile_n // len(graph.operands["b"])
        block, step = (self.segments[0].block, self.segments[0].step) if self.segments else (1, 1)
        share = self.width if consumers.schedule.swap else self.layout.columns.run("register", "lane")
        run = math.gcd(block // step, self.width, share)
        self.left = 0 if consumers.schedule.swap else self.layout.columns.offset("warp", consumers.warp)
        threads = 64 if consumers.schedule.swap else 8  # the columns after which the threads repeat
        self.run = run if block % step == 0 and run % threads == 0 else None
        self.lefts = [left for left in self.layout.columns.registers if self.run and left % self.run == 0]

    def aligned(self) -> Value | Literal[True]:
        """Whether no run of this tile crosses from one block to another."""
        aligned: Value | Literal[True] = True
        for each in self.segments:
            if self.run and not each.aligned:
                offset = as_value(each.first(self.work.origin)) % (self.run * each.step)
                aligned = (offset < each.step) & aligned
        return aligned

    def _find(self, scales: Scales, name: str, position: Value, extent: Value | int, k: Value) -> Place:
        at = {**self.work.origin, name: position // scales.block, "sk": k // scales.block_k}
        inside = (position < extent) & (k < self.work.extents["k"].to("i32"))
        return Place(scales.tensor, scales.locate(at), inside)

    def row_scale(self, row: Value, k: Value) -> Place:
        """That of a row of the tile."""
        (scales,) = self.rows
        return self._find(scales, "sm", self.work.origin["m"] + row, self.work.extents["m"].to("i32"), k)

    def column_scale(self, column: int, offset: Value | int, k: Value) -> Place:
        """That of the tile's column `column + offset`, which lies in the same segment as `column`."""
        each = self.segments[column // self.width]
        position = as_value(each.first(self.work.origin)) + (offset + column % self.width) * each.step
        return self._find(each, "sj", position.to("i32"), as_value(each.columns).to("i32"), k)

    def fetch(self, k: Value, aligned: bool) -> list[Value]:
        """Starts reading the scales of the thread's rows, and of the runs if they are aligned."""
        down = [self.row_scale(self.row + row, k).read() for row in self.layout.rows.registers if self.rows]
        return down + [self.column_scale(left, self.left, k).read() for left in self.lefts if aligned]

    def scales(self, k: Value, fetched: Sequence[Value], aligned: bool) -> Scale | None:
        """The scales at `k`, if there are any, from what `fetch` gave for it."""
        if not self.rows:
            return None
        return self.combined(
            fetched, aligned, lambda column: self.column_scale(column, self.column, k).read()
        )

    def combined(
        self, fetched: Sequence[Value], aligned: bool, of_column: Callable[[int], Value], apart: bool = False
    ) -> Scale:
        """`fetched` has the rows' scales and any runs'. With no runs, `of_column` reads each column's.

        If those stay `apart`, the rows' scales can be applied while they are on their way.
        """
        rows, run = list(self.layout.rows.registers), aligned and self.run

        @functools.cache
        def across(column: int) -> Value:
            return cast(fetched[len(rows) + self.lefts.index(column)] if run else of_column(column), "f32")

        @functools.cache
        def factors(row: int, column: int) -> tuple[Value, ...]:
            down = cast(fetched[rows.index(row)], "f32")
            return (down * across(column),) if run or not apart else (down, across(column))

        return lambda row, column: factors(row, column - column % (run or 1))

    def add(
        self, accumulators: list[Value], piece: Sequence[Value], corner: Point, scale: Scale | None
    ) -> None:
        """Adds an MMA's result, whose registers are in the accumulator's order from `corner` on."""
        first = self.layout.register(*corner)
        for i, value in enumerate(piece, first):
            if scale:
                row, column = self.layout.position(0, 0, i)
                *others, last = scale(row, column)
                accumulators[i] = library("fma", math.prod(others, start=value), last, accumulators[i])
            else:
                accumulators[i] += value
