"""Estimates of a GEMM's time under a schedule, in cycles of an H100.

Three things bound the time: the slowest block's chain of tiles, the card's power, and memory. The weights are
fitted to timings, most of them on random shapes; `benchmarks/model_check.py` checks the choices on others.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from xdsl.ir import SSAValue

from ..backends.schedule import Schedule
from ..backends.size_class import size_class as class_of
from ..dialects import epi, evt, factors, tile
from ..dialects.dims import Dim, Facts
from ..dialects.types import type_of
from .built_tiles import BuiltTiles
from .tiling import group_of

_SMS = 132
_SMS_IN_LARGE_CLUSTERS = 120
_MEMORY_BYTES, _CACHE_BYTES = 1700, 8500  # in a cycle, for the whole GPU
_LOAD_LATENCY = 2200
_LAUNCH, _CLUSTER_START, _SPLIT_START = 3100, 760, 1000
_RELAY_HOP, _TRANSPOSE, _DRAIN = 440, 520, 150
_GROUP_ROWS = 512
_FEWEST_GROUPS = 8
_ROWS = (2048, 4096, 8192, 16384)
_COLUMNS = (2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576)
_TYPICAL = {
    "general": (_ROWS, _COLUMNS, 1024),
    "deep": (_ROWS, _COLUMNS, 4096),
    "vast": ((12288, 16384), (14336, 16384, 28672), 2048),
    "small": ((160, 256, 384, 512, 768, 1024, 2048), (768, 1024, 2048, 3072, 4096, 6144, 8192), 4096),
    "tiny": ((48, 64, 96, 128, 256, 512), (1024, 2048, 3072, 4096), 4096),
    "short": ((40, 64, 96, 128), (6144, 8192, 14336, 28672), 4096),
    "thin": ((1, 8, 16, 32), (2048, 4096, 6144, 14336, 28672), 4096),
}
"""The values of M and N, and the K, that stand for each size class where the program leaves them open."""

ISSUE_SLOTS = {
    **dict.fromkeys(("exp", "exp2", "tanh", "sigmoid", "recip", "rsqrt", "sqrt", "log", "log2", "div"), 6),
    **dict.fromkeys(("erf", "sin", "cos", "expm1", "log1p", "softplus", "pow", "rem"), 24),
    "erfc": 18,
}
_SPARE_REGISTERS = 36
_EVT_REGISTERS, _EVT_SLOTS = 18, 1.5
"""EVT moves tensors through registers. It takes this many per stream, and this factor more instructions."""


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k_bytes: int
    groups: int  # that cut `m`, or 0


@dataclass(frozen=True)
class Problem:
    """`shapes` are the likely ones. The epilogue's figures are for one point."""

    shapes: tuple[Shape, ...]
    transfers: int
    streams: int
    tile_loads: bool
    gathers: bool
    accumulators: int
    issue_slots: float
    bytes_moved: float
    held: int
    held_columns: int | None
    promotion: Literal["pieces", "whole"] | None  # how much of the accumulator is multiplied apart
    scale_run: int  # the columns of each part that share a scale, or 0 with no scales
    evt: bool
    grouped: bool
    built: BuiltTiles = BuiltTiles()  # noqa: RUF009 (it is frozen)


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


def _streams(transfers: Sequence[tile.AccessOp]) -> int:
    """How many transfers cost EVT registers. Tables do not, and beside them a tensor's parts count once.

    Timings support that second rule only for programs with tables.
    """
    others = [op.tensor for op in transfers if not evt.reads_table(op)]
    return len(transfers) if len(others) == len(transfers) else len(set(others))


def _shapes(gemm: tile.GemmOp, size_class: str, facts: Facts) -> Iterator[Shape]:
    """A size is its bound, and those that have none are typical of the class."""
    (rows, columns, depth), domain = _TYPICAL[size_class], gemm.domain
    matmul = gemm.all(tile.MatmulOp)[0]
    (k,) = _extents(domain["k"], [depth], facts)
    for m in _extents(domain["m"], rows, facts):
        (batch,) = _extents(domain.get("b", Dim.of(1)), [rows[-1] / m], facts)
        (groups,) = _extents(matmul.outer.get("g", Dim.of(1)), [max(m / _GROUP_ROWS, _FEWEST_GROUPS)], facts)
        k_bytes = k * matmul.elements[0].bits // 8 // (batch if matmul.attr("cut") == "k" else 1)
        for n in _extents(domain["n"], [each / gemm.accumulators for each in columns], facts):
            yield Shape(batch, m, n, k_bytes, min(groups, m) * gemm.grouped_rows)


def problem_of(
    gemm: tile.GemmOp, size_class: str, backend: str, sizes: Sequence[Mapping[str, int]] = ()
) -> Problem:
    known = [replace(gemm.facts, bounds={**gemm.facts.bounds, **each}) for each in sizes] or [gemm.facts]
    shapes = [shape for facts in known for shape in _shapes(gemm, size_class, facts)]
    if size_class in ("small", "tiny") and not sizes:  # their ranges of M and N overlap
        shapes = [
            s for s in shapes if class_of(s.batch, s.m, s.n * gemm.accumulators, 0) == size_class
        ] or shapes
    full, slots, moved, transfers = _full_values(gemm), 0.0, 0.0, list[tile.AccessOp]()
    for op in gemm.body.ops:
        if isinstance(op, tile.AccessOp) and op.values[0] in full:
            transfers.append(op)
            slots += len(op.values)
            moved += len(op.values) * type_of(op.tensor).element.bits / 8
        elif isinstance(op, tile.ReduceOp) and op.operands[0] in full:
            slots += 3
        elif isinstance(op, epi.PointwiseOp) and op.result in full:
            slots += ISSUE_SLOTS.get(op.mnemonic, 0.8)
    matmul = gemm.all(tile.MatmulOp)[0]
    loads = [op for op in gemm.all(tile.LoadOp) if op.results[0] in full]
    tile_loads, gathers = bool(loads), any(op.computed for op in loads)
    return Problem(
        tuple(shapes),
        len(transfers),
        _streams(transfers),
        tile_loads,
        gathers,
        gemm.accumulators,
        slots,
        moved,
        *_held(gemm, full),
        promotion=("whole" if backend == "evt" else "pieces") if matmul.promotes else None,
        scale_run=matmul.attr("block_b")[1] if matmul.scales else 0,
        evt=backend == "evt",
        grouped=matmul.ends is not None,
    )


def epilogue_code_bytes(gemm: tile.GemmOp, schedule: Schedule) -> float:
    """Roughly. The epilogue is unrolled over a thread's points, and an instruction takes 16 bytes."""
    points = schedule.accumulator_registers / gemm.accumulators
    return 16 * points * problem_of(gemm, "general", "cutedsl").issue_slots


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
    extra += _EVT_REGISTERS * problem.streams * problem.evt
    return schedule.accumulator_registers + extra + _SPARE_REGISTERS - schedule.budget(problem.grouped)[1]


def _step(problem: Problem, s: Schedule, k_major: tuple[bool, ...]) -> tuple[float, float]:
    """For 32 bytes of K: the cycles if the operands come in time, and the energy, also as cycles."""
    rows, columns = s.product
    tensor = s.tile_m * s.tile_n / 128
    shared = (rows / 64 * (64 + columns) + rows + columns) / 4
    pieces = columns // s.promoted_columns if problem.promotion == "pieces" else 1
    shared += rows * (pieces - 1) / 4
    busy = max(tensor, 0.69 * shared, 28 if s.swap else 44)
    if problem.promotion:  # a warpgroup waits for each piece and adds it, while only its team can multiply
        waits = _DRAIN * pieces * s.accumulator_registers / (columns / 2) + 1.3 * s.accumulator_registers
        apart = s.accumulator_registers if problem.promotion == "whole" else s.promoted_columns / 2
        run = math.gcd(problem.scale_run, s.tile_n // problem.accumulators)
        own_rows = s.tile_m / 4 if s.swap else 4 * s.accumulator_registers / s.tile_n
        scales = s.tile_n / run + own_rows if problem.scale_run else 0
        spilled = max(s.accumulator_registers + apart + 24 + 4 * scales - s.registers[1], 0)
        busy = max(busy, tensor / s.team_warpgroups + waits / 4) + 8 * spilled
    if rows == 64 and not s.swap:  # one chain of dependent instructions cannot keep the tensor cores busy
        busy *= 1.15
    strips = 1 if k_major[1] else 1 + 0.11 * (64 // math.gcd(s.tile_n // problem.accumulators, 64) - 1)
    energy = (0.25 * tensor + 0.05 * _fetched(s) + 0.42 * shared * strips) * (0.87 if s.pingpong else 1)
    return max(busy * strips, 0.3 * (s.tile_m + s.tile_n), _LOAD_LATENCY / 4 / s.stages), energy


def _fetched(s: Schedule) -> float:
    """The rows of a stage that a block loads itself."""
    return s.tile_m / s.cluster_n + s.tile_n / s.cluster_m


def _epilogue(problem: Problem, s: Schedule) -> tuple[float, float]:
    """For one tile: the instructions of a thread, and the cycles from its sum to its last store."""
    width, points = s.tile_n // problem.accumulators, s.accumulator_registers / problem.accumulators
    subtiles = points * 2 / s.epilogue_n
    work = points * problem.issue_slots * (_EVT_SLOTS if problem.evt else 1)
    work += 74 * problem.transfers * subtiles + 24 * max(_excess_registers(problem, s), 0) ** 1.5
    memory = s.tile_m * width * problem.bytes_moved / 22
    waits = problem.tile_loads * subtiles * 750 / s.input_stages
    issuing = work * (2.1 if s.pingpong else 1 + s.team_warpgroups)
    hops = math.ceil((s.split_k - 1) / max(s.fan_in, 1)) * _RELAY_HOP * (1 + s.tile_m * s.tile_n / 8192)
    return work, 410 + max(issuing, memory, waits) + hops + _TRANSPOSE * s.swap


def _blend(power: float, *limits: float) -> float:
    """The largest limit, or more where others come near it."""
    return sum(each**power for each in limits) ** (1 / power)


def cycles(problem: Problem, s: Schedule, k_major: tuple[bool, ...]) -> float:
    """The geometric mean over the problem's shapes."""
    (busy, energy), (work, epilogue) = _step(problem, s, k_major), _epilogue(problem, s)
    width, span = s.tile_n // problem.accumulators, s.tile_m * s.cluster_m
    clusters = (_SMS if s.cluster <= 2 else _SMS_IN_LARGE_CLUSTERS) // s.cluster
    ends = _LAUNCH + _CLUSTER_START * (s.sharers > 1) + _SPLIT_START * (s.split_k > 1) + 0.73 * epilogue

    def total(batch: int, m: int, n: int, k_bytes: int, groups: int) -> float:
        # On average, half of each group's last band of tiles is empty.
        bands = max(m / span + groups / 2, groups) if groups else math.ceil(m / span)
        jobs = batch * bands * math.ceil(n / (width * s.cluster_n))
        rounds, steps = math.ceil(jobs / clusters), max(k_bytes / 32 / s.split_k, 4)
        blank = max(s.tile_m - m, 0) / s.cluster_n  # TMA is slow to fill rows with zeros
        loaded = _fetched(s) - blank
        mainloop = steps * (max(busy, 0.3 * loaded + 1.1 * blank) + 0.0075 * loaded + 7.5 * (s.sharers > 1))
        overlapped = max(mainloop + 0.16 * work, (mainloop + epilogue) / 2)
        chain = mainloop + (rounds - 1) * (overlapped if s.pingpong else mainloop + epilogue)

        moved = (m + max(groups, 1) * n * problem.accumulators) * k_bytes + m * n * problem.bytes_moved
        memory, blocks = batch * moved / _MEMORY_BYTES, jobs * s.cluster
        tile_energy = steps * energy + 0.66 * work * s.team_warpgroups / s.split_k
        power = blocks * tile_energy / _SMS + 0.43 * memory
        memory *= 0.96 if s.split_k > 1 else 1
        memory += 0.34 * mainloop * (rounds - jobs / clusters) * (rounds > 1)  # a thin last round idles it
        return ends + _blend(
            4, _blend(2.9, chain, power), memory, blocks * steps * 32 * loaded / _CACHE_BYTES
        )

    return statistics.geometric_mean(total(*shape) for shape in problem.shapes) * problem.built.slowdown(s)
