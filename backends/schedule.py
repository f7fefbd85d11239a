"""The schedule of a Hopper GEMM, and the shared memory that it takes."""

import math
from dataclasses import dataclass

from .layout import AccumulatorLayout, mma_sync, wgmma

SHARED_BYTES = 227 * 1024
K_BYTES = 128
"""The depth of a pipeline stage along K: one swizzled row."""
BOX_ROWS = 16
"""The rows that one warp holds together, and moves with one TMA instruction."""
TURN_SLOTS = 2
"""How many tiles a dynamic schedule hands out ahead."""
_GATHERED_BYTES = 32 * 1024


@dataclass(frozen=True)
class Schedule:
    """How a GEMM is tiled. `tile_n` counts the columns of all its accumulators together.

    With `swap`, the tensor cores compute the transposed tile, so that it may have fewer than 64 rows.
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
    panel: int = 8
    split_k: int = 1
    swap: bool = False
    order: str = "rows"
    dynamic: bool = False
    mainloop: str = "wgmma"

    @property
    def teams(self) -> int:
        """How many tiles a block works on at once. The warpgroups of a team share a tile."""
        return 2 if self.pingpong else 1

    @property
    def team_warpgroups(self) -> int:
        return 1 if self.pingpong or self.swap else {64: 1, 192: 3}.get(self.tile_m, 2)

    @property
    def warps(self) -> int:
        """The warps that compute."""
        return 4 * self.teams * self.team_warpgroups

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def sharers(self) -> int:
        """The blocks that load operands for each other."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        return self.sharers * self.split_k

    @property
    def fan_in(self) -> int:
        """How many blocks send their shares of K to one. Large tiles pass along a chain, to save room."""
        others = self.split_k - 1
        gathered = others * self.teams * self.tile_m * self.tile_n * 4
        return others if self.swap and gathered <= _GATHERED_BYTES else 1

    @property
    def product(self) -> tuple[int, int]:
        """The rows and columns that the tensor cores see."""
        return (self.tile_n, self.tile_m) if self.swap else (self.tile_m, self.tile_n)

    @property
    def accumulator_registers(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.team_warpgroups)

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a loading thread and of a computing one."""
        if self.warps == 12:
            return 32, 160
        return (24, 240) if self.accumulator_registers > 128 else (40, 232)

    def budget(self, grouped: bool) -> tuple[int, int]:
        """`registers`, or with groups what remains once the loading warp has enough to search them."""
        return (40, 232) if grouped and self.warps <= 8 else self.registers

    @property
    def promoted_columns(self) -> int:
        """The columns of a piece, 64 rows high, that is multiplied apart and then added."""
        spare, whole = self.registers[1] - self.accumulator_registers - 40, self.product[1]
        return max(w for w in range(16, whole + 1, 8) if whole % w == 0 and w <= max(2 * spare, 32))

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * K_BYTES

    @property
    def warps_across(self) -> int:
        """How many warps share a row in the epilogue."""
        return max(4 * BOX_ROWS // self.tile_m, 1)

    @property
    def product_layout(self) -> AccumulatorLayout:
        """Where the tensor cores leave the whole tile."""
        layout = wgmma(*self.product, self.team_warpgroups)
        return layout.swapped() if self.swap else layout

    def layout(self, accumulators: int = 1) -> AccumulatorLayout:
        """How the epilogue holds one accumulator, when this many lie side by side."""
        width = self.tile_n // accumulators
        if self.warps_across > 1:
            return mma_sync(self.tile_m, width, 4 // self.warps_across, self.warps_across)
        return wgmma(self.tile_m, width, self.team_warpgroups)

    @property
    def transposed_pitch(self) -> int:
        """The bytes in a row of the table through which a swapped tile reaches the epilogue."""
        return 4 * (self.tile_n + 4)  # the surplus spreads a warp's rows over the banks


@dataclass(frozen=True)
class Box:
    """A full-size input or output that moves through shared memory, `bits` to a column."""

    bits: int
    written: bool

    def row_bytes(self, schedule: Schedule) -> int:
        return schedule.epilogue_n * self.bits // 8

    def swizzle(self, schedule: Schedule) -> int:
        """The bytes in a row of one TMA box. A wider row takes several boxes."""
        return math.gcd(self.row_bytes(schedule), 128)

    def slots(self, schedule: Schedule) -> int:
        return schedule.output_stages if self.written else schedule.input_stages

    def warp_bytes(self, schedule: Schedule) -> int:
        return self.slots(schedule) * BOX_ROWS * self.row_bytes(schedule)


@dataclass(frozen=True)
class Exchange:
    """A reduction, by what decides the shared memory through which its threads meet."""

    group: tuple[int, int]
    value_bytes: int
    cluster: bool = False

    def team_bytes(self, schedule: Schedule, layout: AccumulatorLayout) -> int:
        if self.cluster:
            return 2 * schedule.cluster_n * schedule.tile_m * self.value_bytes
        if layout.level(self.group) != "block":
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
    ) -> None:
        self.size = 0
        warps, teams = schedule.warps, schedule.teams
        self.stages = self._take(schedule.stages * schedule.stage_bytes, 1024)
        self.boxes = [self._take(warps * box.warp_bytes(schedule), 1024) for box in boxes]
        self.vectors = [self._take(teams * layout.columns.extent * 4) for _ in range(vectors)]
        self.exchanges = [self._take(teams * each.team_bytes(schedule, layout)) for each in exchanges]
        self.full = self._take(8 * schedule.stages)
        self.empty = self._take(8 * schedule.stages)
        self.box_barriers = [self._take(0 if b.written else 8 * warps * b.slots(schedule)) for b in boxes]
        self.exchange_barriers = [self._take(16 * warps if each.cluster else 0) for each in exchanges]
        relayed = warps * (schedule.split_k > 1)
        self.relay = self._take(relayed * schedule.fan_in * 128 * schedule.accumulator_registers)
        self.relay_barriers = self._take(16 * relayed)
        self.transposed = self._take(schedule.swap * teams * schedule.tile_m * schedule.transposed_pitch)
        self.turns = self._take(schedule.dynamic * TURN_SLOTS * 24)

    def _take(self, size: int, alignment: int = 16) -> int:
        start = -(-self.size // alignment) * alignment
        self.size = start + size
        return start
