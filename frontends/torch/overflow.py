"""Finding the values that must overflow as they do in eager PyTorch.

fgc keeps intermediates in f32, where a value that is infinite in f16 is an ordinary number. A *guard* is a
test or a clamp that may exist to catch such an overflow. All that a guard depends on is *watched*, and is
rounded to its own type after every operator, so that the guard sees what it would in eager.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from .call import Kind, kind_of
from .graphs import ancestors, arguments, descendants, is_tensor, name_of, tensors, val
from .regions import comparisons_with, is_light

_WATCHED = "fgc_watched"
"""In a node's `meta`: the types to which its operands and results are rounded."""

_SHORT_RANGE = frozenset({torch.float16, torch.float8_e4m3fn, torch.float8_e5m2})
_NEAR_THE_END = 1 / 8
"""A limit beyond this share of a type's largest value is taken to be about that type's range."""

_WITH_LIMITS = "lt le gt ge clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin max min".split()  # noqa: SIM905
_KEEP_MAGNITUDE = ("neg", "clone", "_to_copy", "convert_element_type")


def is_watched(node: Node, dtype: torch.dtype) -> bool:
    """Whether a node's operands and results of this type must be rounded."""
    return dtype in node.meta.get(_WATCHED, ())


def rounds(node: Node) -> bool:
    """Whether any of them must."""
    return any(is_watched(node, t.dtype) for each in (node, *node.all_input_nodes) for t in tensors(each))


def _magnitude(operand: Any) -> float | None:
    """That of a number, or of a tensor that is filled with one."""
    while isinstance(operand, Node) and (
        kind_of(operand) is Kind.VIEW or name_of(operand) in _KEEP_MAGNITUDE
    ):
        operand = operand.args[0]
    if isinstance(operand, Node) and name_of(operand) in ("full", "full_like", "new_full", "scalar_tensor"):
        given = arguments(operand)
        operand = given.get("fill_value", given.get("s"))
    return abs(operand) if isinstance(operand, int | float) else None


def _limit(node: Node, from_matmuls: Collection[Node]) -> float:
    """The largest magnitude that a node may test for. It is 0 for one that tests nothing."""
    name = name_of(node)
    if not name or not any(
        is_tensor(each) and val(each).is_floating_point() for each in node.all_input_nodes
    ):
        return 0
    if name in _WITH_LIMITS and kind_of(node) is not Kind.REDUCTION:
        given = [each for each in arguments(node).values() if each is not None]
        unknown = [each for each in given if _magnitude(each) is None]
        if len(unknown) > 1 and not all(each in from_matmuls for each in unknown):
            return math.inf  # a limit that is passed in may be anything
        return max((_magnitude(each) or 0 for each in given), default=0)
    # Any other test, such as `isnan(h)`, `h != h` or `(h - h).any()`, may be for an infinity or a NaN.
    is_test = any(each.dtype == torch.bool for each in tensors(node)) and is_light(node)
    return math.inf if is_test or name == "nan_to_num" else 0


def mark(graph: Graph) -> None:
    """Notes what is watched.

    An overflow of f16 or fp8 is followed through the whole graph. bf16 has all but the last 0.2% of f32's
    range, so its values are watched only from the nearest GEMM, or other value in memory, to the guard.
    """
    from_matmuls = descendants(each for each in graph.nodes if kind_of(each) is Kind.MATMUL)
    searches = {each for node in graph.nodes for each in comparisons_with(node)}
    limits = {node: _limit(node, from_matmuls) for node in graph.nodes if node not in searches}
    for widest, dtypes, stop in (
        (torch.float16, _SHORT_RANGE, lambda node: not tensors(node)),
        (torch.bfloat16, {torch.bfloat16}, lambda node: not (tensors(node) and is_light(node))),
    ):
        guards = (node for node, limit in limits.items() if limit >= _NEAR_THE_END * torch.finfo(widest).max)
        for node in ancestors(guards, stop):
            node.meta[_WATCHED] = frozenset(dtypes).union(node.meta.get(_WATCHED, ()))
