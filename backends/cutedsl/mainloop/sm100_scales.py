"""The warps that bring MX and NVFP4 scales to the SM100 mainloop's stages, as the atoms of `tcgen05.cp`.

An atom has 4 scales along K for each of 128 rows of A or columns of B. Lane `i` fills its line `i`, which has
a word for each of the rows `i`, `i + 32`, `i + 64` and `i + 96`. For each 4 scales along K, a stage has A's
atom and then B's. The scales may lie in any way, plain or blocked, and a tile may start at any row.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ...sm100_schedule import ATOM_BYTES, ATOM_ROWS, ATOM_SCALES, Sm100Schedule
from ..core import ptx
from ..core.dsl import State, Value, as_value, loop
from .promotion import Place, Promotion
from .sm100_accumulators import column_runs
from .sm100_copying import CopyingWarp
from .tile_grids import WorkTile

_ONES = 0x7F7F7F7F
"""Four scales of 1 in E8M0, with which unscaled fp4 runs as MXFP4."""


@dataclass(frozen=True)
class ScaleWarp(CopyingWarp):
    """It loads the scales of one `side`, which each serve `block` terms."""

    side: str
    block: int
    schedule: Sm100Schedule

    def _lines(self) -> Iterator[tuple[int, int]]:
        """The first of each 32 rows or columns in the tile, and the offset of the first lane's word."""
        s = self.schedule
        runs = [(0, 0, s.tile_m)]
        if self.side == "b":
            runs = column_runs(s, len(self.grid.graph.operands["b"]))
        for first, held, length in runs:
            for step in range(0, length, ptx.WARP_THREADS):
                atom, row = divmod(held + step, ATOM_ROWS)
                yield first + step, (atom + (self.side == "b")) * ATOM_BYTES + row // ptx.WARP_THREADS * 4

    def load(self, work: WorkTile, count: Value) -> State:
        stages, lane, lines = self.stages, self.consumers.lane, dict(self._lines())
        copy = _Copier(self, work, lines) if self.grid.graph.scales else None

        def load_next(k_tile: Value, count: Value) -> State:
            state = self._acquire(count)
            for atom in range(stages.tile_k // self.block // ATOM_SCALES):
                offset = atom * self.schedule.atoms_across * ATOM_BYTES
                target = stages.scales_address(state) + lane * ptx.VECTOR_BYTES + offset
                if copy:
                    copy(target, work.k_offset + k_tile * stages.tile_k + atom * ATOM_SCALES * self.block)
                else:
                    for word in lines.values():
                        ptx.store_shared(target + word, 4, [as_value(_ONES)])
            return [self._finish(count)]

        return loop(0, work.k_tiles, 1, load_next, [count])


class _Copier:
    """A scale's address is the sum of a part for its row and a part for its k, so each is found once."""

    def __init__(self, warp: ScaleWarp, work: WorkTile, lines: dict[int, int]) -> None:
        self.warp, self.depth = warp, work.extents["k"].to("i32")
        self.finder, self.first = Promotion(warp.grid.graph, warp.consumers, work), next(iter(lines))
        places = {word: self._place(line, as_value(0)) for line, word in lines.items()}
        self.rows = {word: (each.tensor.address(each.at), each.inside) for word, each in places.items()}
        self.low_bits = functools.reduce(Value.__or__, (row.to("i32") for row, _ in self.rows.values()))

    def _place(self, line: int, k: Value) -> Place:
        lane = self.warp.consumers.lane
        if self.warp.side == "a":
            return self.finder.row_scale(lane + line, k)
        return self.finder.column_scale(line, lane, k)

    def _offset(self, k: Value) -> Value:
        place = self._place(self.first, k)
        return place.tensor.address(place.at) - next(iter(self.rows.values()))[0]

    def __call__(self, target: Value, k: Value) -> None:
        """Fills the lane's words with the four scales from `k` on. Those past the end of K are zero."""
        starts = [k + i * self.warp.block for i in range(ATOM_SCALES)]
        offsets = [self._offset(each) for each in starts]
        is_word = ((self.low_bits | offsets[0].to("i32")) & 3).equals(0) & (starts[-1] < self.depth)
        for i in range(1, ATOM_SCALES):
            is_word &= offsets[i].equals(offsets[0] + i)

        for word, (row, inside) in self.rows.items():
            ptx.copy_word(target + word, row + offsets[0], inside, is_word)

        def copy_bytes(i: Value) -> None:
            offset, exists = self._offset(own := k + i * self.warp.block), own < self.depth
            found = {
                word: ptx.load_global(row + offset, 1, inside & exists)
                for word, (row, inside) in self.rows.items()
            }
            for word, scale in found.items():
                ptx.store_shared(target + i + word, 1, [scale])

        loop(0, is_word.select(0, ATOM_SCALES), 1, copy_bytes)
