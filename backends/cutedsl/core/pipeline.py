"""Producer-consumer pipelines over mbarriers, in the manner of CUTLASS's `PipelineTmaAsync`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...schedule import MBARRIER_BYTES
from . import ptx
from .dsl import Value, as_value, loop, when


class PipelineState(NamedTuple):
    """A stage, and the parity to wait for there. The phase flips each time the stage wraps to 0."""

    stage: Value | int
    phase: Value | int


class CountedState(NamedTuple):
    """The state for code that counts its advances anyway. Each part is derived where it is used."""

    advances: Value
    stages: int
    first_phase: int

    @property
    def stage(self) -> Value | int:
        return self.advances % self.stages if self.stages > 1 else 0

    @property
    def phase(self) -> Value:
        parity = (self.advances // self.stages) & 1
        return parity ^ 1 if self.first_phase else parity


AnyState = PipelineState | CountedState


class Barriers(NamedTuple):
    """One mbarrier for each stage. Each lies `offset` bytes into a record of `stride` bytes."""

    start: Value
    stride: int = MBARRIER_BYTES
    offset: int = 0

    def address(self, stage: Value | int, cta: Value | int | None = None) -> Value:
        """In this CTA, or in the cluster's CTA of rank `cta`."""
        address = self.start + stage * self.stride + self.offset
        return address if cta is None else ptx.in_cta(address, cta)


@dataclass(frozen=True)
class Pipeline:
    """The barriers that guard a circular buffer of `stages` stages. The buffer itself is the caller's.

    | Barrier | Lives in | Who arrives | Who waits |
    |---|---|---|---|
    | Full | The consumers' CTA | One producer thread, and the bytes that it expects | The consumers |
    | Empty | The producer's CTA | Each consumer, once it has read the stage | The producer |

    A producer and its consumers each keep a state of their own, and carry it through their loops:

        def load(k_tile, state):                       # the producer, from `producer_start()`
            pipeline.producer_acquire(state)
            barrier = pipeline.producer_expect(state, stage_bytes)
            ptx.tma_load(tensor_map, [k_tile * tile_k, row], buffer + state.stage * stage_bytes, barrier)
            return [pipeline.advance(state)]

        def multiply(k_tile, state):                   # a consumer warp, from `state_at(as_value(0))`
            pipeline.consumer_wait(state)
            ...                                        # read buffer + state.stage * stage_bytes
            pipeline.consumer_release(state, lane.equals(0))
            return [pipeline.advance(state)]

    With 3 stages, the consumers wait for (stage, phase) = (0, 0), (1, 0), (2, 0), (0, 1), and so on. The
    producer has the opposite phase. A fresh mbarrier counts as having completed phase 1, so the producer's
    first 3 acquires do not wait, and its fourth waits for the release of stage 0.

    A pipeline has no `empty` barriers if something else already tells its producer that a stage is free.
    """

    stages: int
    full: Barriers
    empty: Barriers | None = None
    scope: Literal["cta", "cluster"] = "cta"  # "cluster" if other CTAs' threads write or read the stages

    def initialise(self, consumers: int, producers: int = 1) -> None:
        """One thread calls this. A stage is full after `producers` arrivals, and free after `consumers`."""
        for stage in range(self.stages):
            ptx.init_barrier(self.full.address(stage), producers)
            if self.empty is not None:
                ptx.init_barrier(self.empty.address(stage), consumers)

    def initialise_in_warp(self, lane: Value) -> None:
        """For a warp's own pipeline, with one consumer. The warp calls this, and each lane takes a barrier.

        Any empty barriers must directly follow the full ones.
        """
        barriers = self.stages if self.empty is None else 2 * self.stages
        with when(lane < barriers):
            ptx.init_barrier(self.full.address(lane), 1)

    @property
    def period(self) -> int:
        """After how many advances a state repeats."""
        return 2 * self.stages

    def state_at(self, position: Value) -> PipelineState:
        """A consumer's state after `position` advances, which are fewer than `period`."""
        return PipelineState(position % self.stages, position // self.stages)

    def state_after(self, count: Value) -> CountedState:
        """A consumer's state after any number of advances."""
        return CountedState(count, self.stages, first_phase=0)

    def producer_start(self) -> PipelineState:
        return PipelineState(as_value(0), as_value(1))

    def producer_state_after(self, count: Value) -> CountedState:
        return CountedState(count, self.stages, first_phase=1)

    def advance(self, state: PipelineState) -> PipelineState:
        stage, phase = as_value(state.stage), as_value(state.phase)
        wraps = stage.equals(self.stages - 1)
        return PipelineState(wraps.select(0, stage + 1), wraps.select(phase ^ 1, phase))

    def advanced(self, state: PipelineState, count: Value) -> PipelineState:
        total = count + state.stage
        return PipelineState(total % self.stages, (total // self.stages & 1) ^ state.phase)

    def full_barrier(self, state: AnyState, cta: Value | int | None = None) -> Value:
        """The barrier that counts a stage's bytes, in this CTA or in the cluster's CTA of rank `cta`."""
        return self.full.address(state.stage, cta)

    def empty_barrier(self, state: AnyState, cta: Value | int | None = None) -> Value:
        assert self.empty is not None
        return self.empty.address(state.stage, cta)

    def producer_acquire(self, state: AnyState) -> None:
        """Waits until the consumers have released the stage."""
        ptx.wait(self.empty_barrier(state), state.phase, self.scope)

    def is_empty(self, state: AnyState) -> Value:
        """Whether `producer_acquire` would return at once."""
        return ptx.has_completed(self.empty_barrier(state), state.phase)

    def producer_expect(self, state: AnyState, size: Value | int, cta: Value | None = None) -> Value:
        """Makes the stage full once `size` bytes have landed. Gives the barrier for the transfers to name."""
        barrier = self.full_barrier(state, cta)
        ptx.expect_bytes(barrier, size, "cta" if cta is None else "cluster")
        return barrier

    def producer_commit(self, state: AnyState, condition: Value) -> None:
        """Makes the stage full after ordinary stores. `condition` holds in one thread."""
        ptx.arrive(self.full_barrier(state), "cta", condition)

    def producer_tail(self, state: PipelineState) -> None:
        """Waits until every stage is released. A CTA must not exit while others can still arrive on it."""

        def acquire_next(_: Value, state: PipelineState) -> list[PipelineState]:
            self.producer_acquire(state)
            return [self.advance(state)]

        loop(0, as_value(self.stages), 1, acquire_next, [state])

    def consumer_wait(self, state: AnyState) -> None:
        """Waits until the stage is full."""
        ptx.wait(self.full_barrier(state), state.phase, self.scope)

    def is_full(self, state: AnyState) -> Value:
        """Asks without waiting. If the stage is full, there is no need of `consumer_wait`."""
        assert self.scope == "cta"
        return ptx.has_completed(self.full_barrier(state), state.phase)

    def consumer_release(self, state: AnyState, condition: Value, cta: Value | int | None = None) -> None:
        """Each thread where `condition` holds releases the stage, to this CTA's producer or to `cta`'s."""
        ptx.arrive(self.empty_barrier(state, cta), "cta" if cta is None else "cluster", condition)
