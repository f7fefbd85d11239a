"""Chooses the architectures and the backends that a program is built for."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...backends.targets import DEFAULT_ARCH, TARGETS, own_arch
from ...backends.variant import Variant
from ...dialects import tile
from ...dialects.core.diagnostics import CompileError
from ...passes.schedule.mainloops import named
from ...runtime import gpus
from ..tuning.lookup import entries_for
from .lowering import Schedules
from .program import Program

Archs = str | Iterable[str] | None
_KNOWN = ", ".join(TARGETS)


def programs_for(
    program: Program, arch: Archs, backend: str | None, tuning: Path | None = None
) -> list[Program]:
    """`program` for each architecture that is named, else for its own target, else for this machine's GPU."""
    function = program.function
    names, backend = (
        _checked(function.attr("target") if arch is None else arch),
        backend or function.attr("backend"),
    )
    if names:
        return [_with_backend(replace(program, arch=name), backend, tuning) for name in names]
    found, current = gpus.capabilities(), gpus.current()
    if not found:
        return [_with_backend(replace(program, arch=DEFAULT_ARCH), backend, tuning)]
    capability = next(filter(own_arch, [*found[current : current + 1], *found]), found[0])
    return [program_on(capability, program, backend, tuning)]


def program_on(capability: int, program: Program, backend: str | None, tuning: Path | None = None) -> Program:
    """`program` for the target that makes the most of a GPU."""
    arch = own_arch(capability)
    if arch is None:
        raise CompileError(
            f"fgc has no kernels for an sm_{capability} GPU; to build for another, name one of {_KNOWN} "
            "with arch= or --arch"
        )
    return _with_backend(replace(program, arch=arch), backend, tuning, may_rename=True)


def _checked(arch: Archs) -> list[str]:
    if arch is None:
        return []
    names = [arch] if isinstance(arch, str) or not isinstance(arch, Iterable) else list(arch)
    if not names:
        raise CompileError("arch needs at least one name, or None for this machine's GPU")
    by_gpu: dict[int, str] = {}
    for name in names:
        if not isinstance(name, str) or name not in TARGETS:
            several = "; for several, give a list or repeat --arch" * ("," in str(name))
            raise CompileError(f"the architecture {name!r} is not supported; use one of {_KNOWN}{several}")
        if (other := by_gpu.setdefault(TARGETS[name].runs_on, str.__str__(name))) != name:
            raise CompileError(f"{other} and {name} are for the same GPUs; name one of them")
    return list(by_gpu.values())


def _with_backend(
    program: Program, backend: str | None, tuning: Path | None, may_rename: bool = False
) -> Program:
    """On a `tcgen05` target, IR, tuning files and pins that were made for another mainloop still get it."""
    default = replace(program, backend="cutedsl" if backend is None else backend)
    if not program.target.tcgen05 or default.backend != "cutedsl":
        return default
    cutlass = [replace(program, backend="evt")] * (backend is None)
    if cutlass and _has_cutlass_schedule(program):
        return cutlass[0]
    entries = entries_for(program, tuning) if tuning else []
    tuned = {(each.arch, each.backend): each for each in entries}
    for each in (default, *cutlass, *[replace(default, arch=program.arch.removesuffix("a"))] * may_rename):
        if (each.arch, each.backend) in tuned:
            default = each
            break
    entry = tuned.get((default.arch, default.backend))
    gemms = (
        entry.schedules if entry and all(s.get("mainloop") == "mma_sync" for s in entry.schedules) else None
    )
    if not (program.schedule or gemms) or default.backend == "evt" or not (fault := _fault(default, gemms)):
        return default
    # Fusion counts on the first mainloop's clusters, which a GEMM that then gets the SM80 one lacks.
    reason = "its tuned schedules are for mma_sync" if gemms else f"on tcgen05, {fault}"
    sm80 = [replace(default, why_not_tcgen05=reason)] * (not program.function.attr("mainloop"))
    return next((each for each in (*sm80, *cutlass) if not _fault(each, gemms)), default)


def _has_cutlass_schedule(program: Program) -> bool:
    """For a function that names no backend."""
    gemms = program.function.gemms if isinstance(program.function, tile.FuncOp) else ()
    implied = (
        named(each.attr("schedule").given.get("mainloop", "")) for each in gemms if each.attr("schedule")
    )
    return any(each and each.backend == "evt" for each in implied)


def _fault(program: Program, gemms: Schedules | None) -> str | None:
    try:
        _ = program.lower(Variant(), gemms) if gemms else program.general
    except CompileError as fault:
        return fault.message
    return None
