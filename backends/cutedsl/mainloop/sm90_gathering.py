"""The SM90 producer of a kernel with a gathered operand.

All of the producer warpgroup's threads copy the gathered operands, and one of them also speaks to TMA.

- Full barriers: every thread of the warpgroup arrives too, once its copies have landed.
- Empty barriers: all four warps wait.
"""

from collections.abc import Sequence

from ...schedule import K_BYTES, PRODUCER_THREADS
from ..core import ptx
from ..core.dsl import State, Value, as_value, choose, loop, when
from ..core.graph import Term
from ..core.pipeline import PipelineState
from ..core.views import StridedView
from .gathering import GatherLoader
from .sm80_loaders import Source
from .sm80_operands import Segment
from .sm90_producer import Producer
from .tile_grids import WorkTile


class GatheringProducer(Producer):
    """The whole warpgroup calls `load`."""

    def _loaders(self, term: Term, work: WorkTile) -> list[GatherLoader]:
        loaders, thread = [], ptx.opaque(ptx.special("tid.x"))
        for side, gather in term.gathers.items():
            tile = self.stages.a if side == "a" else self.stages.b
            for number, (view, locate, row_step) in enumerate(term.operands[side]):
                assert isinstance(view, StridedView)
                start = (self.stages.first_row(side) + number * tile.width) * K_BYTES
                segment = Segment(
                    start, tile.width, tile.tile_k, K_BYTES // tile.tile_k, tile.k_major, warps=1
                )
                source = Source(side, view, locate, row_step, tile.k_major, None, gather)
                loaders.append(GatherLoader(source, segment, work, thread, PRODUCER_THREADS))
        return loaders

    def _start_stage(self, term: Term, work: WorkTile, k_tile: Value, state: PipelineState) -> None:
        self.stages.pipeline.producer_acquire(state)
        with when((ptx.special("tid.x") < ptx.WARP_THREADS) & ptx.elect()):
            self.load_k_tile(term, work, k_tile, state)

    def load_term(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        pipeline, loaders = self.stages.pipeline, self._loaders(term, work)

        def early_positions(k_tile: Value) -> list[list[Value]]:
            """Those along K are read one k-tile ahead, which hides their latency."""
            return [each.positions(k_tile) if each.along_k else [] for each in loaders]

        def copy_vectors(k_tile: Value, state: PipelineState, positions: Sequence[Sequence[Value]]) -> State:
            next_positions = early_positions(k_tile + 1)
            self._start_stage(term, work, k_tile, state)
            for loader, own in zip(loaders, positions, strict=True):
                for move in loader.moves(k_tile, self.stages.address(state), False, own or None):
                    move()
            ptx.arrive_after_copies(pipeline.full_barrier(state))
            return [pipeline.advance(state), next_positions]

        def copy_elements(k_tile: Value, state: PipelineState) -> State:
            self._start_stage(term, work, k_tile, state)
            for loader in loaders:
                loader.load_elements(k_tile, self.stages.address(state))
            ptx.fence_for_tma()  # `wgmma` reads through the same proxy as TMA
            pipeline.producer_commit(state, as_value(1, "i1"))
            return [pipeline.advance(state)]

        in_vectors = as_value(1, "i1")
        for loader in loaders:
            in_vectors &= loader.in_vectors()
        return PipelineState(
            *choose(
                in_vectors,
                lambda: loop(0, work.k_tiles, 1, copy_vectors, [state, early_positions(as_value(0))])[0],
                lambda: loop(0, work.k_tiles, 1, copy_elements, [state])[0],
                ["i32", "i32"],
            )
        )
