"""Chooses the variants that suit given sizes, with their schedules from a tuning file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..backends.plan import Variant
from .lowering import Lowered, Schedules, Shapes
from .program import Program
from .sizes import checked_sizes
from .tuning.lookup import Tuning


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

    def wanted(self) -> list[Variant]:
        """Those of the shapes, and then those that the file has tuned."""
        tuned = self._tuning.variants() if self._tuning else []
        return list(dict.fromkeys([*map(self.program.variant_for, self._shapes), *tuned]))

    def schedules(self, variant: Variant) -> Schedules:
        return self._tuning.schedules(variant, self._shapes) if self._tuning else ()

    def served(self, variant: Variant) -> Shapes:
        """The given sizes of the shapes that want a variant."""
        return [
            {name: sizes[name] for name in given}
            for sizes, given in zip(self._shapes, self._given, strict=True)
            if self.program.variant_for(sizes, variant.flipped) == variant
        ]

    def lower(self, variant: Variant) -> Lowered:
        return self.program.lower(variant, self.schedules(variant), self.served(variant))

    def image(self, variant: Variant) -> bytes:
        return self.program.image(variant, self.schedules(variant), self.served(variant))


def variants_of(
    module: ModuleOp,
    shapes: Sequence[Mapping[str, int]],
    *,
    tuning: str | os.PathLike[str] | None = None,
    schedule: Mapping[str, Any] | None = None,
    **options: Any,
) -> Variants:
    """`options` are those of `Program`."""
    return Variants(Program(module, schedule=dict(schedule or {}), **options), shapes, tuning)
