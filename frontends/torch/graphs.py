"""Reading and editing FX graphs of ATen operators."""

import contextlib
import linecache
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...dialects.core.diagnostics import Position
from ...passes.graph import reachable
from . import private

aten = torch.ops.aten

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


class Unsupported(Exception):
    """Something that `epi` cannot express. `node` is the one at fault."""

    def __init__(self, message: str, node: Node | None = None) -> None:
        super().__init__(message)
        self.node = node


def name_of(node: Node) -> str:
    """The operator that a node calls, without its namespace or overload. It is "" for other nodes."""
    if node.op == "call_function" and node.target is operator.getitem:
        return "getitem"
    namespace, _, name = schema.name.partition("::") if (schema := private.schema(node)) else ("", "", "")
    return name if namespace in ("aten", "prims") or (namespace, name) == ("fgc", "block_scaled_mm") else ""


_SAID = {"convert_element_type": "cast", "run.default": "a fused kernel"}


def listed(nodes: Iterable[Node]) -> str:
    """The operators that some nodes call, for a message."""
    names = dict.fromkeys(
        name_of(each) or str(getattr(each.target, "__name__", each.target)) for each in nodes
    )
    return ", ".join(_SAID.get(name, name) for name in names)


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, in order, with defaults filled in."""
    return {
        each.name: node.args[i] if i < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for i, each in enumerate(private.schema(node).arguments)
    }


def val(argument: Any) -> Any:
    """The fake value of a node. Anything else is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(val(argument), torch.Tensor)


def tensors(node: Node) -> list[torch.Tensor]:
    value = val(node)
    results = value if isinstance(value, tuple | list) else [value]
    return [each for each in results if isinstance(each, torch.Tensor)]


def examples(sizes: Iterable[private.Size]) -> list[int]:
    """Sizes in the call that is being compiled, or assumed ones. One that depends on data counts as 2."""
    return [2 if (size := private.example(each)) is None else size for each in sizes]


def count(node: Node) -> int:
    """The elements of a node's largest result."""
    return max((math.prod(examples(each.shape)) for each in tensors(node)), default=0)


def nbytes(node: Node) -> int:
    return sum(math.prod(examples(each.shape)) * each.element_size() for each in tensors(node))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the slowest to the fastest. Those whose stride means nothing stay where they are."""
    sizes, strides = examples(tensor.shape), examples(tensor.stride())
    ordered = [axis for axis in range(tensor.dim()) if sizes[axis] > 1 and strides[axis]]
    moved = dict(zip(ordered, sorted(ordered, key=lambda axis: -strides[axis]), strict=True))
    return [moved.get(axis, axis) for axis in range(tensor.dim())]


def is_aligned(tensor: torch.Tensor, is_written: bool = False) -> bool:
    """Whether TMA can move a tensor in place."""
    sizes, strides = examples(tensor.shape), examples(tensor.stride())
    axes = [axis for axis in memory_order(tensor) if sizes[axis] > 1]
    steps = [*(strides[axis] for axis in axes[:-1]), *examples([tensor.storage_offset()])]
    steps += [sizes[axis] for axis in axes[-1:] if is_written]
    contiguous = all(strides[axis] == 1 for axis in axes[-1:])
    return contiguous and all(each * tensor.element_size() % 16 == 0 for each in steps)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def position_at(file: str, line: int) -> Position:
    text = linecache.getline(file, line).rstrip()
    return Position(file, line, len(text) - len(text.lstrip()) + 1, text)


def source_of(node: Node) -> Position | None:
    """The innermost line of the user's code that made a node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if os.path.dirname(frame[0]) != os.path.dirname(__file__)]
    for file, line in reversed([frame for frame in frames if not is_library(frame[0])] or frames):
        return position_at(file, int(line))
    return None


def location_of(node: Node) -> str:
    """For the report: the file and line of `source_of`, or else the node's name."""
    position = source_of(node)
    return f"{os.path.basename(position.file)}:{position.line}" if position else node.name


_NO_MODULES = "_modules", "_orig_mod", "__dict__"


def module_of(node: Node) -> str:
    """The path of the innermost `nn.Module` that made a node, or its gradient."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((each for each, _ in reversed(stack.values())), "")
    return ".".join(name for name in re.findall(r"\w+", path)[2:] if name not in _NO_MODULES)


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """These nodes and all that they need. What a node for which `stop` holds needs is left out."""
    return reachable(nodes, lambda node: () if stop(node) else node.all_input_nodes)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """These nodes and all that need them."""
    return reachable(nodes, lambda node: node.users)


def extract(graph: GraphModule, inputs: Sequence[Node], outputs: Sequence[Any]) -> GraphModule:
    """The part of a graph that computes `outputs` from `inputs`."""
    part, copies = Graph(), {}
    for i, node in enumerate(inputs):
        copies[node] = part.placeholder(f"input_{i}")
        copies[node].meta["val"] = val(node)
    needed = ancestors((each for each in outputs if isinstance(each, Node)), copies.__contains__)
    for node in graph.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(torch.fx.map_arg(tuple(outputs), copies.__getitem__))
    return GraphModule(graph, part)


def add_call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node, with its fake value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = torch.fx.map_arg((args, kwargs), val)
    with private.fake_mode(tensors(before)) if tensors(before) else contextlib.nullcontext():
        node.meta["val"] = target(*fake_args, **fake_kwargs)  # pyright: ignore[reportCallIssue]
    node.meta["stack_trace"] = before.meta.get("stack_trace")
    return node


def hoist(first: Node, last: Node) -> None:
    """Moves in front of a run of nodes whatever the last of them needs from behind it."""
    for node in sorted(ancestors([last], lambda each: each < first)):
        if last < node:
            first.prepend(node)


def size_before(before: Node, size: torch.SymInt) -> Node:
    """A node for a symbolic size, which needs only nodes in front of `before`."""

    def find(expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        for node in before.graph.nodes:
            if node is before:
                break
            if isinstance(value := val(node), torch.SymInt) and private.expression(value) == expr:
                return node
            for axis, each in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if (
                    node.op == "placeholder"
                    and not isinstance(each, int)
                    and private.expression(each) == expr
                ):
                    return add_call(before, aten.sym_size.int, node, axis)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 1:  # of axes that share a symbol
            return reduce(
                lambda a, b: add_call(before, operator.mul, a, b), [find(expr.base)] * int(expr.exp)
            )
        combine = private.integer_operator(expr)
        if combine is None:
            raise Unsupported(f"the size {expr} is not known before the matmul")
        return reduce(lambda a, b: add_call(before, combine, a, b), map(find, expr.args))

    return find(private.expression(size))


def take_sizes_from_inputs(graph: Graph) -> None:
    """Rewrites reads of an intermediate's size, so that the intermediate need not exist."""
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if node.all_input_nodes[0].op != "placeholder" and isinstance(val(node), torch.SymInt):
            try:
                size = size_before(node, val(node))
            except Unsupported:
                continue
            for user in list(node.users):
                user.replace_input_with(node, size)  # pyright: ignore[reportArgumentType]
            graph.erase_node(node)
