"""Brings an operand whose rows, or whose k, go through a vector of positions into a stage.

TMA cannot do that, so on both mainloops threads copy it with `cp.async`. A position that is out of range
reads zeros.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core import formats, ptx
from ..core.dsl import Value, as_value
from ..core.ptx import VECTOR_BYTES
from .sm80_loaders import Loader, Move, Source
from .sm80_operands import Segment
from .tile_grids import WorkTile

_ABSENT = -1
"""Stands for a position that reads zeros."""


class GatherLoader(Loader):
    """It moves vectors where each position picks a line of the segment. Its view is the whole table's."""

    words_in_flight = 2

    def __init__(self, source: Source, segment: Segment, work: WorkTile, thread: Value, threads: int) -> None:
        assert source.gather is not None
        self.vector, self.along_k = source.gather.positions, source.gather.axis == "k"
        # `first` is then in the table's first row.
        start = (
            replace(work, k_offset=as_value(0))
            if self.along_k
            else replace(work, origin={**work.origin, "m": as_value(0)})
        )
        super().__init__(source, segment, start, thread, threads)
        self.work = work
        if not self.along_k:
            self.rows = work.extents["m"].to("i32") - work.origin["m"]
        self._lines = [] if self.along_k else self.positions(as_value(0))

    @property
    def _picks_lines(self) -> bool:
        return self.segment.k_major != self.along_k

    def in_vectors(self) -> Value:
        return super().in_vectors() if self._picks_lines else as_value(0, "i1")

    def _position(self, number: Value, counts: Value) -> Value:
        position = formats.cast(self.vector.read([number], counts), "i64")
        inside = counts & position.compare("ult", self.view.room(0 if self.along_k else 1, 0))
        return inside.select(position.to("i32"), _ABSENT)

    def _row_position(self, row: Value) -> Value:
        return self._position(self.work.origin["m"] + row, row < self.rows)

    def _k_position(self, k: Value) -> Value:
        start = self.work.k_group_start
        return self._position(k, (k < self.k_end) & (start is None or k.compare("sge", start)))

    def _starts_with_group(self) -> Value:
        return as_value(1, "i1") if self.along_k else super()._starts_with_group()

    def positions(self, k_tile: Value) -> list[Value]:
        """That of this thread's line in each round of a k-tile's copies."""
        if not self._picks_lines:
            return []
        segment, vectors = self.segment, self.segment.line_bytes // VECTOR_BYTES
        line = self.thread // vectors
        if self.along_k:
            k = self.work.k_offset + k_tile * segment.tile_k + line
            return [self._k_position(k + top) for top, _ in self._rounds(segment.tile_k, vectors)]
        return [self._row_position(line + top) for top, _ in self._rounds(segment.width, vectors)]

    def moves(
        self, k_tile: Value, stage: Value, whole: bool, positions: Sequence[Value] | None = None
    ) -> Iterator[Move]:
        """A caller that has read the k-tile's `positions` early gives them."""
        if not self._picks_lines:
            return
        if positions is None:
            positions = self.positions(k_tile) if self.along_k else self._lines
        segment, size = self.segment, self.segment.element_bytes
        vectors, vector_elements = segment.line_bytes // VECTOR_BYTES, VECTOR_BYTES // size
        line, inner = self.thread // vectors, self.thread % vectors * vector_elements
        if self.along_k:
            first, room, own = self.first, self.rows, segment.offset(inner, line)
        else:
            done = k_tile * segment.tile_k
            first, room = self.first + done.to("i64") * size, self.k_end - self.work.k_offset - done
            own = segment.offset(line, inner)
        rounds = list(self._rounds(segment.tile_k if self.along_k else segment.width, vectors))
        for strip in range(0, segment.width, segment.strip):
            count = (room - inner - strip).binary("maxsi", 0).binary("minsi", vector_elements) * size
            address = first + (inner + strip) * size
            for (top, active), position in zip(rounds, positions, strict=True):
                shared = (
                    stage
                    + own
                    + (
                        segment.start
                        + (segment.offset(strip, top) if self.along_k else segment.offset(top, 0))
                    )
                )
                yield functools.partial(
                    ptx.copy_picked_line, shared, address, self._pitch, position, count, active
                )

    def _locate(self, base: Value, row: Value, k: Value) -> tuple[Value, Value]:
        view, counts = self.view, self._counts(row, k)
        if self.along_k:
            row, k = self.row + row * self.source.row_step, (position := self._k_position(k))
        else:
            row = position = self._row_position(row)
        return base + view.offset(0, k) + view.offset(1, row), counts & (position > _ABSENT)
