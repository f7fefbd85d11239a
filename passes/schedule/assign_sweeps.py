"""The `assign-sweeps` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import evt, tile
from ...dialects.core.attributes import set_attr


@dataclass(frozen=True)
class AssignSweeps(ModulePass):
    """Cut each epilogue into sweeps over the accumulator, by giving each store and reduction the earliest."""

    name = "assign-sweeps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for gemm in op.walk():
            if isinstance(gemm, tile.GemmOp) and not isinstance(gemm, evt.GemmOp):
                sweeps = tile.Sweeps(gemm)
                for each in gemm.body.ops:
                    if isinstance(each, tile.StoreOp | tile.ReduceOp):
                        set_attr(each, "sweep", sweeps.of(each))
