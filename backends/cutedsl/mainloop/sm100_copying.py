"""The two warps that bring scales or gathered operands to the SM100 mainloop's stages, with `cp.async`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..core import ptx
from ..core.dsl import State, Value, when
from ..core.pipeline import CountedState
from ..core.tile import ConsumerGroup
from .sm90_operands import OperandStages
from .sm100_producer import leader_of
from .tile_grids import TileGrid, WorkTile

FIRST_COPYING_WARP, COPYING_WARPS = 2, 2


@dataclass(frozen=True)
class CopyingWarp(ABC):
    """It counts its k-tiles. It arrives on a full barrier `lag` of them late, once the copies landed."""

    grid: TileGrid
    stages: OperandStages
    consumers: ConsumerGroup

    @property
    def lag(self) -> int:
        return (self.stages.schedule.stages - 1) // 2

    @abstractmethod
    def load(self, work: WorkTile, count: Value) -> State:
        """Copies its share of each of a work tile's k-tiles, between `_acquire` and `_finish`."""

    def drain(self, count: Value) -> None:
        for i in range(self.lag):
            self._finish(count + i)

    def _acquire(self, count: Value) -> CountedState:
        state = self.stages.pipeline.producer_state_after(count)
        self.stages.pipeline.producer_acquire(state)
        return state

    def _finish(self, count: Value) -> Value:
        """Gives the next count."""
        pipeline, number = self.stages.pipeline, count - self.lag
        ptx.commit_copies()
        ptx.wait_copies(self.lag)
        ptx.fence_for_tma()  # `tcgen05` reads through the same proxy as TMA
        ptx.sync_warp()
        with when(number > -1):
            barrier = pipeline.full_barrier(pipeline.state_after(number), leader := leader_of(self.grid))
            ptx.arrive(barrier, "cta" if leader is None else "cluster", self.consumers.lane.equals(0))
        return count + 1
