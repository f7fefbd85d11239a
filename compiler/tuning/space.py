"""The schedules that are worth trying for a program."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields
from typing import Any

from ...backends.schedule import Schedule
from ...backends.variant import Variant
from ...dialects.core.diagnostics import CompileError
from ...dialects.tile.attributes import SCHEDULE_CHOICES
from ...passes.schedule.mainloops import MAINLOOPS, scheduled_mainloop
from ...passes.schedule.select_schedule import ranked
from ..driver.lowering import Lowered, Schedules
from ..driver.program import Program

_LIKENESS = 0.03
"""How much slower a tiling is taken to be for each chosen one that differs from it in a single field."""
_POOL = 400
_FINE_STEPS = 64
"""A field with more values than this is halved and doubled, and not stepped."""

Tiling = tuple[tuple[str, Any], ...]
"""Some fields of a schedule, with their values."""


def tuned_fields(backend: str) -> list[Field[Any]]:
    """The fields that all of a backend's schedules have, and that it leaves to fgc."""
    fixed = {name for each in MAINLOOPS if each.backend == backend for name in each.fixed_fields}
    fixed |= {"mainloop"} if backend == "evt" else set()  # it has one for each target
    return [each for each in fields(Schedule) if each.name not in fixed]


def _fields(backend: str, mainloop: str) -> list[str]:
    own = (
        name
        for each in MAINLOOPS
        if (each.name, each.backend) == (mainloop, backend)
        for name in each.own_fields
    )
    return [*(field.name for field in tuned_fields(backend)), *own]


def resolved(program: Program, variant: Variant, gemms: Schedules | None = None) -> Schedules:
    """Every GEMM's whole schedule, given some of its fields. Raises CompileError if there is none."""
    return _schedules(program.lower(variant, gemms))


def as_built(program: Program, variant: Variant) -> Schedules:
    """The same as `compile` gets them, once it has turned down tiles that spill."""
    return _schedules(program.lower_checked(variant))


def _schedules(lowered: Lowered) -> Schedules:
    pairs = (scheduled_mainloop(gemm, "tune") for gemm in lowered.gemms)
    return [mainloop.free_fields(schedule) for mainloop, schedule in pairs]


class Space:
    """The choices for GEMM number `number`, while the others keep the schedules of `base`."""

    def __init__(
        self,
        program: Program,
        variant: Variant,
        base: Schedules,
        number: int,
    ) -> None:
        self._program, self._variant, self._base, self._number = program, variant, base, number
        select = program.selection(variant, variant.sizes)
        function = (program.has_few_rows(variant) and program.for_few_rows) or program.unscheduled
        estimates = ranked(select.request(function.gemms[number], number))
        by_mainloop: dict[str, list[Schedule]] = {}
        for _, tiling in estimates:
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
        self._cycles = {self._tiling(vars(tiling)): cycles for cycles, tiling in estimates}

    def _tiling(self, schedule: Mapping[str, Any]) -> Tiling:
        mainloop = schedule.get("mainloop") or next(iter(self._ranked_by))  # EVT has one on each target
        return tuple((name, schedule[name]) for name in self._ranked_by.get(mainloop, ["mainloop"]))

    def cycles(self, gemms: Schedules) -> float | None:
        """The model's estimate for a candidate's tiling, at these sizes."""
        return self._cycles.get(self._tiling(gemms[self._number]))

    def completed(self, given: Mapping[str, Any]) -> Iterator[Schedules]:
        """The candidate with these fields, if there is one."""
        gemms = [given if i == self._number else each for i, each in enumerate(self._base)]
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
            if name != "mainloop" and name not in self._program.pins
            for turn, value in enumerate(_next_to(schedule[name], _values(name, schedule)))
        ]
        for _, change in sorted(changes, key=lambda pair: pair[0]):
            yield from self.completed(tiling | change)


def _values(name: str, schedule: Mapping[str, Any]) -> list[Any]:
    """Only a swapped tile of over 64 rows can have every `tile_m`."""
    values = list(SCHEDULE_CHOICES[name])
    if name == "tile_m" and not (schedule["swap"] and schedule["tile_m"] > 64):
        return [each for each in values if each % 64 == 0 or 64 % each == 0]
    return values


def _next_to(value: Any, values: list[Any]) -> list[Any]:
    if len(values) > _FINE_STEPS:
        return [each for each in (value // 2, value * 2, value // 4) if each in values]
    position = values.index(value)
    return [values[i] for i in (position - 1, position + 1) if 0 <= i < len(values)]
