"""fgc's own SM90 mainloop: TMA, `wgmma` and warp specialisation, printed for CuTeDSL."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ....backends.prologue import stage_bytes
from ....backends.schedule import SHARED_BYTES, Schedule
from ....backends.targets import Target
from ....dialects import tile
from ....dialects.core.diagnostics import error
from ...emit.cutedsl.gemm import emit_tma_gemm
from ..built_tiles import BuiltTiles
from ..estimate import Copies, Estimate
from ..layout_checks import check_majors, readable_k_major
from ..mainloop import Mainloop, Option, Request, Tilings, finished, front_runners
from ..problem import Problem, with_plain_transfers
from ..staging import MOST_STAGES, Staging
from ..tiling import Needs, needs_of
from ..views import needs_a_warp
from .cost import WEIGHTS, estimate
from .tilings import ROW_CLUSTERS, WIDEST, Traits, objection, schedule_with, tilings

_FEW_STAGES = 3


class Sm90Mainloop(Mainloop):
    name, backend = "wgmma", "cutedsl"
    requirements = "sm_90a, and no fp4 or microscaled operands"
    widest: ClassVar = {64: 256, 128: 256, 192: 192, 256: 208}
    register_fields = ("tile_m", "tile_n", "pingpong")
    row_ctas = ROW_CLUSTERS[-1]
    sums_scaled = True
    weights = WEIGHTS

    def runs(self, target: Target, widens: bool) -> bool:
        return target.wgmma and not widens

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        """Each comes with the smallest cluster that it needs."""
        clusters = ROW_CLUSTERS if needs.axes[1].covers else (1,)
        if needs.prologue and needs.prologue.side:
            traits = Traits(grouped=False, scaled=False, f32_scales=False, copied=(False, True))
            yield from tilings(needs, traits, frozenset({("split_k", 1)}), sizes_known=False).legal
            return
        for (tile_m, pingpong), widest in WIDEST.items():
            for tile_n in range(widest, 0, -16):
                schedules = (Schedule(tile_m, tile_n, pingpong, cluster_n=ctas) for ctas in clusters)
                yield from itertools.islice((each for each in schedules if not needs.objection(each)), 1)

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        schedule = schedule_with(fields, needs := needs_of(gemm))
        if reason := objection(schedule, needs, Traits.of(gemm)):
            raise ValueError(reason)
        check_majors(gemm)
        return schedule

    def tilings(self, request: Request) -> Tilings:
        needs, traits = needs_of(request.gemm), Traits.of(request.gemm)
        return tilings(needs, traits, frozenset(request.pinned.items()), sizes_known=bool(request.sizes))

    def printable(
        self, request: Request, legal: Sequence[Schedule]
    ) -> tuple[Sequence[Schedule], tuple[bool, ...]]:
        """The tilings that the backend can print, and whether A and B are then K-major."""
        return legal, readable_k_major(request.gemm, request.layouts)

    def rough_estimates(self, request: Request, legal: Sequence[Schedule]) -> Mapping[Schedule, Estimate]:
        legal, k_major = self.printable(request, legal)
        copies = Copies.of(request.problem, request.layouts._replace(epilogue_unaligned=False))
        return _rough_estimates(request.problem, tuple(legal), k_major, copies, request.built)

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        """Those that copy whatever TMA cannot take, and those that copy only such operands."""
        legal, k_major = self.printable(request, legal)
        problem, layouts, built = request.problem, request.layouts, request.built
        # With a short K, the epilogue's inputs may need the shared memory more than the mainloop does.
        # So may its many outputs, beside a block-scaled mainloop, which is slower to use up a stage.
        wants_room = problem.tile_loads or (problem.scale_run > 0 and problem.transfers > 2)
        fewer = [{"stages": _FEW_STAGES}] * (
            wants_room and "stages" not in {*request.pinned, *self.fixed_fields}
        )
        stagings = [
            Staging(request.gemm, needs_of(request.gemm), {**each, **request.pinned}) for each in ({}, *fewer)
        ]
        ways = [("tma", problem, layouts)]
        if layouts.epilogue_unaligned:
            ways.append(("plain", with_plain_transfers(problem), layouts._replace(epilogue_unaligned=False)))
        for copy_kind, seen, copied in ways:
            copies = Copies.of(problem, copied)
            best = front_runners(_rough_estimates(seen, tuple(legal), k_major, copies, built), request.shapes)
            options = (
                Option(estimate(seen, s, k_major, built)._replace(copies=copies), s, kinds, k_major)
                for s, kinds in (
                    staging.plan(each, copy_kind)
                    for each in best
                    for staging in stagings
                    if _has_room(each, staging)
                )
            )
            yield from finished(options, request.pinned)

    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        gemm, problem = request.gemm, request.problem
        if any(op.attr("via") == "plain" and not needs_a_warp(op) for op in gemm.all(tile.AccessOp)):
            problem = with_plain_transfers(problem)
        return estimate(problem, schedule, gemm.k_major, request.built, weights or WEIGHTS)

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        if not self.runs(target, gemm.matmul.widens):
            raise error(gemm, f"mainloop={self.name} needs {self.requirements}")
        emit_tma_gemm(gemm, schedule, "Sm90Gemm", {}, target, fast_math)

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        s = schedule
        words = [
            f"{s.tile_m}x{s.tile_n} {'ping-pong' if s.pingpong else 'cooperative'}",
            f"cluster {s.cluster_m}x{s.cluster_n}",
            f"{s.stages} stages",
            *["operands swapped"] * s.swap,
            *["a helper warpgroup"] * s.helpers,
            *[f"K split {s.split_k} ways"] * (s.split_k > 1),
            *["dynamic"] * s.dynamic,
            *["stream-K"] * s.stream_k,
        ]
        return ", ".join(words)


def _has_room(tiling: Schedule, staging: Staging) -> bool:
    return not staging.needs.objection(replace(tiling, stages=staging.pinned.get("stages", tiling.stages)))


@functools.lru_cache(maxsize=16)
def _rough_estimates(
    problem: Problem,
    tilings: Sequence[Schedule],
    k_major: tuple[bool, ...],
    copies: Copies,
    built: BuiltTiles,
) -> dict[Schedule, Estimate]:
    return {
        each: estimate(problem, _with_likely_pipelines(each, problem), k_major, built)._replace(copies=copies)
        for each in tilings
    }


def _with_likely_pipelines(tiling: Schedule, problem: Problem) -> Schedule:
    stages = min(SHARED_BYTES * 7 // 8 // stage_bytes(tiling, problem.prologue), MOST_STAGES)
    width = math.gcd(tiling.tile_n // tiling.warps_across, 32)
    return replace(tiling, stages=stages, epilogue_n=width, input_stages=2)
