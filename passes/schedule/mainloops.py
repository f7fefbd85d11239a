"""Every mainloop, and which of them a function's target offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation

from ...backends.schedule import Schedule
from ...backends.targets import DEFAULT_ARCH, TARGETS, Target
from ...dialects import epi, tile
from ...dialects.core.diagnostics import error
from ...dialects.core.ops import function_of
from ..emit.evt.limits import OTHER_BACKEND
from .mainloop import Mainloop
from .sm80.mainloop import Sm80Mainloop
from .sm90.cutlass import Sm90CutlassMainloop
from .sm90.mainloop import Sm90Mainloop
from .sm100.cutlass import Sm100CutlassMainloop
from .sm100.mainloop import Sm100Mainloop
from .tile_kernel import NoMainloop

MAINLOOPS: tuple[Mainloop, ...] = (
    Sm90Mainloop(),
    Sm100Mainloop(),
    Sm80Mainloop(),
    NoMainloop(),
    Sm90CutlassMainloop(),
    Sm100CutlassMainloop(),
)
"""Of those that a backend has for a target, the first that can run a GEMM is the default."""


def named(name: str, backend: str | None = None) -> Mainloop | None:
    found = (each for each in MAINLOOPS if (each.backend == backend if backend else each.is_implied))
    return next((each for each in found if each.name == name), None)


def pinned_mainloop(pinned: Mapping[str, Any]) -> str | None:
    """The mainloop that these fields of a schedule name, or that alone has one of them."""
    owners = (each.name for each in MAINLOOPS if pinned.keys() & set(each.own_fields))
    return pinned.get("mainloop") or next(owners, None)


@dataclass(frozen=True)
class Destination:
    """What a function is compiled for. With a `mainloop`, no other may serve."""

    arch: str = DEFAULT_ARCH
    backend: str = "cutedsl"
    mainloop: str | None = None

    @staticmethod
    def of(op: Operation) -> "Destination":
        """That of the function which is or holds `op`."""
        function = function_of(op)
        assert function is not None
        if (arch := function.attr("target") or DEFAULT_ARCH) not in TARGETS:
            raise error(function, f"target must be one of {', '.join(TARGETS)}, not {arch!r}")
        return Destination(arch, function.attr("backend") or "cutedsl", function.attr("mainloop"))

    @property
    def target(self) -> Target:
        return TARGETS[self.arch]

    @property
    def offered(self) -> list[Mainloop]:
        return [
            each for each in MAINLOOPS if each.backend == self.backend and self.mainloop in (None, each.name)
        ]

    @property
    def takes_prologues(self) -> bool:
        return any(each.takes_prologues for each in self.offered)

    def mainloops(self, op: epi.MatmulLikeOp | tile.GemmOp, widens: bool) -> list[Mainloop]:
        """Those that can run a GEMM, the fastest first. Raises CompileError at `op` if there is none.

        One that has no alternative is given whatever it `lacks`, and reports that when it is scheduled.
        """
        if claimants := [each for each in self.offered if each.claims(op)]:
            return claimants
        if found := [each for each in self.offered if each.runs(self.target, widens)]:
            return [each for each in found if not each.lacks(op, self.target)] or found
        if self.mainloop is None:
            raise error(op, f"the {self.backend} backend cannot build for {self.arch}; {OTHER_BACKEND}")
        raise error(
            op, f"mainloop={self.mainloop} needs {on_backend(op, self.mainloop, self.backend).requirements}"
        )


def on_backend(op: Operation, name: str, backend: str) -> Mainloop:
    """A backend's mainloop of this name. Raises CompileError at `op` if only the other backend has one."""
    if mainloop := named(name, backend):
        return mainloop
    other = named(name)
    assert other is not None
    raise error(
        op, f"the {backend} backend has no {name} mainloop; mainloop={name} needs {other.requirements}"
    )


def scheduled_mainloop(gemm: tile.GemmOp, user: str, backend: str | None = None) -> tuple[Mainloop, Schedule]:
    """What `select-schedule` has recorded, checked again in case it was written by hand."""
    for name, needed in (("schedule", "a schedule"), ("majors", "the operands' majors")):
        if gemm.attr(name) is None:
            raise error(gemm, f"{user} needs {needed}; run select-schedule first")
    fields = gemm.attr("schedule").given
    name, destination = fields.get("mainloop", Schedule.mainloop), Destination.of(gemm)
    function = function_of(gemm)
    declared = function and function.attr("backend")
    mainloop = on_backend(gemm, name, backend) if backend else named(name, declared) or named(name)
    assert mainloop is not None
    try:
        for other in MAINLOOPS:
            if foreign := fields.keys() & set(other.own_fields) - set(mainloop.own_fields):
                raise ValueError(f"only the {other.name} mainloop has {min(foreign)}")
        if not mainloop.sums_scaled and any(each.scales for each in gemm.all(tile.AddendOp)):
            raise ValueError(f"the {name} mainloop has no sums of GEMMs with block scales")
        return mainloop, mainloop.checked(gemm, fields, destination.target)
    except ValueError as fault:
        raise error(gemm, f"the schedule is not valid: {fault}") from None


def schedule_of(gemm: tile.GemmOp, user: str) -> Schedule:
    return scheduled_mainloop(gemm, user)[1]
