"""The producer's side of the SM100 mainloop. It differs from SM90's where a CTA pair shares the MMAs."""

from dataclasses import dataclass

from ...schedule import K_BYTES
from ..core import ptx
from ..core.dsl import Value, when
from ..core.graph import Term
from ..core.pipeline import PipelineState
from .sm90_operands import OperandTile, TmaBox
from .sm90_producer import Producer
from .tile_grids import TileGrid, WorkTile


def leader_of(grid: TileGrid) -> Value | None:
    """The rank of the CTA that issues a pair's MMAs. It is None if there are no pairs."""
    return grid.rank.n * 2 if grid.schedule.b_splits > 1 else None


@dataclass(frozen=True)
class SplitOperandTile(OperandTile):
    """B in one CTA of a pair, which has `width` columns of each segment: the first half, or the second."""

    def boxes(self, rank: Value | int) -> list[TmaBox]:
        starts = range(0, self.width, self.strip)
        return [TmaBox(0, rank * self.width + row, row * K_BYTES) for row in starts]


class Sm100Producer(Producer):
    """In a pair, the leader's full barrier counts the bytes of both CTAs."""

    def load_k_tile(self, term: Term, work: WorkTile, k_tile: Value, state: PipelineState) -> None:
        s, stages, leader = self.schedule, self.stages, leader_of(self.grid)
        size = stages.loaded_bytes(self.grid.extents["m"], term.gathers) * s.b_splits
        with when(leader is None or self.grid.rank.m.equals(0)):
            stages.pipeline.producer_expect(state, size)
        barrier, stage = stages.pipeline.full_barrier(state, leader), stages.address(state)
        for side, mask in (("a", self.multicast_masks["a"]), ("b", None)):
            for tensor_map, at, offset in (
                () if side in term.gathers else self._boxes(term, side, work, k_tile)
            ):
                if stages.tile_k > K_BYTES:  # fp4 is viewed as bytes
                    at[0] //= 2
                ptx.tma_load(tensor_map, at, stage + offset, barrier, mask, paired=leader is not None)
