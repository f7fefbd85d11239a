"""How the epilogue gets at the tile that a mainloop has accumulated, and at each part of it."""

import itertools
from collections.abc import Sequence

from ..core import formats, ptx
from ..core.dsl import Value, as_value
from ..core.graph import Accumulator, RowSum
from ..core.tile import ConsumerGroup, Point, Tile

_REGISTER_BYTES = 4
_HALVES = (0x5410, 0x7632)
"""For `prmt`: the low halves of two words, and their high halves."""


class InRegisters:
    """The threads that accumulated a tile also run its epilogue, on the same rows."""

    def __init__(self, consumers: ConsumerGroup, accumulators: Sequence[Value]) -> None:
        self.layout, self.accumulators = consumers.mma_layout, accumulators

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        """The register that holds a column, or a shuffle where a contraction puts it in another lane."""
        layout = self.layout
        if isinstance(node, RowSum):  # they follow the accumulators
            rows, first = (
                sorted(layout.rows.registers),
                len(layout.rows.registers) * len(layout.columns.registers),
            )
            return self.accumulators[first + node.first * len(rows) + rows.index(point[0])]
        lanes = layout.columns.lanes
        holders = {lane: layout.columns.holder(node.source(lane + point[1])) for lane in lanes}
        values = {
            register: self.accumulators[layout.register(point[0], register)]
            for register, _ in holders.values()
        }

        def by_lane(choices: dict[int, Value]) -> Value:
            chosen = choices[0]
            for lane, choice in choices.items():
                if choice is not choices[0]:
                    chosen = tile.lane_offsets[1].equals(lane).select(choice, chosen)
            return chosen

        if any(lane != holder for lane, (_, holder) in holders.items()):
            moves = {lane: as_value(lanes[holder] - lanes[lane]) for lane, (_, holder) in holders.items()}
            source = tile.lane + by_lane(moves)
            values = {register: ptx.shuffle(value, "idx", source) for register, value in values.items()}
        return by_lane({lane: values[register] for lane, (register, _) in holders.items()})


class Transposed:
    """Each warp transposes its share of a swapped tile in registers, 8 x 8 elements at a time."""

    def __init__(self, consumers: ConsumerGroup, accumulators: Sequence[Value]) -> None:
        layout, element = consumers.mma_layout, accumulators[0].element
        self.values: dict[Point, Value] = {}
        self.warpgroups = consumers.schedule.tile_warpgroups
        for row, left in itertools.product(list(layout.rows.registers)[::2], layout.columns.registers):
            upper, lower = (accumulators[layout.register(row + i, left)].view("i32") for i in range(2))
            # `movmatrix` takes 16-bit elements, so the low halves and the high halves go apart.
            low, high = (ptx.transpose_matrix(ptx.pick_bytes(upper, lower, picks)) for picks in _HALVES)
            for i, picks in enumerate(_HALVES):
                self.values[row, left + i] = ptx.pick_bytes(low, high, picks).view(element)

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        """Each warpgroup has an equal share of each accumulator."""
        return self.values[point[0], node.first // self.warpgroups + point[1]]


class Traded:
    """An interleaved tile goes through a table, 16 rows of its upper half and 16 of its lower at a time."""

    def __init__(self, consumers: ConsumerGroup, accumulators: Sequence[Value], offset: int) -> None:
        s, lane, warp = consumers.schedule, consumers.lane, consumers.warp
        pitch, width, table = s.transposed_pitch, s.tile_n // 2, consumers.shared + offset
        written = table + lane % 4 * (2 * pitch) + (warp * 8 + lane // 4) * _REGISTER_BYTES
        read = table + (warp % 2 * 16 + lane // 4) * pitch + (warp // 2 * 16 + lane % 4 * 2) * _REGISTER_BYTES
        self.values: dict[Point, Value] = {}
        for top in range(0, s.tile_m // 2, 16):
            consumers.sync()  # every warp has read the rows before
            for half, row, part in itertools.product(range(2), (0, 1, 8, 9), range(2)):
                register = consumers.mma_layout.register(half * s.tile_m // 2 + top + row, 8 * part)
                place = (half * 16 + row) * pitch + part * width * _REGISTER_BYTES
                formats.write_shared(written + place, accumulators[register])
            consumers.sync()  # every warp has written these
            for row, left in itertools.product((0, 8), (0, 8, width, width + 8)):
                words = ptx.load_shared(read + (row * pitch + left * _REGISTER_BYTES), 2 * _REGISTER_BYTES)
                self.values |= {(top + row, left + i): word.view("f32") for i, word in enumerate(words)}

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        return self.values[point[0], node.first + point[1]]


class InSharedMemory:
    """A swapped tile has its parts in different warps, so it reaches the epilogue through a table."""

    def __init__(self, consumers: ConsumerGroup, accumulators: Sequence[Value], offset: int) -> None:
        s, layout = consumers.schedule, consumers.mma_layout
        self.pitch, self.element = s.transposed_pitch, accumulators[0].element
        self.table = consumers.shared + offset + consumers.index * (s.tile_m * self.pitch)
        row, column = (
            axis.offset("warp", consumers.warp) + axis.offset("lane", consumers.lane) for axis in layout.axes
        )
        first = self.table + row * self.pitch + column * _REGISTER_BYTES
        consumers.sync()  # every warp has read the last tile
        for register, value in enumerate(accumulators):
            down, across = layout.position(0, 0, register)
            formats.write_shared(first + (down * self.pitch + across * _REGISTER_BYTES), value)
        consumers.sync()  # every warp has written this one

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        row, column = (offset + within for offset, within in zip(tile.offsets, point, strict=True))
        return formats.read_shared(
            self.table + row * self.pitch + node.source(column) * _REGISTER_BYTES, self.element
        )
