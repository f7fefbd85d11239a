"""The parts of a graph that could run with a GEMM.

A node is *light* if Inductor would fuse it with its neighbours. A heavy node reads and writes memory.
"""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch.fx import Node

from ...passes.graph import reachable
from . import private
from .aten_matmuls import operands
from .call import Kind, kind_of
from .graphs import count, is_aligned, is_tensor, name_of, nbytes, tensors, val

LONGEST_ROW = 2048
"""The most elements that a cluster reduces and feeds back."""

COMPARED = "fgc_compared"
"""In a node's `meta`: it must stay with Inductor, because a test for equality depends on its bits."""

_FUSED_BY_INDUCTOR = {
    "constant_pad_nd",
    "inductor_seeds",
    "inductor_lookup_seed",
    "inductor_random",
    "inductor_randint",
}
_CASTS = ("convert_element_type", "_to_copy")
_DEEPEST_SIDE = 32
_MOST_SIDE_INPUTS = 3


class Reach(IntEnum):
    POINTWISE = 0
    REDUCED = 1  # also reductions, and what follows from their results alone
    FED_BACK = 2


def is_light(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if not tensors(node):
        return isinstance(val(node), torch.SymInt | torch.SymFloat) and not any(
            map(is_tensor, () if name_of(node) == "sym_size" else node.all_input_nodes)
        )
    if node.target is operator.getitem:
        return is_light(node.all_input_nodes[0])
    tags = getattr(node.target, "tags", ())
    if private.mutates(node) or torch.Tag.nondeterministic_seeded in tags:
        return name_of(node) in _FUSED_BY_INDUCTOR
    return (
        kind_of(node) not in (None, Kind.MATMUL, Kind.SCATTER)
        or torch.Tag.pointwise in tags
        or name_of(node) in _FUSED_BY_INDUCTOR
    )


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read a value, directly or through views."""
    for user in node.users:
        yield from readers(user) if kind_of(user) is Kind.VIEW else [user]


def comparisons_with(node: Node) -> list[Node]:
    """For a maximum or minimum, the tests that find where it is, as its gradient does."""
    if kind_of(node) is not Kind.REDUCTION or name_of(node) not in ("amax", "amin", "max", "min"):
        return []
    return [each for each in readers(node) if name_of(each) == "eq"]


def is_stored(node: Node) -> bool:
    """Whether Inductor would have the value in memory in any case."""
    return not is_light(node) or kind_of(node) is Kind.REDUCTION or not all(map(is_light, readers(node)))


def viewed(node: Node) -> Node:
    while kind_of(node) is Kind.VIEW:
        node = node.all_input_nodes[0]
    return node


@dataclass(frozen=True)
class Region:
    """`chain` has the matmuls and what follows from them. `sides` only feed it, and are computed again."""

    matmuls: tuple[Node, ...]
    chain: frozenset[Node]
    sides: frozenset[Node]
    inputs: frozenset[Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted(self.chain | self.sides)

    def outside_readers(self, node: Node) -> list[Node]:
        return [each for each in readers(node) if each not in self.chain]

    @cached_property
    def outputs(self) -> list[Node]:
        """Views stay outside, where they cost nothing."""
        computed = (each for each in self.nodes if each in self.chain and kind_of(each) is not Kind.VIEW)
        return [each for each in computed if self.outside_readers(each)]

    @cached_property
    def epilogue(self) -> list[Node]:
        """The nodes that do work, apart from the matmuls."""
        idle = (Kind.VIEW, Kind.MATMUL)
        return [each for each in self.nodes if kind_of(each) not in idle and name_of(each) != "getitem"]


class Search:
    """Grows regions from one matmul. `banned` nodes stay outside."""

    def __init__(self, matmul: Node, banned: Collection[Node]) -> None:
        self.matmul, self.banned, self.size = matmul, banned, count(matmul)
        self._ready: dict[Node, bool] = {}
        self._sides: dict[Node, tuple[frozenset[Node], frozenset[Node]]] = {}
        self._barrier = next(filter(private.mutates, self._later()), None)

    def _later(self) -> Iterator[Node]:
        node = self.matmul.next
        while node.op != "output":
            yield node
            node = node.next

    def _is_banned(self, node: Node) -> bool:
        return node in self.banned or node.meta.get(COMPARED, False)

    def is_large(self, node: Node) -> bool:
        return count(node) * 8 >= self.size

    def _is_ready(self, node: Node) -> bool:
        """Whether a value can be had before the matmul with no heavy node moved."""
        if node not in self._ready:
            movable = node.op == "get_attr" or (is_light(node) and self._before_barrier(node))
            self._ready[node] = node < self.matmul or (
                movable and all(map(self._is_ready, node.all_input_nodes))
            )
        return self._ready[node]

    def why_nothing_follows(self) -> str:
        for node in sorted(filter(is_light, readers(self.matmul))):
            name = name_of(node) or node.name
            if kind_of(node) is None:
                return f"fgc cannot compute {name}"
            if node.meta.get(COMPARED):
                return "what follows is compared with its own maximum or minimum, which needs equal bits"
            if count(node) > self.size:
                return f"the {name} that follows is larger than the matmul"
            return f"the {name} that follows needs a later result"
        return "nothing that could be fused follows it"

    def _before_barrier(self, node: Node) -> bool:
        return self._barrier is None or node < self._barrier

    def partners(self) -> list[Node]:
        """The later matmuls of the same first operand whose epilogues meet this one's."""
        first, second = operands(self.matmul)
        found: list[Node] = []
        for other in sorted(first.users):
            alike = other.target is self.matmul.target and self.matmul < other and other not in self.banned
            if not (alike and operands(other)[0] is first and self._before_barrier(other)):
                continue
            same_shape = str(val(operands(other)[1]).shape) == str(val(second).shape)
            if same_shape and all(map(self._is_ready, other.all_input_nodes)):
                alone = self.chain([self.matmul, *found], Reach.POINTWISE)
                together = self.chain([self.matmul, *found, other], Reach.POINTWISE)
                if together - alone - self.chain([other], Reach.POINTWISE):
                    found.append(other)
        return found

    def chain(self, matmuls: Collection[Node], reach: Reach) -> frozenset[Node]:
        """All that can follow these matmuls."""
        groups = dict.fromkeys(matmuls, 1)  # for each node, how many elements a reduction made into one
        waiting = {user for each in matmuls for user in each.users}
        while waiting:
            waiting.remove(node := min(waiting))
            if (group := self._group(node, groups, reach)) is not None:
                groups[node] = group
                waiting.update(node.users)
        return frozenset(groups)

    def _group(self, node: Node, groups: dict[Node, int], reach: Reach) -> int | None:
        """None if the node cannot join."""
        kind, own = kind_of(node), [each for each in node.all_input_nodes if each in groups]
        if (
            node in groups
            or kind in (None, Kind.MATMUL, Kind.SCATTER)
            or self._is_banned(node)
            or not self._before_barrier(node)
        ):
            return None
        if not all(each in groups or self._is_ready(each) for each in node.all_input_nodes):
            return None
        largest = max(map(count, own))
        if kind is Kind.REDUCTION:
            merged = max(groups[each] for each in own) * max(largest // max(count(node), 1), 2)
            return merged if reach >= Reach.REDUCED else None
        if kind is not Kind.MOVE and count(node) > max(largest, self.size):
            return None
        widened = [groups[each] for each in own if groups[each] > 1 and count(each) < count(node)]
        if widened and kind is not Kind.MOVE:
            return 1 if reach >= Reach.FED_BACK and max(widened) <= LONGEST_ROW else None
        return min(groups[each] for each in own)

    def _side(self, node: Node, depth: int = 0) -> tuple[frozenset[Node], frozenset[Node]]:
        """For a value that the chain needs: the nodes to compute again, and the inputs that those read."""
        if node not in self._sides:
            self._sides[node] = frozenset(), frozenset([node])
            if depth < _DEEPEST_SIDE and self._is_worth_computing(node):
                parts = [self._side(each, depth + 1) for each in node.all_input_nodes if tensors(each)]
                inputs = frozenset().union(*(each for _, each in parts))
                large = [each for each in inputs if self.is_large(each)]
                fewer_bytes = sum(map(nbytes, large)) <= max(_MOST_SIDE_INPUTS * nbytes(node), self.size)
                cheap = (
                    len(large) <= _MOST_SIDE_INPUTS and fewer_bytes and all(is_aligned(val(n)) for n in large)
                )
                if cheap or kind_of(node) is Kind.VIEW:
                    self._sides[node] = frozenset([node]).union(*(each for each, _ in parts)), inputs
        return self._sides[node]

    def _is_worth_computing(self, node: Node) -> bool:
        kind, sources = kind_of(node), [each for each in node.all_input_nodes if tensors(each)]
        if self._is_banned(node) or kind not in (Kind.VIEW, Kind.POINTWISE, Kind.MOVE):
            return False
        if kind is Kind.VIEW or not sources:
            return True
        if is_stored(node) or name_of(node) == "getitem":
            return False
        return self.is_large(node) or (name_of(node) in _CASTS and not is_light(viewed(sources[0])))

    def region(self, matmuls: Collection[Node], chain: Collection[Node]) -> Region:
        """Views at the end of the chain are dropped."""
        kept = set(chain)
        for node in sorted(chain, reverse=True):
            if kind_of(node) is Kind.VIEW and kept.isdisjoint(node.users):
                kept.remove(node)
        needed = {
            each for node in kept for each in node.all_input_nodes if each not in kept and tensors(each)
        }
        matrices = {each for matmul in matmuls for each in operands(matmul)}
        parts = [self._side(each) for each in needed - matrices]
        sides, inputs = (frozenset[Node]().union(*(part[i] for part in parts)) for i in (0, 1))
        return Region(tuple(matmuls), frozenset(kept), sides - matrices, inputs)


def without(chain: Collection[Node], node: Node) -> frozenset[Node]:
    """A chain that lacks a node and all that follows from it."""
    return frozenset(chain) - reachable([node], lambda each: each.users if each in chain else ())
