"""Groups of rows, or of K, whose ends are read on the device.

An end counts as the greatest end so far, and as at most the tensor's extent, so any values are safe.
"""

from dataclasses import dataclass
from typing import NamedTuple

from . import ptx
from .dsl import Value, as_value, repeat
from .parameters import Tensor
from .ptx import WARP_THREADS

_LAST_LANE = WARP_THREADS - 1
_SCAN_DISTANCES = (1, 2, 4, 8, 16)


class Group(NamedTuple):
    """Positions `start` to `end`. The groups before it have `before` items."""

    number: Value
    start: Value
    end: Value
    before: Value


@dataclass(frozen=True)
class Groups:
    """`count` groups of `extent` positions. Each has an item for each `span` of them, or else one."""

    ends: Tensor
    count: Value
    extent: Value
    span: int | None

    def find(self, item: Value) -> Group:
        """The group that has this item, or else what lies past the last. A warp tries 32 groups at a time."""
        lane = ptx.special("laneid")

        def from_below(value: Value, distance: int, other: Value | int) -> Value:
            """The value of the lane `distance` below, or `other` where there is none."""
            return (lane < distance).select(other, ptx.shuffle(value, "idx", (lane - distance) & _LAST_LANE))

        def scan(first: Value, position: Value, _: Value, before: Value) -> tuple[Value, list[Value]]:
            """Each lane takes a group, from number `first` on. The earlier groups end at `position`."""
            exists = first + lane < self.count
            end = self.ends.read([first + lane], exists)
            end = end.binary("minsi", self.extent).binary("maxsi", position)
            for distance in _SCAN_DISTANCES:  # a prefix maximum, so that the ends never fall
                end = end.binary("maxsi", from_below(end, distance, 0))
            start = from_below(end, 1, position)

            items = (end - start + (self.span - 1)) // self.span if self.span else exists.to("i32")
            after = items
            for distance in _SCAN_DISTANCES:  # a prefix sum: the items up to the end of the lane's group
                after += from_below(after, distance, 0)
            after += before

            # The first lane not passed has the item. If all are passed, the last says where to go on.
            passed = ptx.count_lanes(after.compare("sle", item))
            found, holder = passed < WARP_THREADS, passed.binary("minui", _LAST_LANE)
            start, before = (
                ptx.shuffle(found.select(*pair), "idx", holder)
                for pair in ((start, end), (after - items, after))
            )
            end = found.select(ptx.shuffle(end, "idx", holder), self.extent)
            again = passed.equals(WARP_THREADS) & (first + WARP_THREADS < self.count)
            return again, [first + passed, start, end, before]

        return Group(*repeat(scan, [as_value(0)] * 4))


def group_of(row: Value, ends: Tensor, count: Value | int) -> Value:
    """The first group whose end lies past the row, or else the last. One thread finds it alone."""

    def skip_group(group: Value) -> tuple[Value, list[Value]]:
        has_next = group + 1 < as_value(count).to("i32")
        passed = has_next & ends.read([group], has_next).convert("extsi", "i64").compare("sle", row)
        return passed, [group + passed.to("i32")]

    return repeat(skip_group, [as_value(0)])[0]
