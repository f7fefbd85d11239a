"""What fgc's own SM100 mainloop cannot multiply. Fusion asks of an `epi` op, and scheduling of a kernel."""

from typing import NamedTuple

from ....backends.targets import Target
from ....dialects import epi, tile
from ....dialects.core.types import Element, type_of
from ...indexing import widens
from ...operands import matmul_operands
from ..views import is_k_major


class _Product(NamedTuple):
    element: Element
    widens: bool
    grouped_axis: str | None
    k_major: bool  # every A and B
    has_prologue: bool


def _of_kernel(gemm: tile.GemmOp) -> _Product:
    op = gemm.matmul
    return _Product(
        op.elements[0],
        op.widens,
        op.attr("grouped_axis"),
        all(is_k_major(index) for each in gemm.all(tile.MatmulOp) for index in each.indices),
        bool(gemm.prologues),
    )


def _of_op(op: epi.MatmulLikeOp) -> _Product:
    first = op.matmuls[0]
    operands = [each for term in op.terms for each in list(matmul_operands(term, op.facts))[:2]]
    return _Product(
        type_of(first.operands[0]).element,
        widens(first),
        first.grouped_axis,
        all(is_k_major(each.index) for each in operands),
        any(each.prologue for each in operands),
    )


def lacking(op: epi.MatmulLikeOp | tile.GemmOp, target: Target) -> str | None:
    """Completes "tcgen05 cannot take ..."."""
    p = _of_kernel(op) if isinstance(op, tile.GemmOp) else _of_op(op)
    limits = {
        "an operand that a prologue computes": p.has_prologue,
        "integers on sm_103a": p.element in (Element.i8, Element.ui8) and target.machine == "sm_103a",
        "fp4 or microscaled operands in groups along K": p.widens and p.grouped_axis == "k",
        "an fp4 operand whose last axis is not K": p.element.is_packed and not p.k_major,
    }
    return next((what for what, applies in limits.items() if applies), None)
