"""Vectors that change every so many rows, such as a per-batch gate where the batch is folded into M.

A tile that lies within one run of rows stages its one vector, as it does a bias. In any other tile, each
thread reads the vectors of its own rows, a pair of columns at a time.
"""

from collections.abc import Sequence

from ...schedule import BOX_ROWS
from ..core import formats, ptx
from ..core.dsl import Value, as_value, choose
from ..core.graph import Coordinates, Load
from ..core.parameters import Tensor
from ..core.tile import ConsumerGroup, Point, Tile

_LINE_BYTES = 128
_LANES_TO_A_ROW = 4
_AMPLE_REGISTERS = 96
"""With this many beside the accumulators, a thread reads one sub-tile ahead."""


class RowVectors:
    """One load's vectors. `subtile` is always a position in `subtiles`."""

    def __init__(self, node: Load, consumers: ConsumerGroup, subtiles: Sequence[Point]) -> None:
        self.node, self.consumers, self.subtiles = node, consumers, subtiles
        self.size = node.tensor.element_bytes
        self._spare = consumers.schedule.registers[1] - consumers.schedule.accumulator_registers
        self._started: dict[int, dict[Point, Sequence[Value]]] = {}

    def is_one(self, tile: Tile) -> Value | bool:
        """Whether all the tile's rows have the same vector."""
        run, height = self.node.run, self.consumers.layout.rows.extent
        assert run is not None
        if isinstance(run, int) and (run % height == 0 or run < height):
            return run >= height
        run, top = as_value(run).to("i32"), tile.origin["m"]
        return (top % run + (tile.extents["m"] - top).binary("minsi", height)).compare("sle", run)

    @staticmethod
    def _coordinates(tile: Tile, point: Point) -> Coordinates:
        """A row past the end reads the last one's vector, which saves a predicate."""
        at = tile.coordinates(point)
        return {**at, "m": at["m"].binary("minsi", tile.extents["m"] - 1)}

    def _address(self, at: Coordinates) -> Value:
        return self.node.tensor.address(self.node.locate(at))

    def prefetch(self, tile: Tile) -> None:
        """Before the mainloop, asks for the lines of the warp's rows. No other tile may have read them."""
        layout, line = self.consumers.layout, _LINE_BYTES // self.size
        for row in layout.rows.registers:
            for left in range(0, layout.columns.extent, line * _LANES_TO_A_ROW):
                offset = (tile.lane % _LANES_TO_A_ROW * line + left).binary(
                    "minui", layout.columns.extent - 1
                )
                column = (tile.origin["n"] + offset).binary("minsi", tile.extents["n"] - 1)
                ptx.prefetch(self._address({**self._coordinates(tile, (row, 0)), "n": column}))

    def _start(self, tile: Tile, subtile: int) -> dict[Point, Sequence[Value]]:
        """The words of each pair of columns that the thread has in a sub-tile."""
        (top, left), layout, tensor = self.subtiles[subtile], self.consumers.layout, self.node.tensor
        width = self.consumers.schedule.epilogue_n
        rows = [row for row in layout.rows.registers if top <= row < top + BOX_ROWS]
        columns = [column for column in layout.columns.registers if left <= column < left + width]
        pairs = [(row, column) for row in rows for column in columns[::2]]
        # Found outside the branch, so that all the sub-tiles share each row's division.
        firsts = {row: self._address(self._coordinates(tile, (row, 0))) for row in rows}
        has_rows = tile.extents["m"] > 0

        def in_pairs() -> list[Value]:
            addresses = [firsts[row] + column * self.size for row, column in pairs]
            if self.size == 4:
                return [
                    word for each in addresses for word in ptx.load_global_words(each, 2, as_value(1, "i1"))
                ]
            return [ptx.load_global(each, 2 * self.size) for each in addresses]

        def element(row: int, column: int) -> Value:
            inside = has_rows & tile.inside((row, column), "n")
            if not self.node.contiguous:
                return self.node.read(self._coordinates(tile, (row, column)), (), inside)
            return Tensor(tensor.element, firsts[row], tensor.strides[-1:]).read([column], inside)

        def one_by_one() -> list[Value]:
            points = [(row, column + i) for row, column in pairs for i in range(2)]
            values = [element(*point) for point in points]
            return [word for i in range(0, len(values), 2) for word in formats.pack(values[i : i + 2])]

        count = max(self.size // 2, 1)
        if self.node.contiguous:
            whole = tile.warp_coordinates((top, left))["n"] + (width - 1) < tile.extents["n"]
            fits = has_rows & whole & tensor.strides[-1].equals(1)
            for first in firsts.values():
                fits &= (first.to("i32") % (2 * self.size)).equals(0)
            words = choose(fits, in_pairs, one_by_one, ["i32"] * (count * len(pairs)))
        else:
            words = one_by_one()
        return {pair: words[i * count : (i + 1) * count] for i, pair in enumerate(pairs)}

    def read(self, tile: Tile, subtile: int) -> dict[Point, Value]:
        """This thread's elements of a sub-tile. Where registers allow, it starts on the next one too."""
        ahead = self._spare >= _AMPLE_REGISTERS
        for each in range(subtile, min(subtile + 1 + ahead, len(self.subtiles))):
            if each not in self._started:
                self._started[each] = self._start(tile, each)
        return {
            (row, column + i): value
            for (row, column), words in self._started.pop(subtile).items()
            for i, value in enumerate(formats.unpack(words, self.node.tensor.element, 2))
        }
