"""Computes an operand's MMA fragments from its boxes.

`wgmma`'s A, and both operands of `mma.sync`, lie alike: of each 8 rows by 8 k, lane `4 * r + q` holds row r
at k = 2q and 2q + 1, in one register. So an element's place in a box is the thread's offset plus a constant.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...prologue import ROW_ALIGNMENT, VECTOR_BITS, WORD_BITS, InputBox, Source
from ..core import formats, ptx
from ..core.dsl import Value, as_value
from ..core.graph import Evaluator, Load, Nibbles, Node, Paired, Position, Prologue
from .prologue_boxes import first_point, room_at
from .tile_grids import WorkTile

MATRIX = 8
"""The rows, and the k, that one register covers across a warp."""
K_BLOCK = 16
"""The k that one MMA takes."""
_QUAD = 4
_SPREAD = 0x1001
"""Times this, a byte has its high nibble at bit 16 too."""

Point = tuple[int, int]
"""A row and a k, less the thread's own."""
Read = tuple[Load, int, bool]
"""A read of shared memory: its input, its first bit less the thread's, and whether a row shares it."""


class Span(NamedTuple):
    """`length` of a stage's k, from `start` on, which is a multiple of that. The stage has `tile_k`."""

    stage: Value
    k_tile: Value
    tile_k: int
    start: Value | int
    length: int


class Fragments(Evaluator):
    """A span of a prologue, in the `rows` that each start 8 of a warp's, counted from its `first_row`.

    If it is `masked`, the operand is zero from the end of K on.
    """

    lane_k = 2
    """How far along K each lane of a row starts after the one before."""

    def __init__(
        self,
        prologue: Prologue,
        work: WorkTile,
        span: Span,
        first_row: Value,
        rows: Sequence[int],
        lane: Value,
        masked: bool,
    ) -> None:
        super().__init__()
        self.prologue, self.work, self.span, self.rows = prologue, work, span, rows
        lane %= ptx.WARP_THREADS
        self.own: dict[Source, Value] = {"row": first_row + lane // _QUAD, "k": lane % _QUAD * self.lane_k}
        self._row_steps = [{"row": each} for each in (1, 2, 4, len(rows[:2]) * MATRIX, ROW_ALIGNMENT)]
        """What the first points of different rows' lanes differ by."""
        self._thread_steps = [*self._row_steps, {"k": self.lane_k}, {"k": 2 * self.lane_k}]
        self.first = dict(first_point(prologue, work, span.k_tile, span.tile_k))
        self.first[prologue.row] += self.own["row"]
        self.row_start = dict(self.first)
        self.first["k"] += self.own["k"] + span.start
        self.room = room_at(prologue, work, self.first)["k"] if masked else None
        self._held: dict[InputBox, set[int]] = {}
        self.read: dict[Read, list[Value]] = {}
        self._skews: dict[Load, Value] = {}

    def own_k(self, k: int) -> int:
        """That of the point which gives the thread's register of the matrix at this k."""
        return k

    def _points(self, ks: Iterable[int]) -> Iterable[Point]:
        return ((row, self.own_k(k) + i) for k, row, i in itertools.product(ks, self.rows, range(2)))

    def fetch(self, ks: Iterable[int]) -> None:
        """Starts the reads of shared memory for the matrices at these k."""
        for point, node in itertools.product(self._points(ks), used_nodes(self.prologue)):
            if isinstance(node, Load) and node.box and not node.operands:
                self(node, point)
            elif isinstance(node, Nibbles) and point[1] % 2 == 0:
                self.word(node.load, *point)

    def register(self, row: int, k: int) -> Value:
        pair = self(self.prologue.pairs, (row, self.own_k(k)))
        return pair if self.room is None else pair & ptx.low_bytes((self.room - k) * 2)

    def added(self, sums: Sequence[Value], ks: Sequence[int]) -> list[Value]:
        """Adds the terms at these k to the thread's `sums`, which go by term and then by row."""
        totals = []
        for total, (node, row) in zip(sums, itertools.product(self.prologue.terms, self.rows), strict=True):
            for k in (k + i for k in ks for i in range(2)):
                term = self(node, (row, k))
                total += term if self.room is None else (self.room > k).select(term, 0.0)
            totals.append(total)
        return totals

    def project(self, node: Node, point: Point) -> Point:
        rows, ks = math.gcd(node.steps.get(self.prologue.row, 0), ROW_ALIGNMENT), node.steps.get("k", 0)
        row = point[0] - point[0] % rows if self.prologue.row in node.steps else self.rows[0]
        return row, point[1] - point[1] % math.gcd(ks, self.span.length)

    def source(self, node: Node, point: Point, operands: Sequence[Value]) -> Value:
        name = self.prologue.row
        at = {**self.first, name: self.first[name] + point[0], "k": self.first["k"] + point[1]}
        match node:
            case Paired():
                return node.function(operands[0], self(node.operands[0], (point[0], point[1] + 1)))
            case Nibbles():
                return node.function(*self.nibbles(node.load, *point))
            case Position():
                return as_value(node.locate(at)).to("i64")
            case Load(box=InputBox() as box) if operands:
                return self._look_up(node, box, point, node.locate(at, *operands), operands)
            case Load(box=InputBox() as box):
                return self._element(node, box, point)
            case _:
                assert isinstance(node, Load)
                room = room_at(self.prologue, self.work, at)
                return node.read(at, operands, (room["row"] > 0) & (room["k"] > 0))

    def _first_bit(self, box: InputBox) -> Value:
        """Where the thread's first point lies in a box."""
        return as_value(box.offset(self.own) + box.offset({"k": self.span.start}))

    def _at_bit(self, node: Load, box: InputBox, bit: Value) -> Value:
        """An element whose place in the box is known only at run time."""
        words = ptx.load_shared(self.span.stage + bit // 8 + box.start, max(box.bits // 8, 1))
        return formats.unpack([words[0] >> bit % 8] if box.bits < 8 else words, node.tensor.element, 1)[0]

    def _look_up(
        self, node: Load, box: InputBox, point: Point, index: Sequence[Value | int], computed: Sequence[Value]
    ) -> Value:
        """A table's entry, or zero bits if a computed index is out of range."""
        bit, inside = self._first_bit(box) + box.offset({"row": point[0], "k": point[1]}), as_value(1, "i1")
        for number, position in enumerate(computed):
            limit = next(node.limits[axis] for axis, each in enumerate(index) if each is position)
            inside &= position.compare("ult", limit)
            bit += box.offset({number: position.to("i32")})
        entry = self._at_bit(node, box, bit)
        return inside.select(entry, 0)

    def _element(self, node: Load, box: InputBox, point: Point) -> Value:
        bit = box.offset({"row": point[0], "k": point[1]})
        if box.skewed:
            if (node, bit, False) in self.read:
                return formats.from_bits(self.read[node, bit, False][0], node.tensor.element)
            if node not in self._skews:  # rows that are 8 apart have the same
                self._skews[node] = node.tensor.address(node.locate(self.row_start)).to("i32") % 4
            start = self.span.stage + self._first_bit(box) // 8 + self._skews[node]
            (bits,) = self.read[node, bit, False] = ptx.load_shared(
                start + (box.start + bit // 8), box.bits // 8
            )
            return formats.from_bits(bits, node.tensor.element)
        if self._alignment(box, self._thread_steps) < 8:
            return self._at_bit(node, box, self._first_bit(box) + bit)
        words, within = self._vector(node, box, bit, box.bits, by_quad=False)
        return formats.unpack(words, node.tensor.element, within // box.bits + 1)[-1]

    def _alignment(self, box: InputBox, steps: Sequence[dict[str, int]]) -> int:
        starts = ({"k": k} for k in range(0, self.span.tile_k, self.span.length))
        return math.gcd(VECTOR_BITS, *map(box.offset, (*steps, *starts)))

    def _vector(
        self, node: Load, box: InputBox, bit: int, unit: int, by_quad: bool
    ) -> tuple[list[Value], int]:
        """Reads `unit` bits with as many of their neighbours as the thread needs too, and finds them there.

        With `by_quad`, all four lanes of a row read what the first needs.
        """
        if box not in self._held:
            points = self._points(range(0, self.span.length, MATRIX))
            self._held[box] = {box.offset({"row": row, "k": k}) for row, k in points}
        width = self._alignment(box, self._row_steps if by_quad else self._thread_steps)
        while width > max(unit, 8) and not self._held[box].issuperset(
            range(bit - bit % width, bit - bit % width + width, unit)
        ):
            width //= 2
        first = bit - bit % width
        if (key := (node, first, by_quad)) not in self.read:
            own = box.offset({"row": self.own["row"], "k": self.span.start})
            own = as_value(own) if by_quad else self._first_bit(box)
            address = self.span.stage + own // 8 + (box.start + first // 8)
            self.read[key] = ptx.load_shared(address, width // 8)
        return self.read[key], bit - first

    def word_in(self, node: Load, row: int, k: int, by_quad: bool) -> Value:
        assert node.box is not None
        words, within = self._vector(
            node, node.box, node.box.offset({"row": row, "k": k}), WORD_BITS, by_quad
        )
        return words[within // WORD_BITS]

    def word(self, node: Load, row: int, k: int) -> Value:
        """The one that has the nibbles of the pair at this point."""
        return self.word_in(node, row, k, by_quad=True)

    def nibbles(self, node: Load, row: int, k: int) -> tuple[Value, int]:
        """The arguments of a `Nibbles` node's function. Lane q of a row needs byte q of each word."""
        low, high = (self.word(node, row, k - k % K_BLOCK + each) for each in (0, MATRIX))
        both = ptx.pick_bytes(low, high, as_value(self.own["k"]) // 2 * 0x11 + 0x40)
        return ptx.byte_times(both, k // MATRIX % 2, _SPREAD), 0


def used_nodes(prologue: Prologue) -> list[Node]:
    """The nodes that the pairs and the terms need."""
    used = {prologue.pairs, *prologue.terms}
    for node in reversed(prologue.nodes):
        used.update(node.operands if node in used else ())
    return [node for node in prologue.nodes if node in used]


def row_totals(sums: Sequence[Value]) -> list[Value]:
    """Adds up the shares of the four lanes that hold each row."""
    for distance in (1, 2):
        sums = [each + ptx.shuffle(each, "bfly", distance) for each in sums]
    return list(sums)
