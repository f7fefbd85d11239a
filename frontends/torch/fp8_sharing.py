"""Casts a tensor to fp8 once, however many layers read it, so that their matmuls can share a kernel.

PyTorch merges equal nodes only in a training graph, and there not always with dynamic sizes.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from . import overflow, private
from .aten_matmuls import is_fp8_matmul
from .call import Kind, kind_of
from .graphs import ancestors, is_tensor, tensors, val
from .regions import COMPARED

_PURE = (Kind.VIEW, Kind.POINTWISE, Kind.MOVE, Kind.REDUCTION)


def _is_pure(node: Node) -> bool:
    return kind_of(node) in _PURE and not private.mutates(node)


def share_casts(graph: Graph) -> None:
    """Merges equal nodes among those that make the operands and scales of fp8 matmuls."""
    given = (each for matmul in filter(is_fp8_matmul, graph.nodes) for each in matmul.all_input_nodes)
    making = ancestors(given, lambda node: not _is_pure(node))
    # What is returned must stay a tensor of its own.
    exposed = (each for node in graph.nodes if node.op == "output" for each in node.all_input_nodes)
    making -= ancestors(exposed, lambda node: kind_of(node) is not Kind.VIEW)
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if private.mutates(node):
            break
        if node in making and _is_pure(node) and is_tensor(node):
            arguments = torch.fx.map_arg((node.args, node.kwargs), lambda n: n if tensors(n) else val(n))
            key = node.target, repr(arguments), overflow.rounds(node), node.meta.get(COMPARED, False)
            if (same := first.setdefault(key, node)) is not node:
                node.replace_all_uses_with(same)
                graph.erase_node(node)
