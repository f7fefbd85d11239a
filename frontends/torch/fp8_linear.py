"""A linear layer in DeepSeek-V3's block recipe.

fp8 tensor cores need K contiguous in both operands. So the input, the weight and the output's gradient are
each cast twice, once for each GEMM that reads them, with blocks that run along that GEMM's K.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fp8_matmul import BLOCK, block_scaled_mm
from .loss_shards import is_distributed

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_LEAST_PEAK = 2.0**-100
"""A block of zeros is scaled as if this were its maximum. The scale and its inverse stay normal in f32."""


def _cast(blocks: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    """The elements in fp8, and their scales. A NaN or an infinity gives a scale and an element like it."""
    wide = blocks.float()
    peak = wide.abs().amax(axes, keepdim=True).clamp(min=_LEAST_PEAK)
    return (wide * (_LARGEST / peak)).to(_FP8), (peak * (1 / _LARGEST)).squeeze(axes)


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in blocks of 1 x 128."""
    elements, scales = _cast(x.unflatten(1, (-1, BLOCK)), 2)
    return elements.flatten(1).contiguous(), scales


def _transposed_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.T` in blocks of 1 x 128, with zeros to fill the last."""
    if x.shape[0] % BLOCK:
        x = F.pad(x, (0, 0, 0, BLOCK - x.shape[0] % BLOCK))
    elements, scales = _cast(x.unflatten(0, (x.shape[0] // BLOCK, BLOCK)), 1)
    return elements.flatten(0, 1).T.contiguous(), scales.T


def _squares(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` in blocks of 128 x 128."""
    elements, scales = _cast(weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)), 1, 3)
    return elements.reshape(weight.shape), scales


class _Matmul(torch.autograd.Function):
    """`x @ weight.T`. It keeps the input in fp8, and the weight itself, which FSDP may free meanwhile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, trains_weight: bool) -> Tensor:
        ctx.input_dtype = x.dtype
        ctx.save_for_backward(weight, *(_transposed_rows(x) if trains_weight else ()))
        (a, scale_a), (b, scale_b) = _rows(x), _squares(weight)
        return block_scaled_mm(a, b.contiguous().T, scale_a, scale_b.T, BLOCK, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        (dy,), (weight, *kept) = given, ctx.saved_tensors
        dx = dw = None
        if ctx.needs_input_grad[0]:
            (a, scale_a), (b, scale_b) = _rows(dy), _squares(weight)
            dx = block_scaled_mm(a, b.T.contiguous().T, scale_a, scale_b, BLOCK, ctx.input_dtype)
        if kept:
            (a, scale_a), (b, scale_b) = _transposed_rows(dy), kept
            dw = block_scaled_mm(a, b.T, scale_a, scale_b.T, 1, weight.dtype)
        return dx, dw, None, None


class Fp8Linear(nn.Linear):
    """What `convert_to_fp8` makes of an `nn.Linear`."""

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if is_distributed(x) or is_distributed(self.weight):
            raise TypeError("an fp8 layer takes no DTensor; filter out the layers of tensor parallelism")
        if x.dtype not in DTYPES or self.weight.dtype not in DTYPES:
            raise TypeError(f"an fp8 layer needs bf16, f16 or f32, got {x.dtype} and {self.weight.dtype}")
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return torch.get_autocast_dtype(x.device.type)
        if x.dtype != self.weight.dtype:
            raise TypeError(f"the input is {x.dtype} and the weight is {self.weight.dtype}, with no autocast")
        return x.dtype

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._result_dtype(input)
        if not input.dim() or input.shape[-1] != self.in_features:
            raise ValueError(
                f"the input needs {self.in_features} features, got the shape {tuple(input.shape)}"
            )
        trains_weight = torch.is_grad_enabled() and self.weight.requires_grad
        y: Any = _Matmul.apply(input.reshape(-1, self.in_features), self.weight, dtype, trains_weight)
        if self.bias is not None:
            y = y + self.bias.to(dtype)
        # As in F.linear, the result is no view, on which FSDP2 would lose its hooks.
        return torch.ops.aten._unsafe_view(y, [*input.shape[:-1], self.out_features])
