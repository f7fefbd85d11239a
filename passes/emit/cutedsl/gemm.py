"""Prints a GEMM for CuTeDSL: its epilogue as a graph, and an instance of its mainloop's kernel class."""

from collections.abc import Mapping

from ....backends.schedule import Schedule
from ....backends.stream_k import slot_bytes
from ....backends.targets import Target
from ....dialects import epi, tile
from ....dialects.core.diagnostics import error
from ....dialects.core.dims import Dim, product
from ....dialects.core.ops import function_of
from ....dialects.core.types import Element, type_of
from ...schedule.problem import epilogue_code_bytes
from ...schedule.staging import is_vector, row_run, shared_memory
from ...schedule.views import is_clipped, is_pooled, is_transposed, needs_a_warp
from ..launching import GemmLaunch, add_workspace
from .printer import BodyPrinter
from .prologues import print_prologue

_DUPLICATED_BYTES = 48 * 1024
"""The longest epilogue of which the instruction cache holds two copies, one of them for the usual tile."""
_PTX_TYPES = {
    Element.f32: "tf32",
    Element.f8E4M3FN: "e4m3",
    Element.f8E5M2: "e5m2",
    Element.i8: "s8",
    Element.ui8: "u8",
}


def emit_tma_gemm(
    gemm: tile.GemmOp,
    schedule: Schedule,
    kernel_class: str,
    arguments: Mapping[str, object],
    target: Target,
    fast_math: bool,
) -> None:
    """For a mainloop that loads its operands by TMA."""
    if {op.attr("via") for op in gemm.all(tile.AccessOp) if not needs_a_warp(op)} >= {"tma", "plain"}:
        raise error(gemm, 'a kernel cannot load and store both via "tma" and via "plain"')
    emit_gemm(GemmLaunch(gemm, schedule, by_tma=True), kernel_class, arguments, target, fast_math)


def _added_in_place(op: tile.AccessOp) -> tile.LoadOp | None:
    """The input that an f32 store only adds to, if the two may be one tensor. TMA can then do the adding."""
    total, function = op.values[0].owner, function_of(op.kernel)
    is_sum = isinstance(total, epi.PointwiseOp) and total.mnemonic == "add" and total.result.has_one_use()
    if not is_sum or len(op.values) > 1 or is_clipped(op) or is_transposed(op):
        return None
    assert isinstance(total, epi.PointwiseOp) and isinstance(function, tile.FuncOp)
    pairs = [(function.returned[i], function.body.args[j]) for i, j in function.attr("in_place")]
    loads = (each.owner for each in total.operands if each.has_one_use() and each.type == total.result.type)
    addends = (
        load
        for load in loads
        if isinstance(load, tile.LoadOp) and (op.tensor, load.tensor) in pairs and load.tensor.has_one_use()
    )
    fitting = (load for load in addends if load.index == op.index and load.attr("via") == "tma")
    return next(fitting, None) if type_of(op.tensor).element is Element.f32 else None


def emit_gemm(
    launch: GemmLaunch, kernel_class: str, arguments: Mapping[str, object], target: Target, fast_math: bool
) -> None:
    """`arguments` add to those that every GEMM's kernel class takes, or replace them."""
    kernel, printer = launch.kernel, BodyPrinter(launch.kernel, fast_math, launch.tile)
    first, copy_kinds = kernel.matmul, {op: op.attr("via") for op in kernel.all(tile.AccessOp)}
    arguments = {
        "schedule": launch.schedule,
        "elements": tuple(_PTX_TYPES.get(each, str(each)) for each in first.elements),
        "k_major": launch.k_major,
        "accumulators": kernel.accumulators,
        "covered": launch.covered,
        "promotes": first.promotes,
        "grouped_axis": first.attr("grouped_axis"),
        **arguments,
    }
    if first.ends:
        printer.groups(first)
    if (
        first.attr("grouped_axis") == "m"
        and (function := function_of(kernel))
        and function.attr("skip_ungrouped_rows")
    ):
        printer.lines.append("t.skips_ungrouped_rows = True")
    if launch.schedule.dynamic:
        counter = add_workspace(kernel, "counter", Element.i32, Dim.of(1), written=0)
        printer.lines.append(f"t.counter = {printer.buffer(counter)}")
    most_clusters = None
    if launch.schedule.stream_k:
        most_clusters = target.multiprocessors // launch.schedule.cluster
        words = target.multiprocessors * slot_bytes(launch.schedule) // 4
        sums = add_workspace(kernel, "partial_sums", Element.i32, Dim.of(words))
        printer.lines.append(f"t.partial_sums = {printer.buffer(sums)}")
    has_cases = kernel.all(tile.ReduceOp) or any(
        kind == "shared" and row_run(op) for op, kind in copy_kinds.items()
    )
    if has_cases and epilogue_code_bytes(kernel, launch.schedule, fast_math) > _DUPLICATED_BYTES:
        printer.lines.append("t.has_one_epilogue = True")
    if prologue := launch.needs.prologue:  # first, as the views of every term's A depend on its boxes
        stage = prologue.stage(launch.schedule)
        printer.lines.append(f"t.tile_k, t.stage_bytes = {stage.tile_k}, {stage.size}")
        for op, boxes in zip(kernel.prologues, stage.boxes, strict=True):
            print_prologue(printer, launch, op, boxes)
    for addend in kernel.all(tile.AddendOp):
        printer.addend(
            addend, launch.left(addend), [each for *_, each in launch.accumulators(addend) if each]
        )
    if not first.prologue(0):
        printer.operand(first, 0, launch.left())
    for op in kernel.body.ops:
        if isinstance(op, tile.AddendOp | tile.PrologueOp):
            continue
        if isinstance(op, tile.MatmulOp):
            for value, columns, segment in launch.accumulators(op):
                if segment:
                    printer.operand(op, 1, segment)
                printer.define(
                    value, f"t.accumulator({', '.join(map(str, [columns.first, *columns.splits]))})"
                )
        elif isinstance(op, tile.AccessOp) and copy_kinds[op] == "tma":
            addend = _added_in_place(op) if fast_math else None
            source, view = launch.transfer(op, added=addend is not None)
            printer.transfer(op, source, view, pooled=is_pooled(op, launch.schedule))
            if addend:
                tensors = (printer.buffer(each.tensor) for each in (addend, op))
                given = (
                    printer.value(addend.results[0]),
                    *tensors,
                    printer.dim(product(type_of(op.tensor).shape)),
                )
                printer.lines.append(f"t.adds_in_place({', '.join(given)})")
        elif isinstance(op, tile.AccessOp) and copy_kinds[op] == "plain":
            printer.transfer(op, *launch.plain_transfer(op))
        elif isinstance(op, tile.AccessOp) and copy_kinds[op] == "shared" and not is_vector(op):
            raise error(op, 'only a load that runs of rows share can go via "shared"')
        else:
            printer.op(op)
    shared_bytes, room = shared_memory(launch.schedule, launch.needs, copy_kinds).size, target.shared_bytes
    if shared_bytes > room:
        raise error(kernel, f"the schedule needs {shared_bytes} bytes of shared memory, of {room}")
    launch.replace(
        printer, printer.source(len(launch.viewed), kernel_class, arguments), shared_bytes, most_clusters
    )
