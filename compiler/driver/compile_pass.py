"""The `compile` pass: the whole pipeline under one name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...backends.variant import Variant
from ...passes.schedule.select_schedule import SelectSchedule
from .pipeline import CompoundPass, run_passes
from .shapes import LAYER_SIZE, checked_sizes
from .variants import variants_of


@dataclass(frozen=True)
class CompilePass(SelectSchedule, CompoundPass):
    """Run every pass, to the source that `compile()` builds. It builds that too, to check for spills."""

    name = "compile"

    row_reduce: Literal["cluster", "split"] | None = None
    shape: str = ""
    """Sizes, as in "M=4096, N=4096, K=1024". They choose the variant and its schedules, as `shapes` does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size_class != "general":
            raise ValueError("it takes shape in place of size_class")
        if not re.fullmatch(r"(\s*\w+\s*=\s*[0-9]{1,19}\s*(,|$))*", self.shape):
            raise ValueError(f'shape needs sizes such as "M=4096, N=1024", not {self.shape!r}')

    def passes_for(self, module: ModuleOp) -> Sequence[ModulePass] | None:
        if len(module.ops) != 1:  # each function has its own schedules, and may have its own backend
            return None
        pairs = re.findall(r"(\w+)\s*=\s*([0-9]+)", self.shape)
        shapes = [{name: int(size) for name, size in pairs}] if pairs else []
        schedule = self.pinned | ({"row_reduce": self.row_reduce} if self.row_reduce else {})
        variants = variants_of(
            module,
            shapes,
            arch=self.target,
            backend=self.backend,
            fast_math=self.fast_math,
            schedule=schedule,
        )
        program, layouts = variants.program, self.layout_flags
        variant = Variant(layouts)
        if shapes:
            sizes = checked_sizes(program.function, shapes[0], LAYER_SIZE)
            variant = variants.for_call(sizes, layouts | program.layouts_for(sizes))
        return program.lower_checked(variant).passes

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in list(op.ops):
            run_passes(alone := ModuleOp([function.clone()]), [self])
            op.body.block.insert_ops_before([each.clone() for each in alone.ops], function)
            op.body.block.erase_op(function)
