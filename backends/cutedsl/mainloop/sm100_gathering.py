"""The warps that bring gathered operands to the SM100 mainloop's stages. Each CTA copies its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...schedule import K_BYTES
from ..core import ptx
from ..core.dsl import State, Value, as_value, choose, loop
from ..core.graph import Locate, Term
from ..core.views import StridedView
from .gathering import GatherLoader
from .sm80_loaders import Source
from .sm80_operands import Segment
from .sm100_copying import COPYING_WARPS, FIRST_COPYING_WARP, CopyingWarp
from .terms import with_shares
from .tile_grids import WorkTile


@dataclass(frozen=True)
class GatheringWarp(CopyingWarp):
    """The two warps share each operand. They also arrive for the terms of a sum that gather nothing."""

    def load(self, work: WorkTile, count: Value) -> State:
        terms = self.grid.graph.terms
        for term, share in with_shares(work, terms, self.stages.tile_k):
            count = self._load_term(list(self._loaders(term, share)), share, count)
        return [count]

    def _loaders(self, term: Term, work: WorkTile) -> Iterator[GatherLoader]:
        thread = ptx.opaque(ptx.special("tid.x")) - FIRST_COPYING_WARP * ptx.WARP_THREADS
        for side, gather in term.gathers.items():
            tile = self.stages.a if side == "a" else self.stages.b
            for number, (view, locate, row_step) in enumerate(term.operands[side]):
                assert isinstance(view, StridedView)
                if side == "b":  # the second CTA of a pair has the second half
                    locate = _shifted(locate, self.grid.rank.m * (tile.width * row_step))
                start = (self.stages.first_row(side) + number * tile.width) * K_BYTES
                segment = Segment(
                    start, tile.width, tile.tile_k, K_BYTES // tile.tile_k, tile.k_major, warps=1
                )
                source = Source(side, view, locate, row_step, tile.k_major, None, gather)
                yield GatherLoader(source, segment, work, thread, COPYING_WARPS * ptx.WARP_THREADS)

    def _free_stage(self, count: Value) -> Value:
        return self.stages.start + self._acquire(count).stage * self.stages.stage_bytes

    def _load_term(self, loaders: Sequence[GatherLoader], work: WorkTile, count: Value) -> Value:
        def copy_vectors(k_tile: Value, count: Value) -> State:
            positions = [each.positions(k_tile) if each.along_k else None for each in loaders]
            stage = self._free_stage(count)  # the wait hides the positions' latency
            for loader, own in zip(loaders, positions, strict=True):
                for move in loader.moves(k_tile, stage, False, own):
                    move()
            return [self._finish(count)]

        def copy_elements(k_tile: Value, count: Value) -> State:
            stage = self._free_stage(count)
            for loader in loaders:
                loader.load_elements(k_tile, stage)
            return [self._finish(count)]

        in_vectors = as_value(1, "i1")
        for loader in loaders:
            in_vectors &= loader.in_vectors()
        (count,) = choose(
            in_vectors,
            lambda: loop(0, work.k_tiles, 1, copy_vectors, [count]),
            lambda: loop(0, work.k_tiles, 1, copy_elements, [count]),
            ["i32"],
        )
        return count


def _shifted(locate: Locate, rows: Value) -> Locate:
    def shifted(at: dict[str, Value]) -> list[Value | int]:
        k, row, *outer = locate(at)
        return [k, row + rows, *outer]

    return shifted
