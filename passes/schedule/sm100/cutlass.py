"""CUTLASS's SM100 mainloop, for the EVT backend. Nothing here was timed by this project."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ....backends.schedule import K_BYTES, SHARED_BYTES, Schedule
from ....backends.targets import Target
from ....dialects import evt, tile
from ....dialects.core.diagnostics import error
from ....dialects.core.ops import counted
from ....dialects.core.types import type_of
from ...emit.evt.limits import OTHER_BACKEND
from ...emit.evt.sm100 import Sm100GemmPrinter
from ..estimate import Estimate
from ..layout_checks import check_majors, readable_k_major
from ..mainloop import Mainloop, Option, Request, Tilings, front_runners
from ..tiling import Needs
from .preference import preference
from .views import is_blocked, kind_of

_CHOICES = {"tile_m": (128, 256), "tile_n": (64, 128, 192, 256), "cluster_m": (1, 2), "cluster_n": (1, 2)}
_FIXED = {
    "pingpong": False,
    "split_k": 1,
    "swap": False,
    "dynamic": False,
    "stream_k": False,
    "staged_scales": False,
    "mainloop": "tcgen05",
}
_MOST_STAGES, _GOOD_STAGES = 16, 3
_RESERVED_BYTES = 3 * 1024
"""For the barriers, and the padding between CUTLASS's parts of shared memory."""


class Sm100CutlassMainloop(Mainloop):
    name, backend = "tcgen05", "evt"
    requirements = 'the "evt" backend, and sm_100a, sm_103a or sm_110a'
    widest: ClassVar = {128: 256, 256: 256}
    fixed_fields = ("epilogue_n", "input_stages", "output_stages", "raster_swizzle", "raster_order")
    register_fields = ()  # the accumulator is in tensor memory
    pointwise_only = blocked_scales = True

    def runs(self, target: Target, widens: bool) -> bool:
        return target.tcgen05

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        if needs.accumulators == 1 and not needs.reductions:
            yield Schedule(128, 128, **_FIXED)

    def misfit(self, needs: Needs, target: Target) -> str:
        return "does not fit CUTLASS's SM100 epilogue, whose limits are one accumulator and no reductions"

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        _check_ops(gemm)
        if reason := _objection(schedule := Schedule(**fields), bool(gemm.matmul.scales)):
            raise ValueError(reason)
        check_majors(gemm)
        copy_kinds = {op: op.attr("via") for op in gemm.all(tile.AccessOp)}
        if _room(gemm, schedule, copy_kinds | {gemm.all(tile.StoreOp)[0]: "tma"}) < schedule.stages:
            raise ValueError(f"{schedule.stages} stages need more than {SHARED_BYTES} bytes")
        return schedule

    def tilings(self, request: Request) -> Tilings:
        gemm, pinned = request.gemm, request.pinned
        _check_ops(gemm)
        for name in sorted(pinned.keys() & set(self.fixed_fields)):
            raise error(gemm, f"the evt backend cannot pin {name}; {OTHER_BACKEND}")
        legal, objections = [], []
        for values in itertools.product(
            *([pinned[n]] if n in pinned else each for n, each in _CHOICES.items())
        ):
            fields: dict[str, Any] = {**_FIXED, **dict(zip(_CHOICES, values, strict=True)), **pinned}
            if reason := _objection(schedule := Schedule(**fields), bool(gemm.matmul.scales)):
                objections.append(reason)
                continue
            room = _room(gemm, schedule, _copy_kinds(gemm, schedule, pinned.get("stages", _GOOD_STAGES)))
            if room < schedule.stages:
                objections.append(f"{schedule.stages} stages need more than {SHARED_BYTES} bytes")
            else:
                legal.append(replace(schedule, stages=pinned.get("stages", room)))
        return Tilings(legal, objections[-1:])

    def rough_estimates(self, request: Request, legal: Sequence[Schedule]) -> Mapping[Schedule, Estimate]:
        return {each: self.estimate(request, each) for each in legal}

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        gemm, k_major = request.gemm, readable_k_major(request.gemm, request.layouts)
        estimates = self.rough_estimates(request, legal)
        for s in front_runners(estimates, request.shapes):
            yield Option(estimates[s], s, _copy_kinds(gemm, s, s.stages), k_major)

    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        return preference(schedule, schedule.tile_m, bool(request.gemm.matmul.scales))

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        assert isinstance(gemm, evt.GemmOp)
        Sm100GemmPrinter(gemm, schedule, sms(schedule, bool(gemm.matmul.scales)), target, fast_math).emit(
            number
        )

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        s, count = schedule, counted(sms(schedule, bool(gemm.matmul.scales)), "SM")
        return f"{s.tile_m}x{s.tile_n} on tcgen05, {count}, cluster {s.cluster_m}x{s.cluster_n}"


def sms(schedule: Schedule, scaled: bool) -> int:
    """How many SMs share an instruction. With scales, each has 128 rows."""
    return schedule.tile_m // 128 if scaled else schedule.cluster_m


def _check_ops(gemm: tile.GemmOp) -> None:
    """Raises CompileError for what CUTLASS's stock kernels cannot do."""
    op = gemm.matmul
    if op.ends:
        raise error(op, f"the evt backend cannot run a grouped GEMM on Blackwell; {OTHER_BACKEND}")
    if op.scales and not op.microscaled:
        raise error(op, f"on Blackwell the evt backend takes only MX and NVFP4 scales; {OTHER_BACKEND}")
    stores = gemm.all(tile.StoreOp)
    for late in (each for each in stores if each.attr("sweep")):
        raise error(late, f"CUTLASS's SM100 epilogue has only sweep 0; {OTHER_BACKEND}")
    pointwise = (
        gemm.accumulators == 1 and not gemm.all(tile.ReduceOp) and stores and all(map(kind_of, stores))
    )
    if not pointwise or (op.widens and not (op.scales and is_blocked(op, 0) and is_blocked(op, 1))):
        raise error(
            gemm, "tcgen05 cannot run this kernel; set the target before partition-kernels divides it"
        )


def _objection(schedule: Schedule, scaled: bool) -> str | None:
    for name, values in _CHOICES.items():
        if getattr(schedule, name) not in values:
            return f"{name} must be one of {', '.join(map(str, values))} on Blackwell's tensor cores"
    for name, value in _FIXED.items():
        if getattr(schedule, name) != value:
            return f"{name} must be {str(value).lower()} on Blackwell's tensor cores"
    if schedule.tile_m == 256 and schedule.cluster_m == 1:
        return "a tile of 256 rows takes two SMs, so cluster_m must be 2"
    return "tile_n is at least 128 with scales" if scaled and schedule.tile_n < 128 else None


def _room(gemm: tile.GemmOp, schedule: Schedule, copy_kinds: Mapping[tile.AccessOp, str]) -> int:
    """How many stages fit beside the epilogue, whose sub-tiles and pipelines are as CUTLASS chooses them."""
    op = gemm.matmul
    shared = sms(schedule, bool(op.scales))
    rows, stage = schedule.tile_m // shared, (schedule.tile_m + schedule.tile_n) // shared * K_BYTES + 16
    if op.scales:
        columns = -(-schedule.tile_n // 128) * 128
        stage += (rows + columns) * (K_BYTES * 8 // op.elements[0].bits // op.attr("block_a")[1])
    subtile = 8192 if op.scales and schedule.tile_n == 256 else 4096
    used = _RESERVED_BYTES
    for access, copy_kind in copy_kinds.items():
        size = max(type_of(access.tensor).element.bits // 8, 1)
        if copy_kind == "tma":
            stages = min(rows * schedule.tile_n // subtile, 4 if isinstance(access, tile.LoadOp) else 2)
            used += stages * subtile * size
        elif copy_kind == "shared":
            used += 1024  # a row of the tile, or the padding that it forces before a pipeline
    return min((SHARED_BYTES - used) // stage, _MOST_STAGES)


def _copy_kinds(gemm: tile.GemmOp, schedule: Schedule, least: int) -> dict[tile.AccessOp, str]:
    """The first store is CUTLASS's D. Other tensors take shared memory while `least` stages remain."""
    first, *others = *gemm.all(tile.StoreOp), *gemm.all(tile.LoadOp)
    copy_kinds: dict[tile.AccessOp, str] = {first: "tma"}
    for op in sorted(others, key=lambda op: kind_of(op) == "Matrix"):
        copy_kind = {"Matrix": "tma", "RowVector": "shared"}.get(kind_of(op) or "")
        if copy_kind and _room(gemm, schedule, copy_kinds | {op: copy_kind}) >= least:
            copy_kinds[op] = copy_kind
    return copy_kinds
