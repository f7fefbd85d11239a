"""Where the inputs of a prologue lie in a stage of the operand pipeline.

A stage holds the other operand as usual, and then a box of each input: the elements that the k-tile's rows
need, as they are in memory. The threads that multiply read those, and compute the operand in registers.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .layout import AccumulatorLayout, mma_sync
from .schedule import BOX_ROWS, K_BYTES, MBARRIER_BYTES, Schedule

VECTOR_BITS = 128
ROW_ALIGNMENT = 16
"""A warp's rows of a tile start at a multiple of this."""
INTEGER_BASES = {"bf16": 1 << 7, "f16": 1 << 10}
"""For each type, the power of two above which its mantissa counts in units."""
WORD_BITS = 32
BOX_ALIGNMENT = 128
"""What TMA needs of a place in shared memory."""
LEAST_TILE_K = 64
"""On SM90, a stage with a prologue holds one or more k-tiles of this depth."""
SHUFFLED_K = 128
"""The run within which an SM90 kernel may reorder K."""
_MOST_SHUFFLED_ROWS = 32
_COLUMNS_TO_A_SHUFFLED_ROW = 4
"""With fewer, the producer warps would take longer over a stage than the consumers."""
_LONGEST_SKEWED = {8: 16, 16: 4}
"""For the bits of an element, the most that a skewed box has in a row."""
_ELEMENT_BYTES = 2
_DEEPEST_STAGE_BYTES = 44 * 1024
"""A stage takes several k-tiles' worth of K while it is no larger, so that narrow rows fill whole lines."""
_DEEPEST_NARROW_STAGE_BYTES = 60 * 1024
"""The same for two k-tiles of an operand with under a byte an element. Three stages fit, without split-K."""
_STAGE_ALIGNMENT = 1024
_NOMINAL = {"row": 128, "k": 128}

Source = str | int
"""The coordinate "row" or "k", or the number of a computed index."""


class Digit(NamedTuple):
    """`source % span // step` in an index. A size that is symbolic is 0, and the slowest has no span."""

    source: Source
    step: int
    span: int | None


class Mode(NamedTuple):
    """`source // step % extent`, counted from the tile's first row and k, moves by `stride` bits."""

    source: Source
    step: int
    extent: int
    stride: int


@dataclass(frozen=True)
class InputBox:
    """An input's part of a stage, `start` bytes into it. Its `modes` come fastest first.

    The first mode moves in vectors of `vector` elements, wherever the tensor's axis `axis` is contiguous.
    If it is `linear`, each step of the last mode moves by one pitch in the tensor too.

    A `skewed` box has one short vector for each row, such as its scales. It lies as far into its word of the
    stage as it does in memory, so that `cp.async` can move whole words wherever the row starts.

    From one k-tile to the next, all the elements of a `steady` box move equally far in memory.
    """

    start: int
    bits: int
    modes: tuple[Mode, ...]
    vector: int
    axis: int
    linear: bool
    skewed: bool = False
    steady: bool = False

    @property
    def size(self) -> int:
        bits = self.modes[-1].extent * self.modes[-1].stride if self.modes else self.bits
        return _rounded_up(bits, VECTOR_BITS) // 8

    def offset(self, at: Mapping[Any, Any]) -> Any:
        """In bits, for coordinates that may be device values. One that is missing counts as 0."""
        own = (mode for mode in self.modes if mode.source in at)
        return sum(at[mode.source] // mode.step % mode.extent * mode.stride for mode in own)


@dataclass(frozen=True)
class Input:
    """A load, with its `digits` in the order of memory. If `dense`, the last counts along the axis `axis`."""

    digits: tuple[Digit, ...]
    bits: int
    axis: int
    dense: bool

    def box(self, start: int, extents: Mapping[str, int], alignments: Mapping[str, int]) -> InputBox:
        """For a tile of these extents, whose origin is a multiple of `alignments`."""
        edges = [
            x for each in self.digits if each.source == "k" for x in (each.step, each.span) if x is not None
        ]
        nests = all(edge and (edge % extents["k"] == 0 or extents["k"] % edge == 0) for edge in edges)
        return replace(self._box(start, extents, alignments), steady=nests)

    def _box(self, start: int, extents: Mapping[str, int], alignments: Mapping[str, int]) -> InputBox:
        shapes = {each: (1, each.span or 1) for each in self.digits if isinstance(each.source, int)}
        for source, extent in extents.items():
            own = [each for each in self.digits if each.source == source]
            shapes |= _steps_and_extents(own, extent, alignments[source])
        order = [each for each in dict.fromkeys(reversed(self.digits)) if shapes.get(each, (1, 1))[1] > 1]
        vector = self._vector(order[0], *shapes[order[0]], alignments) if order else 1
        if skewed := self._skewed(start, [(each, *shapes[each]) for each in order], vector):
            return skewed
        stride = bits = self.bits if vector > 1 else max(self.bits, 8)
        modes: list[Mode] = []
        for digit in order:
            is_new_line = {mode.source for mode in modes} == {order[0].source} != {digit.source}
            if is_new_line and stride % (2 * VECTOR_BITS) == 0:
                stride += VECTOR_BITS  # so that neighbouring lines start in different banks
            modes.append(Mode(digit.source, *shapes[digit], stride))
            stride *= modes[-1].extent
        linear = len(order) > 1 and order[-1].span is None and shapes[order[-1]][0] == order[-1].step
        return InputBox(start, bits, tuple(modes), vector, self.axis, linear)

    def _skewed(self, start: int, shapes: list[tuple[Digit, int, int]], vector: int) -> InputBox | None:
        """`shapes` has each mode's digit, step and extent."""
        if not shapes:
            return None
        *along, (last, step, rows) = shapes
        if (
            (last, step) != (Digit("row", 1, None), 1)
            or last == self.digits[-1]
            or self.bits not in _LONGEST_SKEWED
        ):
            return None
        is_one_vector = [(digit.source, extent) for digit, _, extent in along] in ([], [("k", vector)])
        has_table = any(isinstance(each.source, int) for each in self.digits)
        if has_table or not is_one_vector or vector > _LONGEST_SKEWED[self.bits]:
            return None
        pitch = _rounded_up((vector - 1) * self.bits + WORD_BITS, WORD_BITS)
        modes = (
            *(Mode("k", run, extent, self.bits) for _, run, extent in along),
            Mode("row", 1, rows, pitch),
        )
        return InputBox(start, self.bits, modes, vector, self.axis, linear=True, skewed=True)

    def _vector(self, digit: Digit, step: int, extent: int, alignments: Mapping[str, int]) -> int:
        if not self.dense or digit != self.digits[-1] or step != digit.step:
            return 1
        if digit.span is not None and isinstance(digit.source, str):  # no vector may cross a wrap
            extent = math.gcd(extent, math.gcd(alignments[digit.source], digit.span or step) // step)
        return math.gcd(extent, VECTOR_BITS // self.bits)


def _steps_and_extents(digits: list[Digit], extent: int, alignment: int) -> dict[Digit, tuple[int, int]]:
    """The modes for one coordinate's digits.

    A digit that runs through all its values in each aligned run is a mode. One further mode, in the place of
    the finest of the others, has a cell for each run of positions over which none of them changes.
    """
    descending = sorted(digits, key=lambda each: -each.step)
    whole = [each for each in descending if each.step and each.span and alignment % each.span == 0]
    for kept in (whole, []):
        others = [each for each in descending if each not in kept]
        edges = (edge or 1 for each in others for edge in (each.step, each.span) if edge is not None)
        step = math.gcd(alignment, *edges)
        steps = [step, *(each.step for each in kept)]
        if all(above % (each.span or 1) == 0 for above, each in zip(steps, kept, strict=False)):
            modes = {each: (each.step, (each.span or 1) // each.step) for each in kept}
            return modes | {each: (step, extent // step) for each in others[-1:]}
    raise AssertionError("one mode always serves")


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class CooperativeSchedule(Schedule):
    """A swapped tile with a warpgroup to every 64 columns of an accumulator, however few its rows are.

    One warpgroup could multiply such a tile in time, but not compute its B.
    """

    @property
    def transposes_in_registers(self) -> bool:
        return True


@dataclass(frozen=True)
class InterleavedSchedule(CooperativeSchedule):
    """Such a tile with two accumulators, where a warp's 16 rows of the MMA are 8 columns of each.

    For the epilogue, two warps trade halves of their rows through a table, so that each has 16 columns.
    """

    @property
    def warps_across(self) -> int:
        return self.warps // 2

    @property
    def transposed_rows(self) -> int:
        return 2 * BOX_ROWS

    def layout(self, accumulators: int = 1) -> AccumulatorLayout:
        return mma_sync(self.tile_m, self.tile_n // accumulators, 2, self.warps_across)


@dataclass(frozen=True)
class HelpedSchedule(Schedule):
    """A swapped tile that is too narrow for two warpgroups to share its columns.

    A helper warpgroup takes the second half of each stage's K. It is no consumer, as it has no epilogue.
    """

    @property
    def helpers(self) -> int:
        return 1

    @property
    def prologue_depths(self) -> tuple[int, ...]:
        return 8 * K_BYTES, 4 * K_BYTES


class PrologueStage(NamedTuple):
    """A stage holds `tile_k` elements of K in `size` bytes. `boxes` has those of each segment's inputs."""

    tile_k: int
    size: int
    boxes: tuple[tuple[InputBox, ...], ...]


@dataclass(frozen=True)
class Prologue:
    """What a schedule must know of A's prologue (`side` 0), or of those of B's accumulators (`side` 1).

    `inputs` has each one's staged loads. An element takes `issue_slots` instructions, and has `sums` terms.
    With `addends`, a stage may instead hold a k-tile of two plain operands.
    """

    side: int
    inputs: tuple[tuple[Input, ...], ...] = ()
    row_alignment: int = ROW_ALIGNMENT
    issue_slots: float = 0
    sums: int = 0
    addends: bool = False

    def _boxes(self, start: int, extents: Mapping[str, int]) -> Iterator[InputBox]:
        for each in itertools.chain(*self.inputs):
            yield (box := each.box(start, extents, {**extents, "row": self.row_alignment}))
            start += _rounded_up(box.size, BOX_ALIGNMENT)

    @functools.cached_property
    def element_bits(self) -> float:
        """Those that are staged for one element of the operand."""
        cells = (math.prod(mode.extent for mode in box.modes) * box.bits for box in self._boxes(0, _NOMINAL))
        return sum(cells) / math.prod(_NOMINAL.values()) / max(len(self.inputs), 1)

    def stage(self, s: Schedule) -> PrologueStage:
        rows, others = (s.tile_m, s.tile_n)[:: -1 if self.side else 1]
        stages = [
            self._stage(rows, others, depth // _ELEMENT_BYTES, MBARRIER_BYTES * may_shuffle_k(s))
            for depth in s.prologue_depths
        ]

        def fits(stage: PrologueStage) -> bool:
            is_narrow = stage.size < (others * _ELEMENT_BYTES + rows) * stage.tile_k
            may_grow = is_narrow and s.split_k == 1 and stage.tile_k * _ELEMENT_BYTES == 2 * K_BYTES
            return stage.size <= (_DEEPEST_NARROW_STAGE_BYTES if may_grow else _DEEPEST_STAGE_BYTES)

        stage = next(filter(fits, stages), stages[-1])
        return stage._replace(size=max(stage.size, s.stage_bytes * self.addends))

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (prologues are small, and equal ones share entries)
    def _stage(self, rows: int, others: int, tile_k: int, spare: int) -> PrologueStage:
        start = others * tile_k * _ELEMENT_BYTES
        boxes = list(self._boxes(start, {"row": rows // max(len(self.inputs), 1), "k": tile_k}))
        size, remaining = max((box.start + box.size for box in boxes), default=start), iter(boxes)
        by_segment = tuple(tuple(itertools.islice(remaining, len(each))) for each in self.inputs)
        return PrologueStage(tile_k, _rounded_up(size + spare, _STAGE_ALIGNMENT), by_segment)


def may_shuffle_k(s: Schedule) -> bool:
    """Whether A has so few rows that reordering it pays. A stage then ends with an mbarrier."""
    few = s.tile_m <= min(_MOST_SHUFFLED_ROWS, s.tile_n // _COLUMNS_TO_A_SHUFFLED_ROW)
    return s.swap and few and s.cluster_n == 1


def stage_bytes(s: Schedule, prologue: Prologue | None) -> int:
    return prologue.stage(s).size if prologue else s.stage_bytes
