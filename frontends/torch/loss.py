"""`linear_cross_entropy`: a linear layer and its loss, in chunks of tokens, with no pass over the logits.

For any offset c of a token's logits z, let E = exp(z - c) and let S be its sum. The softmax is E / S, so

    dx = (E W) / S        dW = Eᵀ (x / S)

once the target's entry of E is replaced by its own gradient times S. The first GEMM's epilogue writes E, and
the other two apply S. The offset is the target's logit, which takes no GEMM to find. If a token's loss is so
large that E nears overflow, all is done again with the logsumexp as the offset, for one GEMM more.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .conversions import element_for
from .devices import why_no_kernels
from .flex_arguments import settings_of
from .loss_programs import LossPrograms

_CHUNK = 4096
_LARGEST_SUM = 2.0**60
"""Of E. It leaves f32 room for the products in the other GEMMs, and bf16 room for x / S."""
_ALIGNMENT = 8
"""The elements in 16 bytes, which TMA needs of a row."""
_NEARLY_ZERO = 2.0**-24


@dataclass(frozen=True)
class _Settings:
    programs: LossPrograms
    ignore_index: int
    reduction: str
    smoothing: float
    cap: float | None
    z_loss: float


class _Gradients(NamedTuple):
    """In f32, and None where they are not wanted."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class _Problem:
    """One call. Whatever has a value for each token is a column."""

    def __init__(self, s: _Settings, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
        self.s, self.programs, self.x, self.weight = s, s.programs, x.detach(), weight.detach()
        self.bias = [] if bias is None else [bias.detach().float()]
        self.counts = (target != s.ignore_index)[:, None]
        self.columns = target.clamp(0, len(weight) - 1)[:, None]
        self.is_valid, self.target = self.columns == target[:, None], self.columns.int()

    def _empty(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def _chunks(self) -> Iterator[slice]:
        """With no tokens there is still one, which makes the weight's gradient zero."""
        return (slice(start, start + _CHUNK) for start in range(0, max(len(self.x), 1), _CHUNK))

    def _on_logits(self, program: str, rows: slice, *more: Any, out: list[Tensor]) -> None:
        cap = [] if self.s.cap is None else [self.s.cap]
        self.programs.run(
            program, self.x[rows], self.weight, self.target[rows], *self.bias, *more, *cap, out=out
        )

    def _for_each_token(self, program: str, count: int) -> list[Tensor]:
        results = [self._empty(len(self.x), 1) for _ in range(count)]
        for rows in self._chunks():
            self._on_logits(program, rows, out=[each[rows] for each in results])
        return results

    def _losses(self, plain: Tensor, logsumexp: Tensor) -> Tensor:
        losses = plain + self.s.z_loss * logsumexp.square() if self.s.z_loss else plain
        return losses.where(self.is_valid, math.nan).where(self.counts, 0)[:, 0]

    def exact_losses(self) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp, in one GEMM."""
        logsumexp, picked, mean = self._for_each_token(self.programs.statistics, 3)
        wanted = picked.lerp(mean, self.s.smoothing) if self.s.smoothing else picked
        return self._losses(logsumexp - wanted, logsumexp), logsumexp

    def exact_gradients(self, logsumexp: Tensor, weights: Tensor, wanted: tuple[bool, ...]) -> _Gradients:
        """Of the losses' sum under these weights, in three GEMMs. E is then the logits' gradient."""
        s, (logit, slope) = self.s, self._for_each_token(self.programs.target_logit, 2)
        floor, pull = s.smoothing / len(self.weight), 2 * s.z_loss * logsumexp
        below = (logit - logsumexp).clamp(max=0)
        own = (below.expm1() + pull * below.exp() + (s.smoothing - floor)) * slope
        scale = weights[:, None] * self.counts
        return self._gradients(logsumexp, 1 + pull, floor, wanted, lambda rows, _: (own[rows], scale[rows]))[
            0
        ]

    def at_once(self, wanted: tuple[bool, ...]) -> tuple[Tensor, _Gradients] | None:
        """The losses, and the gradients of their sum, in three GEMMs. None if E came near overflow."""
        logit, slope = self._for_each_token(self.programs.target_logit, 2)

        def finish(rows: slice, others: Tensor) -> tuple[Tensor, Tensor]:
            pull = 2 * self.s.z_loss * (logit[rows] + others.log1p())
            gain = (1 + pull).where(pull != -1, _NEARLY_ZERO)
            return (pull - others) / gain * slope[rows], gain / (1 + others) * self.counts[rows]

        offset = logit.where(self.counts, math.inf)
        gradients, others = self._gradients(offset, torch.ones_like(logit), 0.0, wanted, finish)
        if not (others < _LARGEST_SUM).all():
            return None
        return self._losses(others.log1p(), logit + others.log1p()), gradients

    def _gradients(
        self,
        offset: Tensor,
        gain: Tensor,
        floor: float,
        wanted: tuple[bool, ...],
        finish: Callable[[slice, Tensor], tuple[Tensor, Tensor]],
    ) -> tuple[_Gradients, Tensor]:
        """Also gives the sums of E without the targets.

        From a chunk's sums, `finish` finds its targets' entries of E, and what scales E to the gradient.
        """
        x, programs, vocabulary = self.x, self.programs, len(self.weight)
        shapes = x.shape, self.weight.shape, (vocabulary, _ALIGNMENT)
        dx, dw, db = (
            self._empty(*shape) if want else None for shape, want in zip(shapes, wanted, strict=True)
        )
        held = min(len(x), _CHUNK)
        chunk = x.new_empty(held, vocabulary + -vocabulary % _ALIGNMENT)[:, :vocabulary]
        others, ones = self._empty(len(x), 1), x.new_ones(held, _ALIGNMENT)
        for rows in self._chunks():
            e = chunk[: len(x[rows])]
            self._on_logits(
                programs.exponentials, rows, offset[rows], gain[rows], floor, out=[e, others[rows]]
            )
            own, scale = finish(rows, others[rows])
            e.scatter_(1, self.columns[rows], own.to(e.dtype))
            if dx is not None:
                programs.run(programs.input_gradient, e, self.weight, scale, out=[dx[rows]])
            for total, right in ((dw, x[rows]), (db, ones[: len(e)])):
                if total is not None:
                    before = [total] * bool(rows.start)
                    programs.run(
                        programs.weight_gradient(bool(before)), e, right, scale, *before, out=[total]
                    )
        return _Gradients(dx, dw, None if db is None else db[:, 0]), others


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, s: _Settings, learns: bool
    ) -> Tensor:
        problem, wanted = _Problem(s, x, weight, target, bias), ctx.needs_input_grad[:3]
        # E needs bf16's range, and its check waits for the GPU. Smoothing needs S before E is written.
        is_quick = x.dtype == torch.bfloat16 and s.reduction != "none" and not s.smoothing
        found = (
            problem.at_once(wanted) if learns and any(wanted) and is_quick and not _is_capturing(x) else None
        )
        ctx.settings, ctx.has_gradients = s, found is not None
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        divisor = problem.counts.sum() if s.reduction == "mean" else target.new_ones(())
        if found is not None:
            losses = found[0]
            ctx.save_for_backward(divisor, *found[1])
        else:
            losses, logsumexp = problem.exact_losses()
            ctx.save_for_backward(divisor, logsumexp, x, weight, target, bias)
        return losses if s.reduction == "none" else losses.sum() / divisor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        divisor, *saved = ctx.saved_tensors
        factor, gradients = given / divisor.clamp(min=1), saved
        if not ctx.has_gradients:
            logsumexp, *inputs = saved
            weights = factor.expand(len(logsumexp))
            # The weights go into x, in which f16 needs them to be near 1.
            factor = torch.cat([weights.abs(), weights.new_full([1], _NEARLY_ZERO**4)]).max()
            problem = _Problem(ctx.settings, *inputs)
            gradients = problem.exact_gradients(logsumexp, weights / factor, ctx.needs_input_grad[:3])
        results = (
            None if each is None else torch.mul(each, factor, out=each.new_empty(each.shape, dtype=dtype))
            for each, dtype in zip(gradients, ctx.dtypes, strict=True)
        )
        return *results, None, None, None


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    for each in (x, weight, target, *([] if bias is None else [bias])):
        if type(each) not in (Tensor, torch.nn.Parameter) or each.device != x.device:
            raise TypeError(
                f"all need to be plain tensors on one device, got {type(each).__name__} on {each.device}"
            )
    if x.dtype != weight.dtype or x.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"input and weight need to be both bfloat16 or both float16, got {x.dtype} and {weight.dtype}"
        )
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target needs class numbers of int32 or int64, got {target.dtype}")
    if weight.dim() != 2 or not len(weight) or x.shape != (*target.shape, weight.shape[1]):
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, weight, target))
        raise ValueError(f"input, weight and target need the shapes (..., K), (N, K) and (...), got {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias needs the shape ({len(weight)},), got {tuple(bias.shape)}")


@torch.compiler.disable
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
    token's logsumexp. `kernel_options` may hold `fast_math` and `interpreter`.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction needs "mean", "sum" or "none", got {reduction!r}')
    if not 0 <= label_smoothing <= 1 or not (softcap is None or 0 < softcap < math.inf):
        raise ValueError(
            f"label_smoothing needs 0 to 1 and softcap a positive number, got {label_smoothing}, {softcap}"
        )
    if unknown := set(kernel_options or {}) - {"fast_math", "interpreter"}:
        raise ValueError(
            f"linear_cross_entropy has no kernel option {min(unknown)!r}; it has fast_math and interpreter"
        )
    fast_math, _, interpreter, _ = settings_of(kernel_options or {})
    if torch.is_autocast_enabled(device := input.device.type):
        input, weight = (each.to(torch.get_autocast_dtype(device)) for each in (input, weight))
    _check(input, weight, target, bias)
    if not interpreter and (objection := why_no_kernels(input.device)):
        raise RuntimeError(f"{objection}; the kernel option 'interpreter' runs without one")
    element = str(element_for(input.dtype))
    programs = LossPrograms(element, bias is not None, softcap is not None, fast_math, interpreter)
    settings = _Settings(
        programs, ignore_index, reduction, float(label_smoothing), softcap and float(softcap), z_loss
    )
    tokens = input.reshape(target.numel(), weight.shape[1])
    loss = _Loss.apply(tokens, weight, bias, target.reshape(-1).long(), settings, torch.is_grad_enabled())
    assert isinstance(loss, Tensor)
    return loss.view(target.shape) if reduction == "none" else loss
