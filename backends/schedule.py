"""The schedule of an SM90 GEMM, and the shared memory that it takes."""

import math
from dataclasses import dataclass

from .layout import AccumulatorLayout, mma_sync, wgmma

SHARED_BYTES = 227 * 1024
K_BYTES = 128
"""The bytes of K in a k-tile, which is what a stage of the operand pipeline holds: one swizzled row."""
BOX_ROWS = 16
"""The rows that one warp holds together, and moves with one TMA instruction."""
POOLED_ROWS = 4 * BOX_ROWS
"""Those that a warpgroup holds together."""
SECTOR_BYTES = 32
SCALE_BYTES = 4
CHUNK_COLUMNS = 128
"""How many columns wait together for their reductions down the tile, so that a wider tile does not spill."""
PRODUCER_THREADS = 128
TILE_QUEUE_STAGES = 2
"""How many tiles the dynamic tile scheduler hands out ahead."""
MBARRIER_BYTES = 8
TILE_QUEUE_STAGE_BYTES = 8 + 2 * MBARRIER_BYTES
"""Two 32-bit work indices, then the stage's full and empty barriers."""
_FAN_IN_BYTES = 32 * 1024
"""The most shared memory that a CTA spends on taking all the other split-K partial sums at once."""


@dataclass(frozen=True)
class Schedule:
    """How a GEMM is tiled. `tile_n` counts the columns of all its accumulators together.

    With `swap`, the tensor cores compute the transposed tile, so that its rows need not be a multiple of 64.
    `split_k` CTAs of a cluster share every tile's K. With `stream_k`, the clusters share the last wave's.
    With `staged_scales`, f32 block scales go through shared memory beside the operands.
    `mainloop` names their instruction: "wgmma", "mma_sync" or "tcgen05".
    """

    tile_m: int
    tile_n: int
    pingpong: bool
    cluster_m: int = 1
    cluster_n: int = 1
    stages: int = 2
    epilogue_n: int = 16
    input_stages: int = 1
    output_stages: int = 1
    raster_swizzle: int = 8
    split_k: int = 1
    swap: bool = False
    raster_order: str = "rows"
    dynamic: bool = False
    stream_k: bool = False
    staged_scales: bool = False
    mainloop: str = "wgmma"

    @property
    def consumer_groups(self) -> int:
        """How many tiles a CTA works on at once. The consumer warpgroups of a group share a tile."""
        return 2 if self.pingpong else 1

    @property
    def tile_warpgroups(self) -> int:
        """The warpgroups in a consumer group."""
        if self.swap:
            return {192: 3}.get(self.tile_n, 2) if self.transposes_in_registers else 1
        return 1 if self.pingpong else {64: 1, 192: 3}.get(self.tile_m, 2)

    @property
    def transposes_in_registers(self) -> bool:
        """One warpgroup takes a swapped tile of 16, 32 or 64 rows to the epilogue through shared memory.

        In any other, each warp keeps its 16 columns, and transposes them in place.
        """
        return self.swap and 64 % self.tile_m > 0

    @property
    def warps(self) -> int:
        """The consumer warps. The producer warpgroup comes on top of them."""
        return 4 * self.consumer_groups * self.tile_warpgroups

    @property
    def helpers(self) -> int:
        """The warpgroups that only multiply, and hand their accumulators to the consumers."""
        return 0

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 4 * self.helpers) + PRODUCER_THREADS

    @property
    def multicast_ctas(self) -> int:
        """The CTAs that load operands for each other."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        """The CTAs in a cluster."""
        return self.multicast_ctas * self.split_k

    @property
    def fan_in(self) -> int:
        """How many CTAs send their split-K partial sums to one. Large tiles form a chain, to save room."""
        others = self.split_k - 1
        received = others * self.consumer_groups * self.tile_m * self.tile_n * 4
        return others if self.swap and received <= _FAN_IN_BYTES else 1

    @property
    def mma_shape(self) -> tuple[int, int]:
        """The rows and columns that the tensor cores see."""
        return (self.tile_n, self.tile_m) if self.swap else (self.tile_m, self.tile_n)

    @property
    def accumulator_registers(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.tile_warpgroups)

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a producer thread and of a consumer thread."""
        if self.warps == 12:
            return 32, 160
        return (24, 240) if self.accumulator_registers > 128 else (40, 232)

    def budget(self, grouped: bool) -> tuple[int, int]:
        """`registers`, or what remains once the producer warps have enough to find groups or scales."""
        return (40, 232) if (grouped or self.staged_scales) and self.warps <= 8 else self.registers

    def gathering_budget(self, promotes: bool) -> tuple[int, int]:
        """The same where the producer warps hold the positions of a gather, with what the consumers spare."""
        if self.warps > 8 and self.swap and self.accumulator_registers <= 32:
            return (80, 144) if self.accumulator_registers <= 8 else (56, 152)
        if promotes or self.warps > 8 or self.accumulator_registers > 192:
            return self.budget(grouped=True)
        return (72, 216) if self.accumulator_registers <= 128 else (56, 224)

    @property
    def promoted_columns(self) -> int:
        """With fp8 promotion, the columns of each 64-row MMA whose result is added to the accumulators."""
        spare, whole = self.budget(grouped=False)[1] - self.accumulator_registers - 40, self.mma_shape[1]
        return max(w for w in range(16, whole + 1, 8) if whole % w == 0 and w <= max(2 * spare, 32))

    @property
    def b_splits(self) -> int:
        """Between how many CTAs a tile's B is divided, where their tensor cores work together."""
        return 1

    @property
    def tensor_memory_bytes(self) -> int:
        """The shared memory that accumulators in tensor memory need: their barriers, and their address."""
        return 0

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * K_BYTES

    @property
    def prologue_depths(self) -> tuple[int, ...]:
        """The bytes of K that a stage may hold where an operand has a prologue, the most first."""
        return 4 * K_BYTES, 2 * K_BYTES, K_BYTES

    def shortens_a(self, k_major: bool, grouped: bool, maps_boxes: bool = False) -> bool:
        """Whether the box of an A with fewer than `tile_m` rows has only those, so that TMA fills none.

        With groups that pays only where TMA is also busy with the short lines of a prologue's boxes.
        """
        return k_major and (maps_boxes or not grouped) and self.cluster_n == 1

    @property
    def stage_scale_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * SCALE_BYTES * self.staged_scales

    @property
    def scale_warps(self) -> int:
        return 2 * self.staged_scales

    @property
    def warps_across(self) -> int:
        """How many warps share a row in the epilogue."""
        return self.warps if self.transposes_in_registers else max(4 * BOX_ROWS // self.tile_m, 1)

    @property
    def mma_layout(self) -> AccumulatorLayout:
        """Where the tensor cores leave the whole tile."""
        layout = wgmma(*self.mma_shape, self.tile_warpgroups)
        return layout.swapped() if self.swap else layout

    def layout(self, accumulators: int = 1) -> AccumulatorLayout:
        """How the epilogue holds one accumulator, when this many lie side by side."""
        width = self.tile_n // accumulators
        if self.warps_across > 1:
            return mma_sync(self.tile_m, width, max(4 // self.warps_across, 1), self.warps_across)
        return wgmma(self.tile_m, width, self.tile_warpgroups)

    @property
    def transposed_rows(self) -> int:
        """The rows in the table through which a swapped tile reaches the epilogue, if it has one."""
        return self.tile_m * (self.swap and not self.transposes_in_registers)

    @property
    def transposed_pitch(self) -> int:
        """The bytes in a row of that table."""
        return 4 * (self.tile_n + 4)  # the surplus spreads a warp's rows over the banks


@dataclass(frozen=True)
class Box:
    """A full-size input or output that moves through an epilogue pipeline, `bits` to a column."""

    bits: int
    written: bool

    def row_bytes(self, schedule: Schedule) -> int:
        return schedule.epilogue_n * self.bits // 8

    def swizzle(self, schedule: Schedule) -> int:
        """The bytes in a row of one TMA box. A wider row takes several boxes."""
        return math.gcd(self.row_bytes(schedule), 128)

    def stages(self, schedule: Schedule) -> int:
        return schedule.output_stages if self.written else schedule.input_stages

    def warp_bytes(self, schedule: Schedule) -> int:
        """The size of one warp's epilogue pipeline."""
        return self.stages(schedule) * BOX_ROWS * self.row_bytes(schedule)


@dataclass(frozen=True)
class Exchange:
    """A reduction, by what decides the shared memory through which its threads meet.

    With `shared`, they meet there even if registers and shuffles would do.
    """

    group: tuple[int, int]
    value_bytes: int
    cluster: bool = False
    shared: bool = False

    def tile_bytes(self, schedule: Schedule, layout: AccumulatorLayout) -> int:
        if self.cluster:
            return 2 * schedule.cluster_n * schedule.tile_m * self.value_bytes
        if not self.shared and layout.level(self.group) != "block":
            return 0
        return math.prod(layout.cells(self.group)) * self.value_bytes


class SharedMemory:
    """The offsets of everything that a kernel keeps in shared memory, and their total."""

    def __init__(
        self,
        schedule: Schedule,
        layout: AccumulatorLayout,
        boxes: list[Box],
        vectors: int,
        exchanges: list[Exchange],
        stage_bytes: int,
    ) -> None:
        self.size = 0
        warps, groups = schedule.warps, schedule.consumer_groups
        self.stage_bytes = stage_bytes
        self.stages = self._take(schedule.stages * stage_bytes, 1024)
        self.boxes = [self._take(warps * box.warp_bytes(schedule), 1024) for box in boxes]
        self.scales = self._take(schedule.stages * schedule.stage_scale_bytes)
        self.vectors = [self._take(groups * layout.columns.extent * 4) for _ in range(vectors)]
        self.exchanges = [self._take(groups * each.tile_bytes(schedule, layout)) for each in exchanges]
        self.full = self._take(MBARRIER_BYTES * schedule.stages)
        self.empty = self._take(MBARRIER_BYTES * schedule.stages)
        self.box_barriers = [
            self._take(0 if box.written else MBARRIER_BYTES * warps * box.stages(schedule)) for box in boxes
        ]
        self.exchange_barriers = [
            self._take(2 * MBARRIER_BYTES * warps if each.cluster else 0) for each in exchanges
        ]
        receivers = warps * (schedule.split_k > 1)
        self.split_k = self._take(receivers * schedule.fan_in * 128 * schedule.accumulator_registers)
        self.split_k_barriers = self._take(2 * MBARRIER_BYTES * receivers)
        self.transposed = self._take(groups * schedule.transposed_rows * schedule.transposed_pitch)
        self.tile_queue = self._take(schedule.dynamic * TILE_QUEUE_STAGES * TILE_QUEUE_STAGE_BYTES)
        self.tensor_memory = self._take(schedule.tensor_memory_bytes)

    def _take(self, size: int, alignment: int = 16) -> int:
        start = -(-self.size // alignment) * alignment
        self.size = start + size
        return start
