"""The loss's custom ops, with their fake implementations and their derivative.

`fgc::loss_forward`, `fgc::loss_backward` and `fgc::loss_weight_gradient` are opaque to a compiler, and hold
the loop over the chunks. `fgc::token_losses` joins them for autograd, and a compiler traces through it. Each
takes its options as JSON, so a graph that calls it means the same in any process.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...dialects.core.types import Element
from . import loss_chunks, private
from .conversions import DTYPES
from .custom_ops import composite, opaque
from .loss_algebra import seeds
from .loss_chunks import ALIGNMENT, Gradients, Problem, new_exponentials
from .loss_options import LossOptions, Route, decoded
from .loss_programs import programs_for
from .replay import replayed

_IN_FORWARD = Route.AT_ONCE, Route.WEIGHT_LATER


class TokenLosses(NamedTuple):
    """The results of `token_losses`, in f32 but for the logits.

    With no `weights`, the first two carry the gradients. Otherwise only `handle` does: it is zero, with the
    gradients of the sum of `weights * losses + z_weights * logsumexp ** 2`.
    """

    losses: Tensor
    logsumexp: Tensor
    handle: Tensor
    logits: Tensor
    """With no gradient, and with no columns unless the options ask for them."""


def _f32(like: Tensor, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _new_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    shapes = x.shape, weight.shape, (weight.shape[0], ALIGNMENT)
    return Gradients(*(_f32(x, *shape) if want else None for shape, want in zip(shapes, wanted, strict=True)))


def _forward_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool], route: Route) -> Gradients:
    return _new_gradients(x, weight, [wanted[0], wanted[1] and route is Route.AT_ONCE, wanted[2]])


def _present(gradients: Gradients) -> list[Tensor]:
    return [each for each in gradients if each is not None]


def _new_logits(x: Tensor, weight: Tensor, options: LossOptions) -> Tensor:
    columns = weight.shape[0] if options.stored else 0
    return x.new_empty(x.shape[0], columns, dtype=DTYPES[Element(options.stored_element)])


@replayed
def _forward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weights: Tensor | None,
    z_weights: Tensor | None,
    encoded: str,
    wanted: list[bool],
) -> list[Tensor]:
    """The losses and the logsumexps as columns, the logits, and what the route keeps for the gradients."""
    options = decoded(encoded)
    route = options.route(x.dtype, any(wanted), weights is not None)
    problem, logits = Problem(options, x, weight, target, bias), _new_logits(x, weight, options)
    stored = logits if options.stored else None
    if route is Route.FROM_HELD:
        held = new_exponentials(x, len(x), len(weight))
        losses, logsumexp, *sums = problem.exponentials(stored, held)
        return [losses, logsumexp, logits, held, *sums]
    if route not in _IN_FORWARD:
        return [*problem.statistics(stored), logits]
    gradients = _forward_gradients(x, weight, wanted, route)
    held = new_exponentials(x, len(x), len(weight)) if route is Route.WEIGHT_LATER else None
    losses, logsumexp, *_ = problem.exponentials(stored, held, gradients, weights, z_weights)
    results = [losses, logsumexp, logits, *_present(gradients)]
    if held is None or problem.scale is None:
        return results
    return [*results, held, problem.scale, *([problem.weight_shift()] if options.smoothing else [])]


def _fake_forward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Any,
    weights: Any,
    z_weights: Any,
    encoded: str,
    wanted: Any,
) -> list[Tensor]:
    options, tokens = decoded(encoded), x.shape[0]
    route = options.route(x.dtype, any(wanted), weights is not None)
    results = [_f32(x, tokens, 1), _f32(x, tokens, 1), _new_logits(x, weight, options)]
    if route is Route.FROM_HELD:
        results += [new_exponentials(x, tokens, weight.shape[0]), _f32(x, tokens, 1), _f32(x, tokens, 1)]
    if route in _IN_FORWARD:
        results += _present(_forward_gradients(x, weight, wanted, route))
    if route is Route.WEIGHT_LATER:
        results += [new_exponentials(x, tokens, weight.shape[0]), _f32(x, tokens, 1)]
        results += [_f32(x, x.shape[1])] if options.smoothing else []
    return results


@replayed
def _backward(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    kept: list[Tensor],
    a: Tensor,
    b: Tensor,
    encoded: str,
    wanted: list[bool],
) -> list[Tensor]:
    """A factor, and the gradients without it. `kept` has the logsumexps, or else what was held."""
    problem, gradients = Problem(decoded(encoded), x, weight, target, bias), _new_gradients(x, weight, wanted)
    if len(kept) == 1:
        return [problem.again(kept[0].detach(), a, b, gradients), *_present(gradients)]
    held, offset, others = kept
    problem.from_held(held, offset, others, a, b, gradients)
    return [a.new_ones(()), *_present(gradients)]


def _fake_backward(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [_f32(x), *_present(_new_gradients(x, weight, rest[-1]))]


@replayed
def _weight_gradient(
    x: Tensor, kept: list[Tensor], factor: Tensor, classes: int, dtype: torch.dtype, encoded: str
) -> list[Tensor]:
    """`kept` has E, its rows' scales, and with label smoothing the shift."""
    programs, gradient = (
        programs_for(decoded(encoded), x.dtype, False),
        x.new_empty(classes, x.shape[1], dtype=dtype),
    )
    given = dict(zip(("e", "scale", "shift"), kept, strict=False), x=x, factor=factor, dw=gradient)
    programs.run(programs.final_weight_gradient(dtype), given | {"e": kept[0][:, :classes]})
    return [gradient]


def _fake_weight_gradient(x: Tensor, *rest: Any) -> list[Tensor]:
    *_, classes, dtype, _ = rest
    return [x.new_empty(classes, x.shape[1], dtype=dtype)]


_INPUTS = "Tensor x, Tensor weight, Tensor target, Tensor? bias"
_WEIGHTS = "Tensor? weights, Tensor? z_weights"
_loss_forward = opaque(
    f"loss_forward({_INPUTS}, {_WEIGHTS}, str options, bool[] wanted) -> Tensor[]", _forward, _fake_forward
)
_loss_backward = opaque(
    f"loss_backward({_INPUTS}, Tensor[] kept, Tensor a, Tensor b, str options, bool[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
)
_loss_weight_gradient = opaque(
    "loss_weight_gradient(Tensor x, Tensor[] kept, Tensor factor, SymInt classes, "
    "ScalarType dtype, str options) -> Tensor[]",
    _weight_gradient,
    _fake_weight_gradient,
)
private.call_directly(_loss_forward, _forward)
private.call_directly(_loss_backward, _backward)
private.call_directly(_loss_weight_gradient, _weight_gradient)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        target, weights, z_weights, encoded, wanted = rest
        inputs = x, weight, target, bias
        losses, logsumexp, logits, *kept = _loss_forward(*inputs, weights, z_weights, encoded, wanted)
        ctx.encoded, ctx.wanted = encoded, wanted
        ctx.route = decoded(encoded).route(x.dtype, any(wanted), weights is not None)
        ctx.dtypes = [None if each is None else each.dtype for each in (x, weight, bias)]
        if ctx.route is Route.AT_ONCE:
            ctx.save_for_backward(*kept)
        elif ctx.route is Route.WEIGHT_LATER:
            ctx.classes = weight.shape[0]
            ctx.save_for_backward(*kept, x)
        else:
            ctx.save_for_backward(*inputs, weights, z_weights, *(kept or [logsumexp]))
        results = losses[:, 0].clone(), logsumexp[:, 0].clone(), losses.new_zeros(()), logits
        ctx.mark_non_differentiable(*(results[2:] if weights is None else (*results[:2], logits)))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        a, b, factor, _ = given
        wanted, final = list(ctx.wanted), None
        if ctx.route is Route.AT_ONCE:
            found = ctx.saved_tensors
        elif ctx.route is Route.WEIGHT_LATER:
            wanted[1], (*saved, x) = False, ctx.saved_tensors
            found, kept = saved[: sum(wanted)], saved[sum(wanted) :]
            (final,) = _loss_weight_gradient(x, kept, factor, ctx.classes, ctx.dtypes[1], ctx.encoded)
        else:
            x, weight, target, bias, weights, z_weights, *kept = ctx.saved_tensors
            if weights is None:
                a, b = (torch.zeros_like(kept[-1]) if each is None else each[:, None] for each in (a, b))
            else:
                z_weights = torch.zeros_like(weights) if z_weights is None else z_weights
                a, b = (each * factor for each in seeds(weights[:, None], z_weights[:, None], kept[0]))
            factor, *found = _loss_backward(x, weight, target, bias, kept, a, b, ctx.encoded, ctx.wanted)
        remaining = iter(found)
        dx, dw, db = (next(remaining) if want else None for want in wanted)
        gradients = zip((dx, dw, None if db is None else db[:, 0]), ctx.dtypes, strict=True)
        dx, dw, db = (None if each is None else _scaled(each, factor, to) for each, to in gradients)
        return dx, dw if final is None else final, db, *[None] * 5


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass, with no second tensor of f32."""
    return torch.mul(gradient, factor, out=gradient.new_empty(gradient.shape, dtype=dtype))


def planned(options: LossOptions, x: Tensor, weight: Tensor, may_defer: bool) -> LossOptions:
    """Says whether the tokens are one chunk. A dynamic count goes by its bounds, so it needs no guard."""
    classes, width = (private.example(each) or 1 for each in (options.classes or weight.shape[0], x.shape[1]))
    fits = private.most(x.shape[0]) <= loss_chunks.most_in_one_chunk(classes, width)
    return replace(options, is_one_chunk=may_defer and fits and not options.why_again(x.dtype))


def _token_losses(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weights: Tensor | None,
    z_weights: Tensor | None,
    encoded: str,
) -> Any:
    """The fields of `TokenLosses`. `x` is a matrix of the GEMMs' type, to which the weight is cast."""
    learns = torch.is_grad_enabled()
    wanted = [learns and each is not None and each.requires_grad for each in (x, weight, bias)]
    encoded = planned(decoded(encoded), x, weight, wanted[1] and weights is not None).encoded()
    return _Differentiable.apply(x, weight, bias, target.long(), weights, z_weights, encoded, wanted)


token_losses = composite(
    f"token_losses({_INPUTS}, {_WEIGHTS}, str options) -> (Tensor, Tensor, Tensor, Tensor)", _token_losses
)
