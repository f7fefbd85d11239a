"""The schedules that are worth trying for a program."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...backends.plan import Variant
from ...backends.schedule import Schedule
from ...dialects.diagnostics import CompileError
from ...passes import portable_tiling
from ...passes.probes import flips_of
from ...passes.select_schedule import field_values
from ..lowering import Lowered, Schedules, Shapes, gemms_of, pinnable, selection
from ..program import Program

_LIKENESS = 0.03
"""How much slower a tiling is taken to be for each chosen one that differs from it in a single field."""
_POOL = 400
_FINE_STEPS = 64
"""A field with more values than this is halved and doubled, and not stepped."""

Tiling = tuple[tuple[str, Any], ...]
"""Some fields of a schedule, with their values."""


def _fields(backend: str, mainloop: str) -> list[str]:
    own = portable_tiling.CHOICES if mainloop == "mma_sync" else ()
    return [*(field.name for field in pinnable(backend)), *own]


def resolved(program: Program, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> Schedules:
    """Every GEMM's whole schedule, given some of its fields. Raises CompileError if there is none."""
    return _schedules(program, program.lower(variant, gemms, shapes))


def as_built(program: Program, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> Schedules:
    """The same as `compile` gets them, once it has turned down tiles that spill."""
    return _schedules(program, program.lower_checked(variant, gemms, shapes))


def _schedules(program: Program, lowered: Lowered) -> Schedules:
    schedules = (gemm.attr("schedule") for gemm in gemms_of(lowered.module))
    return [{name: each[name] for name in _fields(program.backend, each["mainloop"])} for each in schedules]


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
        ranked = select.ranked(gemm, flips_of(variant.flipped, number))
        by_mainloop: dict[str, list[Schedule]] = {}
        for _, tiling in ranked:
            by_mainloop.setdefault(tiling.mainloop, []).append(tiling)
        # The model ranks by the fields that vary among its tilings, and derives the others from them.
        self._ranked_by = {
            mainloop: [
                name
                for name in _fields(program.backend, mainloop)
                if name == "mainloop" or len({getattr(each, name) for each in tilings}) > 1
            ]
            for mainloop, tilings in by_mainloop.items()
        }
        self._cycles = {self._tiling(vars(tiling)): cycles for cycles, tiling in ranked}

    def _tiling(self, schedule: Mapping[str, Any]) -> Tiling:
        mainloop = schedule.get("mainloop") or next(iter(self._ranked_by))  # EVT has one on each target
        return tuple((name, schedule[name]) for name in self._ranked_by.get(mainloop, ["mainloop"]))

    def cycles(self, gemms: Schedules) -> float | None:
        """The model's estimate for a candidate's tiling, at these sizes."""
        return self._cycles.get(self._tiling(gemms[self._number]))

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
            yield from self.completed(dict(chosen))
            for values in scores:
                distance = len(set(values) - set(chosen))
                scores[values] += _LIKENESS * 4.0 ** (1 - distance)

    def neighbours(self, gemms: Schedules) -> Iterator[Schedules]:
        """Those that differ in one field. The fields that the model does not rank come first, in turns."""
        schedule = gemms[self._number]
        tiling = dict(self._tiling(schedule))
        changes = [
            ((name in tiling, turn), {name: value})
            for name in schedule
            if name != "mainloop" and name not in self._program.schedule
            for turn, value in enumerate(_next_to(schedule[name], field_values(name)))
        ]
        for _, change in sorted(changes, key=lambda pair: pair[0]):
            yield from self.completed(tiling | change)


def _next_to(value: Any, values: list[Any]) -> list[Any]:
    if len(values) > _FINE_STEPS:
        return [each for each in (value // 2, value * 2, value // 4) if each in values]
    position = values.index(value)
    return [values[i] for i in (position - 1, position + 1) if 0 <= i < len(values)]
