"""f32 block scales that reach the SM90 consumers through the stages of the operand pipeline.

Between two MMAs the tensor cores wait for the consumers, so these should not be finding addresses or waiting
for global memory. Two spare warps of the producer warpgroup do that, one for A's scales and one for B's.
They use `cp.async`: in vectors where a tile's scales are adjacent and aligned, and otherwise in words, which
take any layout.

- Full barriers: every lane of both warps arrives too, once its copies have landed.
- Empty barriers: both warps wait, as the producer does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...schedule import SCALE_BYTES
from ..core import formats, ptx
from ..core.dsl import Value, as_value, either, loop
from ..core.graph import KernelGraph
from ..core.pipeline import PipelineState
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup
from .promotion import Place, Promotion, Scale
from .sm90_operands import OperandStages
from .tile_grids import WorkTile

SCALE_WARPS = {"a": 2, "b": 3}
_VECTOR_SCALES = VECTOR_BYTES // SCALE_BYTES


class _Line(NamedTuple):
    """The `size` entries of a stage's table from `first` on. `find` takes the number of one, and k."""

    first: int
    size: int
    find: Callable[[Value, Value], Place]

    def address(self, number: Value, k: Value) -> Value:
        tensor, index, _ = self.find(number, k)
        return tensor.address(index)


class _Word(NamedTuple):
    """A lane's copy of one scale, whose `address` is that at k = 0."""

    entry: Value
    address: Value
    inside: Value
    active: Value | bool


def _is_aligned(address: Value) -> Value:
    return (address.to("i32") % VECTOR_BYTES).equals(0)


class StagedPromotion(Promotion):
    """A stage's table has a scale for each row of the tile, and then one for each `span` of its columns."""

    def __init__(
        self, graph: KernelGraph, consumers: ConsumerGroup, work: WorkTile, stages: OperandStages
    ) -> None:
        super().__init__(graph, consumers, work)
        self.stages, self.schedule, self.lane = stages, consumers.schedule, consumers.lane
        self.span = self.run if self.run and all(each.aligned for each in self.segments) else 1

    def _entry(self, state: PipelineState, number: Value | int) -> Value:
        return self.stages.scales_address(state) + number * SCALE_BYTES

    def _lines(self, side: str) -> list[_Line]:
        """A has one, and B one for each segment."""
        if side == "a":
            return [_Line(0, self.schedule.tile_m, self.row_scale)]
        count = self.width // self.span
        return [
            _Line(
                self.schedule.tile_m + number * count,
                count,
                lambda i, k, left=number * self.width: self.column_scale(left, i * self.span, k),
            )
            for number in range(len(self.segments))
        ]

    def _words(self, line: _Line) -> list[_Word]:
        words = []
        for start in range(0, line.size, WARP_THREADS):
            number = self.lane + start
            tensor, index, inside = line.find(number, as_value(0))
            active = line.size - start >= WARP_THREADS or number < line.size
            words.append(_Word(number + line.first, ptx.opaque(tensor.address(index)), inside, active))
        return words

    def _fit_vectors(self, lines: Sequence[_Line]) -> tuple[list[Value], Value]:
        """Where each line starts at k = 0, and whether all are aligned, contiguous and inside the operand."""
        zero, origins, fits = as_value(0), list[Value](), as_value(1, "i1")
        for line in lines:
            origins.append(origin := line.address(zero, zero))
            fits &= _is_aligned(origin)
            for start in range(0, line.size, WARP_THREADS):
                number = self.lane + start
                tensor, index, inside = line.find(number, zero)
                in_place = tensor.address(index).equals(origin + number * SCALE_BYTES)
                fits &= (in_place & inside) | (number > line.size - 1)
        return origins, ptx.count_lanes(fits).equals(WARP_THREADS)

    def _copy_vectors(self, state: PipelineState, line: _Line, origin: Value, along: Value) -> None:
        step = _VECTOR_SCALES * WARP_THREADS
        for start in range(0, line.size, step):
            number = self.lane * _VECTOR_SCALES + start
            active = as_value(line.size - start >= step or number < line.size, "i1")
            source = origin + (self.lane * VECTOR_BYTES).to("i64") + along + SCALE_BYTES * start
            ptx.copy_async(self._entry(state, number + line.first), source, active)

    def load(self, side: str, state: PipelineState) -> PipelineState:
        """Loads one operand's scales for all the k-tiles of the work tile. A whole warp calls this.

        An address is the sum of what its row or column adds and of what K adds. The loop finds only the last.
        """
        work, pipeline, lines, zero = self.work, self.stages.pipeline, self._lines(side), as_value(0)
        words = [self._words(line) for line in lines]
        origins, fit = self._fit_vectors(lines) if lines[0].size > WARP_THREADS else ([], None)

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            k = work.k_offset + k_tile * self.stages.tile_k
            alongs = [line.address(zero, k) - line.address(zero, zero) for line in lines]
            exists = k < work.extents["k"].to("i32")
            pipeline.producer_acquire(state)

            def in_words() -> None:
                for own, along in zip(words, alongs, strict=True):
                    for entry, address, inside, active in own:
                        ptx.copy_word(self._entry(state, entry), address + along, inside & exists, active)

            def in_vectors() -> None:
                for line, origin, along in zip(lines, origins, alongs, strict=True):
                    self._copy_vectors(state, line, origin, along)

            if fit is None:
                in_words()
            else:
                either(
                    functools.reduce(Value.__and__, map(_is_aligned, alongs), fit & exists),
                    in_vectors,
                    in_words,
                )
            ptx.arrive_after_copies(pipeline.full_barrier(state))
            return [pipeline.advance(state)]

        (state,) = loop(0, work.k_tiles, 1, load_next, [state])
        return state

    def read(self, state: PipelineState, aligned: bool) -> Scale:
        """A full stage's scales. Unless `reads_late`, it has read them all by the time that it returns."""

        def of_column(column: Value | int) -> Value:
            return formats.read_shared(self._entry(state, column // self.span + self.schedule.tile_m), "f32")

        rows: Sequence[Value] = [
            formats.read_shared(self._entry(state, self.row + row), "f32")
            for row in self.layout.rows.registers
        ]
        runs = [of_column(self.left + left) for left in self.lefts if aligned]
        return self.combined(
            [*rows, *runs], aligned, lambda column: of_column(self.column + column), apart=True
        )

    def reads_late(self, aligned: bool) -> bool:
        """Whether each column's scale is read only as it is needed."""
        return not (aligned and self.run)
