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
from .joining import check_joined, join_launches
from .rows import emit_rows
from .whole_tensors import emit_whole_tensor_ops


@dataclass(frozen=True)
class EmitCuteDSL(ModulePass):
    """Replace each kernel with a `tile.launch` that holds its CuTeDSL source."""

    name = "emit-cutedsl"

    fast_math: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels, launches = list(kernels_of(op, self.name)), dict[tile.KernelOp, tile.LaunchOp]()
        gemms = (each for each in kernels if isinstance(each, tile.GemmOp) and not each.attr("joined"))
        groups = [each.group for each in gemms if len(each.group) > 1]
        for group in groups:
            check_joined(group, self.name)
        for number, kernel in enumerate(kernels):
            if isinstance(kernel, evt.GemmOp | evt.RowsOp):
                raise error(kernel, f"{self.name} cannot print {kernel.name}; use emit-evt")
            place_reductions(kernel, self.name)
            if isinstance(kernel, tile.GemmOp):
                mainloop, schedule = scheduled_mainloop(kernel, self.name, "cutedsl")
                following = kernel.next_op
                mainloop.emit(kernel, schedule, Destination.of(kernel).target, number, self.fast_math)
                assert following is not None and isinstance(following.prev_op, tile.LaunchOp)
                launches[kernel] = following.prev_op
            else:
                assert isinstance(kernel, tile.RowsOp)
                emit_rows(kernel, self.fast_math)
        for group in groups:
            join_launches([launches[each] for each in group])
        emit_whole_tensor_ops(op)
