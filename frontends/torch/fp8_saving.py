"""Has the forward pass cast its operands for the backward pass's fp8 matmuls, and keeps those casts.

There such a cast is a GEMM's epilogue, or shares a pass with the forward one. The partitioner would move it
to the backward pass, where it takes kernels of its own, and it obeys `MUST_SAVE` only for what the forward
results need. So until the graph has been partitioned, a *tie* makes the next matmul seem to need the cast.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from . import private
from .aten_matmuls import is_fp8_matmul, operands
from .call import Kind, kind_of
from .graphs import add_call, ancestors, count, is_tensor
from .regions import is_light, viewed

_LIBRARY = torch.library.Library("fgc", "FRAGMENT")
_LIBRARY.define("tie(Tensor value, Tensor[] needed) -> Tensor")
_LIBRARY.impl("tie", lambda value, needed: value.clone(), "CompositeExplicitAutograd")
_TIE = torch.ops.fgc.tie.default


def _is_forward(node: Node) -> bool:
    """Whether the forward pass has it, outside activation checkpointing."""
    return node.meta.get("partitioner_tag") == "is_forward" and "recompute" not in node.meta


def _is_backward(node: Node) -> bool:
    return node.op == "call_function" and node.meta.get("partitioner_tag") != "is_forward"


class _Cast(NamedTuple):
    """An operand of a forward matmul, and the nodes from which it is computed."""

    matmul: Node
    elements: int
    sources: set[Node]


def _casts_worth_keeping(matmul: Node) -> Iterator[_Cast]:
    """A weight that is larger than the activation is cast again, as FSDP would have to keep it whole."""
    activation, weight = operands(matmul)[:2]
    for each in (activation, weight):
        if count(each) <= count(activation):
            yield _Cast(matmul, count(each), ancestors([each], lambda node: not is_light(node)))


def _advance(operand: Node, casts: Sequence[_Cast]) -> None:
    """Moves a cast to the forward pass, if a matmul there has a cast of the same tensor."""
    needed = ancestors([operand], lambda each: not (_is_backward(each) and is_light(each)))
    moved = sorted(each for each in needed if _is_backward(each) and is_light(each))
    if not moved or any(kind_of(each) is Kind.RANDOM for each in moved):
        return
    given = needed.difference(moved)
    sources = {viewed(each) for each in given if is_tensor(each)}
    alike = (each.matmul for each in casts if each.elements == count(operand) and sources <= each.sources)
    if not sources or (matmul := next(alike, None)) is None:
        return
    views = ancestors(given, lambda each: each < matmul or kind_of(each) is not Kind.VIEW)
    late = sorted(each for each in views if matmul < each)
    if all(kind_of(each) is Kind.VIEW for each in late):
        for node in (*late, *moved):
            matmul.prepend(node)
            node.meta["partitioner_tag"] = "is_forward"


def keep_fp8_operands(graph: Graph) -> None:
    """In a joint graph."""
    matmuls = list(filter(is_fp8_matmul, graph.nodes))
    backward = list(filter(_is_backward, matmuls))
    if backward and not any(map(private.mutates, graph.nodes)):
        casts = [cast for each in filter(_is_forward, matmuls) for cast in _casts_worth_keeping(each)]
        for operand in [viewed(node) for each in backward for node in operands(each)]:
            _advance(operand, casts)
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
