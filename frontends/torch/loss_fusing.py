"""The backend's pass over Dynamo's graph that fuses each linear layer with its cross-entropy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from .choosing import Settings
from .conversions import element_for
from .devices import why_no_estimates
from .dynamo_graphs import editing, needs_gradient, operator_of
from .graphs import Unsupported, examples, location_of, module_of, val
from .loss_builds import build_losses
from .loss_logits import Linear, linear_at
from .loss_matching import LOSSES, Match, matched, path_to, saving
from .loss_options import LossOptions, Route
from .loss_programs import programs_for
from .loss_returned import Returned, return_operands
from .loss_rewriting import DistributedRewrite, Rewrite
from .loss_shards import is_distributed
from .reporting import Decision

_OUTSIDE = "a cross-entropy's logits come from outside its graph, perhaps because of a graph break"
_GEMMS = {
    Route.NEVER: "one GEMM",
    Route.AT_ONCE: "three GEMMs, a chunk of tokens at a time",
    Route.WEIGHT_LATER: "three GEMMs",
    Route.FROM_HELD: "three GEMMs, holding all the exponentials as no weight of a token is known beforehand",
    Route.AGAIN: "four GEMMs, a chunk of tokens at a time",
}


def _options(match: Match, settings: Settings) -> LossOptions:
    pick, root = match.pick, match.root
    options = LossOptions(
        pick.ignore_index,
        pick.smoothing,
        pick.logits.values.form,
        every_logsumexp=bool(match.logsumexps),
        may_hold=True,
        fast_math=settings.fast_math,
        interpreter=settings.interpreter,
    )
    if not match.other_uses:
        return options
    return replace(options, stored=root.values.form, stored_element=str(element_for(val(root.node).dtype)))


def _decision(node: Node, loss: Node, reason: str) -> Decision:
    """`node` is the linear layer, if any. It counts no matmul, as one that is left is decided on later."""
    linear = linear_at(node)
    *tokens, classes = examples(val(node if linear else loss.all_input_nodes[0]).shape)
    shape = math.prod(tokens), classes, *examples(val(linear.x).shape[-1:] if linear else [])
    label = "forward" if needs_gradient(loss) else "inference"
    return Decision(label, module_of(node), location_of(node), shape, reason, products=0)


def _fuse(
    module: GraphModule, linear: Linear, path: list[Node], settings: Settings
) -> tuple[Decision | None, Returned | None]:
    loss, dtype = path[-1], val(linear.node).dtype
    is_loss = operator_of(loss) != "gather"
    try:
        match = matched(linear, path)
        if not (is_loss or match.pick.logits.values.is_normalised or match.logsumexps):
            return None, None
        is_loss = True
        if not settings.interpreter and (objection := why_no_estimates(val(loss).device)):
            raise Unsupported(objection)
        options = _options(match, settings)
        gain = saving(match, options, settings.any_size)
        rewrite = (DistributedRewrite if is_distributed(val(loss)) else Rewrite)(match, options)
    except Unsupported as fault:
        left = _decision(linear.node, loss, f"its cross-entropy stays apart, as {fault}")
        return left if is_loss else None, None
    decision = replace(_decision(linear.node, loss, ""), shape=match.problem, products=1)
    route, returned = rewrite.commit(module)
    programs = programs_for(options, dtype, match.pick.logits.values.bias is not None)
    first = programs.statistics if route in (Route.NEVER, Route.AGAIN) else programs.exponentials
    stored = ", and the logits are stored once" * bool(options.stored)
    reason = f"its cross-entropy in {_GEMMS[route]}{stored}; it should save {gain:.0f} us"
    return replace(decision, reason=reason, program=first.text), returned


def fuse_losses(module: GraphModule, settings: Settings) -> tuple[list[Decision], Callable[[Any], Any]]:
    """Also gives what must wrap the compiled graph."""
    graph, decisions, returned = module.graph, [], []
    losses = [each for each in graph.nodes if operator_of(each) in LOSSES]
    if losses:
        with editing(graph):
            for path in map(path_to, losses):
                if linear := linear_at(path[0]):
                    decision, logits = _fuse(module, linear, path, settings)
                    decisions += filter(None, [decision])
                    returned += filter(None, [logits])
                elif path[0].op == "placeholder" and operator_of(path[-1]) == "cross_entropy":
                    decisions.append(_decision(path[-1], path[-1], _OUTSIDE))
            build_losses(graph)
    wrap = return_operands(graph, returned)
    if losses:
        graph.lint()
        module.recompile()
    return decisions, wrap
