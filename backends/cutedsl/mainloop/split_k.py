"""The split-K reduction over distributed shared memory (DSMEM). The order of its additions is fixed.

A cluster's CTAs each cover a share of K for one tile. They all send to the first CTA, or else form a chain
that ends there. Each warp adds to its own accumulators those of the same warp in each of its senders. The
first CTA so gets the total, and runs the epilogue once.
"""

from collections.abc import Sequence

from ...schedule import MBARRIER_BYTES, SharedMemory
from ..core import ptx
from ..core.dsl import Value, when
from ..core.pipeline import Barriers, Pipeline, PipelineState
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup
from .tile_grids import WorkTile

_VECTOR_REGISTERS = 4
_WARP_VECTOR_BYTES = WARP_THREADS * VECTOR_BYTES
"""One vector from each lane."""
_ONLY_STAGE = PipelineState(0, 0)
"""For the calls that do not wait, to which the phase means nothing."""


class SplitKReduction:
    """Each warp has a pipeline of one stage, and consumes from its senders and produces for its receiver.

    - Full barrier: the receiving warp arrives itself, expecting all its senders' bytes, and waits.
    - Empty barrier: the receiving warp arrives, in each sender's CTA. The sending warp waits.

    `count` is always the number of tiles that the consumer group has done before.
    """

    def __init__(self, consumers: ConsumerGroup, memory: SharedMemory, rank: Value) -> None:
        self.consumers, self.rank, self.senders = consumers, rank, consumers.schedule.fan_in
        self.warp_bytes = _WARP_VECTOR_BYTES * consumers.schedule.accumulator_registers // _VECTOR_REGISTERS
        stage = consumers.shared + memory.split_k + consumers.cta_warp * (self.senders * self.warp_bytes)
        self.buffer = stage + consumers.lane * VECTOR_BYTES
        full = consumers.shared + memory.split_k_barriers + consumers.cta_warp * (2 * MBARRIER_BYTES)
        self.pipeline = Pipeline(1, Barriers(full), Barriers(full + MBARRIER_BYTES), scope="cluster")

    def initialise(self) -> None:
        self.pipeline.initialise_in_warp(self.consumers.lane)

    def _first_sender(self) -> Value:
        """Its rank, which lies past the cluster if this CTA has no senders."""
        return self.rank * self.senders + 1

    def _has_rows(self, work: WorkTile) -> Value:
        """Whether any of this warp's rows lie inside the tensor."""
        rows = self.consumers.schedule.mma_layout.rows
        return work.origin["m"] + rows.offset("warp", self.consumers.warp) < work.extents["m"]

    def receive(self, work: WorkTile, count: Value, accumulators: Sequence[Value]) -> list[Value]:
        """The accumulators plus those of the senders, if there are any."""
        has_senders = self._first_sender() < self.consumers.schedule.split_k
        has_rows = self._has_rows(work)
        with when(has_senders):
            with when(ptx.elect()):
                from_each = has_rows.select(self.warp_bytes, _WARP_VECTOR_BYTES)
                self.pipeline.producer_expect(_ONLY_STAGE, from_each * self.senders)
            self.pipeline.consumer_wait(self.pipeline.state_after(count))
        totals, adds = list(accumulators), has_senders & has_rows
        for start in range(0, self.senders * self.warp_bytes, self.warp_bytes):
            offsets = range(start, start + self.warp_bytes, _WARP_VECTOR_BYTES)
            words = [
                word for offset in offsets for word in ptx.load_shared(self.buffer + offset, VECTOR_BYTES)
            ]
            totals = [
                adds.select(own + word.view(own.element), own)
                for own, word in zip(totals, words, strict=True)
            ]
        return totals

    def release(self) -> None:
        """Lets the senders write again, once the totals have been used.

        Any sooner, the arrival could overtake loads that queue behind the other consumer group's `wgmma`.
        """
        first, lane = self._first_sender(), self.consumers.lane
        ptx.fence_for_tma()
        ptx.sync_warp()  # every lane has read its part of the stage
        with when(first < self.consumers.schedule.split_k):
            sender = first + lane % self.senders
            self.pipeline.consumer_release(_ONLY_STAGE, lane < self.senders, cta=sender)

    def await_receiver(self, count: Value) -> None:
        """Waits until the receiver has read the last tile that was sent. A CTA must not exit before that."""
        self.pipeline.producer_acquire(self.pipeline.producer_state_after(count))

    def send(self, work: WorkTile, count: Value, accumulators: Sequence[Value]) -> None:
        self.await_receiver(count)
        receiver, place = (self.rank - 1) // self.senders, (self.rank - 1) % self.senders
        buffer = ptx.in_cta(self.buffer + place * self.warp_bytes, receiver)
        barrier = self.pipeline.full_barrier(_ONLY_STAGE, cta=receiver)
        first, *rest = (
            accumulators[i : i + _VECTOR_REGISTERS] for i in range(0, len(accumulators), _VECTOR_REGISTERS)
        )
        # A warp with no rows still sends one vector, or its receiver would run ahead by a whole phase.
        ptx.send_four(buffer, first, barrier)
        with when(self._has_rows(work)):
            for i, vector in enumerate(rest, 1):
                ptx.send_four(buffer + i * _WARP_VECTOR_BYTES, vector, barrier)
