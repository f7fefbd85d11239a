"""How a call's rows divide among threads and CTAs. Every thread derives that from the extents."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ...row_schedule import MOST_SHARED_BANDS, THREADS, RowSchedule
from ..core import ptx
from ..core.division import Divisor
from ..core.dsl import Value, as_value
from ..core.graph import Node, Reduce
from .evaluator import needed_along
from .graph import RowGraph, Write
from .indices import Block
from .lanes import THREAD_BITS, Lanes
from .segments import Segments
from .sweeps import Sweep

_WAVES = 8
"""Stores divide until each CTA has this many shares, so that little of the last wave is idle."""
_MOST_SHARES = 1 << 13
_Sink = TypeVar("_Sink", Reduce, Write)


@dataclass(frozen=True, eq=False)
class Step(Generic[_Sink]):
    """A sweep along a loop for the sake of `sinks`, which need `nodes` at each position."""

    loop: str
    sinks: Sequence[_Sink]
    nodes: Sequence[Node]
    sweep: Sweep


def _largest(values: Sequence[Value], least: Value) -> Value:
    return functools.reduce(lambda a, b: a.binary("maxui", b), values, least)


class Partition:
    """The rows from `start` to `stop`, in `vectors` or element by element. Positions have the type of those.

    A CTA takes a *band* of rows at once. Each band has `shares` CTAs, which divide its stores, and the
    segments of its reductions if they can.
    """

    def __init__(
        self, graph: RowGraph, schedule: RowSchedule, vectors: bool, start: Value, stop: Value
    ) -> None:
        self.graph, self.schedule, self.vectors, self.start, self.stop = graph, schedule, vectors, start, stop
        self.rows = schedule.rows if vectors else 1  # of a thread
        self.depths: dict[Node, int] = {}  # how many reductions follow each other on the way to each node
        reduces: dict[tuple[int, str], list[Reduce]] = {}
        for node in graph.nodes:
            self.depths[node] = max((self.depths[each] for each in node.operands), default=0)
            if isinstance(node, Reduce):
                self.depths[node] += 1
                (over,) = node.over
                reduces.setdefault((self.depths[node], over), []).append(node)
        loops = {name: [each for each in graph.writes if each.loop == name] for name in schedule.loops}
        self.reductions = [self._step(key[1], reduces[key]) for key in sorted(reduces)]
        self.stores = [self._step(name, writes) for name, writes in loops.items() if writes]
        self.segments = {name: Segments.of(schedule, self._extent(name)) for name in graph.counters}

        bits = _largest([step.sweep.lane_bits for step in (*self.reductions, *self.stores)], as_value(0))
        self._band_bits = THREAD_BITS - bits
        self.lanes = Lanes(schedule, self._band_bits if schedule.down else as_value(0), bits)
        self.bands = ((stop - start) // self.rows + (as_value(1) << self._band_bits) - 1) >> self._band_bits
        self.few_bands = self.bands < MOST_SHARED_BANDS + 1
        self.shares = self._shares()
        self._by_shares = Divisor(self.shares)

    def _extent(self, loop: str) -> Value:
        return self.graph.extents[loop].to(self.stop.element)

    def _step(self, loop: str, sinks: Sequence[_Sink]) -> Step[_Sink]:
        sweep = Sweep.of(self.schedule, loop, self._extent(loop), self.vectors, isinstance(sinks[0], Reduce))
        return Step(loop, sinks, needed_along(self.graph, loop, sinks), sweep)

    def _shares(self) -> Value:
        if not self.stores and not self.segments:
            return as_value(1)
        ctas, one = ptx.special("nctaid.x"), as_value(1)
        bands = self.bands.binary("minui", ctas * _WAVES).to("i32").binary("maxui", 1)
        stored = _largest([step.sweep.steps(self.lanes.bits) for step in self.stores], one)
        stored = stored.binary("minui", _MOST_SHARES).to("i32")
        # Each share repeats the reductions, which must not cost more than its stores.
        repeated = _largest([step.sweep.steps(step.sweep.lane_bits) for step in self.reductions], one)
        worthwhile = stored // repeated.binary("minui", _MOST_SHARES).to("i32")
        shares = worthwhile.binary("minui", (ctas * _WAVES + bands - 1) // bands)
        if self.segments:
            segments = _largest([each.count for each in self.segments.values()], as_value(1))
            together = (ctas // bands).binary("minui", segments.binary("maxui", stored))
            shares = (self.few_bands & (segments > 1)).select(together, shares)
        return shares.binary("maxui", 1)

    def work(self, number: Value) -> tuple[Value, Value]:
        """The band and the share with this number. Only bands that 32 bits count have several shares."""
        band, share = self._by_shares.divide(number.to("i32"))
        return (self.shares > 1).select(band, number), share

    def rows_of(self, band: Value) -> Block:
        """This thread's."""
        thread = ptx.special("tid.x")
        across = as_value(THREADS) >> self.lanes.bits
        place = thread & across - 1 if self.schedule.down else thread >> self.lanes.bits
        first = self.start + ((band << self._band_bits) + place) * self.rows
        return Block((first, None), (self.rows, 1), first < self.stop)
