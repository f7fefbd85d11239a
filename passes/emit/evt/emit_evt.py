"""The `emit-evt` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from ....dialects import evt, tile
from ....dialects.core import factors
from ....dialects.core.diagnostics import error
from ...schedule.evt_row_shape import evt_row_shape
from ...schedule.mainloops import Destination, scheduled_mainloop
from ..cutedsl.whole_tensors import emit_whole_tensor_ops
from ..launching import kernels_of, replace_rows
from .printer import COMBINE, NodePrinter
from .text import using


@dataclass(frozen=True)
class EmitEvt(ModulePass):
    """Replace each kernel with a `tile.launch` that holds its CUTLASS C++ source."""

    name = "emit-evt"

    fast_math: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for number, kernel in enumerate(kernels_of(op, self.name)):
            if isinstance(kernel, evt.GemmOp):
                mainloop, schedule = scheduled_mainloop(kernel, self.name, "evt")
                mainloop.emit(kernel, schedule, Destination.of(kernel).target, number, self.fast_math)
            elif isinstance(kernel, evt.RowsOp):
                _rows(kernel, self.fast_math, number)
            else:
                raise error(kernel, f"{self.name} cannot print {kernel.name}; run convert-tile-to-evt first")
        emit_whole_tensor_ops(op)


def _rows(kernel: evt.RowsOp, fast_math: bool, number: int) -> None:
    printer, shape, loops = NodePrinter(kernel, fast_math, {}), evt_row_shape(kernel), kernel.loops()
    extents = {
        name: printer.where([printer.dim(size)]) for name, size in kernel.domain.items() if name != "m"
    }
    once: list[str] = []
    stores: dict[str, list[Operation]] = {}

    def looped(ends: list[Operation]) -> list[str]:
        """The nodes that a loop visits for the sake of these ops."""
        needed = set(ends)
        for op in reversed(kernel.body.ops):
            if op in needed:
                needed.update(v.owner for v in op.operands if loops.get(v) and isinstance(v.owner, Operation))
        return [name for op in kernel.body.ops if op in needed for name in printer.nodes.get(op, ())]

    for op in kernel.body.ops:
        if isinstance(op, tile.ReduceOp):
            body = printer.fresh("loop")
            printer.lines.append(using(body, "Pass", looped([op])))
            parts = COMBINE[op.attr("kind")], extents[op.attr("over")], printer.names[op.operands[0]], body
            printer.node(op, op.result, f"ReduceRow<{', '.join(parts)}>")
        else:
            printer.op(op)
        along = factors.sources(op.per) if isinstance(op, tile.StoreOp) else []
        if loop := next((str(name) for name in along if name in extents), None):
            stores.setdefault(loop, []).append(op)
        elif not any(map(loops.get, op.results)):
            once += printer.nodes.get(op, ())
    for loop, ops in stores.items():
        once.append(name := printer.fresh("loop"))
        printer.lines.append(using(name, "Along", [extents[loop], *looped(ops)]))
    printer.lines.append(using("Steps", "Pass", once))
    printer.lines.append(
        using("Kernel", "Rows", ["Arguments", printer.count, shape.lanes, shape.down, "Steps"])
    )
    rows = f"FGC_FN i64 rows(Arguments const& a) {{ return {printer.dim(kernel.domain['m'])}; }}"
    replace_rows(printer, printer.source(number, "rows", [rows], "ctas"), *shape.grid(kernel), shared_bytes=0)
