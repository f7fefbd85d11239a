"""Evaluates a row kernel's graph on the blocks that a thread holds, and moves them in vectors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..core import formats, ptx
from ..core.dsl import Value, as_value, constant, wide
from ..core.graph import Evaluator, Node, Position
from ..core.parameters import Index, Tensor
from .graph import Access, Offset, Read, RowGraph, Write, loop_of
from .indices import Axis, Block, Pair, Point, grains_of
from .vectors import Element, Vectors


def needed_along(graph: RowGraph, loop: str | None, sinks: Iterable[Node | Write]) -> list[Node]:
    """The nodes, in order, that vary along a loop and that these need there. With none, those of a row."""
    needed = {operand for sink in sinks for operand in sink.operands}
    for node in reversed(graph.nodes):
        if node in needed and loop_of(node.steps) == loop:
            needed.update(node.operands)
    return [node for node in graph.nodes if node in needed and loop_of(node.steps) == loop]


def fits_vectors(items: Iterable[Node | Write], shape: Pair) -> Value:
    """Whether the call's sizes, strides and addresses let these go in blocks of this shape."""
    conditions: list[Value] = []
    for item in items:
        if isinstance(item, Read | Write):
            conditions += Vectors(item.access, shape).conditions()
        elif isinstance(item, Offset):
            grains = grains_of(item.axis, shape)
            conditions += (each for digit in item.axis for each in digit.conditions(shape, grains))
    fits = as_value(1, "i1")
    for condition in conditions:
        fits &= condition
    return fits


class BlockEvaluator(Evaluator):
    """`rows` is the block of the thread's rows, at which everything that varies along no loop is known."""

    def __init__(self, rows: Block) -> None:
        super().__init__()
        self.rows = rows
        self._vectors: dict[tuple[Access, Pair], Vectors] = {}
        self._loaded: dict[tuple[Access, Block, Element], list[Value]] = {}

    def project(self, node: Node, point: Point) -> Point:
        loop = loop_of(node.steps)
        block, (i, j) = point.block if loop else self.rows, point.offsets
        rows = math.gcd(node.steps.get("m", 0), block.shape[0])
        positions = math.gcd(node.steps[loop], block.shape[1]) if loop else 0
        return Point(block, (i - i % rows, j - j % positions if positions else 0))

    def source(self, node: Node, point: Point, operands: Sequence[Value]) -> Value:
        match node:
            case Read():
                vectors = self._vectors_of(node.access, point.block)
                first, place = vectors.holding(Element(point.offsets, node.number))
                loaded = self._load(vectors, point.block, first)
                if vectors.width == 1:
                    return loaded[0]
                return formats.unpack(loaded, node.access.tensor.element, place + 1)[place]
            case Offset():
                return self._position(node.axis, point, grains_of(node.axis, point.block.shape))
            case Position():
                return as_value(node.locate({}), "i64")
            case _:
                raise AssertionError(f"{type(node).__name__} was needed before its sweep")

    def _vectors_of(self, access: Access, block: Block) -> Vectors:
        if (access, block.shape) not in self._vectors:
            self._vectors[access, block.shape] = Vectors(access, block.shape)
        return self._vectors[access, block.shape]

    def _position(self, axis: Axis, point: Point, grains: Pair) -> Value:
        values = (self(d.source, point) if isinstance(d.source, Node) else d.at(point, grains) for d in axis)
        terms = (wide(value) * digit.weight for value, digit in zip(values, axis, strict=True))
        return sum(terms, constant(0, "i64"))

    def _locate(self, vectors: Vectors, block: Block, element: Element) -> tuple[Tensor, Index, Value]:
        """A tensor and an index that give an element or its vector, and whether that is within the limits."""
        access, tensor = vectors.access, vectors.access.tensor
        lead, distance = block.after or (block, None)
        pitch = None if distance is None else access.pitch
        point = Point(block if pitch is None else lead, element.offsets)
        index, within = (
            [self._position(axis, point, vectors.grains) for axis in access.index],
            as_value(1, "i1"),
        )
        for axis, limit in access.limits.items():
            within &= index[axis].compare("ult", limit)
        if vectors.width > 1:
            strides = (wide(1) if axis == access.contiguous else s for axis, s in enumerate(tensor.strides))
            tensor = replace(tensor, strides=tuple(strides))
        if pitch is not None and distance is not None:
            tensor, index = replace(tensor, base=tensor.address(index) + pitch * distance), [0] * len(index)
        return tensor, [*index[:-1], index[-1] + element.number] if element.number else index, within

    def _load(self, vectors: Vectors, block: Block, first: Element) -> list[Value]:
        """A vector's words, or a lone element."""
        if (key := (vectors.access, block, first)) in self._loaded:
            return self._loaded[key]
        tensor, index, within = self._locate(vectors, block, first)
        inside = block.inside & within
        if vectors.width == 1:
            loaded = [tensor.read(index, inside)]
        elif vectors.bytes <= 4:
            loaded = [ptx.load_global(tensor.address(index), vectors.bytes, inside)]
        else:
            loaded = ptx.load_global_words(tensor.address(index), vectors.bytes // 4, inside)
        return self._loaded.setdefault(key, loaded)

    def fetch(self, nodes: Iterable[Node], blocks: Sequence[Block]) -> None:
        """Starts every load among these nodes in all the blocks, so that they are in flight together.

        The whole warp calls it. Its barrier, with a branch after it, keeps ptxas from mixing in their uses.
        """
        reads = [node for node in nodes if isinstance(node, Read)]
        for node in sorted(reads, key=lambda each: bool(each.operands)):
            for block in blocks:
                vectors = self._vectors_of(node.access, block)
                for point in block.points():
                    self._load(vectors, block, vectors.holding(Element(point.offsets, node.number))[0])
        if reads and len(blocks) > 1:
            ptx.sync_warp()

    def write(self, writes: Sequence[Write], block: Block, condition: Value) -> None:
        for write in writes:
            vectors = self._vectors_of(write.access, block)
            for vector in vectors:
                first = vector[0]
                if vectors.width == 1 and first.number > 0:
                    continue  # it went with the first of its point's values
                tensor, index, within = self._locate(vectors, block, first)
                wanted = condition & within if write.access.limits else condition
                if vectors.width == 1:
                    tensor.write(
                        index, [self(each, Point(block, first.offsets)) for each in write.values], wanted
                    )
                else:
                    values = [self(write.values[each.number], Point(block, each.offsets)) for each in vector]
                    ptx.store_global(tensor.address(index), vectors.bytes, formats.pack(values), wanted)
