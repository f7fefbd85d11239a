"""Adds up the shares of K that a cluster's blocks have summed, in a fixed order.

Each warp adds what the same warp of the next block sends to its own sums, and sends the total to the block
before. The first block so gets the whole sum, and runs the epilogue once.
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
        self.team, self.rank = team, rank
        self.bytes = 128 * team.schedule.accumulator_registers
        self.buffer = team.shared + memory.relay + team.block_warp * self.bytes + team.lane * 16
        self.filled = team.shared + memory.relay_barriers + team.block_warp * 16
        self.read = self.filled + 8

    def initialise(self) -> None:
        with when(self.team.lane < 2):
            ptx.init_barrier(self.filled + self.team.lane * 8, 1)

    def _has_rows(self, job: Job) -> Value:
        return job.origin["m"] + self.team.layout.rows.offset("warp", self.team.warp) < job.extents["m"]

    def receive(self, job: Job, count: Value, sums: Sequence[Value]) -> list[Value]:
        has_next, has_rows = self.rank < self.team.schedule.split_k - 1, self._has_rows(job)
        with when(has_next):
            with when(ptx.elect()):
                ptx.expect_bytes(self.filled, has_rows.select(self.bytes, _LEAST_BYTES))
            ptx.wait(self.filled, count & 1, "cluster")
        words = [word for i in range(0, len(sums), 4) for word in ptx.load_shared(self.buffer + i * 128, 16)]
        counts = has_next & has_rows
        totals = [
            counts.select(own + word.view(own.element), own) for own, word in zip(sums, words, strict=True)
        ]
        ptx.sync_warp()
        with when(has_next):
            ptx.arrive(ptx.in_block(self.read, self.rank + 1), "cluster", self.team.lane.equals(0))
        return totals

    def await_reader(self, count: Value) -> None:
        """Waits until the last tile's sums have been read. A block must not end before that."""
        ptx.wait(self.read, count & 1 ^ 1, "cluster")

    def send(self, job: Job, count: Value, sums: Sequence[Value]) -> None:
        self.await_reader(count)
        buffer, filled = (ptx.in_block(address, self.rank - 1) for address in (self.buffer, self.filled))
        ptx.send_four(buffer, sums[:4], filled)
        with when(self._has_rows(job)):
            for i in range(4, len(sums), 4):
                ptx.send_four(buffer + i * 128, sums[i : i + 4], filled)
