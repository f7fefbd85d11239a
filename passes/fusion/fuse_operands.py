"""The `fuse-operands` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import set_attr
from ...dialects.core.types import type_of
from ...dialects.epi.matmul import FP8
from ..operands import matmul_operands
from ..rewriting import epi_functions
from ..schedule.mainloops import Destination
from ..schedule.views import is_k_major
from ..simplify.composites import expand_composites


@dataclass(frozen=True)
class FuseOperands(ModulePass):
    """Mark the gathers and slices of operands that a mainloop can read through, with no copy."""

    name = "fuse-operands"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            expand_composites(function)
            candidates = [each for each in function.body.ops if isinstance(each, epi.GatherOp | epi.SliceOp)]
            for each in candidates:
                set_attr(each, "in_operand", True)
            unmark_unsupported(function, Destination.of(function))
            matmuls = (each for each in function.body.ops if isinstance(each, epi.MatmulLikeOp))
            terms = (term for each in matmuls for term in each.terms)
            operands = (operand for term in terms for operand in matmul_operands(term, function.facts))
            # A gathered row moves in vectors only if it is contiguous.
            fast = (each for each in operands if each.gathered != ("k" if is_k_major(each.index) else "m"))
            reached = {view for operand in fast for view in operand.views}
            for each in candidates:
                set_attr(each, "in_operand", each.result in reached or None)


def unmark_unsupported(function: epi.FuncOp, destination: Destination) -> None:
    """The marks may have been made for another target, or by hand."""
    for op in function.body.ops:
        if isinstance(op, epi.GatherOp | epi.SliceOp):
            widens = type_of(op.result).element in FP8 and not destination.target.fp8
            if widens or destination.backend != "cutedsl":
                set_attr(op, "in_operand", None)
