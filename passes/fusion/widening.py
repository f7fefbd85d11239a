"""Writes a matmul of MX, NVFP4 or fp4 operands as one of bf16, whose operands are plain maths."""

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.types import Element, type_of
from ...dialects.epi.matmul import plain_matmul_class, scale_layout
from ..rewriting import Builder


def widened_operand(matmul: epi.Matmul, side: int) -> SSAValue:
    """Each element times its scale. That has no more digits than bf16 holds."""
    b, value = Builder(matmul.op), matmul.operands[side]
    if matmul.scales:
        scales, block = matmul.scales[side], matmul.attr(f"block_{'ab'[side]}")
        held = type_of(value).with_element(type_of(scales).element)
        layout = scale_layout(matmul.attr("scale_layout"), side)
        value = b("mul", value, b.op(epi.SpreadScalesOp, [scales], held, block=block, layout=layout))
    return b.cast(value, Element.bf16)


def widened_matmul(matmul: epi.Matmul, b_operand: SSAValue) -> epi.Matmul:
    """Replaces a matmul, given its widened B."""
    b, ends = Builder(matmul.op), [matmul.ends] if matmul.ends else []
    result = b.op(plain_matmul_class(bool(ends), False), [widened_operand(matmul, 0), b_operand, *ends])
    b.replace(matmul.op, [result])
    assert isinstance(result.owner, epi.MatmulLikeOp)
    return result.owner.matmuls[0]
