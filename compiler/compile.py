"""From a program to a kernel that can be called."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..backends.plan import Variant
from ..backends.size_class import SIZE_CLASSES
from ..dialects.diagnostics import CompileError
from ..dialects.verify import verify
from ..runtime.kernel import Kernel
from ..runtime.native import Library, load_library, variant_parts
from .cache import cache_directory
from .parser import parse
from .program import Program
from .sizes import checked_sizes
from .tuned import Variants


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
    tune: bool = False,
    tuning: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Builds a module, a program's text or a file. It needs no GPU, except to tune. Raises CompileError.

    The kernel has a variant that serves every size, and one for the size class of each of `shapes`.
    With `jit`, a call that would run better on another variant builds it. `schedule` pins fields of
    the schedule in every variant. With `batch_invariant`, every size runs the same kernels.

    `tuning` is a tuning file to take schedules from. `tune` adds those that it lacks: now for `shapes`,
    and with `jit` at the first call that wants any other variant.
    """
    pinned = dict(schedule) if schedule else {}
    module = _private_module(program)
    built = Program(module, entry, backend, arch, bool(fast_math), pinned, bool(batch_invariant))
    if isinstance(shapes, Mapping):
        raise CompileError("shapes needs a list of sizes, such as [{'M': 16, 'N': 4096, 'K': 4096}]")
    if isinstance(tune, str | os.PathLike):
        raise CompileError("tune needs True or False; name a tuning file with tuning=")
    if tune:
        wanted = [checked_sizes(built.function, sizes) for sizes in shapes or ()]
        path = cache_directory() / "tuning.json" if tuning is None else Path(tuning)
        return _tuned_kernel(built, wanted, jit, path.absolute())
    return kernel_of(Variants(built, list(shapes or ()), tuning), jit)


def kernel_of(variants: Variants, jit: bool) -> Kernel:
    def build(code: int) -> Library:
        index, flipped = variant_parts(code)
        return load_library(variants.image(Variant(SIZE_CLASSES[index], flipped)))

    wanted = dict.fromkeys([Variant(), *variants.wanted()])
    return Kernel([load_library(variants.image(variant)) for variant in wanted], build if jit else None)


def _tuned_kernel(program: Program, shapes: Sequence[Mapping[str, int]], jit: bool, path: Path) -> Kernel:
    from .tuning.keeping import requests_for, tune_missing
    from .tuning.on_call import TunedOnCall

    if not program.general.plan.problem:
        return kernel_of(Variants(program, shapes, None), jit)
    if not shapes and program.batch_invariant:
        raise CompileError("tune with batch_invariant needs shapes, or the first call would decide the bits")
    if not shapes and not jit:
        raise CompileError("tune needs shapes to tune for now, or jit to tune at the first call")
    requests = requests_for(program, shapes)
    tune_missing(program, requests, path)
    variants = Variants(program, shapes, path if shapes else None)
    if program.batch_invariant or not jit:
        return kernel_of(variants, jit)
    tuned = [request.variant for request in requests]
    libraries = [load_library(variants.image(variant)) for variant in dict.fromkeys([Variant(), *tuned])]
    return TunedOnCall(libraries, tuned, program, path)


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
