"""The `select-schedule` pass."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...backends.schedule import Schedule
from ...backends.variant import Layouts, OperandLayouts, parse_layouts, unpack_layouts
from ...dialects import tile
from ...dialects.core.attributes import set_attr
from ...dialects.core.diagnostics import CompileError, error
from ...dialects.core.ops import function_of
from ...dialects.tile.attributes import SCHEDULE_CHOICES, check_fields
from ..set_target import SetTarget
from .built_tiles import BuiltTiles
from .estimate import Estimates
from .joining import shared_fields, shared_tilings
from .mainloop import Mainloop, Option, Request
from .mainloops import Destination, on_backend, pinned_mainloop, schedule_of
from .tiling import needs_of


@dataclass(frozen=True)
class SelectSchedule(ModulePass):
    """Choose each GEMM's mainloop, tile, cluster and pipelines, and each load's and store's copy kind."""

    name = "select-schedule"

    target: str | None = None
    backend: Literal["cutedsl", "evt"] | None = None
    size_class: Literal["general", "thin", "tiny", "short", "small", "deep", "vast"] = "general"
    """The kind of sizes to choose for. `compile` has the real ones."""
    layouts: str = ""
    """How the call's tensors differ from the usual, as in "b_transposed, 1:epilogue_unaligned"."""
    flipped: int = 0
    """The same as `layouts`, packed as in a variant's number."""
    tile_m: int | None = None
    tile_n: int | None = None
    pingpong: bool | None = None
    cluster_m: int | None = None
    cluster_n: int | None = None
    stages: int | None = None
    epilogue_n: int | None = None
    input_stages: int | None = None
    output_stages: int | None = None
    raster_swizzle: int | None = None
    split_k: int | None = None
    swap: bool | None = None
    raster_order: Literal["rows", "columns"] | None = None
    dynamic: bool | None = None
    stream_k: bool | None = None
    staged_scales: bool | None = None
    mainloop: Literal["wgmma", "mma_sync", "tcgen05"] | None = None
    warps_m: int | None = None
    warps_n: int | None = None
    stage_depth: int | None = None
    fast_math: bool = False
    """Whether the kernels will be printed with it, which makes their epilogues shorter."""

    def __post_init__(self) -> None:
        check_fields(self.pinned)
        _ = self.set_target, self.layout_flags

    @property
    def pinned(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SCHEDULE_CHOICES if getattr(self, name) is not None}

    @property
    def set_target(self) -> SetTarget:
        """What its options say about the target. A pipeline runs this first, so that fusion knows too."""
        return SetTarget(self.target, self.backend, pinned_mainloop(self.pinned))  # pyright: ignore[reportArgumentType]

    @property
    def layout_flags(self) -> Layouts:
        return parse_layouts(self.layouts) | unpack_layouts(self.flipped)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                SetTarget(self.target, self.backend).record(function)
                for number, gemm in enumerate(function.gemms):
                    if self.schedules(gemm):
                        _record(self.request(gemm, number))
                function.derive_partial_counts()

    def schedules(self, gemm: tile.GemmOp) -> bool:
        """Whether to schedule this GEMM. If not, it has a schedule already."""
        return True

    def request(self, gemm: tile.GemmOp, number: int) -> Request:
        """For the GEMM with this number in its function. `compile` adds sizes, tuned fields and builds."""
        destination, layouts = Destination.of(gemm), OperandLayouts.of(self.layout_flags, number)
        where = destination.arch, destination.target, destination.backend
        return Request(gemm, *where, self.pinned, self.size_class, (), layouts, BuiltTiles(), self.fast_math)


def _legal(request: Request) -> Mapping[Mainloop, Sequence[Schedule]]:
    """The tilings of each mainloop that is worth a look. Raises CompileError if there are none."""
    gemm, name = request.gemm, pinned_mainloop(request.pinned) or Destination.of(request.gemm).mainloop
    mainloops = Destination(request.arch, request.backend, name).mainloops(gemm, gemm.matmul.widens)
    try:
        return _legal_among(request, *mainloops)
    except CompileError:
        if mainloops[0].gives_way and mainloops[1:]:
            with contextlib.suppress(CompileError):  # the first one's objection is the one to report
                return _legal_among(request, *mainloops[1:])
        raise


def _legal_among(
    request: Request, fastest: Mainloop, *slower: Mainloop
) -> Mapping[Mainloop, Sequence[Schedule]]:
    gemm = request.gemm
    if foreign := [
        each for each in request.pinned if pinned_mainloop({each: None}) not in (None, fastest.name)
    ]:
        raise error(gemm, f"mainloop={fastest.name} has no field {foreign[0]}")
    unaligned = request.layouts.a_unaligned or request.layouts.b_unaligned
    tried = [fastest, *(each for each in slower if unaligned and each.takes_unaligned)]
    tilings = {mainloop: mainloop.tilings(request) for mainloop in tried}
    if legal := {mainloop: each.legal for mainloop, each in tilings.items() if each.legal}:
        others = [each for each in gemm.group if each is not gemm]
        shared = {each: shared_tilings(each, request, own, others) for each, own in legal.items()}
        if not any(shared.values()):
            raise error(gemm, "no tiling with the pinned fields suits all the GEMMs of this launch")
        return {mainloop: own for mainloop, own in shared.items() if own}
    if not fastest.fits(needs := needs_of(gemm), request.target):
        raise error(gemm, f"this kernel's epilogue {fastest.misfit(needs, request.target)}")
    reason = min(tilings[fastest].objections, key=lambda text: text.startswith("tile_"))
    fields = ", ".join(f"{name}={str(value).lower()}" for name, value in request.pinned.items())
    raise error(gemm, f"no schedule {f'has {fields}' if fields else f'suits {request.arch}'}: {reason}")


def passed_over(request: Request) -> str | None:
    """For a scheduled GEMM whose target's first mainloop `gives_way` and has not got it, why not."""
    gemm, offered = request.gemm, Destination(request.arch, request.backend).offered
    first = next(each for each in offered if each.runs(request.target, gemm.matmul.widens))
    if not first.gives_way or (chosen := schedule_of(gemm, "explain").mainloop) in (first.name, "none"):
        return None
    if what := first.lacks(gemm, request.target):
        return f"{first.name} cannot take {what}"
    if pinned_mainloop(request.pinned) or Destination.of(gemm).mainloop:
        return f"mainloop={chosen} is pinned"
    try:
        _legal_among(request, first)
    except CompileError as fault:
        return f"on {first.name}, {fault.message}"
    if request.layouts.a_unaligned or request.layouts.b_unaligned:
        return f"{first.name} would need a copy of an unaligned operand"
    return "its schedule was tuned, or is in the IR"


def ranked(request: Request) -> list[tuple[float, Schedule]]:
    """For tuning: each legal tiling with its estimated cycles, the best first."""
    estimates = {
        tiling: estimate
        for mainloop, legal in _legal(request).items()
        for tiling, estimate in mainloop.rough_estimates(request, legal).items()
    }
    means = Estimates(list(estimates.values())).means(request.shapes)
    return sorted(zip(means, estimates, strict=True), key=lambda pair: pair[0])


def options_for(request: Request) -> list[Option]:
    """Among them are the best for the request's shapes together, and the best for each."""
    return [each for mainloop, legal in _legal(request).items() for each in mainloop.options(request, legal)]


def _record(request: Request) -> None:
    gemm = request.gemm
    if gemm.attr("joined"):
        tiling = vars(schedule_of(gemm.group[0], "select-schedule"))
        request = replace(request, pinned={**request.pinned, **shared_fields(tiling)})
    for reduce in gemm.all(tile.ReduceOp):  # they followed from an earlier schedule
        set_attr(reduce, "level", None)
    options = options_for(request)
    means = Estimates([each.estimate for each in options]).means(request.shapes)
    _, schedule, copy_kinds, k_major = options[means.index(min(means))]
    for access in gemm.all(tile.AccessOp):
        set_attr(access, "via", copy_kinds.get(access, "direct"))
    if not on_backend(gemm, schedule.mainloop, request.backend).is_implied and (
        function := function_of(gemm)
    ):
        set_attr(function, "backend", request.backend)
    set_attr(gemm, "schedule", tile.ScheduleAttr.of(**dataclasses.asdict(schedule)))
    set_attr(gemm, "majors", tile.MajorsAttr.with_k_major(*k_major))
