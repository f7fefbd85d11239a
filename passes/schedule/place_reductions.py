"""The `place-reductions` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.core.attributes import set_attr
from ...dialects.core.diagnostics import error
from .mainloops import schedule_of
from .row_shape import shape_for_backend
from .tiling import needs_of


@dataclass(frozen=True)
class PlaceReductions(ModulePass):
    """Choose where each reduction's elements meet: in a thread, a warp, a CTA, a cluster or the grid."""

    name = "place-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in op.walk():
            if isinstance(kernel, tile.GemmOp | tile.RowsOp):
                place_reductions(kernel, self.name)


def place_reductions(kernel: tile.KernelOp, user: str) -> None:
    """Gives each reduction that has no level the cheapest one."""
    for reduce, level in _cheapest_levels(kernel, user).items():
        set_attr(reduce, "level", reduce.attr("level") or level)


def _cheapest_levels(kernel: tile.KernelOp, user: str) -> dict[tile.ReduceOp, str]:
    reduces = kernel.all(tile.ReduceOp)
    if isinstance(kernel, tile.RowsOp):
        return dict.fromkeys(reduces, shape_for_backend(kernel).level) if reduces else {}
    assert isinstance(kernel, tile.GemmOp)
    schedule = schedule_of(kernel, user)
    if not reduces:
        return {}
    layout, exchanges = schedule.layout(kernel.accumulators), needs_of(kernel).exchanges_for(schedule)
    return {
        op: "grid" if op.attr("partial") else "cluster" if exchange.cluster else layout.level(exchange.group)
        for op, exchange in zip(reduces, exchanges, strict=True)
    }


def check_levels(gemm: tile.GemmOp) -> None:
    """Raises CompileError for a level that cannot hold its group under the GEMM's schedule."""
    if not gemm.attr("schedule") or not any(op.attr("level") for op in gemm.all(tile.ReduceOp)):
        return
    for op, cheapest in _cheapest_levels(gemm, "a reduction's level").items():
        level, (rows, columns) = op.attr("level") or cheapest, op.pair("group")
        if tile.LEVELS.index(level) < tile.LEVELS.index(cheapest):
            needs = f'groups of {rows} x {columns} need "{cheapest}" under this schedule'
            raise error(op, f'the level "{level}" is too low: {needs}')
        if level != cheapest and level not in tile.LEVELS_IN_A_CTA:
            only = "partial results" if level == "grid" else "whole rows that a cluster shares"
            raise error(op, f'the level "{level}" is only for {only}')
