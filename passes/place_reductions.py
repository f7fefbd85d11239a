"""The `place-reductions` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects import tile
from ..dialects.attributes import set_attr
from .row_shape import row_shape
from .select_schedule import schedule_of
from .tiling import needs_of


def levels(kernel: tile.KernelOp, user: str) -> dict[tile.ReduceOp, str]:
    """The cheapest level that holds each reduction's groups."""
    reduces = kernel.all(tile.ReduceOp)
    if isinstance(kernel, tile.RowsOp):
        return dict.fromkeys(reduces, row_shape(kernel).level)
    assert isinstance(kernel, tile.GemmOp)
    schedule = schedule_of(kernel, user)
    if not reduces:
        return {}
    layout, exchanges = schedule.layout(kernel.accumulators), needs_of(kernel).exchanges_for(schedule)
    return {
        op: "grid" if op.attr("partial") else "cluster" if exchange.cluster else layout.level(exchange.group)
        for op, exchange in zip(reduces, exchanges, strict=True)
    }


@dataclass(frozen=True)
class PlaceReductions(ModulePass):
    """Note where each reduction's elements meet: in a thread, a warp, a block, a cluster or the grid."""

    name = "place-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in op.walk():
            if isinstance(kernel, tile.KernelOp):
                for reduce, level in levels(kernel, self.name).items():
                    set_attr(reduce, "level", level)
