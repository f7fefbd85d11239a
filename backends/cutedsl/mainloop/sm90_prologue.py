"""The consumers' side of the SM90 mainloop where an operand has a prologue.

They compute that operand in registers, from where `wgmma` takes its A. So if it is the GEMM's B, the operands
are swapped. Where K is shuffled and a tile has at most 8 rows, `mma.sync` multiplies in fewer cycles.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...prologue import SHUFFLED_K, InterleavedSchedule
from ...schedule import K_BYTES
from ..core import ptx
from ..core.barriers import HELPER_BARRIER
from ..core.dsl import State, Value, as_value, choose, constant, loop, when
from ..core.graph import Term
from ..core.pipeline import PipelineState
from ..core.ptx import VECTOR_BYTES, WGMMA_ROWS
from .copied_stages import either_state
from .prologue_fragments import K_BLOCK, MATRIX, Fragments, Read, Span, row_totals
from .sm90_consumer import Consumer, Wgmma
from .sm90_operands import DESCRIPTOR_SHIFT, descriptor_address
from .sm90_prologue_stages import of_addends, rows_from, whole_stages
from .sm90_shuffled_k import ShuffledFragments, shuffles_k
from .terms import scaled, term_tiles
from .tile_grids import WorkTile

_MMAS_TO_A_FENCE = 2
_MATRICES_TO_A_LOAD = 4
_OTHER_REGISTERS = 40
"""Those that a consumer needs beside its accumulators and its operand."""


class _Totals(NamedTuple):
    accumulators: list[Value]
    sums: list[Value]  # of the prologue's terms


@dataclass(frozen=True)
class PrologueConsumer(Consumer):
    """Each warpgroup has an equal share of each prologue's rows, in MMAs of 64.

    Each span of a stage goes in two groups of MMAs. While one runs, the next is computed into other
    registers. A loop's body must have just those two: with more, ptxas serialises them.
    """

    registers: int  # that a thread has
    helps: bool  # whether this is the helper warpgroup
    table: Value  # in shared memory, through which a helper hands over its accumulators
    synchronous: bool = False  # whether `mma.sync` multiplies, and only A's first 8 rows

    @property
    def _own_k(self) -> int:
        """The warpgroup's share of a stage."""
        return self.grid.tile_k // (1 + self.stages.schedule.helpers)

    @property
    def _share(self) -> int:
        s = self.stages.schedule
        return s.mma_shape[0] // s.tile_warpgroups // len(self.graph.prologues)

    @property
    def _rows(self) -> list[int]:
        """Where each 8 of a warp's rows of a prologue start. Every two of all these make an MMA's."""
        if isinstance(self.stages.schedule, InterleavedSchedule):
            return [0]
        return [top + down for top in range(0, self._share, WGMMA_ROWS) for down in (0, MATRIX)]

    @property
    def _mmas(self) -> int:
        """A warpgroup's, for each 16 k."""
        return len(self._rows) * len(self.graph.prologues) // 2

    @functools.cached_property
    def _is_shuffled(self) -> bool:
        return shuffles_k(self.graph, self.stages)

    @property
    def _span_k(self) -> int:
        """The most of a stage that the registers hold: one for each pair, and those that it is read into."""
        spare = self.registers - self.stages.schedule.accumulator_registers - _OTHER_REGISTERS
        least, per_pair = (SHUFFLED_K, 1.25) if self._is_shuffled else (self.stages.tile_k, 1.5)
        length = self._own_k
        while length > least and self._mmas * length // 4 * per_pair > spare:
            length //= 2
        return length

    def mma(self, work: WorkTile, state: PipelineState, issued: Callable[[], None]) -> Sequence[Value]:
        """The accumulators, and after them the prologue's sums."""
        for_few_rows, usual = (
            functools.partial(replace(self, synchronous=each)._add_stages, work, state, issued)
            for each in (True, False)
        )
        if self._is_shuffled:
            elements = ["f32"] * self.stages.schedule.accumulator_registers
            totals = choose(rows_from(work) < MATRIX + 1, for_few_rows, usual, elements)
        else:
            totals = usual()
        return self._hand_over(totals) if self.stages.schedule.helpers else totals

    def _add_stages(self, work: WorkTile, state: PipelineState, issued: Callable[[], None]) -> list[Value]:
        """Only stages that pass K's end are masked."""
        zero, terms = constant(0, "f32"), self.graph.prologues[0].terms
        accumulators = [zero] * self.stages.schedule.accumulator_registers
        *shares, work = term_tiles(work, self.graph.terms, self.grid.tile_k)
        for addend, share in zip(self.graph.addends, shares, strict=True):
            state, accumulators = self._add_addend(addend, share, state, accumulators)
        whole, depth = whole_stages(work, self.grid.tile_k)
        accumulators = [zero] * len(accumulators) if self.helps else accumulators  # addends count once
        totals = _Totals(accumulators, [zero] * (len(terms) * len(self._rows)))
        last, state, totals = self._add_whole_stages(work, whole, state, totals)
        with when(whole.equals(work.k_tiles)):
            issued()
        totals = self._finished(totals)
        with when(whole > 0):
            self._release(last)
        add_stage = functools.partial(self._add_ragged_stage, work, depth)
        _, totals = loop(whole, work.k_tiles, 1, add_stage, [state, totals])
        with when(whole < work.k_tiles):
            issued()
        return [*totals.accumulators, *row_totals(totals.sums)]

    def _finished(self, totals: _Totals) -> _Totals:
        return totals if self.synchronous else _Totals(ptx.wgmma_wait(0, totals.accumulators), totals.sums)

    def _release(self, state: PipelineState) -> None:
        """Each thread has read the stage itself, and so arrives itself."""
        self.stages.pipeline.consumer_release(state, as_value(1, "i1"))
        if self.stages.schedule.multicast_ctas > 1:
            super()._release(state)

    def _hand_over(self, accumulators: list[Value]) -> list[Value]:
        """Each consumer thread adds the accumulators of the same thread of the helper."""
        threads, thread = self.consumers.threads, self.consumers.warp * ptx.WARP_THREADS + self.consumers.lane
        vectors = [accumulators[i : i + 4] for i in range(0, len(accumulators), 4)]
        places = [self.table + (thread + i * threads) * VECTOR_BYTES for i in range(len(vectors))]
        ptx.sync(HELPER_BARRIER, 2 * threads)  # the previous epilogue has finished with the table
        for place, vector in zip(places, vectors, strict=True) if self.helps else ():
            ptx.store_shared(place, VECTOR_BYTES, vector)
        ptx.sync(HELPER_BARRIER, 2 * threads)  # the helper has written it
        if self.helps:
            return accumulators
        words = [word for place in places for word in ptx.load_shared(place, VECTOR_BYTES)]
        return [own + word.view("f32") for own, word in zip(accumulators, words, strict=True)]

    def _add_addend(
        self, term: Term, work: WorkTile, state: PipelineState, accumulators: list[Value]
    ) -> tuple[PipelineState, list[Value]]:
        """Both of its operands come from shared memory."""
        pipeline, columns = self.stages.pipeline, self.stages.schedule.mma_shape[1]
        wgmma = Wgmma(replace(self, stages=of_addends(self.stages)), work)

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

    def _add_whole_stages(
        self, work: WorkTile, count: Value, first: PipelineState, totals: _Totals
    ) -> tuple[PipelineState, PipelineState, _Totals]:
        """Gives the last stage, whose MMAs may still run, and the one after it.

        Where K is shuffled, a span's inputs take so few registers that half are read during the span before.
        """
        pipeline, length, ahead = self.stages.pipeline, self._span_k, self._is_shuffled
        spans = self._own_k // length

        def operands_of(number: Value, state: PipelineState) -> list[Fragments]:
            stage, start = self.stages.address(state), number % spans * length + self.helps * self._own_k
            return self._operands(work, Span(stage, number // spans, self.grid.tile_k, start, length), False)

        def begin(number: Value, state: PipelineState) -> list[dict[Read, list[Value]]]:
            """Waits for a span, and starts reading its first half."""
            with when((number % spans).equals(0)):
                pipeline.consumer_wait(state)
            operands = operands_of(number, state)
            for each in operands:
                each.fetch(range(0, length // 2, MATRIX))
            return [each.read for each in operands]

        def words_of(reads: Sequence[dict[Read, list[Value]]]) -> list[list[list[Value]]]:
            return [list(each.values()) for each in reads]

        def add_span(
            number: Value, previous: PipelineState, state: PipelineState, totals: _Totals, words: State
        ) -> State:
            within, operands = number % spans, operands_of(number, state)
            after = either_state(within.equals(spans - 1), pipeline.advance(state), state)
            with when(within.equals(0) & as_value(not ahead, "i1")):
                pipeline.consumer_wait(state)
            for each, reads, own in zip(operands, first_reads, words, strict=False):
                each.read |= zip(reads, own, strict=True)
            totals = self._add_half(operands, 0, totals)
            with when(within.equals(0) & (number > 0)):
                self._release(previous)
            if ahead:  # the last span reads its own stage again, as the next may be changing
                has_next = number + 1 < count * spans
                words = words_of(begin(number + 1, either_state(has_next, after, state)))
            return [state, after, self._add_half(operands, 1, totals), words]

        first_reads = begin(as_value(0), first) if ahead else []
        last, after, totals, _ = loop(
            0, count * spans, 1, add_span, [first, first, totals, words_of(first_reads)]
        )
        return last, after, totals

    def _add_ragged_stage(
        self, work: WorkTile, depth: Value, k_tile: Value, state: PipelineState, totals: _Totals
    ) -> State:
        """It takes only the parts that have some of the work tile's `depth`."""
        stages, tile_k = self.stages, self.grid.tile_k

        def add_part(start: Value, totals: _Totals) -> State:
            span = Span(stages.address(state), k_tile, tile_k, start * stages.tile_k, stages.tile_k)
            operands = self._operands(work, span, True)
            return [self._add_half(operands, 1, self._add_half(operands, 0, totals))]

        stages.pipeline.consumer_wait(state)
        rest = (depth - k_tile * tile_k).binary("maxsi", 0)
        parts = (rest + (stages.tile_k - 1)) // stages.tile_k
        (totals,) = loop(int(self.helps), parts, 1 + stages.schedule.helpers, add_part, [totals])
        totals = self._finished(totals)
        self._release(state)
        return [stages.pipeline.advance(state), totals]

    def _operands(self, work: WorkTile, span: Span, masked: bool) -> list[Fragments]:
        warp, lane, rows = self.consumers.warp, self.consumers.lane, self._rows
        together = len(rows[:2]) * MATRIX
        first = warp // ptx.WARPGROUP_WARPS * self._share + warp % ptx.WARPGROUP_WARPS * together
        kind = ShuffledFragments if self._is_shuffled and not masked else Fragments
        return [kind(each, work, span, first, rows, lane, masked) for each in self.graph.prologues]

    def _add_half(self, operands: Sequence[Fragments], half: int, totals: _Totals) -> _Totals:
        """Starts half of a span's MMAs as one group, and waits for the group before."""
        every_k = range(0, operands[0].span.length, MATRIX)
        halves = every_k[: len(every_k) // 2], every_k[len(every_k) // 2 :]
        for ks, each in itertools.product(halves[half:], operands):
            each.fetch(ks)
        ks, accumulators = halves[half], totals.accumulators
        if self.synchronous:
            for first in range(0, len(ks), _MATRICES_TO_A_LOAD):
                accumulators = self._multiply(operands, ks[first : first + _MATRICES_TO_A_LOAD], accumulators)
            return totals._replace(accumulators=accumulators)
        step = max(_MMAS_TO_A_FENCE // self._mmas, 1) * K_BLOCK // MATRIX
        for first in range(0, len(ks), step):
            accumulators = self._issue(operands, ks[first : first + step], accumulators)
        ptx.wgmma_commit()
        sums = operands[0].added(totals.sums, ks)
        ptx.wgmma_wait(1)  # the previous group has finished with its registers, and with its stage
        return _Totals(accumulators, sums)

    def _fragments(self, operands: Sequence[Fragments], ks: range) -> dict[tuple[int, int], list[Value]]:
        """The operand's registers, for each k that starts an MMA and each of the warpgroup's MMAs."""
        halves = list(itertools.product(operands, self._rows))
        return {
            (k, i): [each.register(row, k + deep) for deep in (0, MATRIX) for each, row in mma]
            for k in ks[::2]
            for i, mma in enumerate(zip(halves[::2], halves[1::2], strict=True))
        }

    def _multiply(
        self, operands: Sequence[Fragments], ks: range, accumulators: Sequence[Value]
    ) -> list[Value]:
        """As `_issue`, for four matrices. An `mma.sync` has the first four accumulators of a `wgmma`."""
        stages, span, lane = self.stages, operands[0].span, self.consumers.lane % ptx.WARP_THREADS
        row, vector = lane % MATRIX, lane // MATRIX + ks[0] % stages.tile_k // MATRIX
        part = span.stage + (span.start // stages.tile_k + ks[0] // stages.tile_k) * stages.part_bytes
        b = ptx.load_matrices(part + row * K_BYTES + (vector ^ row) * VECTOR_BYTES)
        totals = list(accumulators)
        for (k, i), a in self._fragments(operands, ks).items():
            own = slice(first := i * len(totals) // self._mmas, first + 4)
            totals[own] = ptx.mma(totals[own], a, b[ks.index(k) :][:2], self.elements)
        return totals

    def _issue(self, operands: Sequence[Fragments], ks: range, accumulators: Sequence[Value]) -> list[Value]:
        """Computes the operand at these k, and starts its MMAs."""
        stages, s, span = self.stages, self.stages.schedule, operands[0].span
        other, columns = stages.a if s.swap else stages.b, s.mma_shape[1]
        fragments = self._fragments(operands, ks)
        totals = [accumulators[i * columns // 2 :][: columns // 2] for i in range(self._mmas)]
        words = iter(ptx.wgmma_fence([word for each in fragments.values() for word in each]))
        first = descriptor_address(span.stage + span.start // stages.tile_k * stages.part_bytes)
        for k, i in fragments:
            part = first + (k // stages.tile_k * stages.part_bytes >> DESCRIPTOR_SHIFT)
            a, b = list(itertools.islice(words, 4)), other.descriptor(part, 0, k % stages.tile_k // K_BLOCK)
            totals[i] = ptx.wgmma(totals[i], columns, a, b, self.elements, (False, not other.k_major))
        return [value for each in totals for value in each]
