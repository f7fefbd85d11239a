"""The backend's pass over Dynamo's graph that fuses each linear layer with its cross-entropy."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from .conversions import element_for
from .devices import why_no_estimates
from .dynamo_graphs import editing, needs_gradient, operator_of
from .fusing import Settings
from .graphs import Unsupported, examples, module_of, source_of, val
from .loss_logits import Linear
from .loss_matching import LOSSES, Match, linear_before, matched, saving
from .loss_options import LossOptions, Route
from .loss_programs import programs_for
from .loss_returned import Returned, return_operands
from .loss_rewriting import DistributedRewrite, Rewrite
from .loss_shards import is_distributed
from .reporting import Decision

_GEMMS = {
    Route.NEVER: "one GEMM",
    Route.AT_ONCE: "three GEMMs, a chunk of tokens at a time",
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


def _decision(linear: Linear, reason: str, learns: bool) -> Decision:
    position, x, result = source_of(linear.node), val(linear.x), val(linear.node)
    source = f"{os.path.basename(position.file)}:{position.line}" if position else linear.node.name
    shape = math.prod(examples(x.shape[:-1])), *examples([result.shape[-1], x.shape[-1]])
    return Decision("forward" if learns else "inference", module_of(linear.node), source, shape, reason)


def _fuse(
    module: GraphModule, linear: Linear, path: list[Node], settings: Settings
) -> tuple[Decision | None, Returned | None]:
    loss, dtype = path[-1], val(linear.node).dtype
    learns, is_loss = needs_gradient(loss), operator_of(loss) != "gather"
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
        # The backend goes on to decide about the matmul alone, and counts it then.
        left = replace(_decision(linear, f"its cross-entropy stays apart, as {fault}", learns), products=0)
        return left if is_loss else None, None
    decision = replace(_decision(linear, "", learns), shape=match.problem)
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
            for found in filter(None, map(linear_before, losses)):
                decision, logits = _fuse(module, *found, settings)
                decisions += filter(None, [decision])
                returned += filter(None, [logits])
    wrap = return_operands(graph, returned)
    if losses:
        graph.lint()
        module.recompile()
    return decisions, wrap
