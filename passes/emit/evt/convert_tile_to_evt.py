"""The `convert-tile-to-evt` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ....dialects import epi, evt, tile
from ....dialects.core.attributes import get_attrs, set_attr
from ....dialects.core.diagnostics import error
from ....dialects.core.ops import PlainOp
from ....dialects.core.types import Element, ScalarType, type_of
from ...schedule.mainloops import scheduled_mainloop
from ...schedule.views import is_clipped, is_transposed
from ..launching import kernels_of
from .limits import OTHER_BACKEND


@dataclass(frozen=True)
class ConvertTileToEvt(ModulePass):
    """Write each kernel as visitor nodes, and sort a GEMM's into sweeps over its accumulator."""

    name = "convert-tile-to-evt"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_of(op, self.name):
            if isinstance(kernel, evt.GemmOp | evt.RowsOp):
                continue
            is_gemm = isinstance(kernel, tile.GemmOp)
            for term in kernel.all(tile.TermOp):
                if isinstance(term, tile.AddendOp) or not term.is_plain:
                    raise error(
                        term,
                        f"the evt backend cannot sum, gather, slice or compute operands; {OTHER_BACKEND}",
                    )
            if is_gemm and kernel.attr("joined"):
                raise error(kernel, f"the evt backend cannot join GEMMs in one launch; {OTHER_BACKEND}")
            if is_gemm:
                scheduled_mainloop(kernel, self.name, "evt")
                for store in kernel.all(tile.StoreOp):  # its schedule may have been chosen for CuTeDSL
                    if is_clipped(store) or is_transposed(store):
                        set_attr(store, "via", "direct")
            kind = evt.GemmOp if is_gemm else evt.RowsOp
            graph = kind.build(kernel.sym_name, attrs=get_attrs(kernel), location=kernel.location)
            graph.body.add_ops(_nodes(kernel))
            if isinstance(graph, evt.GemmOp):
                _in_sweeps(graph)
            assert kernel.parent is not None
            kernel.parent.insert_op_before(graph, kernel)
            kernel.parent.erase_op(kernel)


def _nodes(kernel: tile.KernelOp) -> list[Operation]:
    nodes: list[Operation] = []
    values: dict[SSAValue | tuple[SSAValue, Element], SSAValue] = {}
    output, facts = next(filter(evt.fits_output, kernel.all(tile.StoreOp)), None), kernel.facts

    def node(value: SSAValue, element: Element, user: Operation) -> SSAValue:
        if not isinstance(value.type, ScalarType):
            return value
        if value not in values:
            nodes.append(scalar := evt.ScalarOp.build([value], location=user.location, facts=facts))
            values[value] = scalar.result
        if element is not value.type.element and (value, element) not in values:
            cast = epi.POINTWISE["cast"].build(
                [values[value]], {"to": element}, location=user.location, facts=facts
            )
            nodes.append(cast)
            values[value, element] = cast.result
        return values.get((value, element), values[value])

    for op in kernel.body.ops:
        assert isinstance(op, PlainOp)
        given = [type_of(value).element for value in op.operands]
        wanted = evt.operand_elements(op) if isinstance(op, epi.PointwiseOp) else given
        operands = [node(value, element, op) for value, element in zip(op.operands, wanted, strict=True)]
        kind = evt.OutputOp if op is output else evt.NODES.get(type(op), type(op))
        types = [type_of(result) for result in op.results]
        nodes.append(built := kind.build(operands, op.attributes, types, location=op.location, facts=facts))
        for old, new in zip(op.results, built.results, strict=True):
            values[old], new.name_hint = new, old.name_hint
    return nodes


def _in_sweeps(graph: evt.GemmOp) -> None:
    """Moves each node to the first sweep that needs it, and puts an `evt.next_sweep` before each new one."""
    sweeps, nodes = tile.Sweeps(graph), list(graph.body.ops)
    by_sweep: list[list[Operation]] = [[] for _ in range(max(sweeps.ready.values()) + 1)]
    for op in nodes:
        set_attr(op, "sweep", None)
        by_sweep[sweeps.needed[op]].append(graph.body.detach_op(op))
    for number, ops in enumerate(by_sweep):
        graph.body.add_ops([evt.NextSweepOp.build(location=nodes[0].location), *ops] if number else ops)
