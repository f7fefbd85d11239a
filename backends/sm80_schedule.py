"""The schedule of a GEMM on the SM80 multistage mainloop."""

from dataclasses import dataclass

from .layout import AccumulatorLayout, mma_sync
from .schedule import Schedule

MOST_REGISTERS = 255


@dataclass(frozen=True)
class Sm80Schedule(Schedule):
    """A grid of warps shares each tile, and all of them load. A k-tile has `stage_depth` bytes of K."""

    mainloop: str = "mma_sync"
    warps_m: int = 2
    warps_n: int = 2
    stage_depth: int = 128

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def accumulator_registers(self) -> int:
        return self.tile_m * self.tile_n // self.threads

    @property
    def registers(self) -> tuple[int, int]:
        return MOST_REGISTERS, MOST_REGISTERS

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.stage_depth

    @property
    def prologue_depths(self) -> tuple[int, ...]:
        return (self.stage_depth,)

    @property
    def warps_across(self) -> int:
        return self.warps_n

    def layout(self, accumulators: int = 1) -> AccumulatorLayout:
        return mma_sync(self.tile_m, self.tile_n // accumulators, self.warps_m, self.warps_n)

    def segmented_layout(self, segments: int) -> AccumulatorLayout:
        """Where the tensor cores leave the whole tile. Each warp has its share of each of B's segments."""
        return mma_sync(self.tile_m, self.tile_n, self.warps_m, self.warps_n, segments)
