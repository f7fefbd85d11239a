"""The `group-local-reduce` pass."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.attributes import set_attr
from .notes import analysed
from .rewriting import epi_functions


@dataclass(frozen=True)
class GroupLocalReduce(ModulePass):
    """Note the rows and columns of the product that each reduction groups, and whether tiles hold them."""

    name = "group-local-reduce"

    row_reduce: Literal["cluster", "split"] | None = None
    """How a whole row feeds back: through a cluster's shared memory, or through a second kernel."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op) if self.row_reduce else ():
            set_attr(function, "row_reduce", self.row_reduce)
        for _, fusion in analysed(op, "group"):
            for reduce, reduction in fusion.reductions.items():
                if group := reduction.group:
                    set_attr(
                        reduce, "group", {"m": group.size[0], "n": group.size[1], "partial": group.partial}
                    )
