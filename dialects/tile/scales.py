"""Which block scales a kernel can apply, and where the blocked layout keeps them."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ..core import factors
from ..core.dims import Dim, Facts
from ..core.factors import Factor
from ..core.types import Element, type_of
from ..epi.matmul import FP8, SCALED_DEPTH

MICROSCALED = {
    (Element.f8E4M3FN, Element.f8E8M0FNU): 32,
    (Element.f8E5M2, Element.f8E8M0FNU): 32,
    (Element.f4E2M1FN, Element.f8E8M0FNU): 32,
    (Element.f4E2M1FN, Element.f8E4M3FN): 16,
}
"""MXFP8, MXFP4 and NVFP4: for the types of an operand and its scales, how many terms share a scale."""


def is_microscaled(
    a: SSAValue, scales: Sequence[SSAValue], block_a: Sequence[int], block_b: Sequence[int]
) -> bool:
    depths = {MICROSCALED.get((type_of(a).element, type_of(each).element)) for each in scales}
    return len(depths) == 1 and (*block_a, *block_b) == (1, *depths, *depths, 1)


def blocked_axis(across: Factor, along: Factor, facts: Facts) -> factors.Axis:
    """Where `to_blocked` puts an element of a matrix, given its whole row and column coordinates."""
    row, column = across.source, along.source
    digits = (
        (row, 128, across.size.ceildiv(128)),
        (column, 4, along.size.ceildiv(4)),
        *((row, 1, 32), (row, 32, 4), (column, 1, 4)),
    )
    return factors.axis(*(Factor(name, Dim.of(step), facts.simplify(Dim.of(n))) for name, step, n in digits))


def scaling_objection(element: Element, block_a: Sequence[int], block_b: Sequence[int]) -> str | None:
    """Why a kernel cannot apply such scales to its partial sums, if it cannot."""
    if element is Element.f4E2M1FN:
        return (
            f"these scales are not supported on the GPU; {element} takes f8E8M0FNU for blocks of 1 x 32, "
            "or f8E4M3FN for 1 x 16"
        )
    if element not in FP8:
        return f"scales on {element} operands are not supported on the GPU; they need fp8 or fp4"
    if block_a[1] % SCALED_DEPTH or block_b[0] % SCALED_DEPTH:
        return (
            f"these blocks are not supported on the GPU; along K they must be multiples of {SCALED_DEPTH}, "
            "unless they are 1 x 32 with scales of f8E8M0FNU"
        )
    return None
