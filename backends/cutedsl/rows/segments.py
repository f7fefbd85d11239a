"""Long rows are reduced in segments, whose totals meet in the workspace. With few rows, CTAs share them.

A row's segments depend on its length alone, and any CTA gets the same total from one. CTAs claim segments
from a counter, and wait only once all are claimed. So each waits only for CTAs that are running, and the
kernel ends even if its CTAs are not all resident.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...row_schedule import MOST_SEGMENTS, THREADS, RowSchedule
from ..core import formats, ptx
from ..core.barriers import CTA_BARRIER
from ..core.dsl import Value, as_value, choose, loop, repeat, shared_memory, when
from ..core.parameters import Tensor
from .indices import Block
from .lanes import Combine, Lanes
from .sweeps import Span

_FINISHED = 1 << 16
"""A counter has the claims in its lower half, and the finished segments in its upper."""
_UNROLL = 4

Totals = list[list[Value]]
"""For each of several reductions, a value for each of a thread's rows."""


def choose_totals(
    condition: Value, chosen: Callable[[], Totals], other: Callable[[], Totals], like: Totals
) -> Totals:
    def flat(totals: Totals) -> list[Value]:
        return [value for values in totals for value in values]

    elements = [value.element for value in flat(like)]
    results = iter(choose(condition, lambda: flat(chosen()), lambda: flat(other()), elements))
    return [[next(results) for _ in values] for values in like]


@dataclass(frozen=True)
class Segments:
    """`count` segments, all but the last of this `length`, make up the `extent` of a loop."""

    extent: Value
    length: Value
    count: Value

    @staticmethod
    def of(schedule: RowSchedule, extent: Value) -> "Segments":
        most = schedule.segment * MOST_SEGMENTS
        length = ((extent + (most - 1)) // most).binary("maxui", 1) * schedule.segment
        return Segments(extent, length, ((extent + length - 1) // length).to("i32").binary("maxui", 1))

    def span(self, number: Value) -> Span:
        """It is empty past the last segment."""
        start = (self.length * number.binary("minui", self.count)).binary("minui", self.extent)
        return start, (start + self.length).binary("minui", self.extent)


@dataclass(frozen=True)
class Meeting:
    """Where the segments of some reductions meet, for one band of rows. All of a CTA's threads take part.

    Each of `tables` has a row of `pitch` totals for each segment. If CTAs `share` the band, they count on the
    zeroed word at `counter`.
    """

    segments: Segments
    rows: Block
    lanes: Lanes
    tables: Sequence[Tensor]
    pitch: Value
    counter: Value
    share: Value

    def _entries(self, number: Value) -> list[Value]:
        return [self.pitch * number + self.rows.first[0] + i for i in range(self.rows.shape[0])]

    def _claim(self, finished: Value, unshared: Value) -> Value:
        """The CTA's next segment, after it has `finished` one or none."""

        def from_counter() -> list[Value]:
            word = shared_memory() + self.lanes.schedule.table_bytes
            ptx.sync(CTA_BARRIER, THREADS)  # the segment's totals are written, and the last claim is read
            with when(ptx.special("tid.x").equals(0)):
                before = ptx.atomic_add_ordered(self.counter, finished.select(_FINISHED + 1, 1))
                formats.write_shared(word, before % _FINISHED)
            ptx.sync(CTA_BARRIER, THREADS)  # the claim is written
            return [formats.read_shared(word, "i32")]

        return choose(self.share, from_counter, lambda: [unshared], ["i32"])[0]

    def reduce(
        self,
        totals_in: Callable[[Span], Totals],
        identities: Totals,
        combines: Sequence[Combine],
        wanted: Value,
    ) -> Totals:
        """The whole rows' totals, from those in each span. Unless they are `wanted`, the CTA only helps."""
        count, several = self.segments.count, self.segments.count > 1

        def reduce_segment(number: Value, _: Totals) -> tuple[Value, list[Value | Totals]]:
            totals, exists = totals_in(self.segments.span(number)), number < count
            with when(several & exists & self.rows.inside & self.lanes.lane.equals(0)):
                for table, values in zip(self.tables, totals, strict=True):
                    for entry, value in zip(self._entries(number), values, strict=True):
                        table.write([entry], [value], True)
            following = self._claim(exists, number + 1)
            return following < count, [following, totals]

        _, totals = repeat(reduce_segment, [self._claim(as_value(0, "i1"), as_value(0)), identities])
        return choose_totals(
            several & wanted, lambda: self._gathered(identities, combines), lambda: totals, totals
        )

    def _gathered(self, identities: Totals, combines: Sequence[Combine]) -> Totals:
        count, lanes = self.segments.count, self.lanes
        with when(self.share & ptx.special("tid.x").equals(0)):
            ptx.await_at_least(self.counter, count * _FINISHED)
        ptx.sync(CTA_BARRIER, THREADS)  # every segment's totals are written

        def gather(table: Tensor, identity: list[Value], combine: Combine) -> list[Value]:
            def add(first: Value, *totals: Value) -> Sequence[Value]:
                numbers = [first + lanes.lane + lanes.count * i for i in range(_UNROLL)]
                inside = [(number < count) & self.rows.inside for number in numbers]
                loaded = [
                    [table.read([entry], exists) for entry in self._entries(number)]
                    for number, exists in zip(numbers, inside, strict=True)
                ]
                for values, exists in zip(loaded, inside, strict=True):
                    totals = tuple(
                        exists.select(combine(a, b), a) for a, b in zip(totals, values, strict=True)
                    )
                return totals

            return lanes.combined(loop(0, count, lanes.count * _UNROLL, add, identity), combine)

        return list(map(gather, self.tables, identities, combines))
