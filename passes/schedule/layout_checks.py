"""How a GEMM's operands lie, and the views whose layouts, at a call, decide which variant suits it."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...backends.variant import (
    GEMMS_WITH_TRANSPOSED,
    GEMMS_WITH_UNALIGNED,
    TRANSPOSED,
    UNALIGNED,
    LayoutFlag,
    OperandLayouts,
)
from ...dialects import tile
from ...dialects.core.types import Element
from .views import (
    EPILOGUE_WIDTHS,
    TensorView,
    is_k_major,
    only_k_major,
    operand_view,
    tile_view,
    transposed_view,
)


def _expected_k_major(gemm: tile.GemmOp) -> tuple[bool, ...]:
    """Whether K is the contiguous axis of A and of B, unless a call transposes them."""
    pairs = zip(gemm.matmul.indices, only_k_major(gemm), strict=True)
    return tuple(only or is_k_major(index) for index, only in pairs)


def lying_k_major(gemm: tile.GemmOp, layouts: OperandLayouts) -> tuple[bool, ...]:
    """Whether K is the contiguous axis of A and of B."""
    a, b = _expected_k_major(gemm)
    return a != layouts.a_transposed, b != layouts.b_transposed


def readable_k_major(gemm: tile.GemmOp, layouts: OperandLayouts) -> tuple[bool, ...]:
    """The same for a mainloop that loads by TMA. The host copies what it cannot read as it lies."""
    return tuple(
        only or lies for only, lies in zip(only_k_major(gemm), lying_k_major(gemm, layouts), strict=True)
    )


def check_majors(gemm: tile.GemmOp) -> None:
    """Raises ValueError if TMA and the tensor cores cannot read the operands as `majors` says."""
    if any(only and not given for only, given in zip(only_k_major(gemm), gemm.k_major, strict=True)):
        raise ValueError("these operands can only be K-major")


class CheckedView(NamedTuple):
    """The fields of a `LayoutCheck`."""

    tensor: SSAValue
    view: TensorView
    written: bool
    transposed: LayoutFlag | None
    transposes: bool
    unaligned: LayoutFlag | None


def checked_views(function: tile.FuncOp, any_major: bool, by_alignment: bool) -> Iterator[CheckedView]:
    """With `any_major`, any operand may be read transposed. With `by_alignment`, alignment matters too."""
    for number, gemm in enumerate(function.gemms):
        if gemm.attr("schedule") and gemm.attr("schedule").given.get("mainloop") == "none":
            continue  # a tile kernel checks layouts on the device
        first, fixed, k_major = gemm.matmul, only_k_major(gemm), _expected_k_major(gemm)
        aligns = by_alignment and number < GEMMS_WITH_UNALIGNED and not first.widens
        unaligned = [LayoutFlag(number, kind) if aligns else None for kind in UNALIGNED]
        # The host copies an addend's operand that lies otherwise, and what threads copy may lie in any way.
        operands = [(0, first), *((1, op) for op in gemm.all(tile.MatmulOp))]
        operands = [(side, op) for side, op in operands if not (op.gathered[side] or op.prologue(side))]
        for side, op in operands if first.elements[0] is not Element.f4E2M1FN else ():
            may_transpose = (any_major or not fixed[side]) and number < GEMMS_WITH_TRANSPOSED
            transposed = LayoutFlag(number, TRANSPOSED[side]) if may_transpose else None
            view = operand_view(op, side, k_major[side])
            yield CheckedView(op.operands[side], view, False, transposed, not fixed[side], unaligned[side])
        for op in gemm.all(tile.AccessOp) if aligns else ():
            views = (tile_view(op, width, gemm.facts) for width in EPILOGUE_WIDTHS)
            if view := next(filter(None, views), None) or transposed_view(op):
                yield CheckedView(op.tensor, view, isinstance(op, tile.StoreOp), None, False, unaligned[2])
