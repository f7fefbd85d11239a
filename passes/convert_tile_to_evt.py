"""The `convert-tile-to-evt` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import epi, evt, tile
from ..dialects.attributes import get_attrs
from ..dialects.base import PlainOp
from ..dialects.diagnostics import error
from ..dialects.types import Element, ScalarType, type_of
from .evt_limits import check_ops, objection
from .launching import numbered_kernels
from .select_schedule import schedule_of
from .tiling import needs_of


@dataclass(frozen=True)
class ConvertTileToEvt(ModulePass):
    """Write each kernel as visitor nodes, and sort a GEMM's into passes over its accumulator."""

    name = "convert-tile-to-evt"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel, _ in numbered_kernels(op, self.name):
            if isinstance(kernel, evt.GemmOp | evt.RowsOp):
                continue
            check_ops(kernel)
            is_gemm = isinstance(kernel, tile.GemmOp)
            if is_gemm:
                check_schedule(kernel, self.name)
            kind = evt.GemmOp if is_gemm else evt.RowsOp
            graph = kind.build(kernel.sym_name, attrs=get_attrs(kernel), location=kernel.location)
            nodes = _nodes(kernel)
            graph.body.add_ops(_in_passes(nodes) if is_gemm else nodes)
            assert kernel.parent is not None
            kernel.parent.insert_op_before(graph, kernel)
            kernel.parent.erase_op(kernel)


def check_schedule(gemm: tile.GemmOp, user: str) -> None:
    if reason := objection(schedule_of(gemm, user), needs_of(gemm), gemm.attr("k_major")[1]):
        raise error(gemm, reason)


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


def _in_passes(nodes: list[Operation]) -> list[Operation]:
    """Stores and reductions go as early as they can, and other nodes in the first pass that needs them."""
    ready: dict[object, int] = {}
    for op in nodes:
        ready[op] = max((ready.get(v.owner, 0) for v in op.operands), default=0) + isinstance(
            op, tile.ReduceOp
        )
    needed: dict[object, int] = {}
    for op in reversed(nodes):
        if isinstance(op, tile.ReduceOp) or op not in needed:
            needed[op] = ready[op]
        for value in op.operands:
            wanted = needed[op] - isinstance(op, tile.ReduceOp)
            needed[value.owner] = min(needed.get(value.owner, wanted), wanted)
    ordered: list[Operation] = []
    for number in range(max(ready.values()) + 1):
        ordered += [evt.NextPassOp.build(location=nodes[0].location)] if number else []
        ordered += [op for op in nodes if needed[op] == number]
    return ordered
