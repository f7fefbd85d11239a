"""The schedules of CUTLASS's GEMMs for Blackwell's tensor cores. Nothing here was timed by this project."""

import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.schedule import K_BYTES, SHARED_BYTES, Schedule
from ..dialects import tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from ..dialects.dims import Facts
from ..dialects.types import type_of
from .evt_limits import OTHER_BACKEND
from .probes import expected_k_major
from .tcgen05_views import is_blocked, kind_of
from .views import only_k_major

_CHOICES = {"tile_m": (128, 256), "tile_n": (64, 128, 192, 256), "cluster_m": (1, 2), "cluster_n": (1, 2)}
_FIXED = {"pingpong": False, "split_k": 1, "swap": False, "dynamic": False, "mainloop": "tcgen05"}
_TYPICAL = {
    **dict.fromkeys(("thin", "tiny", "short", "small"), (256, 1536)),
    **dict.fromkeys(("general", "deep"), (1536, 1536)),
    "vast": (8192, 8192),
}
"""The M and N that stand for each size class where the program leaves them open."""
_MOST_STAGES, _GOOD_STAGES = 16, 3
_RESERVED_BYTES = 3 * 1024
"""For the barriers, and the padding between CUTLASS's parts of shared memory."""


def sms(schedule: Schedule, scaled: bool) -> int:
    """How many SMs share an instruction. With scales, each has 128 rows."""
    return schedule.tile_m // 128 if scaled else schedule.cluster_m


def default_tiling(m: int, n: int, scaled: bool) -> tuple[int, int, int, int]:
    """The tile and the cluster. For dense products they are PyTorch's measured defaults."""
    small, large = sorted((m, n))
    if scaled:
        return (128, 128, 1, 1) if small < 512 else (256, 256, 2, 1)
    if small < 512 or small == large == 1024:
        return 128, 192, 2, 1
    if small == 1024 and large >= 4096:
        return 256, 256, 2, 1
    if small >= 2048 or (768 <= small < 1024 and large >= 4096):
        return 256, 256, 2, 2
    return 128, 256, 2, 1


def check_ops(gemm: tile.GemmOp) -> None:
    """Raises CompileError for what CUTLASS's stock kernels cannot do."""
    op = gemm.all(tile.MatmulOp)[0]
    if op.ends:
        raise error(op, f"the evt backend cannot run a grouped product on Blackwell; {OTHER_BACKEND}")
    if op.scales and not op.microscaled:
        raise error(op, f"on Blackwell the evt backend takes only MX and NVFP4 scales; {OTHER_BACKEND}")
    stores = gemm.all(tile.StoreOp)
    pointwise = (
        gemm.accumulators == 1 and not gemm.all(tile.ReduceOp) and stores and all(map(kind_of, stores))
    )
    if not pointwise or (op.widens and not (op.scales and is_blocked(op, 0) and is_blocked(op, 1))):
        raise error(gemm, "tcgen05 cannot run this kernel; convert-epi-to-tile{mainloop=tcgen05} divides it")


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


def _room(gemm: tile.GemmOp, schedule: Schedule, routes: Mapping[tile.AccessOp, str]) -> int:
    """How many stages fit beside the epilogue, whose sub-tiles and rings are as CUTLASS chooses them."""
    op = gemm.all(tile.MatmulOp)[0]
    shared = sms(schedule, bool(op.scales))
    rows, stage = schedule.tile_m // shared, (schedule.tile_m + schedule.tile_n) // shared * K_BYTES + 16
    if op.scales:
        columns = -(-schedule.tile_n // 128) * 128
        stage += (rows + columns) * (K_BYTES * 8 // op.elements[0].bits // op.attr("block_a")[1])
    subtile = 8192 if op.scales and schedule.tile_n == 256 else 4096
    used = _RESERVED_BYTES
    for access, route in routes.items():
        size = max(type_of(access.tensor).element.bits // 8, 1)
        if route == "tma":
            slots = min(rows * schedule.tile_n // subtile, 4 if isinstance(access, tile.LoadOp) else 2)
            used += slots * subtile * size
        elif route == "shared":
            used += 1024  # a row of the tile, or the padding that it forces before a ring
    return min((SHARED_BYTES - used) // stage, _MOST_STAGES)


def _routes(gemm: tile.GemmOp, schedule: Schedule, least: int) -> dict[tile.AccessOp, str]:
    """The first store is CUTLASS's D. Other tensors take shared memory while `least` stages remain."""
    first, *others = *gemm.all(tile.StoreOp), *gemm.all(tile.LoadOp)
    routes: dict[tile.AccessOp, str] = {first: "tma"}
    for op in sorted(others, key=lambda op: kind_of(op) == "Matrix"):
        route = {"Matrix": "tma", "RowVector": "shared"}.get(kind_of(op) or "")
        if route and _room(gemm, schedule, routes | {op: route}) >= least:
            routes[op] = route
    return routes


def _preferred(gemm: tile.GemmOp, size_class: str, sizes: Sequence[Mapping[str, int]]) -> tuple[int, ...]:
    """The default for most of the sizes. A size that is not given is its bound, or typical of the class."""

    def default(facts: Facts) -> tuple[int, ...]:
        bounds = (facts.upper_bound(gemm.domain[name]) for name in tile.AXES)
        m, n = (typical if b is None else b for b, typical in zip(bounds, _TYPICAL[size_class], strict=True))
        return default_tiling(m, n, bool(gemm.all(tile.MatmulOp)[0].scales))

    known = (replace(gemm.facts, bounds={**gemm.facts.bounds, **each}) for each in sizes or [{}])
    return statistics.mode(map(default, known))


def ranked(
    gemm: tile.GemmOp, pinned: Mapping[str, Any], size_class: str, sizes: Sequence[Mapping[str, int]]
) -> list[tuple[float, Schedule]]:
    """The schedules with these fields, by how far each is from the default."""
    check_ops(gemm)
    for name in pinned.keys() - {*_CHOICES, *_FIXED, "stages"}:
        raise error(gemm, f"the evt backend cannot pin {name}; {OTHER_BACKEND}")
    scaled, preferred = bool(gemm.all(tile.MatmulOp)[0].scales), _preferred(gemm, size_class, sizes)
    found, reasons = [], []
    for values in itertools.product(*([pinned[n]] if n in pinned else each for n, each in _CHOICES.items())):
        fields: dict[str, Any] = {**_FIXED, **dict(zip(_CHOICES, values, strict=True)), **pinned}
        schedule = Schedule(**fields)
        if reason := _objection(schedule, scaled):
            reasons.append(reason)
            continue
        room = _room(gemm, schedule, _routes(gemm, schedule, pinned.get("stages", _GOOD_STAGES)))
        if room < schedule.stages:
            reasons.append(f"{schedule.stages} stages need more than {SHARED_BYTES} bytes")
            continue
        distance = sum(
            abs(ours - best) / max(ours, best) for ours, best in zip(values, preferred, strict=True)
        )
        found.append((1 + distance, replace(schedule, stages=pinned.get("stages", room))))
    if not found:
        fields_text = ", ".join(f"{name}={str(value).lower()}" for name, value in pinned.items())
        raise error(gemm, f"no schedule has {fields_text}: {reasons[-1]}")
    return sorted(found, key=lambda pair: pair[0])


def record(gemm: tile.GemmOp, schedule: Schedule, flipped: int) -> Schedule:
    routes = _routes(gemm, schedule, schedule.stages)
    for access in gemm.all(tile.AccessOp):
        set_attr(access, "via", routes.get(access, "direct"))
    sides = enumerate(zip(expected_k_major(gemm), only_k_major(gemm), strict=True))
    set_attr(gemm, "schedule", dataclasses.asdict(schedule))
    set_attr(gemm, "k_major", [only or usual != bool(flipped >> i & 1) for i, (usual, only) in sides])
    return schedule


def checked(gemm: tile.GemmOp, schedule: Schedule) -> Schedule:
    """Raises ValueError unless a schedule, perhaps written by hand, suits the kernel and its routes."""
    check_ops(gemm)
    if reason := _objection(schedule, bool(gemm.all(tile.MatmulOp)[0].scales)):
        raise ValueError(reason)
    if any(only and not given for only, given in zip(only_k_major(gemm), gemm.attr("k_major"), strict=True)):
        raise ValueError("these operands can only be K-major")
    routes = {op: op.attr("via") for op in gemm.all(tile.AccessOp)}
    if _room(gemm, schedule, routes | {gemm.all(tile.StoreOp)[0]: "tma"}) < schedule.stages:
        raise ValueError(f"{schedule.stages} stages need more than {SHARED_BYTES} bytes")
    return schedule
