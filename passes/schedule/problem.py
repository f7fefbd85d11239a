"""A GEMM as the cost models see it: its likely shapes, and what its epilogue does at each point."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from xdsl.ir import SSAValue

from ...backends.schedule import Schedule
from ...backends.size_class import size_class as class_of
from ...backends.variant import OperandLayouts
from ...dialects import epi, evt, tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.types import type_of
from .built_tiles import BuiltTiles
from .machine import H100
from .tiling import group_of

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
"""The instructions of each pointwise op that takes several."""
_ELEMENT_SLOTS = 7
"""The instructions that move one element of an unaligned input or output."""


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k_bytes: int
    groups: int  # that divide `m`, or 0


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

    def traffic(self, shape: Shape) -> float:
        """The bytes of one batch's operands, inputs and outputs."""
        operands = (shape.m + max(shape.groups, 1) * shape.n * self.accumulators) * shape.k_bytes
        return operands + shape.m * shape.n * self.bytes_moved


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
    sweeps, depth = tile.Sweeps(gemm), dict[SSAValue, int]()
    last_use: dict[SSAValue, int] = {}
    columns: int | None = 1
    for op in gemm.body.ops:
        level = sweeps.ready[op] - isinstance(op, tile.ReduceOp)
        for operand in op.operands:
            last_use[operand] = max(last_use.get(operand, 0), level)
        depth |= dict.fromkeys(op.results, sweeps.ready[op])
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
    matmul = gemm.matmul
    (k,) = _extents(domain["k"], [depth], facts)
    for m in _extents(domain["m"], rows, facts):
        (batch,) = _extents(domain.get("b", Dim.of(1)), [rows[-1] / m], facts)
        (groups,) = _extents(matmul.outer.get("g", Dim.of(1)), [max(m / _GROUP_ROWS, _FEWEST_GROUPS)], facts)
        k_bytes = k * matmul.elements[0].bits // 8 // (batch if matmul.attr("grouped_axis") == "k" else 1)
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
    matmul = gemm.matmul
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


def with_plain_transfers(problem: Problem) -> Problem:
    """The problem when the warps move its inputs and outputs element by element."""
    return replace(problem, issue_slots=problem.issue_slots + _ELEMENT_SLOTS * problem.transfers)


def copy_cycles(problem: Problem, layouts: OperandLayouts) -> float:
    """What it takes to copy the unaligned tensors to or from aligned temporaries."""
    copied = layouts.a_unaligned, layouts.b_unaligned, layouts.epilogue_unaligned
    launches = layouts.a_unaligned + layouts.b_unaligned + layouts.epilogue_unaligned * problem.transfers

    def total(batch: int, m: int, n: int, k_bytes: int, groups: int) -> float:
        sizes = m * k_bytes, max(groups, 1) * n * problem.accumulators * k_bytes, m * n * problem.bytes_moved
        moved = batch * sum(size for size, each in zip(sizes, copied, strict=True) if each)
        return 2 * moved / H100.strided_copy_bytes_per_cycle + H100.launch_cycles * launches

    return statistics.geometric_mean(total(*shape) for shape in problem.shapes) if any(copied) else 0
