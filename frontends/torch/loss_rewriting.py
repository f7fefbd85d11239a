"""Putting the loss's custom op in place of a match.

Each class first adds nodes that nothing uses, and may raise Unsupported. Only `commit` changes the results.
"""

import math
import operator
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from .dynamo_graphs import called, cast, needs_gradient, reshaped, sizes
from .graphs import Unsupported, add_call, aten, hoist, val
from .loss import whole_loss
from .loss_logits import Logits, Step
from .loss_matching import Match
from .loss_ops import planned, token_losses
from .loss_options import LossOptions, Route
from .loss_returned import Returned
from .loss_shards import Ranks
from .loss_weights import weigh


def _fix_numbers(match: Match) -> None:
    """The options hold their present values, so Dynamo must guard on those."""
    for step in (match.pick, *match.tree.values()):
        for number in step.numbers:
            float(number)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _erase_unused(tree: dict[Node, Logits]) -> None:
    for node in reversed(list(tree)):
        if not node.users:
            node.graph.erase_node(node)
            del tree[node]


def _like(node: Node, new: Node) -> Node:
    new = cast(node, new, val(node).dtype)
    return new if needs_gradient(node) else called(node, aten.detach.default, new)


class Rewrite:
    """To `token_losses`, with ordinary operators for what is done with its results."""

    def __init__(self, match: Match, options: LossOptions) -> None:
        self.match, self.root, self.options = match, match.root, options
        self.tokens = math.prod(self.root.shape[:-1])
        self.previous = match.anchor.prev
        self.operands, self.target = self._operands(), self._target()

    def _operands(self) -> tuple[Node, Node, Node | None]:
        """x takes the views that the logits took up to the root, and the weight and the bias any cut."""
        linear, values, before = self.match.linear, self.match.pick.logits.values, self.root.node
        x, weight, bias = linear.x, linear.weight, values.bias
        for step in self.root.path():
            x = step.arranged(x, step.node)
        x = cast(before, reshaped(before, x, [self.tokens, val(x).shape[-1]]), val(linear.node).dtype)
        if linear.is_transposed:
            weight = add_call(before, aten.t.default, weight)
        before = before if self.match.other_uses else self.match.anchor
        if bias is not None and val(bias).dim() > 1:
            bias = reshaped(before, bias, val(bias).shape[-1:])
        if values.classes:
            weight, bias = (
                each and add_call(before, aten.slice.Tensor, each, 0, *values.classes)
                for each in (weight, bias)
            )
        return x, weight, bias  # pyright: ignore[reportReturnType]

    def _as_in(self, logits: Logits, values: Node, before: Node) -> Node:
        """From a value for each of the root's tokens, those for the tokens of later logits."""
        path = logits.path(self.root)
        if all(each.step is not Step.MOVE for each in path):
            return values
        values = reshaped(before, values, self.root.shape_with(1))
        for step in path:
            values = step.arranged(values, before)
        return reshaped(before, values, [math.prod(logits.shape_with(1))])

    def _target(self) -> Node:
        """For each of the root's tokens. One that the loss drops is ignored."""
        pick, before = self.match.pick, self.match.anchor
        target = cast(before, reshaped(before, pick.target, [val(pick.target).numel()]), torch.int64)
        if all(each.step is not Step.MOVE for each in pick.logits.path(self.root)):
            return target
        shape, device = sizes(before, [self.tokens]), val(pick.node).device
        places = self._as_in(
            pick.logits, add_call(before, aten.arange.default, *shape, device=device), before
        )
        ignored = add_call(before, aten.new_full.default, target, shape, pick.ignore_index)
        return add_call(before, aten.scatter.src, ignored, 0, places, target)

    def _in_place_of(self, node: Node, logits: Logits, values: Node) -> Node:
        values = reshaped(node, self._as_in(logits, values, node), val(node).shape)
        return _like(node, values)

    def _picked(self, losses: Node, logsumexp: Node) -> Node:
        pick = self.match.pick
        node, logits = pick.node, pick.logits
        if not pick.is_loss:
            if logits.values.is_normalised:
                return self._in_place_of(node, logits, add_call(node, aten.neg.default, losses))
            return self._in_place_of(node, logits, add_call(node, aten.sub.Tensor, logsumexp, losses))
        if pick.reduction == "none":
            return self._in_place_of(node, logits, losses)
        total = add_call(node, aten.sum.default, losses)
        if pick.reduction == "mean":
            counts = add_call(node, aten.ne.Scalar, self.target, pick.ignore_index)
            total = add_call(node, aten.div.Tensor, total, add_call(node, aten.sum.default, counts))
        return _like(node, total)

    def commit(self, module: GraphModule) -> tuple[Route, Returned | None]:
        match, anchor, root, options = self.match, self.match.anchor, self.root, self.options
        returns_logits, learns = match.returns_logits, needs_gradient(match.pick.node)
        _fix_numbers(match)
        x, weight, bias = (
            each if learns or each is None else add_call(anchor, aten.detach.default, each)
            for each in self.operands
        )
        call = add_call(anchor, token_losses, x, weight, self.target, bias, None, None, options.encoded())
        losses, logsumexp, handle, logits = (add_call(anchor, operator.getitem, call, i) for i in range(4))
        logits = reshaped(anchor, logits, root.shape) if options.stored else logits
        hoist(self.previous.next, call)

        replacements = {match.pick.node: self._picked(losses, logsumexp)}
        replacements |= {
            node: self._in_place_of(node, each, logsumexp) for node, each in match.logsumexps.items()
        }
        for old, new in replacements.items():
            _replace(old, new)
        _erase_unused(match.tree)
        if options.stored:
            root.node.replace_all_uses_with(logits)
            _erase_unused(match.tree)
        try:
            has_weights = learns and weigh(module, call, losses, logsumexp, handle)
        except Unsupported:  # a size that cannot be written down
            has_weights = False
        options = planned(options, val(x), val(weight), has_weights and val(weight).requires_grad)
        route = options.route(val(x).dtype, learns, has_weights)
        return route, Returned(logits, self.operands, root.values.form) if returns_logits else None


class DistributedRewrite:
    """To `linear_cross_entropy`, which takes DTensors."""

    def __init__(self, match: Match, options: LossOptions) -> None:
        linear, pick, before = match.linear, match.pick, match.pick.node
        if match.other_uses or match.logsumexps or not pick.is_loss:
            raise Unsupported("logits in a DTensor may have no use but one cross_entropy")
        if pick.logits.values.classes or any(each.step is Step.MOVE for each in pick.logits.path()):
            raise Unsupported("logits in a DTensor may be reshaped, but not sliced or transposed")
        x, bias = cast(before, linear.x, val(linear.node).dtype), pick.logits.values.bias
        weight = called(before, aten.t.default, linear.weight) if linear.is_transposed else linear.weight
        if bias is not None and val(bias).dim() > 1:
            bias = reshaped(before, bias, val(bias).shape[-1:])
        operands = x, weight, reshaped(before, pick.target, val(x).shape[:-1]), bias
        try:
            Ranks(*map(val, operands))
        except ValueError as fault:
            raise Unsupported(str(fault)) from None
        form = options.form
        settings = pick.ignore_index, pick.reduction, pick.smoothing, form.scale, form.cap, 0.0
        loss = called(before, whole_loss, *operands, *settings, options.fast_math, options.interpreter)
        if pick.reduction == "none":
            loss = reshaped(before, loss, val(before).shape)
        self.match, self.loss = match, _like(before, loss)
        if val(self.loss).placements != val(before).placements:
            raise Unsupported(f"the loss has the placements {val(before).placements}")
        self.route = replace(options, may_hold=False).route(
            val(x).dtype, needs_gradient(before), pick.reduction != "none"
        )

    def commit(self, module: GraphModule) -> tuple[Route, None]:
        _fix_numbers(self.match)
        _replace(self.match.pick.node, self.loss)
        _erase_unused(self.match.tree)
        return self.route, None
