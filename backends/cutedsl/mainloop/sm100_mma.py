"""The MMA warp of the SM100 mainloop: `tcgen05.mma` from the operands' stages into tensor memory."""

from dataclasses import replace

from ...layout import mma_sync
from ...schedule import K_BYTES
from ...sm100_schedule import ATOM_BYTES, ATOM_COLUMNS, ATOM_SCALES
from ..core import ptx, tcgen05
from ..core.dsl import State, Value, as_value, loop, when
from ..core.pipeline import PipelineState
from ..core.tile import ConsumerGroup
from .sm90_operands import DESCRIPTOR_SHIFT, OperandStages, descriptor_address
from .sm100_accumulators import TensorMemory, factored_k_tiles
from .sm100_producer import leader_of
from .tile_grids import TileGrid, WorkTile

_K_BLOCKS = K_BYTES // ptx.MMA_K_BYTES


class MmaWarp:
    """The whole warp waits, and one lane issues. In a pair, only the leader's warp does either.

    If it `promotes`, each k-tile has a stage of the accumulators' pipeline to itself.
    """

    def __init__(
        self,
        mma: tcgen05.Mma,
        grid: TileGrid,
        stages: OperandStages,
        memory: TensorMemory,
        consumers: ConsumerGroup,
        promotes: bool,
    ) -> None:
        self.mma, self.grid, self.stages, self.promotes = mma, grid, stages, promotes
        self.schedule, self.accumulators = memory.schedule, memory.pipeline
        self.address = memory.address()
        self.alone = replace(consumers, warp=as_value(0), layout=mma_sync(16, 8, 1, 1))
        # Every CTA of the cluster has loaded part of a stage, for this CTA or for its pair.
        self.loaders = (1 << self.schedule.cluster) - 1 if self.schedule.cluster > 1 else None
        self.pair = None if (leader := leader_of(grid)) is None else as_value(0b11) << leader

    def multiply(self, work: WorkTile, operands: PipelineState, accumulator: PipelineState) -> State:
        """Takes and gives the states of the two pipelines."""
        if (early := factored_k_tiles(self.grid, work)) is None:
            return self._sum(work, operands, accumulator)

        def sum_early(_: Value, *states: PipelineState) -> State:
            return self._sum(replace(work, k_tiles=early), *states)

        states = loop(0, (early > 0).to("i32"), 1, sum_early, [operands, accumulator])
        return self._sum(replace(work, k_tiles=work.k_tiles - early), *states)

    def _sum(self, work: WorkTile, operands: PipelineState, accumulator: PipelineState) -> State:
        def finish(state: PipelineState) -> PipelineState:
            with when(ptx.elect()):
                tcgen05.commit(self.accumulators.full_barrier(state), self.mma.ctas, self.pair)
            return self.accumulators.advance(state)

        def next_k_tile(k_tile: Value, operands: PipelineState, accumulator: PipelineState) -> State:
            if self.promotes:
                self.accumulators.producer_acquire(accumulator)
            self.stages.pipeline.consumer_wait(operands)
            self.stages.clear_other_groups(work, k_tile, operands, self.alone, ptx.sync_warp)
            tcgen05.fence_after_sync()
            with when(ptx.elect()):
                self._issue(operands, accumulator, not self.promotes and k_tile > 0)
                tcgen05.commit(self.stages.pipeline.empty_barrier(operands), self.mma.ctas, self.loaders)
            ptx.sync_warp()
            return [
                self.stages.pipeline.advance(operands),
                finish(accumulator) if self.promotes else accumulator,
            ]

        if not self.promotes:
            self.accumulators.producer_acquire(accumulator)
        operands, accumulator = loop(0, work.k_tiles, 1, next_k_tile, [operands, accumulator])
        return [operands, accumulator if self.promotes else finish(accumulator)]

    def _issue(self, operands: PipelineState, accumulator: PipelineState, adds: Value | bool) -> None:
        s, stages = self.schedule, self.stages
        total = self.address + accumulator.stage * s.tile_n
        stage = descriptor_address(stages.start) + operands.stage * (s.stage_bytes >> DESCRIPTOR_SHIFT)
        per_mma = stages.tile_k // _K_BLOCKS // self.mma.block if self.mma.block else 0  # scales of a row
        scales = self._copy_scales(operands, per_mma * _K_BLOCKS // ATOM_SCALES)
        for k_block in range(_K_BLOCKS):
            a = stages.a.descriptor(stage, 0, k_block) | tcgen05.DESCRIPTOR_VERSION
            b = stages.b.descriptor(stage, s.tile_m, k_block) | tcgen05.DESCRIPTOR_VERSION
            atom, first = divmod(k_block * per_mma, ATOM_SCALES)
            self.mma.issue(total, a, b, k_block > 0 or adds, scales[atom] if scales else (), first)

    def _copy_scales(self, operands: PipelineState, atoms_along_k: int) -> list[list[Value]]:
        """For each four scales along K, the addresses of A's and B's. TMEM holds those of one k-tile."""
        s, places = self.schedule, list[Value]()
        for atom in range(atoms_along_k * s.atoms_across):
            places.append(self.address + (s.accumulator_stages * s.tile_n + atom * ATOM_COLUMNS))
            source = descriptor_address(self.stages.scales_address(operands) + atom * ATOM_BYTES)
            tcgen05.copy_scales(places[-1], source.to("i64") | tcgen05.SCALES_DESCRIPTOR, self.mma.ctas)
        return [places[i * s.atoms_across :][:2] for i in range(atoms_along_k)]
