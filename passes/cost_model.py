"""Estimates of a GEMM's time under a schedule, in cycles of an H100."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from xdsl.ir import SSAValue

from ..backends.schedule import Schedule
from ..dialects import epi, factors, tile
from ..dialects.dims import Dim, Facts
from ..dialects.types import type_of
from .tiling import group_of

_SMS = 132
_SMS_IN_LARGE_CLUSTERS = 120
_LOAD_LATENCY = 3000
_SHORTEST_STEP = 75
_CLUSTER_START = 2000
_RELAY_HOP = 800
_DRAIN = 150
_GROUP_ROWS = 512
_ROWS = (2048, 4096, 8192, 16384)
_COLUMNS = (2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576)
_TYPICAL = {
    "general": (_ROWS, _COLUMNS, 1024),
    "deep": (_ROWS, _COLUMNS, 4096),
    "vast": ((12288, 16384), (14336, 16384, 28672), 2048),
    "small": ((256, 512, 1024), (1024, 2048, 4096), 2048),
    "thin": ((32,), (4096, 8192, 16384, 32768), 4096),
}
"""The values of M and N, and the K, that stand for each size class where the program leaves them open."""

_ISSUE_SLOTS = {
    **dict.fromkeys(("exp", "exp2", "tanh", "sigmoid", "recip", "rsqrt", "sqrt", "log", "log2", "div"), 6),
    **dict.fromkeys(("erf", "sin", "cos", "expm1", "log1p", "softplus", "pow", "rem"), 24),
}
_SPARE_REGISTERS = 36


@dataclass(frozen=True)
class Problem:
    """`shapes` are the likely batch, `m` and `n`. The epilogue's figures are for one point."""

    shapes: tuple[tuple[int, int, int], ...]
    k_bytes: int
    transfers: int
    tile_loads: bool
    gathers: bool
    accumulators: int
    issue_slots: float
    bytes_moved: float
    held: int
    held_columns: int | None
    promotion: Literal["pieces", "whole"] | None  # how much of the accumulator is multiplied apart
    scale_run: int  # the columns of each part that share a scale, or 0 with no scales
    grouped_rows: bool


def _extents(dim: Dim, typical: Iterable[float], facts: Facts) -> list[int]:
    bound = facts.upper_bound(dim)
    return [max(int(each), 1) for each in (typical if bound is None else [bound])]


def _full_values(gemm: tile.GemmOp) -> set[SSAValue]:
    """The values that differ from point to point."""
    varies: dict[SSAValue, set[object]] = {}
    for op in gemm.body.ops:
        names = set[object]().union(*(varies.get(operand, ()) for operand in op.operands))
        if isinstance(op, tile.MatmulOp):
            names.update(tile.AXES)
        elif isinstance(op, tile.IndexedOp):
            names.update(factors.sources(op.index))
        elif isinstance(op, tile.ReduceOp):
            names -= {name for i, name in enumerate(tile.AXES) if group_of(op).reduces(i)}
        varies |= dict.fromkeys(op.results, names)
    return {value for value, names in varies.items() if names >= {"m", "n"}}


def _held(gemm: tile.GemmOp, full: set[SSAValue]) -> tuple[int, int | None]:
    """The most full-size values that wait for a reduction, and over how many columns (None: all)."""
    depth: dict[SSAValue, int] = {}
    last_use: dict[SSAValue, int] = {}
    columns: int | None = 1
    for op in gemm.body.ops:
        level = max((depth.get(operand, 0) for operand in op.operands), default=0)
        for operand in op.operands:
            last_use[operand] = max(last_use.get(operand, 0), level)
        depth |= dict.fromkeys(op.results, level + isinstance(op, tile.ReduceOp))
        if isinstance(op, tile.ReduceOp):
            group = group_of(op)
            narrow = not group.reduces(0) and not group.fills_tile(1, gemm.domain["n"])
            columns = math.lcm(columns, group.size[1].literal or 1) if columns and narrow else None
    waiting = (sum(depth[v] <= level < last_use.get(v, 0) for v in full) for level in set(depth.values()))
    return max(waiting), columns


def problem_of(gemm: tile.GemmOp, size_class: str, backend: str) -> Problem:
    typical, domain, facts = _TYPICAL[size_class], gemm.domain, gemm.facts
    shapes = tuple(
        (_extents(domain.get("b", Dim.of(1)), [typical[0][-1] / m], facts)[0], m, n)
        for m in _extents(domain["m"], typical[0], facts)
        for n in _extents(domain["n"], [each / gemm.accumulators for each in typical[1]], facts)
    )
    depth = _extents(domain["k"], [typical[2]], facts)[0]
    full, slots, moved, transfers = _full_values(gemm), 0.0, 0.0, 0
    for op in gemm.body.ops:
        if isinstance(op, tile.AccessOp) and op.values[0] in full:
            transfers += 1
            slots += len(op.values)
            moved += len(op.values) * type_of(op.tensor).element.bits / 8
        elif isinstance(op, tile.ReduceOp) and op.operands[0] in full:
            slots += 3
        elif isinstance(op, epi.PointwiseOp) and op.result in full:
            slots += _ISSUE_SLOTS.get(op.mnemonic, 0.8)
    matmul = gemm.all(tile.MatmulOp)[0]
    k_bytes = depth * matmul.elements[0].bits // 8
    loads = [op for op in gemm.all(tile.LoadOp) if op.results[0] in full]
    tile_loads, gathers = bool(loads), any(op.computed for op in loads)
    return Problem(
        shapes,
        k_bytes,
        transfers,
        tile_loads,
        gathers,
        gemm.accumulators,
        slots,
        moved,
        *_held(gemm, full),
        promotion=("whole" if backend == "evt" else "pieces") if matmul.promotes else None,
        scale_run=matmul.attr("block_b")[1] if matmul.scales else 0,
        grouped_rows=gemm.grouped_rows,
    )


def _excess_registers(problem: Problem, schedule: Schedule) -> float:
    width = schedule.tile_n // problem.accumulators
    share = (
        schedule.accumulator_registers
        / problem.accumulators
        * min((problem.held_columns or width) / width, 1)
    )
    extra = (
        max(problem.held - problem.accumulators, 0) * share + 12 * bool(problem.held) + 48 * problem.gathers
    )
    return schedule.accumulator_registers + extra + _SPARE_REGISTERS - schedule.registers[1]


def _mainloop(problem: Problem, s: Schedule, k_major: tuple[bool, ...]) -> float:
    """The cycles for one tile. The figures inside are for 32 bytes of K."""
    tensor = s.tile_m * s.tile_n / 128
    shared = (s.tile_m / 64 * (64 + s.tile_n) + s.tile_m + s.tile_n) / 4
    pieces = s.tile_n // s.promoted_columns if problem.promotion == "pieces" else 1
    shared += s.tile_m * (pieces - 1) / 4
    fetched = s.tile_m / s.cluster_n + s.tile_n / s.cluster_m
    busy = max(tensor, 0.85 * shared, 0.6 * fetched, _SHORTEST_STEP)
    if problem.promotion:  # a warpgroup waits for each piece and adds it, while only its team can multiply
        waits = _DRAIN * pieces * s.accumulator_registers / (s.tile_n / 2) + 1.3 * s.accumulator_registers
        apart = s.accumulator_registers if problem.promotion == "whole" else s.promoted_columns / 2
        run = math.gcd(problem.scale_run, s.tile_n // problem.accumulators)
        scales = s.tile_n / run + 4 * s.accumulator_registers / s.tile_n if problem.scale_run else 0
        spilled = max(s.accumulator_registers + apart + 24 + 4 * scales - s.registers[1], 0)
        busy = max(busy, tensor / s.team_warpgroups + waits / 4) + 8 * spilled
    # The card runs at its power limit, so bytes cost time even while they hide under the tensor cores.
    busy += 0.08 * (fetched + shared)
    busy *= 1 + 0.15 * max(1 - 4 * busy * (s.stages - 1) / _LOAD_LATENCY, 0)
    if s.tile_m == 64:  # one chain of dependent instructions cannot keep the tensor cores busy
        busy *= 1.12
    if not k_major[1]:
        busy *= 1 + 0.05 * (64 // math.gcd(s.tile_n // problem.accumulators, 64) - 1)
    return busy * problem.k_bytes / 32 / s.split_k


def cycles(problem: Problem, s: Schedule, k_major: tuple[bool, ...]) -> float:
    """The geometric mean over the problem's shapes."""
    width, points = s.tile_n // problem.accumulators, s.accumulator_registers / problem.accumulators
    boxes = problem.transfers * points * 2 / s.epilogue_n
    work = points * problem.issue_slots + 100 * boxes + 24 * max(_excess_registers(problem, s), 0) ** 1.5
    memory = s.tile_m * width * problem.bytes_moved / 24
    waits = problem.tile_loads * points * 2 / s.epilogue_n * _LOAD_LATENCY / 4 / s.input_stages
    epilogue = 1500 + max(work * (1.4 if s.pingpong else 0.2 + s.team_warpgroups), memory, waits)
    epilogue += _RELAY_HOP * (s.split_k - 1)
    mainloop = _mainloop(problem, s, k_major)
    period = max(mainloop + 0.25 * work, (mainloop + epilogue) / 2) if s.pingpong else mainloop + epilogue
    clusters = (_SMS if s.cluster <= 2 else _SMS_IN_LARGE_CLUSTERS) // s.cluster

    def total(batch: int, m: int, n: int) -> float:
        # On average, half of each group's last band of tiles is empty.
        bands = math.ceil(m / (s.tile_m * s.cluster_m)) + problem.grouped_rows * m / _GROUP_ROWS / 2
        rounds = batch * bands * math.ceil(n / (width * s.cluster_n)) / clusters
        return _CLUSTER_START * (s.cluster > 1) + mainloop + epilogue + (math.ceil(rounds) - 1) * period

    return statistics.geometric_mean(total(*shape) for shape in problem.shapes)
