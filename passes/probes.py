"""The views of a function whose layouts, at a call, decide which variant suits it."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from ..dialects import tile
from ..dialects.types import Element
from ..runtime.native import UNALIGNED_SHIFT
from .views import TensorView, b_index, is_k_major, only_k_major, operand_view, tile_view

_PROBED_GEMMS = 8


class Unaligned(NamedTuple):
    """Which of a GEMM's tensors TMA cannot take where they lie."""

    a: bool = False
    b: bool = False
    epilogue: bool = False

    @staticmethod
    def of(bits: int, gemm: int) -> "Unaligned":
        """Those that the bits of `Variant.flipped` name for the GEMM with this number."""
        return Unaligned(*(bool(bits >> UNALIGNED_SHIFT + 3 * gemm + i & 1) for i in range(3)))


def flips_of(bits: int, gemm: int) -> int:
    """Bit 0 or 1 is set if this GEMM's A or B comes with its other axis contiguous."""
    return bits % (1 << UNALIGNED_SHIFT) >> 2 * gemm & 3


class ProbedView(NamedTuple):
    """The fields of a `Probe`."""

    tensor: SSAValue
    view: TensorView
    written: bool
    flip: int | None
    turns: bool
    unaligned: int | None


def expected_k_major(gemm: tile.GemmOp) -> tuple[bool, ...]:
    """Whether K is the contiguous axis of A and of B, unless they are flipped."""
    indices = gemm.all(tile.MatmulOp)[0].indices
    return tuple(only or is_k_major(index) for index, only in zip(indices, only_k_major(gemm), strict=True))


def probed_views(function: tile.FuncOp, gathers: bool, chooses: bool) -> Iterator[ProbedView]:
    """With `gathers`, any operand may be read flipped. With `chooses`, alignment may change a kernel."""
    gemms = (kernel for kernel in function.kernels if isinstance(kernel, tile.GemmOp))
    for number, gemm in enumerate(gemms):
        matmuls, fixed, k_major = gemm.all(tile.MatmulOp), only_k_major(gemm), expected_k_major(gemm)
        counts = chooses and number < _PROBED_GEMMS and not matmuls[0].widens
        unaligned = [UNALIGNED_SHIFT + 3 * number + i if counts else None for i in range(3)]
        operands = [(0, matmuls[0], matmuls[0].indices[0])]
        operands += [(1, op, b_index(op) or op.indices[1]) for op in matmuls]
        for side, op, index in operands if matmuls[0].elements[0] is not Element.f4E2M1FN else ():
            flips = (gathers or not fixed[side]) and 2 * number < UNALIGNED_SHIFT
            view, flip = operand_view(index, "mj"[side], k_major[side]), 2 * number + side if flips else None
            yield ProbedView(op.operands[side], view, False, flip, not fixed[side], unaligned[side])
        for op in gemm.all(tile.AccessOp) if counts else ():
            if view := next(filter(None, (tile_view(op, width, gemm.facts) for width in (16, 32, 64))), None):
                yield ProbedView(op.tensor, view, isinstance(op, tile.StoreOp), None, False, unaligned[2])
