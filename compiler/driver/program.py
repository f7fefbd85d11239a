"""A function with the options that it is built with."""

import functools
import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.evt import build as evt
from ...backends.formula import NUMBERS
from ...backends.layout_checks import contiguous_layouts
from ...backends.targets import DEFAULT_ARCH, TARGETS, Target
from ...backends.variant import Layouts, Variant, aligned, pack_layouts
from ...dialects import epi, tile
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.ops import Function
from ...dialects.tile.attributes import canonical_fields
from ...passes.schedule.problem import Extents
from ..syntax.parser import entry_function, epi_function
from ..syntax.printer import print_ir
from .cache import Entry
from .lowering import (
    FEW_ROWS,
    Built,
    Lowered,
    Operands,
    Schedules,
    SelectForVariant,
    Shapes,
    lower,
    most_rows,
    scheduling_passes,
    selection,
    unscheduled,
)
from .rebuilding import with_builds
from .shapes import size_names

_BUILDING: dict[bytes, threading.Lock] = {}
"""By a library's digest, so that variants which come to the same kernels build them once."""


@functools.cache
def toolchain() -> str:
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
    why_not_tcgen05: str | None = None  # where schedules leave the whole function to the SM80 mainloop
    copies_operands: bool = False  # for schedules that were tuned on such kernels

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", canonical_fields(self.schedule))
        if self.batch_invariant and self.schedule.get("stream_k"):
            raise CompileError("stream_k makes a row's bits depend on M, so it cannot be batch_invariant")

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

    @functools.cached_property
    def size_names(self) -> list[str]:
        return size_names(self.function)

    @property
    def pins(self) -> Mapping[str, Any]:
        """The fields that every GEMM has. Stream-K would make a row's bits depend on the number of rows."""
        mainloop = {"mainloop": "mma_sync"} if self.why_not_tcgen05 else {}
        return {**mainloop, **self.schedule, **({"stream_k": False} if self.batch_invariant else {})}

    def _modelled(self, layouts: Layouts) -> Layouts:
        """Those that its kernels are made for. Alignment can change with M, and so may not matter."""
        return aligned(layouts) if self.batch_invariant else layouts

    def selection(self, variant: Variant, shapes: Shapes = ()) -> SelectForVariant:
        layouts = self._modelled(variant.layouts)
        return selection(self.arch, self.backend, layouts, self.pins, shapes=shapes, fast_math=self.fast_math)

    def _unscheduled(self, operands: Operands) -> tile.FuncOp:
        passes = scheduling_passes(self.selection(Variant()), self.schedule.get("row_reduce"), operands)
        return unscheduled(self.module, self.entry, passes)

    def _general_with(self, operands: Operands) -> Lowered | None:
        """None if such operands rule out the pins."""
        try:
            return self._lower(Variant(), operands)
        except CompileError:
            return None

    @functools.cached_property
    def _pinned_and_fused(self) -> Lowered | None:
        return self._general_with("fused") if self.schedule and not self.copies_operands else None

    @property
    def _operands(self) -> Operands:
        """A fused operand rules out some schedules, and gives way to one that is pinned."""
        return "copied" if self.copies_operands or (self.schedule and not self._pinned_and_fused) else "fused"

    @functools.cached_property
    def unscheduled(self) -> tile.FuncOp:
        return self._unscheduled(self._operands)

    @functools.cached_property
    def for_few_rows(self) -> tile.FuncOp | None:
        """The same GEMMs with further prologues, if there are any to be had."""
        if self.batch_invariant or self._operands == "copied":
            return None
        usual, few = self.unscheduled, self._unscheduled("few_rows")
        more = sum(len(each.prologues) for each in few.gemms) > sum(len(x.prologues) for x in usual.gemms)
        alike = list(map(Extents.of, few.gemms)) == list(map(Extents.of, usual.gemms))
        return few if more and alike and (not self.schedule or self._general_with("few_rows")) else None

    def has_few_rows(self, variant: Variant) -> bool:
        """Whether a variant's kernels are those of `for_few_rows`. Its shapes decide."""
        gemms = [Extents.of(gemm) for gemm in self.unscheduled.gemms] if variant.shapes else []
        rows = (most_rows(gemms, sizes.__getitem__, NUMBERS) for sizes in variant.sizes)
        return bool(gemms) and max(rows) <= FEW_ROWS and self.for_few_rows is not None

    def lower(self, variant: Variant, gemms: Schedules | None = None, built: Built | None = None) -> Lowered:
        """`gemms` stands in for the variant's schedules. What they leave open is chosen for its shapes."""
        operands = "few_rows" if self.has_few_rows(variant) else self._operands
        return self._lower(variant, operands, gemms, built)

    def _lower(
        self, variant: Variant, operands: Operands, gemms: Schedules | None = None, built: Built | None = None
    ) -> Lowered:
        lowered = lower(
            self.module,
            entry=self.entry,
            backend=self.backend,
            arch=self.arch,
            fast_math=self.fast_math,
            layouts=self._modelled(variant.layouts),
            schedule=self.pins,
            gemms=variant.gemms if gemms is None else gemms,
            shapes=() if self.batch_invariant else variant.sizes,
            built=built,
            operands=operands,
        )
        tuned_shapes = variant.shapes if variant.tuned and not self.batch_invariant else ()
        return replace(
            lowered, plan=replace(lowered.plan, layouts=variant.layouts, tuned_shapes=tuned_shapes)
        )

    def lower_checked(self, variant: Variant) -> Lowered:
        """Builds a variant's schedules, and chooses again while a GEMM spills or has too much code."""
        lowered = self.general if variant == Variant() else self.lower(variant)
        built: Built = {}
        while not variant.tuned and (shown := with_builds(built, lowered, self.schedule)) is not None:
            pairs = zip(lowered.gemms, variant.gemms, strict=False)
            kept = [
                {} if gemm.sym_name in shown and shown[gemm.sym_name].any_slow else its for gemm, its in pairs
            ]
            lowered = self.lower(variant, kept, built := shown)
        return lowered

    @functools.cached_property
    def general(self) -> Lowered:
        return self._pinned_and_fused or self.lower(Variant())

    def layouts_for(self, sizes: Mapping[str, int]) -> Layouts:
        """Those of a call with these sizes, whose tensors lie as the program's types say."""
        return contiguous_layouts(self.general.plan, sizes)

    def image(self, variant: Variant) -> bytes:
        """A variant's shared library. One that is in the cache is not even lowered.

        Variants of different weight shapes often come to the same kernels, and then share a library.
        """
        layouts, pins = pack_layouts(variant.layouts), sorted(self.pins.items())
        options = (self.backend, self.arch, self.target, self.fast_math, self.batch_invariant, pins, layouts)
        tools = toolchain() + (evt.fingerprint() if self.backend == "evt" else "")
        key = tools, self.text, options, self.copies_operands
        pointer = Entry("variants", *key, variant.schedules, variant.shapes, variant.tuned)
        if (digest := pointer.read()) and (image := Entry("libraries", *key, digest).read()):
            return image
        from .build import build_library

        lowered = self.lower_checked(variant)
        rates = [estimate.rates for _, estimate in lowered.estimates]
        digest = hashlib.sha256(
            ascii((print_ir(lowered.module), lowered.plan.tuned_shapes, rates)).encode()
        ).digest()
        entry = Entry("libraries", *key, digest)
        with _BUILDING.setdefault(digest, threading.Lock()):
            image = entry.read() or entry.write(build_library(lowered.plan))
        pointer.write(digest)
        return image
