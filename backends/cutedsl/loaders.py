"""Brings a tile's operands into the stages of the portable mainloop.

An operand whose contiguous axis is aligned moves in vectors. Any other is gathered element by element.
Past the end of K a stage holds zeros, and past the last row anything.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from . import formats, ptx, widening
from .dsl import Value, as_value, either, loop
from .panels import Panel
from .program import Locate, Scales
from .views import StridedView
from .walks import Job

_GATHERED_WORDS = 16
"""How many words a thread gathers before it waits for the first."""
_WIDENED_RUN = 16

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


class Loader:
    """One thread's part in filling a panel, for one tile. It copies bits as they are."""

    def __init__(self, source: Source, panel: Panel, job: Job, thread: Value, threads: int) -> None:
        self.source, self.panel, self.job, self.thread, self.threads = source, panel, job, thread, threads
        self.view = view = source.view
        _, row, *self.outer = source.locate({**job.origin, "k": job.k})
        self.row, step = as_value(row).to("i32"), source.row_step
        rows = (view.room(1, self.row) + (step - 1)).binary("maxsi", 0) // step
        self.rows = view.holds([0, 0, *self.outer]).select(rows, 0)
        self.k_end = job.extents["k"].to("i32")
        self.first = view.address([job.k, self.row, *self.outer])

    @property
    def _pitch(self) -> Value:
        """The bytes in memory between the lines of the panel."""
        return self.view.stride(1)[0] * self.source.row_step if self.panel.k_major else self.view.stride(0)[0]

    def in_vectors(self) -> Value:
        """Whether `moves` serves this tile."""
        if self.source.k_major != self.panel.k_major:
            return as_value(0, "i1")
        aligned = self.view.in_vectors(self.first, 0 if self.panel.k_major else 1)
        return aligned & (self._pitch >> 32).equals(0) & self._starts_with_group()

    def in_whole_vectors(self) -> Value:
        """Whether, besides, the tensor's edge cuts none of this tile's vectors."""
        panel = self.panel
        length = self.k_end - self.job.k if panel.k_major else self.rows.binary("minsi", panel.width)
        return self.in_vectors() & (length % (16 // panel.element_bytes)).equals(0)

    def _starts_with_group(self) -> Value:
        return as_value(1, "i1") if self.job.k_start is None else self.job.k.equals(self.job.k_start)

    def load(self, step: Value, stage: Value, whole: bool) -> None:
        """Fills the panel. `whole` promises that `in_whole_vectors` holds."""

        def move_all() -> None:
            for end in filter(None, [move() for move in self.moves(step, stage, whole)]):
                end()

        if whole:
            move_all()
        else:
            either(self.in_vectors(), move_all, lambda: self._gather(step, stage))

    def _passes(self, lines: int, vectors: int) -> Iterator[tuple[int, Value | bool]]:
        """The first line of each pass, at this many `vectors` a line, and whether this thread takes part."""
        at_once = self.threads // vectors
        for first in range(0, lines, at_once):
            yield first, lines - first >= at_once or self.thread < (lines - first) * vectors

    def moves(self, step: Value, stage: Value, whole: bool) -> Iterator[Move]:
        panel, size = self.panel, self.panel.element_bytes
        vectors, way = panel.line_bytes // 16, 1 if panel.k_major else -1
        line, inner = self.thread // vectors, self.thread % vectors * (16 // size)
        k_room = self.k_end - self.job.k - step * panel.depth
        line_room, inner_room = (self.rows, k_room)[::way]
        pitch = self._pitch
        first = self.first + pitch * line + inner * size
        first += step.to("i64") * ((pitch, size)[panel.k_major] * panel.depth)
        target = stage + panel.offset(*(line, inner)[::way]) + panel.start
        for strip in range(0, panel.width, panel.strip):
            left, address = inner_room - inner - strip, first + strip * size
            lines = (left > 0).select(line_room - line, 0)
            count = None if whole else left.binary("maxsi", 0).binary("minsi", 16 // size) * size
            for top, active in self._passes((panel.width, panel.depth)[::way][0], vectors):
                shared = target + panel.offset(*(top, strip)[::way])
                yield functools.partial(ptx.copy_line, shared, address, pitch, top, lines, count, active)

    def _counts(self, row: Value, k: Value) -> Value:
        counts = (row < self.rows) & (k < self.k_end)
        return counts if self.job.k_start is None else counts & k.compare("sge", self.job.k_start)

    def _word(self, points: Sequence[tuple[Value, Value]], active: Value | bool) -> Callable[[], Value]:
        """Starts reading these rows and k. The function returned joins them in a word."""
        view, size = self.view, self.panel.element_bytes
        base = view.address([0, 0, *self.outer])
        fields = [
            ptx.load_global(
                base + view.offset(0, k) + view.offset(1, self.row + row * self.source.row_step),
                size,
                self._counts(row, k) & active,
            )
            for row, k in points
        ]
        return lambda: functools.reduce(Value.__or__, (f << 8 * size * i for i, f in enumerate(fields)))

    def _gather(self, step: Value, stage: Value) -> None:
        """Neighbouring threads take neighbouring words, along the axis that should be contiguous."""
        panel, packed = self.panel, 4 // self.panel.element_bytes
        down, deep = (1, packed) if panel.k_major else (packed, 1)
        rows, depth, k_first = panel.width // down, panel.depth // deep, self.job.k + step * panel.depth
        passes = -(-rows * depth // self.threads)
        batch = max(each for each in range(1, _GATHERED_WORDS + 1) if passes % each == 0)

        def gather(first: Value) -> None:
            started = []
            for number in (first + i * self.threads for i in range(batch)):
                row, k = (number // depth, number % depth)
                if not self.source.k_major:
                    row, k = number % rows, number // rows
                row, k = row * down, k * deep
                active = rows * depth % self.threads == 0 or number < rows * depth
                points = [(row + i, k_first + k + j) for i in range(down) for j in range(deep)]
                started.append(
                    (stage + panel.offset(row, k) + panel.start, self._word(points, active), active)
                )
            for target, word, active in started:
                ptx.store_shared(target, 4, [word()], active)

        loop(self.thread, as_value(rows * depth), self.threads * batch, gather)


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
        whole_runs = ((self.k_end | self.job.k) % _WIDENED_RUN).equals(0) & self._starts_with_group()
        if view.tensor.packed:  # K must be the axis that is packed, and no other may share its bytes
            sharers = [piece for dim in view.dims for piece in dim if piece.axis == last]
            if len(view.dims[0]) != 1 or len(sharers) != 1 or sharers[0] is not view.dims[0][0]:
                return as_value(0, "i1")
            whole_runs &= (as_value(view.origin[last]) % 2).equals(0)
        return whole_runs & view.in_vectors(self.first, 0, self._run_bytes)

    def _scale(self, row: Value, k: Value, counts: Value) -> Value | None:
        scales, origin = self.source.scales, self.job.origin
        if scales is None:
            return None
        if self.source.side == "a":
            name, position = "sm", origin["m"] + row
        else:
            name, position = "sj", as_value(scales.first(origin)).to("i32") + row * scales.step
        at = {**origin, name: position // scales.block, "sk": k // scales.depth}
        return scales.tensor.read(scales.locate(at), counts)

    def moves(self, step: Value, stage: Value, whole: bool) -> Iterator[Move]:
        panel, runs = self.panel, self.panel.depth // _WIDENED_RUN
        line, run = self.thread // runs, self.thread % runs
        k = self.job.k + step * panel.depth + run * _WIDENED_RUN
        pitch = self._pitch
        first = self.first + pitch * line + (step * runs + run).to("i64") * self._run_bytes
        own = panel.offset(line, run * _WIDENED_RUN)

        def move(top: int, active: Value | bool) -> Callable[[], None]:
            counts = self._counts(line + top, k) & active
            words = ptx.load_global_words(first + pitch * top, self._run_bytes // 4, counts)
            scale = self._scale(line + top, k, counts)

            def end() -> None:
                pairs = widening.widen_words(words, self._element, scale and widening.doubled(scale))
                for half in range(2):
                    target = stage + (own ^ 16 * half) + (panel.start + panel.offset(top, 0))
                    ptx.store_shared(target, 16, pairs[4 * half : 4 * half + 4], active)

            return end

        return (functools.partial(move, *each) for each in self._passes(panel.width, runs))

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
            tops = (low.view("i32") | high.view("i32") << 16) << 16 - formats.BITS[self._element]
            return widening.widen_pair(tops, self._element, scale and widening.doubled(scale))

        return join
