"""The `emit-cutedsl` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..backends.schedule import SHARED_BYTES
from ..dialects import evt, tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from ..dialects.dims import Dim
from ..dialects.types import Element, TensorType
from .cutedsl_printer import BodyPrinter
from .launching import GemmLaunch, numbered_kernels, replace_rows
from .place_reductions import levels
from .row_shape import THREADS, row_shape
from .select_schedule import is_vector, shared_memory

_PTX_TYPES = {
    Element.f32: "tf32",
    Element.f8E4M3FN: "e4m3",
    Element.f8E5M2: "e5m2",
    Element.i8: "s8",
    Element.ui8: "u8",
}


@dataclass(frozen=True)
class EmitCuteDSL(ModulePass):
    """Replace each kernel with a `tile.launch` that holds its CuTeDSL source."""

    name = "emit-cutedsl"

    fast_math: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel, number in numbered_kernels(op, self.name):
            if isinstance(kernel, evt.GemmOp | evt.RowsOp):
                raise error(kernel, f"{self.name} cannot print {kernel.name}; use emit-evt")
            for reduce, level in levels(kernel, self.name).items():
                set_attr(reduce, "level", level)
            if isinstance(kernel, tile.GemmOp):
                _gemm(GemmLaunch(kernel, number, self.name), self.fast_math)
            else:
                assert isinstance(kernel, tile.RowsOp)
                _rows(kernel, self.fast_math)


def _rows(kernel: tile.RowsOp, fast_math: bool) -> None:
    shape, printer = row_shape(kernel), BodyPrinter(kernel, fast_math, {})
    for op in kernel.body.ops:
        printer.op(op)
    arguments = {"threads": THREADS, "lanes": shape.lanes, "down": shape.down}
    imports = "from fgc.backends.cutedsl.rows import RowKernel"
    replace_rows(kernel, printer, printer.source(imports, 0, "RowKernel", arguments))


def _zeroed_counter(kernel: tile.GemmOp) -> SSAValue:
    held = TensorType.of(Element.i32, (Dim.of(1),))
    op = tile.BufferOp.build([], {"written": 0}, [held], location=kernel.location, facts=kernel.facts)
    assert kernel.parent is not None
    kernel.parent.insert_op_before(op, kernel)
    op.result.name_hint = "counter"
    return op.result


def _gemm(launch: GemmLaunch, fast_math: bool) -> None:
    kernel, printer = launch.kernel, BodyPrinter(launch.kernel, fast_math, launch.tile)

    first, routes = launch.matmuls[0], {op: op.attr("via") for op in kernel.all(tile.AccessOp)}
    if first.ends:
        printer.groups(first)
    if launch.schedule.dynamic:
        printer.lines.append(f"t.counter = {printer.buffer(_zeroed_counter(kernel))}")
    printer.operand(first, 0, launch.left())
    for op in kernel.body.ops:
        if isinstance(op, tile.MatmulOp):
            for value, columns, segment in launch.product(op):
                if segment:
                    printer.operand(op, 1, segment)
                printer.define(
                    value, f"t.accumulator({', '.join(map(str, [columns.first, *columns.splits]))})"
                )
        elif isinstance(op, tile.AccessOp) and routes[op] == "tma":
            printer.transfer(op, *launch.transfer(op))
        elif isinstance(op, tile.AccessOp) and routes[op] == "shared" and not is_vector(op):
            raise error(op, 'only a load that depends on the column alone can go via "shared"')
        else:
            printer.op(op)
    if (shared_bytes := shared_memory(launch.schedule, launch.needs, routes).size) > SHARED_BYTES:
        raise error(kernel, f"the schedule needs {shared_bytes} bytes of shared memory, of {SHARED_BYTES}")
    arguments = {
        "schedule": launch.schedule,
        "elements": tuple(_PTX_TYPES.get(each, str(each)) for each in first.elements),
        "k_major": launch.k_major,
        "accumulators": kernel.accumulators,
        "covered": launch.covered,
        "promotes": first.promotes,
        "cut": first.attr("cut"),
    }
    imports = "from fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule"
    launch.replace(
        printer, printer.source(imports, len(launch.viewed), "HopperGemm", arguments), shared_bytes
    )
