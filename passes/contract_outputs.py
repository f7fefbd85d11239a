"""The `contract-outputs` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects import factors
from ..dialects.attributes import set_attr
from .notes import analysed


@dataclass(frozen=True)
class ContractOutputs(ModulePass):
    """Note how each product's columns split into parts that meet in a thread, and which products share A."""

    name = "contract-outputs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for _, fusion in analysed(op, "parts"):
            for kernel in fusion.kernels:
                splits = [{"count": count, "run": run} for count, run in factors.splits(kernel.columns)]
                for matmul in kernel.matmuls if kernel.needs.accumulators > 1 else ():
                    set_attr(matmul, "parts", {"matmuls": len(kernel.matmuls), "splits": splits})
