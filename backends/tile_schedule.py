"""The schedule of a tile kernel, which is the epilogue of a GEMM with nothing to multiply."""

from dataclasses import dataclass

from .layout import AccumulatorLayout, Axis, Digit
from .schedule import Schedule

BLOCK = 8
"""The rows, and the columns, that a thread holds."""
_LAYOUT = AccumulatorLayout(
    Axis((Digit("register", BLOCK, BLOCK), Digit("lane", 4, 8), Digit("warp", 4, 2))),
    Axis((Digit("register", BLOCK, 1), Digit("lane", 8, 1), Digit("warp", 2, 1))),
)
"""A warp has 32 rows of 64 columns. Even in 8 bits, it then moves whole sectors along either axis."""


@dataclass(frozen=True)
class TileSchedule(Schedule):
    """There is only this one. Tiles that run together make a square, so that both axes move in long runs."""

    tile_m: int = _LAYOUT.rows.extent
    tile_n: int = _LAYOUT.columns.extent
    pingpong: bool = False
    raster_swizzle: int = 16
    mainloop: str = "none"

    @property
    def warps(self) -> int:
        return _LAYOUT.count("warp")

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def stage_bytes(self) -> int:
        return 0

    def layout(self, accumulators: int = 1) -> AccumulatorLayout:
        return _LAYOUT
