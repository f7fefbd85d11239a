"""fgc's own SM100 mainloop, printed for CuTeDSL. It has never run on its hardware."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ....backends.schedule import Schedule
from ....backends.sm100_schedule import TILE_M, Sm100Schedule
from ....backends.targets import Target
from ....dialects import epi, tile
from ....dialects.core.diagnostics import error
from ....dialects.core.ops import counted
from ....dialects.tile.attributes import SCHEDULE_CHOICES
from ...emit.cutedsl.gemm import emit_tma_gemm
from ..estimate import Copies, Estimate
from ..layout_checks import check_majors, readable_k_major
from ..mainloop import Mainloop, Option, Request, Tilings, finished, front_runners
from ..sm90.tilings import ROW_CLUSTERS
from ..staging import Staging
from ..tiling import Needs, needs_of
from .preference import likely_footprint, preference
from .products import lacking

_FIXED = {
    "tile_m": TILE_M,
    "pingpong": False,
    "split_k": 1,
    "swap": False,
    "dynamic": False,
    "stream_k": False,
}
_UNSCALED_BLOCK = 32
"""Unscaled fp4 runs as MXFP4."""


class Sm100Mainloop(Mainloop):
    name, backend = "tcgen05", "cutedsl"
    requirements = "sm_100a, sm_103a or sm_110a"
    widest: ClassVar = {TILE_M: 256}
    register_fields = ("tile_n",)
    row_ctas = ROW_CLUSTERS[-1]
    gives_way = sums_scaled = True
    takes_prologues = is_implied = False

    def runs(self, target: Target, widens: bool) -> bool:
        return target.tcgen05

    def lacks(self, op: epi.MatmulLikeOp | tile.GemmOp, target: Target) -> str | None:
        return lacking(op, target)

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        """The widths that suit any operands, each with the smallest cluster that it needs."""
        for tile_n in range(256, 0, -32):
            clusters = ROW_CLUSTERS if needs.axes[1].covers else (1,)
            schedules = (Sm100Schedule(TILE_M, tile_n, False, 1, n, staged_scales=True) for n in clusters)
            yield from itertools.islice((each for each in schedules if not _misfit(each, needs)), 1)

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        _check_ops(gemm, target)
        if reason := _objection(schedule := Sm100Schedule(**fields), needs_of(gemm), gemm):
            raise ValueError(reason)
        check_majors(gemm)
        return schedule

    def tilings(self, request: Request) -> Tilings:
        gemm, needs = request.gemm, needs_of(request.gemm)
        _check_ops(gemm, request.target)
        choices: dict[str, Sequence[Any]] = {
            **{name: [value] for name, value in _FIXED.items()},
            "staged_scales": [gemm.matmul.widens],
            "tile_n": SCHEDULE_CHOICES["tile_n"],
            "cluster_m": (2, 1),
            "cluster_n": ROW_CLUSTERS if needs.axes[1].covers else (1, 2),
            **{name: [value] for name, value in request.pinned.items()},
        }
        schedules = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
        reasons = {s: _objection(s, needs, gemm) for s in (Sm100Schedule(**each) for each in schedules)}
        objections = dict.fromkeys(filter(None, reasons.values()))
        return Tilings([each for each, reason in reasons.items() if not reason], list(objections))

    def rough_estimates(self, request: Request, legal: Sequence[Schedule]) -> Mapping[Schedule, Estimate]:
        copies = Copies.of(request.problem, request.layouts._replace(epilogue_unaligned=False))
        return {each: self.estimate(request, each)._replace(copies=copies) for each in legal}

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        """The host copies operands that TMA cannot take. The epilogue moves such tensors itself."""
        gemm, estimates = request.gemm, self.rough_estimates(request, legal)
        staging, k_major = (
            Staging(gemm, needs_of(gemm), request.pinned),
            readable_k_major(gemm, request.layouts),
        )
        best = front_runners(estimates, request.shapes)
        copy_kind = "plain" if request.layouts.epilogue_unaligned else "tma"
        return finished(
            (Option(estimates[s], *staging.plan(s, copy_kind), k_major) for s in best), request.pinned
        )

    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        problem, built, rows = request.problem, request.built, schedule.tile_m * schedule.b_splits
        likely = built.footprint(schedule) or likely_footprint(problem, schedule)
        slowdown = max(likely.slowdown, built.slowdown(schedule))
        return preference(schedule, rows, schedule.staged_scales, problem.accumulators).times(slowdown)

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        if not self.runs(target, (matmul := gemm.matmul).widens):
            raise error(gemm, f"mainloop={self.name} needs {self.requirements}")
        # These tensor cores sum fp8 in full precision, so only f32 scales take a sum out of them.
        arguments: dict[str, object] = {"promotes": bool(matmul.scales) and not matmul.widens}
        if matmul.widens:
            arguments["block"] = matmul.attr("block_a")[1] if matmul.scales else _UNSCALED_BLOCK
        emit_tma_gemm(gemm, schedule, "Sm100Gemm", arguments, target, fast_math)

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        s, cluster = schedule, f"cluster {schedule.cluster_m}x{schedule.cluster_n}"
        return f"{s.tile_m}x{s.tile_n} on tcgen05, {counted(s.b_splits, 'SM')}, {cluster}, {s.stages} stages"


def _check_ops(gemm: tile.GemmOp, target: Target) -> None:
    if what := lacking(gemm, target):
        raise error(gemm.matmul, f"mainloop=tcgen05 cannot take {what}; mainloop=mma_sync can")


def _misfit(s: Sm100Schedule, needs: Needs) -> str | None:
    """A pair divides each segment of B, and a scale warp takes 32 columns of a segment at once."""
    unit = (32 if s.staged_scales else 16) * s.b_splits * needs.accumulators
    return f"tile_n must be a multiple of {unit}" if s.tile_n % unit else needs.objection(s)


def _objection(s: Sm100Schedule, needs: Needs, gemm: tile.GemmOp) -> str | None:
    matmul = gemm.matmul
    for name, value in (_FIXED | {"staged_scales": matmul.widens}).items():
        if getattr(s, name) != value:
            return f"this GEMM has only {name}={str(value).lower()} on the SM100 mainloop"
    if s.cluster > 8:
        return "a cluster has at most 8 CTAs"
    if s.b_splits > 1 and matmul.attr("grouped_axis") == "k":
        return "groups along K need cluster_m=1, as the MMA warp clears what belongs to other groups"
    if s.b_splits > 1 and any(all(term.gathered) for term in gemm.all(tile.TermOp)):
        return "two gathered operands need cluster_m=1, as only TMA's bytes keep a pair's producers in step"
    if reason := _misfit(s, needs):
        return reason
    fits = s.tile_n // needs.accumulators % s.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"
