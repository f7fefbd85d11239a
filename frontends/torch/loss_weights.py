"""Finding what each token's loss is weighted by, so that the forward pass can take the gradients at once.

A mean, a masked sum and a z-loss are all linear in the tokens' losses and in the squares of their
logsumexps. The weights are then that function's gradient, which needs neither.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import private
from .dynamo_graphs import (
    CASTS,
    IN_PLACE,
    MOVES,
    RESHAPES,
    between,
    can_precede,
    cast,
    forget_sizes,
    may_write,
    needs_gradient,
    operator_of,
    sizes,
    spelling,
    takes_gradient,
)
from .graphs import add_call, ancestors, aten, extract, hoist, is_tensor, val
from .tracing import inputs_of, outputs_of

_LAYOUTS = RESHAPES | MOVES | CASTS
_MAY_BE_LINEAR = _LAYOUTS | {"sum", "mean", "add", "sub", "neg", "mul", "div", "where", "masked_fill"}
_SQUARE = "fgc_square"


def _gradient_users(node: Node) -> list[Node]:
    return [each for each in node.users if takes_gradient(each)] if needs_gradient(node) else []


def _is_square(node: Node, of: Node) -> bool:
    name = operator_of(node)
    return (name, node.args) in (("square", (of,)), ("pow", (of, 2)), ("mul", (of, of))) and not node.kwargs


def _squares(logsumexp: Node) -> list[Node] | None:
    """None if the logsumexps have any other use with a gradient."""
    found = []
    for user in _gradient_users(logsumexp):
        if _is_square(user, logsumexp) and spelling(user) not in IN_PLACE:
            found.append(user)
        elif operator_of(user) in _LAYOUTS and (further := _squares(user)) is not None:
            found += further
        else:
            return None
    return found


def _tail(sources: list[Node], squares: list[Node]) -> list[Node] | None:
    """The nodes up to the first scalar through which all the sources' gradients come. That is the last."""
    tail, pending = [], {user for each in sources for user in _gradient_users(each)}
    while pending:
        pending.remove(node := min(pending))
        if node not in squares and operator_of(node) not in _MAY_BE_LINEAR:
            return None
        is_on_tail = bool(node.args) and node.args[0] in (*sources, *tail)
        if (operator_of(node) in _LAYOUTS or spelling(node) in IN_PLACE) and not is_on_tail:
            return None
        if spelling(node).endswith("_"):  # later uses name its operand, and not its result
            return None
        if not is_tensor(node) or None in map(private.example, val(node).shape):
            return None
        tail.append(node)
        if not pending and not val(node).dim():
            return tail
        pending.update(_gradient_users(node))
    return None


def _gradient_graph(module: GraphModule, sources: list[Node], sides: list[Node], total: Node) -> GraphModule:
    """Of the tail with no squaring. It takes the sources and then the sides."""
    tail = extract(module, [*sources, *sides], [total])
    for node in [each for each in tail.graph.nodes if each.meta.get(_SQUARE)]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        tail.graph.erase_node(node)
    tail.recompile()

    def gradients(*values: Any) -> Any:
        leaves = values[: len(sources)]
        (result,) = tail(*(each.clone() for each in leaves), *values[len(sources) :])
        return torch.autograd.grad(result, leaves, torch.ones((), dtype=result.dtype, device=result.device))

    fakes = [val(each).detach() if is_tensor(each) else val(each) for each in (*sources, *sides)]
    for each in fakes[: len(sources)]:
        each.requires_grad_()
    with torch.autograd.set_multithreading_enabled(False):
        return private.trace(gradients, fakes)


def _is_size(node: Node) -> bool:
    return isinstance(val(node), torch.SymInt)


def _inlined(nodes: list[Node], given: dict[Node, Node], before: Node) -> dict[Node, Any]:
    copies: dict[Node, Any] = {}
    for node in nodes:
        if _is_size(node):
            (copies[node],) = sizes(before, [val(node)])
        elif side := given.get(node):
            copies[node] = add_call(before, aten.detach.default, side) if needs_gradient(side) else side
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add_call(before, node.target, *args, **kwargs)  # pyright: ignore[reportArgumentType]
    return copies


def weigh(module: GraphModule, call: Node, losses: Node, logsumexp: Node, handle: Node) -> bool:
    """Gives a call of `token_losses` its weights, if it has any. The other three nodes are its results."""
    squares = _squares(logsumexp)
    if squares is None or not _gradient_users(losses):
        return False
    sources = [losses, logsumexp] if squares else [losses]
    if not (tail := _tail(sources, squares)):
        return False
    for node in tail:
        forget_sizes(node)
    inside, total = {*sources, *tail}, tail[-1]
    sides = sorted({each for node in tail for each in node.all_input_nodes} - inside)
    for node in squares:
        node.meta[_SQUARE] = True
    gradient = _gradient_graph(module, sources, sides, total)
    for node in squares:
        del node.meta[_SQUARE]

    flat = (each for each in (*sources, *sides) for _ in (val(each) if isinstance(val(each), tuple) else [0]))
    given = dict(zip(inputs_of(gradient), flat, strict=True))
    nodes = sorted(ancestors(outputs_of(gradient), _is_size))
    needed = [given[each] for each in nodes if each in given and not _is_size(each)]
    if any(each.op == "get_attr" for each in nodes) or not can_precede(needed, call, call):
        return False
    if any(may_write(each, needed) for each in between(call, total)):
        return False
    previous, copies = call.prev, _inlined(nodes, given, call)
    for place, weights in enumerate(outputs_of(gradient), start=4):
        call.update_arg(place, cast(call, copies[weights], torch.float32))
    hoist(previous.next, call)

    users, after = list(total.users), total.next
    joined = add_call(after, aten.add.Tensor, total, cast(after, handle, val(total).dtype))
    for user in users:
        user.replace_input_with(total, joined)
    return True
