"""The operand pipeline of the SM90 and SM100 mainloops, and how A and B lie in its stages."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from ...schedule import K_BYTES, PRODUCER_THREADS, Schedule
from ..core import ptx
from ..core.dsl import Value, as_value, constant, loop, when
from ..core.pipeline import AnyState, Pipeline, PipelineState
from ..core.ptx import MMA_K_BYTES, VECTOR_BYTES
from ..core.tile import ConsumerGroup
from .tile_grids import WorkTile

DESCRIPTOR_SHIFT = 4
"""A `wgmma` descriptor counts addresses and offsets in units of 16 bytes."""
_DESCRIPTOR_ADDRESS_MASK = 0x3FFFF
"""The bits of a shared-memory address that a descriptor holds."""
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
"""A descriptor's code for each swizzle, by the bytes in a line."""
_SWIZZLE_LINES = 8
"""After how many lines a swizzle repeats."""


def descriptor_address(address: Value) -> Value:
    return (address & _DESCRIPTOR_ADDRESS_MASK) >> DESCRIPTOR_SHIFT


class TmaBox(NamedTuple):
    """Where a box starts within a segment of a k-tile: along K, along the rows, and in the stage."""

    k: Value | int
    row: Value | int
    byte: Value | int


@dataclass(frozen=True)
class OperandTile:
    """One operand's part of a stage: `segments` runs of `width` rows of A or columns of B.

    K-major, it is one swizzled 128-byte line for each row. Otherwise it is a series of strips, each
    `strip` rows wide with one line for each k. `multicast_ctas` CTAs need it, and each loads a slice for all.
    """

    width: int
    segments: int
    k_major: bool
    multicast_ctas: int
    tile_k: int

    @property
    def strip(self) -> int:
        return self.width if self.k_major else math.gcd(self.width, 64)

    @property
    def line_bytes(self) -> int:
        return K_BYTES if self.k_major else 2 * self.strip  # only 16-bit types can be MN-major

    def boxes(self, rank: Value | int) -> list[TmaBox]:
        """The boxes of a segment that the CTA of this rank among the `multicast_ctas` loads."""
        lines = self.width if self.k_major else self.tile_k
        line = rank * (lines // self.multicast_ctas)
        if self.k_major:
            return [TmaBox(0, line, line * K_BYTES)]
        starts = range(0, self.width, self.strip)
        return [TmaBox(line, row, row * K_BYTES + line * self.line_bytes) for row in starts]

    def descriptor(self, address: Value, row: int, k_block: int) -> Value:
        """The `wgmma` descriptor of one instruction's share of K. `address` is in descriptor units."""
        k_block_bytes = MMA_K_BYTES if self.k_major else MMA_K_BYTES // 2 * self.line_bytes
        start = (row * K_BYTES + k_block * k_block_bytes) >> DESCRIPTOR_SHIFT
        leading_offset = (VECTOR_BYTES if self.k_major else self.strip * K_BYTES) >> DESCRIPTOR_SHIFT
        stride_offset = (_SWIZZLE_LINES * self.line_bytes) >> DESCRIPTOR_SHIFT
        low = address + (start | leading_offset << 16)
        high = stride_offset | _SWIZZLE_MODES[self.line_bytes] << 30
        return ptx.join(low, constant(high, "i32"))

    def clear_outside(self, address: Value, low: Value, high: Value, consumers: ConsumerGroup) -> None:
        """Zeroes all but the k-tile's k from `low` up to `high`. Each thread takes a vector at a time."""
        element_bytes = K_BYTES // self.tile_k

        def clear_line(offset: Value) -> None:
            k = offset % (self.strip * K_BYTES) // self.line_bytes
            ptx.store_shared(address + offset, VECTOR_BYTES, [as_value(0)] * 4, (k < low) | (k + 1 > high))

        def clear_bytes(offset: Value) -> None:
            unswizzled = ((offset >> 4) ^ (offset >> 7)) & 7  # the vector's number along K
            first = unswizzled * VECTOR_BYTES
            words = ptx.load_shared(address + offset, VECTOR_BYTES)
            for i, word in enumerate(words):
                under_low, under_high = (
                    ptx.low_bytes(k * element_bytes - first - 4 * i) for k in (low, high)
                )
                words[i] = word & under_high & (under_low ^ -1)
            ptx.store_shared(address + offset, VECTOR_BYTES, words)

        first = (consumers.warp * ptx.WARP_THREADS + consumers.lane) * VECTOR_BYTES
        stop = as_value(self.width * self.segments * K_BYTES)
        loop(first, stop, consumers.threads * VECTOR_BYTES, clear_bytes if self.k_major else clear_line)


class ResidueShift(NamedTuple):
    """How many rows early a tile's A is loaded, and the row of the stage where its own rows then start."""

    early_rows: Value | int
    first_row: Value | int


@dataclass(frozen=True)
class OperandStages:
    """What the producer and the consumers share. A stage holds one k-tile of A, and then one of B.

    If the operand on the side `computed` has a prologue, a stage holds `parts` k-tiles of the other, and then
    the prologue's inputs.

    - Full barriers: the CTA's producer thread arrives, and expects the whole stage's bytes, some of which
      other CTAs multicast. The consumer group that has the tile waits.
    - Empty barriers: each warp of that consumer group arrives, in every CTA that loaded part of the stage.
      The producer waits.
    """

    schedule: Schedule
    a: OperandTile
    b: OperandTile
    start: Value  # the address of stage 0
    scales_start: Value  # the same for the tables of staged scales
    pipeline: Pipeline
    shortens_a: bool
    shifts_residue: bool
    gathers: bool
    stage_bytes: int
    computed: str | None
    parts: int
    box_bytes: Value | int = 0  # of a prologue's inputs, which TMA loads beside the other operand

    @property
    def tile_k(self) -> int:
        return self.a.tile_k

    def first_row(self, side: str) -> int:
        return self.schedule.tile_m if side == "b" and not self.computed else 0

    @property
    def part_bytes(self) -> int:
        s = self.schedule
        return (s.tile_m * (self.computed != "a") + s.tile_n * (self.computed != "b")) * K_BYTES

    @property
    def copying_warps(self) -> int:
        """With a prologue, how many of the producer's warps fill each stage."""
        return ptx.WARPGROUP_WARPS if self.gathers else 1

    def initialise(self) -> None:
        """One thread calls this."""
        s = self.schedule
        receiving_ctas = s.cluster_m + s.cluster_n - 1  # this CTA's row and column of the cluster
        warps = ptx.WARPGROUP_WARPS * (s.tile_warpgroups + s.helpers)
        consumers = warps * receiving_ctas
        copying_threads = PRODUCER_THREADS if self.gathers else s.scale_warps * ptx.WARP_THREADS
        if self.computed:
            copying_threads = self.copying_warps * ptx.WARP_THREADS
            consumers = warps * ptx.WARP_THREADS + consumers * (s.multicast_ctas > 1)
        self.pipeline.initialise(consumers, producers=1 + copying_threads)

    def address(self, state: PipelineState) -> Value:
        return self.start + state.stage * self.stage_bytes

    def loaded_bytes(self, rows: Value, gathered: Container[str]) -> Value | int:
        """Those that TMA brings to a stage, when A has this many rows."""
        s = self.schedule
        of_a = rows.binary("minui", s.tile_m).binary("maxui", 1) if self.shortens_a else s.tile_m
        a, b = (self.by_tma(side, gathered) for side in "ab")
        lines = (of_a if a else 0) + (s.tile_n // s.b_splits if b else 0)
        return lines * (K_BYTES * self.parts) + self.box_bytes

    def by_tma(self, side: str, gathered: Container[str]) -> bool:
        return side not in gathered and side != self.computed

    def clear_other_groups(
        self,
        work: WorkTile,
        k_tile: Value | int,
        state: PipelineState,
        warps: ConsumerGroup,
        sync: Callable[[], None],
    ) -> None:
        """With groups along K, these warps zero whatever in a full stage belongs to another group."""
        if work.k_group_start is None:
            return
        k = work.k_offset + k_tile * self.tile_k
        low = (work.k_group_start - k).binary("maxsi", 0)
        high = (work.extents["k"] - k).binary("maxsi", 0).binary("minsi", self.tile_k)
        with when((low > 0) | (high < self.tile_k)):
            stage = self.address(state)
            self.a.clear_outside(stage, low, high, warps)
            self.b.clear_outside(stage + self.schedule.tile_m * K_BYTES, low, high, warps)
            ptx.fence_for_tma()  # the tensor cores read through the same proxy as TMA
            sync()  # every warp has cleared its share before any multiplies

    def scales_address(self, state: AnyState) -> Value:
        return self.scales_start + state.stage * self.schedule.stage_scale_bytes

    def residue_shift(self, work: WorkTile, rows: Value) -> ResidueShift:
        """Moves the box of a tile that passes A's last row back, so that it ends with the tensor's `rows`.

        TMA takes longer to fill rows with zeros than to load them. The tensor cores start further down the
        stage and run on into B, for rows that do not count, so the shift is at most B's `tile_n` rows.
        """
        if not self.shifts_residue:
            return ResidueShift(0, 0)
        s, top = self.schedule, work.origin["m"]
        overhang = (top + s.tile_m - rows).binary("maxsi", 0)
        all_outside = overhang > s.tile_m - 1  # as a cluster's last tile may be; any rows will do for it
        early = all_outside.select(overhang, overhang.binary("minsi", s.tile_n)).binary("minsi", top)
        early = early // _SWIZZLE_LINES * _SWIZZLE_LINES
        return ResidueShift(early, all_outside.select(0, early))
