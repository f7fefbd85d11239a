"""The schedules of the portable mainloop: which are legal, and how each divides shared memory."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..backends.portable_schedule import PortableSchedule
from ..backends.schedule import SHARED_BYTES
from ..backends.targets import Target
from ..dialects import tile
from ..dialects.epi_matmul import FP8
from .cost_model import Problem
from .portable_cost import Loading, cycles
from .probes import Unaligned
from .staging import Routes, Staging, shared_memory
from .tiling import Needs

CHOICES = {"warps_m": (1, 2, 3, 4, 6, 8), "warps_n": (1, 2, 4), "stage_depth": (64, 128)}
"""The fields that only this mainloop has."""

_ABSENT = {"pingpong": False, "cluster_m": 1, "cluster_n": 1, "split_k": 1, "swap": False, "dynamic": False}
_USUAL = {"tile_m": (16, 32, 64, 128, 256), "tile_n": (32, 64, 96, 128, 192, 256), "warps_m": (1, 2, 4, 8)}
_ALL = {"tile_m": (16, 32, 64, 128, 192, 256), "tile_n": range(16, 257, 16)}
_MOST_ACCUMULATORS = 208
_STAGES = (2, 3, 4, 6, 8)


def widens(matmul: tile.MatmulOp, target: Target) -> bool:
    """Whether the operands become bf16 as they load."""
    return matmul.widens or (matmul.elements[0] in FP8 and not target.fp8)


def promotes(matmul: tile.MatmulOp, target: Target) -> bool:
    return matmul.promotes and (target.fp8 or bool(matmul.scales))


def loading_of(matmul: tile.MatmulOp, target: Target, unaligned: Unaligned) -> Loading:
    bits = matmul.elements[0].bits
    staged = 16 if widens(matmul, target) else bits
    return Loading(target, unaligned, staged // 8, staged // bits)


def objection(s: PortableSchedule, needs: Needs, room: int = SHARED_BYTES) -> str | None:
    for name, value in _ABSENT.items():
        if getattr(s, name) != value:
            return f"the portable mainloop has only {name}={str(value).lower()}"
    if s.warps not in (2, 4, 6, 8) or s.tile_m % (16 * s.warps_m):
        return "tile_m must be a multiple of 16 * warps_m, and a block has 2, 4, 6 or 8 warps"
    if s.accumulator_registers > _MOST_ACCUMULATORS:
        return "the accumulator does not fit the registers"
    if (needs.axes[1].covers or 0) > 256:
        return "the portable mainloop has no clusters to share a row; use row_reduce=split"
    if reason := needs.objection(s, room):
        return reason
    width = s.tile_n // needs.accumulators
    if any(run <= width and width // s.warps_n % run for run in needs.runs):
        return "a warp's columns do not line up with the runs of the parts"
    fits = width // s.warps_n % s.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"


def tilings(
    needs: Needs, pinned: Mapping[str, Any], target: Target
) -> tuple[list[PortableSchedule], list[str]]:
    """The legal tilings, and the objections to the others. Odd shapes are tried only if no usual one fits."""
    legal, objections = [], []
    for options in (CHOICES | _USUAL, CHOICES | _ALL):
        options = {"pingpong": [False], **options} | {name: [value] for name, value in pinned.items()}
        for values in itertools.product(*options.values()):
            each = PortableSchedule(**dict(zip(options, values, strict=True)))
            if reason := objection(each, needs, target.shared_bytes):
                objections.append(reason)
            else:
                legal.append(each)
        if legal:
            break
    return legal, objections


def estimate(
    problem: Problem, loading: Loading, tiling: PortableSchedule, pinned: Mapping[str, Any]
) -> float:
    """A tiling's cycles with the pipelines that it is likely to get."""
    rings = tiling.warps * 2048 * problem.transfers
    counts = [pinned["stages"]] if "stages" in pinned else _STAGES[:4]
    sized = [(count, count * tiling.stage_bytes + rings) for count in counts]
    sized = [each for each in sized if each[1] <= loading.target.shared_bytes]
    likely = replace(tiling, epilogue_n=32, input_stages=2)
    costs = (cycles(problem, loading, replace(likely, stages=count), size) for count, size in sized)
    return min(costs, default=1e15 + tiling.stage_bytes)


def plans(
    staging: Staging, tiling: PortableSchedule, target: Target
) -> Iterator[tuple[PortableSchedule, Routes, int]]:
    """The ways to fit a tiling's pipelines that keep the most routes, each with its shared memory."""
    widths, pinned = staging.widths(tiling, "plain"), staging.pinned
    options = [
        replace(tiling, **{"stages": stages, "epilogue_n": width, "input_stages": inputs, **pinned})
        for width in widths[:2]
        for stages in _STAGES
        for inputs in (2, 1)
    ]
    routes = staging.routes(widths[0], "plain")
    while True:
        sizes = [(each, shared_memory(each, staging.needs, routes).size) for each in dict.fromkeys(options)]
        fitting = [(each, routes, size) for each, size in sizes if size <= target.shared_bytes]
        if fitting:  # with no routes, every legal tiling does
            return iter(fitting)
        routes.popitem()
