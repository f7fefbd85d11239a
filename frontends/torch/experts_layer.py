"""A layer of experts and its gradients, in SonicMoE's algebra.

With s for each row's routing weight, and rows sorted by expert:

    H = X[token] W1      A = gate(H)      O[t] = sum over t's rows of s * (A W2)

Only X, H and the routing are kept. The epilogue of G = dO[token] W2ᵀ reloads H, and gives

    dH = gate'(H) (s * G)      ds = rowsum(G * A)      s * A

from which dW2 = (s * A)ᵀ dO[token], dW1 = X[token]ᵀ dH, and dX[t] = sum over t's rows of dH W1ᵀ.
Each projection is a node of its own, so that autograd frees H before dW1 is allocated.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .conversions import element_for
from .experts_programs import ONES, ExpertsPrograms


class _Routing(NamedTuple):
    """As in `experts_programs.py`. `choice` has each row's place among all the tokens' choices."""

    choice: Tensor
    token: Tensor
    row: Tensor
    ends: Tensor


def _routing(index: Tensor, experts: int) -> _Routing:
    """The sort is stable, which fixes the order of every sum. Choices of no expert go after the last end."""
    narrow = torch.int16 if experts < 2**15 else torch.int32  # a radix sort takes a pass for each byte
    keys = index.flatten().clamp(-1, experts).remainder(experts + 1).to(narrow)
    ordered, order = keys.sort(stable=True)
    numbers = torch.arange(experts, dtype=narrow, device=index.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
    rows = torch.arange(keys.shape[0], dtype=torch.int32, device=index.device)
    row = torch.empty_like(rows).scatter_(0, order, rows).masked_fill_(keys == experts, -1)
    choice = order.int()
    return _Routing(choice, choice // index.shape[1], row.view(index.shape), ends)


class _Up(torch.autograd.Function):
    """Gives A and H. The whole gradient comes back through H."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, r: _Routing, p: ExpertsPrograms
    ) -> tuple[Tensor, Tensor]:
        a, h = p.run(p.up(keeps_h=True), x, w, b, r.token, r.ends)
        ctx.programs = p
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, w, r.token, r.row, r.ends)
        ctx.mark_non_differentiable(a)
        ctx.set_materialize_grads(False)
        return a, h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, dh: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        p: ExpertsPrograms = ctx.programs
        x, w, token, row, ends = ctx.saved_tensors
        wants_x, wants_w, wants_b = ctx.needs_input_grad[:3]
        dx = dw = db = None
        if wants_x:  # first, so that its workspace is free again before dW1 is allocated
            (dx,) = p.run(p.input_gradient(), dh, w, row, ends)
        if wants_w:
            (dw,) = p.run(p.weight_gradient(is_up=True), x, dh, token, ends)
        if wants_b:
            (db,) = p.run(p.up_bias_gradient(), dh, dh.new_ones(dh.shape[0], ONES), ends)
        return dx, dw, db, None, None


def _down(
    a: Tensor, w: Tensor, b: Tensor | None, s: Tensor, r: _Routing, p: ExpertsPrograms, dtype: torch.dtype
) -> Tensor:
    return p.run(p.down(str(element_for(dtype))), a, w, b, s, r.row, r.ends)[0]


class _Down(torch.autograd.Function):
    """Reads A, but is differentiated as a function of H."""

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        w: Tensor,
        b: Tensor | None,
        s: Tensor,
        a: Tensor,
        index: Tensor,
        r: _Routing,
        p: ExpertsPrograms,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.programs = p
        ctx.save_for_backward(h, w, b, s, None if b is None else index.long().contiguous(), *r)
        return _down(a, w, b, s, r, p, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        p: ExpertsPrograms = ctx.programs
        h, w, b, s, index, choice, token, row, ends = ctx.saved_tensors
        wants_h, wants_w, wants_b, wants_s = ctx.needs_input_grad[:4]
        do, found = given.to(h.dtype).contiguous(), dict[str, Tensor]()
        if names := ["dh"] * wants_h + ["scaled"] * wants_w + ["ds"] * wants_s:
            by_row = s.flatten().index_select(0, choice)[:, None]
            results = p.run(p.gate_gradient(names), do, w, h, by_row, row, token, ends)
            found = dict(zip(names, results, strict=True))
        dw, db, ds = None, None, found.get("ds")
        if wants_w:
            (dw,) = p.run(p.weight_gradient(is_up=False), do, found["scaled"], token, ends)
        if wants_b:
            (db,) = p.run(p.down_bias_gradient(), do, s, index, ends)
        if wants_s and b is not None:
            (ds,) = p.run(p.with_bias_terms(), do, b, ds, index, row)
        return found.get("dh"), dw, db, ds, None, None, None, None, None


@torch.compiler.allow_in_graph
def experts_layer(
    x: Tensor,
    index: Tensor,
    s: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    dtype: torch.dtype,
    *settings: Any,
) -> Tensor:
    """The result has `dtype`. `settings` are the fields of `ExpertsPrograms`, as Dynamo passes no object."""
    p, r = ExpertsPrograms(*settings), _routing(index, w1.shape[0])
    x, s = x.contiguous(), s.float().contiguous()
    learns = any(each is not None and each.requires_grad for each in (x, s, w1, b1, w2, b2))
    if not (learns and torch.is_grad_enabled()):
        (a,) = p.run(p.up(keeps_h=False), x, w1, b1, r.token, r.ends)
        return _down(a, w2, b2, s, r, p, dtype)
    both: Any = _Up.apply(x, w1, b1, r, p)
    result = _Down.apply(both[1], w2, b2, s, both[0], index, r, p, dtype)
    assert isinstance(result, Tensor)
    return result
