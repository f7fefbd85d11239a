"""The ops that stand for several reductions or many pointwise ops. No kernel holds them as they are."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.kinds import among
from ..core.ops import OpInputs
from ..core.types import Element, TensorType, ValueType, type_of
from .base import EpiOp, axis_of, require_outside_kernels, widened
from .shape import AlongAxisOp, margin


class CompositeOp(EpiOp):
    def check(self) -> None:
        require_outside_kernels(self)


class SoftmaxOp(CompositeOp, AlongAxisOp):
    name = "epi.softmax"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        axis_of(given.attrs["axis"], operand)
        return [operand.with_element(Element.f32)]


class TopKOp(CompositeOp):
    """The greatest values along the last axis, and their positions."""

    name = "epi.topk"
    arity = 1
    attrs: ClassVar = {"k": among(range(1, 33))}

    @staticmethod
    def _margin(operand: ValueType, k: int) -> Dim:
        size = operand.shape[axis_of(-1, operand)]
        return margin(size, Dim.of(k), f"epi.topk cannot take {k} values from an axis of {size}")

    def margins(self) -> Iterable[Dim]:
        return (self._margin(type_of(self.operands[0]), self.attr("k")),)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,), k = given.operands, given.attrs["k"]
        cls._margin(operand, k)
        elements = widened(operand.element), Element.i64
        return [TensorType.of(element, (*operand.shape[:-1], k)) for element in elements]


class RandomOp(CompositeOp):
    """Uniform values in the shape of its first operand, from a seed and an offset."""

    name = "epi.random"
    arity = 3

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        like, *counters = given.operands
        for what, each in zip(("seed", "offset"), counters, strict=True):
            if each.shape or each.element not in (Element.i32, Element.i64):
                raise CompileError(f"the {what} of epi.random must be i64 or tensor<i64>, not {each}")
        return [TensorType.of(Element.f32, like.shape)]


PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PHILOX_ROUNDS = 10
UNIFORM_BITS = 23
"""A value is the middle of one of this many bits' intervals, which f32 holds exactly."""
