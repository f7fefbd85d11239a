"""The SM80 multistage mainloop, which every target can run: `cp.async`, `ldmatrix` and `mma.sync`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ....backends.formula import NUMBERS
from ....backends.prologue import stage_bytes
from ....backends.schedule import Schedule
from ....backends.sm80_schedule import Sm80Schedule
from ....backends.targets import Target
from ....dialects import tile
from ....dialects.core.diagnostics import error
from ....dialects.epi.matmul import FP8
from ....dialects.tile.attributes import SCHEDULE_CHOICES
from ...emit.cutedsl.gemm import emit_gemm
from ...emit.launching import GemmLaunch
from ..estimate import Estimate
from ..layout_checks import lying_k_major
from ..mainloop import Mainloop, Option, Request, Tilings, finished, front_runners
from ..problem import Shape
from ..staging import CopyKinds, Staging, shared_memory
from ..tiling import Needs, needs_of
from .cost import WEIGHTS, Loading, estimate

_OWN = {name: SCHEDULE_CHOICES[name] for name in ("warps_m", "warps_n", "stage_depth")}
_ABSENT = {
    "pingpong": False,
    "cluster_m": 1,
    "cluster_n": 1,
    "split_k": 1,
    "swap": False,
    "dynamic": False,
    "stream_k": False,
    "staged_scales": False,
}
_USUAL = {"tile_m": (16, 32, 64, 128, 256), "tile_n": (32, 64, 96, 128, 192, 256), "warps_m": (1, 2, 4, 8)}
_ALL = {"tile_m": (16, 32, 64, 128, 192, 256), "tile_n": SCHEDULE_CHOICES["tile_n"]}
_MOST_ACCUMULATORS = 208
_STAGES = (2, 3, 4, 6, 8)
_LARGE = Shape(batch=1, m=4096, n=4096, k_bytes=4096, groups=0)
_NO_ROOM = 1e3
"""The factor on a tiling whose epilogue would have to go without its pipelines."""


class Sm80Mainloop(Mainloop):
    name, backend = "mma_sync", "cutedsl"
    requirements = 'the "cutedsl" backend'
    widest: ClassVar = {16: 256, 32: 256, 64: 256, 128: 256, 192: 256, 256: 208}
    own_fields = tuple(_OWN)
    register_fields = ("tile_m", "tile_n", "warps_m", "warps_n")
    takes_unaligned = True
    sums_scaled = True
    weights = WEIGHTS

    def runs(self, target: Target, widens: bool) -> bool:
        return True

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        candidates = _candidates(_ALL | {"stage_depth": [64]}, {})
        return (each for each in candidates if not _objection(each, needs, target))

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        if reason := _objection(schedule := Sm80Schedule(**fields), needs_of(gemm), target):
            raise ValueError(reason)
        return schedule

    def tilings(self, request: Request) -> Tilings:
        """Odd shapes are tried only if no usual one fits."""
        needs, legal, objections = needs_of(request.gemm), [], []
        for shapes in (_USUAL, _ALL):
            for each in () if legal else _candidates(shapes, request.pinned):
                if reason := _objection(each, needs, request.target):
                    objections.append(reason)
                else:
                    legal.append(each)
        return Tilings(legal, objections)

    def rough_estimates(self, request: Request, legal: Sequence[Any]) -> Mapping[Schedule, Estimate]:
        return {each: _rough_estimate(request, loading_of(request), each) for each in legal}

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        staging = Staging(request.gemm, needs_of(request.gemm), request.pinned)
        loading, k_major = loading_of(request), lying_k_major(request.gemm, request.layouts)
        options = (
            Option(estimate(request.problem, loading, s, size, request.built), s, copy_kinds, k_major)
            for tiling in front_runners(self.rough_estimates(request, legal), request.shapes)
            for s, copy_kinds, size in _plans(staging, tiling, request.target)
        )
        return finished(options, request.pinned)

    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        assert isinstance(schedule, Sm80Schedule)
        copy_kinds = {op: op.attr("via") for op in request.gemm.all(tile.AccessOp)}
        size = shared_memory(schedule, needs_of(request.gemm), copy_kinds).size
        return estimate(
            request.problem, loading_of(request), schedule, size, request.built, weights or WEIGHTS
        )

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        if any(op.attr("via") == "tma" for op in gemm.all(tile.AccessOp)):
            raise error(gemm, f'mainloop={self.name} cannot load or store via "tma"')
        matmul = gemm.matmul
        arguments: dict[str, object] = {"promotes": matmul.promotes and (target.fp8 or bool(matmul.scales))}
        if _widens(matmul, target):
            if any(gemm.gathers):
                raise error(gemm, "this target widens fp8 as it loads, and cannot gather it too")
            arguments |= {"elements": ("bf16", "bf16"), "widens": True}
        emit_gemm(GemmLaunch(gemm, schedule, by_tma=False), "Sm80Gemm", arguments, target, fast_math)

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        s = schedule
        assert isinstance(s, Sm80Schedule)
        stages = f"{s.stages} stages of {s.stage_depth} bytes"
        return f"{s.tile_m}x{s.tile_n} on mma.sync, {s.warps_m}x{s.warps_n} warps, {stages}"


def _widens(matmul: tile.MatmulOp, target: Target) -> bool:
    """Whether the operands become bf16 as they load."""
    return matmul.widens or (matmul.elements[0] in FP8 and not target.fp8)


def loading_of(request: Request) -> Loading:
    matmul = request.gemm.matmul
    bits = matmul.elements[0].bits
    staged = 16 if _widens(matmul, request.target) else bits
    return Loading(request.target, request.layouts, staged // 8, staged // bits)


def _candidates(shapes: Mapping[str, Sequence[int]], pinned: Mapping[str, Any]) -> Iterator[Sm80Schedule]:
    options: dict[str, Any] = {"pingpong": [False], **_OWN, **shapes}
    options |= {name: [value] for name, value in pinned.items()}
    for values in itertools.product(*options.values()):
        yield Sm80Schedule(**dict(zip(options, values, strict=True)))


def _objection(s: Sm80Schedule, needs: Needs, target: Target) -> str | None:
    for name, value in _ABSENT.items():
        if getattr(s, name) != value:
            return f"the SM80 mainloop has only {name}={str(value).lower()}"
    if s.warps not in (2, 4, 6, 8) or s.tile_m % (16 * s.warps_m):
        return "tile_m must be a multiple of 16 * warps_m, and a CTA has 2, 4, 6 or 8 warps"
    if s.accumulator_registers > _MOST_ACCUMULATORS:
        return "the accumulator does not fit the registers"
    if (needs.axes[1].covers or 0) > 256:
        return "the SM80 mainloop has no clusters to share a row; use row_reduce=split"
    if reason := needs.objection(s, target.shared_bytes):
        return reason
    width = s.tile_n // needs.accumulators
    if any(run <= width and width // s.warps_n % run for run in needs.runs):
        return "a warp's columns do not line up with the runs of the parts"
    fits = width // s.warps_n % s.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"


def _rough_estimate(request: Request, loading: Loading, tiling: Sm80Schedule) -> Estimate:
    """With the count of stages that suits a large GEMM best."""
    problem, pinned = request.problem, request.pinned
    epilogue_bytes = tiling.warps * 2048 * problem.transfers
    counts = [pinned["stages"]] if "stages" in pinned else _STAGES[:4]
    sized = [(count, count * stage_bytes(tiling, problem.prologue) + epilogue_bytes) for count in counts]
    fitting = [each for each in sized if each[1] <= loading.target.shared_bytes]
    likely = replace(tiling, epilogue_n=32, input_stages=2)
    estimates = [
        estimate(problem, loading, replace(likely, stages=count), size, request.built)
        for count, size in fitting or sized[:1]
    ]
    best = min(estimates, key=lambda each: each.model(each.rates, _LARGE, NUMBERS))
    return best if fitting else best.times(_NO_ROOM)


def _plans(staging: Staging, tiling: Any, target: Target) -> Iterator[tuple[Sm80Schedule, CopyKinds, int]]:
    """The ways to fit a tiling's pipelines that stage the most tensors, each with its shared memory."""
    widths, pinned = staging.widths(tiling, "plain"), staging.pinned
    options = [
        replace(tiling, **{"stages": stages, "epilogue_n": width, "input_stages": inputs, **pinned})
        for width in widths[:2]
        for stages in _STAGES
        for inputs in (2, 1)
    ]
    copy_kinds = staging.copy_kinds(widths[0], "plain")
    while True:
        sizes = [
            (each, shared_memory(each, staging.needs, copy_kinds).size) for each in dict.fromkeys(options)
        ]
        fitting = [(each, copy_kinds, size) for each, size in sizes if size <= target.shared_bytes]
        if fitting:  # with nothing staged, every legal tiling does
            return iter(fitting)
        copy_kinds.popitem()
