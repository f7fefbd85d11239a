"""Chooses the variants that suit given sizes, with their schedules from a tuning file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.variant import Variant
from ...runtime import gpus
from ..tuning.lookup import Tuning
from .choice import Archs, programs_for
from .lowering import Lowered, Schedules, Shapes
from .program import Program
from .shapes import checked_sizes


class Variants:
    """What to build for `shapes`. A missing size is guessed to find the class, but not the schedule."""

    def __init__(
        self, program: Program, shapes: Sequence[Mapping[str, int]], tuning: str | os.PathLike[str] | None
    ) -> None:
        self.program, self._given = program, [list(sizes) for sizes in shapes]
        self._shapes = [checked_sizes(program.function, sizes) for sizes in shapes]
        self._tuning = None if tuning is None else Tuning(program, Path(tuning))
        if self._tuning:
            self._tuning.warn_if_unused()

    def shaped(self) -> list[Variant]:
        """Those of the shapes."""
        return list(dict.fromkeys(map(self.program.variant_for, self._shapes)))

    def wanted(self) -> list[Variant]:
        """Those of the shapes, those that the file has tuned, and the same for aligned tensors."""
        found = [*self.shaped(), *(self._tuning.variants() if self._tuning else [])]
        return list(dict.fromkeys([*found, *(each.aligned for each in found)]))

    def schedules(self, variant: Variant) -> Schedules:
        return self._tuning.schedules(variant, self._shapes) if self._tuning else ()

    def served(self, variant: Variant) -> Shapes:
        """The given sizes of the shapes that want a variant, or else of those in its size class."""
        transposed = variant.aligned.layouts
        shapes = [
            (self.program.variant_for(sizes, transposed), {name: sizes[name] for name in given})
            for sizes, given in zip(self._shapes, self._given, strict=True)
        ]
        exact = [sizes for wanted, sizes in shapes if wanted == variant]
        return exact or [sizes for wanted, sizes in shapes if wanted.size_class == variant.size_class]

    def lower(self, variant: Variant, checked: bool = True) -> Lowered:
        """Unless it is `checked`, nothing is built, and the schedules are the cost model's first choice."""
        lower = self.program.lower_checked if checked else self.program.lower
        return lower(variant, self.schedules(variant), self.served(variant))

    def image(self, variant: Variant) -> bytes:
        return self.program.image(variant, self.schedules(variant), self.served(variant))


def each_variants_of(
    module: ModuleOp,
    shapes: Sequence[Mapping[str, int]],
    *,
    arch: Archs = None,
    backend: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    schedule: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Variants]:
    """For each architecture. `options` are those of `Program`."""
    base = Program(module, schedule=dict(schedule or {}), **options)
    return [Variants(program, shapes, tuning) for program in programs_for(base, arch, backend)]


def variants_of(module: ModuleOp, shapes: Sequence[Mapping[str, int]], **options: Any) -> Variants:
    """Of several architectures, for the one that the first GPU runs, or else for the first."""
    targets = each_variants_of(module, shapes, **options)
    here = gpus.capabilities()[:1] if len(targets) > 1 else []
    return next((each for each in targets if each.program.target.runs_on in here), targets[0])
