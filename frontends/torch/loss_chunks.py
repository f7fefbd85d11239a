"""One call of the loss: its GEMMs, a chunk of tokens at a time. Nothing here waits for the GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import loss_columns, private_graphs
from .loss_algebra import Tokens
from .loss_options import LossOptions
from .loss_programs import programs_for

ALIGNMENT = 8
"""The elements in 16 bytes, which TMA needs of a row."""
LONGEST_EXTENT = 2**31 - 2**17
"""Of a tensor that a kernel takes."""


class Gradients(NamedTuple):
    """In f32, and None where they are not wanted. The bias's is the first of ALIGNMENT equal columns."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


NO_GRADIENTS = Gradients(None, None, None)
_RESULTS = "losses", "logsumexp", "offset", "others"
"""Those of `Tokens.results`."""
_FACTORS = "entry", "scale", "share"

Chunk = dict[str, Any]
"""The tensors that a chunk's kernels take or give, by their names in the programs."""


def chunk_size(classes: int) -> int:
    """A small vocabulary takes more tokens, so that the GEMMs stay longer than their launches."""
    return 4096 * max(32768 // max(classes, 1), 1)


def most_in_one_chunk(classes: int, width: int) -> int:
    """A single chunk needs no f32 sum of the weight's gradient, and that memory holds more tokens' E."""
    return chunk_size(classes) + 2 * width


def _aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def new_exponentials(x: Tensor, tokens: Any, classes: Any) -> Tensor:
    """Its rows are padded, so that TMA can read them for any vocabulary."""
    return x.new_empty(tokens, _aligned(classes))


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
        self.count, self.own_classes = x.shape[0], weight.shape[0]
        self.tokens, self.smoothing = tokens_of(options, self.own_classes), float(options.smoothing)
        self.steepness = float(options.form.steepness)
        self.step = max(chunk_size(self.tokens.classes), self.count * options.is_one_chunk)
        self.own_target, self.is_here = self._for_tokens(Tokens.places, self.target)
        self.scale: Tensor | None = None
        self._shares: Tensor | None = None

    def _for_tokens(self, method: loss_columns.Method, *args: Any, out: Any = None) -> list[Tensor]:
        return loss_columns.run(method, self.tokens, self.options.interpreter, args, out)

    def _columns(self, *names: str) -> dict[str, Tensor]:
        """Each has memory of its own, so it can be an op's result."""
        return {name: self.x.new_empty(self.count, 1, dtype=torch.float32) for name in names}

    def _scratch(self, length: int, e: Tensor | None, gradients: Gradients) -> Chunk:
        """What the chunks of this length share."""
        names, new = ("sum", "peak", "total", "again", "second"), self.x.new_empty
        columns = new(len(names), _aligned(length), 1, dtype=torch.float32)[:, :length].unbind()
        shared: Chunk = dict(zip(names, columns, strict=True))
        shared["slots"], shared["ends"] = new(length, dtype=torch.int32), new(1, dtype=torch.int32)
        shared["entry"] = new(length, 1, dtype=torch.bfloat16)
        if e is not None:
            shared["e"] = e[:length, : self.own_classes]
        if gradients.bias is not None:
            shared["ones"] = self.x.new_ones(length, ALIGNMENT)
        return shared | {"w": self.weight, "bias": self.bias}

    def _chunks(self, gradients: Gradients, has_e: bool, **whole: Tensor | None) -> Iterator[Chunk]:
        """With no tokens there is still one, which makes the weight's gradient zero.

        Unless `whole` has an E for all the tokens, each chunk gets the same memory for its own.
        """
        whole |= {"x": self.x, "target": self.own_target, "label": self.target, "dx": gradients.x}
        given = {name: each for name, each in whole.items() if each is not None}
        lengths = [min(self.step, self.count - at) for at in range(0, max(self.count, 1), self.step)]
        e = new_exponentials(self.x, lengths[0], self.own_classes) if has_e and "e" not in given else None
        shared = {length: self._scratch(length, e, gradients) for length in set(lengths)}
        parts = (each.split_with_sizes(lengths) if lengths[1:] else [each] for each in given.values())
        for number, own in enumerate(zip(*parts, strict=True)):
            yield shared[lengths[number]] | dict(zip(given, own, strict=True), is_later=number > 0)

    def _over_shards(self, kind: str, values: Tensor) -> Tensor:
        for group in self.options.groups:
            values = private_graphs.all_reduce(values, kind, group)
        return values

    def _first_offset(self) -> dict[str, Tensor]:
        """And the slope at the target, which only the rank that has the target needs."""
        found = self._columns("z", "slope")
        given = {"x": self.x, "w": self.weight, "bias": self.bias, "target": self.own_target}
        self.programs.run(self.programs.target_logit, given | found)
        (term,) = self._for_tokens(Tokens.first_offset, self.target, self.is_here, found["z"])
        return {"first": self._over_shards("sum", term), "slope": found["slope"]}

    def _whole_total(self, total: Tensor) -> Tensor:
        return self._over_shards("sum", total) if self.smoothing else total

    def statistics(self, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp, in one GEMM, whose workspace the chunks bound."""
        found = self._columns("logsumexp", "picked", "total")
        for chunk in self._chunks(NO_GRADIENTS, False, logits=logits, **found):
            self.programs.run(self.programs.statistics, chunk)
        logsumexp, total = found["logsumexp"], self._whole_total(found["total"])
        logit = self._over_shards("sum", found["picked"])
        if self.options.groups:
            peak = self._over_shards("max", logsumexp)
            logsumexp = peak + self._over_shards("sum", (logsumexp - peak).exp()).log()
        return self.tokens.losses(self.target, logsumexp - logit, logit, total, self.smoothing), logsumexp

    def exponentials(
        self,
        logits: Tensor | None,
        held: Tensor | None,
        gradients: Gradients = NO_GRADIENTS,
        weights: Tensor | None = None,
        z_weights: Tensor | None = None,
    ) -> list[Tensor]:
        """`Tokens.results` for all the tokens. E stays in `held`, if that is given.

        With `weights`, each chunk's E is used at once for the gradients, and only the first two are given.
        """
        found, more = self._columns(*_RESULTS[: 4 if weights is None else 2]), dict[str, Tensor]()
        if weights is not None:
            z_column = (weights if z_weights is None else z_weights)[:, None]
            more = self._factors() | {"weights": weights[:, None], "z_weights": z_column}
        e = None if held is None else held[:, : self.own_classes]
        for chunk in self._chunks(
            gradients, True, e=e, logits=logits, **self._first_offset(), **found, **more
        ):
            given = chunk["label"], chunk["first"], chunk["second"], *self._exponentials(chunk)
            results = [chunk[each] for each in found]
            if weights is None:
                self._for_tokens(Tokens.results, *given, self.smoothing, out=results)
                continue
            given += chunk["slope"], chunk["weights"], chunk["z_weights"], self.smoothing, self.steepness
            results += [chunk[each] for each in _FACTORS]
            self._for_tokens(Tokens.results_and_factors, *given, float(z_weights is not None), out=results)
            self._multiply(chunk, gradients)
        self._add_rank_one(gradients)
        return list(found.values())

    def _exponentials(self, chunk: Chunk) -> tuple[Tensor, ...]:
        """Gives both sums of E, and that of the logits.

        A second GEMM finds again the rows that came near overflow. With none, it only launches.
        """
        run, e, first, second = self.programs.run, chunk["e"], chunk["first"], chunk["second"]
        run(self.programs.exponentials, chunk | {"narrow": e, "offset": first})
        others, peak = self._over_shards("sum", chunk["sum"]), self._over_shards("max", chunk["peak"])
        self._for_tokens(
            Tokens.second_offset, first, others, peak, out=[second, chunk["slots"], chunk["ends"]]
        )
        run(self.programs.repair, chunk | {"mended": e, "sum": chunk["again"], "offset": second})
        return others, self._over_shards("sum", chunk["again"]), self._whole_total(chunk["total"])

    def from_held(
        self, held: Tensor, offset: Tensor, others: Tensor, a: Tensor, b: Tensor, gradients: Gradients
    ) -> None:
        """It writes the targets' entries of E, and never reads them, so it can be called again."""
        given = {"e": held.data[:, : self.own_classes], "offset": offset, "others": others, "a": a, "b": b}
        for chunk in self._chunks(gradients, True, **given, **self._first_offset(), **self._factors()):
            columns = (chunk[each] for each in ("label", "first", "slope", "offset", "others", "a", "b"))
            factors = [chunk[each] for each in _FACTORS]
            self._for_tokens(Tokens.factors, *columns, self.smoothing, self.steepness, out=factors)
            self._multiply(chunk, gradients)
        self._add_rank_one(gradients)

    def _factors(self) -> dict[str, Tensor]:
        found = self._columns("scale", "share")
        self.scale, self._shares = found["scale"], found["share"] if self.smoothing else None
        return found

    def _add_rank_one(self, gradients: Gradients) -> None:
        """Once for all the chunks, as it takes a pass over the weight and over its gradient."""
        if self._shares is None:
            return
        if gradients.x is not None:
            gradients.x.addcmul_(self._shares, self.weight.sum(0, dtype=torch.float32))
        if gradients.weight is not None:
            gradients.weight.add_(self.weight_shift())
        if gradients.bias is not None:
            gradients.bias.add_(self._shares.sum())

    def weight_shift(self) -> Tensor:
        """What label smoothing adds to each row of the weight's gradient."""
        assert self._shares is not None
        return (self.x * self._shares).sum(0)

    def again(self, logsumexp: Tensor, a: Tensor, b: Tensor, gradients: Gradients) -> Tensor:
        """Three GEMMs, of which the first writes dz. The gradients still lack the factor that it returns."""
        first, slope = self._first_offset().values()
        given = self.target, first, slope, logsumexp, a, b, self.smoothing
        entry, gain, floor, size = self.tokens.factors_of_dz(*given)
        largest = torch.cat([size, size.new_zeros(1, 1)]).max()
        columns = {"entry": entry.to(self.x.dtype), "scale": size / largest, "gain": gain, "floor": floor}
        for chunk in self._chunks(gradients, True, offset=logsumexp, **columns):
            self.programs.run(self.programs.logit_gradient, chunk | {"narrow": chunk["e"]})
            self._multiply(chunk, gradients)
        return largest * self.steepness

    def _write_entries(self, chunk: Chunk) -> None:
        pitch = _aligned(self.own_classes)
        step = LONGEST_EXTENT // max(pitch, 1)
        for e, target, entry in zip(
            *(chunk[each].split(step) for each in ("e", "target", "entry")), strict=True
        ):
            flat = e.as_strided([len(e) * pitch], [1])
            given = {"flat": flat, "written": flat, "pitch": pitch, "classes": self.own_classes}
            self.programs.run(self.programs.target_entries, given | {"target": target, "entry": entry})

    def _multiply(self, chunk: Chunk, gradients: Gradients) -> None:
        """A chunk's share of the gradients. dz is `scale * e`, once the targets have their entries."""
        self._write_entries(chunk)
        if gradients.x is not None:
            self.programs.run(self.programs.input_gradient, chunk)
        program = self.programs.weight_gradients[chunk["is_later"]]
        for total, x in ((gradients.weight, "x"), (gradients.bias, "ones")):
            if total is not None:
                self.programs.run(program, chunk | {"x": chunk[x], "dw": total, "before": total})
