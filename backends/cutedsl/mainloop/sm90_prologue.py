"""The SM90 mainloop where an operand has a prologue. It has run in the emulator, but never on a GPU.

The consumers compute that operand in registers, from where `wgmma` takes its A. So if it is the GEMM's B, the
operands are swapped. Each producer warp fills every fourth stage, so that a stage's addresses are found only
once. If the other operand is gathered, they all fill each stage together.

- Full barriers: every thread that fills the stage arrives once its copies have landed, and each such warp
  once more, after the stores with which it moved anything element by element.
- Empty barriers: those warps wait.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...schedule import PRODUCER_THREADS
from ..core import ptx
from ..core.dsl import State, Value, as_value, constant, loop, when
from ..core.graph import KernelGraph, Term
from ..core.pipeline import PipelineState
from ..core.ptx import WGMMA_ROWS
from .prologue_boxes import BoxLoader
from .prologue_fragments import K_BLOCK, MATRIX, Fragments, Span, row_totals
from .sm90_consumer import Consumer, Wgmma
from .sm90_gathering import GatheringProducer
from .sm90_operands import DESCRIPTOR_SHIFT, OperandStages, descriptor_address
from .terms import scaled, term_tiles
from .tile_grids import WorkTile
from .tile_scheduler import TileScheduler

_WARP_ROWS = 16
_PREFETCHED_BYTES = 64 * 1024
"""For each CTA."""
_NO_SECOND_TILE = 1 << 20
_OTHER_REGISTERS = 50
"""Those that a consumer needs beside its accumulators and its operand."""


def with_deep_addends(graph: KernelGraph, tile_k: int) -> KernelGraph:
    """An addend takes a stage for each `tile_k` of its K. The tile scheduler takes all for equally deep."""
    parts = (graph.tile_k or tile_k) // tile_k
    return replace(graph, addends=[replace(term, depth=term.depth * parts) for term in graph.addends])


def _of_addends(stages: OperandStages) -> OperandStages:
    """The same stages, as they hold two plain operands."""
    return replace(stages, computed=None, parts=1)


def prefetch_first_tile(graph: KernelGraph, scheduler: TileScheduler) -> None:
    """The consumers start bringing their first inputs into L2, while the previous kernel may still run.

    Whatever that kernel has yet to write goes through L2 too. The grid must be uniform.
    """
    grid, thread = scheduler.grid, ptx.special("tid.x") - PRODUCER_THREADS
    threads = grid.schedule.threads - PRODUCER_THREADS
    boxes = (getattr(node, "box", None) for each in graph.prologues for node in each.nodes)
    k_tiles = _PREFETCHED_BYTES // max(sum(box.size for box in boxes if box), 1)

    def prefetch(whole: WorkTile) -> None:
        work = term_tiles(whole, graph.terms, grid.tile_k)[-1]

        def prefetch_k_tile(k_tile: Value) -> None:
            for each in graph.prologues:
                BoxLoader(each, work, grid.tile_k, thread, threads).prefetch(k_tile)

        loop(0, work.k_tiles.binary("minui", k_tiles), 1, prefetch_k_tile)

    if k_tiles:
        scheduler.begin()
        with when(thread > -1):
            scheduler.for_each(prefetch, stride=_NO_SECOND_TILE)


class PrologueProducer(GatheringProducer):
    """The whole warpgroup calls `load`. The other operand comes by TMA, unless it is gathered."""

    def load(self, work: WorkTile, state: PipelineState) -> PipelineState:
        *addends, own = terms = self.graph.terms
        *shares, rest = term_tiles(work, terms, self.grid.tile_k)
        for term, share in zip(addends, shares, strict=True):
            plain = PrologueProducer(replace(self.graph, prologues=[]), self.grid, _of_addends(self.stages))
            depth = as_value(term.depth).to("i32") // self.stages.parts
            k_offset, extents = share.k_offset // self.stages.parts, {**share.extents, "k": depth}
            state = plain.load_term(term, replace(share, k_offset=k_offset, extents=extents), state)
        return self.load_term(own, rest, state)

    def load_term(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        stages, pipeline, thread = self.stages, self.stages.pipeline, ptx.special("tid.x")
        warp, warps = ptx.shuffle(thread // ptx.WARP_THREADS, "idx", 0), stages.copying_warps
        gathers = self._loaders(term, work)
        boxes = [
            BoxLoader(each, work, self.grid.tile_k, thread, warps * ptx.WARP_THREADS)
            for each in self.graph.prologues
        ]

        def fill(k_tile: Value, state: PipelineState) -> None:
            def gather(part: Value) -> None:
                for loader in gathers:
                    loader.load(k_tile * stages.parts + part, stage + part * stages.part_bytes, whole=False)

            pipeline.producer_acquire(state)
            with when(ptx.elect() & (warps == 1 or warp.equals(0))):
                self.load_k_tile(term, work, k_tile, state)
            stage = stages.address(state)
            ends = [move() for loader in boxes for move in loader.moves(k_tile, stage, whole=False)]
            if gathers:
                loop(0, as_value(stages.parts), 1, gather)
                ptx.fence_for_tma()  # `wgmma` reads through the same proxy as TMA
            ptx.arrive_after_copies(pipeline.full_barrier(state))
            for end in filter(None, ends):
                end()
            ptx.sync_warp()  # every lane has made its stores
            pipeline.producer_commit(state, (thread % ptx.WARP_THREADS).equals(0))

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            with when(warps > 1 or warp.equals(state.stage % ptx.WARPGROUP_WARPS)):
                fill(k_tile, state)
            return [pipeline.advance(state)]

        (state,) = loop(0, work.k_tiles, 1, load_next, [state])
        return state


@dataclass(frozen=True)
class PrologueConsumer(Consumer):
    """Each warpgroup has an equal share of each prologue's rows, in MMAs of 64.

    Each span of a stage goes in two groups of MMAs. While one runs, the next is computed into other
    registers. A loop's body must have just those two: with more, and the same waits, ptxas serialises them.
    """

    registers: int  # that a thread has

    @property
    def _share(self) -> int:
        s = self.stages.schedule
        return s.mma_shape[0] // s.tile_warpgroups // len(self.graph.prologues)

    @property
    def _tops(self) -> range:
        return range(0, self._share, WGMMA_ROWS)

    @property
    def _span_k(self) -> int:
        """The most of a stage that the registers hold: one for each pair, and some for what is read ahead."""
        spare = self.registers - self.stages.schedule.accumulator_registers - _OTHER_REGISTERS
        length, mmas = self.grid.tile_k, len(self._tops) * len(self.graph.prologues)
        while length > self.stages.tile_k and mmas * length // 4 * 5 // 4 > spare:
            length //= 2
        return length

    def mma(self, work: WorkTile, state: PipelineState, issued: Callable[[], None]) -> Sequence[Value]:
        """The accumulators, and after them the prologue's sums. Only stages that pass K's end are masked."""
        zero, terms = constant(0, "f32"), self.graph.prologues[0].terms
        accumulators = [zero] * self.stages.schedule.accumulator_registers
        *shares, work = term_tiles(work, self.graph.terms, self.grid.tile_k)
        for addend, share in zip(self.graph.addends, shares, strict=True):
            state, accumulators = self._add_addend(addend, share, state, accumulators)
        carried = [state, state, accumulators, [zero] * (len(terms) * 2 * len(self._tops))]
        depth = (work.extents["k"].to("i32") - work.k_offset).binary("maxsi", 0)
        whole = (depth // self.grid.tile_k).binary("minui", work.k_tiles)
        add_span = functools.partial(self._add_whole_span, work)
        last, state, accumulators, sums = loop(
            0, whole * (self.grid.tile_k // self._span_k), 1, add_span, carried
        )
        with when(whole.equals(work.k_tiles)):
            issued()
        accumulators = ptx.wgmma_wait(0, accumulators)
        with when(whole > 0):
            self._release(last)
        add_stage = functools.partial(self._add_ragged_stage, work, depth)
        _, accumulators, sums = loop(whole, work.k_tiles, 1, add_stage, [state, accumulators, sums])
        with when(whole < work.k_tiles):
            issued()
        return [*accumulators, *row_totals(sums)]

    def _add_addend(
        self, term: Term, work: WorkTile, state: PipelineState, accumulators: list[Value]
    ) -> tuple[PipelineState, list[Value]]:
        """Both of its operands come from shared memory."""
        pipeline, columns = self.stages.pipeline, self.stages.schedule.mma_shape[1]
        wgmma = Wgmma(replace(self, stages=_of_addends(self.stages)), work)

        def add_k_tile(_: Value, state: PipelineState, totals: Sequence[Value]) -> State:
            pipeline.consumer_wait(state)
            by_top = {top: totals[i * columns // 2 :][: columns // 2] for i, top in enumerate(wgmma.tops)}
            totals = ptx.wgmma_wait(0, wgmma.issue(state, by_top, 0, columns))
            self._release(state)
            return [pipeline.advance(state), totals]

        state, accumulators = loop(0, work.k_tiles, 1, add_k_tile, [state, accumulators])
        if term.factor:
            accumulators = scaled(accumulators, (work.k_tiles > 0).select(term.factor(), 1.0))
        return state, accumulators

    def _add_whole_span(
        self,
        work: WorkTile,
        number: Value,
        previous: PipelineState,
        state: PipelineState,
        *totals: list[Value],
    ) -> State:
        """`previous` is the stage of the span before, and `state` that of this one."""
        pipeline, length = self.stages.pipeline, self._span_k
        spans = self.grid.tile_k // length
        within = number % spans
        with when(within.equals(0)):
            pipeline.consumer_wait(state)

        def release() -> None:
            with when(within.equals(0) & (number > 0)):
                self._release(previous)

        span = Span(self.stages.address(state), number // spans, self.grid.tile_k, within * length, length)
        added = self._add_span(work, span, False, release, *totals)
        following = zip(pipeline.advance(state), state, strict=True)
        return [state, PipelineState(*(within.equals(spans - 1).select(*each) for each in following)), *added]

    def _add_ragged_stage(
        self, work: WorkTile, depth: Value, k_tile: Value, state: PipelineState, *totals: list[Value]
    ) -> State:
        """It takes only the parts that have some of the work tile's `depth`."""
        stages, tile_k = self.stages, self.grid.tile_k

        def add_part(start: Value, *totals: list[Value]) -> State:
            span = Span(stages.address(state), k_tile, tile_k, start * stages.tile_k, stages.tile_k)
            return self._add_span(work, span, True, lambda: None, *totals)

        stages.pipeline.consumer_wait(state)
        rest = (depth - k_tile * tile_k).binary("maxsi", 0)
        accumulators, sums = loop(0, (rest + (stages.tile_k - 1)) // stages.tile_k, 1, add_part, totals)
        accumulators = ptx.wgmma_wait(0, accumulators)
        self._release(state)
        return [stages.pipeline.advance(state), accumulators, sums]

    def _add_span(
        self,
        work: WorkTile,
        span: Span,
        masked: bool,
        finished_previous: Callable[[], None],
        accumulators: list[Value],
        sums: list[Value],
    ) -> State:
        stages, warp = self.stages, self.consumers.warp
        first = warp // ptx.WARPGROUP_WARPS * self._share + warp % ptx.WARPGROUP_WARPS * _WARP_ROWS
        rows = [top + down for top in self._tops for down in (0, MATRIX)]
        operands = [
            Fragments(each, work, span, first, rows, self.consumers.lane, masked)
            for each in self.graph.prologues
        ]
        every_k = range(0, span.length, MATRIX)
        halves = every_k[: len(every_k) // 2], every_k[len(every_k) // 2 :]
        for ks, each in itertools.product(halves, operands):
            each.fetch(ks)
        for ks in halves:
            part = span.stage + span.start // stages.tile_k * stages.part_bytes
            accumulators = self._issue(operands, ks, part, accumulators)
            sums = operands[0].added(sums, ks)
            ptx.wgmma_wait(1)  # the previous group has finished with its registers, and with its stage
            if ks[0] == 0:
                finished_previous()
        return [accumulators, sums]

    def _issue(
        self, operands: Sequence[Fragments], ks: range, part: Value, accumulators: Sequence[Value]
    ) -> list[Value]:
        """Computes the operand at these k, and starts its MMAs as one group. The other starts at `part`."""
        stages, s = self.stages, self.stages.schedule
        other, columns = stages.a if s.swap else stages.b, s.mma_shape[1]
        mmas = [(each, top) for each in operands for top in self._tops]
        fragments = {
            (k, i): [each.register(top + down, k + deep) for deep in (0, MATRIX) for down in (0, MATRIX)]
            for k in ks[::2]
            for i, (each, top) in enumerate(mmas)
        }
        totals = [accumulators[i * columns // 2 :][: columns // 2] for i in range(len(mmas))]
        words = iter(ptx.wgmma_fence([word for each in fragments.values() for word in each]))
        for k, i in fragments:
            address = descriptor_address(part) + (k // stages.tile_k * stages.part_bytes >> DESCRIPTOR_SHIFT)
            a, b = (
                list(itertools.islice(words, 4)),
                other.descriptor(address, 0, k % stages.tile_k // K_BLOCK),
            )
            totals[i] = ptx.wgmma(totals[i], columns, a, b, self.elements, (False, not other.k_major))
        ptx.wgmma_commit()
        return [value for each in totals for value in each]
