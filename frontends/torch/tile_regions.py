"""The parts of a graph that follow no matmul, but run along both axes of a matrix.

Inductor's kernels run along one axis. So it reads such a matrix again for each reduction across its rows, and
for what it writes transposed. A tile kernel reads it once.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from ...backends.tile_schedule import TileSchedule
from ...passes.graph import reachable
from . import private
from .call import Kind, kind_of
from .graphs import ancestors, arguments, count, examples, is_tensor, memory_order, name_of, nbytes, val
from .regions import COMPARED, is_light, is_stored, light_followers, readers

_TILE = TileSchedule.tile_m
_DEEPEST = 48
_MOST_BYTES = 4
"""What a pass may read for each element. With more, an SM has registers for only one CTA."""


def _axes(node: Node) -> list[int]:
    """Those with more than one element, from the slowest in memory to the fastest."""
    sizes = examples(val(node).shape)
    return [axis for axis in memory_order(val(node)) if sizes[axis] > 1]


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _is_reduction(node: Node) -> bool:
    return kind_of(node) is Kind.REDUCTION and is_tensor(node)


def _reduced_axes(node: Node) -> list[int]:
    given, axes = arguments(node).get("dim"), _axes(_source(node))
    listed = [given] if isinstance(given, int) else given
    return [axis for axis in axes if not listed or axis in (n % val(_source(node)).dim() for n in listed)]


def _fits_a_tile(reduction: Node) -> bool:
    sizes = [private.settled(val(_source(reduction)).shape[axis]) for axis in _reduced_axes(reduction)]
    return len(sizes) <= 2 and all(isinstance(size, int) and _TILE % size == 0 for size in sizes)


def _copies(node: Node) -> bool:
    """Whether it lays the elements of one tensor out in another order."""
    is_unary = kind_of(node) is Kind.POINTWISE and len(node.all_input_nodes) == 1 and is_tensor(_source(node))
    return is_unary and count(node) == count(_source(node)) and _axes(node) != _axes(_source(node))


def transposes(node: Node) -> bool:
    return _copies(node) and _axes(node)[-1] != _axes(_source(node))[-1]


def _row_axis(node: Node) -> int | None:
    """The axis of its operand, other than the contiguous one, along which a node transposes or reduces."""
    if transposes(node):
        return _axes(node)[-1]
    if not _is_reduction(node):
        return None
    axes, reduced = _axes(_source(node)), _reduced_axes(node)
    after_the_last_kept = len(axes) - next(
        (i for i, n in enumerate(axes[::-1]) if n not in reduced), len(axes)
    )
    return next((axis for axis in reversed(axes[:after_the_last_kept]) if axis in reduced), None)


def crosses_rows(node: Node) -> bool:
    return _row_axis(node) is not None


def ends_a_pass(node: Node) -> bool:
    """Whether it is a reduction that is complete only when every tile is."""
    return _is_reduction(node) and not _fits_a_tile(node)


class _Cone(NamedTuple):
    """The nodes that compute a value, and the full-size tensors that they read."""

    nodes: frozenset[Node] = frozenset()
    matrices: frozenset[Node] = frozenset()


@dataclass(frozen=True)
class TileRegion:
    """`cones` has what each output needs. All the `matrices` have rows of `columns` elements in memory."""

    cones: dict[Node, frozenset[Node]]
    matrices: frozenset[Node]
    columns: private.Size

    @cached_property
    def outputs(self) -> list[Node]:
        return sorted(self.cones)

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted(frozenset[Node]().union(*self.cones.values()))

    @property
    def shape(self) -> tuple[int, int]:
        (columns,) = examples([self.columns])
        return count(min(self.matrices)) // columns, columns


class TileSearch:
    """Grows a region around a node that `crosses_rows`. `banned` nodes stay outside."""

    def __init__(self, seed: Node, banned: Collection[Node], barriers: Collection[Node]) -> None:
        """`barriers` are the graph's nodes that change a tensor."""
        self.seed, self.banned, self.barriers, self.size = seed, banned, barriers, count(_source(seed))
        self._cones: dict[Node, _Cone] = {}

    def _can_compute(self, node: Node) -> bool:
        if node in self.banned or node.meta.get(COMPARED) or not (is_tensor(node) and is_light(node)):
            return False
        if name_of(node) == "getitem" or count(node) > self.size:
            return False
        match kind_of(node):
            case Kind.VIEW:
                return is_tensor(_source(node)) and count(_source(node)) <= count(node)
            case Kind.POINTWISE:
                return transposes(node) or not _copies(node)
            case Kind.REDUCTION:
                return count(_source(node)) == self.size
            case _:
                return False

    def _computed(self, node: Node, depth: int = 0) -> _Cone:
        parts = [self._cone(each, depth + 1) for each in node.all_input_nodes if is_tensor(each)]
        nodes, matrices = (frozenset[Node]().union(*(each[i] for each in parts)) for i in (0, 1))
        return _Cone(nodes | {node}, matrices)

    def _cone(self, node: Node, depth: int = 0) -> _Cone:
        """For a value that another needs. It has no nodes if the value had better come from memory."""
        if node not in self._cones:
            is_full = count(node) == self.size
            self._cones[node] = _Cone(matrices=frozenset([node] * is_full))
            if depth < _DEEPEST and self._can_compute(node) and not ends_a_pass(node):
                cone = self._computed(node, depth)
                is_cheap = sum(map(nbytes, cone.matrices)) <= _MOST_BYTES * self.size
                is_cheap &= len(cone.matrices) < 2 or not is_stored(node)
                if kind_of(node) is Kind.VIEW or (is_cheap and (is_full or cone.matrices)):
                    self._cones[node] = cone
        return self._cones[node]

    def _following(self, matrices: frozenset[Node]) -> set[Node]:
        """The nodes that need these matrices and no others."""

        def users(node: Node) -> Iterator[Node]:
            for user in node.users if node in matrices or self._cone(node).nodes else ():
                if self._can_compute(user) and self._computed(user).matrices <= matrices:
                    yield user

        return reachable(matrices, users) - matrices

    def _candidates(self, matrices: frozenset[Node]) -> Iterator[Node]:
        """The outputs to try. A pass either writes what it computes, or only makes long reductions."""
        following = self._following(matrices)
        for node in sorted(following):
            if ends_a_pass(self.seed):
                followers = light_followers(node)
                stays_in_a_row = not crosses_rows(node) and max(map(count, followers)) >= self.size
                # Inductor applies such a result in the kernel that finds it.
                if ends_a_pass(node) and not stays_in_a_row and self._computed(node).matrices == matrices:
                    yield node
            elif kind_of(node) is not Kind.VIEW and not ends_a_pass(node):
                outside = [each for each in readers(node) if each not in following or ends_a_pass(each)]
                is_reduced = any(map(_is_reduction, self._computed(node).nodes))
                if any(is_reduced or not is_light(each) for each in outside):
                    yield node

    def _can_run_together(self, cones: dict[Node, frozenset[Node]]) -> bool:
        """In the place of the first output, with no heavy node moved."""
        first, nodes = min(cones), frozenset[Node]().union(*cones.values())
        if any(min(nodes) < each < max(nodes) for each in self.barriers):
            return False
        inputs = {each for node in nodes for each in node.all_input_nodes} - nodes
        moved = (each for each in ancestors(inputs, lambda each: each < first) if not each < first)
        return all(each not in cones and (each.op == "get_attr" or is_light(each)) for each in moved)

    def region(self) -> TileRegion | None:
        if not self._can_compute(self.seed) or not (matrices := self._computed(self.seed).matrices):
            return None
        found = {each: self._computed(each).nodes for each in self._candidates(matrices)}
        cones: dict[Node, frozenset[Node]] = {}
        for output in sorted(found, key=lambda each: self.seed not in found[each]):
            if (cones or self.seed in found[output]) and self._can_run_together(
                cones | {output: found[output]}
            ):
                cones[output] = found[output]
        source, axes = val(_source(self.seed)), _axes(_source(self.seed))
        row = axes[axes.index(_row_axis(self.seed) or 0) + 1 :]
        return TileRegion(cones, matrices, math.prod(source.shape[axis] for axis in row)) if cones else None
