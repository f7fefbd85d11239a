"""The schedules that are worth trying for a program."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...backends.plan import Variant
from ...dialects.diagnostics import CompileError
from ...passes.select_schedule import field_values
from ..lowering import Schedules, Shapes, gemms_of, pinnable, selection
from ..program import Program

_LIKENESS = 0.03
"""How much slower a tiling is taken to be for each chosen one that differs from it in a single field."""
_POOL = 400
_FINE_STEPS = 64
"""A field with more values than this is halved and doubled, and not stepped."""


def resolved(program: Program, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> Schedules:
    """Every GEMM's whole schedule, given some of its fields. Raises CompileError if there is none."""
    schedules = (gemm.attr("schedule") for gemm in gemms_of(program.lower(variant, gemms, shapes).module))
    return [{field.name: each[field.name] for field in pinnable(program.backend)} for each in schedules]


class Space:
    """The choices for GEMM number `number`, while the others keep the schedules of `base`."""

    def __init__(
        self,
        program: Program,
        variant: Variant,
        shapes: Shapes,
        base: Schedules,
        number: int,
    ) -> None:
        self._program, self._variant, self._base, self._number = program, variant, base, number
        select = selection(program.arch, program.backend, variant, program.schedule, shapes=shapes)
        gemm = gemms_of(program.general.module)[number]
        estimates = {tiling: cycles for cycles, tiling in select.ranked(gemm, variant.flipped >> 2 * number)}
        names = (field.name for field in pinnable(program.backend))
        # The model ranks by the fields that vary among its tilings, and derives the others from them.
        self._ranked_by = [name for name in names if len({getattr(each, name) for each in estimates}) > 1]
        self._cycles = {
            tuple(getattr(tiling, name) for name in self._ranked_by): cycles
            for tiling, cycles in estimates.items()
        }

    def cycles(self, gemms: Schedules) -> float | None:
        """The model's estimate for a candidate's tiling, at these sizes."""
        return self._cycles.get(tuple(gemms[self._number][name] for name in self._ranked_by))

    def completed(self, fields: Mapping[str, Any]) -> Iterator[Schedules]:
        """The candidate with these fields, if there is one."""
        gemms = [fields if i == self._number else each for i, each in enumerate(self._base)]
        try:
            whole = resolved(self._program, self._variant, gemms)
        except CompileError:
            return
        yield whole

    def tilings(self) -> Iterator[Schedules]:
        """Best first by the model, but those like an earlier one wait, since the model errs alike on them."""
        best = sorted(self._cycles, key=self._cycles.__getitem__)[:_POOL]
        scores = {values: math.log(self._cycles[values]) for values in best}
        while scores:
            del scores[chosen := min(scores, key=scores.__getitem__)]
            yield from self.completed(dict(zip(self._ranked_by, chosen, strict=True)))
            for values in scores:
                distance = sum(ours != theirs for ours, theirs in zip(values, chosen, strict=True))
                scores[values] += _LIKENESS * 4.0 ** (1 - distance)

    def neighbours(self, gemms: Schedules) -> Iterator[Schedules]:
        """Those that differ in one field. The fields that the model does not rank come first, in turns."""
        schedule = gemms[self._number]
        tiling = {name: schedule[name] for name in self._ranked_by}
        changes = [
            ((name in tiling, turn), {name: value})
            for name in schedule
            if name not in self._program.schedule
            for turn, value in enumerate(_next_to(schedule[name], field_values(name)))
        ]
        for _, change in sorted(changes, key=lambda pair: pair[0]):
            yield from self.completed(tiling | change)


def _next_to(value: Any, values: list[Any]) -> list[Any]:
    if len(values) > _FINE_STEPS:
        return [each for each in (value // 2, value * 2, value // 4) if each in values]
    position = values.index(value)
    return [values[i] for i in (position - 1, position + 1) if 0 <= i < len(values)]
