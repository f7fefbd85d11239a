"""Evaluates a tile kernel's graph on a thread's block, with the row kernel's accesses."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...tile_schedule import BLOCK
from ..core import ptx
from ..core.division import Divisor
from ..core.dsl import Value, as_value
from ..core.graph import Node, Reduce, Steps
from ..core.tile import AXES, Tile
from ..epilogue.reductions import Reduction
from .evaluator import BlockEvaluator
from .graph import Offset, Read, RowGraph, Write
from .indices import Block, Pair, Point

POINTS: Sequence[Pair] = list(itertools.product(range(BLOCK), range(BLOCK)))


@dataclass
class TileGraph(RowGraph):
    """`placed` has each write's steps, and the sweep in which it happens."""

    placed: dict[Write, tuple[Steps, int]] = field(default_factory=dict)

    def write_tile(self, *arguments: Any, steps: Steps, sweep: int = 0, **options: Any) -> None:
        self.write(*arguments, **options)
        self.placed[self.writes[-1]] = steps, sweep

    @property
    def has_symbolic_steps(self) -> bool:
        """Then `steps` hold only in vectors, for which the kernel checks them."""
        digits = [d for node in self.nodes if isinstance(node, Read) for d in node.access.digits]
        digits += [d for node in self.nodes if isinstance(node, Offset) for d in node.axis]
        return any(isinstance(each.step, Divisor) for each in digits)


class TileEvaluator(BlockEvaluator):
    """With `vectors`, a thread's block lies inside the tensor or outside. Otherwise each element is a block.

    A value that lacks an axis is inside wherever it is along the other, so it has blocks of its own.
    """

    def __init__(
        self, graph: TileGraph, tile: Tile, reductions: Mapping[Reduce, Reduction], vectors: bool
    ) -> None:
        self.tile, self.reductions, self.side = tile, reductions, BLOCK if vectors else 1
        self._shares_runs = vectors or not graph.has_symbolic_steps
        self._blocks: dict[tuple[Pair, frozenset[str]], Block] = {}
        self._corners: dict[Block, Pair] = {}
        super().__init__(self.at((0, 0), {}).block)

    def at(self, offsets: Pair, steps: Steps) -> Point:
        """The first of the thread's points that shares a value with these steps."""
        runs = (
            math.gcd(steps.get(name, 0), BLOCK) if self._shares_runs or name not in steps else 1
            for name in AXES
        )
        i, j = (offset - offset % run for offset, run in zip(offsets, runs, strict=True))
        key = corner, names = (i - i % self.side, j - j % self.side), frozenset(steps)
        if key not in self._blocks:
            first, inside = self.tile.coordinates(corner), as_value(self.tile.inside(corner, names), "i1")
            self._blocks[key] = Block((first["m"], first["n"]), (self.side, self.side), inside)
            self._corners[self._blocks[key]] = corner
        return Point(self._blocks[key], (i % self.side, j % self.side))

    def _offsets(self, point: Point) -> Pair:
        corner = self._corners[point.block]
        return corner[0] + point.offsets[0], corner[1] + point.offsets[1]

    def project(self, node: Node, point: Point) -> Point:
        return self.at(self._offsets(point), node.steps)

    def source(self, node: Node, point: Point, operands: Sequence[Value]) -> Value:
        if isinstance(node, Reduce):
            return self.reductions[node].result(self.tile, self._offsets(point))
        return super().source(node, point, operands)

    def value(self, node: Node, offsets: Pair) -> Value:
        return self(node, self.at(offsets, node.steps))

    def blocks(self, steps: Steps) -> list[Block]:
        return list(dict.fromkeys(self.at(each, steps).block for each in POINTS))

    def prefetch(self, node: Read) -> None:
        """Starts bringing the thread's part of a tensor into L2."""
        for block in self.blocks(node.steps):
            vectors = self._vectors_of(node.access, block)
            for first, *_ in vectors:
                tensor, index, within = self._locate(vectors, block, first)
                ptx.prefetch_to_l2(tensor.address(index), block.inside & within)

    def store(self, write: Write, steps: Steps) -> None:
        """Of the threads that share whole runs, the first writes. Any others write the same values."""
        leads: Value | bool = True
        for name, offset, axis in zip(AXES, self.tile.offsets, self.tile.consumers.layout.axes, strict=True):
            if (run := math.gcd(steps.get(name, 0), axis.extent)) > BLOCK:
                leads = (offset % run).equals(0) & leads
        for block in self.blocks(steps):
            self.write([write], block, block.inside & leads)
