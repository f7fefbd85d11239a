"""One call of the loss: its GEMMs, a chunk of tokens at a time. Nothing here waits for the GPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import loss_columns, private_graphs
from .loss_algebra import Tokens
from .loss_options import LossOptions
from .loss_programs import Program, programs_for

ALIGNMENT = 8
"""The elements in 16 bytes, which TMA needs of a row."""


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


def tokens_of(options: LossOptions, own_classes: int) -> Tokens:
    classes = options.classes or own_classes
    places = classes, _first_class(classes, options.groups), own_classes
    return Tokens(*places, options.ignore_index, options.every_logsumexp, bool(options.smoothing))


class Problem:
    """Whatever has a value for each token is a column."""

    def __init__(
        self, options: LossOptions, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
    ) -> None:
        self.options, self.programs = options, programs_for(options, x.dtype, bias is not None)
        self.x, self.weight, self.target = x.detach(), weight.detach().to(x.dtype), target[:, None]
        self.bias = None if bias is None else bias.detach().float()
        self.tokens, self.smoothing = tokens_of(options, len(weight)), float(options.smoothing)
        self.step = max(chunk_size(self.tokens.classes), len(x) * options.is_one_chunk)
        self.own_target, self.columns, self.is_here = self._for_tokens(Tokens.places, self.target)
        self._shares: list[Tensor] = []
        self.last_scale: Tensor | None = None

    def _for_tokens(self, method: loss_columns.Method, *args: Any) -> list[Tensor]:
        return loss_columns.run(method, self.tokens, self.options.interpreter, *args)

    def _columns(self, count: int, length: int) -> tuple[Tensor, ...]:
        return self.x.new_empty(count, length, 1, dtype=torch.float32).unbind()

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

    def _inputs(self, rows: slice) -> dict[str, Any]:
        return {"x": self.x[rows], "w": self.weight, "b": self.bias, "target": self.own_target[rows]}

    def _run(self, program: Program, rows: slice, results: dict[str, Tensor], **more: Tensor) -> None:
        self.programs.run(program, results, **self._inputs(rows), **more)

    def _first_offset(self) -> tuple[Tensor, Tensor]:
        """And the slope at the target, which only the rank that has the target needs."""
        logit, slope = self._columns(2, len(self.x))
        self._run(self.programs.target_logit, slice(None), {"z": logit, "slope": slope})
        (term,) = self._for_tokens(Tokens.first_offset, self.target, self.is_here, logit)
        return self._over_shards("sum", term), slope

    def _whole_total(self, total: Tensor) -> Tensor:
        return self._over_shards("sum", total) if self.smoothing else total

    def statistics(self, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp, in one GEMM."""
        logsumexp, picked, total = self._columns(3, len(self.x))
        found = {"logsumexp": logsumexp, "picked": picked, "total": total}
        found |= {} if logits is None else {"logits": logits}
        for rows in self._chunks():  # which bounds the workspace for the tiles' partial results
            self._run(self.programs.statistics, rows, {name: each[rows] for name, each in found.items()})
        logit, total = self._over_shards("sum", picked), self._whole_total(total)
        if self.options.groups:
            peak = self._over_shards("max", logsumexp)
            logsumexp = peak + self._over_shards("sum", (logsumexp - peak).exp()).log()
        return self.tokens.losses(
            self.target, logsumexp - logit, logit, total, self.smoothing
        ), logsumexp.clone()

    def exponentials(
        self, logits: Tensor | None, held: Tensor | None, seeds: Seeds | None, gradients: Gradients
    ) -> list[Tensor]:
        """`Tokens.results` for all the tokens.

        E stays in `held`, if that is given. With `seeds`, each chunk's is used at once for the gradients.
        """
        (first, slope), found = self._first_offset(), []
        e_of = self._scratch() if held is None else lambda rows: held[rows, : len(self.weight)]
        for rows in self._chunks():
            e = e_of(rows)
            found.append(self._exponentials(rows, e, first[rows], None if logits is None else logits[rows]))
            if seeds:
                _, logsumexp, *sums = found[-1]
                self._use(rows, e, gradients, first[rows], slope[rows], *sums, *seeds(rows, logsumexp))
        return [torch.cat(each) for each in zip(*found, strict=True)] if found[1:] else found[0]

    def _exponentials(self, rows: slice, e: Tensor, first: Tensor, logits: Tensor | None) -> list[Tensor]:
        """A second GEMM finds again the rows that came near overflow. With none, it only launches."""
        (others, peak, total, again), inputs = self._columns(4, len(e)), self._inputs(rows)
        results = {"narrow": e, "sum": others, "peak": peak, "total": total}
        results |= {} if logits is None else {"logits": logits}
        self.programs.run(self.programs.exponentials, results, **inputs, offset=first)
        others, peak = self._over_shards("sum", others), self._over_shards("max", peak)
        second, slots, ends = self._for_tokens(Tokens.second_offset, first, others, peak)
        inputs |= {"e": e, "ends": ends, "slots": slots, "offset": second}
        self.programs.run(self.programs.repair, {"mended": e, "sum": again}, **inputs)
        sums = others, self._over_shards("sum", again), self._whole_total(total)
        return self._for_tokens(Tokens.results, self.target[rows], first, second, *sums, self.smoothing)

    def from_held(
        self, held: Tensor, offset: Tensor, others: Tensor, a: Tensor, b: Tensor, gradients: Gradients
    ) -> None:
        """It writes the targets' entries of E, and never reads them, so it can be called again."""
        columns = *self._first_offset(), offset, others, a, b
        for rows in self._chunks():
            self._use(rows, held.data[rows, : len(self.weight)], gradients, *(each[rows] for each in columns))

    def _use(self, rows: slice, e: Tensor, gradients: Gradients, *columns: Tensor) -> None:
        """`columns` are those of `Tokens.factors`."""
        numbers = self.smoothing, float(self.options.form.steepness)
        entry, scale, each_class = self._for_tokens(Tokens.factors, self.target[rows], *columns, *numbers)
        self._put(rows, e, entry)
        self._multiply(rows, e, scale, gradients)
        if self.smoothing:
            self._add_rank_one(rows, each_class, gradients)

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
        given = self.target, *self._first_offset(), logsumexp, a, b, self.smoothing
        entry, gain, floor, size = self.tokens.factors_of_dz(*given)
        largest, e_of = torch.cat([size, size.new_zeros(1, 1)]).max(), self._scratch()
        entry, scale = entry.to(self.x.dtype), size / largest
        for rows in self._chunks():
            e, columns = e_of(rows), {"offset": logsumexp[rows], "gain": gain[rows], "floor": floor[rows]}
            self._run(self.programs.logit_gradient, rows, {"narrow": e}, **columns)
            self._put(rows, e, entry[rows])
            self._multiply(rows, e, scale[rows], gradients)
        return largest * self.options.form.steepness

    def _put(self, rows: slice, e: Tensor, entry: Tensor) -> None:
        """Sets the entries of those targets that this rank has."""
        if e.numel():
            columns = self.columns[rows]
            if self.options.groups:
                entry = entry.where(self.is_here[rows], e.gather(1, columns))
            e.scatter_(1, columns, entry)

    def _multiply(self, rows: slice, e: Tensor, scale: Tensor, gradients: Gradients) -> None:
        """A chunk's share of the gradients, where dz is `scale * e`."""
        self.last_scale = scale
        if gradients.x is not None:
            given = {"e": e, "w": self.weight, "scale": scale}
            self.programs.run(self.programs.input_gradient, {"dx": gradients.x[rows]}, **given)
        program = self.programs.weight_gradients[bool(rows.start)]
        for total in (gradients.weight, gradients.bias):
            if total is not None:
                x = self.x[rows] if total is gradients.weight else e.new_ones(len(e), ALIGNMENT)
                self.programs.run(program, {"dw": total}, e=e, x=x, scale=scale, before=total)
