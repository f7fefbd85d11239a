"""Which entry of a tuning file serves each call of a program."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from pathlib import Path

from ...backends.variant import Layouts, Variant, aligned, frozen
from ...dialects.core.diagnostics import CompileError
from ...dialects.tile.attributes import SCHEDULE_CHOICES
from ...runtime import device
from ..driver.lowering import Schedules, gemms_of
from ..driver.program import Program
from ..driver.shapes import checked_sizes
from ..syntax.parser import entry_function, parse
from ..syntax.printer import print_ir
from . import file
from .file import Entry
from .space import tuned_fields

REACH = 2
"""An entry serves calls whose sizes are all within this factor of its own."""


def gpu_name(index: int = 0) -> str | None:
    return device.device_name(index) if index < device.device_count() else None


def distance(entry: Entry, sizes: Mapping[str, int]) -> float:
    """How many times the size that differs most must double or halve, to reach the entry's nearest shape."""
    return min(
        max((abs(math.log2(max(size, 1) / tuned[name])) for name, size in sizes.items()), default=0)
        for tuned in entry.shapes
    )


class Tuning:
    """The entries of a file that were made for this program with these options, the oldest first.

    Entries that were tuned with copied operands may not suit fused ones. `program` then copies them too.
    """

    def __init__(self, program: Program, path: Path) -> None:
        self.program, self._path = program, path
        named = [entry for entry in file.read(path) if entry.name == program.function.sym_name]
        self._objections = [self._objection(entry) for entry in named]
        pairs = zip(named, self._objections, strict=True)
        entries = [entry for entry, objection in pairs if not objection]
        faults = [self._fault(entry, program) for entry in entries]
        if any(faults):
            copying = dataclasses.replace(program, copies_operands=True)
            others = [self._fault(entry, copying) for entry in entries]
            if others.count(None) > faults.count(None):
                self.program, faults = copying, others
        for entry, fault in zip(entries, faults, strict=True):
            if fault:
                self._warn(f"the entry for {entry.shapes[0]} in {path} is ignored: {fault}")
        self.entries = [entry for entry, fault in zip(entries, faults, strict=True) if not fault]

    def _warn(self, text: str) -> None:
        warnings.warn(f"@{self.program.function.sym_name}: {text}", stacklevel=1)

    def warn_if_unused(self) -> None:
        if all(self._objections):
            nearest = f": the last of that name {self._objections[-1]}" if self._objections else ""
            lack = f"{self._path} has no entry for it{nearest}"
            self._warn(f"it is built untuned for {self.program.arch}, because {lack}")

    def _objection(self, entry: Entry) -> str | None:
        program = self.program
        if not _is_for(entry, program):
            return "is for a different program"
        for option in ("backend", "arch", "fast_math", "batch_invariant"):
            if getattr(entry, option) != getattr(program, option):
                return f"has {option}={getattr(entry, option)}"
        if entry.pinned.get("row_reduce") != program.schedule.get("row_reduce"):
            return f"has row_reduce={entry.pinned.get('row_reduce')}"
        for schedule in self._whole(entry):
            for name in schedule.keys() & program.schedule.keys():
                if schedule[name] != program.schedule[name]:
                    return f"has {name}={schedule[name]}, which is pinned to {program.schedule[name]}"
        return None

    def _whole(self, entry: Entry) -> Schedules:
        """A field that an entry lacks came later than it. The default is how kernels worked until then."""
        fields = tuned_fields(self.program.backend)
        defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
        return [defaults | schedule for schedule in entry.schedules]

    def _fault(self, entry: Entry, program: Program) -> str | None:
        known = SCHEDULE_CHOICES.keys()
        try:
            if unknown := sorted({name for each in entry.schedules for name in each} - known):
                raise CompileError(f"this fgc has no schedule field {unknown[0]!r}")
            if program.batch_invariant and any(each.get("stream_k") for each in entry.schedules):
                raise CompileError("stream_k cannot be batch_invariant")
            if any(checked_sizes(program.function, sizes) != sizes for sizes in entry.shapes):
                raise CompileError("a shape lacks a size")
            variant = Variant(entry.layouts, shapes=tuple(map(frozen, entry.shapes)))
            lowered = program.lower(variant, self._whole(entry))
            if len(gemms_of(lowered.module)) != len(entry.schedules):
                raise CompileError("it has not one schedule for each GEMM")
        except CompileError as fault:
            return fault.message
        return None

    def calls(self) -> list[tuple[Mapping[str, int], Layouts]]:
        """The sizes and layouts that have an entry, and the same with aligned tensors."""
        found = [
            (sizes, entry.layouts | self.program.layouts_for(sizes))
            for entry in self.entries
            for sizes in entry.shapes
        ]
        return [*found, *((sizes, aligned(layouts)) for sizes, layouts in found)]

    def near(self, sizes: Mapping[str, int], layouts: Layouts) -> list[Entry]:
        """An entry for aligned tensors serves unaligned ones too, but never the reverse."""
        if self.program.batch_invariant:
            return self.entries
        return [
            entry
            for entry in self.entries
            if aligned(layouts) <= entry.layouts <= layouts and distance(entry, sizes) <= math.log2(REACH)
        ]

    def variant(self, sizes: Mapping[str, int], layouts: Layouts, gpu: str | None = None) -> Variant | None:
        """That of the best entry for a call, if there is one.

        That is one from this GPU, then one with the same pins, then one for the same alignment, then the
        nearest, and then the newest.
        """
        program, entries = self.program, self.near(sizes, layouts)
        if not entries:
            return None
        if gpu is None and len({entry.gpu for entry in entries}) > 1:  # only then is the driver started
            gpu = gpu_name()

        def preference(entry: Entry) -> tuple[object, ...]:
            unlike = 0 if program.batch_invariant else len(entry.layouts ^ layouts)
            return entry.gpu != gpu, entry.pinned != program.schedule, unlike, distance(entry, sizes)

        best = min(reversed(entries), key=preference)
        variant = Variant(
            layouts, tuple(map(frozen, self._whole(best))), tuple(map(frozen, best.shapes)), tuned=True
        )
        return variant if best.layouts == layouts or self._lowers(variant) else None

    def _lowers(self, variant: Variant) -> bool:
        try:
            self.program.lower(variant)
        except CompileError:
            return False
        return True


def entries_for(program: Program, path: Path) -> list[Entry]:
    """Those for a program with any options, if the file exists yet."""
    entries = file.read(path) if path.exists() else []
    return [each for each in entries if each.name == program.function.sym_name and _is_for(each, program)]


def _is_for(entry: Entry, program: Program) -> bool:
    return entry.program == program.text or _reprinted(entry.program) == program.text


def _reprinted(text: str) -> str | None:
    """Another release may have printed the same program otherwise."""
    try:
        return print_ir(entry_function(parse(text), None))
    except CompileError:
        return None
