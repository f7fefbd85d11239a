"""The `partition-kernels` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from ..dialects.attributes import set_attr
from .notes import analysed


@dataclass(frozen=True)
class PartitionKernels(ModulePass):
    """Note the kernel of each op, the values that go through the workspace, and the ops that force a cut."""

    name = "partition-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, fusion in analysed(op, "kernel", "spill", "cut"):
            numbers = {kernel: i for i, kernel in enumerate(fusion.kernels)}
            set_attr(function, "kernels", ["gemm" if kernel.matmuls else "rows" for kernel in numbers])
            spills = {write.value: write.placement for write in fusion.writes if write.result is None}
            for value, placement in (fusion.placements | spills).items():
                assert isinstance(value.owner, Operation)
                set_attr(value.owner, "kernel", numbers[placement.kernel])
                if value in spills:
                    set_attr(value.owner, "spill", True)
            for cut, (_, reason) in fusion.cuts.items():
                set_attr(cut, "cut", reason)
