"""Full-size inputs and outputs, moved by TMA through rings of slots in shared memory.

Each warp has rings of its own and moves only its own rows, so the warps never wait for each other.
A slot holds one sub-tile: `BOX_ROWS` rows by `epilogue_n` columns.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from ..schedule import BOX_ROWS, Box
from . import formats, ptx
from .dsl import Value, target, when
from .program import Node, Transfer
from .tile import Point, Team, Tile


def box_of(transfer: Transfer) -> Box:
    return Box(formats.BITS[transfer.element] * len(transfer.values), transfer.written)


class Ring:
    def __init__(self, transfer: Transfer, team: Team, subtiles: Sequence[Point], offset: int) -> None:
        self.transfer, self.team, self.subtiles = transfer, team, subtiles
        schedule, self.box = team.schedule, box_of(transfer)
        self.slots = self.box.slots(schedule)
        self.row_bytes, self.swizzle = self.box.row_bytes(schedule), self.box.swizzle(schedule)
        self.start = team.shared + offset + team.block_warp * self.box.warp_bytes(schedule)
        self.run = team.layout.columns.run("register")
        self.run_bytes = self.run * self.box.bits // 8

    @property
    def _map(self) -> Value:
        assert isinstance(self.transfer.view, Value)
        return self.transfer.view

    def _slot(self, step: int) -> Value:
        return self.start + step % self.slots * BOX_ROWS * self.row_bytes

    def _boxes(self, tile: Tile, step: int) -> Iterator[tuple[list[Value | int], Value]]:
        """The tensor coordinates and the address of each box of a sub-tile."""
        column, *rest = self.transfer.locate(tile.warp_coordinates(self.subtiles[step]))
        unit = max(formats.BITS[self.transfer.element] // 8, 1)
        for byte in range(0, self.row_bytes, self.swizzle):
            yield [column + byte // unit, *rest], self._slot(step) + byte * BOX_ROWS

    def _address(self, step: int, row: Value, byte: Value) -> Value:
        line = row * self.swizzle
        twist = (line >> 7 & self.swizzle // 16 - 1) << 4
        within = (line | byte % self.swizzle) ^ twist
        return self._slot(step) + within + byte // self.swizzle * (BOX_ROWS * self.swizzle)

    def _accesses(self, tile: Tile, step: int) -> Iterator[tuple[Value, int, list[tuple[Node, Point]]]]:
        """A thread's accesses to a slot: the address, the bytes (0 for four 8x8 matrices), the elements."""
        top, left = self.subtiles[step]
        layout, width = self.team.layout, self.team.schedule.epilogue_n
        rows = [row for row in layout.rows.registers if row < BOX_ROWS]
        columns = [column for column in layout.columns.registers if column < width][:: self.run]

        def run(row: int, column: int) -> list[tuple[Node, Point]]:
            points = [(top + row, left + column + i) for i in range(self.run)]
            return [(node, point) for point in points for node in self.transfer.values]

        if self.run_bytes == 4 and (target().capability >= 90 or not self.box.written):
            for pair in zip(columns[::2], columns[1::2], strict=True):
                byte = tile.lane // 16 * 16 + pair[0] * self.box.bits // 8
                elements = [each for column in pair for row in rows for each in run(row, column)]
                yield self._address(step, tile.lane % 16, byte), 0, elements
            return
        size = math.gcd(self.run_bytes, 16)
        count = size * 8 // formats.BITS[self.transfer.element]
        first = tile.lane_offsets[1] // self.run * self.run_bytes
        for column in columns:
            for row in rows:
                for i in range(self.run_bytes // size):
                    byte = first + (column * self.box.bits // 8 + i * size)
                    address = self._address(step, tile.lane_offsets[0] + row, byte)
                    yield address, size, run(row, column)[i * count : (i + 1) * count]

    def _read(self, tile: Tile, step: int) -> dict[tuple[Node, Point], Value]:
        values = {}
        for address, size, elements in self._accesses(tile, step):
            words = ptx.load_shared(address, size) if size else ptx.load_matrices(address)
            values.update(
                zip(elements, formats.unpack(words, self.transfer.element, len(elements)), strict=True)
            )
        return values


class InputRing(Ring):
    def __init__(
        self, transfer: Transfer, team: Team, subtiles: Sequence[Point], offset: int, barriers: int
    ) -> None:
        super().__init__(transfer, team, subtiles, offset)
        self.barriers = team.shared + barriers + team.block_warp * (8 * self.slots)

    def initialise(self) -> None:
        with when(self.team.lane < self.slots):
            ptx.init_barrier(self.barriers + self.team.lane * 8, 1)

    def request(self, tile: Tile, step: int) -> None:
        """Starts loading a sub-tile, if the tile has that many. One lane calls this."""
        if step < len(self.subtiles):
            barrier = self.barriers + step % self.slots * 8
            ptx.expect_bytes(barrier, BOX_ROWS * self.row_bytes)
            for at, address in self._boxes(tile, step):
                ptx.tma_load(self._map, at, address, barrier)

    def prefetch(self, tile: Tile) -> None:
        """Brings the sub-tiles that have no slot yet into L2. One lane calls this."""
        for step in range(self.slots, len(self.subtiles)):
            for at, _ in self._boxes(tile, step):
                ptx.tma_prefetch(self._map, at)

    def read(self, tile: Tile, step: int) -> dict[tuple[Node, Point], Value]:
        lap, slot = divmod(step, self.slots)
        laps = len(range(slot, len(self.subtiles), self.slots))
        ptx.wait(self.barriers + slot * 8, tile.count * laps + lap & 1)
        return self._read(tile, step)


class OutputRing(Ring):
    def prepare(self, tile: Tile, step: int, evaluate: Callable[[Node, Point], Value]) -> Callable[[], None]:
        """Computes a sub-tile. The function returned writes it to its slot, once that is free."""
        packed = [
            (address, size, formats.pack([evaluate(node, point) for node, point in elements]))
            for address, size, elements in self._accesses(tile, step)
        ]

        def write() -> None:
            for address, size, words in packed:
                if size:
                    ptx.store_shared(address, size, words)
                else:
                    ptx.store_matrices(address, words)

        return write

    def send(self, tile: Tile, step: int) -> None:
        """Starts storing a written slot. One lane calls this."""
        for at, address in self._boxes(tile, step):
            ptx.tma_store(self._map, at, address)
