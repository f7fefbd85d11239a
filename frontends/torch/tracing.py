"""Python functions as ATen graphs, and `to_epi`."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import ModuleOp

from ...dialects.core.diagnostics import CompileError
from . import overflow, private
from .call import RULES
from .graphs import Unsupported, ancestors, aten, is_library, is_tensor, name_of, position_at, tensors, val
from .translate import as_function, located


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """With one reduction, which tiles can share out."""
    wide = x.float()
    return (
        (wide - wide.logsumexp(dim, keepdim=True))
        .to(torch.float32 if half_to_float else x.dtype)
        .contiguous()
    )


def _decompositions() -> dict[Any, Any]:
    return private.decompositions(kept=RULES) | {aten._log_softmax.default: _log_softmax}


def inputs_of(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def outputs_of(graph: GraphModule) -> list[Any]:
    (results,) = graph.graph.output_node().args
    return list(results)  # pyright: ignore[reportArgumentType]


def functional(fn: Callable[..., Sequence[Any]], fakes: Sequence[Any]) -> GraphModule:
    """The graph of a function that returns a tuple, with nothing done in place. Raises Unsupported."""
    graph = private.trace(fn, fakes)
    if any(map(private.mutates, graph.graph.nodes)):
        fakes = [val(each).detach() if is_tensor(each) else val(each) for each in inputs_of(graph)]
        graph = private.trace(torch.func.functionalize(Interpreter(graph).run), fakes)
    for node in filter(private.mutates, graph.graph.nodes):
        raise Unsupported(
            "fgc cannot change an argument or a captured tensor in place", node.all_input_nodes[-1]
        )
    return graph


def decomposed(graph: GraphModule) -> GraphModule:
    """A graph in operators that have rules, as far as PyTorch can break the others up.

    Its watched values are marked.
    """
    fakes = [val(each).detach() if is_tensor(each) else val(each) for each in inputs_of(graph)]
    with torch.no_grad(), private.no_autocast():
        result = private.trace(Interpreter(graph).run, fakes, _decompositions())
    for node in list(result.graph.nodes):
        if name_of(node) == "lift_fresh_copy" and not val(node).dim():
            with private.apart():
                number = getattr(result, node.args[0].target).item()
            node.target, node.args = aten.scalar_tensor.default, (number,)
            node.kwargs = {"dtype": val(node).dtype, "device": val(node).device}
    result.graph.eliminate_dead_code()
    overflow.mark(result.graph)
    return result


class _Sources(TorchFunctionMode):
    """Notes the line of the user's code that makes each call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        private.set_source(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}\n')
        try:
            return func(*args, **(kwargs or {}))
        except private.NEEDS_DATA:
            position = position_at(frame.f_code.co_filename, frame.f_lineno)
            raise CompileError("fgc cannot branch on a tensor's values; use torch.where", position) from None


def _identifier(text: str, default: str) -> str:
    return text if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) else default


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    except ValueError:
        parameters = []
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [_identifier(named[i] if i < len(named) else "", f"arg_{i}_") for i in range(count)]


def to_epi(fn: Callable[..., Any], *example_args: Any) -> ModuleOp:
    """The `epi` module of a function of tensors. Raises CompileError, at the line that is at fault.

    Tensors become arguments with symbolic sizes, and floats become host scalars. Any other argument is
    a constant of the program. No data is read, so the examples may be on any device, "meta" included.
    """
    given = {i: each for i, each in enumerate(example_args) if isinstance(each, torch.Tensor | float)}
    if not any(isinstance(each, torch.Tensor) for each in example_args):
        raise TypeError("to_epi needs at least one tensor among the example arguments")
    fakes = private.symbolic(
        [
            each if isinstance(each, torch.Tensor) else torch.empty((), dtype=torch.float32)
            for each in given.values()
        ]
    )

    def call(*values: Any) -> tuple[Any, ...]:
        traced = dict(zip(given, values, strict=True))
        with _Sources():
            result = fn(*(traced.get(i, each) for i, each in enumerate(example_args)))
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not results or not all(isinstance(each, torch.Tensor) for each in results):
            raise TypeError(
                f"to_epi needs a function that returns a tensor or a tuple of them, got {result!r}"
            )
        return results

    try:
        with torch.no_grad():
            graph = decomposed(functional(call, fakes))
        names, outputs = _parameter_names(fn, len(example_args)), outputs_of(graph)
        arguments = {
            node: (names[i], isinstance(given[i], float))
            for i, node in zip(given, inputs_of(graph), strict=True)
        }
        needed = ancestors(outputs, lambda node: not tensors(node) and name_of(node) != "_local_scalar_dense")
        nodes = [
            node
            for node in graph.graph.nodes
            if node in needed
            and node.op == "call_function"
            and (tensors(node) or name_of(node) == "_local_scalar_dense")
        ]
        return as_function(_identifier(getattr(fn, "__name__", ""), "main"), nodes, arguments, outputs)
    except Unsupported as fault:
        raise located(fault) from None
