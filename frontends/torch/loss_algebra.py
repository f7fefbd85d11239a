"""A linear layer's cross-entropy and its gradients, in chunks of tokens, with no pass over the logits.

A token has the logits z over N classes, and the target t. With the label smoothing ε,

    loss = logsumexp(z) - (1 - ε) z[t] - ε mean(z)

Let a be the gradient of its loss, and b that of its logsumexp, which a z-loss uses. For any offset c,
let E = exp(z - c) and let S be its sum. The softmax is E / S, so

    dz = r E - a (1 - ε) onehot(t) - a ε / N        where r = (a + b) / S

1. The second term goes into E[t]. Then dx = r (E W) and dW = Eᵀ (r x). The first GEMM's epilogue writes E,
   and the other two apply r, so S is not needed until E has been written.
2. The third term is the same for all classes, so it adds a matrix of rank one to dx and to dW.
3. The offset is z[t], which takes no GEMM to find, and with which S is at least 1. If a token's loss is so
   large that S nears overflow, its E is found again with an offset near its largest logit.
4. A soft cap multiplies dz by its slope, and E takes that on.
5. Ranks that each have a part of the vocabulary use the same c, and add up their sums.

f16 lacks the range for 3, and 2 does not hold under 4. A first GEMM then finds only the logsumexp, and with
that as the offset a second one writes dz itself.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private_graphs
from .loss_options import LossOptions
from .loss_programs import Program, programs_for

ALIGNMENT = 8
"""The elements in 16 bytes, which TMA needs of a row."""
_LARGEST_SUM = 2.0**60
"""Of E. It leaves f32 room for the products in the other GEMMs, and bf16 room for r x."""
_NEARLY_ZERO = 2.0**-24


class Gradients(NamedTuple):
    """In f32, and None where they are not wanted. The bias's is the first of ALIGNMENT equal columns."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


Seeds = Callable[[slice, Tensor], tuple[Tensor, Tensor]]
"""Gives a and b for some tokens, from their logsumexp."""


def chunk_size(classes: int) -> int:
    """A small vocabulary takes more tokens, so that the GEMMs stay longer than their launches."""
    return 4096 * max(32768 // max(classes, 1), 1)


def most_in_one_chunk(classes: int, width: int) -> int:
    """A single chunk needs no f32 sum of the weight's gradient, and that memory holds more tokens' E."""
    return chunk_size(classes) + 2 * width


def new_exponentials(x: Tensor, tokens: Any, classes: Any) -> Tensor:
    """Its rows are padded, so that TMA can read them for any vocabulary."""
    return x.new_empty(tokens, (classes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _first_class(classes: int, groups: tuple[str, ...]) -> int:
    """This rank's, where each group cuts what the earlier ones left as `torch.chunk` does.

    It is found at each call, as ranks may take one compiled graph from a cache.
    """
    first = 0
    for group in map(private_graphs.group_named, groups):
        step = -(-classes // group.size())
        skipped = min(step * group.rank(), classes)
        first, classes = first + skipped, min(step, classes - skipped)
    return first


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """The wait ends when the flag is ready, so what is queued behind it keeps the GPU busy."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    copy = flag.to("cpu", non_blocking=True)
    ready = torch.cuda.current_stream(flag.device).record_event()
    return lambda: ready.synchronize() or bool(copy)


class _Sums:
    """The parts of S, from the target's logit less the offset and the sum over the other classes."""

    def __init__(self, below: Tensor, others: Tensor) -> None:
        self.own, self.others = below.exp(), others
        self.logarithm = (below.expm1() + others).log1p()  # so that a loss near zero keeps its digits


class Problem:
    """One call. Whatever has a value for each token is a column."""

    def __init__(
        self, options: LossOptions, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
    ) -> None:
        self.options, self.programs = options, programs_for(options, x.dtype, bias is not None)
        self.x, self.weight = x.detach(), weight.detach().to(x.dtype)
        self.bias = None if bias is None else bias.detach().float()
        self.classes = options.classes or len(weight)
        self.step = max(chunk_size(self.classes), len(x) * options.is_one_chunk)
        self._shares: list[Tensor] = []
        self.last_scale: Tensor | None = None

        nearest = target.clamp(0, self.classes - 1)[:, None]
        self.counts, self.is_valid = (target != options.ignore_index)[:, None], nearest == target[:, None]
        self.is_needed = self.counts | options.every_logsumexp
        self.target = (nearest - _first_class(self.classes, options.groups)).int()
        self.columns = self.target.clamp(0, max(len(weight) - 1, 0)).long()
        self.is_here = self.columns == self.target if len(weight) else torch.zeros_like(self.counts)

    def _column(self) -> Tensor:
        return self.x.new_empty(len(self.x), 1, dtype=torch.float32)

    def _chunks(self) -> Iterator[slice]:
        """With no tokens there is still one, which makes the weight's gradient zero."""
        return (slice(start, start + self.step) for start in range(0, max(len(self.x), 1), self.step))

    def _scratch(self) -> Callable[[slice], Tensor]:
        """Gives each chunk the same memory for its E."""
        e = new_exponentials(self.x, min(len(self.x), self.step), len(self.weight))
        return lambda rows: e[: len(self.x[rows]), : len(self.weight)]

    def _over_shards(self, kind: str, values: Tensor) -> Tensor:
        for group in self.options.groups:
            values = private_graphs.all_reduce(values, kind, group)
        return values

    def _run(self, program: Program, rows: slice, results: dict[str, Tensor], **more: Tensor) -> None:
        given = {"x": self.x[rows], "w": self.weight, "b": self.bias, "target": self.target[rows]}
        self.programs.run(program, results, **given, **more)

    def _target_logit(self) -> tuple[Tensor, Tensor]:
        """And the slope there, which only the rank that has the target needs."""
        logit, slope = self._column(), self._column()
        self._run(self.programs.target_logit, slice(None), {"z": logit, "slope": slope})
        return self._over_shards("sum", logit.where(self.is_here & self.is_needed, 0)), slope

    def _losses(self, plain: Tensor, logit: Tensor, total: Tensor | None) -> Tensor:
        """`plain` has no smoothing, and `total` is the sum of this rank's logits."""
        if total is not None and self.options.smoothing:
            mean = self._over_shards("sum", total) / self.classes
            plain = plain + self.options.smoothing * (logit - mean)
        return plain.where(self.is_valid, math.nan).where(self.counts, 0)

    def statistics(self, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp, in one GEMM."""
        program = self.programs.statistics
        found = {name: self._column() for name in program.results if name != "logits"}
        found |= {} if logits is None else {"logits": logits}
        for rows in self._chunks():  # which bounds the workspace for the tiles' partial results
            self._run(program, rows, {name: each[rows] for name, each in found.items()})
        logsumexp, logit = found["logsumexp"], self._over_shards("sum", found["picked"])
        if self.options.groups:
            peak = self._over_shards("max", logsumexp)
            logsumexp = peak + self._over_shards("sum", (logsumexp - peak).exp()).log()
        return self._losses(logsumexp - logit, logit, found.get("total")), logsumexp

    def exponentials(
        self, logits: Tensor | None, held: Tensor | None, seeds: Seeds | None, gradients: Gradients
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each token's loss, logsumexp, offset, and sum of E without the target.

        E stays in `held`, if that is given. With `seeds`, each chunk's is used at once for the gradients.
        """
        logit, slope = self._target_logit()
        offset, others, peak, total = logit.clone(), self._column(), self._column(), self._column()
        e_of = self._scratch() if held is None else lambda rows: held[rows, : len(self.weight)]
        may_wait = not is_capturing(self.x)
        program = self.programs.exponentials if may_wait else self.programs.exponentials_and_peak

        def sweep(checks: bool) -> bool:
            """Whether some sum came near overflow."""
            overflowed: Callable[[], bool] = bool
            for rows in self._chunks():
                e = e_of(rows)
                results = {"narrow": e, "sum": others[rows], "peak": peak[rows], "total": total[rows]}
                results |= {} if logits is None else {"logits": logits[rows]}
                self._run(program, rows, results, offset=self._exp_offset(rows, offset))
                if self.options.groups:
                    others[rows] = self._over_shards("sum", others[rows])
                if not may_wait:
                    self._repair(rows, e, offset, others, peak)
                elif checks and rows.stop >= len(self.x):
                    overflowed = _read_later(~(others < _LARGEST_SUM).all())
                if seeds:
                    sums = _Sums(logit[rows] - offset[rows], others[rows])
                    a, b = seeds(rows, offset[rows] + sums.logarithm)
                    self._use(rows, e, sums, slope[rows], a, b, gradients)
            return overflowed()

        if sweep(checks=True):
            offset = offset.where(others < _LARGEST_SUM, self.statistics(logits)[1]).where(self.is_needed, 0)
            sweep(checks=False)
        logarithm = _Sums(logit - offset, others).logarithm
        return self._losses(offset - logit + logarithm, logit, total), offset + logarithm, offset, others

    def _exp_offset(self, rows: slice, offset: Tensor) -> Tensor:
        """A token that is not needed gets an E of zero, which cannot overflow."""
        return offset[rows].where(self.is_needed[rows], math.inf)

    def _repair(self, rows: slice, e: Tensor, offset: Tensor, others: Tensor, peak: Tensor) -> None:
        """Finds again what came near overflow in a chunk. The device decides, so a CUDA graph can hold it."""
        is_sound = others[rows] < _LARGEST_SUM
        offset[rows] = offset[rows].where(is_sound, self._over_shards("max", peak[rows]))
        slots = torch.arange(len(e), dtype=torch.int32, device=e.device).masked_fill(is_sound[:, 0], -1)
        ends = torch.cat([slots, slots.new_full([1], -1)]).amax(0, keepdim=True) + 1
        results = {"mended": e, "sum": torch.empty_like(others[rows])}
        self._run(self.programs.repair, rows, results, e=e, ends=ends, slots=slots, offset=offset[rows])
        others[rows] = others[rows].where(is_sound, self._over_shards("sum", results["sum"]))

    def from_held(
        self, held: Tensor, offset: Tensor, others: Tensor, a: Tensor, b: Tensor, gradients: Gradients
    ) -> None:
        """It writes the targets' entries of E, and never reads them, so it can be called again."""
        logit, slope = self._target_logit()
        for rows in self._chunks():
            sums, e = _Sums(logit[rows] - offset[rows], others[rows]), held.data[rows, : len(self.weight)]
            self._use(rows, e, sums, slope[rows], a[rows], b[rows], gradients)

    def _use(
        self, rows: slice, e: Tensor, sums: _Sums, slope: Tensor, a: Tensor, b: Tensor, gradients: Gradients
    ) -> None:
        smoothing, a = self.options.smoothing, a.where(self.counts[rows], 0)
        b = b.where(self.is_needed[rows], 0)
        both = (a + b).where(a != -b, a * _NEARLY_ZERO)
        own = ((b + a * smoothing) * sums.own - a * (1 - smoothing) * sums.others) / both
        self._put(rows, e, (own * slope).where(both != 0, 0))
        steepness = self.options.form.steepness
        self._multiply(rows, e, both * steepness / (sums.own + sums.others), gradients)
        if smoothing:
            self._add_rank_one(rows, a * (-smoothing * steepness / self.classes), gradients)

    def _add_rank_one(self, rows: slice, each_class: Tensor, gradients: Gradients) -> None:
        """The last chunk does it for all, as that takes a pass over the weight and over its gradient."""
        self._shares = [*(self._shares if rows.start else []), each_class]
        if rows.stop < len(self.x):
            return
        shares = torch.cat(self._shares)
        if gradients.x is not None:
            gradients.x.addcmul_(shares, self.weight.sum(0, dtype=torch.float32))
        if gradients.weight is not None:
            gradients.weight.add_(self.weight_shift())
        if gradients.bias is not None:
            gradients.bias.add_(shares.sum())

    def weight_shift(self) -> Tensor:
        """What label smoothing adds to each row of the weight's gradient."""
        if not self._shares:
            return self.x.new_zeros(self.x.shape[1], dtype=torch.float32)
        return (self.x * torch.cat(self._shares)).sum(0)

    def again(self, logsumexp: Tensor, a: Tensor, b: Tensor, gradients: Gradients) -> Tensor:
        """Three GEMMs, of which the first writes dz. The gradients still lack the factor that it returns."""
        smoothing, (logit, slope) = self.options.smoothing, self._target_logit()
        a, b = a.where(self.counts, 0), b.where(self.is_needed, 0)
        # f16 needs both dz and the scaled x to be near 1.
        size = torch.maximum(a.abs(), b.abs()).clamp(min=_NEARLY_ZERO**4)
        a, b, largest = a / size, b / size, torch.cat([size, size.new_zeros(1, 1)]).max()
        below, floor = (logit - logsumexp).clamp(max=0), a * (smoothing / self.classes)
        own = (a * below.expm1() + b * below.exp() + a * smoothing - floor) * slope
        gain, scale, e_of = a + b, size / largest, self._scratch()
        for rows in self._chunks():
            e, given = e_of(rows), {"offset": logsumexp[rows], "gain": gain[rows], "floor": floor[rows]}
            self._run(self.programs.logit_gradient, rows, {"narrow": e}, **given)
            self._put(rows, e, own[rows])
            self._multiply(rows, e, scale[rows], gradients)
        return largest * self.options.form.steepness

    def _put(self, rows: slice, e: Tensor, own: Tensor) -> None:
        """Sets the entries of those targets that this rank has."""
        columns, own = self.columns[rows], own.to(e.dtype)
        if e.numel():
            e.scatter_(1, columns, own.where(self.is_here[rows], e.gather(1, columns)))

    def _multiply(self, rows: slice, e: Tensor, scale: Tensor, gradients: Gradients) -> None:
        """A chunk's share of the gradients, where dz is `scale * e`."""
        self.last_scale = scale
        if gradients.x is not None:
            self._run(self.programs.input_gradient, rows, {"dx": gradients.x[rows]}, e=e, scale=scale)
        program = self.programs.weight_gradients[bool(rows.start)]
        for total in (gradients.weight, gradients.bias):
            if total is not None:
                x = self.x[rows] if total is gradients.weight else e.new_ones(len(e), ALIGNMENT)
                self.programs.run(program, {"dw": total}, e=e, x=x, scale=scale, before=total)
