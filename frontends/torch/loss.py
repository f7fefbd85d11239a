"""`linear_cross_entropy`: a linear layer and its loss, in chunks of tokens, with no pass over the logits."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .custom_ops import composite
from .devices import why_no_kernels
from .flex_arguments import settings_of
from .loss_ops import TokenLosses, token_losses
from .loss_options import Form, LossOptions
from .loss_shards import Ranks, is_distributed


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> None:
    """`dtype` is autocast's."""
    for each in (weight, target, *([] if bias is None else [bias])):
        if each.device != x.device:
            raise TypeError(f"all tensors need to be on one device, got {x.device} and {each.device}")
    dtypes = dtype or x.dtype, dtype or weight.dtype
    if dtypes not in ((torch.bfloat16,) * 2, (torch.float16,) * 2):
        raise TypeError(
            f"input and weight need to be both bfloat16 or both float16, got {dtypes[0]} and {dtypes[1]}"
        )
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target needs class numbers of int32 or int64, got {target.dtype}")
    if weight.dim() != 2 or not weight.shape[0] or x.shape != (*target.shape, weight.shape[1]):
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, weight, target))
        raise ValueError(f"input, weight and target need the shapes (..., K), (N, K) and (...), got {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias needs the shape ({weight.shape[0]},), got {tuple(bias.shape)}")


def _own_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: LossOptions,
    z_loss: float,
    sums: bool,
) -> Tensor:
    """Of plain tensors: each token's loss, or their sum."""
    tokens, flat = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1)
    counts = (flat != options.ignore_index).float()
    weights = (counts, counts * z_loss if z_loss else None) if sums else (None, None)
    found = TokenLosses(*token_losses(tokens, weight, flat, bias, *weights, options.encoded()))
    losses = found.losses
    if z_loss:
        losses = losses + z_loss * found.logsumexp.where(counts != 0, 0).square()
    return losses.sum() + found.handle if sums else losses.view(target.shape)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """Over no tokens it is NaN, and yet its gradients are zero."""
    return total / count.clamp(min=1) + (count - count) / count


def _whole_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    scale: float,
    cap: float | None,
    z_loss: float,
    fast_math: bool,
    interpreter: bool,
) -> Tensor:
    """Of plain tensors or DTensors. `scale` and `cap` are a `Form`'s."""
    if not interpreter and (objection := why_no_kernels(x.device)):
        raise RuntimeError(f"{objection}; the kernel option 'interpreter' runs without one")
    options = LossOptions(
        ignore_index, smoothing, Form(scale, cap), fast_math=fast_math, interpreter=interpreter
    )
    shape, ranks = target.shape, None
    if any(map(is_distributed, (x, weight, target, bias))):
        ranks = Ranks(x, weight, target, bias)
        options = replace(options, groups=ranks.groups, classes=int(weight.shape[0]))
        x, target = ranks.own_tokens(x), ranks.own_tokens(target)
        weight, bias = ranks.own_classes(weight), None if bias is None else ranks.own_classes(bias)
    loss = _own_loss(x, weight, target, bias, options, z_loss, sums=reduction != "none")
    if reduction == "none":
        return ranks.for_all_tokens(loss, shape) if ranks else loss
    loss = ranks.summed(loss) if ranks else loss
    if reduction == "mean":
        count = (target != ignore_index).sum()
        loss = _mean(loss, ranks.summed(count) if ranks else count)
    return ranks.replicated(loss) if ranks else loss


whole_loss = composite(
    "linear_cross_entropy(Tensor input, Tensor weight, Tensor target, Tensor? bias, int ignore_index, "
    "str reduction, float label_smoothing, float scale, float? cap, float z_loss, bool fast_math, "
    "bool interpreter) -> Tensor",
    _whole_loss,
)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    kernel_options: Mapping[str, bool] | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, weight, bias), target)` in f32, with gradients, over any leading axes.

    `softcap` makes each logit z `softcap * tanh(z / softcap)`. `z_loss` adds that times the square of each
    token's logsumexp. `kernel_options` may hold `fast_math` and `interpreter`. If any tensor is a DTensor,
    so is the result.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction needs "mean", "sum" or "none", got {reduction!r}')
    if not 0 <= label_smoothing <= 1 or not (softcap is None or 0 < softcap < math.inf):
        raise ValueError(
            f"label_smoothing needs 0 to 1 and softcap a positive number, got {label_smoothing}, {softcap}"
        )
    for name in kernel_options or {}:
        if name not in ("fast_math", "interpreter"):
            raise ValueError(
                f"linear_cross_entropy has no kernel option {name!r}; it has fast_math and interpreter"
            )
    fast_math, _, interpreter, _ = settings_of(kernel_options or {})
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    _check(input, weight, target, bias, dtype)
    scale = 1.0 if softcap is None else 1 / softcap
    settings = ignore_index, reduction, label_smoothing, scale, softcap, z_loss, fast_math, interpreter
    # In inference mode, a DTensor would take over the op.
    call = whole_loss if torch.compiler.is_compiling() else _whole_loss
    return call(input.to(dtype or input.dtype), weight, target, bias, *settings)
