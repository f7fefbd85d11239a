"""Chooses a call's schedules from its sizes, so that few variants serve every number of tokens.

For each weight shape, the cost model is run over a grid of token counts, and picks the shortlist of variants
that comes nearest to the best schedule everywhere. A call takes the fastest on the list at its own sizes. The
choice so depends on the call alone, and never on what has been built before.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...backends.variant import Fields, Layouts, OperandLayouts, Variant, frozen
from ...dialects import tile
from ...dialects.core import factors
from ...passes.schedule.estimate import Estimate, Estimates
from ...passes.schedule.layout_checks import lying_k_major
from ...passes.schedule.mainloop import Request
from ...passes.schedule.mainloops import named, scheduled_mainloop
from ...passes.schedule.problem import Extents
from ...passes.schedule.select_schedule import options_for
from .lowering import FEW_ROWS, most_rows
from .program import Program

MOST_VARIANTS = 9
"""For one weight shape and layout. The general variant may come on top."""
_MOST_FOR_FEW_ROWS = 3
"""Of those, where few rows have kernels of their own."""
_MOST_TOKENS, _POINTS_PER_OCTAVE = 65536, 8
_BATCHES = (1, 8, 2, 64)
"""Where several sizes multiply to give the tokens, all but the last take these values in turn."""
_SIGNIFICANT_BITS = 6
"""Weight shapes that agree this far share a shortlist. The widths of real layers seldom have more."""
_WORST_CASE_WEIGHT = 6
"""A call that is slower than the best by a share x counts as x + this * x^2."""
_LEAST_GAIN = 0.001
"""What a further variant must gain, on average over the grid, to be worth its build."""
_GENERAL_DISCOUNT = 0.995
"""The general variant is built already."""
_NEGLIGIBLE = 1e-9
_SHAPES_KEPT = 6
"""Of those that a variant serves, for choosing again if its tile spills."""
_MOST_CANDIDATES = 4000


@dataclass(frozen=True)
class Shortlist:
    """`estimates` has, for each GEMM, those of all the variants."""

    variants: Sequence[Variant]
    estimates: Sequence[tuple[Extents, Estimates]]
    for_few_rows: "Shortlist | None" = None  # which serves every call that has few

    def cycles(self, sizes: Mapping[str, Any]) -> Any:
        """An array with a row for each variant. A size may be an array, with a value for each column."""
        import numpy

        own = sum(each.cycles(extents.at(sizes.__getitem__, numpy)) for extents, each in self.estimates)
        if not self.for_few_rows:
            return own
        few = most_rows((extents for extents, _ in self.estimates), sizes.__getitem__, numpy) <= FEW_ROWS
        others = self.for_few_rows.cycles(sizes)
        return numpy.concatenate([numpy.where(few, numpy.inf, own), numpy.where(few, others, numpy.inf)])

    def best(self, sizes: Mapping[str, Any]) -> list[Variant]:
        """Each variant that is the fastest at some of the sizes."""
        variants = [*self.variants, *(self.for_few_rows.variants if self.for_few_rows else ())]
        if len(variants) == 1:
            return variants
        return [variants[i] for i in dict.fromkeys(self.cycles(sizes).argmin(axis=0).tolist())]


class Shortlists:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._cached = functools.lru_cache(maxsize=1024)(self._shortlist)

    @functools.cached_property
    def _gemms(self) -> list[tile.GemmOp]:
        return [] if self._program.batch_invariant else self._program.unscheduled.gemms

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The sizes that count tokens, in the order of the arguments. The others are the weights'."""
        return [name for name in self._program.size_names if name in _token_names(self._gemms)]

    @functools.cached_property
    def weights(self) -> list[str]:
        used = {name for gemm in self._gemms for dim in Extents.of(gemm).dims for name in dim.names}
        return sorted(used - set(self.tokens))

    def weight_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(rounded_up(sizes[name]) for name in self.weights)

    def of(self, sizes: Mapping[str, int], layouts: Layouts) -> Shortlist:
        return self._cached(self.weight_shape(sizes), layouts)

    def _grid(self, weights: Mapping[str, int]) -> Counter[Fields]:
        """Sizes whose logarithms are uniform. Few tokens repeat, and count that much more."""
        bounds = self._program.function.facts.bounds
        steps = range((_MOST_TOKENS.bit_length() - 1) * _POINTS_PER_OCTAVE + 1)
        grid = Counter[Fields]()
        for step, batch in zip(steps, itertools.cycle(_BATCHES)):
            left, sizes = 2 ** (step / _POINTS_PER_OCTAVE), dict(weights)
            for name in self.tokens:
                wanted = left if name == self.tokens[-1] else min(batch, left)
                sizes[name] = max(min(round(wanted), bounds.get(name, _MOST_TOKENS)), 1)
                left /= sizes[name]
            grid[frozen(sizes)] += 1
        return grid

    def _shortlist(self, weight_shape: Sequence[int], layouts: Layouts) -> Shortlist:
        if not self._gemms:
            return Shortlist([Variant(layouts)], [])
        grid = self._grid(dict(zip(self.weights, weight_shape, strict=True)))
        few = Counter({at: n for at, n in grid.items() if self._program.has_few_rows(Variant(shapes=(at,)))})
        if not few or not (function := self._program.for_few_rows):
            return self._covering(self._gemms, grid, layouts, MOST_VARIANTS)
        own = self._covering(function.gemms, few, layouts, _MOST_FOR_FEW_ROWS)
        if few == grid:
            return own
        others = self._covering(self._gemms, grid - few, layouts, MOST_VARIANTS - _MOST_FOR_FEW_ROWS)
        return replace(others, for_few_rows=own)

    def _covering(
        self, gemms: Sequence[tile.GemmOp], grid: Counter[Fields], layouts: Layouts, most: int
    ) -> Shortlist:
        import numpy

        select = self._program.selection(Variant(layouts), shapes=[dict(each) for each in grid])
        requests = [select.request(gemm, number) for number, gemm in enumerate(gemms)]
        offers = [list(self._offers(request, number)) for number, request in enumerate(requests)]
        tables = [
            Estimates([estimate for _, estimate in offered]).cycles(request.shapes)
            for request, offered in zip(requests, offers, strict=True)
        ]
        candidates = _candidates(tables)
        totals = numpy.array(
            [sum(table[i] for table, i in zip(tables, each, strict=True)) for each in candidates]
        )
        chosen = cover(totals, numpy.array(list(grid.values())), most)

        variants, winners = [], totals[chosen].argmin(axis=0).tolist()
        for place, candidate in enumerate(candidates[i] for i in chosen):
            served = [sizes for sizes, winner in zip(grid, winners, strict=True) if winner == place]
            schedules = tuple(frozen(offered[i][0]) for offered, i in zip(offers, candidate, strict=True))
            variants.append(Variant(layouts, schedules, tuple(served[:: len(served) // _SHAPES_KEPT + 1])))
        estimates = [
            (Extents.of(gemm), Estimates([offers[number][candidates[i][number]][1] for i in chosen]))
            for number, gemm in enumerate(gemms)
        ]
        return Shortlist(variants, estimates)

    def _offers(self, request: Request, number: int) -> Iterator[tuple[Mapping[str, Any], Estimate]]:
        """The fields to pin for each schedule that a GEMM might get, and its estimate."""
        if request.gemm.attr("joined"):  # its launch's first GEMM decides, and has the estimate
            yield {}, options_for(request)[0].estimate.times(_NEGLIGIBLE)
            return
        if request.gemm.attr("schedule"):
            mainloop, schedule = scheduled_mainloop(request.gemm, "compile")
            yield {}, mainloop.estimate(request, schedule)
            return
        _, general = scheduled_mainloop(self._program.general.gemms[number], "compile")
        has_general = request.gemm in self._gemms and not any(request.layouts)
        usual = options_for(replace(request, sizes=())) if has_general else []
        for estimate, schedule, _, _ in [
            *(each for each in usual if each.schedule == general),
            *options_for(request),
        ]:
            mainloop = named(schedule.mainloop, request.backend)
            assert mainloop is not None
            yield (
                mainloop.free_fields(schedule),
                estimate.times(_GENERAL_DISCOUNT if schedule == general else 1),
            )


def rounded_up(size: int) -> int:
    unit = 1 << max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return -(-size // unit) * unit


def _token_names(gemms: Sequence[tile.GemmOp]) -> set[str]:
    """Tokens run along M and any batch that shares B. In a weight gradient, which transposes A, along K."""
    tokens, others = set[str](), set[str]()
    for gemm in gemms:
        extents = Extents.of(gemm)
        along_k = extents.grouped_axis == "k" or not any(lying_k_major(gemm, OperandLayouts()))
        shares_b = not along_k and "b" not in factors.sources(gemm.matmul.indices[1])
        counted = [extents.k if along_k else extents.m, *[extents.batch] * shares_b]
        rest = [
            extents.m if along_k else extents.k,
            extents.n,
            extents.groups,
            *[extents.batch] * (not shares_b),
        ]
        tokens.update(*(dim.names for dim in counted))
        others.update(*(dim.names for dim in rest))
    return tokens - others


def _candidates(tables: Sequence[Any]) -> list[tuple[int, ...]]:
    """Choices of a row in each table: the best at some point, with any other row in any one table."""
    best = dict.fromkeys(zip(*(table.argmin(axis=0).tolist() for table in tables), strict=True))
    changed = (
        (*rows[:number], row, *rows[number + 1 :])
        for rows in best
        for number, table in enumerate(tables)
        for row in range(len(table))
    )
    return list(dict.fromkeys(itertools.islice(itertools.chain(best, changed), _MOST_CANDIDATES)))


def cover(cycles: Any, weights: Any, most: int) -> list[int]:
    """Up to `most` rows whose least value in each column is near that of all rows.

    It adds the row that helps most, and then replaces any earlier one by a better.
    """
    import numpy

    excess = cycles / cycles.min(axis=0) - 1
    losses = (excess + _WORST_CASE_WEIGHT * excess**2) * (weights / weights.sum())

    def best_beside(rows: Sequence[int]) -> tuple[int, float]:
        totals = numpy.minimum(losses, losses[list(rows)].min(axis=0, initial=numpy.inf)).sum(axis=1)
        return int(totals.argmin()), float(totals.min())

    chosen, loss = list[int](), numpy.inf
    while len(chosen) < most and (added := best_beside(chosen))[1] < loss - _LEAST_GAIN:
        chosen.append(added[0])
        for place in range(len(chosen)):
            chosen[place], loss = best_beside(chosen[:place] + chosen[place + 1 :])
    winners = set(cycles[chosen].argmin(axis=0).tolist())
    return [row for place, row in enumerate(chosen) if place in winners]
