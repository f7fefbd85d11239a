"""The `contract-outputs` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.attributes import set_attr
from .notes import analysed


@dataclass(frozen=True)
class ContractOutputs(ModulePass):
    """Note how each product's columns split into parts that meet in a thread, and which products share A."""

    name = "contract-outputs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for _, fusion in analysed(op, "parts"):
            for kernel in fusion.kernels:
                total = kernel.needs.accumulators
                for i, matmul in enumerate(kernel.matmuls if total > 1 else ()):
                    parts = {
                        "count": kernel.parts,
                        "inner": kernel.inner,
                        "first": i * kernel.parts,
                        "of": total,
                    }
                    set_attr(matmul, "parts", parts)
