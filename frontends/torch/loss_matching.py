"""Finding a linear layer's cross-entropy in Dynamo's graph, and deciding whether to fuse it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from . import private, private_graphs
from .dynamo_graphs import (
    between,
    bound,
    can_precede,
    may_write,
    needs_gradient,
    operator_of,
    same_shape,
    spelling,
    takes_gradient,
)
from .graphs import Unsupported, count, examples, is_tensor, val
from .loss_chunks import ALIGNMENT
from .loss_logits import Linear, Logits, follow, is_along, linear_at, number_in
from .loss_options import LossOptions
from .loss_shards import is_distributed

LOSSES = ("cross_entropy", "nll_loss", "gather")
_NO_INDEX = -(2**62)
_FARTHEST = 32
"""How many operators may lie between a linear layer and its loss."""

# In microseconds of an H100, from Inductor's time for 8192 x 128256 x 2048 and from its bare GEMMs'.
_PASSES_OF_A_LOGIT, _ONE_PASS_OF_A_LOGIT, _TERM = 2.9e-6, 0.8e-6, 2.7e-9
_USUAL_TOKENS = 8192
"""A dynamic count of tokens is judged at no fewer, so that a short first call does not decide for all."""
_LAUNCHES = 300.0
"""A guess at the loss's several dozen small kernels."""


@dataclass(frozen=True)
class Pick:
    """The call that takes each token's target: `cross_entropy`, `nll_loss` or `gather`."""

    node: Node
    logits: Logits
    target: Node
    ignore_index: int = _NO_INDEX
    smoothing: float = 0.0
    reduction: str = "none"
    numbers: tuple[Any, ...] = ()

    @property
    def is_loss(self) -> bool:
        return operator_of(self.node) != "gather"


@dataclass(frozen=True)
class Match:
    linear: Linear
    tree: dict[Node, Logits]
    pick: Pick
    logsumexps: dict[Node, Logits]
    """Each call of `logsumexp` on the same values, with its operand."""
    root: Logits
    """The last logits from which all their uses follow. Its tokens are the GEMMs' rows."""
    other_uses: list[Node]
    """For these, the root is stored."""
    anchor: Node
    """The loss is computed in front of it."""

    @property
    def problem(self) -> tuple[int, int, int]:
        """M, N and K."""
        classes, width = self.pick.logits.shape[self.pick.logits.axis], val(self.linear.x).shape[-1]
        return math.prod(examples(self.root.shape[:-1])), examples([classes])[0], examples([width])[0]

    @property
    def returns_logits(self) -> bool:
        """With a gradient."""
        return needs_gradient(self.root.node) and any(each.op == "output" for each in self.root.node.users)


def _operand(node: Node) -> Node | None:
    """The largest, and of equals the first."""
    return max(filter(is_tensor, node.all_input_nodes), key=count, default=None)


def path_to(loss: Node) -> list[Node]:
    """The nodes that lead to a loss, from the nearest linear layer or from as far back as can be seen."""
    path, node = [loss], loss.args[0] if loss.args else loss.kwargs.get("input")
    while isinstance(node, Node) and len(path) < _FARTHEST:
        path, node = [node, *path], None if linear_at(node) else _operand(node)
    return path


def _pick(node: Node, logits: Logits) -> Pick:
    name = operator_of(node)
    if name == "gather":
        given = bound(node, input=None, dim=None, index=None)
        if not given or not is_along(logits, given["dim"]):
            raise Unsupported("it does not gather along the classes")
        if not same_shape(val(given["index"]).shape, logits.shape_with(1)):
            raise Unsupported("it does not gather one class for each token")
        return Pick(node, logits, given["index"])
    usual = {"weight": None, "size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean"}
    given = bound(node, input=None, target=None, **usual, label_smoothing=0.0)
    if (
        not given
        or (given["size_average"], given["reduce"]) != (None, None)
        or type(given["reduction"]) is not str
    ):
        raise Unsupported("it has arguments that fgc does not read, such as size_average")
    if given["weight"] is not None:
        raise Unsupported("it has a weight for each class")
    if val(given["target"]).is_floating_point():
        raise Unsupported("its targets are probabilities")
    if name == "nll_loss" and not logits.values.is_normalised:
        raise Unsupported("nll_loss is not given a log_softmax")
    if logits.axis != min(1, len(logits.shape) - 1):
        raise Unsupported("its classes are not the linear layer's outputs")
    numbers = given["ignore_index"], given["label_smoothing"]
    ignore_index, smoothing = map(number_in, numbers)
    if ignore_index is None or smoothing is None:
        raise Unsupported("its ignore_index or label_smoothing depends on data")
    settings = ignore_index, float(smoothing), given["reduction"], tuple(map(val, numbers))
    return Pick(node, logits, given["target"], *settings)


def _is_logsumexp(node: Node, logits: Logits, pick: Pick) -> bool:
    given = bound(node, input=None, dim=None, keepdim=False) if operator_of(node) == "logsumexp" else None
    ours, theirs = logits.values, pick.logits.values
    is_alike = (ours.bias, ours.form, ours.classes) == (theirs.bias, theirs.form, theirs.classes)
    if not given or not is_along(logits, given["dim"]) or not is_alike or ours.is_normalised:
        return False
    return needs_gradient(pick.node) or not needs_gradient(node)


def _root(used: list[Logits]) -> Logits:
    shared = [each for each in used[0].path() if all(each in other.path() for other in used)]
    return [each for each in shared if each.has_classes_last and not each.values.is_normalised][-1]


def _check_types(linear: Linear, nodes: list[Node]) -> None:
    is_shared = is_distributed(val(linear.node))
    if is_shared and not is_distributed(val(nodes[-1])):
        raise Unsupported("the logits leave their DTensor before the loss")
    for node in (each for user in nodes for each in user.all_input_nodes if is_tensor(each)):
        if not private_graphs.is_plain(val(node)) and not (is_distributed(val(node)) and is_shared):
            raise Unsupported(f"it has a {type(val(node)).__name__}")
        if None in map(private.example, val(node).shape):
            raise Unsupported("its sizes depend on data")
    if (dtype := val(linear.node).dtype) not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"the linear layer is in {dtype}, and not in bfloat16 or float16")


def _check_uses(match: Match) -> None:
    root, values = match.root, match.pick.logits.values
    for node in filter(needs_gradient, match.tree):
        for user in node.users:
            if user in match.other_uses and takes_gradient(user) and (user.op, node) != ("output", root.node):
                if user.op == "output":
                    raise Unsupported(
                        "the logits that are returned are not those from which the loss follows"
                    )
                raise Unsupported(f"{spelling(user) or user.name} also sends a gradient to the logits")
    if match.other_uses and (root.values.bias, root.values.classes) != (values.bias, values.classes):
        raise Unsupported("the logits are also used before their bias is added or their vocabulary is cut")
    if any(may_write(each, match.tree) for each in match.other_uses):
        raise Unsupported("the logits are changed in place")
    last = match.anchor.graph.output_node() if match.returns_logits else match.anchor
    operands = match.linear.x, match.linear.weight, *filter(None, [values.bias])
    if any(may_write(each, operands) for each in between(match.linear.node, last) if each not in match.tree):
        raise Unsupported("an operand is changed in place after the linear layer")


def _anchor(pick: Pick, root: Logits, tree: dict[Node, Logits], uses: list[Node]) -> Node:
    """The loss's own place, unless its other results are needed sooner."""
    if not any(each < pick.node for each in uses):
        return pick.node
    anchor, target, bias = root.node.next, pick.target, pick.logits.values.bias
    indices = [
        each for step in pick.logits.path(root) for each in step.node.all_input_nodes if each not in tree
    ]
    is_changed = any(may_write(each, [target]) for each in between(root.node, pick.node))
    if is_changed or not can_precede([target, *indices, *filter(None, [bias])], anchor, root.node):
        raise Unsupported("the logits are needed before the targets are known")
    return anchor


def matched(linear: Linear, path: list[Node]) -> Match:
    """`path` leads from the linear layer to the loss. Raises Unsupported."""
    _check_types(linear, path)
    tree, (*steps, loss) = follow(linear), path
    if obstacle := next((each for each in steps if each not in tree), None):
        name = spelling(obstacle) or obstacle.name
        raise Unsupported(f"{name} is not a cast, a view of the tokens, a constant factor or one soft cap")
    pick = _pick(loss, tree[steps[-1]])
    uses = [(user, each) for node, each in tree.items() for user in node.users if user not in tree]
    logsumexps = {user: each for user, each in uses if _is_logsumexp(user, each, pick)}
    others = [user for user, each in uses if user not in logsumexps and (user, each) != (loss, pick.logits)]
    root = _root([each for _, each in uses])
    needed = [*logsumexps, *(step.node for user, each in uses if user in others for step in each.path(root))]
    needed += others
    match = Match(linear, tree, pick, logsumexps, root, others, _anchor(pick, root, tree, needed))
    _check_uses(match)
    return match


def saving(match: Match, options: LossOptions, any_size: bool) -> float:
    """An estimate, in microseconds. Raises Unsupported if fusing would not gain."""
    (m, n, k), learns = match.problem, needs_gradient(match.pick.node)
    if isinstance(tokens := private.settled(math.prod(match.root.shape[:-1])), torch.SymInt):
        m = max(m, min(_USUAL_TOKENS, private.bounds(tokens)[-1]))
    passes = m * n * (_PASSES_OF_A_LOGIT if learns else _ONE_PASS_OF_A_LOGIT) - _LAUNCHES
    why_again = options.why_again(val(match.linear.node).dtype) if learns else None
    gain = passes - m * n * k * _TERM * bool(why_again)
    if any_size:
        return max(gain, 0.0)
    if passes <= 0:
        raise Unsupported("it is too small to gain")
    if k % ALIGNMENT:
        raise Unsupported(f"K = {k} is not a multiple of {ALIGNMENT}, so TMA cannot read the operands")
    if gain <= 0:
        raise Unsupported(f"{why_again}, and a fourth GEMM would take longer than the passes over the logits")
    return gain
