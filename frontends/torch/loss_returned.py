"""The gradient of logits that a compiled graph returns beside their loss.

AOTAutograd would give the backward graph zeros for a result that nothing used, and two GEMMs would multiply
them. So the graph returns the logits with no gradient, and they get theirs outside it, at no cost unless
it is asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx import Graph, Node

from .loss_options import Form


@dataclass(frozen=True)
class Returned:
    logits: Node
    operands: tuple[Node, Node, Node | None]
    """x as a matrix of the GEMM's type, the weight, and any bias."""
    form: Form


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: list[Tensor], form: Form, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        """The logits come in a list, or autograd would take the result for a view of an input."""
        logits, ctx.form = boxed[0].detach(), form
        ctx.save_for_backward(x, weight, None if form.cap is None else logits)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (x, weight, logits), form = ctx.saved_tensors, ctx.form
        if logits is not None:
            given = given * (1 - (logits.float() / form.cap).square())
        given = (given * form.steepness).to(x.dtype).reshape(len(x), len(weight))
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[2:]
        dx, dw = given @ weight.to(x.dtype) if wants_x else None, given.T @ x if wants_weight else None
        return None, None, dx, dw, given.sum(0, dtype=torch.float32) if wants_bias else None


def return_operands(graph: Graph, returned: Sequence[Returned]) -> Callable[[Any], Any]:
    """Adds results to a graph. Gives what wraps its compiled form, and takes them off again."""
    if not returned:
        return lambda compiled: compiled
    output, inputs = graph.output_node(), list(graph.find_nodes(op="placeholder"))
    results: list[Any] = list(output.args[0])  # pyright: ignore[reportArgumentType]
    operands = dict.fromkeys(node for each in returned for node in each.operands)
    more = [each for each in operands if each not in (None, *inputs, *results)]
    output.args = ((*results, *more),)
    nodes, count = [None, *inputs, *results, *more], len(results)
    plans = [
        (
            [i for i in range(count) if results[i] is each.logits],
            each.form,
            [*map(nodes.index, each.operands)],
        )
        for each in returned
    ]

    def wrap(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            found = list(compiled(*args))
            values = [None, *args, *found]
            for places, form, sources in plans:
                with torch.enable_grad():
                    logits = _Logits.apply([found[places[0]]], form, *(values[i] for i in sources))
                for place in places:
                    found[place] = logits
            return found[:count]

        return call

    return wrap
