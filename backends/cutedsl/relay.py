"""Adds up the shares of K that a cluster's blocks have summed, in a fixed order.

The blocks all send to the first, or else form a chain that ends there. Each warp adds to its own sums what
the same warp of each of its senders has. The first block so gets the whole sum, and runs the epilogue once.
"""

from collections.abc import Sequence

from ..schedule import SharedMemory
from . import ptx
from .dsl import Value, when
from .tile import Team
from .walks import Job

_LEAST_BYTES = 32 * 16
"""What a warp with no rows in the tensor still sends, or its reader would run ahead and lap the barriers."""


class Relay:
    """`count` is always the number of tiles that the team has done before."""

    def __init__(self, team: Team, memory: SharedMemory, rank: Value) -> None:
        self.team, self.rank, self.senders = team, rank, team.schedule.fan_in
        self.bytes = 128 * team.schedule.accumulator_registers
        self.buffer = (
            team.shared + memory.relay + team.block_warp * (self.senders * self.bytes) + team.lane * 16
        )
        self.filled = team.shared + memory.relay_barriers + team.block_warp * 16
        self.read = self.filled + 8

    def initialise(self) -> None:
        with when(self.team.lane < 2):
            ptx.init_barrier(self.filled + self.team.lane * 8, 1)

    def _has_rows(self, job: Job) -> Value:
        rows = self.team.schedule.product_layout.rows
        return job.origin["m"] + rows.offset("warp", self.team.warp) < job.extents["m"]

    def receive(self, job: Job, count: Value, sums: Sequence[Value]) -> list[Value]:
        has_senders = self.rank * self.senders + 1 < self.team.schedule.split_k
        has_rows = self._has_rows(job)
        with when(has_senders):
            with when(ptx.elect()):
                ptx.expect_bytes(self.filled, has_rows.select(self.bytes, _LEAST_BYTES) * self.senders)
            ptx.wait(self.filled, count & 1, "cluster")
        totals, counts = list(sums), has_senders & has_rows
        for start in range(0, self.senders * self.bytes, self.bytes):
            offsets = range(start, start + self.bytes, 512)
            words = [word for offset in offsets for word in ptx.load_shared(self.buffer + offset, 16)]
            totals = [
                counts.select(own + word.view(own.element), own)
                for own, word in zip(totals, words, strict=True)
            ]
        return totals

    def release(self) -> None:
        """Lets the senders write again, once the totals have been used.

        Any sooner, the arrival could overtake loads that queue behind another team's `wgmma`.
        """
        first, lane = self.rank * self.senders + 1, self.team.lane
        ptx.fence_for_tma()
        ptx.sync_warp()
        with when(first < self.team.schedule.split_k):
            ptx.arrive(ptx.in_block(self.read, first + lane % self.senders), "cluster", lane < self.senders)

    def await_reader(self, count: Value) -> None:
        """Waits until the last tile's sums have been read. A block must not end before that."""
        ptx.wait(self.read, count & 1 ^ 1, "cluster")

    def send(self, job: Job, count: Value, sums: Sequence[Value]) -> None:
        self.await_reader(count)
        reader, place = (self.rank - 1) // self.senders, (self.rank - 1) % self.senders
        buffer = ptx.in_block(self.buffer + place * self.bytes, reader)
        filled = ptx.in_block(self.filled, reader)
        ptx.send_four(buffer, sums[:4], filled)
        with when(self._has_rows(job)):
            for i in range(4, len(sums), 4):
                ptx.send_four(buffer + i * 128, sums[i : i + 4], filled)
