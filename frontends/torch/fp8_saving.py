"""Keeps for the backward pass the fp8 operands that the forward pass has made for it.

In the forward pass such a cast can be a GEMM's epilogue. The partitioner would move it to the backward pass,
where it takes a kernel of its own, and it obeys `MUST_SAVE` only for what the forward results need. So until
the graph has been partitioned, a *tie* makes the next matmul seem to need the cast.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .aten_matmuls import is_fp8_matmul, operands
from .graphs import add_call
from .regions import is_light, viewed

_LIBRARY = torch.library.Library("fgc", "FRAGMENT")
_LIBRARY.define("tie(Tensor value, Tensor[] needed) -> Tensor")
_LIBRARY.impl("tie", lambda value, needed: value.clone(), "CompositeExplicitAutograd")
_TIE = torch.ops.fgc.tie.default


def _is_forward(node: Node) -> bool:
    """Whether the forward pass has it, outside activation checkpointing."""
    return node.meta.get("partitioner_tag") == "is_forward" and "recompute" not in node.meta


def keep_fp8_operands(graph: Graph) -> None:
    """In a joint graph."""
    matmuls = list(filter(is_fp8_matmul, graph.nodes))
    backward = (each for each in matmuls if each.meta.get("partitioner_tag") != "is_forward")
    read = {viewed(node) for each in backward for node in each.all_input_nodes}
    kept = sorted(each for each in read if _is_forward(each) and is_light(each))
    for matmul in filter(_is_forward, matmuls):
        earlier, kept = [each for each in kept if each < matmul], [each for each in kept if matmul < each]
        for node in earlier:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if earlier:
            first = operands(matmul)[0]
            matmul.replace_input_with(first, add_call(matmul, _TIE, first, earlier))


def remove_ties(graph: Graph) -> None:
    for tie in graph.find_nodes(op="call_function", target=_TIE):
        tie.replace_all_uses_with(tie.all_input_nodes[0])
        graph.erase_node(tie)
