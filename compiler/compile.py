"""From a program to a kernel that can be called."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..backends.evt import build as evt
from ..backends.plan import Plan, Variant
from ..backends.size_class import SIZE_CLASSES, size_class
from ..dialects.base import Function
from ..dialects.diagnostics import CompileError
from ..dialects.verify import verify
from ..runtime.kernel import Kernel
from ..runtime.native import Library, load_library, variant_code, variant_parts
from .cache import Entry
from .lowering import lower
from .parser import entry_function, parse
from .printer import print_ir
from .sizes import checked_sizes


def compile(
    program: ModuleOp | str | os.PathLike[str],
    *,
    entry: str | None = None,
    backend: str = "cutedsl",
    arch: str = "sm_90a",
    fast_math: bool = False,
    shapes: Iterable[Mapping[str, int]] | None = None,
    jit: bool = True,
    schedule: Mapping[str, object] | None = None,
    batch_invariant: bool = False,
) -> Kernel:
    """Builds a module, a program's text or a file. It needs no GPU. Raises CompileError.

    The kernel has a variant that serves every size, and one for the size class of each of `shapes`.
    With `jit`, a call that would run better on another variant builds it. `schedule` pins fields of
    the schedule in every variant. With `batch_invariant`, every size runs the same kernels.
    """
    module = _private_module(program)
    function = entry_function(module, entry)
    if isinstance(shapes, Mapping):
        raise CompileError("shapes needs a list of sizes, such as [{'M': 16, 'N': 4096, 'K': 4096}]")
    wanted = [checked_sizes(function, sizes) for sizes in shapes or ()]
    pinned = dict(schedule) if schedule else None
    builder = _Builder(module, function, backend, arch, bool(fast_math), pinned, bool(batch_invariant))
    variants = dict.fromkeys([0, *map(builder.variant_for, wanted)])
    return Kernel([builder.library(variant) for variant in variants], builder.library if jit else None)


def _private_module(program: object) -> ModuleOp:
    """Later variants are built from it, whatever the caller has done to the original by then."""
    match program:
        case ModuleOp():
            verify(program)
            return program.clone()
        case str():
            return parse(program)
        case os.PathLike():
            return parse(Path(program))
        case _:
            raise TypeError(
                f"compile needs a module, a program's text or a Path, got {type(program).__name__}"
            )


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


@dataclass(frozen=True)
class _Builder:
    """Builds the variants of one function. A variant that is in the cache is not even lowered."""

    module: ModuleOp
    function: Function
    backend: str
    arch: str
    fast_math: bool
    schedule: dict[str, object] | None
    batch_invariant: bool

    def _plan(self, variant: int) -> Plan:
        index, flipped = variant_parts(variant)
        plan = lower(
            self.module,
            entry=self.function.sym_name,
            backend=self.backend,
            arch=self.arch,
            fast_math=self.fast_math,
            variant=Variant(SIZE_CLASSES[0 if self.batch_invariant else index], flipped),
            schedule=self.schedule,
        ).plan
        return replace(plan, variant=Variant(SIZE_CLASSES[index], flipped))

    @functools.cached_property
    def _general(self) -> Plan:
        return self._plan(0)

    def variant_for(self, sizes: Mapping[str, int]) -> int:
        return variant_code(SIZE_CLASSES.index(size_class_of(self._general, sizes)), 0)

    def library(self, variant: int) -> Library:
        options = (
            self.backend,
            self.arch,
            self.fast_math,
            self.batch_invariant,
            sorted((self.schedule or {}).items()),
        )
        tools = _toolchain() + (evt.fingerprint() if self.backend == "evt" else "")
        entry = Entry("libraries", tools, print_ir(self.function), options, variant)
        image = entry.read()
        if image is None:
            from .build import build_library

            image = entry.write(build_library(self._plan(variant) if variant else self._general))
        return load_library(image)


def size_class_of(plan: Plan, sizes: Mapping[str, int]) -> str:
    """The size class that a call with these sizes wants."""
    known = dict(sizes)
    for name, dim in plan.derived:
        known[name] = dim.evaluate(known)
    return size_class(*(dim.evaluate(known) for dim in plan.problem)) if plan.problem else "general"
