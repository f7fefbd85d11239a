"""How the epilogue gets at the tile that a mainloop has summed, and at each part of it."""

from collections.abc import Sequence

from . import formats, ptx
from .dsl import Value, as_value
from .program import Accumulator
from .tile import Point, Team, Tile


class InRegisters:
    """The threads that summed a tile also run its epilogue, on the same rows."""

    def __init__(self, team: Team, sums: Sequence[Value]) -> None:
        self.layout, self.sums = team.product, sums

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        """The register that holds a column, or a shuffle where a contraction puts it in another lane."""
        layout = self.layout
        lanes = layout.columns.lanes
        holders = {lane: layout.columns.holder(node.source(lane + point[1])) for lane in lanes}
        values = {
            register: self.sums[layout.register(point[0], register)] for register, _ in holders.values()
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


class InSharedMemory:
    """A swapped tile has its parts in different warps, so it reaches the epilogue through a table."""

    def __init__(self, team: Team, sums: Sequence[Value], offset: int) -> None:
        s, layout = team.schedule, team.product
        self.pitch, self.element = s.transposed_pitch, sums[0].element
        self.table = team.shared + offset + team.index * (s.tile_m * self.pitch)
        row, column = (
            axis.offset("warp", team.warp) + axis.offset("lane", team.lane) for axis in layout.axes
        )
        first = self.table + row * self.pitch + column * 4
        team.sync()  # every warp has read the last tile
        for register, value in enumerate(sums):
            down, across = layout.position(0, 0, register)
            formats.write_shared(first + (down * self.pitch + across * 4), value)
        team.sync()

    def __call__(self, tile: Tile, node: Accumulator, point: Point) -> Value:
        row, column = (offset + within for offset, within in zip(tile.offsets, point, strict=True))
        return formats.read_shared(self.table + row * self.pitch + node.source(column) * 4, self.element)
