"""A function with the options that it is built with."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.evt import build as evt
from ...backends.layout_checks import contiguous_layouts, with_derived
from ...backends.size_class import size_class
from ...backends.targets import DEFAULT_ARCH, TARGETS, Target
from ...backends.variant import Layouts, Variant
from ...dialects import epi
from ...dialects.core.ops import Function
from ...dialects.tile.attributes import canonical_fields
from ..syntax.parser import entry_function, epi_function
from ..syntax.printer import print_ir
from .cache import Entry
from .lowering import Built, Lowered, Schedules, Shapes, lower
from .rebuilding import with_builds


@functools.cache
def _toolchain() -> str:
    """Changes with anything that turns a program into a library."""
    from ...backends.cutedsl import build as device
    from ...backends.host import build as host

    digest = hashlib.sha256((device.fingerprint() + host.fingerprint()).encode())
    for package in ("runtime", "dialects", "backends", "passes", "compiler"):
        for path in sorted((Path(__file__).parents[2] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Program:
    """Lowers and builds variants for one architecture. The fields are `compile`'s options, once chosen."""

    module: ModuleOp
    entry: str | None = None
    backend: str = "cutedsl"
    arch: str = DEFAULT_ARCH
    fast_math: bool = False
    schedule: Mapping[str, Any] = field(default_factory=dict)
    batch_invariant: bool = False
    why_not_evt: str | None = None  # where fgc would have chosen that backend

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", canonical_fields(self.schedule))

    @property
    def target(self) -> Target:
        return TARGETS[self.arch]

    @functools.cached_property
    def function(self) -> Function:
        """It may be at any stage before printing."""
        return entry_function(self.module, self.entry)

    @property
    def epi_function(self) -> epi.FuncOp:
        """For what checks a kernel's results, and so needs the program's meaning. Raises CompileError."""
        return epi_function(self.module, self.entry)

    @functools.cached_property
    def text(self) -> str:
        return print_ir(self.function)

    def modelled(self, variant: Variant) -> Variant:
        """The variant whose kernels `variant` gets. Alignment can change with M, and so must not matter."""
        return Variant(layouts=variant.layouts).aligned if self.batch_invariant else variant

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

    def variant_for(self, sizes: Mapping[str, int], layouts: Layouts = frozenset()) -> Variant:
        """The variant that a call with these sizes wants. Its tensors are aligned if contiguous ones are."""
        plan = self.general.plan
        layouts |= contiguous_layouts(plan, sizes)
        if not plan.problem:
            return Variant(layouts=layouts)
        known = with_derived(plan, sizes)
        return Variant(size_class(*(dim.evaluate(known) for dim in plan.problem)), layouts)

    def image(self, variant: Variant, gemms: Schedules = (), shapes: Shapes = ()) -> bytes:
        """A variant's shared library. One that is in the cache is not even lowered."""
        pins = [sorted(fields.items()) for fields in (self.schedule, *gemms)]
        sizes = [sorted(each.items()) for each in shapes]
        options = (self.backend, self.arch, self.target, self.fast_math, self.batch_invariant, pins, sizes)
        tools = _toolchain() + (evt.fingerprint() if self.backend == "evt" else "")
        entry = Entry("libraries", tools, self.text, options, variant.code)
        if image := entry.read():
            return image
        from .build import build_library

        return entry.write(build_library(self.lower_checked(variant, gemms, shapes).plan))
