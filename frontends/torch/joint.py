"""What must be noted while the forward and backward passes are one graph, before Inductor changes it."""

import torch
from torch.fx import Graph

from . import overflow, private
from .call import Kind, kind_of
from .fp8_saving import keep_fp8_operands
from .graphs import add_call, ancestors, aten, name_of, val
from .regions import COMPARED, comparisons_with, is_light


def _keep_casts(graph: Graph) -> None:
    """Inductor merges a cast with the next. A multiplication by 1 between them keeps a rounding."""
    follows = {each for each in graph.nodes if kind_of(each) is Kind.MATMUL}
    for node in graph.nodes:
        if is_light(node) and not follows.isdisjoint(node.all_input_nodes):
            follows.add(node)
            is_cast = name_of(node) == "convert_element_type"
            is_kept = is_cast and (
                private.is_written_cast(node) or overflow.is_watched(node, val(node).dtype)
            )
            if is_kept and val(node).dtype in (torch.bfloat16, torch.float16):
                for user in [each for each in node.users if each.target is node.target]:
                    user.replace_input_with(node, add_call(user, aten.mul.Tensor, node, 1))
                    follows.update(user.all_input_nodes)


def _mark_compared(graph: Graph) -> None:
    """A value that is searched for its own maximum must have the same bits wherever it is computed."""
    comparisons = [each for node in graph.nodes for each in comparisons_with(node)]
    for node in filter(is_light, ancestors(comparisons, lambda each: not is_light(each))):
        node.meta[COMPARED] = kind_of(node) is not Kind.VIEW


def _keep_overflows(graph: Graph) -> None:
    """A guard may end up on either side of a kernel's edge, so Inductor must round what it watches too."""
    overflow.mark(graph)
    for node in filter(overflow.rounds, graph.nodes):
        private.round_in_inductor(node)
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        x, factor = node.args
        if factor == 0 and overflow.is_watched(node, torch.float16) and val(x).dtype == val(node).dtype:
            node.target, node.args = aten.sub.Tensor, (x, x)  # Inductor takes `inf * 0` to be 0


def prepare(graph: Graph) -> None:
    _keep_overflows(graph)
    _keep_casts(graph)
    _mark_compared(graph)
    keep_fp8_operands(graph)
