"""The named barriers (`bar.sync`) of a CTA. The mbarriers are in `pipeline.py`."""

from dataclasses import dataclass

from . import ptx
from .dsl import Value

CTA_BARRIER = 0
"""Every thread of the CTA arrives and waits, as in `__syncthreads`."""
FIRST_ORDER_BARRIER = 1
"""There is one for each of ping-pong's two consumer warpgroups. See `OrderBarrier`."""
TENSOR_MEMORY_BARRIER = 1
"""On SM100, which has no ping-pong: the MMA warp and the epilogue's warps meet once TMEM is allocated."""
HELPER_BARRIER = 1
"""With a helper warpgroup, which has no ping-pong either: it meets the consumers after each mainloop."""
FIRST_CONSUMER_BARRIER = 3
"""There is one for each SM90 or SM100 consumer group. All of that group's threads arrive and wait."""
FIRST_WARPGROUP_BARRIER = 5
"""There is one for each SM90 consumer warpgroup, whose warps meet there around a stage that they share."""

_ORDER_THREADS = 2 * ptx.WARPGROUP_WARPS * ptx.WARP_THREADS


@dataclass(frozen=True)
class OrderBarrier:
    """Makes ping-pong's two consumer warpgroups use the tensor cores alternately.

    Each warpgroup waits on its own barrier before a mainloop, and arrives on the other's once it has issued
    that mainloop's last MMA. Nobody waits before the CTA's first tile.
    """

    warpgroup: Value | int  # 0 or 1

    def wait(self) -> None:
        ptx.sync(FIRST_ORDER_BARRIER + self.warpgroup, _ORDER_THREADS)

    def arrive(self) -> None:
        ptx.signal(FIRST_ORDER_BARRIER + 1 - self.warpgroup, _ORDER_THREADS)
