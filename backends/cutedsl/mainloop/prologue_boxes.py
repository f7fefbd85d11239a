"""Brings a prologue's inputs into a stage, on both mainloops, where TMA does not.

Threads copy a box in vectors, with `cp.async`. A vector that is not contiguous and aligned goes element by
element. What lies outside the tensor is left as it was, as it does not count.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...prologue import InputBox, Source
from ..core import formats, ptx
from ..core.dsl import Value, as_value, either, loop, when, wide
from ..core.graph import Coordinates, Load, Prologue
from .sm80_loaders import Move
from .tile_grids import WorkTile

LEAST_COPY_BYTES = 4
_MOST_UNROLLED_ROUNDS = 4
_ELEMENTS_IN_FLIGHT = 4
_PREFETCH_BYTES = 64


def first_point(prologue: Prologue, work: WorkTile, k_tile: Value, tile_k: int) -> Coordinates:
    """The prologue's coordinates at a k-tile's start. The compiler can see that `tile_k` divides its k."""
    k = (work.k_offset // tile_k + k_tile) * tile_k
    return {**work.origin, prologue.row: work.origin[prologue.axis], "k": k}


def room_at(prologue: Prologue, work: WorkTile, at: Coordinates) -> dict[Source, Value]:
    """How many rows, and how many k, lie from this point to the operand's edges."""
    pairs = ("row", prologue.axis, prologue.row), ("k", "k", "k")
    return {source: work.extents[axis].to("i32") - at[name] for source, axis, name in pairs}


class _Vector(NamedTuple):
    position: list[Value]  # of its first element, in the tensor
    target: Value
    room: dict[Source, Value]
    inside: Value  # whether its first element is in the tensor


@dataclass(frozen=True)
class BoxLoader:
    """One thread's part in filling the boxes of a prologue, for one tile."""

    prologue: Prologue
    work: WorkTile
    tile_k: int
    thread: Value
    threads: int

    def in_whole_vectors(self) -> Value:
        """Whether K ends with a k-tile, so that the operand needs no mask."""
        depth = self.work.extents["k"].to("i32") - self.work.k_offset
        return (depth > 0) & (depth % self.tile_k).equals(0)

    def load(self, k_tile: Value, stage: Value, whole: bool) -> None:
        run_moves(self.boxes(k_tile, stage))

    def boxes(self, k_tile: Value, stage: Value) -> Iterator["BoxCopy"]:
        at = first_point(self.prologue, self.work, k_tile, self.tile_k)
        staged = (node for node in self.prologue.nodes if isinstance(node, Load))
        return (BoxCopy(self, node, node.box, at, stage) for node in staged if node.box)

    def moves(self, k_tile: Value, stage: Value, whole: bool) -> Iterator[Move]:
        return (move for box in self.boxes(k_tile, stage) for move in box.moves())


def run_moves(copies: Iterable["BoxCopy"]) -> None:
    """Starts all the reads before it stores any."""
    for end in filter(None, [move() for each in copies for move in each.moves()]):
        end()


class BoxCopy:
    """One input of one k-tile. In each round, neighbouring threads take neighbouring vectors."""

    def __init__(
        self, loader: BoxLoader, node: Load, box: InputBox, first: Coordinates, stage: Value
    ) -> None:
        self.loader, self.node, self.box, self.first, self.stage = loader, node, box, first, stage
        self.bytes = box.vector * box.bits // 8
        self.count = math.prod(mode.extent for mode in box.modes) // box.vector
        self.rounds = range(0, self.count, loader.threads)
        self.thread = loader.thread % loader.threads

    @property
    def threads_in_line(self) -> int:
        """Those that share a step of the last mode, or 0 unless each thread's vectors lie a pitch apart."""
        if self.box.skewed:
            return 1 << (self.box.modes[-1].stride // 8 // LEAST_COPY_BYTES - 1).bit_length()
        line = self.count // self.box.modes[-1].extent if self.box.linear else 0
        return line if line and self.bytes >= LEAST_COPY_BYTES and self.loader.threads % line == 0 else 0

    def moves(self) -> Iterator[Move]:
        if self.box.skewed:
            yield self._copy_words
        elif self.bytes >= LEAST_COPY_BYTES:
            yield self._copy_lines if self.threads_in_line else self._copy_each
        elif len(self.rounds) > _MOST_UNROLLED_ROUNDS:
            yield functools.partial(self._move_by_elements, lambda vector: vector.inside)
        else:
            vectors = (self.vector(self.thread + first) for first in self.rounds)
            yield from (functools.partial(self._read, x, 0, self.box.vector, x.inside) for x in vectors)

    def prefetch(self) -> None:
        """Starts bringing the box into L2."""
        run = self.box.modes[0].extent // self.box.vector if self.box.vector > 1 else 1
        step = math.gcd(run, max(_PREFETCH_BYTES // self.bytes, 1))
        for first in range(0, self.count // step, self.loader.threads):
            vector = self.vector((self.thread + first) * step)
            ptx.prefetch_to_l2(self.node.tensor.address(vector.position), vector.inside)

    def vector(self, number: Value, lines: int = 0) -> _Vector:
        """The one with this number, moved on by so many steps of the last mode."""
        box, rest, row = self.box, number * self.box.vector, self.loader.prologue.row
        within: dict[Source, Value] = {}
        bits = as_value(0)
        for mode in box.modes:
            cell, rest = rest % mode.extent + lines * (mode is box.modes[-1]), rest // mode.extent
            within[mode.source] = cell * mode.step + within.get(mode.source, 0)
            bits += cell * mode.stride
        at = {**self.first, row: self.first[row] + within.get("row", 0)}
        at["k"] += within.get("k", 0)
        computed = (wide(within.get(i, 0)) for i in range(len(self.node.operands)))
        room = room_at(self.loader.prologue, self.loader.work, at)
        inside = (number < self.count) & (room["row"] > 0) & (room["k"] > 0)
        index = list(map(wide, self.node.locate(at, *computed)))
        skew = self.node.tensor.address(index).to("i32") % LEAST_COPY_BYTES if box.skewed else 0
        return _Vector(index, self.stage + bits // 8 + box.start + skew, room, inside)

    def elements(self, vector: _Vector) -> Value:
        """How many of a vector's lie in the tensor, if the first does."""
        box = self.box
        if box.vector == 1 or (mode := box.modes[0]).source not in vector.room:
            return as_value(box.vector)
        return ((vector.room[mode.source] + (mode.step - 1)) // mode.step).binary("minui", box.vector)

    def address(self, vector: _Vector) -> tuple[Value, Value]:
        """A vector's address, and whether `cp.async` can take it."""
        tensor, axis = self.node.tensor, self.box.axis
        regular = as_value(1, "i1")
        if self.box.vector > 1:
            regular = tensor.strides[axis].equals(1)
            regular &= (vector.position[axis].to("i32") % 2).equals(0) if tensor.packed else True
            tensor = replace(tensor, strides=(*tensor.strides[:axis], wide(1), *tensor.strides[axis + 1 :]))
        address = tensor.address(vector.position)
        return address, regular & (address.to("i32") % self.bytes).equals(0)

    def _copy_lines(self) -> None:
        """A thread's vectors lie a pitch apart, so that one test serves them all."""
        in_line, vector = self.threads_in_line, self.vector(self.thread)
        address, regular = self.address(vector)
        following, also_regular = self.address(self.vector(self.thread, lines=1))
        is_whole = self.elements(vector).equals(self.box.vector) | (vector.inside ^ 1)
        either(
            regular & also_regular & is_whole,
            lambda: self._copy_down(vector, in_line, address, following - address, self.bytes, None),
            self._copy_each,
        )

    def _copy_words(self) -> None:
        """Each thread takes the same word of several rows. These lie 4n apart, and so have one skew."""
        tensor, box, word = self.node.tensor, self.box, LEAST_COPY_BYTES
        in_line = self.threads_in_line
        vector = self.vector(self.thread // in_line)
        address = tensor.address(vector.position)
        pitch = tensor.address(self.vector(self.thread // in_line, lines=1).position) - address
        ahead = self.thread % in_line * word - address.to("i32") % word  # of the row's first element
        count = self.elements(vector) * (box.bits // 8) - ahead
        own = vector._replace(target=vector.target + ahead, inside=vector.inside & (count > 0))
        source, count = address + ahead.convert("extsi", "i64"), count.binary("minui", word)
        regular = (tensor.address(self.vector(as_value(0)).position) & -word).compare("uge", tensor.base)
        either(
            regular & (box.vector == 1 or tensor.strides[box.axis].equals(1)),
            lambda: self._copy_down(own, in_line, source, pitch, word, count),
            lambda: self._move_by_elements(lambda each: each.inside),
        )

    def room_down(self, vector: _Vector, in_line: int) -> Value:
        """How far the box and the operand go on along the last mode, from the thread's first `vector`."""
        mode = self.box.modes[-1]
        in_box = (mode.extent - self.thread // in_line) * mode.step
        return vector.inside.select(vector.room[mode.source].binary("minsi", in_box), 0)

    def _copy_down(
        self, vector: _Vector, in_line: int, address: Value, pitch: Value, size: int, count: Value | None
    ) -> None:
        """Copies a thread's share of the lines, from its first `vector` on. A line has `in_line` threads."""
        mode, lines = self.box.modes[-1], self.loader.threads // in_line
        room = self.room_down(vector, in_line)
        for line in range(0, mode.extent, lines):
            ptx.copy_vector(
                vector.target + line * mode.stride // 8, address, size, count, room > line * mode.step
            )
            address += pitch * lines

    def _copy_each(self) -> None:
        def whole(vector: _Vector) -> tuple[Value, Value]:
            address, regular = self.address(vector)
            return address, regular & self.elements(vector).equals(self.box.vector)

        def copy(number: Value, missed: Value) -> list[Value]:
            vector = self.vector(number)
            address, regular = whole(vector)
            ptx.copy_vector(vector.target, address, self.bytes, None, vector.inside & regular)
            return [missed | vector.inside & (regular ^ 1)]

        threads, none = self.loader.threads, as_value(0, "i1")
        (missed,) = loop(ptx.opaque(self.thread), as_value(self.count), threads, copy, [none])
        with when(missed):
            self._move_by_elements(lambda vector: vector.inside & (whole(vector)[1] ^ 1))

    def _move_by_elements(self, wanted: Callable[[_Vector], Value]) -> None:
        batch = 1 if self.box.skewed else min(self.box.vector, _ELEMENTS_IN_FLIGHT)

        def move(number: Value) -> None:
            vector = self.vector(number)
            with when(wanted(vector)):
                loop(0, self.elements(vector), batch, lambda first: self._read(vector, first, batch, True)())

        loop(ptx.opaque(self.thread), as_value(self.count), self.loader.threads, move)

    def _read(
        self, vector: _Vector, first: Value | int, count: int, wanted: Value | bool
    ) -> Callable[[], None]:
        """Starts reading some of a vector's elements. The function returned stores them."""
        tensor, bits, values = self.node.tensor, self.box.bits, list[Value]()
        for i in (as_value(first) + i for i in range(count)):
            index = [x + i if axis == self.box.axis else x for axis, x in enumerate(vector.position)]
            values.append(tensor.read(index, (i < self.elements(vector)) & wanted))
        target = vector.target + first * bits // 8
        return lambda: ptx.store_shared(target, count * bits // 8, formats.pack(values), wanted)
