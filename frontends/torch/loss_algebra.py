"""The identities that give a linear layer's cross-entropy and its gradients with no pass over the logits.

A token has the logits z over N classes, and the target t. With the label smoothing ε,

    loss = logsumexp(z) - (1 - ε) z[t] - ε mean(z)

Let a be the gradient of its loss, and b that of its logsumexp, which a z-loss uses. For any offset c,
let E = exp(z - c) and let S be its sum. The softmax is E / S, so

    dz = r E - a (1 - ε) onehot(t) - a ε / N        where r = (a + b) / S

1. The second term goes into E[t]. Then dx = r (E W) and dW = Eᵀ (r x). The first GEMM's epilogue writes E,
   and the other two apply r, so S is not needed until E has been written. E[t] is usually the largest entry,
   so r makes up for its rounding.
2. The third term is the same for all classes, so it adds a matrix of rank one to dx and to dW.
3. The offset is z[t], which takes no GEMM to find, and with which S is at least 1. If a token's loss is so
   large that S nears overflow, its E is found again with the largest logit as the offset.
4. A soft cap multiplies dz by its slope, and E takes that on.
5. Ranks that each have a part of the vocabulary use the same c, and add up their sums.

f16 lacks the range for 3, and 2 does not hold under 4. A first GEMM then finds only the logsumexp, and with
that as the offset a second one writes dz itself.

Here is all that has one value for each token, as columns. `loss_programs.py` has the GEMMs.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_SUM = 2.0**60
"""Of E. It leaves f32 room for the products in the other GEMMs, and bf16 room for r x."""
_NEARLY_ZERO = 2.0**-24
_LEAST_CORRECTED = 2.0**-120


def seeds(weights: Tensor, z_weights: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
    """a and b, for the sum of `weights * losses + z_weights * logsumexp ** 2`."""
    return weights, 2 * z_weights * logsumexp


@dataclass(frozen=True)
class Tokens:
    """This rank has `own_classes` of all the `classes`, from `first_class` on.

    In the methods, `others` is the sum of E without the target's entry, and `total` that of the logits.
    """

    classes: int
    first_class: int
    own_classes: int
    ignore_index: int
    every_logsumexp: bool
    smooths: bool

    def _is_needed(self, target: Tensor) -> Tensor:
        return (target != self.ignore_index) | self.every_logsumexp

    def _logit(self, target: Tensor, first: Tensor) -> Tensor:
        return first.where(self._is_needed(target), 0)

    def places(self, target: Tensor) -> tuple[Tensor, ...]:
        """The target's number among this rank's classes, and whether it is one of them."""
        own = target.clamp(0, self.classes - 1) - self.first_class
        return own.int(), (own >= 0) & (own < self.own_classes)

    def first_offset(self, target: Tensor, is_here: Tensor, logit: Tensor) -> Tensor:
        """This rank's term of it. A token that is not needed gets an E of zero, which cannot overflow."""
        return logit.where(is_here, 0).where(self._is_needed(target), math.inf)

    def second_offset(self, first: Tensor, others: Tensor, peak: Tensor) -> tuple[Tensor, ...]:
        """The offset, the number of each row that must be found again or else -1, and the end of those."""
        is_sound = others < _LARGEST_SUM
        rows = torch.arange(others.shape[0], dtype=torch.int32, device=others.device)[:, None]
        slots = rows.where(~is_sound, -1)
        return first.where(is_sound, peak), slots[:, 0], (slots + 1).amax(0)

    def losses(self, target: Tensor, plain: Tensor, logit: Tensor, total: Tensor, smoothing: float) -> Tensor:
        """From those with no smoothing."""
        if self.smooths:
            plain = plain + smoothing * (logit - total / self.classes)
        is_valid = (target >= 0) & (target < self.classes)
        return plain.where(is_valid, math.nan).where(target != self.ignore_index, 0)

    def results(
        self,
        target: Tensor,
        first: Tensor,
        second: Tensor,
        first_others: Tensor,
        second_others: Tensor,
        total: Tensor,
        smoothing: float,
    ) -> tuple[Tensor, ...]:
        """The loss, the logsumexp, and the offset and the `others` that hold."""
        logit, offset = self._logit(target, first), self._logit(target, second)
        others = first_others.where(first_others < _LARGEST_SUM, second_others)
        logarithm = ((logit - offset).expm1() + others).log1p()  # so that a loss near zero keeps its digits
        losses = self.losses(target, offset - logit + logarithm, logit, total, smoothing)
        return losses, offset + logarithm, offset, others

    def _masked(self, target: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.where(target != self.ignore_index, 0), b.where(self._is_needed(target), 0)

    def factors(
        self,
        target: Tensor,
        first: Tensor,
        slope: Tensor,
        offset: Tensor,
        others: Tensor,
        a: Tensor,
        b: Tensor,
        smoothing: float,
        steepness: float,
    ) -> tuple[Tensor, ...]:
        """E[t], r, and what label smoothing adds to each class's dz."""
        (a, b), own = self._masked(target, a, b), (self._logit(target, first) - offset).exp()
        both = (a + b).where(a != -b, a * _NEARLY_ZERO)
        entry = ((b + a * smoothing) * own - a * (1 - smoothing) * others) / both
        entry = (entry * slope).where(both != 0, 0)
        rounded = entry.to(torch.bfloat16)
        correction = (entry / rounded.float()).where(entry.abs() > _LEAST_CORRECTED, 1)
        scale = correction * both * steepness / (own + others)
        return rounded, scale, a * (-smoothing * steepness / self.classes)

    def results_and_factors(
        self,
        target: Tensor,
        first: Tensor,
        second: Tensor,
        first_others: Tensor,
        second_others: Tensor,
        total: Tensor,
        slope: Tensor,
        weights: Tensor,
        z_weights: Tensor,
        smoothing: float,
        steepness: float,
        z_factor: float,
    ) -> tuple[Tensor, ...]:
        """The loss, the logsumexp and the `factors`, for the weighted sum that `seeds` differentiates."""
        sums = first_others, second_others, total
        losses, logsumexp, offset, others = self.results(target, first, second, *sums, smoothing)
        given = slope, offset, others, *seeds(weights, z_factor * z_weights, logsumexp)
        return losses, logsumexp, *self.factors(target, first, *given, smoothing, steepness)

    def factors_of_dz(
        self,
        target: Tensor,
        first: Tensor,
        slope: Tensor,
        logsumexp: Tensor,
        a: Tensor,
        b: Tensor,
        smoothing: float,
    ) -> tuple[Tensor, ...]:
        """Where a GEMM writes dz over a size: its entry at t, its softmax's gain, its floor, and the size.

        f16 needs both dz and the scaled x to be near 1.
        """
        a, b = self._masked(target, a, b)
        size = torch.maximum(a.abs(), b.abs()).clamp(min=_NEARLY_ZERO**4)
        a, b = a / size, b / size
        below, floor = (self._logit(target, first) - logsumexp).clamp(max=0), a * (smoothing / self.classes)
        return (a * below.expm1() + b * below.exp() + a * smoothing - floor) * slope, a + b, floor, size
