"""The tile schedulers of the persistent GEMM kernels: which cluster takes which work tile of a grid.

Every role of a kernel runs the same loop, and gets the same work tiles in the same order:

    scheduler.begin()
    scheduler.for_each(lambda work, *state: ..., state)

A scheduler is static or dynamic. Either is grouped if its `TileGrid` is. `stream_k.py` has a third.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...schedule import MBARRIER_BYTES, TILE_QUEUE_STAGE_BYTES, TILE_QUEUE_STAGES
from ..core import ptx
from ..core.dsl import State, Value, as_value, loop, repeat, when
from ..core.pipeline import Barriers, CountedState, Pipeline
from ..core.tile import ConsumerGroup
from .tile_grids import TileGrid, WorkTile

Visit = Callable[..., State | None]
"""Takes a `WorkTile` and the items of a state, and gives the next state."""

_SCHEDULER_WARP = 1
"""A spare warp of the producer warpgroup."""
_MESSAGE_BYTES = 8
"""What a stage of the tile queue holds: a work index, and the one before it."""


class Finished(NamedTuple):
    """What `for_each` leaves."""

    state: list[Any]
    expected_more: Value | None
    """Whether the caller's end came straight after a real tile, for which `may_have_next` was wrongly true.

    It is None where `may_have_next` is exact.
    """


class TileScheduler(ABC):
    def __init__(self, grid: TileGrid) -> None:
        self.grid = grid

    def initialise(self) -> None:  # noqa: B027
        """Sets up any barriers. One thread calls this."""

    def begin(self) -> None:
        """Every thread calls this, once the stream's previous kernel has ended."""
        self.grid.begin()

    def run_scheduler_warp(self, warp: Value) -> None:  # noqa: B027
        """Runs whatever hands out the work. Each warp of the producer warpgroup calls this."""

    @abstractmethod
    def for_each(
        self,
        visit: Visit,
        state: State = (),
        first: Value | int = 0,
        stride: int = 1,
        one_thread: bool = False,
    ) -> Finished:
        """Visits the cluster's work tiles: every `stride`th of them, from number `first` on.

        A whole warp calls this, unless it is `one_thread`, which needs a uniform grid.
        """

    @abstractmethod
    def may_have_next(self, work: WorkTile) -> Value:
        """False only if this is the cluster's last work tile."""

    def likely_next_k_tiles(self, work: WorkTile) -> Value:
        """Those of the work tile that follows if the clusters keep pace with each other, or 0 for none."""
        return (work.index + self.grid.clusters < self.grid.size).select(work.k_tiles, 0)

    def k_tiles_before(self, count: Value, period: int) -> Value:
        """On a uniform grid, those of the cluster's first `count` work tiles, less a multiple of `period`."""
        return count % period * (self.grid.k_tiles % period)

    def epilogues_before(self, count: Value) -> Value:
        """How many of a consumer group's first `count` work tiles had an epilogue."""
        return count


class StaticTileScheduler(TileScheduler):
    """The clusters take the work tiles in rotation."""

    def for_each(
        self,
        visit: Visit,
        state: State = (),
        first: Value | int = 0,
        stride: int = 1,
        one_thread: bool = False,
    ) -> Finished:
        grid = self.grid

        def visit_index(index: Value, *carried: Any) -> State | None:
            previous_index = index - grid.clusters
            return visit(replace(grid.work_tile(index), previous_index=previous_index), *carried)

        start = grid.cluster_index + grid.clusters * first
        return Finished(loop(start, grid.size, grid.clusters * stride, visit_index, state), None)

    def may_have_next(self, work: WorkTile) -> Value:
        return work.index + self.grid.clusters < self.grid.size


class DynamicTileScheduler(TileScheduler):
    """After its first tile, a cluster takes the next that no other has, so that a slow one does fewer.

    The scheduler warp of the cluster's first CTA draws work indices from a counter in global memory, and
    posts them to a queue in every CTA.

    - Full barriers: the scheduler warp arrives. The CTA's producer warps and consumer warps wait.
    - Empty barriers: from every CTA, the producer warps and the warps of the consumer group that took the
      tile arrive, in the first CTA. The scheduler warp waits.
    """

    def __init__(self, grid: TileGrid, consumers: ConsumerGroup, offset: int) -> None:
        super().__init__(grid)
        self.consumers, self.messages = consumers, consumers.shared + offset
        full = Barriers(self.messages, TILE_QUEUE_STAGE_BYTES, offset=_MESSAGE_BYTES)
        empty = Barriers(self.messages, TILE_QUEUE_STAGE_BYTES, offset=_MESSAGE_BYTES + MBARRIER_BYTES)
        self.queue = Pipeline(TILE_QUEUE_STAGES, full, empty, scope="cluster")

    def _message(self, state: CountedState) -> Value:
        return self.messages + state.stage * TILE_QUEUE_STAGE_BYTES

    def initialise(self) -> None:
        warps = 1 + self.grid.schedule.scale_warps + self.consumers.threads // ptx.WARP_THREADS
        self.queue.initialise(consumers=self.grid.schedule.cluster * warps)

    def run_scheduler_warp(self, warp: Value) -> None:
        grid, queue, lane, s = self.grid, self.queue, self.consumers.lane, self.grid.schedule
        assert grid.graph.counter is not None
        counter = grid.graph.counter.base

        def post(count: Value, previous_index: Value) -> tuple[Value, list[Value]]:
            """Posts the cluster's work number `count`. An index past the grid tells its readers to stop.

            The loop ends two posts past the last tile. By then it has acquired every stage that held a
            tile, so no CTA can still arrive on this one's barriers. Only ping-pong, with its two consumer
            groups, has a reader for the second of those posts.
            """
            state = queue.producer_state_after(count)
            message, again = self._message(state), previous_index < grid.size
            queue.producer_acquire(state)
            drawn = ptx.shuffle(ptx.atomic_increment(counter, lane.equals(0) & (count > 0)), "idx", 0)
            index = (count > 0).select(grid.clusters + drawn, grid.cluster_index)
            with when((lane < s.cluster) & (s.pingpong or again)):  # lane i posts to the CTA of rank i
                if s.cluster > 1:
                    barrier = queue.producer_expect(state, _MESSAGE_BYTES, cta=lane)
                    ptx.send(ptx.in_cta(message, lane), ptx.join(index, previous_index), barrier)
                else:
                    ptx.store_shared(message, _MESSAGE_BYTES, [index, previous_index])
                    queue.producer_commit(state, lane.equals(0))
            return again, [count + 1, index]

        with when(warp.equals(_SCHEDULER_WARP) & (ptx.special("ctaid.x") % s.cluster).equals(0)):
            repeat(post, [as_value(0), as_value(-1)])

    def for_each(
        self,
        visit: Visit,
        state: State = (),
        first: Value | int = 0,
        stride: int = 1,
        one_thread: bool = False,
    ) -> Finished:
        grid, queue = self.grid, self.queue

        def receive(count: Value, _: Value, __: Value, carried: State) -> tuple[Value, State]:
            position = queue.state_after(count)
            queue.consumer_wait(position)
            message = ptx.load_shared(self._message(position), _MESSAGE_BYTES)
            if not one_thread:  # this tells the compiler that all lanes agree
                message = [ptx.shuffle(word, "idx", 0) for word in message]
            index, previous_index = message
            return index < grid.size, [count, index, previous_index, carried]

        def visit_received(count: Value, index: Value, previous_index: Value, carried: State) -> State:
            def release() -> None:
                one_lane = as_value(1, "i1") if one_thread else self.consumers.lane.equals(0)
                queue.consumer_release(queue.state_after(count), one_lane, cta=0)

            next_count = count + stride
            work = replace(grid.work_tile(index), previous_index=previous_index, release=release)
            return [next_count, index, previous_index, visit(work, *carried)]

        start = [as_value(first), as_value(0), as_value(0), state]
        _, _, previous_index, last = repeat(receive, start, visit_received)
        return Finished(last, previous_index.compare("ult", grid.size))

    def may_have_next(self, work: WorkTile) -> Value:
        return as_value(1, "i1")
