"""A function with the options that it is built with."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..backends.evt import build as evt
from ..backends.plan import Variant
from ..backends.probes import layout_bits, with_derived
from ..backends.size_class import SIZE_CLASSES, size_class
from ..backends.targets import TARGETS, Target
from ..dialects import epi
from ..runtime.native import flipped_parts, variant_parts
from .cache import Entry
from .lowering import Built, Lowered, Schedules, Shapes, lower
from .parser import epi_function
from .printer import print_ir
from .rebuilding import with_builds


@functools.cache
def _toolchain() -> str:
    """Changes with anything that turns a program into a library."""
    from ..backends.cutedsl import build as device
    from ..backends.host import build as host

    digest = hashlib.sha256((device.fingerprint() + host.fingerprint()).encode())
    for package in ("runtime", "dialects", "backends", "passes", "compiler"):
        for path in sorted((Path(__file__).parent.parent / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def variant_of(code: int) -> Variant:
    """From the number that the native entry reports."""
    index, flipped = variant_parts(code)
    return Variant(SIZE_CLASSES[index], flipped)


def aligned(variant: Variant) -> Variant:
    """The variant that the same call would want if TMA could take all its tensors."""
    return replace(variant, flipped=flipped_parts(variant.flipped)[0])


@dataclass(frozen=True)
class Program:
    """Lowers and builds variants for one architecture. The fields are `compile`'s options, once chosen."""

    module: ModuleOp
    entry: str | None = None
    backend: str = "cutedsl"
    arch: str = "sm_90a"
    fast_math: bool = False
    schedule: Mapping[str, Any] = field(default_factory=dict)
    batch_invariant: bool = False
    why_not_evt: str | None = None  # where fgc would have chosen that backend

    @property
    def target(self) -> Target:
        return TARGETS[self.arch]

    @functools.cached_property
    def function(self) -> epi.FuncOp:
        return epi_function(self.module, self.entry)

    @functools.cached_property
    def text(self) -> str:
        return print_ir(self.function)

    def modelled(self, variant: Variant) -> Variant:
        """The variant whose kernels `variant` gets. Alignment can change with M, and so must not matter."""
        return aligned(Variant(flipped=variant.flipped)) if self.batch_invariant else variant

    def lower(
        self, variant: Variant, gemms: Schedules = (), shapes: Shapes = (), built: Built | None = None
    ) -> Lowered:
        """What `gemms` leaves open is chosen for `shapes`, or else for all of the variant's size class."""
        lowered = lower(
            self.module,
            entry=self.entry,
            backend=self.backend,
            arch=self.arch,
            fast_math=self.fast_math,
            variant=self.modelled(variant),
            schedule=self.schedule,
            gemms=gemms,
            shapes=() if self.batch_invariant else shapes,
            built=built,
        )
        return replace(lowered, plan=replace(lowered.plan, variant=variant))

    def lower_checked(self, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> Lowered:
        """Builds the cost model's choice, and chooses again while a GEMM spills or has too much code."""
        lowered = (
            self.lower(variant, gemms, shapes) if gemms or shapes or variant != Variant() else self.general
        )
        built: Built = {}
        while (shown := with_builds(built, lowered, self.schedule, gemms)) is not None:
            lowered = self.lower(variant, gemms, shapes, built := shown)
        return lowered

    @functools.cached_property
    def general(self) -> Lowered:
        return self.lower(Variant())

    def variant_for(self, sizes: Mapping[str, int], flipped: int = 0) -> Variant:
        """The variant that a call with these sizes wants. Its tensors are aligned if contiguous ones are."""
        plan = self.general.plan
        flipped |= layout_bits(plan, sizes)
        if not plan.problem:
            return Variant(flipped=flipped)
        known = with_derived(plan, sizes)
        return Variant(size_class(*(dim.evaluate(known) for dim in plan.problem)), flipped)

    def image(self, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> bytes:
        """A variant's shared library. One that is in the cache is not even lowered."""
        pins = [sorted(fields.items()) for fields in (self.schedule, *gemms)]
        sizes = [sorted(each.items()) for each in shapes]
        options = (self.backend, self.arch, self.target, self.fast_math, self.batch_invariant, pins, sizes)
        tools = _toolchain() + (evt.fingerprint() if self.backend == "evt" else "")
        entry = Entry("libraries", tools, self.text, options, variant)
        if image := entry.read():
            return image
        from .build import build_library

        return entry.write(build_library(self.lower_checked(variant, gemms, shapes).plan))
