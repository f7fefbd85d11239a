"""Estimates of a GEMM's time under a schedule, in cycles of an H100."""

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ..backends.schedule import Schedule
from ..dialects import epi, factors, tile
from ..dialects.dims import Dim, Facts
from ..dialects.types import type_of
from .tiling import group_of

_SMS = 132
_TYPICAL = {
    "general": (8192, 4096, 1024),
    "deep": (8192, 8192, 4096),
    "small": (1024, 1024, 1024),
    "thin": (32, 4096, 4096),
}
"""The M, N and K that stand for each size class, where the program leaves them open."""

_ISSUE_SLOTS = {
    **dict.fromkeys(("exp", "exp2", "tanh", "sigmoid", "recip", "rsqrt", "sqrt", "log", "log2", "div"), 6),
    **dict.fromkeys(("erf", "sin", "cos", "expm1", "log1p", "softplus", "pow", "rem"), 24),
}
_SPARE_REGISTERS = 36


@dataclass(frozen=True)
class Problem:
    """`known` says which of `m` and `n` the program fixes or bounds. The epilogue's figures are per point."""

    batch: int
    m: int
    n: int
    k_bytes: int
    known: tuple[bool, bool]
    accumulators: int
    issue_slots: float
    bytes_moved: float
    held: int
    held_columns: int | None


def _extent(dim: Dim, typical: float, facts: Facts) -> tuple[int, bool]:
    bound = facts.upper_bound(dim)
    return (max(int(typical), 1), False) if bound is None else (max(bound, 1), True)


def _full_values(gemm: tile.GemmOp) -> set[SSAValue]:
    """The values that differ from point to point."""
    varies: dict[SSAValue, set[object]] = {}
    for op in gemm.body.ops:
        names = set[object]().union(*(varies.get(operand, ()) for operand in op.operands))
        if isinstance(op, tile.MatmulOp):
            names = {"m", "n"}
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


def problem_of(gemm: tile.GemmOp, size_class: str) -> Problem:
    typical, domain, facts = _TYPICAL[size_class], gemm.domain, gemm.facts
    m, m_known = _extent(domain["m"], typical[0], facts)
    n, n_known = _extent(domain["n"], typical[1] / gemm.accumulators, facts)
    batch = _extent(domain.get("b", Dim.of(1)), typical[0] / m if m_known else 1, facts)[0]
    depth = _extent(domain["k"], typical[2], facts)[0]
    full, slots, moved = _full_values(gemm), 0.0, 0.0
    for op in gemm.body.ops:
        if isinstance(op, tile.AccessOp) and op.values[0] in full:
            slots += len(op.values)
            moved += len(op.values) * type_of(op.tensor).element.bits / 8
        elif isinstance(op, tile.ReduceOp) and op.operands[0] in full:
            slots += 3
        elif isinstance(op, epi.PointwiseOp) and op.result in full:
            slots += _ISSUE_SLOTS.get(op.mnemonic, 0.8)
    k_bytes = depth * type_of(gemm.all(tile.MatmulOp)[0].operands[0]).element.bits // 8
    return Problem(
        batch, m, n, k_bytes, (m_known, n_known), gemm.accumulators, slots, moved, *_held(gemm, full)
    )


def _excess_registers(problem: Problem, schedule: Schedule) -> float:
    width = schedule.tile_n // problem.accumulators
    share = (
        schedule.accumulator_registers
        / problem.accumulators
        * min((problem.held_columns or width) / width, 1)
    )
    extra = max(problem.held - problem.accumulators, 0) * share + (12 if problem.held else 0)
    return schedule.accumulator_registers + extra + _SPARE_REGISTERS - schedule.registers[1]


def cycles(problem: Problem, schedule: Schedule, k_major: tuple[bool, ...]) -> float:
    s, width = schedule, schedule.tile_n // problem.accumulators
    steps = problem.k_bytes / 32
    tensor = steps * s.tile_m * s.tile_n / 128
    shared = steps * (s.tile_m / 64 * (64 + s.tile_n) + s.tile_m + s.tile_n) / 4
    fetched = steps * (min(s.tile_m, problem.m) / s.cluster_n + s.tile_n / s.cluster_m)
    # The card runs at its power limit, so bytes cost time even while they hide under the tensor cores.
    mainloop = max(tensor, shared, fetched * 0.8) + 0.12 * fetched + 0.1 * shared + 40 * steps / s.stages**2
    if not k_major[1]:
        mainloop *= 1 + 0.05 * (64 // math.gcd(width, 64) - 1)

    points = s.accumulator_registers / problem.accumulators
    work = points * problem.issue_slots + 2.5 * points * 32 / s.epilogue_n
    work += 24 * max(_excess_registers(problem, s), 0) ** 1.5
    memory = s.tile_m * width * problem.bytes_moved / 24
    epilogue = 600 + max(work * (1.4 if s.pingpong else 0.2 + s.team_warpgroups), memory)

    counts = []
    spans = (s.tile_m * s.cluster_m, width * s.cluster_n)
    for extent, span, known in zip((problem.m, problem.n), spans, problem.known, strict=True):
        counts.append(math.ceil(extent / span) if known or extent <= span else extent / span + 0.25)
    usable = _SMS if s.cluster <= 2 else 120
    rounds = problem.batch * math.prod(counts) * s.cluster / usable
    rounds = math.ceil(rounds) if all(problem.known) else max(rounds + 0.3, 1)
    start = 400 * (s.cluster > 1)
    if s.pingpong:
        return start + mainloop + epilogue + (rounds - 1) * max(mainloop, (mainloop + epilogue) / 2)
    return start + rounds * (mainloop + epilogue)
