"""How A, or a segment of B, lies in a stage of the SM80 mainloop, and how a warp reads it."""

import math
from dataclasses import dataclass
from typing import Any

from ..core import ptx
from ..core.dsl import Value
from ..core.ptx import MMA_K_BYTES, VECTOR_BYTES
from ..core.swizzle import swizzled


@dataclass(frozen=True)
class Segment:
    """`width` rows of A or columns of B, by `tile_k` elements of K, `start` bytes into a stage.

    K-major, it has a line for each row. Otherwise it is a series of strips, each with a line for each k.
    The 16-byte chunks of a line are swizzled, so that any 8 lines in a row cover all the banks.
    """

    start: int
    width: int
    tile_k: int
    element_bytes: int
    k_major: bool
    warps: int  # that divide its rows among them

    @property
    def share(self) -> int:
        """The rows of one warp."""
        return self.width // self.warps

    @property
    def strip(self) -> int:
        return self.width if self.k_major else math.gcd(self.share, 64)

    @property
    def line_bytes(self) -> int:
        return self.element_bytes * (self.tile_k if self.k_major else self.strip)

    def offset(self, row: Any, k: Any) -> Any:
        """Where an element lies in the segment. Moving by 8 lines, or by a strip, only adds to it."""
        if self.k_major:
            plain = row * self.line_bytes + k * self.element_bytes
        else:
            line = row // self.strip * self.tile_k + k
            plain = line * self.line_bytes + row % self.strip * self.element_bytes
        return swizzled(plain, self.line_bytes)

    def lane_offset(self, warp: Value, lane: Value, rows_first: bool) -> Value:
        """Where a lane points `ldmatrix`, for the first 16 rows of a warp's share and 32 bytes of K.

        A's four matrices go down the rows first, and B's along K.
        """
        fast, slow = lane // 8 % 2, lane // 16  # which of the four 8x8 matrices the lane points into
        down, deep = (fast, slow) if rows_first else (slow, fast)
        row, k = warp * self.share + down * 8, deep * (VECTOR_BYTES // self.element_bytes)
        return self.offset(row + lane % 8, k) if self.k_major else self.offset(row, k + lane % 8)

    def fragments(self, stage: Value, lane_offset: Value, k_block: int) -> list[Value]:
        """Four registers for each 16 rows of a warp's share, from one k-block."""
        words = []
        for row in range(0, self.share, 16):
            lines, within = divmod(
                self.offset(row, k_block * MMA_K_BYTES // self.element_bytes), self.line_bytes
            )
            address = stage + (lane_offset ^ within) + (self.start + lines * self.line_bytes)
            words += ptx.load_matrices(address, transposed=not self.k_major)
        return words
