"""The SM90 mainloop where an operand has a prologue. It has run in the emulator, but never on a GPU.

The consumers compute that operand in registers, from where `wgmma` takes its A. So if it is the GEMM's B, the
operands are swapped. All of the producer warpgroup's threads copy the prologue's inputs.

- Full barriers: every thread of the producer warpgroup arrives once its copies have landed, and each of its
  warps once more, after the stores with which it moved anything element by element.
- Empty barriers: all four producer warps wait.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...schedule import PRODUCER_THREADS
from ..core import ptx
from ..core.dsl import State, Value, as_value, constant, loop, when
from ..core.graph import Term
from ..core.pipeline import PipelineState
from ..core.ptx import WGMMA_ROWS
from .prologue_boxes import BoxLoader
from .prologue_fragments import K_BLOCK, MATRIX, Fragments, Span, row_totals
from .sm90_consumer import Consumer
from .sm90_gathering import GatheringProducer
from .sm90_operands import descriptor_address
from .tile_grids import WorkTile

_WARP_ROWS = 16


class PrologueProducer(GatheringProducer):
    """The whole warpgroup calls `load`. The other operand comes by TMA, unless it is gathered."""

    def load_term(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        stages, pipeline, thread = self.stages, self.stages.pipeline, ptx.special("tid.x")
        gathers = self._loaders(term, work)
        boxes = [
            BoxLoader(each, work, self.grid.tile_k, thread, PRODUCER_THREADS) for each in self.graph.prologues
        ]

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            def gather(part: Value) -> None:
                for loader in gathers:
                    loader.load(k_tile * stages.parts + part, stage + part * stages.part_bytes, whole=False)

            self._start_stage(term, work, k_tile, state)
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
            return [pipeline.advance(state)]

        (state,) = loop(0, work.k_tiles, 1, load_next, [state])
        return state


@dataclass(frozen=True)
class PrologueConsumer(Consumer):
    """Each warpgroup has an equal share of each prologue's rows, in MMAs of 64.

    Each part of a stage goes in two groups of MMAs. While one runs, the next is computed into other
    registers. The loop's body must have just those two: with more, and the same waits, ptxas serialises them.
    """

    @property
    def _share(self) -> int:
        s = self.stages.schedule
        return s.mma_shape[0] // s.tile_warpgroups // len(self.graph.prologues)

    @property
    def _tops(self) -> range:
        return range(0, self._share, WGMMA_ROWS)

    def mma(self, work: WorkTile, state: PipelineState, issued: Callable[[], None]) -> Sequence[Value]:
        """The accumulators, and after them the prologue's sums. Only parts that pass K's end are masked."""
        zero, terms = constant(0, "f32"), self.graph.prologues[0].terms
        accumulators = [zero] * self.stages.schedule.accumulator_registers
        carried = [state, state, accumulators, [zero] * (len(terms) * 2 * len(self._tops))]
        depth, parts = work.extents["k"].to("i32") - work.k_offset, work.k_tiles * self.stages.parts
        whole = (depth.binary("maxsi", 0) // self.stages.tile_k).binary("minui", parts)
        for start, stop, masked in ((0, whole, False), (whole, parts, True)):
            step = functools.partial(self._add_part, work, masked)
            *states, accumulators, sums = loop(start, stop, 1, step, carried)
            if masked:
                issued()
            carried = [*states, ptx.wgmma_wait(0, accumulators), sums]
        last, _, accumulators, sums = carried
        self._release(last)
        return [*accumulators, *row_totals(sums)]

    def _add_part(
        self,
        work: WorkTile,
        masked: bool,
        number: Value,
        previous: PipelineState,
        state: PipelineState,
        accumulators: list[Value],
        sums: list[Value],
    ) -> State:
        """`previous` is the stage of the part before, and `state` that of this one."""
        stages, warp = self.stages, self.consumers.warp
        part, stage = number % stages.parts, stages.address(state)
        with when(part.equals(0)):
            stages.pipeline.consumer_wait(state)
        span = Span(stage, number // stages.parts, self.grid.tile_k, part * stages.tile_k, stages.tile_k)
        first = warp // ptx.WARPGROUP_WARPS * self._share + warp % ptx.WARPGROUP_WARPS * _WARP_ROWS
        rows = [top + down for top in self._tops for down in (0, MATRIX)]
        operands = [
            Fragments(each, work, span, first, rows, self.consumers.lane, masked)
            for each in self.graph.prologues
        ]
        every_k = range(0, stages.tile_k, MATRIX)
        for each in operands:
            each.fetch(every_k)
        for ks in (every_k[: len(every_k) // 2], every_k[len(every_k) // 2 :]):
            accumulators = self._issue(operands, ks, stage + part * stages.part_bytes, accumulators)
            sums = operands[0].added(sums, ks)
            ptx.wgmma_wait(1)  # the previous group has finished with its registers, and with its stage
            if ks[0] == 0:
                with when(part.equals(0) & (number > 0)):
                    self._release(previous)
        following = zip(stages.pipeline.advance(state), state, strict=True)
        next_state = PipelineState(*(part.equals(stages.parts - 1).select(*each) for each in following))
        return [state, next_state, accumulators, sums]

    def _issue(
        self, operands: Sequence[Fragments], ks: range, part: Value, accumulators: Sequence[Value]
    ) -> list[Value]:
        """Computes the operand at these k, and starts its MMAs as one group, on the other's `part`."""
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
            a, b = (
                list(itertools.islice(words, 4)),
                other.descriptor(descriptor_address(part), 0, k // K_BLOCK),
            )
            totals[i] = ptx.wgmma(totals[i], columns, a, b, self.elements, (False, not other.k_major))
        ptx.wgmma_commit()
        return [value for each in totals for value in each]
