"""Groups of rows, or of K, whose ends are read on the device.

An end counts as the greatest end so far, and as at most the tensor's extent, so any values are safe.
"""

from dataclasses import dataclass
from typing import NamedTuple

from . import ptx
from .dsl import Value, as_value, repeat
from .parameters import Tensor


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

        def below(value: Value, distance: int, other: Value | int) -> Value:
            return (lane < distance).select(other, ptx.shuffle(value, "idx", lane - distance & 31))

        def scan(first: Value, position: Value, _: Value, before: Value) -> tuple[Value, list[Value]]:
            exists = first + lane < self.count
            end = (
                self.ends.read([first + lane], exists).binary("minsi", self.extent).binary("maxsi", position)
            )
            for step in range(5):
                end = end.binary("maxsi", below(end, 1 << step, 0))
            start = below(end, 1, position)
            items = (end - start + (self.span - 1)) // self.span if self.span else exists.to("i32")
            after = items
            for step in range(5):
                after += below(after, 1 << step, 0)
            after += before
            passed = ptx.count_lanes(after.compare("sle", item))
            found, holder = passed < 32, passed.binary("minui", 31)
            start, before = (
                ptx.shuffle(found.select(*pair), "idx", holder)
                for pair in ((start, end), (after - items, after))
            )
            end = found.select(ptx.shuffle(end, "idx", holder), self.extent)
            return passed.equals(32) & (first + 32 < self.count), [first + passed, start, end, before]

        return Group(*repeat(scan, [as_value(0)] * 4))


def group_of(row: Value, ends: Tensor, count: Value | int) -> Value:
    """The first group whose end lies past the row, or else the last. One thread finds it alone."""

    def pass_over(group: Value) -> tuple[Value, list[Value]]:
        has_next = group + 1 < as_value(count).to("i32")
        passed = has_next & ends.read([group], has_next).convert("extsi", "i64").compare("sle", row)
        return passed, [group + passed.to("i32")]

    return repeat(pass_over, [as_value(0)])[0]
