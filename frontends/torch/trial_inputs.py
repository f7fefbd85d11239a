"""Made-up inputs on which a part of a graph can be timed. Its offsets and indices are valid."""

import math
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from .aten_matmuls import operands
from .call import PACKED, Kind, kind_of
from .graphs import Unsupported, arguments, examples, name_of, val

_GROUP_ALIGNMENT = 16
_MODERATE_BYTES = (120, 128)
"""Finite and moderate, both as a pair of fp4 values and as a scale in e8m0."""


def indices(node: Node) -> Iterator[tuple[Node, int]]:
    """A node's operands that hold positions, each with the length of its axis."""
    name = name_of(node)
    if name not in ("embedding", "index", "index_select", "gather", "scatter", "scatter_add"):
        return
    given, sizes = arguments(node), examples(val(node.args[0]).shape) or [1]
    if name == "index":
        yield from ((each, size) for each, size in zip(given["indices"], sizes, strict=False) if each)
    else:
        yield given.get("index") or given["indices"], sizes[given.get("dim", 0)]


def _input_behind(node: Node) -> Node:
    while kind_of(node) is Kind.VIEW or name_of(node) == "convert_element_type":
        node = node.all_input_nodes[0]
    if node.op != "placeholder":
        raise Unsupported("it computes positions, for which no valid inputs are known")
    return node


class Inputs:
    """Raises Unsupported. Sizes are read when tensors are made, and so may be assumed ones."""

    def __init__(self, graph: Graph) -> None:
        self._tensors = [
            each for each in graph.find_nodes(op="placeholder") if isinstance(val(each), torch.Tensor)
        ]
        self._indexing = [(_input_behind(each), node) for node in graph.nodes for each, _ in indices(node)]
        self._matmuls = [each for each in graph.nodes if kind_of(each) is Kind.MATMUL]
        offsets = ((arguments(each).get("offs"), each) for each in self._matmuls)
        self._offsets = {_input_behind(given): matmul for given, matmul in offsets if given}

    def layouts(self) -> list[tuple[list[int], list[int], torch.dtype]]:
        return [(examples(t.shape), examples(t.stride()), t.dtype) for t in map(val, self._tensors)]

    def made(self) -> list[torch.Tensor]:
        """It draws from generators of its own."""
        devices = {val(each).device for each in self._tensors}
        generators = {each: torch.Generator(each).manual_seed(0) for each in devices}
        made = []
        for node, (shape, strides, _) in zip(self._tensors, self.layouts(), strict=True):
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            values = self._values(node, max(span, 1), generators[val(node).device])
            made.append(values.as_strided(shape, strides))
        return made

    def _values(self, node: Node, count: int, generator: torch.Generator) -> torch.Tensor:
        dtype, device = val(node).dtype, val(node).device

        def integers(low: int, high: int, held: torch.dtype) -> torch.Tensor:
            return torch.randint(low, high, (count,), generator=generator, dtype=held, device=device)

        if node in self._offsets:
            return self._ends(self._offsets[node], count).to(device, dtype)
        if lengths := [n for source, user in self._indexing if source is node for _, n in indices(user)]:
            return integers(0, max(min(lengths), 1), dtype)
        if dtype in (PACKED, torch.float8_e8m0fnu):
            return integers(*_MODERATE_BYTES, torch.uint8).view(dtype)
        if not dtype.is_floating_point:
            return integers(0, 2, dtype) if dtype == torch.bool else integers(1, 3, dtype)
        values = torch.empty(count, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device=device)
        for a, b in map(operands, self._matmuls):
            if node in (a, b):  # zeros or ones would draw less power, and run faster
                depth = max(examples(val(a).shape)[-1], 1)
                return values.normal_(0, 1 / math.sqrt(depth) if node is b else 1, generator=generator).to(
                    dtype
                )
        return values.uniform_(0.5, 1.5, generator=generator).to(dtype)  # it may be a divisor or a variance

    @staticmethod
    def _ends(matmul: Node, groups: int) -> torch.Tensor:
        """Of groups that are about equal."""
        a, b = map(val, operands(matmul))
        (rows, depth), along_k = examples(a.shape), b.dim() == 2
        total, unit = (depth, _GROUP_ALIGNMENT) if along_k else (rows, 1)
        return torch.arange(1, groups + 1, device="cpu") * total // groups // unit * unit
