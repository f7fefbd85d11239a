"""An operand that a mainloop computes on its way to the tensor cores, as `fuse-prologues` marks it."""

from collections.abc import Sequence

from ..core.diagnostics import CompileError
from ..core.factors import ONE
from ..core.ops import MANY, OpInputs
from ..core.types import Element, TensorType, ValueType
from .base import EpiOp

COMPUTABLE = (Element.bf16, Element.f16)
"""The types of the operands that a prologue can give."""


class PrologueOp(EpiOp):
    """Gives its first operand, which the matmuls that use it then compute themselves, with no copy.

    Any further operands are f32 of the same shape. For each it gives the sums along the last axis, which the
    mainloop adds up as it goes along K. The first result must then be an A.
    """

    name = "epi.prologue"
    arity = range(1, MANY)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        operand, *terms = given.operands
        if operand.element not in COMPUTABLE or len(operand.shape) < 2:
            raise CompileError(f"epi.prologue takes a matrix of bf16 or f16, not {operand}")
        if any(each != operand.with_element(Element.f32) for each in terms):
            raise CompileError(f"what epi.prologue sums must be {operand.with_element(Element.f32)}")
        return [operand, *[TensorType.of(Element.f32, (*operand.shape[:-1], ONE))] * len(terms)]
