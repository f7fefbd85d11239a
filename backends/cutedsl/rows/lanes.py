"""How many of a CTA's threads share a row, and how they combine their totals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...row_schedule import THREADS, RowSchedule
from ..core import formats, ptx
from ..core.barriers import CTA_BARRIER
from ..core.dsl import Value, as_value, choose, loop, shared_memory

Combine = Callable[[Value, Value], Value]
THREAD_BITS = THREADS.bit_length() - 1
_WARP_BITS = ptx.WARP_THREADS.bit_length() - 1


def lane_bits(schedule: RowSchedule, extent: Value, quota: int) -> Value:
    """The logarithm of the fewest threads that take at most `quota` positions each, within the schedule."""
    least, most = (lanes.bit_length() - 1 for lanes in (schedule.least_lanes, schedule.most_lanes))
    return sum(((extent > quota << bit).to("i32") for bit in range(least, most)), as_value(least))


@dataclass(frozen=True)
class Lanes:
    """The threads whose numbers differ only in `bits` bits, from bit `low` up, share a row."""

    schedule: RowSchedule
    low: Value
    bits: Value

    @property
    def count(self) -> Value:
        return as_value(1) << self.bits

    @property
    def lane(self) -> Value:
        return ptx.special("tid.x") >> self.low & self.count - 1

    def combined(self, totals: Sequence[Value], combine: Combine) -> list[Value]:
        """Gives each thread the totals of its rows, in an order that depends on `bits` alone.

        Every thread of the CTA must call it.
        """
        schedule, totals = self.schedule, list(totals)
        if schedule.most_lanes == 1:
            return totals
        if schedule.down:
            return self._through_table(totals, combine)
        for bit in range(min(schedule.most_lanes.bit_length() - 1, _WARP_BITS)):
            shares = self.bits > bit
            totals = [shares.select(combine(x, ptx.shuffle(x, "bfly", 1 << bit)), x) for x in totals]
        if schedule.most_lanes <= ptx.WARP_THREADS:
            return totals
        warps = Lanes(schedule, as_value(_WARP_BITS), self.bits.binary("maxui", _WARP_BITS) - _WARP_BITS)
        return warps._through_table(totals, combine)

    def _through_table(self, totals: list[Value], combine: Combine) -> list[Value]:
        """The lanes take the rows in turn. Each adds up one in shared memory, into the first lane's entry."""
        element, thread = totals[0].element, ptx.special("tid.x")

        def entry(row: Value | int, lane: Value | int) -> Value:
            owner = thread + (lane - self.lane << self.low)
            return shared_memory() + (owner + row * THREADS) * (formats.BITS[element] // 8)

        def finish(row: Value) -> None:
            def add(lane: Value, total: Value) -> list[Value]:
                return [combine(total, formats.read_shared(entry(row, lane), element))]

            (total,) = loop(1, self.count, 1, add, [formats.read_shared(entry(row, 0), element)])
            formats.write_shared(entry(row, 0), total)

        def exchange() -> list[Value]:
            for row, total in enumerate(totals):
                formats.write_shared(entry(row, self.lane), total)
            ptx.sync(CTA_BARRIER, THREADS)  # every lane's totals are written
            loop(self.lane, as_value(len(totals)), self.count, finish)
            ptx.sync(CTA_BARRIER, THREADS)  # the results are written
            results = [formats.read_shared(entry(row, 0), element) for row in range(len(totals))]
            ptx.sync(CTA_BARRIER, THREADS)  # they are read, and the table is free for the next reduction
            return results

        return choose(self.bits > 0, exchange, lambda: totals, [element] * len(totals))
