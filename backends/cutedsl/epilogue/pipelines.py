"""Full-size inputs and outputs, moved by TMA through epilogue pipelines in shared memory.

Each warp has pipelines of its own and moves only its own rows, so the warps never wait for each other.
The exception is a pooled transposed output, whose stages belong to a warpgroup.
A stage holds one sub-tile: `BOX_ROWS` rows by `epilogue_n` columns. Every tile starts at stage 0.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from ...schedule import BOX_ROWS, MBARRIER_BYTES, POOLED_ROWS, Box
from ..core import formats, ptx
from ..core.dsl import Value, choose, constant, either, target, when
from ..core.graph import Node, Transfer
from ..core.pipeline import Barriers, Pipeline, PipelineState
from ..core.swizzle import swizzle_bits, swizzled
from ..core.tile import ConsumerGroup, Point, Tile

_SWIZZLE_LINES = 8
"""A swizzle repeats after this many lines."""


def box_of(transfer: Transfer) -> Box:
    return Box(formats.BITS[transfer.element] * len(transfer.values), transfer.written)


class EpiloguePipeline:
    """One warp's stages for one tensor. `subtile` is always a position in `subtiles`."""

    def __init__(
        self, transfer: Transfer, consumers: ConsumerGroup, subtiles: Sequence[Point], offset: int
    ) -> None:
        self.transfer, self.consumers, self.subtiles = transfer, consumers, subtiles
        schedule, self.box = consumers.schedule, box_of(transfer)
        self.stages = self.box.stages(schedule)
        self.row_bytes, self.swizzle = self.box.row_bytes(schedule), self.box.swizzle(schedule)
        self.start = consumers.shared + offset + consumers.cta_warp * self.box.warp_bytes(schedule)
        self.run = consumers.layout.columns.run("register")
        self.run_bytes = self.run * self.box.bits // 8

    @property
    def _map(self) -> Value:
        assert isinstance(self.transfer.view, Value)
        return self.transfer.view

    def _stage(self, subtile: int) -> Value:
        return self.start + subtile % self.stages * BOX_ROWS * self.row_bytes

    def _boxes(self, tile: Tile, subtile: int) -> Iterator[tuple[list[Value | int], Value]]:
        """The tensor coordinates and the address of each box of a sub-tile."""
        column, *rest = self.transfer.locate(tile.warp_coordinates(self.subtiles[subtile]))
        unit = max(formats.BITS[self.transfer.element] // 8, 1)
        for byte in range(0, self.row_bytes, self.swizzle):
            yield [column + byte // unit, *rest], self._stage(subtile) + byte * BOX_ROWS

    def _address(self, subtile: int, row: Value, byte: Value) -> Value:
        """Where a byte of a sub-tile's row lies. A row wider than the swizzle goes on in further boxes."""
        line = row * self.swizzle
        twist = swizzle_bits(line, self.swizzle)
        within = (line | byte % self.swizzle) ^ twist
        box_bytes = BOX_ROWS * self.swizzle
        return self._stage(subtile) + within + byte // self.swizzle * box_bytes

    def _accesses(self, tile: Tile, subtile: int) -> Iterator[tuple[Value, int, list[tuple[Node, Point]]]]:
        """A thread's accesses to a stage: the address, the bytes (0 for four 8x8 matrices), the elements."""
        top, left = self.subtiles[subtile]
        layout, width = self.consumers.layout, self.consumers.schedule.epilogue_n
        rows = [row for row in layout.rows.registers if row < BOX_ROWS]
        columns = [column for column in layout.columns.registers if column < width][:: self.run]

        def run(row: int, column: int) -> list[tuple[Node, Point]]:
            points = [(top + row, left + column + i) for i in range(self.run)]
            return [(node, point) for point in points for node in self.transfer.values]

        if self.run_bytes == 4 and (target().capability >= 90 or not self.box.written):
            # `ldmatrix`, or from SM90 on `stmatrix`, moves two runs of each of the thread's two rows.
            for pair in zip(columns[::2], columns[1::2], strict=True):
                byte = tile.lane // 16 * 16 + pair[0] * self.box.bits // 8
                elements = [each for column in pair for row in rows for each in run(row, column)]
                yield self._address(subtile, tile.lane % 16, byte), 0, elements
            return
        size = math.gcd(self.run_bytes, ptx.VECTOR_BYTES)
        count = size * 8 // formats.BITS[self.transfer.element]
        first = tile.lane_offsets[1] // self.run * self.run_bytes
        for column in columns:
            for row in rows:
                for i in range(self.run_bytes // size):
                    byte = first + (column * self.box.bits // 8 + i * size)
                    address = self._address(subtile, tile.lane_offsets[0] + row, byte)
                    yield address, size, run(row, column)[i * count : (i + 1) * count]

    def _read(self, tile: Tile, subtile: int) -> dict[tuple[Node, Point], Value]:
        values = {}
        for address, size, elements in self._accesses(tile, subtile):
            words = ptx.load_shared(address, size) if size else ptx.load_matrices(address)
            values.update(
                zip(elements, formats.unpack(words, self.transfer.element, len(elements)), strict=True)
            )
        return values


class InputPipeline(EpiloguePipeline):
    """The warp is both producer and consumer.

    One lane arrives on a stage's full barrier as it requests the sub-tile, and the whole warp waits there.
    There are no empty barriers, because the warp syncs between reading a stage and requesting the next.
    """

    def __init__(
        self,
        transfer: Transfer,
        consumers: ConsumerGroup,
        subtiles: Sequence[Point],
        offset: int,
        barriers: int,
    ) -> None:
        super().__init__(transfer, consumers, subtiles, offset)
        full = consumers.shared + barriers + consumers.cta_warp * (MBARRIER_BYTES * self.stages)
        self.barriers = Pipeline(self.stages, Barriers(full))

    @property
    def _is_loaded(self) -> Value | Literal[True]:
        return self.transfer.in_place is None or self.transfer.in_place ^ 1

    def initialise(self) -> None:
        self.barriers.initialise_in_warp(self.consumers.lane)

    def request(self, tile: Tile, subtile: int) -> None:
        """Starts loading a sub-tile, if the tile has that many. One lane calls this."""
        if subtile < len(self.subtiles):
            with when(self._is_loaded):
                state = PipelineState(subtile % self.stages, 0)  # nothing waits here, so any phase will do
                barrier = self.barriers.producer_expect(state, BOX_ROWS * self.row_bytes)
                for at, address in self._boxes(tile, subtile):
                    ptx.tma_load(self._map, at, address, barrier)

    def prefetch(self, tile: Tile) -> None:
        """Brings the sub-tiles that have no stage yet into L2. One lane calls this."""
        with when(self._is_loaded):
            for subtile in range(self.stages, len(self.subtiles)):
                for at, _ in self._boxes(tile, subtile):
                    ptx.tma_prefetch(self._map, at)

    def read(self, tile: Tile, subtile: int) -> dict[tuple[Node, Point], Value]:
        """This thread's elements of a sub-tile. Where TMA adds in place they are -0, which adds nothing."""
        if self.transfer.in_place is None:
            return self._awaited(tile, subtile)
        keys = [key for _, _, elements in self._accesses(tile, subtile) for key in elements]
        values = choose(
            self.transfer.in_place,
            lambda: [constant(-0.0, "f32")] * len(keys),
            lambda: list(self._awaited(tile, subtile).values()),
            ["f32"] * len(keys),
        )
        return dict(zip(keys, values, strict=True))

    def _awaited(self, tile: Tile, subtile: int) -> dict[tuple[Node, Point], Value]:
        uses_in_this_tile, index = divmod(subtile, self.stages)
        uses_per_tile = len(range(index, len(self.subtiles), self.stages))
        phase = (tile.count * uses_per_tile + uses_in_this_tile) & 1
        self.barriers.consumer_wait(PipelineState(index, phase))
        return self._read(tile, subtile)


class OutputPipeline(EpiloguePipeline):
    """It has no mbarriers. A stage is free once the group of TMA stores that read it has been waited for."""

    def prepare(
        self, tile: Tile, subtile: int, evaluate: Callable[[Node, Point], Value]
    ) -> Callable[[], None]:
        """Computes a sub-tile. The function returned writes it to its stage, once that is free."""
        packed = [
            (address, size, formats.pack([evaluate(node, point) for node, point in elements]))
            for address, size, elements in self._accesses(tile, subtile)
        ]

        def write() -> None:
            for address, size, words in packed:
                if size:
                    ptx.store_shared(address, size, words)
                else:
                    ptx.store_matrices(address, words)

        return write

    def send(self, tile: Tile, subtile: int) -> None:
        """Starts storing a written stage. One lane calls this."""
        for at, address in self._boxes(tile, subtile):
            if self.transfer.clipped:  # `fgc.backends.plan.View` explains these coordinates
                (column, row, *rest), rows = at, tile.warp_rows(self.subtiles[subtile])
                at = [column, BOX_ROWS - rows, *rest, rows + row]
            store, add = (
                functools.partial(each, self._map, at, address) for each in (ptx.tma_store, ptx.tma_add)
            )
            store() if self.transfer.in_place is None else either(self.transfer.in_place, add, store)


class TransposedOutputPipeline(OutputPipeline):
    """For a tensor that is contiguous along the tile's rows. A stage has a line for each column.

    A thread holds no two adjacent rows, so it writes single elements. Up to 16 bits, no banks conflict.
    If the transfer is pooled, a warpgroup's `warps` join their stages into longer lines, and the first sends.
    """

    def __init__(
        self, transfer: Transfer, consumers: ConsumerGroup, subtiles: Sequence[Point], offset: int
    ) -> None:
        super().__init__(transfer, consumers, subtiles, offset)
        self.warps = POOLED_ROWS // BOX_ROWS if transfer.pooled else 1
        self.place = consumers.warp % self.warps
        self.start -= self.place * self.box.warp_bytes(consumers.schedule)
        self.row_bytes *= self.warps

    def prepare(
        self, tile: Tile, subtile: int, evaluate: Callable[[Node, Point], Value]
    ) -> Callable[[], None]:
        (top, left), (node,), layout = self.subtiles[subtile], self.transfer.values, self.consumers.layout
        rows = [row for row in layout.rows.registers if row < BOX_ROWS]
        columns = [each for each in layout.columns.registers if each < self.consumers.schedule.epilogue_n]
        size = self.box.bits // 8
        line_bytes = self.warps * BOX_ROWS * size
        words = {
            column: formats.pack([evaluate(node, (top + row, left + column)) for row in rows])
            for column in columns
        }

        def write() -> None:
            first = tile.lane_offsets[1] * line_bytes + (self.place * BOX_ROWS + tile.lane_offsets[0]) * size
            for column, (i, row) in itertools.product(columns, enumerate(rows)):
                period, line = divmod(column, _SWIZZLE_LINES)
                offset = swizzled(first + (line * line_bytes + row * size), line_bytes)
                address = self._stage(subtile) + offset + period * _SWIZZLE_LINES * line_bytes
                word, byte = divmod(i * size, 4)
                ptx.store_shared(address, size, [words[column][word] >> 8 * byte])

        return write

    def send(self, tile: Tile, subtile: int) -> None:
        with when(self.warps == 1 or self.place.equals(0)):
            at = self.transfer.locate(tile.warp_coordinates(self.subtiles[subtile]))
            ptx.tma_store(self._map, at, self._stage(subtile))
