"""Who works on an output tile, and where in it a thread's registers lie."""

from collections.abc import Container
from dataclasses import dataclass

from ...layout import AccumulatorLayout
from ...schedule import BOX_ROWS, Schedule
from . import ptx
from .barriers import FIRST_WARPGROUP_BARRIER
from .dsl import Value, as_value
from .graph import Coordinates

AXES = ("m", "n")
Point = tuple[int, int]
"""The register offsets of an element: its row and column, less the thread's own."""


@dataclass(frozen=True)
class ConsumerGroup:
    """The warps that compute one tile together, seen from one thread.

    On SM90 they are the consumer warpgroups: all of them in a cooperative kernel, and one of the two in
    ping-pong. On SM80 they are the whole CTA, and on SM100 the epilogue's warps.
    """

    schedule: Schedule
    layout: AccumulatorLayout  # of one accumulator, in the epilogue
    mma_layout: AccumulatorLayout  # of all the accumulators, as the tensor cores leave them
    shared: Value  # the address of the CTA's shared memory
    index: Value | int  # among the CTA's consumer groups
    warp: Value  # within the group
    lane: Value
    barrier: Value | int  # the id of the named barrier that `sync` uses
    rank_n: Value  # the CTA's place along N in its cluster

    @property
    def threads(self) -> int:
        return ptx.WARP_THREADS * self.layout.count("warp")

    @property
    def cta_warp(self) -> Value:
        """The warp's number among all the CTA's consumer warps."""
        return self.warp + self.index * self.layout.count("warp")

    def sync(self) -> None:
        """Every thread of the group arrives and waits."""
        ptx.sync(self.barrier, self.threads)

    def sync_warpgroup(self) -> None:
        """On SM90, every thread of this one's warpgroup arrives and waits."""
        warpgroup = self.cta_warp // ptx.WARPGROUP_WARPS
        ptx.sync(warpgroup + FIRST_WARPGROUP_BARRIER, ptx.WARPGROUP_WARPS * ptx.WARP_THREADS)


class Tile:
    """The tile at `origin`, before which this consumer group has done `count` tiles."""

    def __init__(
        self, consumers: ConsumerGroup, extents: Coordinates, origin: Coordinates, count: Value
    ) -> None:
        self.consumers, self.origin, self.count = consumers, origin, count
        self.extents = {name: extents[name].to("i32") for name in AXES}
        self.warp_offsets = [as_value(axis.offset("warp", consumers.warp)) for axis in consumers.layout.axes]
        self.refresh()

    def refresh(self) -> None:
        """Derives the thread's place afresh, so that none of it stays in registers through the mainloop."""
        self.lane = ptx.opaque(self.consumers.lane)
        self.thread = self.consumers.warp * ptx.WARP_THREADS + self.lane
        self.lane_offsets = [as_value(axis.offset("lane", self.lane)) for axis in self.consumers.layout.axes]
        self.offsets = [warp + lane for warp, lane in zip(self.warp_offsets, self.lane_offsets, strict=True)]
        self._first = [self.origin[name] + offset for name, offset in zip(AXES, self.offsets, strict=True)]
        self._room = [self.extents[name] - first for name, first in zip(AXES, self._first, strict=True)]

    def coordinates(self, point: Point) -> Coordinates:
        return {**self.origin, "m": self._first[0] + point[0], "n": self._first[1] + point[1]}

    def warp_coordinates(self, point: Point) -> Coordinates:
        """The coordinates of the warp's first lane."""
        m, n = (self.origin[name] + self.warp_offsets[i] + point[i] for i, name in enumerate(AXES))
        return {**self.origin, "m": m, "n": n}

    def warp_rows(self, point: Point) -> Value:
        """How many of the warp's `BOX_ROWS` rows, from this point on, lie inside the tensor or the group."""
        rows = self.extents["m"] - self.warp_coordinates(point)["m"]
        return rows.binary("maxsi", 0).binary("minsi", BOX_ROWS)

    def inside(self, point: Point, names: Container[str]) -> Value | bool:
        """Whether the point lies inside the tensor, along those axes that are in `names`."""
        inside: Value | bool = True
        for i, name in enumerate(AXES):
            if name in names:
                inside = (self._room[i] > point[i]) & inside
        return inside

    def is_whole(self, names: Container[str]) -> Value:
        """Whether the whole tile lies inside the tensor, along those axes that are in `names`."""
        whole = as_value(1, "i1")
        for name, axis in zip(AXES, self.consumers.layout.axes, strict=True):
            if name in names:
                whole &= self.origin[name] + (axis.extent - 1) < self.extents[name]
        return whole

    def leads(self, point: Point, steps: tuple[int, int]) -> Value | bool:
        """Whether the point is the first of its run along both axes. A bool if all threads agree."""
        leading = [
            {(thread + offset) % step == 0 for thread in axis.threads}
            for axis, offset, step in zip(self.consumers.layout.axes, point, steps, strict=True)
        ]
        if {False} in leading:
            return False
        leads: Value | bool = True
        for i, answers in enumerate(leading):
            if False in answers:
                leads = ((self.offsets[i] + point[i]) % steps[i]).equals(0) & leads
        return leads
