"""What is fixed of a row kernel's schedule when it is built. It derives the rest from a call's sizes."""

from collections.abc import Mapping
from dataclasses import dataclass

THREADS = 256
LANES_DOWN = 16
"""The most threads that share a row where neighbouring threads take neighbouring rows."""
LEAST_QUOTA = 8
MOST_SEGMENTS = 1024
MOST_SHARED_BANDS = 256
"""With more bands of rows than this, the GPU is busy enough with a CTA to each."""
ENTRY_BYTES = 8
"""A value's place in the shared memory where a row's warps meet. It holds any type."""


@dataclass(frozen=True)
class RowLoop:
    """A thread has in flight `unroll` runs of `width` positions, or else `elements` single ones."""

    width: int
    unroll: int
    elements: int

    @property
    def quota(self) -> int:
        """How many positions a thread takes in runs before more threads share the row."""
        return max(self.width * self.unroll, LEAST_QUOTA)

    @property
    def element_quota(self) -> int:
        return max(self.elements, LEAST_QUOTA)


@dataclass(frozen=True)
class RowSchedule:
    """A thread holds `rows` consecutive rows, and a power of two of threads share them.

    With `down`, neighbouring threads take neighbouring rows. Otherwise they share one.
    """

    down: bool
    rows: int
    least_lanes: int
    most_lanes: int
    ctas_per_sm: int
    loops: Mapping[str, RowLoop]

    @property
    def segment(self) -> int:
        """The length past which a row is reduced in segments, which several CTAs may share."""
        return 256 if self.down else 16384

    @property
    def table_bytes(self) -> int:
        return THREADS * self.rows * ENTRY_BYTES

    @property
    def shared_bytes(self) -> int:
        """The table, and after it the word through which a CTA learns its next segment."""
        return self.table_bytes + ENTRY_BYTES
