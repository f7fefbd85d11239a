"""Following a linear layer's result through Dynamo's graph, for as long as it is a form of the logits."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from . import private, private_graphs
from .dynamo_graphs import (
    CASTS,
    IN_PLACE,
    MOVES,
    REDISTRIBUTIONS,
    RESHAPES,
    bound,
    called,
    evaluated,
    forget_sizes,
    operator_of,
    reshaped,
    same,
    same_shape,
    spelling,
)
from .graphs import examples, is_tensor, val
from .loss_options import Form

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PROBE = 1_000_003
"""A size by which the classes' axis is found again after a view."""


@dataclass(frozen=True)
class Linear:
    node: Node
    x: Node
    weight: Node
    is_transposed: bool
    """Whether the weight is K x N."""
    bias: Node | None


class Step(enum.Enum):
    VALUES = enum.auto()
    RESHAPE = enum.auto()
    MOVE = enum.auto()


@dataclass(frozen=True)
class Values:
    """What a tensor of logits holds for a token."""

    bias: Node | None
    form: Form = Form()  # noqa: RUF009 (it is frozen)
    classes: tuple[int, int] | None = None
    """The range of the weight's rows, if the vocabulary was cut."""
    is_normalised: bool = False
    """Whether a `log_softmax` has been taken."""


@dataclass(frozen=True, eq=False)
class Logits:
    """A node in the tree of those that follow from a linear layer."""

    node: Node
    axis: int
    """That of the classes."""
    values: Values
    parent: "Logits | None" = None
    step: Step = Step.VALUES
    numbers: tuple[Any, ...] = ()
    """The symbolic ones that this step took at their present values."""

    @property
    def shape(self) -> list[private.Size]:
        return list(val(self.node).shape)

    @property
    def has_classes_last(self) -> bool:
        return self.axis == len(self.shape) - 1

    def shape_with(self, width: private.Size) -> list[private.Size]:
        return [width if axis == self.axis else size for axis, size in enumerate(self.shape)]

    def path(self, start: "Logits | None" = None) -> "list[Logits]":
        """The steps to here from behind `start`, or from the linear layer on."""
        if self is start:
            return []
        return [*(self.parent.path(start) if self.parent else []), self]

    def arranged(self, tensor: Node, before: Node) -> Node:
        """This step's view of a tensor that has something else in place of the classes."""
        if self.step is Step.MOVE:
            return called(before, self.node.target, tensor, *self.node.args[1:], **self.node.kwargs)
        if self.step is Step.RESHAPE:
            return reshaped(before, tensor, self.shape_with(val(tensor).shape[-1]))
        return tensor


def linear_at(node: Node) -> Linear | None:
    name = operator_of(node)
    if name == "linear" and (given := bound(node, input=None, weight=None, bias=None)):
        found = Linear(node, given["input"], given["weight"], False, given["bias"])
    elif name == "matmul" and (given := bound(node, input=None, other=None)):
        found = Linear(node, given["input"], given["other"], True, None)
    elif name == "addmm" and (given := bound(node, input=None, mat1=None, mat2=None)):
        found = Linear(node, given["mat1"], given["mat2"], True, given["input"])
    else:
        return None
    if not is_tensor(node) or val(found.weight).dim() != 2:
        return None
    return found if found.bias is None or _is_for_each_class(found.bias, val(node).shape[-1]) else None


def _is_for_each_class(bias: Any, classes: private.Size) -> bool:
    if not is_tensor(bias) or not val(bias).is_floating_point() or not val(bias).dim():
        return False
    return same_shape(val(bias).shape, [*[1] * (val(bias).dim() - 1), classes])


def number_in(argument: Any) -> Any:
    """A plain or symbolic number's value in this call. It is None for anything else."""
    value = val(argument)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return private.example(value)
    return value if type(value) in (int, float) else None


def is_along(logits: Logits, dim: Any) -> bool:
    (dim, *more) = dim if isinstance(dim, tuple | list) and dim else [dim]
    return not more and type(dim) is int and dim % len(logits.shape) == logits.axis


def _arithmetic(logits: Logits, node: Node, name: str) -> Values | None:
    values, others = logits.values, list[Any](each for each in node.args if each is not logits.node)
    if node.kwargs or values.is_normalised or len(node.args) != len(others) + 1:
        return None
    if name == "tanh":
        return replace(values, form=Form(values.form.scale, 1.0)) if values.form.cap is None else None
    if len(others) != 1 or (name == "div" and node.args[0] is not logits.node):
        return None
    if name == "add":
        is_first = values == Values(None) and logits.has_classes_last
        return Values(others[0]) if is_first and _is_for_each_class(others[0], logits.shape[-1]) else None
    number = number_in(others[0])
    if not number or not math.isfinite(number):
        return None
    return replace(values, form=values.form.times(number if name == "mul" else 1 / number))


def _cut(logits: Logits, node: Node) -> Values | None:
    """Of `logits[..., start:stop]`, which drops a vocabulary's padding."""
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not index or not isinstance(last := index[-1], slice) or not logits.has_classes_last:
        return None
    is_last_axis = Ellipsis in index or len(index) == len(logits.shape)
    is_only = all(each in (Ellipsis, slice(None)) for each in index[:-1])
    bounds = [None if each is None else number_in(each) for each in (last.start, last.stop)]
    is_known = bounds.count(None) == [last.start, last.stop].count(None) and last.step is None
    if not (is_last_axis and is_only and is_known) or logits.values.classes or logits.values.is_normalised:
        return None
    return replace(logits.values, classes=slice(*bounds).indices(int(logits.shape[-1]))[:2])


def _moved_axis(logits: Logits, node: Node) -> int | None:
    if any(map(is_tensor, node.all_input_nodes[1:])):
        return None
    index = node.args[1] if spelling(node) == "getitem" else ()
    if any(isinstance(each, list | bool) for each in (index if isinstance(index, tuple) else [index])):
        return None
    (classes,) = examples([logits.shape[logits.axis]])
    with private_graphs.fake_mode_of(val(logits.node)):
        probe = torch.empty(logits.shape_with(max(_PROBE, 2 * classes)))
    shape = evaluated(node.target, probe, *node.args[1:], **node.kwargs).shape
    axes = [axis for axis, each in enumerate(shape) if private.example(each) == probe.shape[logits.axis]]
    return axes[0] if len(axes) == 1 and same(val(node).shape[axes[0]], logits.shape[logits.axis]) else None


def _step(logits: Logits, node: Node) -> Logits | None:
    before, after, name = val(logits.node), val(node), operator_of(node)
    if not is_tensor(node) or after.dtype not in _FLOATS or after.device != before.device:
        return None
    numbers = tuple(val(each) for each in node.all_input_nodes if not is_tensor(each))
    alike = Logits(node, logits.axis, logits.values, logits)
    keeps_shape = same_shape(after.shape, before.shape)
    if name in ("add", "mul", "div", "tanh"):
        values = _arithmetic(logits, node, name) if keeps_shape else None
        return values and replace(alike, values=values, numbers=numbers)
    if not node.args or node.args[0] is not logits.node:
        return None
    if name == "log_softmax":
        is_whole = is_along(logits, node.kwargs.get("dim", (*node.args, None)[1]))
        return replace(alike, values=replace(logits.values, is_normalised=True)) if is_whole else None
    if name in CASTS | REDISTRIBUTIONS:
        return alike
    if after.dtype != before.dtype:
        return None
    if name in RESHAPES:
        if keeps_shape:
            return alike
        keeps_rows = logits.has_classes_last and after.dim() and same(after.shape[-1], before.shape[-1])
        return replace(alike, axis=after.dim() - 1, step=Step.RESHAPE) if keeps_rows else None
    if name in MOVES and (axis := _moved_axis(logits, node)) is not None:
        return replace(alike, axis=axis, step=Step.MOVE)
    values = _cut(logits, node) if name == "getitem" else None
    return values and replace(alike, values=values, numbers=numbers)


def follow(linear: Linear) -> dict[Node, Logits]:
    """The tree, in the graph's order. Reads of its sizes are rewritten, so that only uses of data remain.

    A step in place counts only if nothing else sees its operand. Raises Unsupported.
    """
    tree = {linear.node: Logits(linear.node, val(linear.node).dim() - 1, Values(linear.bias))}
    forget_sizes(linear.node)
    for node in linear.node.graph.nodes:
        parents = [tree[each] for each in node.all_input_nodes if each in tree]
        if len(parents) != 1 or not (found := _step(parents[0], node)):
            continue
        is_unseen = node.args[0] in tree and all(len(each.node.users) == 1 for each in parents[0].path())
        if is_unseen or spelling(node) not in IN_PLACE:
            tree[node] = found
            forget_sizes(node)
    return tree
