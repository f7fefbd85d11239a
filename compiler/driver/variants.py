"""The variant for each call of a program: from a tuning file, or else from the cost model's shortlist."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.variant import Layouts, Variant, aligned
from ...runtime import gpus
from ..tuning.lookup import Tuning
from .choice import Archs, programs_for
from .program import Program
from .ranges import SizeRanges
from .shortlist import Shortlists

GivenShapes = Sequence[Mapping[str, int | range]]
_TUNED_TOLERANCE = 1.03
"""How much worse the cost model may rate a tuned schedule at a call's sizes than at the tuned ones."""


class Variants:
    """`shapes` are those to build for beforehand."""

    def __init__(self, program: Program, shapes: GivenShapes, tuning: str | os.PathLike[str] | None) -> None:
        self._shapes = [SizeRanges(program.function, sizes) for sizes in shapes]
        self.tuning = None if tuning is None else Tuning(program, Path(tuning))
        self.program = self.tuning.program if self.tuning else program
        self.shortlists = Shortlists(self.program)
        if self.tuning:
            self.tuning.warn_if_unused()

    def for_contiguous(self, sizes: Mapping[str, int]) -> Variant:
        """The variant for a call whose tensors lie as the program's types say."""
        return self.for_call(sizes, self.program.layouts_for(sizes))

    def for_call(self, sizes: Mapping[str, int], layouts: Layouts, gpu: str | None = None) -> Variant:
        """Of a tuning file's entries, it prefers those from the GPU named `gpu`."""
        return self.tuned(sizes, layouts, gpu) or self.untuned(sizes, layouts)

    def untuned(self, sizes: Mapping[str, int], layouts: Layouts) -> Variant:
        return self.shortlists.of(sizes, layouts).best(sizes)[0]

    def tuned(self, sizes: Mapping[str, int], layouts: Layouts, gpu: str | None = None) -> Variant | None:
        """A schedule that was tuned at other sizes may leave a wave nearly empty at these."""
        if self.program.batch_invariant:  # the first of the shapes picks the one entry for every call
            sizes = next((each.single for each in self._shapes if each.single), {})
        variant = self.tuning and self.tuning.variant(sizes, layouts, gpu)
        if not variant or self.program.batch_invariant or sizes in variant.sizes:
            return variant
        lowered = self.program.lower(variant)

        def against_untuned(at: Mapping[str, int]) -> float:
            return lowered.cycles(at) / self.shortlists.of(at, layouts).cycles(at).min()

        suits = against_untuned(sizes) <= _TUNED_TOLERANCE * max(map(against_untuned, variant.sizes))
        return variant if suits else None

    @property
    def general(self) -> Variant:
        """The one that suits any sizes. With `batch_invariant` it serves them all, and so may be tuned."""
        return (self.program.batch_invariant and self.tuned({}, frozenset())) or Variant()

    def wanted(self) -> list[Variant]:
        """The general variant, those for the shapes, and those that the file has tuned."""
        tuned = (self.for_call(*each) for each in (self.tuning.calls() if self.tuning else ()))
        return list(dict.fromkeys([self.general, *self.shaped(), *tuned]))

    def shaped(self) -> Iterator[Variant]:
        """Where sizes make contiguous tensors unaligned, a caller may pad them, so it gives both variants."""
        for ranges in self._shapes:
            found = [self.program.layouts_for(sizes) for sizes in ranges.residues()]
            for layouts in dict.fromkeys([*found, *map(aligned, found)]):
                if ranges.single is not None:
                    yield self.for_call(ranges.single, layouts)
                    continue
                for weights, tokens in ranges.by_weight_shape(self.shortlists):
                    yield from self.shortlists.of(weights, layouts).best({**weights, **tokens})


def each_variants_of(
    module: ModuleOp,
    shapes: GivenShapes,
    *,
    arch: Archs = None,
    backend: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    schedule: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Variants]:
    """For each architecture. `options` are those of `Program`."""
    base = Program(module, schedule=dict(schedule or {}), **options)
    programs = programs_for(base, arch, backend, None if tuning is None else Path(tuning))
    return [Variants(program, shapes, tuning) for program in programs]


def variants_of(module: ModuleOp, shapes: GivenShapes, **options: Any) -> Variants:
    """Of several architectures, for the one that the first GPU runs, or else for the first."""
    targets = each_variants_of(module, shapes, **options)
    here = gpus.capabilities()[:1] if len(targets) > 1 else []
    return next((each for each in targets if each.program.target.runs_on in here), targets[0])
