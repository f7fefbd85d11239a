"""The producer's side of the SM90 mainloop where an operand has a prologue.

The first warp issues all TMA loads, in the order of K, so that the first stage lands first. The other three
take turns to copy the boxes that TMA does not load. If an operand is gathered, all four fill each stage.
"""

from collections.abc import Callable
from dataclasses import replace

from ...schedule import PRODUCER_THREADS
from ..core import ptx
from ..core.dsl import Value, as_value, either, loop, when
from ..core.graph import KernelGraph, Term
from ..core.pipeline import PipelineState
from .copied_stages import fill_in_turns, fill_stages
from .mapped_boxes import MappedBoxes
from .prologue_boxes import BoxLoader, run_moves
from .prologue_fragments import MATRIX
from .sm90_gathering import GatheringProducer
from .sm90_producer import Producer
from .sm90_prologue_stages import landing, of_addends, rows_from, whole_stages
from .sm90_shuffled_k import shuffle_k, shuffles_k
from .steady_boxes import SteadyBoxes
from .terms import term_tiles
from .tile_grids import WorkTile
from .tile_scheduler import TileScheduler

_PREFETCHED_BYTES = 64 * 1024
"""For each CTA."""
_NO_SECOND_TILE = 1 << 20
_PRODUCER_REGISTERS = 30
"""Those that a producer needs beside what it holds of its boxes and its gather."""


def prefetch_first_tile(graph: KernelGraph, scheduler: TileScheduler, warp: Value) -> None:
    """The consumers start bringing their first inputs into L2, while the previous kernel may still run.

    Whatever that kernel has yet to write goes through L2 too. A grouped GEMM knows its tile only once that
    has ended. It prefetches just the first boxes that threads copy, which would otherwise queue behind TMA's.
    """
    grid, thread = scheduler.grid, ptx.special("tid.x") - PRODUCER_THREADS
    threads = grid.schedule.threads - PRODUCER_THREADS
    boxes = (getattr(node, "box", None) for each in graph.prologues for node in each.nodes)
    k_tiles = _PREFETCHED_BYTES // max(sum(box.size for box in boxes if box), 1) if grid.uniform else 1

    def prefetch(whole: WorkTile) -> None:
        work = term_tiles(whole, graph.terms, grid.tile_k)[-1]

        def prefetch_k_tile(k_tile: Value) -> None:
            for each in graph.prologues:
                for copy in BoxLoader(each, work, grid.tile_k, thread, threads).boxes(k_tile, as_value(0)):
                    if grid.uniform or not copy.node.mapped:
                        copy.prefetch()

        loop(0, work.k_tiles.binary("minui", k_tiles), 1, prefetch_k_tile)

    with when(warp > ptx.WARPGROUP_WARPS - 1):  # with a test of each lane, ptxas would keep nothing uniform
        scheduler.for_each(prefetch, stride=_NO_SECOND_TILE)


class PrologueProducer(GatheringProducer):
    """The whole warpgroup calls `load`. The other operand comes by TMA, unless it is gathered."""

    def load(self, work: WorkTile, state: PipelineState) -> PipelineState:
        *addends, own = terms = self.graph.terms
        *shares, rest = term_tiles(work, terms, self.grid.tile_k)
        for term, share in zip(addends, shares, strict=True):
            plain = PrologueProducer(replace(self.graph, prologues=[]), self.grid, of_addends(self.stages))
            depth = as_value(term.depth).to("i32") // self.stages.parts
            k_offset, extents = share.k_offset // self.stages.parts, {**share.extents, "k": depth}
            state = plain.load_term(term, replace(share, k_offset=k_offset, extents=extents), state)
        return self.load_term(own, rest, state)

    def load_term(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        if self.stages.gathers:
            return self._fill_together(term, work, state)
        pipeline = self.stages.pipeline

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            pipeline.producer_acquire(state)
            with when(ptx.elect()):
                self._load_by_tma(term, work, k_tile, state)
            return [pipeline.advance(state)]

        def load_all() -> None:
            loop(0, work.k_tiles, 1, load_next, [state])

        either(_warp().equals(0), load_all, lambda: self._take_turns(work, state))
        return pipeline.advanced(state, work.k_tiles)

    def _load_by_tma(self, term: Term, work: WorkTile, k_tile: Value, state: PipelineState) -> None:
        """One thread calls this."""
        boxes = MappedBoxes(self.graph)
        stages = replace(self.stages, box_bytes=boxes.bytes)
        if shuffles_k(self.graph, stages):
            stages = replace(stages, pipeline=landing(stages))
        Producer(self.graph, self.grid, stages).load_k_tile(term, work, k_tile, state)
        boxes.load(work, k_tile, self.grid.tile_k, stages.address(state), stages.pipeline.full_barrier(state))

    def _box_copy(self, work: WorkTile) -> Callable[[Value, PipelineState], None]:
        """What starts a thread's share of a k-tile's boxes, where TMA does not load them."""
        stages, tile_k, thread = self.stages, self.grid.tile_k, ptx.special("tid.x")
        threads = stages.copying_warps * ptx.WARP_THREADS
        loaders = [BoxLoader(each, work, tile_k, thread, threads) for each in self.graph.prologues]
        taken = _PRODUCER_REGISTERS + stages.gathers * self.schedule.tile_m // MATRIX
        spare = self.schedule.gathering_budget(promotes=False)[0] - taken
        unmapped = SteadyBoxes(loaders, whole_stages(work, tile_k)[0], spare)

        def copy(k_tile: Value, state: PipelineState) -> None:
            unmapped.load(k_tile, stage := stages.address(state))
            with when(MappedBoxes(self.graph).serves ^ 1):
                boxes = (each for loader in loaders for each in loader.boxes(ptx.opaque(k_tile), stage))
                run_moves(each for each in boxes if each.node.mapped)

        return copy

    def _take_turns(self, work: WorkTile, state: PipelineState) -> None:
        stages, pipeline, lane = self.stages, self.stages.pipeline, ptx.special("tid.x") % ptx.WARP_THREADS

        def finish(k_tile: Value, state: PipelineState) -> None:
            if shuffles_k(self.graph, stages):
                landing(stages).consumer_wait(PipelineState(state.stage, state.phase ^ 1))
                is_whole = k_tile < whole_stages(work, self.grid.tile_k)[0]
                rows = is_whole.select(rows_from(work).binary("minsi", self.schedule.tile_m), 0)
                shuffle_k(stages, stages.address(state), rows, lane)
                pipeline.producer_commit(state, lane.equals(0))  # it stands in for TMA

        copy = self._box_copy(work)
        fill_in_turns(pipeline, work.k_tiles, state, _warp() - 1, ptx.WARPGROUP_WARPS - 1, copy, finish)

    def _fill_together(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        stages, warp = self.stages, _warp()
        gathers, copy_boxes = self._loaders(term, work), self._box_copy(work)

        def copy(k_tile: Value, state: PipelineState) -> None:
            def gather(part: Value) -> None:
                for loader in gathers:
                    loader.load(k_tile * stages.parts + part, stage + part * stages.part_bytes, whole=False)

            with when(ptx.elect() & warp.equals(0)):
                self._load_by_tma(term, work, k_tile, state)
            copy_boxes(k_tile, state)
            if gathers:
                stage = stages.address(state)
                loop(0, as_value(stages.parts), 1, gather)

        return fill_stages(stages.pipeline, work.k_tiles, state, copy)


def _warp() -> Value:
    return ptx.warp_index(ptx.special("tid.x"))
