"""Putting a kernel in place of the region of each matmul in a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compiler import print_ir
from . import ops, private, profit
from .aten_matmuls import operands
from .call import Kind, kind_of
from .choosing import Chooser, Left, Settings
from .fp8_saving import remove_ties
from .fp8_sharing import share_casts
from .graphs import Unsupported, listed, location_of, module_of, name_of, take_sizes_from_inputs, tensors, val
from .reporting import Decision, record
from .tile_fusing import fuse_tiles
from .translate import Translation
from .warm_start import Notes

__all__ = ["Settings", "fuse", "fused_decision", "listed"]


def _share_operands(graph: Graph) -> None:
    """Gives matmuls one first operand where theirs are the same views and casts of one value."""
    first: dict[Any, Node] = {}

    def shared(node: Node) -> Node:
        if kind_of(node) is not Kind.VIEW and name_of(node) != "convert_element_type":
            return node
        given = torch.fx.map_arg(
            (node.args, node.kwargs), lambda each: shared(each) if tensors(each) else val(each)
        )
        return first.setdefault((node.target, repr(given)), node)

    for node in graph.nodes:
        if private.mutates(node):
            first.clear()
        elif kind_of(node) is Kind.MATMUL:
            node.replace_input_with(operands(node)[0], shared(operands(node)[0]))


def _decision(label: str, matmul: Node, reason: str) -> Decision:
    batch, *shape = profit.problem(matmul)
    return Decision(label, module_of(matmul), location_of(matmul), (*[batch] * (batch != 1), *shape), reason)


def fused_decision(label: str, matmuls: Sequence[Node], reason: str, translation: Translation) -> Decision:
    return replace(
        _decision(label, matmuls[0], reason), products=len(matmuls), program=print_ir(translation.module)
    )


def _fuse_graph(graph: Graph, label: str, settings: Settings) -> Iterator[tuple[Decision, bool]]:
    """Each decision, and whether it is provisional."""
    matmuls = [each for each in graph.nodes if kind_of(each) is Kind.MATMUL]
    if matmuls:
        take_sizes_from_inputs(graph)
        share_casts(graph)
        _share_operands(graph)
    taken: set[Node] = set()
    for matmul in (each for each in matmuls if each not in taken):
        chooser = Chooser(matmul, settings)
        try:
            choice = chooser.choose()
            region, translation = choice.region, choice.translation
            decision = fused_decision(label, region.matmuls, choice.reason, translation)
            encoded = ops.encode(translation, settings.options)
            ops.replace(region.nodes, region.outputs, translation, encoded, region.padded)
            taken.update(region.matmuls)
        except (Left, Unsupported) as left:
            decision = _decision(label, matmul, str(left))
        record(decision)
        yield decision, chooser.is_provisional


def fuse(module: GraphModule, label: str, settings: Settings) -> Notes:
    """Fuses in a graph and in those of its higher-order ops, and builds the kernels, `flex_gemm`'s too."""
    made, wanted = list[tuple[Decision, bool]](), list[ops.Wanted]()
    for each in module.modules():
        if isinstance(each, GraphModule):
            remove_ties(each.graph)
            made += _fuse_graph(each.graph, label, settings)
            for decision in fuse_tiles(each.graph, label, settings):
                record(decision)
                made.append((decision, False))
            wanted += ops.wanted_by(each.graph)
            each.graph.lint()
            each.recompile()
    ops.build_all(wanted)
    return Notes([decision for decision, _ in made], wanted, any(put_off for _, put_off in made))
