"""The schedule of a GEMM on fgc's own SM100 mainloop."""

from dataclasses import dataclass

from .schedule import K_BYTES, MBARRIER_BYTES, Schedule

TILE_M = 128
"""The rows of a CTA's tile, one in each lane of tensor memory."""
TMEM_COLUMNS = 512
ATOM_ROWS, ATOM_SCALES, ATOM_BYTES, ATOM_COLUMNS = 128, 4, 512, 4
"""An atom of block scales, as in `to_blocked`: its shape, and its size in shared and in tensor memory."""
_MOST_ATOMS_ALONG_K = 4
"""In a k-tile, as for NVFP4."""
_MOST_ACCUMULATOR_STAGES = 4
COPYING_REGISTERS = 88, 208
"""Those of a mainloop's thread and of an epilogue's, where two warps copy scales or gather."""


@dataclass(frozen=True)
class Sm100Schedule(Schedule):
    """With `cluster_m = 2`, a CTA pair shares each MMA of 256 rows, and each CTA holds half of B.

    `staged_scales` gives each stage room for the scales that the tensor cores read.
    """

    mainloop: str = "tcgen05"

    @property
    def b_splits(self) -> int:
        return self.cluster_m

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n // self.b_splits) * K_BYTES

    @property
    def atoms_across(self) -> int:
        """Of A's scales and of B's, for four scales along K. Both CTAs of a pair need all of B's."""
        return (1 + -(-self.tile_n // ATOM_ROWS)) * self.staged_scales

    @property
    def stage_scale_bytes(self) -> int:
        return self.atoms_across * _MOST_ATOMS_ALONG_K * ATOM_BYTES

    @property
    def accumulator_stages(self) -> int:
        """They start at column 0 of tensor memory, and any scales follow them."""
        room = TMEM_COLUMNS - self.atoms_across * _MOST_ATOMS_ALONG_K * ATOM_COLUMNS
        return min(room // self.tile_n, _MOST_ACCUMULATOR_STAGES)

    @property
    def tensor_memory_bytes(self) -> int:
        return (2 * self.accumulator_stages + 1) * MBARRIER_BYTES

    @property
    def registers(self) -> tuple[int, int]:
        return COPYING_REGISTERS if self.staged_scales else (40, 232)
