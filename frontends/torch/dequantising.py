"""The nodes that compute a matmul's weight from fewer bytes, and so could be its prologue."""

from dataclasses import replace

from torch.fx import Node

from .aten_matmuls import operands
from .call import Kind, kind_of
from .graphs import ancestors, name_of, nbytes, tensors
from .regions import COMPARED, Region, is_light, readers

_MOST_READ = 0.75
"""Of the operand's bytes. Weights of 8 bits with their scales take little over half."""


def _is_elementwise(node: Node) -> bool:
    return kind_of(node) in (Kind.VIEW, Kind.POINTWISE, Kind.MOVE) and not node.meta.get(COMPARED)


def _sources(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if tensors(each)]


def _is_constant(node: Node) -> bool:
    """Layers share such values, as they do a table of shifts."""
    return all(
        _is_elementwise(each) or not tensors(each)
        for each in ancestors([node], lambda each: not (tensors(each) and is_light(each)))
    )


def prologue_of(matmul: Node) -> tuple[set[Node], set[Node]] | None:
    """The nodes that compute the second operand, or else the first, and the tensors that they read."""
    for operand in reversed(operands(matmul)):
        computed, read, waiting = set[Node](), set[Node](), {operand}
        while waiting:
            waiting.remove(node := max(waiting))
            is_private = all(each is matmul or each in computed for each in readers(node))
            is_free = kind_of(node) is Kind.VIEW or name_of(node) == "getitem"
            if _is_elementwise(node) and (is_free or is_private or _is_constant(node)):
                computed.add(node)
                waiting.update(_sources(node))
            else:
                read.add(node)
        works = any(kind_of(each) is not Kind.VIEW for each in computed)
        if works and 0 < sum(map(nbytes, read)) <= _MOST_READ * nbytes(operand):
            return computed, read
    return None


def with_prologues(region: Region) -> Region | None:
    """None unless each matmul has one."""
    found = [each for each in map(prologue_of, region.matmuls) if each]
    if len(found) < len(region.matmuls):
        return None
    prologue, packed = (frozenset[Node]().union(*each) for each in zip(*found, strict=True))
    return replace(region, prologue=prologue, packed=packed)
