"""The SM100 GEMM kernel: persistent and warp-specialised, with TMA loads and `tcgen05.mma`.

It has run in the emulator and, with a stand-in for `tcgen05`, on an H100. It has never run on its hardware.

| Warps | Role |
|---|---|
| 0 | The producer, which loads A and B |
| 1 | The MMA warp, which also owns tensor memory |
| 2 and 3 | They copy gathered operands, or else A's and B's MX or NVFP4 scales |
| 4 to 11 | The epilogue, which runs under the next tile's MMAs |

The operands' pipeline has these barriers. Those of the accumulators are in `sm100_accumulators.py`.

- Full barriers, in the leader of a pair: its producer arrives and expects the bytes, and each copying warp
  arrives. The MMA warp waits.
- Empty barriers: the commit of each MMA warp in the cluster arrives. The producer and the copying warps wait.
"""

from dataclasses import dataclass

from ...schedule import K_BYTES
from ...sm100_schedule import COPYING_REGISTERS, Sm100Schedule
from ..core import ptx, tcgen05
from ..core.barriers import FIRST_CONSUMER_BARRIER
from ..core.dsl import State, Value, as_value, either, when
from ..core.graph import KernelGraph
from ..core.pipeline import Barriers, Pipeline, PipelineState
from ..core.tile import ConsumerGroup
from ..epilogue.accumulators import InRegisters
from ..epilogue.evaluator import Epilogue
from ..mainloop.sm90_operands import OperandStages, OperandTile
from ..mainloop.sm100_accumulators import AccumulatorReader, TensorMemory, epilogue_warp
from ..mainloop.sm100_copying import COPYING_WARPS, FIRST_COPYING_WARP, CopyingWarp
from ..mainloop.sm100_gathering import GatheringWarp
from ..mainloop.sm100_mma import MmaWarp
from ..mainloop.sm100_producer import Sm100Producer, SplitOperandTile
from ..mainloop.sm100_scales import ScaleWarp
from ..mainloop.staged_scales import SCALE_WARPS
from ..mainloop.tile_grids import WorkTile
from ..mainloop.tile_scheduler import StaticTileScheduler
from .shell import GemmKernel, shared_base

_PRODUCER_WARP, _MMA_WARP = 0, 1
_FIRST_EPILOGUE_WARP = ptx.WARPGROUP_WARPS


@dataclass(frozen=True)
class Sm100Gemm(GemmKernel):
    block: int | None = None  # how many terms share a scale, where the tensor cores read the scales

    def run(self, graph: KernelGraph) -> None:
        cta = _Cta(self, graph)
        cta.initialise_barriers()
        ptx.follow_previous_kernel()
        cta.scheduler.begin()
        either(cta.warp < _FIRST_EPILOGUE_WARP, cta.run_mainloop, cta.run_epilogue)


class _Cta:
    def __init__(self, gemm: Sm100Gemm, graph: KernelGraph) -> None:
        s = gemm.schedule
        assert isinstance(s, Sm100Schedule)
        self.gemm, self.graph, self.schedule = gemm, graph, s
        element = gemm.elements[0]
        tile_k = 2 * K_BYTES if element == "f4E2M1FN" else K_BYTES // ptx.operand_bytes(element)
        self.grid = grid = gemm.tile_grid(graph, tile_k, gemm.k_alignment(graph, tile_k))
        self.scheduler = StaticTileScheduler(grid)
        self.mma = tcgen05.Mma(
            s.b_splits, s.tile_m * s.b_splits, s.tile_n, gemm.elements, gemm.k_major, gemm.block
        )

        thread = ptx.special("tid.x")
        self.warp = ptx.warp_index(thread)
        self.consumers = consumers = ConsumerGroup(
            schedule=s,
            layout=s.layout(gemm.accumulators),
            mma_layout=s.mma_layout,
            shared=shared_base(),
            index=0,
            warp=epilogue_warp((self.warp - _FIRST_EPILOGUE_WARP) % s.warps),
            lane=thread % ptx.WARP_THREADS,
            barrier=FIRST_CONSUMER_BARRIER,
            rank_n=grid.rank.n,
        )
        self.epilogue = Epilogue(graph, consumers)
        shared, memory, segments = consumers.shared, self.epilogue.memory, graph.segments
        gathered = {side for term in graph.terms for side in term.gathers}
        self.copying_warps = COPYING_WARPS if gathered or gemm.block else 0
        self.registers = COPYING_REGISTERS if self.copying_warps else s.registers
        tile_of_b = SplitOperandTile if s.b_splits > 1 else OperandTile
        self.stages = OperandStages(
            schedule=s,
            a=OperandTile(s.tile_m, 1, gemm.k_major[0], s.cluster_n, tile_k),
            b=tile_of_b(s.tile_n // segments // s.b_splits, segments, gemm.k_major[1], 1, tile_k),
            start=shared + memory.stages,
            scales_start=shared + memory.scales,
            pipeline=Pipeline(s.stages, Barriers(shared + memory.full), Barriers(shared + memory.empty)),
            shortens_a=s.shortens_a(gemm.k_major[0], grouped=not grid.uniform) and "a" not in gathered,
            shifts_residue=False,  # the CTAs of a pair have the same descriptors
            gathers=bool(gathered),
            stage_bytes=memory.stage_bytes,
            computed=None,
            parts=1,
        )
        self.tensor_memory = TensorMemory(s, shared + memory.tensor_memory)

    def initialise_barriers(self) -> None:
        s = self.schedule
        with when(self.warp.equals(_PRODUCER_WARP)), when(ptx.elect()):
            for tensor_map in self.graph.parameters.views:
                ptx.prefetch_map(tensor_map)
            self.stages.pipeline.initialise(
                consumers=s.cluster_n, producers=1 + self.copying_warps * s.b_splits
            )
            self.tensor_memory.initialise()
        with when(self.warp > _FIRST_EPILOGUE_WARP - 1):
            self.epilogue.initialise()
        ptx.publish_barriers()
        self.gemm.sync_cluster()  # no thread uses an mbarrier before it exists

    def _end(self) -> None:
        """Every warp calls this. After it, nothing uses tensor memory or another CTA's barriers."""
        ptx.sync_warp()
        tcgen05.fence_before_sync()
        self.gemm.sync_cluster()

    def run_mainloop(self) -> None:
        ptx.set_registers("dec", self.registers[0])
        either(self.warp.equals(_MMA_WARP), self._multiply, self._load)

    def _load(self) -> None:
        pipeline, producer = self.stages.pipeline, Sm100Producer(self.graph, self.grid, self.stages)
        one_thread = self.grid.uniform  # it takes a warp to search the groups
        with when(self.warp.equals(_PRODUCER_WARP)), when(not one_thread or ptx.elect()):
            start = [pipeline.producer_start()]
            (state,), _ = self.scheduler.for_each(lambda *each: [producer.load(*each)], start)
            pipeline.producer_tail(state)
        parts = self.grid, self.stages, self.consumers
        if block := self.gemm.block:
            for side, warp in SCALE_WARPS.items():
                self._copy(self.warp.equals(warp), ScaleWarp(*parts, side, block, self.schedule))
        elif self.stages.gathers:
            self._copy(self.warp > FIRST_COPYING_WARP - 1, GatheringWarp(*parts))
        self._end()

    def _copy(self, takes_part: Value, loader: CopyingWarp) -> None:
        with when(takes_part):
            (count,), _ = self.scheduler.for_each(loader.load, [as_value(0)])
            loader.drain(count)

    def _multiply(self) -> None:
        memory = self.tensor_memory
        memory.allocate()
        warp = MmaWarp(self.mma, self.grid, self.stages, memory, self.consumers, self.gemm.promotes)
        with when(self.schedule.b_splits == 1 or self.grid.rank.m.equals(0)):
            start = [self.stages.pipeline.state_at(as_value(0)), memory.pipeline.producer_start()]
            (_, state), _ = self.scheduler.for_each(warp.multiply, start)
            memory.pipeline.producer_tail(state)
        self._end()
        memory.free(warp.address)

    def run_epilogue(self) -> None:
        ptx.set_registers("inc", self.registers[1])
        reader = AccumulatorReader(self.tensor_memory, self.grid, self.consumers, self.mma.accumulator)

        def finish_tile(work: WorkTile, count: Value, state: PipelineState) -> State:
            tile = self.epilogue.begin(work.origin, work.extents, count)
            state, accumulators = (reader.promote if self.gemm.promotes else reader.read)(work, state)
            self.epilogue.finish(tile, InRegisters(self.consumers, accumulators), None)
            return [count + 1, state]

        self.scheduler.for_each(finish_tile, [as_value(0), reader.pipeline.state_at(as_value(0))])
        self.epilogue.drain()
        self._end()
