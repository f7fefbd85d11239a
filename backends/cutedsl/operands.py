"""How A and B lie in a stage of the mainloop's pipeline."""

import math
from dataclasses import dataclass

from ..schedule import K_BYTES
from . import ptx
from .dsl import Value, as_value, constant, loop
from .tile import Team

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Operand:
    """One side's share of a pipeline stage: `segments` runs of `width` rows of A or columns of B.

    K-major, it is one swizzled 128-byte line for each row. Otherwise it is a series of strips, each
    `strip` rows wide with one line for each k. The blocks that share it each load a slice for all.
    """

    width: int
    segments: int
    k_major: bool
    sharers: int
    depth: int

    @property
    def strip(self) -> int:
        return self.width if self.k_major else math.gcd(self.width, 64)

    @property
    def line_bytes(self) -> int:
        return K_BYTES if self.k_major else 2 * self.strip

    def boxes(self, share: Value | int) -> list[tuple[Value | int, Value | int, Value | int]]:
        """For each box of a segment that this block loads: its offset along k, along rows, and in bytes."""
        line = share * ((self.width if self.k_major else self.depth) // self.sharers)
        if self.k_major:
            return [(0, line, line * K_BYTES)]
        starts = range(0, self.width, self.strip)
        return [(line, row, row * K_BYTES + line * self.line_bytes) for row in starts]

    def descriptor(self, address: Value, row: int, step: int) -> Value:
        """The `wgmma` descriptor of the 32 bytes of K numbered `step`. `address` counts 16 bytes."""
        offset = row * K_BYTES + step * (32 if self.k_major else 16 * self.line_bytes)
        between_strips = 16 if self.k_major else self.strip * K_BYTES
        high = 8 * self.line_bytes >> 4 | _SWIZZLE_MODES[self.line_bytes] << 30
        return ptx.join(address + (offset >> 4 | between_strips >> 4 << 16), constant(high, "i32"))

    def keep(self, address: Value, low: Value, high: Value, team: Team) -> None:
        """Clears all but the stage's k from `low` up to `high`. Each thread takes 16 bytes at a time."""
        size = K_BYTES // self.depth

        def clear_line(offset: Value) -> None:
            k = offset % (self.strip * K_BYTES) // self.line_bytes
            ptx.store_shared(address + offset, 16, [as_value(0)] * 4, (k < low) | (k + 1 > high))

        def clear_bytes(offset: Value) -> None:
            first = ((offset >> 4 ^ offset >> 7) & 7) * 16  # along K, undoing the swizzle
            words = ptx.load_shared(address + offset, 16)
            for i, word in enumerate(words):
                under_low, under_high = (ptx.low_bytes(k * size - first - 4 * i) for k in (low, high))
                words[i] = word & under_high & (under_low ^ -1)
            ptx.store_shared(address + offset, 16, words)

        first, stop = (team.warp * 32 + team.lane) * 16, as_value(self.width * self.segments * K_BYTES)
        loop(first, stop, team.threads * 16, clear_bytes if self.k_major else clear_line)
