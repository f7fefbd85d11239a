"""CUTLASS's SM90 collective mainloop, for the EVT backend. It takes a subset of fgc's own schedules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ....backends.schedule import SHARED_BYTES, Schedule
from ....backends.targets import Target
from ....dialects import evt, tile
from ....dialects.core.diagnostics import error
from ...emit.evt.limits import OTHER_BACKEND, table_bytes
from ...emit.evt.sm90 import Sm90GemmPrinter
from ...emit.launching import GemmLaunch
from ..layout_checks import readable_k_major
from ..mainloop import Request, Tilings
from ..tiling import Needs, needs_of
from .mainloop import Sm90Mainloop

_FAST_WIDTHS = (16, 32, 64, 96, 128, 192, 256)
"""The tile widths that CUTLASS covers with one instruction. It runs others more slowly."""
_FEWEST_STAGES = 2
_EPILOGUE_BYTES = 36 * 1024
"""The most that CUTLASS's epilogue and pipelines take for themselves."""


class Sm90CutlassMainloop(Sm90Mainloop):
    backend = "evt"
    requirements = "sm_90a"
    widest: ClassVar = {64: 256, 128: 256, 192: 128, 256: 208}
    fixed_fields = ("stages", "epilogue_n", "input_stages", "output_stages", "raster_swizzle", "raster_order")
    row_ctas = 1

    def runs(self, target: Target, widens: bool) -> bool:
        return target.wgmma

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        return (each for each in super().tiles(needs, target) if not _objection(each, needs, b_k_major=True))

    def least_shared_bytes(self, needs: Needs, tile_m: int, tile_n: int) -> int:
        return _shared_bytes(Schedule(tile_m, tile_n, pingpong=tile_m in (64, 192)), needs)

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        _check_matmul(gemm.matmul, target)
        # CUTLASS takes as many stages as the epilogue leaves room for, so only the fewest must fit.
        super().checked(gemm, {**fields, "stages": _FEWEST_STAGES}, target)
        schedule = Schedule(**fields)
        if reason := _objection(schedule, needs_of(gemm), gemm.k_major[1]):
            raise error(gemm, reason)
        return schedule

    def tilings(self, request: Request) -> Tilings:
        return super().tilings(replace(request, pinned={"staged_scales": False, **request.pinned}))

    def printable(
        self, request: Request, legal: Sequence[Schedule]
    ) -> tuple[Sequence[Schedule], tuple[bool, ...]]:
        """If no tiling can load B as it lies, B is made K-major."""
        gemm, needs = request.gemm, needs_of(request.gemm)
        _check_matmul(gemm.matmul, request.target)
        for name in sorted(request.pinned.keys() & set(self.fixed_fields)):
            raise error(gemm, f"the evt backend cannot pin {name}; {OTHER_BACKEND}")
        a_k_major, lying = readable_k_major(gemm, request.layouts)
        for b_k_major in (lying, True):
            if kept := [each for each in legal if _objection(each, needs, b_k_major) is None]:
                return [each for each in kept if each.tile_n in _FAST_WIDTHS] or kept, (a_k_major, b_k_major)
        plainest = min(legal, key=lambda each: each.swap)
        raise error(gemm, str(_objection(plainest, needs, b_k_major=True)))

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        assert isinstance(gemm, evt.GemmOp)
        Sm90GemmPrinter(gemm, GemmLaunch(gemm, schedule, by_tma=True), fast_math).emit(number)


def _check_matmul(op: tile.MatmulOp, target: Target) -> None:
    if op.attr("grouped_axis") == "k":
        raise error(op, f"the evt backend cannot run a GEMM grouped along K; {OTHER_BACKEND}")
    if op.widens:
        what = f"fp4 or microscaled operands on {target.machine}"
        raise error(op, f"the evt backend cannot multiply {what}; {OTHER_BACKEND}")


def _shared_bytes(schedule: Schedule, needs: Needs) -> int:
    width = schedule.tile_n // needs.accumulators
    tables = sum(table_bytes(exchange, schedule, width) for exchange in needs.exchanges_for(schedule))
    return tables + _FEWEST_STAGES * schedule.stage_bytes + _EPILOGUE_BYTES


def _objection(schedule: Schedule, needs: Needs, b_k_major: bool) -> str | None:
    width, exchanges = schedule.tile_n // needs.accumulators, needs.exchanges_for(schedule)
    if any(exchange.cluster for exchange in exchanges):
        return f"the evt backend cannot reduce rows across a cluster; {OTHER_BACKEND}"
    if schedule.swap:
        return f"the evt backend cannot swap the operands; {OTHER_BACKEND}"
    if schedule.staged_scales:
        return f"the evt backend cannot stage scales; {OTHER_BACKEND}"
    if schedule.dynamic:
        return f"the evt backend cannot hand out tiles dynamically; {OTHER_BACKEND}"
    if schedule.split_k > 1 or schedule.stream_k:
        return f"the evt backend cannot split K; {OTHER_BACKEND}"
    if not schedule.pingpong and schedule.tile_m not in (128, 256):
        return f"the evt backend has no cooperative tile of {schedule.tile_m} rows; {OTHER_BACKEND}"
    if not b_k_major and math.gcd(width, 64) != math.gcd(schedule.tile_n, 64):
        return f"the evt backend cannot load an N-major B in parts of {width} columns; {OTHER_BACKEND}"
    if _shared_bytes(schedule, needs) > SHARED_BYTES:
        return f"the evt backend cannot fit these reductions in shared memory; {OTHER_BACKEND}"
    return None
