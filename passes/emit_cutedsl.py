"""The `emit-cutedsl` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..backends.targets import TARGETS, Target
from ..dialects import evt, tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from ..dialects.dims import Dim
from ..dialects.types import Element, TensorType
from . import portable_tiling
from .cost_model import epilogue_code_bytes
from .cutedsl_printer import BodyPrinter
from .launching import GemmLaunch, numbered_kernels, replace_rows
from .place_reductions import levels
from .row_shape import THREADS, row_shape
from .staging import is_vector, shared_memory

_DUPLICATED_BYTES = 48 * 1024
"""The longest epilogue of which the instruction cache holds two copies, for whole and for ragged tiles."""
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


def _target(kernel: tile.GemmOp) -> Target:
    function = kernel.parent_op()
    assert isinstance(function, tile.FuncOp)
    if (name := function.attr("target") or "sm_90a") not in TARGETS:
        raise error(function, f"target must be one of {', '.join(TARGETS)}, not {name!r}")
    return TARGETS[name]


def _mainloop(launch: GemmLaunch, target: Target) -> tuple[str, str, dict[str, object]]:
    """The imports, the class and the arguments that make the kernel."""
    first = launch.matmuls[0]
    arguments: dict[str, object] = {
        "schedule": launch.schedule,
        "elements": tuple(_PTX_TYPES.get(each, str(each)) for each in first.elements),
        "k_major": launch.k_major,
        "accumulators": launch.kernel.accumulators,
        "covered": launch.covered,
        "promotes": first.promotes,
        "cut": first.attr("cut"),
    }
    if launch.schedule.mainloop == "wgmma" and target.wgmma:
        imports = (
            "from fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule"
        )
        return imports, "HopperGemm", arguments
    if launch.schedule.mainloop != "mma_sync":
        raise error(
            launch.kernel, f"emit-cutedsl has no {launch.schedule.mainloop} mainloop for {target.machine}"
        )
    arguments["promotes"] = portable_tiling.promotes(first, target)
    if portable_tiling.widens(first, target):
        arguments |= {"elements": ("bf16", "bf16"), "widens": True}
    imports = "from fgc.backends.cutedsl.portable import PortableGemm\n"
    return imports + "from fgc.backends.portable_schedule import PortableSchedule", "PortableGemm", arguments


def _gemm(launch: GemmLaunch, fast_math: bool) -> None:
    kernel, printer = launch.kernel, BodyPrinter(launch.kernel, fast_math, launch.tile)

    first, routes = launch.matmuls[0], {op: op.attr("via") for op in kernel.all(tile.AccessOp)}
    imports, kind, arguments = _mainloop(launch, target := _target(kernel))
    if "tma" in routes.values() and ("plain" in routes.values() or kind != "HopperGemm"):
        raise error(kernel, 'only the wgmma mainloop has routes via "tma", and then none via "plain"')
    if first.ends:
        printer.groups(first)
    if launch.schedule.dynamic:
        printer.lines.append(f"t.counter = {printer.buffer(_zeroed_counter(kernel))}")
    if kernel.all(tile.ReduceOp) and epilogue_code_bytes(kernel, launch.schedule) > _DUPLICATED_BYTES:
        printer.lines.append("t.masks_every_tile = True")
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
        elif isinstance(op, tile.AccessOp) and routes[op] == "plain":
            printer.transfer(op, *launch.plain_transfer(op))
        elif isinstance(op, tile.AccessOp) and routes[op] == "shared" and not is_vector(op):
            raise error(op, 'only a load that depends on the column alone can go via "shared"')
        else:
            printer.op(op)
    shared_bytes, room = shared_memory(launch.schedule, launch.needs, routes).size, target.shared_bytes
    if shared_bytes > room:
        raise error(kernel, f"the schedule needs {shared_bytes} bytes of shared memory, of {room}")
    launch.replace(printer, printer.source(imports, len(launch.viewed), kind, arguments), shared_bytes)
