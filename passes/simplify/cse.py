"""The `cse` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import KnownOps

from ...dialects import epi
from ..rewriting import epi_functions
from .dead_ops import erase_dead_ops


@dataclass(frozen=True)
class CommonSubexpressions(ModulePass):
    """Merge epi ops that have the same operands and attributes, and drop dead ops."""

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            for holder in (function, *function.kernels):
                _merge(holder.body)
            erase_dead_ops(function)


def _merge(block: Block) -> None:
    """Only within the block: a kernel would have to read a value from outside through memory.

    Partial results stay apart too, because the kernel yields each of them once.
    """
    known = KnownOps()
    for op in block.ops:
        if not isinstance(op, epi.EpiOp) or isinstance(op, epi.PartialReduceOp):
            continue
        if (earlier := known.get(op)) is None:
            known[op] = op
            continue
        for old, new in zip(op.results, earlier.results, strict=True):
            old.replace_all_uses_with(new)
        block.erase_op(op)
