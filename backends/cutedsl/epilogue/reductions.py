"""Reductions within a tile, or along the rows of a cluster's tiles. The order of combination is fixed."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from ...layout import AccumulatorLayout
from ...schedule import MBARRIER_BYTES, Exchange
from ..core import formats, ptx, scalar
from ..core.dsl import Value, as_value, loop, when
from ..core.graph import Node, Reduce
from ..core.pipeline import Barriers, Pipeline
from ..core.tile import AXES, ConsumerGroup, Point, Tile

Finished = Callable[[Sequence[Value], Value], Value | None]
"""Takes a group's first row and column in the tile, and its result. It may give a value of the same type."""

_CLUSTER_STAGES = 2


def exchange_of(node: Reduce, layout: AccumulatorLayout) -> Exchange:
    rows, columns = (
        node.steps.get(name, axis.extent) if name in node.over else 1
        for name, axis in zip(AXES, layout.axes, strict=True)
    )
    return Exchange((rows, columns), formats.BITS[node.element] // 8, node.cluster, node.level == "block")


def _gap(cells: dict[Point, Value]) -> Point | None:
    """How far the later half of the cells lies from the earlier, if that is the same for all."""
    points, half = sorted(cells), len(cells) // 2
    gaps = {(b[0] - a[0], b[1] - a[1]) for a, b in zip(points, points[half:], strict=False)}
    return gaps.pop() if len(points) % 2 == 0 and len(gaps) == 1 else None


class Reduction:
    """Collects a thread's elements with `add`, combines threads with `close`, then answers `result`."""

    def __init__(self, node: Reduce, consumers: ConsumerGroup, offset: int, barriers: int) -> None:
        self.node, self.consumers = node, consumers
        layout = consumers.layout
        self.exchange = exchange_of(node, layout)
        self.group, self.size = self.exchange.group, self.exchange.value_bytes
        self.groupings = layout.groupings(self.group)
        self.in_shared_memory = self.exchange.shared or layout.level(self.group) == "block"
        table_bytes = self.exchange.tile_bytes(consumers.schedule, layout)
        self.table = consumers.shared + offset + consumers.index * table_bytes
        full = consumers.shared + barriers + consumers.cta_warp * (_CLUSTER_STAGES * MBARRIER_BYTES)
        self.cluster_pipeline = Pipeline(_CLUSTER_STAGES, Barriers(full), scope="cluster")
        self.combine = scalar.COMBINE[node.kind]
        # Registers with the same leaders fall in one cell. Along a kept axis they hold the same value.
        self.leaders = [
            axis.leaders(grouping.span if name in node.over else node.steps.get(name, axis.extent))
            for name, axis, grouping in zip(AXES, layout.axes, self.groupings, strict=True)
        ]
        self.open: dict[Point, Value | None] = {}
        self.closed: dict[Point, Value] = {}

    def initialise(self) -> None:
        if self.node.cluster:
            self.cluster_pipeline.initialise_in_warp(self.consumers.lane)

    @property
    def groups_in_a_thread(self) -> int:
        """Of how many groups each thread holds a part."""
        axes = zip(self.consumers.layout.axes, self.group, strict=True)
        return math.prod(len(set(axis.leaders(size).values())) for axis, size in axes)

    def _cell(self, point: Point) -> Point:
        return self.leaders[0][point[0]], self.leaders[1][point[1]]

    def add(
        self, tile: Tile, point: Point, evaluate: Callable[[Node, Point], Value], ragged: set[str]
    ) -> None:
        node, cell = self.node, self._cell(point)
        if any(name not in node.over and point[i] != cell[i] for i, name in enumerate(AXES)):
            return
        total = self.open.setdefault(cell, None)
        counts = tile.leads(point, (node.over.get("m", 1), node.over.get("n", 1)))
        if counts is False:
            return
        counts = tile.inside(point, ragged.intersection(node.masked)) & counts
        value = evaluate(node.operands[0], point)
        value = value if total is None else self.combine(total, value)
        if isinstance(counts, Value):
            value = counts.select(value, total or scalar.identity(node.kind, node.element))
        self.open[cell] = value

    def close(
        self, tile: Tile, finished: Finished, columns: range | None = None, replaces: bool = False
    ) -> None:
        """Finishes every group that was added to since the last call. They fill the tile or its `columns`.

        Where groups meet in shared memory, one thread calls `finished` for each. If that `replaces` the
        result, `result` answers with what it gave.
        """
        if self.open:
            self.combine_in_warp(tile)
        if self.in_shared_memory:
            self._meet_in_cta(
                tile, finished, columns or range(self.consumers.layout.columns.extent), replaces
            )

    def combine_in_warp(self, tile: Tile) -> None:
        """The first step of `close`, which frees the thread's registers of cells that are complete."""
        identity = scalar.identity(self.node.kind, self.node.element)
        cells = {cell: identity if total is None else total for cell, total in self.open.items()}
        self.open = {}
        offsets = list(tile.offsets)
        duplicated = 0  # the bits of the lane's number along which lanes hold the same totals
        for distance in self.groupings[0].shuffles + self.groupings[1].shuffles:
            if self.in_shared_memory and (gap := _gap(cells)):
                upper = (tile.lane & distance).equals(distance)
                cells = self._halved(cells, gap, distance, upper)
                offsets = [upper.select(each + step, each) for each, step in zip(offsets, gap, strict=True)]
            else:
                duplicated += distance
                cells = {c: self.combine(x, ptx.shuffle(x, "bfly", distance)) for c, x in cells.items()}
        writes = (tile.lane & duplicated).equals(0)
        if self.in_shared_memory:
            self._write_cells(offsets, cells, writes)
        else:
            self.closed |= self._meet_in_cluster(tile, cells, writes) if self.node.cluster else cells

    def _halved(
        self, cells: dict[Point, Value], gap: Point, distance: int, upper: Value
    ) -> dict[Point, Value]:
        """Two lanes each combine half of the cells, for half the shuffles. The `upper` has the later."""
        halved = {}
        for row, column in sorted(cells)[: len(cells) // 2]:
            low, high = cells[row, column], cells[row + gap[0], column + gap[1]]
            given = ptx.shuffle(upper.select(low, high), "bfly", distance)
            halved[row, column] = self.combine(upper.select(high, low), given)
        return halved

    def result(self, tile: Tile, point: Point) -> Value:
        if not self.in_shared_memory:
            return self.closed[self._cell(point)]
        row, column = ((tile.offsets[i] + point[i]) // self.group[i] for i in range(2))
        return formats.read_shared(self._first_cell(row, column), self.node.element)

    def _entry(self, row: Value | int, column: Value | int) -> Value:
        return self.table + (row * self.consumers.layout.cells(self.group)[1] + column) * self.size

    def _first_cell(self, row: Value, column: Value) -> Value:
        return self._entry(row * self.groupings[0].cells, column * self.groupings[1].cells)

    def _write_cells(self, offsets: list[Value], cells: dict[Point, Value], writes: Value) -> None:
        """The cells count from `offsets`."""
        warp = self.consumers.warp
        for point, total in cells.items():
            row, column = (self.groupings[i].cell(offsets[i] + point[i], warp) for i in range(2))
            formats.write_shared(self._entry(row, column), total, writes)

    def _meet_in_cta(self, tile: Tile, finished: Finished, span: range, replaces: bool) -> None:
        """Leaves the result of each group in this `span` of columns in its first cell of the table."""
        consumers, (rows, columns) = self.consumers, self.groupings
        consumers.sync()  # every warp has written its cells
        down, across = consumers.layout.rows.extent // self.group[0], len(span) // self.group[1]
        pitch = consumers.layout.cells(self.group)[1]

        def finish(group: Value) -> None:
            place = group // across, group % across + span.start // self.group[1]
            first = self._first_cell(*place)
            values = [
                formats.read_shared(first + (row * pitch + column) * self.size, self.node.element)
                for row, column in itertools.product(range(rows.cells), range(columns.cells))
            ]
            total = functools.reduce(self.combine, values)
            if not replaces:
                formats.write_shared(first, total)
            if kept := finished(
                [number * size for number, size in zip(place, self.group, strict=True)], total
            ):
                formats.write_shared(first, kept)

        loop(tile.thread, as_value(down * across), consumers.threads, finish)
        consumers.sync()  # every group's result is written, for any warp to read

    def _meet_in_cluster(self, tile: Tile, cells: dict[Point, Value], writes: Value) -> dict[Point, Value]:
        """Sends each row's value to the same warp of every CTA, over DSMEM.

        Each warp has a pipeline of two stages, and a tile takes one. One of its own lanes arrives on the
        full barrier, expecting the bytes of all the CTAs, and the whole warp waits there.

        It needs no empty barriers. No CTA can send for the next tile but one until every CTA has sent
        for the next, which each does after it has read this one.
        """
        schedule, pipeline = self.consumers.schedule, self.cluster_pipeline
        ranks, state = range(schedule.cluster_n), pipeline.state_after(tile.count)
        barrier = pipeline.full_barrier(state)

        def entry(rank: Value | int, point: Point) -> Value:
            row = (state.stage * len(ranks) + rank) * schedule.tile_m + tile.offsets[0] + point[0]
            return self.table + row * self.size

        with when(ptx.elect()):
            rows = len(cells) * len(self.consumers.layout.rows.lanes)
            pipeline.producer_expect(state, len(ranks) * rows * self.size)
        with when(writes):
            for rank in ranks:
                for point, total in cells.items():
                    target = ptx.in_cta(entry(self.consumers.rank_n, point), rank)
                    ptx.send(target, total, ptx.in_cta(barrier, rank))
        pipeline.consumer_wait(state)
        return {
            point: functools.reduce(
                self.combine, [formats.read_shared(entry(rank, point), self.node.element) for rank in ranks]
            )
            for point in cells
        }
