"""Copies the boxes of the k-tiles that end within K, with all that those share found once for a tile.

The producer's instructions take issue slots from the consumers that compute the operand. Each k-tile moves
all the addresses of a *steady* box by the same distance, so a vector then takes four instructions.
"""

import functools
import operator
from collections.abc import Sequence

from ..core import ptx
from ..core.dsl import Value, all_of, as_value, either, wide
from .prologue_boxes import LEAST_COPY_BYTES, BoxCopy, BoxLoader, first_point, run_moves

_LONGEST_PITCH = 1 << 31
_REGISTERS_TO_A_BOX = 5


class _Lines:
    """A thread's vectors of a box, which lie a pitch apart. In a skewed box they are words."""

    def __init__(self, copy: BoxCopy) -> None:
        self.first_copy, box, tensor = copy, copy.box, copy.node.tensor
        in_line = copy.threads_in_line
        self.lines = copy.loader.threads // in_line
        number = copy.thread // in_line if box.skewed else copy.thread
        vector, corner = copy.vector(number), copy.vector(as_value(0))
        self.address, self.corner = tensor.address(vector.position), tensor.address(corner.position)
        pitch = tensor.address(copy.vector(as_value(0), lines=1).position) - self.corner
        self.pitch = (pitch * self.lines).to("i32")
        self.room = copy.room_down(vector, in_line)
        self.target = vector.target
        self.serves = pitch.compare("ult", _LONGEST_PITCH // self.lines)
        if box.vector > 1:
            self.serves &= tensor.strides[box.axis].equals(1)
        if box.skewed:
            self.word = copy.thread % in_line * LEAST_COPY_BYTES
            self.target += self.word - self.address.to("i32") % LEAST_COPY_BYTES
            self.serves &= functools.reduce(operator.or_, tensor.strides) > -1
            self.serves &= (tensor.base.to("i32") % LEAST_COPY_BYTES).equals(0)
        else:
            self.serves &= copy.address(vector)[1] & (pitch.to("i32") % copy.bytes).equals(0)
            self.serves &= copy.elements(vector).equals(box.vector) | (vector.inside ^ 1)
        held = self.address, self.pitch, self.room, self.target
        self.address, self.pitch, self.room, self.target = map(ptx.held_in_registers, held)

    def ends_within(self, k_tile: Value) -> Value:
        """Whether the words that hold a k-tile of a skewed box end by the operand's last element."""
        copy, tensor = self.first_copy, self.first_copy.node.tensor
        prologue, work, tile_k = copy.loader.prologue, copy.loader.work, copy.loader.tile_k
        at = {
            **first_point(prologue, work, k_tile, tile_k),
            prologue.row: work.extents[prologue.axis].to("i32") - 1,
        }

        def last_byte(end_k: Value) -> Value:
            index = copy.node.locate({**at, "k": end_k - 1})
            return tensor.address(list(map(wide, index))) + (tensor.element_bytes - 1)

        word_end = last_byte(at["k"] + tile_k) | LEAST_COPY_BYTES - 1
        return word_end.compare("ule", last_byte(work.extents["k"].to("i32")))

    def distance(self, copy: BoxCopy) -> Value:
        """From the first k-tile's box in memory to that of `copy`."""
        return copy.node.tensor.address(copy.vector(as_value(0)).position) - self.corner

    def copy(self, copy: BoxCopy, distance: Value) -> None:
        mode, address, room, size = copy.box.modes[-1], self.address + distance, self.room, copy.bytes
        if copy.box.skewed:
            skew, size = address.to("i32") % LEAST_COPY_BYTES, LEAST_COPY_BYTES
            room = (self.word < skew + copy.bytes).select(room, 0)
            address = (address & -size) + self.word
        for line in range(0, mode.extent, self.lines):
            target = copy.stage + self.target + line * mode.stride // 8
            ptx.copy_vector(target, address, size, None, room > line * mode.step)
            address = ptx.opaque(address + self.pitch)


class SteadyBoxes:
    """A tile's boxes with no tensor map. Any other box, k-tile or layout goes the way of `BoxLoader`."""

    def __init__(self, loaders: Sequence[BoxLoader], whole_k_tiles: Value, registers: int) -> None:
        """A thread can spare so many `registers`. Unless those hold all the steady boxes, it takes none."""
        self._loaders, self._most = loaders, registers // _REGISTERS_TO_A_BOX
        self._lines = [_Lines(each) for each in self._copies(as_value(0), as_value(0))[0]]
        skewed = [each for each in self._lines if each.first_copy.box.skewed]
        last, before = (all_of(each.ends_within(whole_k_tiles - back) for each in skewed) for back in (1, 2))
        k_tiles = last.select(whole_k_tiles, before.select(whole_k_tiles - 1, 0))
        self._k_tiles = ptx.held_in_registers(all_of(each.serves for each in self._lines).select(k_tiles, 0))

    def _copies(self, k_tile: Value, stage: Value) -> tuple[list[BoxCopy], list[BoxCopy]]:
        """The steady ones, and the others."""
        copies = [
            each for loader in self._loaders for each in loader.boxes(k_tile, stage) if not each.node.mapped
        ]
        steady = [each for each in copies if each.box.steady and each.threads_in_line]
        steady = steady if len(steady) <= self._most else []
        return steady, [each for each in copies if each not in steady]

    def load(self, k_tile: Value, stage: Value) -> None:
        steady, others = self._copies(k_tile, stage)
        moves = [(lines, copy, lines.distance(copy)) for lines, copy in zip(self._lines, steady, strict=True)]
        serves = k_tile < self._k_tiles
        for _, copy, distance in moves:
            serves &= copy.box.skewed or (distance.to("i32") % copy.bytes).equals(0)

        def copy_lines() -> None:
            for lines, copy, distance in moves:
                lines.copy(copy, distance)

        if steady:
            either(serves, copy_lines, lambda: run_moves(self._copies(ptx.opaque(k_tile), stage)[0]))
        run_moves(others)
