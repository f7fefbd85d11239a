"""The `cse` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import cse

from ..rewriting import epi_functions


@dataclass(frozen=True)
class CommonSubexpressions(ModulePass):
    """Merge epi ops that have the same operands and attributes."""

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            cse(function)
