"""Brings a tile's operands into the stages of the SM80 mainloop.

An operand whose contiguous axis is aligned moves in vectors. Any other is read element by element.
Past the end of K a stage holds zeros, and past the last row anything.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..core import formats, pairs, ptx
from ..core.dsl import Value, as_value, either, loop
from ..core.graph import Gather, Locate, Scales
from ..core.ptx import VECTOR_BYTES
from ..core.views import StridedView
from . import widening
from .sm80_operands import Segment
from .tile_grids import WorkTile

_WIDENED_RUN = 16
"""How many consecutive elements a thread widens at once."""

Move = Callable[[], Callable[[], None] | None]
"""Starts moving a vector. If that goes through registers, the function that it returns ends the move."""


@dataclass(frozen=True)
class Source:
    """A, or every `row_step`th column of B, in global memory. `k_major` is how it is expected to lie."""

    side: str
    view: StridedView
    locate: Locate
    row_step: int
    k_major: bool
    scales: Scales | None  # to apply while widening
    gather: Gather | None = None


class Loader:
    """One thread's part in filling a segment, for one tile. It copies bits as they are."""

    words_in_flight = 16
    """How many words a thread reads element by element before it waits for the first."""

    def __init__(self, source: Source, segment: Segment, work: WorkTile, thread: Value, threads: int) -> None:
        self.source, self.segment, self.work = source, segment, work
        self.thread, self.threads = thread, threads
        self.view = view = source.view
        _, row, *self.outer = source.locate({**work.origin, "k": work.k_offset})
        self.row, row_step = as_value(row).to("i32"), source.row_step
        rows = (view.room(1, self.row) + (row_step - 1)).binary("maxsi", 0) // row_step
        self.rows = view.holds([0, 0, *self.outer]).select(rows, 0)
        self.k_end = work.extents["k"].to("i32")
        self.first = view.address([work.k_offset, self.row, *self.outer])

    @property
    def _pitch(self) -> Value:
        """The bytes in memory between the lines of the segment."""
        if self.segment.k_major:
            return self.view.stride(1)[0] * self.source.row_step
        return self.view.stride(0)[0]

    def in_vectors(self) -> Value:
        """Whether `moves` serves this tile."""
        if self.source.k_major != self.segment.k_major:
            return as_value(0, "i1")
        aligned = self.view.in_vectors(self.first, 0 if self.segment.k_major else 1)
        pitch_fits_32_bits = (self._pitch >> 32).equals(0)
        return aligned & pitch_fits_32_bits & self._starts_with_group()

    def in_whole_vectors(self) -> Value:
        """Whether, besides, the tensor's edge cuts none of this tile's vectors."""
        segment = self.segment
        if segment.k_major:
            length = self.k_end - self.work.k_offset
        else:
            length = self.rows.binary("minsi", segment.width)
        return self.in_vectors() & (length % (VECTOR_BYTES // segment.element_bytes)).equals(0)

    def _starts_with_group(self) -> Value:
        """Whether the first k-tile has no terms of an earlier group of K."""
        start = self.work.k_group_start
        return as_value(1, "i1") if start is None else self.work.k_offset.equals(start)

    def load(self, k_tile: Value, stage: Value, whole: bool) -> None:
        """Fills the segment. `whole` promises that `in_whole_vectors` holds."""

        def move_all() -> None:
            for end in filter(None, [move() for move in self.moves(k_tile, stage, whole)]):
                end()

        if whole:
            move_all()
        else:
            either(self.in_vectors(), move_all, lambda: self.load_elements(k_tile, stage))

    def _rounds(self, lines: int, vectors: int) -> Iterator[tuple[int, Value | bool]]:
        """The first line of each round of copies, at `vectors` a line, and whether this thread takes part."""
        at_once = self.threads // vectors
        for first in range(0, lines, at_once):
            yield first, lines - first >= at_once or self.thread < (lines - first) * vectors

    def moves(self, k_tile: Value, stage: Value, whole: bool) -> Iterator[Move]:
        """This thread's copies for a k-tile. Lines are rows if the segment is K-major, and otherwise k."""
        segment, size = self.segment, self.segment.element_bytes
        vectors, vector_elements = segment.line_bytes // VECTOR_BYTES, VECTOR_BYTES // size

        def offset(line: Value | int, inner: Value | int) -> Value | int:
            return segment.offset(line, inner) if segment.k_major else segment.offset(inner, line)

        line, inner = self.thread // vectors, self.thread % vectors * vector_elements
        k_room = self.k_end - self.work.k_offset - k_tile * segment.tile_k
        line_room, inner_room = (self.rows, k_room) if segment.k_major else (k_room, self.rows)
        pitch = self._pitch
        k_stride = size if segment.k_major else pitch
        first = self.first + pitch * line + inner * size
        first += k_tile.to("i64") * (k_stride * segment.tile_k)
        target = stage + offset(line, inner) + segment.start
        for strip in range(0, segment.width, segment.strip):
            left, address = inner_room - inner - strip, first + strip * size
            lines = (left > 0).select(line_room - line, 0)  # from this thread's first to the tensor's edge
            count = None if whole else left.binary("maxsi", 0).binary("minsi", vector_elements) * size
            for top, active in self._rounds(segment.width if segment.k_major else segment.tile_k, vectors):
                shared = target + offset(top, strip)
                yield functools.partial(ptx.copy_line, shared, address, pitch, top, lines, count, active)

    def _counts(self, row: Value, k: Value) -> Value:
        """Whether an element lies inside the tensor, and inside the work tile's group of K."""
        counts, start = (row < self.rows) & (k < self.k_end), self.work.k_group_start
        return counts if start is None else counts & k.compare("sge", start)

    def _locate(self, base: Value, row: Value, k: Value) -> tuple[Value, Value]:
        """An element's address, and whether it counts."""
        view = self.view
        return base + view.offset(0, k) + view.offset(1, self.row + row * self.source.row_step), self._counts(
            row, k
        )

    def _word(self, points: Sequence[tuple[Value, Value]], active: Value | bool) -> Callable[[], Value]:
        """Starts reading these rows and k. The function returned joins them in a word."""
        base, size, fields = self.view.address([0, 0, *self.outer]), self.segment.element_bytes, list[Value]()
        for row, k in points:
            address, counts = self._locate(base, row, k)
            fields.append(ptx.load_global(address, size, counts & active))
        return lambda: functools.reduce(Value.__or__, (f << (8 * size * i) for i, f in enumerate(fields)))

    def load_elements(self, k_tile: Value, stage: Value) -> None:
        """Neighbouring threads take neighbouring words, along the axis that should be contiguous."""
        segment, packed = self.segment, 4 // self.segment.element_bytes
        down, deep = (1, packed) if segment.k_major else (packed, 1)  # the rows and k in a word
        words_down, words_deep = segment.width // down, segment.tile_k // deep
        words, k_first = words_down * words_deep, self.work.k_offset + k_tile * segment.tile_k
        rounds = -(-words // self.threads)
        batch = max(each for each in range(1, self.words_in_flight + 1) if rounds % each == 0)

        def load_batch(first: Value) -> None:
            started = []
            for number in (first + i * self.threads for i in range(batch)):
                row, k = number // words_deep, number % words_deep
                if not self.source.k_major:
                    row, k = number % words_down, number // words_down
                row, k = row * down, k * deep
                active = words % self.threads == 0 or number < words
                points = [(row + i, k_first + k + j) for i in range(down) for j in range(deep)]
                target = stage + segment.offset(row, k) + segment.start
                started.append((target, self._word(points, active), active))
            for target, word, active in started:
                ptx.store_shared(target, 4, [word()], active)

        loop(self.thread, as_value(words), self.threads * batch, load_batch)


class WideningLoader(Loader):
    """Makes bf16 of narrower floats on their way through the registers, and applies their scales."""

    @property
    def _element(self) -> str:
        return self.view.tensor.element

    @property
    def _run_bytes(self) -> int:
        return _WIDENED_RUN * formats.BITS[self._element] // 8

    def in_vectors(self) -> Value:
        view, last = self.view, len(self.view.origin) - 1
        whole_runs = ((self.k_end | self.work.k_offset) % _WIDENED_RUN).equals(0) & self._starts_with_group()
        if view.tensor.packed:  # K must be the axis that is packed, and no other may share its bytes
            on_packed_axis = [piece for dim in view.dims for piece in dim if piece.axis == last]
            if len(view.dims[0]) != 1 or len(on_packed_axis) != 1 or on_packed_axis[0] is not view.dims[0][0]:
                return as_value(0, "i1")
            whole_runs &= (as_value(view.origin[last]) % 2).equals(0)
        return whole_runs & view.in_vectors(self.first, 0, self._run_bytes)

    def _scale(self, row: Value, k: Value, counts: Value) -> Value | None:
        scales, origin = self.source.scales, self.work.origin
        if scales is None:
            return None
        if self.source.side == "a":
            name, position = "sm", origin["m"] + row
        else:
            name, position = "sj", as_value(scales.first(origin)).to("i32") + row * scales.step
        at = {**origin, name: position // scales.block, "sk": k // scales.block_k}
        return scales.tensor.read(scales.locate(at), counts)

    def moves(self, k_tile: Value, stage: Value, whole: bool) -> Iterator[Move]:
        segment, runs = self.segment, self.segment.tile_k // _WIDENED_RUN
        line, run = self.thread // runs, self.thread % runs
        k = self.work.k_offset + k_tile * segment.tile_k + run * _WIDENED_RUN
        pitch = self._pitch
        first = self.first + pitch * line + (k_tile * runs + run).to("i64") * self._run_bytes
        own = segment.offset(line, run * _WIDENED_RUN)

        def move(top: int, active: Value | bool) -> Callable[[], None]:
            counts = self._counts(line + top, k) & active
            words = ptx.load_global_words(first + pitch * top, self._run_bytes // 4, counts)
            scale = self._scale(line + top, k, counts)

            def end() -> None:
                wide = widening.widen_words(words, self._element, scale and widening.doubled(scale))
                for half in range(2):
                    target = stage + (own ^ (VECTOR_BYTES * half)) + (segment.start + segment.offset(top, 0))
                    ptx.store_shared(target, VECTOR_BYTES, wide[4 * half : 4 * half + 4], active)

            return end

        return (functools.partial(move, *each) for each in self._rounds(segment.width, runs))

    def _word(self, points: Sequence[tuple[Value, Value]], active: Value | bool) -> Callable[[], Value]:
        counts = [self._counts(row, k) & active for row, k in points]
        low, high = (
            self.view.tensor.read(
                self.view.index([k, self.row + row * self.source.row_step, *self.outer]), each
            )
            for (row, k), each in zip(points, counts, strict=True)
        )
        scale = self._scale(*points[0], counts[0] | counts[1])

        def join() -> Value:
            pair = low.view("i32") | high.view("i32") << 16
            tops = pair << (16 - formats.BITS[self._element])
            scales = scale and widening.doubled(scale)
            return widening.scaled(pairs.widened_tops(tops, self._element, "bf16"), scales)

        return join
