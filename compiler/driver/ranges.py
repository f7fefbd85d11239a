"""One entry of `shapes`, in which any size may be a range."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...dialects.core.diagnostics import CompileError
from ...dialects.core.ops import Function
from .shapes import LAYER_SIZE, checked_sizes
from .shortlist import Shortlists, rounded_up

_MOST_WEIGHT_SHAPES = 256
_MOST_POINTS = 1 << 17
"""Of more token counts than this, an even sample is taken."""
_RESIDUES = 32
"""Whether a tensor is aligned repeats after this many consecutive sizes."""
_LONGEST_SEARCH = 4096


class SizeRanges:
    """A size that is left out is taken to be a usual layer's. Raises CompileError."""

    def __init__(self, function: Function, given: Mapping[str, int | range]) -> None:
        self._function, self._ranges = function, dict[str, range]()
        self._fixed = {name: size for name, size in given.items() if not isinstance(size, range)}
        for name, sizes in given.items():
            if isinstance(sizes, range):
                if not sizes:
                    raise CompileError(f"the range of {name} is empty")
                self._ranges[name] = ascending = sizes if sizes.step > 0 else sizes[::-1]
                if ascending[0] < 0 or ascending[-1] > function.facts.bounds.get(name, 2**63 - 1):
                    checked_sizes(function, {name: ascending[0 if ascending[0] < 0 else -1]})
        self._example = self._first_that_fits()

    def _first_that_fits(self) -> dict[str, int]:
        """A range may hold sizes that the program refuses, such as odd ones, but not only those."""
        sizes = dict(self._fixed)
        for name, values in self._ranges.items():
            fitting = (
                value for value in values[:_LONGEST_SEARCH] if value and self._fits(sizes | {name: value})
            )
            sizes[name] = next(fitting, values[0])
        return checked_sizes(self._function, sizes, LAYER_SIZE)

    def _fits(self, sizes: Mapping[str, int]) -> bool:
        try:
            checked_sizes(self._function, sizes, LAYER_SIZE)
        except CompileError:
            return False
        return True

    @property
    def single(self) -> Mapping[str, int] | None:
        """All the sizes, if none is a range."""
        return None if self._ranges else self._example

    def residues(self) -> Iterator[Mapping[str, int]]:
        """Enough sizes to meet each way in which one range can leave contiguous tensors unaligned."""
        yield self._example
        for name, values in self._ranges.items():
            yield from filter(
                self._fits, (self._example | {name: value} for value in values[:_RESIDUES] if value)
            )

    def by_weight_shape(self, shortlists: Shortlists) -> Iterator[tuple[dict[str, int], dict[str, Any]]]:
        """Sizes for each shortlist, and then arrays for the ranges of tokens, with every combination."""
        import numpy

        tokens = {name: values for name, values in self._ranges.items() if name in shortlists.tokens}
        most = int(_MOST_POINTS ** (1 / max(len(tokens), 1)))
        samples = (numpy.array(_sampled(values, most), float) for values in tokens.values())
        arrays = {name: each.ravel() for name, each in zip(tokens, numpy.meshgrid(*samples), strict=True)}
        weights = {n: _shortlist_ends(each) for n, each in self._ranges.items() if n in shortlists.weights}
        if (count := math.prod(len(each) // 2 for each in weights.values())) > _MOST_WEIGHT_SHAPES:
            raise CompileError(
                f"ranges of {' and '.join(weights)} make {count} weight shapes, and the limit is "
                f"{_MOST_WEIGHT_SHAPES}; list the shapes that are needed"
            )
        for values in dict.fromkeys(itertools.product(*weights.values())):
            yield self._example | dict(zip(weights, values, strict=True)), arrays


def _count(values: range) -> int:
    return (values[-1] - values[0]) // values.step + 1  # `len` stops at 2^63


def _sampled(values: range, most: int) -> list[int]:
    """All of them, or else the first ones, which differ most, and an even sample of the rest."""
    if _count(values) <= most:
        return list(values)
    return [*values[: most // 2], *values[most // 2 :: _count(values) // (most // 2)], values[-1]]


def _shortlist_ends(values: range) -> list[int]:
    """The first and the last of each run of sizes that share a shortlist."""
    ends: list[int] = []
    while values:
        run = values[: (rounded_up(values[0]) - values[0]) // values.step + 1]
        ends += [run[0], run[-1]]
        values = values[_count(run) :]
    return ends
