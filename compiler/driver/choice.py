"""Chooses the architectures and the backends that a program is built for."""

from collections.abc import Iterable
from dataclasses import replace

from ...backends.evt import toolkit
from ...backends.targets import DEFAULT_ARCH, TARGETS, own_arch
from ...dialects.core.diagnostics import CompileError
from ...passes.schedule.mainloops import named
from ...runtime import gpus
from .program import Program

Archs = str | Iterable[str] | None
_KNOWN = ", ".join(TARGETS)


def programs_for(program: Program, arch: Archs, backend: str | None) -> list[Program]:
    """`program` for each architecture that is named, else for its own target, else for this machine's GPU."""
    function = program.function
    names, backend = (
        _checked(function.attr("target") if arch is None else arch),
        backend or function.attr("backend"),
    )
    if names:
        return [_with_backend(replace(program, arch=name), backend) for name in names]
    found, current = gpus.capabilities(), gpus.current()
    if not found:
        return [_with_backend(replace(program, arch=DEFAULT_ARCH), backend)]
    capability = next(filter(own_arch, [*found[current : current + 1], *found]), found[0])
    return [program_on(capability, program, backend)]


def program_on(capability: int, program: Program, backend: str | None) -> Program:
    """`program` for the target that makes the most of a GPU."""
    arch = own_arch(capability)
    if arch is None:
        raise CompileError(
            f"fgc has no kernels for an sm_{capability} GPU; to build for another, name one of {_KNOWN} "
            "with arch= or --arch"
        )
    chosen = _with_backend(replace(program, arch=arch), backend, runs_here=True)
    if chosen.target.tcgen05 and chosen.backend == "cutedsl" and not _pins_tcgen05(program):
        return replace(chosen, arch=arch.removesuffix("a"))
    return chosen


def _pins_tcgen05(program: Program) -> bool:
    return "tcgen05" in (program.schedule.get("mainloop"), program.function.attr("mainloop"))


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


def _with_backend(program: Program, backend: str | None, runs_here: bool = False) -> Program:
    """Only the EVT backend uses tcgen05 by default, so it comes first where a target allows that."""
    if backend is not None or not program.target.tcgen05:
        return replace(program, backend="cutedsl" if backend is None else backend)
    preferred = replace(program, backend="evt")
    if named(program.schedule.get("mainloop", ""), preferred.backend):
        return preferred
    try:
        toolkit.cutlass()
        nvcc = toolkit.nvcc_for(program.arch)
        if runs_here and not nvcc.suits_driver:
            raise RuntimeError(f"{nvcc}, and the driver runs only CUDA {gpus.cuda_major()}")
        _ = preferred.general
    except CompileError as fault:
        return replace(program, backend="cutedsl", why_not_evt=fault.message)
    except RuntimeError as fault:
        return replace(program, backend="cutedsl", why_not_evt=str(fault))
    return preferred
