"""A GEMM as the cost models see it: its likely shapes, and what its epilogue does at each point."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from xdsl.ir import SSAValue

from ...backends.formula import NUMBERS, Ops
from ...backends.prologue import Prologue
from ...backends.schedule import CHUNK_COLUMNS, Schedule
from ...dialects import epi, evt, tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim, Facts, total
from ...dialects.core.factors import ONE
from ...dialects.core.types import type_of
from .instructions import issue_slots
from .prologues import prologue_of
from .staging import is_vector
from .tiling import group_of

_GROUP_ROWS = 512
_FEWEST_GROUPS = 8
_ROWS = (2048, 4096, 8192, 16384)
_COLUMNS = (2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576)
_TYPICAL = {
    "general": (_ROWS, _COLUMNS, (1024, 4096)),
    "deep": (_ROWS, _COLUMNS, (4096,)),
    "vast": ((12288, 16384), (14336, 16384, 28672), (2048,)),
    "small": ((256, 384, 512, 768, 1024), (2048, 3072, 4096), (4096,)),
    "tiny": ((48, 64, 96, 128), (1024, 2048, 3072, 4096), (4096,)),
    "short": ((40, 64, 96, 128), (6144, 8192, 14336, 28672), (4096,)),
    "thin": ((1, 8, 16, 32), (2048, 4096, 6144, 14336, 28672), (4096,)),
}
"""For each `size_class` of `select-schedule`, the values that stand for an M, N and K that are not known."""

_ELEMENT_SLOTS = 7
"""The instructions that move one element of an unaligned input or output."""


class Shape(NamedTuple):
    """Each field is a number, an array or a formula. None is 0, except `groups`."""

    batch: Any
    m: Any
    n: Any
    k_bytes: Any
    groups: Any  # that divide `m`, or 0

    def tile_rows(self, span: Any, ops: Ops) -> Any:
        """With groups, half of each one's last row of tiles is empty on average."""
        ragged = ops.maximum(self.m / span + self.groups / 2, self.groups)
        return ops.where(self.groups > 0, ragged, ops.ceil(self.m / span))

    def traffic(self, accumulators: Any, point_bytes: Any, ops: Ops) -> Any:
        """The bytes of the operands, inputs and outputs."""
        operands = (self.m + ops.maximum(self.groups, 1) * self.n * accumulators) * self.k_bytes
        return self.batch * (operands + self.m * self.n * point_bytes)


@dataclass(frozen=True)
class Extents:
    """A GEMM's sizes, in terms of the function's."""

    batch: Dim
    m: Dim
    n: Dim
    k: Dim
    groups: Dim
    element_bytes: float
    grouped_axis: str | None

    @staticmethod
    def of(gemm: tile.GemmOp) -> "Extents":
        domain, matmul = gemm.domain, gemm.matmul
        columns = domain["n"]
        if len(group := gemm.group) > 1:  # the tiles of joined GEMMs fill the waves together
            columns = total(each.domain["n"] * each.accumulators for each in group).ceildiv(gemm.accumulators)
        sizes = domain.get("b", ONE), domain["m"], columns, gemm.depth, matmul.outer.get("g", ONE)
        return Extents(*sizes, matmul.elements[0].bits / 8, matmul.attr("grouped_axis"))

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.batch, self.m, self.n, self.k, self.groups

    def at(self, size_of: Callable[[str], Any], ops: Ops) -> Shape:
        """`size_of` gives the value of each name. They need not divide as the program requires."""

        def value(dim: Dim) -> Any:
            return float(dim.factored()[0]) * dim.atom_values(value, size_of, lambda a, b: ops.ceil(a / b))

        return self.shape(*(ops.maximum(value(dim), 1) for dim in self.dims), ops=ops)

    def shape(self, batch: Any, m: Any, n: Any, k: Any, groups: Any, ops: Ops) -> Shape:
        k_bytes = k * self.element_bytes / (batch if self.grouped_axis == "k" else 1)
        return Shape(batch, m, n, k_bytes, ops.minimum(groups, m) if self.grouped_axis == "m" else 0)


@dataclass(frozen=True)
class Problem:
    """What a GEMM does, whatever its sizes. The epilogue's figures are for one point."""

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
    prologue: Prologue | None = None
    gathers_operand: bool = False

    @property
    def operand_shares(self) -> tuple[float, float]:
        """The bytes that are loaded for A, and for B, as a share of the operand's own."""
        share = self.prologue.element_bits / 16 if self.prologue else 1
        return (1, share) if self.prologue and self.prologue.side else (share, 1)

    def prologue_slots(self, s: Schedule) -> float:
        """The instructions that a CTA's warps issue to compute 16 k of the operand, once."""
        prologue = self.prologue
        return (s.tile_m, s.tile_n)[prologue.side] * 16 * prologue.issue_slots / 32 if prologue else 0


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
            names.update(
                ["n"] if isinstance(op, tile.LoadOp) and is_vector(op) else factors.sources(op.index)
            )
        elif isinstance(op, tile.ReduceOp):
            names -= {name for i, name in enumerate(tile.AXES) if group_of(op).reduces(i)}
        varies |= dict.fromkeys(op.results, names)
    return {value for value, names in varies.items() if names >= {"m", "n"}}


def _held(gemm: tile.GemmOp, full: set[SSAValue], chunks_columns: bool) -> tuple[int, int | None]:
    """The most full-size values that wait for a reduction, and over how many columns (None: all)."""
    sweeps, depth = tile.Sweeps(gemm), dict[SSAValue, int]()
    last_use: dict[SSAValue, int] = {}
    columns: int | None = 1
    for op in gemm.body.ops:
        level = sweeps.of(op)
        for operand in op.operands:
            last_use[operand] = max(last_use.get(operand, 0), level)
        depth |= dict.fromkeys(op.results, 0 if isinstance(op, tile.MatmulOp) else sweeps.needed[op])
        if isinstance(op, tile.ReduceOp):
            group = group_of(op)
            narrow = not group.reduces(0) and not group.fills_tile(1, gemm.domain["n"])
            width = group.size[1].literal or 1
            if chunks_columns and group.reduces(0) and group.size[1] == ONE:
                narrow, width = True, CHUNK_COLUMNS
            columns = math.lcm(columns, width) if columns and narrow else None
    waiting = (sum(depth[v] <= level < last_use.get(v, 0) for v in full) for level in set(depth.values()))
    return max(waiting), columns


def _streams(transfers: Sequence[tile.AccessOp]) -> int:
    """How many transfers cost EVT registers. Tables do not, and beside them a tensor's parts count once.

    Timings support that second rule only for programs with tables.
    """
    others = [op.tensor for op in transfers if not evt.reads_table(op)]
    return len(transfers) if len(others) == len(transfers) else len(set(others))


def _typical_shapes(gemm: tile.GemmOp, size_class: str, facts: Facts) -> Iterator[Shape]:
    """A size is its bound, and those that have none are typical of the class."""
    (rows, columns, depths), extents = _TYPICAL[size_class], Extents.of(gemm)
    widths = _extents(extents.n, [each / gemm.accumulators for each in columns], facts)
    for m in _extents(extents.m, rows, facts):
        (batch,) = _extents(extents.batch, [rows[-1] / m], facts)
        (groups,) = _extents(extents.groups, [max(m / _GROUP_ROWS, _FEWEST_GROUPS)], facts)
        for n, k in itertools.product(widths, _extents(extents.k, depths, facts)):
            yield extents.shape(batch, m, n, k, groups, NUMBERS)


def likely_shapes(gemm: tile.GemmOp, size_class: str, sizes: Sequence[Mapping[str, int]]) -> list[Shape]:
    """One for each of `sizes`, which give all of the GEMM's. With none, those of the size class."""
    extents = Extents.of(gemm)
    given = [extents.at(each.__getitem__, NUMBERS) for each in sizes]
    return given or list(_typical_shapes(gemm, size_class, gemm.facts))


def problem_of(gemm: tile.GemmOp, backend: str, fast_math: bool) -> Problem:
    full, slots, moved, transfers = _full_values(gemm), 0.0, 0.0, list[tile.AccessOp]()
    for op in gemm.body.ops:
        if isinstance(op, tile.AccessOp) and op.values[0] in full:
            transfers.append(op)
            slots += len(op.values)
            moved += len(op.values) * type_of(op.tensor).element.bits / 8
        elif isinstance(op, tile.ReduceOp) and op.operands[0] in full:
            slots += 3
        elif isinstance(op, epi.PointwiseOp) and op.result in full:
            slots += issue_slots(op, fast_math)
    matmul = gemm.matmul
    loads = [op for op in gemm.all(tile.LoadOp) if op.results[0] in full]
    tile_loads, gathers = bool(loads), any(op.computed for op in loads)
    return Problem(
        len(transfers),
        _streams(transfers),
        tile_loads,
        gathers,
        gemm.accumulators,
        slots,
        moved,
        *_held(gemm, full, chunks_columns=backend != "evt"),
        promotion=("whole" if backend == "evt" else "pieces") if matmul.promotes else None,
        scale_run=matmul.attr("block_b")[1] if matmul.scales else 0,
        evt=backend == "evt",
        grouped=matmul.ends is not None,
        prologue=prologue_of(gemm.prologues),
        gathers_operand=any(gemm.gathers),
    )


def epilogue_code_bytes(gemm: tile.GemmOp, schedule: Schedule, fast_math: bool) -> float:
    """Roughly. The epilogue is unrolled over a thread's points, and an instruction takes 16 bytes."""
    points = schedule.accumulator_registers / gemm.accumulators
    return 16 * points * problem_of(gemm, "cutedsl", fast_math).issue_slots


def with_plain_transfers(problem: Problem) -> Problem:
    """The problem when the warps move its inputs and outputs element by element."""
    return replace(problem, issue_slots=problem.issue_slots + _ELEMENT_SLOTS * problem.transfers)
