"""The `emit-cutedsl` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ....dialects import evt, tile
from ....dialects.core.diagnostics import error
from ...schedule.mainloops import Destination, scheduled_mainloop
from ...schedule.place_reductions import place_reductions
from ..launching import kernels_of
from .rows import emit_rows
from .whole_tensors import emit_whole_tensor_ops


@dataclass(frozen=True)
class EmitCuteDSL(ModulePass):
    """Replace each kernel with a `tile.launch` that holds its CuTeDSL source."""

    name = "emit-cutedsl"

    fast_math: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for number, kernel in enumerate(kernels_of(op, self.name)):
            if isinstance(kernel, evt.GemmOp | evt.RowsOp):
                raise error(kernel, f"{self.name} cannot print {kernel.name}; use emit-evt")
            place_reductions(kernel, self.name)
            if isinstance(kernel, tile.GemmOp):
                mainloop, schedule = scheduled_mainloop(kernel, self.name, "cutedsl")
                mainloop.emit(kernel, schedule, Destination.of(kernel).target, number, self.fast_math)
            else:
                assert isinstance(kernel, tile.RowsOp)
                emit_rows(kernel, self.fast_math)
        emit_whole_tensor_ops(op)
