"""fgc's own SM90 mainloop: TMA, `wgmma` and warp specialisation, printed for CuTeDSL."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ....backends.schedule import SHARED_BYTES, Schedule
from ....backends.targets import Target
from ....dialects import tile
from ....dialects.core.diagnostics import error
from ....dialects.core.types import Element, type_of
from ....dialects.tile.attributes import SCHEDULE_CHOICES
from ...emit.cutedsl.gemm import emit_gemm
from ...emit.launching import GemmLaunch
from ..layout_checks import check_majors, readable_k_major
from ..mainloop import Mainloop, Option, Request, Tilings, best_option, by_cycles
from ..problem import Problem, copy_cycles, with_plain_transfers
from ..staging import Staging
from ..tiling import Needs, needs_of
from .cost import WEIGHTS, cycles

WIDEST = {
    (128, True): 208,
    (128, False): 256,
    (256, False): 208,
    (192, True): 128,
    (192, False): 192,
    (64, True): 256,
    (64, False): 256,
}
"""For each (tile_m, pingpong), the largest tile_n whose accumulator fits the registers."""
_ROW_CLUSTERS = (1, 2, 4, 8)
_SEARCHED = ("tile_m", "tile_n", "pingpong", "cluster_m", "split_k")
_PIPELINE_FIELDS = ("input_stages", "output_stages", "raster_swizzle")
"""Fields that have no bearing on whether a tiling is legal."""


class Sm90Mainloop(Mainloop):
    name, backend = "wgmma", "cutedsl"
    requirements = "sm_90a, and no fp4 or microscaled operands"
    widest: ClassVar = {64: 256, 128: 256, 192: 192, 256: 208}
    register_fields = ("tile_m", "tile_n", "pingpong")
    row_ctas = _ROW_CLUSTERS[-1]
    weights = WEIGHTS

    def runs(self, target: Target, widens: bool) -> bool:
        return target.wgmma and not widens

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        """Each comes with the smallest cluster that it needs."""
        clusters = _ROW_CLUSTERS if needs.axes[1].covers else (1,)
        for (tile_m, pingpong), widest in WIDEST.items():
            for tile_n in range(widest, 0, -16):
                schedules = (Schedule(tile_m, tile_n, pingpong, cluster_n=ctas) for ctas in clusters)
                yield from itertools.islice((each for each in schedules if not needs.objection(each)), 1)

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        schedule = Schedule(**fields)
        if reason := _objection(schedule, needs_of(gemm), gemm.matmul):
            raise ValueError(reason)
        check_majors(gemm)
        return schedule

    def tilings(self, request: Request) -> Tilings:
        needs, matmul = needs_of(request.gemm), request.gemm.matmul
        objections = {each: _objection(each, needs, matmul) for each in _candidates(needs, request.pinned)}
        legal = [each for each, objection in objections.items() if objection is None]
        # Larger clusters leave some of the GPU idle, so they serve only where asked for.
        legal = [each for each in legal if 1 in (each.cluster_m, each.cluster_n)] or legal
        return Tilings(legal, list(filter(None, objections.values())))

    def printable(
        self, request: Request, legal: Sequence[Schedule]
    ) -> tuple[Sequence[Schedule], tuple[bool, ...]]:
        """The tilings that the backend can print, and whether A and B are then K-major."""
        return legal, readable_k_major(request.gemm, request.layouts)

    def ranked(self, request: Request, legal: Sequence[Schedule]) -> list[tuple[float, Schedule]]:
        legal, k_major = self.printable(request, legal)
        copies = copy_cycles(request.problem, request.layouts._replace(epilogue_unaligned=False))
        return [(estimate + copies, each) for estimate, each in _ranked(request.problem, legal, k_major)]

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        """The best that copies whatever TMA cannot take, and the best that copies only such operands."""
        legal, k_major = self.printable(request, legal)
        problem, layouts = request.problem, request.layouts
        staging = Staging(request.gemm, needs_of(request.gemm), request.pinned)
        ways = [("tma", problem, layouts)]
        if layouts.epilogue_unaligned:
            ways.append(("plain", with_plain_transfers(problem), layouts._replace(epilogue_unaligned=False)))
        for copy_kind, seen, copied in ways:
            # Only the front runners on a few shapes are estimated on all, and then divide shared memory.
            best = legal
            for shapes, kept in ((seen.shapes[:: len(seen.shapes) // 4 + 1], 64), (seen.shapes, 16)):
                best = [each for _, each in _ranked(replace(seen, shapes=shapes), best, k_major)[:kept]]
            copies, plans = copy_cycles(problem, copied), (staging.plan(each, copy_kind) for each in best)
            options = (
                Option(cycles(seen, s, k_major) + copies, s, copy_kinds, k_major) for s, copy_kinds in plans
            )
            yield best_option(options, request.pinned)

    def estimator(self, request: Request, schedule: Schedule) -> Callable[[Any], float]:
        _, k_major = self.printable(request, [schedule])
        return functools.partial(cycles, request.problem, schedule, k_major)

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        if not self.runs(target, gemm.matmul.widens):
            raise error(gemm, f"mainloop={self.name} needs {self.requirements}")
        copy_kinds = {op.attr("via") for op in gemm.all(tile.AccessOp)}
        if copy_kinds >= {"tma", "plain"}:
            raise error(gemm, 'a kernel cannot load and store both via "tma" and via "plain"')
        emit_gemm(GemmLaunch(gemm, schedule, by_tma=True), "Sm90Gemm", {}, target, fast_math)

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        s = schedule
        words = [
            f"{s.tile_m}x{s.tile_n} {'ping-pong' if s.pingpong else 'cooperative'}",
            f"cluster {s.cluster_m}x{s.cluster_n}",
            f"{s.stages} stages",
            *["operands swapped"] * s.swap,
            *[f"K split {s.split_k} ways"] * (s.split_k > 1),
            *["dynamic"] * s.dynamic,
            *["stream-K"] * s.stream_k,
        ]
        return ", ".join(words)


def _candidates(needs: Needs, pinned: Mapping[str, Any]) -> Iterator[Schedule]:
    options: dict[str, Sequence[Any]] = {name: SCHEDULE_CHOICES[name] for name in _SEARCHED}
    options |= {"cluster_n": (1, 2) if needs.axes[1].covers is None else _ROW_CLUSTERS, "swap": (False, True)}
    options |= {name: [value] for name, value in pinned.items() if name not in _PIPELINE_FIELDS}
    for values in itertools.product(*options.values()):
        fields = dict(zip(options, values, strict=True))
        # Each of these is refused anyway, and is tried only if it is pinned, for the sake of the message.
        splits = fields["split_k"] > 1 and "split_k" not in pinned
        multicasts = fields["cluster_m"] * fields["cluster_n"] > 1
        if not (splits and multicasts):
            yield Schedule(**fields)


def _has_f32_scales(matmul: tile.MatmulOp) -> bool:
    return {type_of(each).element for each in matmul.scales} == {Element.f32}


def _ranked(
    problem: Problem, tilings: Sequence[Schedule], k_major: tuple[bool, ...]
) -> list[tuple[float, Schedule]]:
    return by_cycles((cycles(problem, with_likely_pipelines(each), k_major), each) for each in tilings)


def with_likely_pipelines(tiling: Schedule) -> Schedule:
    stages = SHARED_BYTES * 7 // 8 // tiling.stage_bytes
    return replace(tiling, stages=stages, epilogue_n=math.gcd(tiling.tile_n, 32), input_stages=2)


def _unswapped_objection(schedule: Schedule, *_: object) -> str | None:
    if schedule.tile_m % 64:
        return "tile_m is a multiple of 64 unless the operands are swapped"
    fits = schedule.tile_n <= WIDEST.get((schedule.tile_m, schedule.pingpong), 0)
    return None if fits else "the accumulator does not fit the registers"


def _swapped_objection(schedule: Schedule, needs: Needs, matmul: tile.MatmulOp) -> str | None:
    if schedule.tile_m % (8 * schedule.cluster_n):
        return "each CTA of a cluster loads a multiple of 8 rows"
    if schedule.transposes_in_registers:
        if schedule.pingpong or needs.accumulators > 1 or matmul.scales:
            return "a swapped tile of over 64 rows is cooperative, with one accumulator and no block scales"
        return (
            None
            if schedule.tile_n in (128, 192)
            else "tile_n is 128 or 192 in a swapped tile of over 64 rows"
        )
    if schedule.tile_m == 48:
        return "tile_m is not 48"
    unit = 64 * (needs.accumulators if matmul.scales else 1)
    return (
        f"tile_n must be a multiple of {unit} where the operands are swapped"
        if schedule.tile_n % unit
        else None
    )


def _objection(schedule: Schedule, needs: Needs, matmul: tile.MatmulOp) -> str | None:
    width = schedule.tile_n // needs.accumulators
    if reason := (_swapped_objection if schedule.swap else _unswapped_objection)(schedule, needs, matmul):
        return reason
    if schedule.cluster > 8:
        return "a cluster has at most 8 CTAs"
    if schedule.split_k > 1 and matmul.ends:
        return "a grouped GEMM cannot split K"
    if schedule.split_k > 1 and schedule.multicast_ctas > 1:
        return "the cluster that splits K has one CTA along M and along N"
    if schedule.stream_k and (matmul.ends or schedule.split_k > 1 or schedule.dynamic):
        return "stream_k does not go with groups, split_k or dynamic"
    if schedule.staged_scales and not _has_f32_scales(matmul):
        return "staged_scales needs block scales of f32"
    if reason := needs.objection(schedule):
        return reason
    fits = width // schedule.warps_across % schedule.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"
