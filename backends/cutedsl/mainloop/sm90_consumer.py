"""The consumers' side of the SM90 mainloop: `wgmma` on the stages of the operand pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...schedule import K_BYTES
from ..core import ptx
from ..core.dsl import State, Value, choose, constant, loop, when
from ..core.graph import KernelGraph
from ..core.pipeline import PipelineState
from ..core.ptx import MMA_K_BYTES, WGMMA_ROWS
from ..core.tile import ConsumerGroup
from .promotion import Promotion
from .sm90_operands import DESCRIPTOR_SHIFT, OperandStages, descriptor_address
from .staged_scales import StagedPromotion
from .terms import scaled, term_tiles, with_shares
from .tile_grids import TileGrid, WorkTile

_ROW_UNITS = K_BYTES >> DESCRIPTOR_SHIFT
"""A row of a stage, in descriptor units."""


@dataclass(frozen=True)
class Consumer:
    """`elements` are the PTX types of A and B. If it `promotes`, each k-tile is multiplied apart."""

    graph: KernelGraph
    grid: TileGrid
    stages: OperandStages
    consumers: ConsumerGroup
    elements: tuple[str, str]
    promotes: bool

    def mma(self, work: WorkTile, state: PipelineState, issued: Callable[[], None]) -> Sequence[Value]:
        """The accumulators of a work tile whose first k-tile is at `state`.

        It calls `issued` once it has issued the last MMA.
        """
        wgmma = Wgmma(self, work)
        if not self.promotes:
            return self._accumulate_in_tensor_cores(work, state, wgmma, issued)

        promotions = self._promotions(work)

        def accumulate(aligned: bool) -> Sequence[Value]:
            at, totals = state, None
            for each in promotions:
                at, totals = self._accumulate_with_promotion(at, totals, wgmma, each, aligned)
            assert totals is not None
            return totals

        if (aligned := promotions[0].aligned()) is True:
            accumulators = accumulate(True)
        else:
            types = ["f32"] * self.stages.schedule.accumulator_registers
            accumulators = choose(aligned, lambda: accumulate(True), lambda: accumulate(False), types)
        issued()
        return accumulators

    def _promotions(self, work: WorkTile) -> list[Promotion]:
        """One for each term of a sum. Staged scales come with their k-tiles, so one then serves for all."""
        if self.stages.schedule.staged_scales:
            return [StagedPromotion(self.graph, self.consumers, work, self.stages)]
        terms = self.graph.terms
        shares = with_shares(work, terms, self.stages.tile_k)
        return [Promotion(self.graph.during(term), self.consumers, share) for term, share in shares]

    def _accumulate_in_tensor_cores(
        self, work: WorkTile, first: PipelineState, wgmma: "Wgmma", issued: Callable[[], None]
    ) -> Sequence[Value]:
        """Issues each k-tile's MMAs while the last one's still run, and so releases each stage one late."""
        columns = self.stages.schedule.mma_shape[1]
        registers = columns // 2  # of one MMA

        def issue(k_tile: Value | int, state: PipelineState, accumulators: Sequence[Value]) -> list[Value]:
            self._wait(work, k_tile, state)
            by_top = {
                top: accumulators[i * registers : (i + 1) * registers] for i, top in enumerate(wgmma.tops)
            }
            return wgmma.issue(state, by_top, 0, columns)

        def issue_next(k_tile: Value, previous: PipelineState, accumulators: Sequence[Value]) -> State:
            state = self.stages.pipeline.advance(previous)
            accumulators = issue(k_tile, state, accumulators)
            ptx.wgmma_wait(1)  # the previous k-tile's MMAs have finished
            self._release(previous)
            return [state, accumulators]

        done, state = 1, [first, issue(0, first, ())]
        if factor := (terms := self.graph.terms)[0].factor:
            own = term_tiles(work, terms, self.stages.tile_k)[0].k_tiles
            scale, done = (own > 0).select(factor(), 1.0), own.binary("maxsi", 1)
            previous, accumulators = loop(1, done, 1, issue_next, state)
            state = [previous, scaled(ptx.wgmma_wait(0, accumulators), scale)]
        last, accumulators = loop(done, work.k_tiles, 1, issue_next, state)
        issued()
        accumulators = ptx.wgmma_wait(0, accumulators)
        self._release(last)
        return accumulators

    def _accumulate_with_promotion(
        self,
        first: PipelineState,
        earlier: Sequence[Value] | None,
        wgmma: "Wgmma",
        promotion: Promotion,
        aligned: bool,
    ) -> tuple[PipelineState, Sequence[Value]]:
        """Multiplies each k-tile from zero, in pieces. While one is added, another warpgroup's MMA runs.

        It adds to any `earlier` accumulators, and gives the state after the last k-tile too.
        """
        work = promotion.work
        s, pipeline, tile_k = self.stages.schedule, self.stages.pipeline, self.stages.tile_k
        width = s.promoted_columns
        pieces = [(top, left) for top in wgmma.tops for left in range(0, s.mma_shape[1], width)]

        staged = promotion if isinstance(promotion, StagedPromotion) else None
        releases_late = staged is not None and staged.reads_late(aligned)

        def fetch(k: Value) -> list[Value]:
            return [] if staged else promotion.fetch(k, aligned)

        def release(state: PipelineState) -> None:
            if staged:
                ptx.sync_warp()  # every lane has read its scales
            self._release(state)

        def add_k_tile(
            k_tile: Value, state: PipelineState, full: Value, accumulators: list[Value], fetched: list[Value]
        ) -> State:
            k = work.k_offset + k_tile * tile_k
            next_fetched = fetch(k + tile_k)
            self._wait(work, k_tile, state, unless=full)
            following = pipeline.advance(state)
            scale = None if staged else promotion.scales(k, fetched, aligned)
            for top, left in pieces:
                if top or left:  # this ends at once, but keeps the compiler from holding two pieces
                    pipeline.consumer_wait(state)
                piece = wgmma.issue(state, {top: ()}, left, width)
                if staged and scale is None:  # under the first MMA
                    scale = staged.read(state, aligned)
                if (top, left) == pieces[-1]:  # under the last, so that no wait delays the next k-tile
                    full = pipeline.is_full(following)
                piece = ptx.wgmma_wait(0, piece)
                if (top, left) == pieces[-1] and not releases_late:
                    release(state)
                promotion.add(accumulators, piece, (left, top) if s.swap else (top, left), scale)
            if releases_late:
                release(state)
            return [following, full, accumulators, next_fetched]

        start = list(earlier or [constant(0, "f32")] * s.accumulator_registers)
        before = [first, constant(0, "i1"), start, fetch(work.k_offset)]
        after, _, accumulators, _ = loop(0, work.k_tiles, 1, add_k_tile, before)
        return after, accumulators

    def _wait(
        self, work: WorkTile, k_tile: Value | int, state: PipelineState, unless: Value | None = None
    ) -> None:
        """Waits for a stage, `unless` it is known to be full, and clears what is another K group's."""
        with when(unless is None or unless ^ 1):
            self.stages.pipeline.consumer_wait(state)
        self.stages.clear_other_groups(work, k_tile, state, self.consumers, self.consumers.sync)

    def _release(self, state: PipelineState) -> None:
        """Tells each CTA that loaded part of this stage that this warp has read it, one CTA a lane."""
        s, pipeline = self.stages.schedule, self.stages.pipeline
        lane, own = self.consumers.lane, self.grid.rank
        if s.multicast_ctas == 1:
            pipeline.consumer_release(state, lane.equals(0))
            return
        cta = lane % s.cluster
        if 1 in (s.cluster_m, s.cluster_n):
            loaded_part = lane < s.cluster
        else:
            same_row_or_column = (cta % s.cluster_m).equals(own.m) | (cta // s.cluster_m).equals(own.n)
            loaded_part = (lane < s.cluster) & same_row_or_column
        pipeline.consumer_release(state, loaded_part, cta)


class Wgmma:
    """Issues one warpgroup's MMAs for a work tile. With `swap`, the instruction's A is the GEMM's B."""

    def __init__(self, consumer: Consumer, work: WorkTile) -> None:
        stages = consumer.stages
        self.schedule = s = stages.schedule
        rows = s.mma_shape[0] // s.tile_warpgroups
        self.tops = range(0, rows, WGMMA_ROWS)  # the first row of each MMA, within the warpgroup's

        # These addresses and offsets are in descriptor units.
        self.first_stage = descriptor_address(stages.start)
        self.stage_units = stages.stage_bytes >> DESCRIPTOR_SHIFT
        self.own_rows = consumer.consumers.warp // ptx.WARPGROUP_WARPS * (rows * _ROW_UNITS)
        shift = stages.residue_shift(work, consumer.grid.extents["m"])
        starts = shift.first_row * _ROW_UNITS, s.tile_m * _ROW_UNITS

        order = -1 if s.swap else 1
        self.a, self.b = (stages.a, stages.b)[::order]
        self.a_start, self.b_start = starts[::order]
        self.elements = consumer.elements[::order]

    def issue(
        self, state: PipelineState, accumulators: dict[int, Sequence[Value]], left: int, width: int
    ) -> list[Value]:
        """Starts adding a stage's k-tile, in `width` columns from `left`, as one `wgmma` group.

        `accumulators` has the registers of the MMA at each of some `tops`. Where it has none, the MMA
        starts from zero.
        """
        stage = self.first_stage + state.stage * self.stage_units
        transposed = not self.a.k_major, not self.b.k_major
        ptx.wgmma_fence()
        for k_block in range(K_BYTES // MMA_K_BYTES):
            b = self.b.descriptor(stage + self.b_start, left, k_block)
            for top, registers in accumulators.items():
                a = self.a.descriptor(stage + self.a_start + self.own_rows, top, k_block)
                accumulators[top] = ptx.wgmma(registers, width, a, b, self.elements, transposed)
        ptx.wgmma_commit()
        return [value for registers in accumulators.values() for value in registers]
