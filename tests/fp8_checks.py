"""The checks of `convert_to_fp8` that run on a GPU and on the CPU."""

import copy

import torch
import torch.nn.functional as F
from fgc.frontends.torch import convert_to_fp8
from torch import nn
from torch_checks import error

TOLERANCE = 0.09
"""Rounding to E4M3 errs by about 2.6%, and a gradient of the MLP follows from up to eight such casts."""


class Mlp(nn.Module):
    def __init__(self, width=128, inner=256, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down = nn.Linear(inner, width, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _ScaledByLines(torch.autograd.Function):
    """torchao's recipes in short: each GEMM casts its operands, with scales for lines or for the tensor."""

    @staticmethod
    def product(a, b, by_lines):
        """`a @ b.T`"""
        casts, scales = [], []
        for each in (a, b):
            peak = (
                (each.abs().amax(1, keepdim=True) if by_lines else each.abs().max()).float().clamp(min=1e-12)
            )
            casts.append((each * (448 / peak)).clamp(-448, 448).to(torch.float8_e4m3fn).contiguous())
            scales.append(peak / 448)
        given = (scales[0].new_ones(()),) * 2 if by_lines else scales
        y = torch._scaled_mm(casts[0], casts[1].T, *given, out_dtype=a.dtype)
        # Not in place: under PyTorch 2.11's Dynamo such a result gets no gradient, whatever the backend.
        return (y * (scales[0] * scales[1].T)).to(y.dtype) if by_lines else y

    @staticmethod
    def forward(ctx, x, weight, by_lines):
        ctx.save_for_backward(x, weight)
        ctx.by_lines = by_lines
        return _ScaledByLines.product(x, weight, by_lines)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), product = ctx.saved_tensors, _ScaledByLines.product
        return product(dy, weight.T, ctx.by_lines), product(dy.T, x.T, ctx.by_lines), None


def scaled_by_lines(model, by_lines, device="cpu"):
    """As `converted`, for an MLP of a matrix."""
    exact = copy.deepcopy(model.to(device, torch.bfloat16)).float()
    for layer in model.children():
        layer.forward = lambda x, weight=layer.weight: _ScaledByLines.apply(x, weight, by_lines)
    return model, exact


def converted(model, device="cpu", dtype=torch.bfloat16):
    """The model in fp8, and a copy in float32."""
    exact = copy.deepcopy(model.to(device, dtype)).float()
    assert not convert_to_fp8(model).left
    return model, exact


def step(model, call, x, given):
    """The result, and the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    y = call(x)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], given.to(y.dtype))]


def check_step(model, exact, call, *tokens, tolerance=TOLERANCE):
    """Everything is near float32's, and no further from it than the same recipe's in eager."""
    like = next(model.parameters())
    x, given = torch.randn(2, *tokens, like.shape[1], device=like.device).to(like.dtype)
    wanted = step(exact, exact, x.float(), given)
    found, eager = step(model, call, x, given), step(model, model, x, given)
    for own, other, reference in zip(found, eager, wanted, strict=True):
        assert own.dtype == other.dtype == like.dtype
        assert error(own, reference) < min(tolerance, 1.1 * error(other, reference) + 2**-8)


def check_special_values(model, call):
    """For one layer with no bias. A NaN or an infinity reaches all that it would in float32, in its row."""
    x, given = torch.randn(2, 256, model.in_features, device=model.weight.device).to(model.weight.dtype)
    x[:128], given[:128] = 0, 0
    y, dx, dw = step(model, call, x, given)
    assert not y[:128].any() and not dx[:128].any()
    assert y[128:].any() and all(each.isfinite().all() for each in (y, dx, dw))
    assert not any(each.any() for each in step(model, call, x * 0, given * 0))
    for value in (torch.nan, torch.inf, -torch.inf):
        x[130, 5], given[140, 7] = value, value
        y, dx, dw = (~each.isfinite() for each in step(model, call, x, given))
        assert y[130].all() and dx[140].all() and dw[:, 5].all() and dw[7].all()
        assert y.any(1).sum() == dx.any(1).sum() == 1
