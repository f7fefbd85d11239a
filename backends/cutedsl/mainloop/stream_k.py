"""The stream-K tile scheduler, and its reduction through global memory. `fgc.backends.stream_k` has the plan.

The cluster that has a tile's last part adds the others' partial sums to its own, in a fixed order, and runs
the epilogue. It waits only for clusters with lower indices, which the GPU starts first, and each of those
sends its partial sums before it waits itself. So the kernel ends even if its clusters are not all resident.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import stream_k
from ...prologue import LEAST_TILE_K
from ..core import ptx
from ..core.dsl import State, Value, as_value, loop, when
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup
from .tile_grids import Sharing, WorkTile
from .tile_scheduler import Finished, TileScheduler, Visit

_VECTOR_REGISTERS = 4
_WARP_VECTOR_BYTES = WARP_THREADS * VECTOR_BYTES
_READY = 0x6A09_E667_F3BC_C909
"""XORed with a flag's address, this says that the partial sums are written. Its reader clears the flag.

The workspace so needs no kernel to zero it first: other contents match with a chance of 2^-64.
"""


class _Integers:
    @staticmethod
    def minimum(a: Value, b: Value | int) -> Value:
        return a.binary("minui", b)

    @staticmethod
    def maximum(a: Value, b: Value | int) -> Value:
        return a.binary("maxui", b)

    where = staticmethod(Value.select)


class StreamKTileScheduler(TileScheduler):
    """A cluster takes one tile of each full wave, and then up to two pieces of the last wave's tiles.

    If it has two, the first is the start of a later tile, and the second is the end of an earlier one.
    """

    def begin(self) -> None:
        super().begin()
        grid = self.grid
        self.full_waves = grid.size // grid.clusters
        tiles = grid.size - self.full_waves * grid.clusters
        usual = grid.k_tiles * (grid.tile_k // LEAST_TILE_K if grid.graph.prologues else 1)  # in a deep stage
        self.parts, self.share = stream_k.split(tiles, grid.clusters, usual, _Integers)
        # This cluster's parts, numbered through the whole last wave.
        self.first = grid.cluster_index * self.share
        self.end = (self.first + self.share).binary("minui", tiles * self.parts)
        self.last_tile = (self.end - 1) // self.parts
        pieces = (self.first < self.end).select(self.last_tile - self.first // self.parts + 1, 0)
        self.count = self.full_waves + pieces

    def _k_tiles_in(self, parts: Value) -> Value:
        """Those of a tile's first `parts`."""
        return parts * self.grid.k_tiles // self.parts

    def _work_tile(self, number: Value) -> WorkTile:
        grid, whole = self.grid, number < self.full_waves
        tile = self.last_tile - (number - self.full_waves)  # within the last wave
        start = tile * self.parts
        first = whole.select(0, (self.first - start).binary("maxsi", 0))
        end = whole.select(self.parts, (self.end - start).binary("minsi", self.parts))
        finishes = end.equals(self.parts)
        senders = (finishes & (first > 0)).select(grid.cluster_index - start // self.share, 0)

        wave = number.binary("minui", self.full_waves)
        work = grid.work_tile(wave * grid.clusters + whole.select(grid.cluster_index, tile))
        skipped = self._k_tiles_in(first)
        return replace(
            work,
            k_offset=work.k_offset + skipped * grid.tile_k,
            k_tiles=self._k_tiles_in(end) - skipped,
            sharing=Sharing(finishes, senders, number),
        )

    def for_each(
        self,
        visit: Visit,
        state: State = (),
        first: Value | int = 0,
        stride: int = 1,
        one_thread: bool = False,
    ) -> Finished:
        def visit_number(number: Value, *carried: Any) -> State | None:
            return visit(self._work_tile(number), *carried)

        return Finished(loop(first, self.count, stride, visit_number, state), None)

    def may_have_next(self, work: WorkTile) -> Value:
        assert work.sharing is not None
        return work.sharing.number + 1 < self.count

    def likely_next_k_tiles(self, work: WorkTile) -> Value:
        assert work.sharing is not None
        return self.may_have_next(work).select(self._work_tile(work.sharing.number + 1).k_tiles, 0)

    def k_tiles_before(self, count: Value, period: int) -> Value:
        first_piece = self._k_tiles_in(self.end - self.last_tile * self.parts)
        pieces = (count > self.full_waves).select(first_piece, 0)
        return super().k_tiles_before(count.binary("minui", self.full_waves), period) + pieces

    def epilogues_before(self, count: Value) -> Value:
        return count.binary("minui", self.full_waves)  # the first of two pieces has none


class StreamKReduction:
    """Each warp sends its accumulators to the same warp of the CTA that finishes the tile.

    A CTA sends at most once, into a slot of its own. The sending warp sets its flag there, and the receiving
    warp waits for it and clears it.
    """

    def __init__(self, consumers: ConsumerGroup, workspace: Value) -> None:
        self.consumers, self.workspace, self.schedule = consumers, workspace, consumers.schedule
        self.warp_bytes = _WARP_VECTOR_BYTES * self.schedule.accumulator_registers // _VECTOR_REGISTERS

    def _places(self, clusters_back: Value | int) -> tuple[Value, Value]:
        """This thread's first vector and its warp's flag, in the slot of an earlier cluster's CTA."""
        s, warp = self.schedule, self.consumers.warp
        cta = ptx.special("ctaid.x") - clusters_back * s.cluster
        slot = self.workspace + cta * stream_k.slot_bytes(s)
        sums = slot + (warp * self.warp_bytes + ptx.opaque(self.consumers.lane) * VECTOR_BYTES)
        return sums, slot + (warp * stream_k.FLAG_BYTES + 4 * s.tile_m * s.tile_n)

    def send(self, accumulators: Sequence[Value]) -> None:
        sums, flag = self._places(0)
        for i in range(len(accumulators) // _VECTOR_REGISTERS):
            vector = accumulators[i * _VECTOR_REGISTERS : (i + 1) * _VECTOR_REGISTERS]
            ptx.store_global(sums + i * _WARP_VECTOR_BYTES, VECTOR_BYTES, vector)
        ptx.sync_warp()  # every lane has written its sums
        with when(ptx.elect()):
            ptx.store_release(flag, flag ^ _READY)

    def receive(self, senders: Value, accumulators: Sequence[Value]) -> list[Value]:
        """The accumulators plus the partial sums of the `senders` clusters before this one."""
        element, vectors = accumulators[0].element, len(accumulators) // _VECTOR_REGISTERS

        def add_sender(number: Value, own: Sequence[Value]) -> State:
            sums, flag = self._places(number + 1)
            ptx.await_value(flag, flag ^ _READY)
            ptx.sync_warp()  # every lane has seen the flag
            ptx.store_global(flag, stream_k.FLAG_BYTES, [as_value(0, "i64")], ptx.elect())
            words = [
                word
                for i in range(vectors)
                for word in ptx.load_from_l2(sums + i * _WARP_VECTOR_BYTES, element)
            ]
            return [[each + word for each, word in zip(own, words, strict=True)]]

        (totals,) = loop(0, senders, 1, add_sender, [accumulators])
        return totals
