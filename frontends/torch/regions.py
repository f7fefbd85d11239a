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

from ...dialects.epi.gemm import MOST_ADDENDS
from ...passes.graph import reachable
from ...passes.schedule.joining import MOST_JOINED
from . import private
from .aten_matmuls import operands, scaled_fp8_matmul
from .call import Kind, kind_of
from .graphs import (
    ancestors,
    arguments,
    count,
    is_aligned,
    is_tensor,
    listed,
    name_of,
    nbytes,
    tensors,
    val,
)
from .padding import can_be_padded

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
    NOTHING = 0
    POINTWISE = 1
    REDUCED = 2  # also reductions, and what follows from their results alone
    FED_BACK = 3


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


def readers(node: Node, ends: Collection[Node] = ()) -> Iterator[Node]:
    """The nodes that read a value, directly or through views other than `ends`."""
    for user in node.users:
        yield from readers(user, ends) if kind_of(user) is Kind.VIEW and user not in ends else [user]


def light_followers(node: Node) -> set[Node]:
    """The node, and those that follow from it through light nodes alone."""
    return reachable([node], lambda each: filter(is_light, each.users))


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


def _passes_terms_on(node: Node) -> bool:
    """Whether a node can be an inner part of a sum of matmuls."""
    name = name_of(node)
    if name == "mul":
        return not is_tensor(node.args[1]) or scaled_fp8_matmul(node) is not None
    return name in ("add", "sub", "view", "reshape", "_unsafe_view", *_CASTS)


def _parts(node: Node, chain: Collection[Node]) -> list[Node]:
    """The views through which alone a value leaves a chain, if they have at most half of its elements."""

    def is_cut(view: Node) -> bool:
        return is_tensor(view) and count(view) < count(node)

    def views_of(value: Node) -> list[Node]:
        return [] if is_cut(value) else [n for n in value.users if n in chain and kind_of(n) is Kind.VIEW]

    cuts = set(filter(is_cut, reachable([node], views_of)))
    leaving = [each for each in cuts if any(user not in chain for user in readers(each))]
    is_read_whole = any(each not in chain for each in readers(node, cuts))
    minds_strides = any(name_of(user).startswith("as_strided") for each in leaving for user in readers(each))
    return [] if is_read_whole or minds_strides or 2 * sum(map(count, leaving)) > count(node) else leaving


@dataclass(frozen=True)
class Region:
    """`chain` has the matmuls and what follows from them. `sides` only feed it, and are computed again.

    `parts` are views in the chain that are stored in place of the whole, as V is of a joint Q, K and V.
    `prologue` computes operands from the tensors in `packed`.
    """

    matmuls: tuple[Node, ...]
    chain: frozenset[Node]
    sides: frozenset[Node]
    inputs: frozenset[Node]
    parts: frozenset[Node]
    prologue: frozenset[Node] = frozenset()
    packed: frozenset[Node] = frozenset()

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted(self.chain | self.sides | self.prologue)

    @cached_property
    def padded(self) -> list[Node]:
        """The operands that TMA can take once their rows are padded."""
        given = (each for matmul in self.matmuls for each in operands(matmul))
        matrices = dict.fromkeys(each for each in given if each not in self.prologue)
        with private.assuming({}):
            return [each for each in matrices if not is_aligned(val(each)) and can_be_padded(val(each))]

    @property
    def draws(self) -> list[Node]:
        return [each for each in self.epilogue if kind_of(each) is Kind.RANDOM]

    def outside_readers(self, node: Node) -> list[Node]:
        return [each for each in readers(node, self.parts) if each not in self.chain]

    @cached_property
    def outputs(self) -> list[Node]:
        """Other views than `parts` stay outside, where they cost nothing."""
        computed = {each for each in self.chain if kind_of(each) is not Kind.VIEW}
        return [each for each in sorted(computed | self.parts) if self.outside_readers(each)]

    @cached_property
    def epilogue(self) -> list[Node]:
        """The nodes that do work, apart from the matmuls and their prologues."""
        idle, nodes = (Kind.VIEW, Kind.MATMUL), sorted(self.chain | self.sides)
        return [each for each in nodes if kind_of(each) not in idle and name_of(each) != "getitem"]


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

    def is_ready(self, node: Node) -> bool:
        """Whether a value can be had before the matmul with no heavy node moved."""
        if node not in self._ready:
            movable = node.op == "get_attr" or (is_light(node) and self._before_barrier(node))
            self._ready[node] = node < self.matmul or (
                movable and all(map(self.is_ready, node.all_input_nodes))
            )
        return self._ready[node]

    def why_nothing_follows(self) -> str:
        following = sorted(readers(self.matmul))
        for node in filter(is_light, following):
            name = listed([node])
            if kind_of(node) is None:
                return f"fgc cannot compute {name}"
            if node.meta.get(COMPARED):
                return "what follows is compared with its own maximum or minimum, which needs equal bits"
            if not self._before_barrier(node):
                return f"{listed([self._barrier or node])} changes a tensor before the {name} that follows"
            if count(node) > self.size:
                return f"the {name} that follows has {count(node) / max(self.size, 1):.3g} times its elements"
            needed = ancestors([node], lambda each: each < self.matmul or not is_light(each))
            late = (each for each in needed if self.matmul < each and not is_light(each))
            if heavy := sorted(each for each in late if each.op == "call_function"):
                return f"the {name} that follows needs the result of a later {listed(heavy[-1:])}"
        if calls := [each for each in following if each.op == "call_function"]:
            return f"it is read only by {listed(calls)}, which no epilogue can hold"
        return "its result leaves the graph as it is"

    def why_it_ends(self, region: Region) -> str | None:
        """The limit of fgc's, if any, that keeps a region from doing all that Inductor's kernel would."""
        longest = self.chain(region.matmuls, Reach.FED_BACK)
        for node in sorted(longest):
            if kind_of(node) is Kind.REDUCTION:
                group = count(node.all_input_nodes[0]) // max(count(node), 1)
                following = reachable([node], lambda each: each.users if each in longest else ())
                if group > LONGEST_ROW and any(is_light(n) and count(n) > count(node) for n in following):
                    return f"{listed([node])} of {group} elements feeds back, and the limit is {LONGEST_ROW}"
        lacking = (n for each in longest for n in each.users if is_light(n) and tensors(n) and not kind_of(n))
        return next((f"fgc cannot compute {listed([each])}" for each in sorted(lacking)), None)

    def _before_barrier(self, node: Node) -> bool:
        return self._barrier is None or node < self._barrier

    def partners(self) -> list[Node]:
        """This matmul, and the later ones of the same first operand whose epilogues meet its own."""
        found = [self.matmul]
        for other in self._of_same_operand():
            if str(val(operands(other)[1]).shape) == str(val(operands(self.matmul)[1]).shape):
                alone = self.chain(found, Reach.POINTWISE)
                together = self.chain([*found, other], Reach.POINTWISE)
                if together - alone - self.chain([other], Reach.POINTWISE):
                    found.append(other)
        return found

    def siblings(self) -> list[Node]:
        """This matmul, and later ones of the same first operand, as the projections to Q, K and V are."""
        alone = (each for each in self._of_same_operand() if len(Search(each, ()).addends()) == 1)
        return [self.matmul, *alone][:MOST_JOINED]

    def _of_same_operand(self) -> Iterator[Node]:
        first = operands(self.matmul)[0]
        for other in sorted(first.users):
            alike = other.target is self.matmul.target and self.matmul < other and other not in self.banned
            is_ready = (
                alike and self._before_barrier(other) and all(map(self.is_ready, other.all_input_nodes))
            )
            if is_ready and operands(other)[0] is first:
                yield other

    def addends(self) -> list[Node]:
        """This matmul, and the later ones that only a sum with it reads."""
        total = self.matmul
        while len(total.users) == 1 and _passes_terms_on(user := next(iter(total.users))):
            total = user

        def is_term(node: Node) -> bool:
            return not _passes_terms_on(node) or (node is not total and len(node.users) > 1)

        found = [self.matmul]
        for other in sorted(ancestors([total], is_term)):
            is_later = kind_of(other) is Kind.MATMUL and self.matmul < other and len(other.users) == 1
            if is_later and count(other) == self.size and self._can_move_up(other, found):
                found.append(other)
        return found[: MOST_ADDENDS + 1]

    def _can_move_up(self, matmul: Node, group: Collection[Node]) -> bool:
        """The matmuls that give its operands may move with it, as a low-rank adapter's first one must."""
        needed = (n for n in ancestors([matmul], lambda each: each < self.matmul) if not n < self.matmul)
        return all(
            each not in group
            and self._before_barrier(each)
            and (each.op == "get_attr" or is_light(each) or kind_of(each) is Kind.MATMUL)
            for each in needed
        )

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
        if not all(each in groups or self.is_ready(each) for each in node.all_input_nodes):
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
        """Views at the end of the chain are dropped, but for its parts."""
        kept = set(chain)
        parts = frozenset(
            each for node in chain if kind_of(node) is not Kind.VIEW for each in _parts(node, chain)
        )
        for node in sorted(chain, reverse=True):
            if kind_of(node) is Kind.VIEW and kept.isdisjoint(node.users) and node not in parts:
                kept.remove(node)
        needed = {
            each for node in kept for each in node.all_input_nodes if each not in kept and tensors(each)
        }
        matrices = {each for matmul in matmuls for each in operands(matmul)}
        found = [self._side(each) for each in needed - matrices]
        sides, inputs = (frozenset[Node]().union(*(each[i] for each in found)) for i in (0, 1))
        return Region(tuple(matmuls), frozenset(kept), sides - matrices, inputs, parts)

    def with_draws(self, region: Region) -> Region | None:
        """A region that also draws the random numbers which it needs, as for dropout. None if it cannot."""
        drawn = [node for each in region.inputs for node in self._drawing(each)]
        return self.region(region.matmuls, region.chain.union(drawn)) if drawn else None

    def _drawing(self, node: Node) -> list[Node]:
        """The nodes from a draw to this one, if nothing else can come to see other numbers than it does."""
        path = [node]
        while kind_of(path[-1]) is Kind.POINTWISE and len(path[-1].all_input_nodes) == 1:
            path.append(path[-1].all_input_nodes[0])
        if kind_of(path[-1]) is not Kind.RANDOM or any(map(self._is_banned, path)):
            return []
        seed = arguments(path[-1])["seed"]
        if name_of(seed) != "inductor_lookup_seed" or name_of(seeds := seed.args[0]) != "inductor_seeds":
            return []
        # A backward graph that is given the seed would draw again, with Inductor's generator.
        is_private = len(seed.users) == 1 and all(each.op != "output" for each in seeds.users)
        is_read_later = all(user in path or self.matmul < user for each in path for user in each.users)
        return path if is_private and is_read_later and count(path[-1]) == self.size else []


def without(chain: Collection[Node], node: Node) -> frozenset[Node]:
    """A chain that lacks a node and all that follows from it."""
    return frozenset(chain) - reachable([node], lambda each: each.users if each in chain else ())
