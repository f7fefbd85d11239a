"""What follows from a reduction's result alone, as a block's scale does from its maximum.

Where groups meet in shared memory, one thread finishes each. It can then compute and store such values, in
place of every thread that holds part of the group.
"""

from collections.abc import Sequence

from ..core.dsl import Value, constant, when
from ..core.graph import Apply, KernelGraph, Node, Store
from .reductions import Reduction

_MANY_GROUPS = 8
"""With fewer in each thread, the others would only wait longer for the one that finishes a group."""


class Followers:
    """The finishing thread computes the `nodes` and makes the `stores`.

    If the rest of the epilogue needs just one of those values, and it has the result's type, the reduction's
    table holds it in place of the result. That one is `kept`.
    """

    def __init__(self, graph: KernelGraph, reduction: Reduction, stores: Sequence[Store]) -> None:
        """`stores` are those with an element for each group."""
        self.root, self.nodes = reduction.node, list[Apply]()
        self.stores, self.kept = list[Store](), None
        if not reduction.in_shared_memory:
            return
        known: set[Node] = {self.root}  # which takes in constants too
        following: set[Node] = {self.root}
        for node in graph.nodes if reduction.groups_in_a_thread >= _MANY_GROUPS else ():
            if isinstance(node, Apply) and known.issuperset(node.operands):
                known.add(node)
                self.nodes.append(node)
                if following.intersection(node.operands):
                    following.add(node)
        self.stores = [each for each in stores if _is_one_element(each) and each.values[0] in following]
        needed = {each for node in graph.nodes if node not in known for each in node.operands}
        needed.update(each for s in graph.stores if s not in self.stores for each in s.values + s.computed)
        needed.update(each for t in graph.transfers for each in (*t.values, t.position) if each)
        needed &= following
        if len(needed) == 1 and self.root not in needed and self._has_results_type(*needed):
            (self.kept,) = needed

    def _has_results_type(self, node: Node) -> bool:
        """Only tracing tells a node's type. In a dead branch, that leaves no code."""
        with when(constant(0, "i1")):
            element = self.values(constant(0, self.root.element))[node].element
        return element == self.root.element

    def values(self, result: Value) -> dict[Node, Value]:
        values: dict[Node, Value] = {self.root: result}
        for node in self.nodes:
            values[node] = node.function(*map(values.__getitem__, node.operands))
        return values


def _is_one_element(store: Store) -> bool:
    """Whether it needs just one value. A 4-bit one would share its byte with another group's."""
    return len(store.values + store.computed) == 1 and not store.tensor.packed
