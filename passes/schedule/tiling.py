"""What a GEMM's accumulators and reductions ask of its tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...backends.prologue import Prologue, stage_bytes
from ...backends.schedule import SHARED_BYTES, Box, Exchange, Schedule, SharedMemory
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.factors import PART, Axis
from ...dialects.core.types import type_of
from .prologues import prologue_of

_LARGEST_TILE = 256


@dataclass(frozen=True)
class Group:
    """A reduction: the rows and columns that it spans, of which every `step`th counts."""

    size: tuple[Dim, Dim]
    step: tuple[Dim, Dim]
    partial: bool = False

    def reduces(self, axis: int) -> bool:
        return self.size[axis] != self.step[axis]

    def fills_tile(self, axis: int, extent: Dim) -> bool:
        """Whether a tile holds one group along this axis, or part of one, however large the tile is."""
        size = self.size[axis]
        return size == extent or (self.partial and (size.literal or 0) > _LARGEST_TILE)


@dataclass(frozen=True)
class AxisNeeds:
    """A tile's extent is a multiple of `multiple`, divides `divides`, and covers `covers` if that is set."""

    multiple: int = 1
    divides: int = 0
    covers: int | None = None

    def allows(self, extent: int, ctas: int = 1) -> bool:
        fits = extent % self.multiple == 0 and self.divides % extent == 0
        return fits and extent * ctas >= (self.covers or 0)

    @property
    def text(self) -> str:
        conditions = [
            *[f"is a multiple of {self.multiple}"] * (self.multiple > 1),
            *[f"divides {self.divides}"] * bool(self.divides),
            *[f"is at least {self.covers}"] * bool(self.covers),
        ]
        return " and ".join(conditions) or "lines up with the runs of the parts"


class Reduction(NamedTuple):
    """A reduction's group, with 0 for the tile's extent. `shared` forces it through shared memory."""

    rows: int
    columns: int
    value_bytes: int
    whole_rows: bool
    shared: bool


@dataclass(frozen=True)
class Needs:
    """What a program asks of its tiles.

    `runs` are the lengths of the runs of columns between which a contraction's parts alternate.
    With `one_cta`, no cluster may share the rows.
    """

    accumulators: int = 1
    runs: tuple[int, ...] = ()
    axes: tuple[AxisNeeds, ...] = (AxisNeeds(), AxisNeeds())
    reductions: tuple[Reduction, ...] = ()
    one_cta: bool = False
    prologue: Prologue | None = None

    def with_group(
        self, group: Group, extents: tuple[Dim, Dim], facts: Facts, size: int, shared: bool = False
    ) -> "Needs | None":
        """These needs and a reduction's, or None if no tile of any size could hold it."""
        axes, shape = list(self.axes), [1, 1]
        for i, extent in enumerate(extents):
            literal = group.size[i].literal
            if not group.reduces(i):
                continue
            if group.size[i] == extent and not group.partial:
                if (bound := facts.upper_bound(extent)) is None:
                    return None
                axes[i] = replace(axes[i], covers=bound)
            elif group.size[i] != extent:
                if not literal:
                    return None
                if group.fills_tile(i, extent):
                    axes[i] = replace(axes[i], divides=math.gcd(axes[i].divides, literal))
                else:
                    axes[i] = replace(axes[i], multiple=math.lcm(axes[i].multiple, literal))
            shape[i] = 0 if group.fills_tile(i, extent) else literal or 1
        whole_rows = shape[1] == 0 and not group.partial
        reductions = (*self.reductions, Reduction(shape[0], shape[1], size, whole_rows, shared))
        one_cta = self.one_cta or (whole_rows and group.reduces(0))
        return replace(self, axes=tuple(axes), reductions=reductions, one_cta=one_cta)

    def exchanges_for(self, schedule: Schedule) -> list[Exchange]:
        width = schedule.tile_n // self.accumulators
        return [
            Exchange(
                (rows or schedule.tile_m, columns or width), size, whole and schedule.cluster_n > 1, shared
            )
            for rows, columns, size, whole, shared in self.reductions
        ]

    def shared_memory(self, schedule: Schedule, boxes: Sequence[Box] = (), vectors: int = 0) -> SharedMemory:
        layout, exchanges = schedule.layout(self.accumulators), self.exchanges_for(schedule)
        stage = stage_bytes(schedule, self.prologue)
        return SharedMemory(schedule, layout, list(boxes), vectors, exchanges, stage)

    def lines_up(self, width: int) -> bool:
        """Whether each accumulator can be this wide."""
        return not any(width % run and run % width for run in self.runs)

    def objection(self, schedule: Schedule, room: int = SHARED_BYTES) -> str | None:
        """Why a schedule's tile and cluster cannot serve in `room` bytes of shared memory, if they cannot."""
        width, spare = divmod(schedule.tile_n, self.accumulators)
        rows, columns = self.axes
        if spare or width % (16 * schedule.warps_across):
            return f"tile_n must be a multiple of {16 * schedule.warps_across * self.accumulators}"
        if not self.lines_up(width):
            runs = " and ".join(map(str, self.runs))
            return f"{width} columns of each part do not line up with runs of {runs}"
        if not rows.allows(schedule.tile_m) or (rows.covers is not None and schedule.cluster_m > 1):
            return "the reductions' groups do not fit the tile's rows"
        ctas = schedule.cluster_n if columns.covers is not None else 1
        if not columns.allows(width, ctas) or (ctas > 1 and (self.one_cta or schedule.cluster_m > 1)):
            return "the reductions' groups do not fit the tile's columns"
        if ctas > 1 and schedule.warps_across > 1:
            return "a cluster that shares rows needs tiles of at least 64 rows"
        if self.shared_memory(schedule).size > room:
            others = "shares of K" if schedule.split_k > 1 else "reductions"
            return f"{schedule.stages} stages and the {others} need more than {room} bytes"
        return None


def contraction_needs(matmuls: int, columns: Axis) -> Needs | None:
    """The needs of matmuls whose columns are split like this, unless a run's length is unknown."""
    stacked = bool(columns) and columns[0].source == PART
    runs = tuple(run.literal or 0 for _, run in factors.splits(columns)[stacked:])
    return Needs(matmuls * factors.part_count(columns), runs) if all(runs) else None


def group_of(op: tile.ReduceOp) -> Group:
    return Group(op.pair("group"), op.pair("step"), op.attr("partial"))


def needs_of(gemm: tile.GemmOp) -> Needs:
    matmuls, extents = gemm.all(tile.MatmulOp), (gemm.domain["m"], gemm.domain["n"])
    needs = contraction_needs(len(matmuls), matmuls[0].columns)
    for op in gemm.all(tile.ReduceOp):
        size = type_of(op.result).element.bits // 8
        needs = needs and needs.with_group(
            group_of(op), extents, gemm.facts, size, op.attr("level") == "block"
        )
    if needs is None:
        raise error(
            gemm, "a tile needs literal sizes or bounds for this kernel's runs of columns and its groups"
        )
    return replace(needs, prologue=prologue_of(gemm.prologues))
