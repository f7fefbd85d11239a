"""Reading and editing Dynamo's graphs, whose nodes call Python's spellings of operators and may mutate."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ...passes.graph import reachable
from . import private, private_graphs
from .graphs import ancestors, aten, name_of, size_before, tensors, val

RESHAPES = frozenset(
    ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
) | {"contiguous", "clone"}
"""They keep the elements in row-major order."""
MOVES = frozenset(
    ("getitem", "narrow", "select", "permute", "movedim", "transpose", "swapaxes", "t", "T", "mT")
)
"""With no tensor for an index, they drop elements or reorder them."""
CASTS = frozenset(("to", "_to_copy", "type", "type_as", "float", "half", "bfloat16"))
REDISTRIBUTIONS = frozenset(("redistribute", "prim_redistribute"))
IN_PLACE = {
    **{"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"},
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "tanh")},
}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "mm": "matmul"}
_MODULES = ("torch", "_operator", "builtins")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


@contextlib.contextmanager
def editing(graph: Graph) -> Iterator[None]:
    """Inside, Dynamo's fake values lie where an ATen graph has them, so that the same helpers serve."""
    lent = [each for each in graph.nodes if "val" not in each.meta and "example_value" in each.meta]
    known = set(graph.nodes)
    for node in lent:
        node.meta["val"] = private.example_value(node)
    try:
        with torch.enable_grad(), private.no_autocast(), private.apart():
            yield
    finally:
        for node in (*lent, *(each for each in graph.nodes if each not in known)):
            node.meta["example_value"] = node.meta.pop("val")
            node.meta["stack_trace"] = node.meta.get("stack_trace") or ""


def spelling(node: Node) -> str:
    """The name of the method, attribute or function of PyTorch or Python that a node uses, or else ""."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    if node.target is getattr:
        return str(node.args[1])
    if private.schema(node):
        return name_of(node)
    module = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return getattr(node.target, "__name__", "") if module in _MODULES else ""


def operator_of(node: Node) -> str:
    """One name for all the spellings of an operator, those in place included."""
    name = spelling(node)
    return IN_PLACE.get(name) or _SYNONYMS.get(name, name)


def bound(node: Node, **defaults: Any) -> dict[str, Any] | None:
    """A call's arguments under these names, in this order. None if it has any other."""
    given = dict(zip(defaults, node.args, strict=False)) | node.kwargs
    return defaults | given if len(node.args) <= len(defaults) and given.keys() <= defaults.keys() else None


def same(a: private.Size, b: private.Size) -> bool:
    """Whether two sizes are equal. Calls for which that ceases to hold get a new graph."""
    return private.example(a) is not None and private.example(a) == private.example(b) and bool(a == b)


def same_shape(a: Sequence[private.Size], b: Sequence[private.Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def reads_sizes(node: Node) -> bool:
    return spelling(node) in ("size", "shape", "sym_size", "numel") and isinstance(val(node), _NUMBERS)


def sizes(before: Node, shape: Iterable[private.Size]) -> list[Any]:
    """As arguments. Raises Unsupported."""
    settled = [private.settled(each) for each in shape]
    return [each if isinstance(each, int) else size_before(before, each) for each in settled]


def forget_sizes(node: Node) -> None:
    """Takes a tensor's sizes from the graph's inputs, so that it need not exist. Raises Unsupported."""
    for reader in [each for each in node.users if reads_sizes(each)]:
        value = val(reader)
        new = tuple(sizes(reader, value)) if isinstance(value, torch.Size) else sizes(reader, [value])[0]
        for user in list(reader.users):
            user.args, user.kwargs = torch.fx.map_arg(
                (user.args, user.kwargs), lambda each, old=reader, new=new: new if each is old else each
            )
        node.graph.erase_node(reader)


def reshaped(before: Node, node: Node, shape: Iterable[private.Size]) -> Node:
    return called(before, aten.reshape.default, node, sizes(before, shape))


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if val(node).dtype == dtype else called(before, aten._to_copy.default, node, dtype=dtype)


def evaluated(target: Any, *args: Any, **kwargs: Any) -> Any:
    """The fake result of a function or a method, whose first argument is a tensor or a DTensor."""
    (first, *rest), named = torch.fx.map_arg((args, kwargs), val)
    with private_graphs.fake_mode_of(first):
        return (
            getattr(first, target)(*rest, **named)
            if isinstance(target, str)
            else target(first, *rest, **named)
        )


def called(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """As `add_call`, for whatever `evaluated` takes."""
    value, kind = (
        evaluated(target, *args, **kwargs),
        "call_method" if isinstance(target, str) else "call_function",
    )
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, target, args, kwargs)
    node.meta.update(val=value, stack_trace=before.meta.get("stack_trace"))
    return node


def needs_gradient(node: Node) -> bool:
    return any(each.requires_grad for each in tensors(node))


def _acts(node: Node) -> bool:
    """Whether a call is there for its effect, as an assignment or a switch of autocast is."""
    return node.op.startswith("call") and not tensors(node) and not isinstance(val(node), _NUMBERS)


def takes_gradient(user: Node) -> bool:
    """Whether a gradient could come back from this use of a tensor that needs one."""
    reached = reachable([user], lambda node: node.users if needs_gradient(node) else ())
    return any(
        node.op == "output" or _acts(node) or may_write(node, node.all_input_nodes) for node in reached
    )


def may_write(node: Node, watched: Iterable[Node]) -> bool:
    """Whether a call may change the memory of any of these values."""
    memory = {private_graphs.memory_of(tensor) for each in watched for tensor in tensors(each)}
    taken = [tensor for each in node.all_input_nodes for tensor in tensors(each)]
    taken = [each for each in taken if private_graphs.memory_of(each) in memory]
    if not taken or node.op == "output":
        return False
    if _acts(node) or private.mutates(node):
        return True
    returned = {private_graphs.memory_of(each) for each in tensors(node)}
    is_known = spelling(node) and not private_graphs.is_higher_order(node)
    is_view = spelling(node) in RESHAPES | MOVES | CASTS | {"detach"}
    return not is_view and any(
        private_graphs.was_written(each) and (not is_known or private_graphs.memory_of(each) in returned)
        for each in taken
    )


def between(first: Node, last: Node) -> list[Node]:
    return [each for each in first.graph.nodes if first < each < last]


def can_precede(needed: Iterable[Node], anchor: Node, source: Node) -> bool:
    """Whether these values could be computed in front of `anchor`, with no use of `source`."""
    found = ancestors(needed, lambda each: each < source)
    if source in found:
        return False
    for node in (each for each in found if not each < anchor):
        crossed, inputs = [anchor, *between(anchor, node)], node.all_input_nodes
        if may_write(node, inputs) or any(may_write(each, inputs) for each in crossed):
            return False
        if any(may_write(each, [node]) for each in node.graph.nodes if node < each):
            return False
        takes_floats = any(tensor.is_floating_point() for each in inputs for tensor in tensors(each))
        if takes_floats and any(map(_acts, crossed)):  # autocast or the grad mode may differ there
            return False
    return True
