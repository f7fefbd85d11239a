"""Giving up symbols, so that what compiles with a call's own numbers also compiles on a later call.

Dynamo makes a number or a size symbolic once it has changed. `epi` needs some to be literal, such as the
`g` of `view(M, -1, g)`, and so do some of PyTorch's derivatives. Fixing one adds a guard, and each new value
then gets its own graph and program.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from . import private
from .aten_matmuls import operands
from .call import Kind, kind_of
from .graphs import Unsupported, tensors, val


def row_symbols(matmul: Node) -> set[Any]:
    return {each for size in val(operands(matmul)[0]).shape[:-1] for each in private.symbols(size)}


def _symbols(values: Iterable[Any]) -> dict[Any, Any]:
    """The symbols of numbers and of tensors' sizes, each with a number that holds it."""
    numbers = (n for each in values for n in (each.shape if isinstance(each, torch.Tensor) else [each]))
    return {symbol: number for number in numbers for symbol in private.symbols(number)}


def _fix_one(inputs: Sequence[Any], culprit: Node | None) -> bool:
    """Fixes one symbol of a graph that failed to compile. False if none is left.

    It takes one that the node at fault uses, and the one that should change least often: a Python number
    before any tensor's size, and a GEMM's batch and M last.
    """
    near, rows = {}, set()
    if culprit is not None:
        nodes = culprit, *culprit.all_input_nodes
        near = _symbols(value for each in nodes for value in tensors(each) or [val(each)])
        rows = rows.union(*(row_symbols(n) for n in culprit.graph.nodes if kind_of(n) is Kind.MATMUL))
    holders, sizes = _symbols(inputs), _symbols(each for each in inputs if isinstance(each, torch.Tensor))
    for symbol in sorted(
        holders, key=lambda each: (each not in near, each in rows, each in sizes, str(each))
    ):
        private.fix(holders[symbol], only=symbol)
        if symbol not in private.symbols(holders[symbol]):
            return True
    return False


def specialised(build: Callable[[list[Any]], None], inputs: Sequence[Any]) -> None:
    """Calls `build` on fake inputs with ever fewer symbols, until it works. Raises its last error if not."""
    while True:
        symbols = _symbols(inputs).keys()
        try:
            return build([private.settled(each) for each in inputs])
        except Exception as fault:  # PyTorch has no one way to say that it needs a plain number
            culprit = fault.node if isinstance(fault, Unsupported) else None
            if _symbols(inputs).keys() == symbols and not _fix_one(inputs, culprit):
                raise
