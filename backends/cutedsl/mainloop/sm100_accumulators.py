"""The accumulators in tensor memory (TMEM), and their way to the epilogue's registers."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...schedule import BOX_ROWS, MBARRIER_BYTES
from ...sm100_schedule import TMEM_COLUMNS, Sm100Schedule
from ..core import ptx, tcgen05
from ..core.barriers import TENSOR_MEMORY_BARRIER
from ..core.dsl import State, Value, choose, constant, loop
from ..core.pipeline import Barriers, Pipeline, PipelineState
from ..core.tile import ConsumerGroup
from .promotion import Promotion
from .sm100_producer import leader_of
from .terms import scaled, term_tiles, with_shares
from .tile_grids import TileGrid, WorkTile

_WIDEST_LOAD = 64


def epilogue_warp(warp: Value) -> Value:
    """Which 16 rows a warp takes, of the eight. It can reach only the 32 lanes from `warp % 4 * 32` on."""
    return warp % ptx.WARPGROUP_WARPS * 2 + warp // ptx.WARPGROUP_WARPS


def column_runs(schedule: Sm100Schedule, segments: int) -> Iterator[tuple[int, int, int]]:
    """Each run of a tile's columns: its first, where the MMA has that, and its length.

    A pair's MMA has the first CTA's half of every segment, and then the second's.
    """
    splits = schedule.b_splits
    length = schedule.tile_n // segments // splits
    for run in range(segments * splits):
        segment, cta = divmod(run, splits)
        yield run * length, (cta * segments + segment) * length, length


def factored_k_tiles(grid: TileGrid, work: WorkTile) -> Value | None:
    """Those of a sum's first term, if it has a factor. Unless there are none, their sum has its own stage."""
    terms = grid.graph.terms
    assert not any(each.factor for each in terms[1:])
    return term_tiles(work, terms, grid.tile_k)[0].k_tiles if terms[0].factor else None


class TensorMemory:
    """A pipeline of accumulators. A stage holds a tile's sum, or with promotion one k-tile's.

    - Full barriers: the MMA warp's commit arrives, in both CTAs of a pair. The epilogue's warps wait.
    - Empty barriers: each of those warps arrives, in the leader of a pair. The MMA warp waits.
    """

    def __init__(self, schedule: Sm100Schedule, barriers: Value) -> None:
        self.schedule, stages = schedule, schedule.accumulator_stages
        self.pipeline = Pipeline(stages, Barriers(barriers), Barriers(barriers + stages * MBARRIER_BYTES))
        self._result = barriers + 2 * stages * MBARRIER_BYTES

    def initialise(self) -> None:
        """One thread calls this."""
        self.pipeline.initialise(consumers=self.schedule.warps * self.schedule.b_splits)

    def allocate(self) -> None:
        """The MMA warp takes all of it, as the registers leave no room for a second CTA."""
        tcgen05.allocate(self._result, TMEM_COLUMNS, self.schedule.b_splits)

    def address(self) -> Value:
        """The MMA warp and the epilogue's warps each call this once."""
        tcgen05.fence_before_sync()
        ptx.sync(TENSOR_MEMORY_BARRIER, ptx.WARP_THREADS * (self.schedule.warps + 1))
        tcgen05.fence_after_sync()
        return ptx.shuffle(ptx.load_shared(self._result, 4)[0], "idx", 0)

    def free(self, address: Value) -> None:
        tcgen05.fence_after_sync()
        tcgen05.free(address, TMEM_COLUMNS, self.schedule.b_splits)


class AccumulatorReader:
    """An epilogue warp's side of the pipeline. It gets the registers that `wgmma` would have left."""

    def __init__(self, memory: TensorMemory, grid: TileGrid, consumers: ConsumerGroup, element: str) -> None:
        self.grid, self.consumers, self.element = grid, consumers, element
        self.schedule, self.pipeline = memory.schedule, memory.pipeline
        self.own_lanes = memory.address() + consumers.warp * (BOX_ROWS << tcgen05.LANE_SHIFT)

    def _loads(self, state: PipelineState) -> Iterator[tuple[int, list[Value]]]:
        """Waits for a stage, and starts each load in turn. It gives the first column with the registers."""
        self.pipeline.consumer_wait(state)
        tcgen05.fence_after_sync()
        stage = self.own_lanes + state.stage * self.schedule.tile_n
        for first, held, length in column_runs(self.schedule, len(self.grid.graph.operands["b"])):
            done = 0
            while left := length - done:
                width = min(1 << left.bit_length() - 1, _WIDEST_LOAD)
                yield first + done, tcgen05.load(stage + (held + done), width, self.element)
                done += width

    def _release(self, state: PipelineState) -> PipelineState:
        tcgen05.fence_before_sync()
        ptx.sync_warp()
        self.pipeline.consumer_release(state, self.consumers.lane.equals(0), leader_of(self.grid))
        return self.pipeline.advance(state)

    def _read(self, state: PipelineState) -> tuple[PipelineState, list[Value]]:
        values = tcgen05.wait_loads([value for _, loaded in self._loads(state) for value in loaded])
        return self._release(state), values

    def read(self, work: WorkTile, state: PipelineState) -> tuple[PipelineState, Sequence[Value]]:
        """The whole tile goes to registers at once, which frees the stage before the epilogue starts."""
        if (early := factored_k_tiles(self.grid, work)) is None:
            return self._read(state)
        factor = self.grid.graph.terms[0].factor
        assert factor is not None

        def read_early(_: Value, state: PipelineState, zeros: Sequence[Value]) -> State:
            state, values = self._read(state)
            return [state, scaled(values, factor())]

        zeros = [constant(0, "f32")] * self.schedule.accumulator_registers
        state, totals = loop(0, (early > 0).to("i32"), 1, read_early, [state, zeros])
        totals = list(totals)
        for left, piece in self._loads(state):
            Promotion(self.grid.graph, self.consumers, work).add(
                totals, tcgen05.wait_loads(piece), (0, left), None
            )
        return self._release(state), totals

    def promote(self, work: WorkTile, first: PipelineState) -> tuple[PipelineState, Sequence[Value]]:
        """Adds up a stage for each k-tile, times its block scales."""
        graph, terms = self.grid.graph, self.grid.graph.terms
        shares = with_shares(work, terms, self.grid.tile_k)
        promotions = [Promotion(graph.during(term), self.consumers, share) for term, share in shares]

        def accumulate(aligned: bool) -> list[Any]:
            state, totals = first, [constant(0, "f32")] * self.schedule.accumulator_registers
            for promotion in promotions:
                state, totals = self._add_term(promotion, aligned, state, totals)
            return [*state, *totals]

        if (aligned := promotions[0].aligned()) is True:
            stage, phase, *totals = accumulate(True)
        else:
            types = ["i32", "i32", *["f32"] * self.schedule.accumulator_registers]
            stage, phase, *totals = choose(
                aligned, lambda: accumulate(True), lambda: accumulate(False), types
            )
        return PipelineState(stage, phase), totals

    def _add_term(
        self, promotion: Promotion, aligned: bool, state: PipelineState, totals: list[Value]
    ) -> tuple[PipelineState, list[Value]]:
        work, tile_k = promotion.work, self.grid.tile_k

        def add_k_tile(
            k_tile: Value, state: PipelineState, totals: list[Value], fetched: Sequence[Value]
        ) -> State:
            k = work.k_offset + k_tile * tile_k
            next_fetched = promotion.fetch(k + tile_k, aligned)
            scale = promotion.scales(k, fetched, aligned)
            for left, piece in self._loads(state):
                promotion.add(totals, tcgen05.wait_loads(piece), (0, left), scale)
            return [self._release(state), totals, next_fetched]

        start = [state, totals, promotion.fetch(work.k_offset, aligned)]
        state, totals, _ = loop(0, work.k_tiles, 1, add_k_tile, start)
        return state, totals
