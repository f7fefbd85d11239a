"""From a program to a kernel that can be called."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ...dialects.core.diagnostics import CompileError
from ...passes.verify import verify
from ...runtime import gpus
from ...runtime.kernel import Kernel
from ..syntax.parser import parse
from . import options
from .cache import default_tuning_file
from .choice import programs_for
from .libraries import libraries_of
from .program import Program
from .recipe import Recipe
from .shapes import checked_sizes, single_sizes


def compile(
    program: ModuleOp | str | os.PathLike[str],
    *,
    entry: str | None = None,
    backend: str | None = None,
    arch: str | Iterable[str] | None = None,
    fast_math: bool = False,
    shapes: Iterable[Mapping[str, int | range]] | None = None,
    jit: bool = True,
    schedule: Mapping[str, object] | None = None,
    batch_invariant: bool = False,
    tune: bool = False,
    tuning: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Builds a module, a program's text or a file. It needs no GPU, except to tune. Raises CompileError.

    `arch` is one architecture or several. With none it is this machine's, and with `jit` a call on a GPU
    of another builds for that too. The `backend` is cutedsl, unless one is named.

    The kernel has a variant that serves every size, and those that suit `shapes`, in which a size may
    be a `range`. With `jit`, a call that would run better on another variant builds it. `schedule` pins
    fields of the schedule in every variant. With `batch_invariant`, every size runs the same kernels.

    `tuning` is a tuning file to take schedules from. `tune` adds those that it lacks: now for `shapes`,
    and with `jit` at a call whose sizes are far from any that it has.
    """
    base = Program(
        _private_module(program),
        options.name("entry", entry),
        fast_math=options.switch("fast_math", fast_math),
        schedule=options.pins(schedule),
        batch_invariant=options.switch("batch_invariant", batch_invariant),
    )
    given, path = options.shapes(shapes), options.path("tuning", tuning)
    jit, tune = options.switch("jit", jit), options.switch("tune", tune)
    backend = options.name("backend", backend)
    programs = programs_for(base, arch, backend, path)
    singles = []
    if tune:
        given = singles = [checked_sizes(base.function, single_sizes("tune", sizes)) for sizes in given]
        path = (path or default_tuning_file()).absolute()
    tunes = tune and bool(programs[0].general.gemms)
    if tunes and path:
        _tune_now(programs, singles, jit, path)
    source = path if not tune or (tunes and given) else None
    recipe = Recipe(programs, given, source, any_gpu=arch is None, backend=backend)
    if tunes and path and jit and not base.batch_invariant:
        from ..tuning.on_call import TunedOnCall

        return TunedOnCall(recipe, None if tuning is None else path)
    return Kernel(libraries_of(recipe.targets()), recipe if jit else None)


def _tune_now(
    programs: Sequence[Program], shapes: Sequence[Mapping[str, int]], jit: bool, path: Path
) -> None:
    """On the first GPU of each architecture that the machine has. If it has none, the file must suffice."""
    from ..tuning.keeping import requests_for, tune_missing

    if not shapes and programs[0].batch_invariant:
        raise CompileError("tune with batch_invariant needs shapes, or the first call would decide the bits")
    if not shapes and not jit:
        raise CompileError("tune needs shapes to tune for now, or jit to tune at the first call")
    found = gpus.capabilities()
    here = [(each, found.index(each.target.runs_on)) for each in programs if each.target.runs_on in found]
    for program, device in here or [(each, 0) for each in programs]:
        tune_missing(program, requests_for(program, shapes), path, device)


def _private_module(program: object) -> ModuleOp:
    """Later variants are built from it, whatever the caller has done to the original by then."""
    match program:
        case ModuleOp():
            verify(program)
            return program.clone()
        case str() | os.PathLike():
            return parse(program)
        case _:
            raise TypeError(
                f"compile needs a module, a program's text or a Path, got {type(program).__name__}"
            )
