"""Choosing the region of each matmul in a graph, and putting a kernel in its place."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compiler import CompileError, parse, print_ir
from ...compiler.driver.lowering import scheduled
from ...compiler.syntax.parser import epi_function
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import Position, position_of
from ...dialects.core.dims import Dim, product
from ...dialects.core.types import type_of
from ...passes.fusion.partition_kernels import first_boundary
from . import ops, private, profit
from .aten_matmuls import operands
from .call import Kind, kind_of
from .devices import why_no_estimates
from .graphs import (
    Unsupported,
    count,
    module_of,
    name_of,
    source_of,
    take_sizes_from_inputs,
    tensors,
    val,
)
from .regions import Reach, Region, Search, without
from .reporting import Decision, record
from .translate import Translation, as_region


@dataclass(frozen=True)
class Settings:
    """The backend's options."""

    fast_math: bool = False
    tune: bool = False
    interpreter: bool = False
    any_size: bool = False


class _Left(Exception):
    """Why a matmul stays with Inductor."""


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


def _trimmed(search: Search, matmuls: list[Node], reach: Reach, settings: Settings) -> tuple[float, Region]:
    """The longest chain, less each end whose removal gains more."""

    def valued(chain: frozenset[Node]) -> tuple[float, Region]:
        region = search.region(matmuls, chain)
        copies = not settings.any_size and profit.has_copied_tensor(region)
        return -float("inf") if copies else profit.gain(region, not settings.any_size), region

    best = valued(search.chain(matmuls, reach))
    for node in sorted(best[1].chain - set(matmuls), reverse=True):
        if node in best[1].chain and name_of(node) != "getitem":
            shorter = valued(without(best[1].chain, node))
            if shorter[1].epilogue and shorter[0] > best[0]:
                best = shorter
    return best


@functools.lru_cache(256)
def _lowering_objection(
    text: str, sizes: tuple[tuple[str, int], ...], size: int, any_copy_kind: bool
) -> str | None:
    """Why the kernels of a program would be slow, when its matmul has `size` elements."""
    try:
        function = scheduled(parse(text))
    except CompileError as fault:
        return fault.message
    known = dict(sizes)
    known |= {name: Dim.of(each).evaluate(known) for name, each in function.attr("derived").items()}
    for kernel in function.kernels:
        for access in kernel.all(tile.AccessOp):
            large = product(type_of(access.tensor).shape).evaluate(known) * 4 >= size
            if large and isinstance(kernel, tile.RowsOp):
                return "a second kernel would have to read the matmul's whole result"
            reads_tile = isinstance(access, tile.LoadOp) and {"m", "n"} <= set(factors.sources(access.index))
            slow = access.attr("via") != "tma" and isinstance(kernel, tile.GemmOp)
            if slow and (large or reads_tile) and not any_copy_kind:
                return "a tensor would move element by element, and not by TMA"
    return None


def _translated(region: Region, settings: Settings) -> Translation:
    """Raises Unsupported, with no node if none in particular is at fault."""
    nodes = region.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    translation = as_region(nodes, region.outputs, lambda node: Position("", numbers[node], 1))
    try:
        boundary = first_boundary(epi_function(translation.module, None))
    except CompileError as fault:
        raise Unsupported(fault.message) from None
    if boundary:
        op, reason = boundary
        position = position_of(op.location)
        raise Unsupported(f"it would need a second kernel, as {reason}", position and nodes[position.line])
    size = count(region.matmuls[0])
    if reason := _lowering_objection(
        print_ir(translation.module), tuple(translation.sizes.items()), size, settings.any_size
    ):
        raise Unsupported(reason)
    return translation


def listed(nodes: list[Node]) -> str:
    names = dict.fromkeys(
        name_of(each) or str(getattr(each.target, "__name__", each.target)) for each in nodes
    )
    return ", ".join(name.replace("convert_element_type", "cast") for name in names)


def _choose(matmul: Node, settings: Settings) -> tuple[float, Region, Translation]:
    """Raises _Left."""
    if not settings.interpreter and (objection := why_no_estimates(val(matmul).device)):
        raise _Left(objection)
    if any(private.example(size) is None for each in operands(matmul) for size in val(each).shape):
        raise _Left("its sizes depend on data")
    if not settings.any_size and profit.is_too_small(matmul):
        raise _Left("it is too small to gain")
    if not settings.any_size and profit.has_copied_operand(matmul):
        raise _Left("an operand is not laid out for TMA, and would be copied")
    banned: set[Node] = set()
    reaches, obstacle = list(Reach), None
    while reaches:
        search = Search(matmul, banned)
        matmuls = [matmul, *search.partners()]
        chains = {search.chain(matmuls, reach): reach for reach in reversed(reaches)}
        options = [(*_trimmed(search, matmuls, reach, settings), reach) for reach in sorted(chains.values())]
        options = [each for each in options if each[1].chain - set(matmuls) and each[1].outputs]
        if not options:
            break
        gain, region, reach = max(options, key=lambda each: each[0])
        if gain == -float("inf"):
            raise _Left("a result or an input is not laid out for TMA, and would be copied")
        if gain <= (0 if settings.any_size else profit.LEAST_GAIN):
            raise _Left(obstacle or f"fusing {listed(region.epilogue)} would gain too little")
        try:
            return gain, region, _translated(region, settings)
        except Unsupported as fault:
            blamed = fault.node
            if blamed and name_of(blamed) == "getitem":
                blamed = blamed.all_input_nodes[0]
            obstacle = f"at {listed([blamed])}, {fault}" if blamed and blamed is not matmul else str(fault)
            if blamed is matmul:
                break
            if blamed is None or blamed in banned:
                reaches = [each for each in reaches if each < reach]
            else:
                banned.add(blamed)
    raise _Left(obstacle or Search(matmul, ()).why_nothing_follows())


def _decision(label: str, matmul: Node, reason: str) -> Decision:
    position, (batch, *shape) = source_of(matmul), profit.problem(matmul)
    source = f"{os.path.basename(position.file)}:{position.line}" if position else matmul.name
    return Decision(label, module_of(matmul), source, (*[batch] * (batch != 1), *shape), reason)


def fused_decision(label: str, matmuls: Sequence[Node], reason: str, translation: Translation) -> Decision:
    return replace(
        _decision(label, matmuls[0], reason), products=len(matmuls), program=print_ir(translation.module)
    )


def _fuse_graph(graph: Graph, label: str, settings: Settings) -> Iterator[ops.Wanted]:
    matmuls = [each for each in graph.nodes if kind_of(each) is Kind.MATMUL]
    if matmuls:
        take_sizes_from_inputs(graph)
        _share_operands(graph)
    taken: set[Node] = set()
    for matmul in (each for each in matmuls if each not in taken):
        try:
            gain, region, translation = _choose(matmul, settings)
            options = ops.Options(settings.fast_math, settings.tune, {}, settings.interpreter)
            encoded = ops.encode(translation, options)
            reason = f"{listed(region.epilogue)}; it should save {gain:.0f} us"
            decision = fused_decision(label, region.matmuls, reason, translation)
            ops.replace(region.nodes, region.outputs, translation, encoded)
        except (_Left, Unsupported) as left:
            record(_decision(label, matmul, str(left)))
            continue
        record(decision)
        taken.update(region.matmuls)
        yield encoded, translation.sizes, val(matmul).device


def fuse(module: GraphModule, label: str, settings: Settings) -> None:
    """Fuses in a graph and in those of its higher-order ops, and builds the kernels."""
    programs = []
    for each in module.modules():
        if isinstance(each, GraphModule):
            programs += _fuse_graph(each.graph, label, settings)
            each.graph.lint()
            each.recompile()
    ops.build_all(programs)
