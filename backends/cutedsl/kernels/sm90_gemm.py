"""The SM90 GEMM kernel: persistent and warp-specialised, with TMA loads and `wgmma`.

| Warps | Role |
|---|---|
| 0 | The producer, which loads A and B |
| 1 | The scheduler warp, in the first CTA of a cluster with a dynamic tile scheduler |
| 2 and 3 | With `staged_scales`, the loaders of A's and of B's block scales |
| 1 to 3 | With a prologue, they take turns to copy what TMA does not load |
| 0 to 3 | With a gathered operand, they all copy it |
| 4 and up | The consumer warpgroups, which multiply and run the epilogue |
| The last 4 | With a prologue on a narrow tile, a helper warpgroup, which multiplies half of K |

In a cooperative kernel the consumer warpgroups form one group, and share each tile. In ping-pong there are
two, which take alternate tiles, so that one's epilogue runs under the other's mainloop.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...prologue import InterleavedSchedule
from ...schedule import K_BYTES
from ..core import ptx
from ..core.barriers import FIRST_CONSUMER_BARRIER, OrderBarrier
from ..core.dsl import Value, as_value, either, when
from ..core.graph import KernelGraph
from ..core.pipeline import Barriers, Pipeline, PipelineState
from ..core.tile import ConsumerGroup, Tile
from ..epilogue.accumulators import InRegisters, InSharedMemory, Traded, Transposed
from ..epilogue.evaluator import Epilogue
from ..mainloop.mapped_boxes import has_mapped_boxes
from ..mainloop.sm90_consumer import Consumer
from ..mainloop.sm90_gathering import GatheringProducer
from ..mainloop.sm90_operands import OperandStages, OperandTile
from ..mainloop.sm90_producer import Producer
from ..mainloop.sm90_prologue import PrologueConsumer
from ..mainloop.sm90_prologue_producer import PrologueProducer, prefetch_first_tile
from ..mainloop.sm90_prologue_stages import landing, with_deep_addends
from ..mainloop.sm90_shuffled_k import shuffles_k
from ..mainloop.split_k import SplitKReduction
from ..mainloop.staged_scales import SCALE_WARPS, StagedPromotion
from ..mainloop.stream_k import StreamKReduction, StreamKTileScheduler
from ..mainloop.terms import with_shares
from ..mainloop.tile_grids import WorkTile
from ..mainloop.tile_scheduler import DynamicTileScheduler, StaticTileScheduler, TileScheduler
from .shell import GemmKernel, shared_base

_PRODUCER_WARP = 0
_FIRST_CONSUMER_WARP = ptx.WARPGROUP_WARPS
_SM_REGISTERS = 65536

_ELEMENTS_PER_CYCLE = 32
"""The tensor cores add a k-tile to this many elements of a tile in each cycle."""
_OVERLAP_SHARE = 0.85
"""How much of the other warpgroup's mainloop an epilogue may spread over."""
_MOST_OVERLAP_K_TILES = 256


@dataclass(frozen=True)
class Sm90Gemm(GemmKernel):
    def run(self, graph: KernelGraph) -> None:
        cta = _Cta(self, graph)
        cta.initialise_barriers()
        if cta.stages.computed and cta.grid.uniform:
            cta.scheduler.begin()
            prefetch_first_tile(cta.graph, cta.scheduler, cta.warp)
        ptx.follow_previous_kernel()
        cta.scheduler.begin()
        if has_mapped_boxes(cta.graph) and not cta.grid.uniform:
            prefetch_first_tile(cta.graph, cta.scheduler, cta.warp)
        either(cta.warp < _FIRST_CONSUMER_WARP, lambda: _produce(cta), _multiplying(cta))


class _Cta:
    """The parts of the kernel, which every thread sets up before the roles divide."""

    def __init__(self, gemm: Sm90Gemm, graph: KernelGraph) -> None:
        self.schedule = s = gemm.schedule
        tile_k = K_BYTES // ptx.operand_bytes(gemm.elements[0])
        graph = with_deep_addends(graph, tile_k) if graph.prologues else graph
        self.gemm, self.graph = gemm, graph
        self.grid = grid = gemm.tile_grid(graph, graph.tile_k or tile_k, gemm.k_alignment(graph, tile_k))

        thread = ptx.special("tid.x")
        self.warp = ptx.warp_index(thread)
        group_warps = ptx.WARPGROUP_WARPS * s.tile_warpgroups
        group = (self.warp - _FIRST_CONSUMER_WARP) // group_warps if s.pingpong else 0
        self.consumers = consumers = ConsumerGroup(
            schedule=s,
            layout=s.layout(gemm.accumulators),
            mma_layout=s.mma_layout,
            shared=shared_base(),
            index=group,
            warp=(self.warp - _FIRST_CONSUMER_WARP) % group_warps,
            lane=thread % ptx.WARP_THREADS,
            barrier=FIRST_CONSUMER_BARRIER + group,
            rank_n=grid.rank.n,
        )
        self.epilogue = Epilogue(graph, consumers)

        gathered = {side for term in graph.terms for side in term.gathers}
        memory, segments = self.epilogue.memory, graph.segments
        computed = graph.prologues[0].side if graph.prologues else None
        plain_a = "a" not in gathered and computed != "a"
        self.stages = OperandStages(
            schedule=s,
            a=OperandTile(s.tile_m, 1, gemm.k_major[0], s.cluster_n, tile_k),
            b=OperandTile(s.tile_n // segments, segments, gemm.k_major[1], s.cluster_m, tile_k),
            start=consumers.shared + memory.stages,
            scales_start=consumers.shared + memory.scales,
            pipeline=Pipeline(
                s.stages,
                full=Barriers(consumers.shared + memory.full),
                empty=Barriers(consumers.shared + memory.empty),
            ),
            shortens_a=s.shortens_a(gemm.k_major[0], not grid.uniform, has_mapped_boxes(graph)) and plain_a,
            # The shift's offset would slow a block-scaled mainloop.
            shifts_residue=gemm.k_major[0] and grid.uniform and not graph.scales and plain_a and not computed,
            gathers=bool(gathered),
            stage_bytes=memory.stage_bytes,
            computed=computed,
            parts=grid.tile_k // tile_k,
        )
        self.split_k = SplitKReduction(consumers, memory, grid.rank.k) if s.split_k > 1 else None
        self.stream_k = StreamKReduction(consumers, graph.partial_sums.base) if graph.partial_sums else None
        self.scheduler: TileScheduler = (
            DynamicTileScheduler(grid, consumers, memory.tile_queue)
            if s.dynamic
            else StreamKTileScheduler(grid)
            if s.stream_k
            else StaticTileScheduler(grid)
        )
        # With a single consumer warpgroup, every thread can have the most registers.
        self.moves_registers = s.warps > ptx.WARPGROUP_WARPS
        self.producer_registers, self.consumer_registers = (
            s.gathering_budget(gemm.promotes) if gathered or computed else s.budget(grouped=not grid.uniform)
        )

    def consumes(self) -> Value:
        """Whether this warp is a consumer."""
        s, follows_producer = self.schedule, self.warp > _FIRST_CONSUMER_WARP - 1
        return follows_producer & (not s.helpers or self.warp < _FIRST_CONSUMER_WARP + s.warps)

    def initialise_barriers(self) -> None:
        with when(self.warp.equals(_PRODUCER_WARP)), when(ptx.elect()):
            for tensor_map in self.graph.parameters.views:
                ptx.prefetch_map(tensor_map)
            self.stages.initialise()
            if shuffles_k(self.graph, self.stages):
                landing(self.stages).initialise(consumers=0)
            self.scheduler.initialise()
        with when(self.consumes()):
            self.epilogue.initialise()
            if self.split_k:
                self.split_k.initialise()
        ptx.publish_barriers()
        self.gemm.sync_cluster()  # no thread uses an mbarrier before it exists


def _multiplying(cta: _Cta) -> Callable[[], None]:
    """What the other warpgroups do."""
    consumers = _ConsumerRole(cta)
    if not cta.schedule.helpers:
        return consumers.run
    return functools.partial(either, cta.consumes(), consumers.run, _ConsumerRole(cta, helps=True).help)


def _produce(cta: _Cta) -> None:
    """What the producer warpgroup does."""
    if cta.moves_registers:
        ptx.set_registers("dec", cta.producer_registers)
    stages, pipeline = cta.stages, cta.stages.pipeline
    kind = PrologueProducer if stages.computed else GatheringProducer if stages.gathers else Producer
    producer = kind(cta.graph, cta.grid, cta.stages)

    def load_tile(work: WorkTile, state: PipelineState) -> list[PipelineState]:
        work.release()
        return [producer.load(work, state)]

    def load_tiles(one_thread: bool) -> None:
        (state,), _ = cta.scheduler.for_each(load_tile, [pipeline.producer_start()], one_thread=one_thread)
        if cta.schedule.multicast_ctas > 1:
            pipeline.producer_tail(state)

    if isinstance(producer, GatheringProducer):
        load_tiles(one_thread=False)
        ptx.wait_all_copies()  # a warp must not exit with arrivals to come
        return
    # These come before any branch on the lane, so that ptxas gives their loops the uniform datapath.
    for side, warp in SCALE_WARPS.items() if cta.schedule.staged_scales else ():
        with when(cta.warp.equals(warp)):
            _load_scales(cta, side)
    cta.scheduler.run_scheduler_warp(cta.warp)
    one_thread = cta.grid.uniform  # it takes a warp to search the groups
    with when(cta.warp.equals(_PRODUCER_WARP)), when(not one_thread or ptx.elect()):
        load_tiles(one_thread)


def _load_scales(cta: _Cta, side: str) -> None:
    def load_tile(work: WorkTile, state: PipelineState) -> list[PipelineState]:
        work.release()
        terms = cta.graph.terms
        for term, share in with_shares(work, terms, cta.stages.tile_k):
            state = StagedPromotion(cta.graph.during(term), cta.consumers, share, cta.stages).load(
                side, state
            )
        return [state]

    cta.scheduler.for_each(load_tile, [cta.stages.pipeline.producer_start()])
    ptx.wait_all_copies()  # a warp must not exit with arrivals to come


class _Progress(NamedTuple):
    """What lies before a consumer group's work tile."""

    tiles: Value  # that this group has done
    k_tiles: Value | None  # of all groups, up to a multiple of the pipeline's period; None on a uniform grid


class _ConsumerRole:
    """What the consumer warpgroups do."""

    def __init__(self, cta: _Cta, helps: bool = False) -> None:
        self.cta, self.schedule, self.scheduler = cta, cta.schedule, cta.scheduler
        self.consumers, self.epilogue, self.pipeline = cta.consumers, cta.epilogue, cta.stages.pipeline
        gemm, kind = cta.gemm, Consumer
        if cta.stages.computed:
            own = cta.consumer_registers if cta.moves_registers else _SM_REGISTERS // gemm.threads
            table = cta.consumers.shared + cta.epilogue.memory.transposed
            kind = functools.partial(PrologueConsumer, registers=own, helps=helps, table=table)
        self.mainloop = kind(cta.graph, cta.grid, cta.stages, cta.consumers, gemm.elements, gemm.promotes)
        self.order_barrier = OrderBarrier(cta.consumers.index)

    def run(self) -> None:
        cta = self.cta
        if cta.moves_registers:
            ptx.set_registers("inc", cta.consumer_registers)
        if split_k := cta.split_k:
            either(cta.grid.rank.k.equals(0), self._finish_tiles, lambda: self._send_tiles(split_k))
        else:
            self._finish_tiles()

    def help(self) -> None:
        """A helper warpgroup runs only the mainloops."""

        def multiply(work: WorkTile, progress: _Progress) -> None:
            self._mma(work, progress)

        self._for_each_tile(multiply)

    def _finish_tiles(self) -> None:
        """Takes each work tile through the mainloop and the epilogue."""
        epilogue, split_k, stream_k = self.epilogue, self.cta.split_k, self.cta.stream_k

        def process(work: WorkTile, progress: _Progress) -> None:
            count, sharing = self.scheduler.epilogues_before(progress.tiles), work.sharing
            tile = epilogue.begin(work.origin, work.extents, count, sharing.finishes if sharing else True)
            accumulators = self._mma(work, progress)
            if split_k:
                self._finish(work, tile, split_k.receive(work, progress.tiles, accumulators))
                split_k.release()
            elif stream_k and sharing:
                totals = stream_k.receive(sharing.senders, accumulators)
                either(
                    sharing.finishes,
                    lambda: self._finish(work, tile, totals),
                    functools.partial(stream_k.send, totals),
                )
            else:
                self._finish(work, tile, accumulators)

        self._for_each_tile(process)
        epilogue.drain()

    def _finish(self, work: WorkTile, tile: Tile, accumulators: Sequence[Value]) -> None:
        if isinstance(self.schedule, InterleavedSchedule):
            held = Traded(self.consumers, accumulators, self.epilogue.memory.transposed)
        elif self.schedule.transposes_in_registers:
            held = Transposed(self.consumers, accumulators)
        elif self.schedule.swap:
            held = InSharedMemory(self.consumers, accumulators, self.epilogue.memory.transposed)
        else:
            held = InRegisters(self.consumers, accumulators)
        self.epilogue.finish(tile, held, self._overlap_budget(work))

    def _send_tiles(self, split_k: SplitKReduction) -> None:
        """With split-K, every CTA but the cluster's first sends its accumulators on, and has no epilogue."""

        def send(work: WorkTile, progress: _Progress) -> None:
            accumulators = split_k.receive(work, progress.tiles, self._mma(work, progress))
            split_k.send(work, progress.tiles, accumulators)
            split_k.release()

        split_k.await_receiver(self._for_each_tile(send))

    def _for_each_tile(self, process: Callable[[WorkTile, _Progress], None]) -> Value:
        """Calls `process` for each work tile of this consumer group, and gives their number."""
        s = self.schedule

        def visit(work: WorkTile, progress: _Progress) -> list[_Progress]:
            tiles, k_tiles = progress
            if k_tiles is not None and s.pingpong:
                k_tiles += self._previous_k_tiles(work)  # the other warpgroup took those
            process(work, _Progress(tiles, k_tiles))
            tiles += 1
            if k_tiles is not None:
                k_tiles = (k_tiles + work.k_tiles) % self.pipeline.period
            return [_Progress(tiles, k_tiles)]

        start = _Progress(as_value(0), None if self.cta.grid.uniform else as_value(0))
        (end,), expected_more = self.scheduler.for_each(
            visit, [start], self.consumers.index, s.consumer_groups
        )
        if s.pingpong and expected_more is not None:
            with when(expected_more):  # the other warpgroup arrives for a tile that never came
                self.order_barrier.wait()
        return end.tiles

    def _previous_k_tiles(self, work: WorkTile) -> Value:
        """The k-tiles of the cluster's work tile before this one, or 0 if there is none."""
        assert work.previous_index is not None
        exists = work.previous_index > -1
        return exists.select(self.cta.grid.k_tiles_of(exists.select(work.previous_index, work.index)), 0)

    def _mma(self, work: WorkTile, progress: _Progress) -> Sequence[Value]:
        """Runs a mainloop, in ping-pong after the other warpgroup's, and gives the accumulators."""
        s, period = self.schedule, self.pipeline.period
        cta_tiles = progress.tiles * s.consumer_groups + self.consumers.index  # that come before this one
        k_tiles = progress.k_tiles
        if k_tiles is None:
            k_tiles = self.scheduler.k_tiles_before(cta_tiles, period)
        position = k_tiles % period

        def issued() -> None:
            if s.pingpong:
                with when(self.scheduler.may_have_next(work)):
                    self.order_barrier.arrive()

        if s.pingpong:
            with when(cta_tiles > 0):
                self.order_barrier.wait()
        accumulators = self.mainloop.mma(work, self.pipeline.state_at(position), issued)
        work.release()
        return accumulators

    def _overlap_budget(self, work: WorkTile) -> Value | None:
        """The cycles that an epilogue may take at no cost: most of the other warpgroup's next mainloop."""
        s = self.schedule
        if not (s.pingpong and self.epilogue.inputs):
            return None
        per_k_tile = int(s.tile_m * s.tile_n / _ELEMENTS_PER_CYCLE * _OVERLAP_SHARE)
        return self.scheduler.likely_next_k_tiles(work).binary("minui", _MOST_OVERLAP_K_TILES) * per_k_tile
