"""How the threads that share a row go along one of its loops, in vectors or element by element."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...row_schedule import RowLoop, RowSchedule
from ..core import ptx
from ..core.dsl import State, Value, as_value, loop
from .indices import Block
from .lanes import Lanes, lane_bits

Visit = Callable[..., State | None]
"""Takes a thread's next blocks, in order, and then the state that it carries."""
Span = tuple[Value, Value]
"""The first position, and the one after the last."""
_ROOM = 1 << 30
"""More positions than a thread's blocks ever span."""


def is_interleaved(schedule: RowSchedule, loop: RowLoop, extent: Value) -> Value:
    """Short rows of a ragged length seldom lie aligned, so they take the order that suits elements."""
    return (extent % loop.width > 0) & (extent < schedule.most_lanes * loop.quota)


@dataclass(frozen=True)
class Sweep:
    """One pass along a loop.

    The lanes take runs of the loop's width in turn, and then what is left one element each. If it is
    `interleaved`, they take single elements throughout. A reduction chooses that by its length alone, so
    that its order is the same with and without `vectors`.
    """

    schedule: RowSchedule
    loop: RowLoop
    extent: Value
    vectors: bool
    interleaved: Value

    @staticmethod
    def of(schedule: RowSchedule, name: str, extent: Value, vectors: bool, reduces: bool) -> "Sweep":
        plan, interleaved = schedule.loops[name], as_value(not vectors, "i1")
        if reduces and not vectors:
            interleaved = is_interleaved(schedule, plan, extent)
        return Sweep(schedule, plan, extent, vectors, interleaved)

    @property
    def lane_bits(self) -> Value:
        """The logarithm of how many threads it wants to a row."""
        quotas = self.loop.element_quota, self.loop.quota
        return self.interleaved.select(*(lane_bits(self.schedule, self.extent, each) for each in quotas))

    def steps(self, bits: Value) -> Value:
        """How many quotas each of 2^bits lanes takes."""
        quota = self.loop.quota
        return (self.extent + (as_value(quota) << bits) - 1 >> bits) // quota

    def run(
        self,
        rows: Block,
        lanes: Lanes,
        visit: Visit,
        state: State = (),
        span: Span | None = None,
        share: tuple[Value | int, Value | int] = (0, 1),
    ) -> list[Any]:
        """Visits this thread's positions in a span. `share` says which of how many CTAs this is."""
        start, stop = span or (as_value(0, self.extent.element), self.extent)
        width, lane, count = self.loop.width, lanes.lane, lanes.count

        def sweep(
            span: Span, first: Value, gap: Value, run: int, runs: int, width: int, state: State
        ) -> State:
            """A thread takes `run` blocks of this width, `gap` apart, and so on for `runs` turns."""
            step = count * (run * width * runs)

            def body(base: Value, *carried: Any) -> State | None:
                # Derived afresh, as they would hold many registers through the whole kernel.
                pitch, apart = ptx.opaque(count) * (run * width), ptx.opaque(gap)
                lead = Block(
                    (rows.first[0], start := base + ptx.opaque(first)), (rows.shape[0], width), rows.inside
                )
                room = (span[1] - start).binary("minsi", _ROOM).to("i32")
                offsets = (pitch * i + apart * j for i in range(runs) for j in range(run))
                blocks = [
                    Block(
                        (rows.first[0], start + o),
                        lead.shape,
                        (o < room) & rows.inside,
                        None if self.vectors else (lead, o),
                    )
                    for o in offsets
                ]
                return visit(blocks, *carried)

            return loop(span[0] + step * share[0], span[1], step * share[1], body, state)

        one, whole = as_value(1), self.interleaved.select(stop, stop - stop % width)
        if self.vectors:
            state = sweep((start, whole), lane * width, one, 1, self.loop.unroll, width, state)
        else:
            first, gap = self.interleaved.select(lane, lane * width), self.interleaved.select(count, 1)
            state = sweep((start, whole), first, gap, width, max(self.loop.elements // width, 1), 1, state)
        return list(sweep((whole, stop), lane, one, 1, 1, 1, state) if width > 1 else state)
