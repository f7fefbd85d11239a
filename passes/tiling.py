"""Which tiles can hold a GEMM's contraction and reductions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..backends.schedule import SHARED_BYTES, Exchange, Schedule, SharedMemory
from ..dialects import factors, tile
from ..dialects.diagnostics import error
from ..dialects.dims import Dim, Facts
from ..dialects.factors import PART, Axis
from ..dialects.types import type_of

WIDEST = {
    (128, True): 208,
    (128, False): 256,
    (256, False): 208,
    (192, True): 128,
    (192, False): 192,
    (64, True): 256,
    (64, False): 256,
}
"""For each (tile_m, pingpong), the largest tile_n whose accumulator fits the registers."""

_LARGEST_TILE = 256
_ROW_CLUSTERS = (2, 4, 8)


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

    def allows(self, extent: int, blocks: int = 1) -> bool:
        fits = extent % self.multiple == 0 and self.divides % extent == 0
        return fits and extent * blocks >= (self.covers or 0)


@dataclass(frozen=True)
class Needs:
    """What a program asks of its tiles.

    `runs` are the lengths of the runs of columns between which a contraction's parts alternate.
    `exchanges` gives each reduction's group, with 0 for the tile's extent, and its bytes a value.
    """

    accumulators: int = 1
    runs: tuple[int, ...] = ()
    axes: tuple[AxisNeeds, ...] = (AxisNeeds(), AxisNeeds())
    exchanges: tuple[tuple[int, int, int, bool], ...] = ()
    one_block: bool = False

    def with_group(self, group: Group, extents: tuple[Dim, Dim], facts: Facts, size: int) -> "Needs | None":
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
        exchanges = (*self.exchanges, (shape[0], shape[1], size, whole_rows))
        one_block = self.one_block or (whole_rows and group.reduces(0))
        return replace(self, axes=tuple(axes), exchanges=exchanges, one_block=one_block)

    def exchanges_for(self, schedule: Schedule) -> list[Exchange]:
        width = schedule.tile_n // self.accumulators
        return [
            Exchange((rows or schedule.tile_m, columns or width), size, whole and schedule.cluster_n > 1)
            for rows, columns, size, whole in self.exchanges
        ]

    def objection(self, schedule: Schedule, room: int = SHARED_BYTES) -> str | None:
        """Why a schedule's tile and cluster cannot serve in `room` bytes of shared memory, if they cannot."""
        width, spare = divmod(schedule.tile_n, self.accumulators)
        rows, columns = self.axes
        if spare or width % (16 * schedule.warps_across):
            return f"tile_n must be a multiple of {16 * schedule.warps_across * self.accumulators}"
        for run in self.runs:
            if width % run and run % width:
                return f"{width} columns of each part do not line up with runs of {run}"
        if not rows.allows(schedule.tile_m) or (rows.covers is not None and schedule.cluster_m > 1):
            return "the reductions' groups do not fit the tile's rows"
        blocks = schedule.cluster_n if columns.covers is not None else 1
        if not columns.allows(width, blocks) or (blocks > 1 and (self.one_block or schedule.cluster_m > 1)):
            return "the reductions' groups do not fit the tile's columns"
        if blocks > 1 and schedule.warps_across > 1:
            return "a cluster that shares rows needs tiles of at least 64 rows"
        layout = schedule.layout(self.accumulators)
        if SharedMemory(schedule, layout, [], 0, self.exchanges_for(schedule)).size > room:
            others = "shares of K" if schedule.split_k > 1 else "reductions"
            return f"{schedule.stages} stages and the {others} need more than {room} bytes"
        return None


def _tilings(needs: Needs) -> Iterator[Schedule]:
    for (tile_m, pingpong), widest in WIDEST.items():
        for tile_n in range(widest, 0, -16):
            for blocks in (1, *_ROW_CLUSTERS) if needs.axes[1].covers else (1,):
                if needs.objection(schedule := Schedule(tile_m, tile_n, pingpong, 1, blocks)) is None:
                    yield schedule
                    break


@lru_cache(maxsize=1024)
def tilings(needs: Needs) -> tuple[Schedule, ...]:
    """Every tile that serves, each with the smallest cluster that it needs."""
    return tuple(_tilings(needs))


@lru_cache(maxsize=1024)
def fits(needs: Needs) -> bool:
    return any(_tilings(needs))


def contraction_needs(matmuls: int, columns: Axis) -> Needs | None:
    """The needs of products whose columns are split like this, unless a run's length is unknown."""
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
        needs = needs and needs.with_group(group_of(op), extents, gemm.facts, size)
    if needs is None or not fits(needs):
        raise error(gemm, "no tile holds this kernel's contraction and reductions")
    return needs
