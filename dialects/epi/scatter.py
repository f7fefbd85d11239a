"""Writing rows at computed positions."""

from collections.abc import Sequence
from typing import ClassVar

from ..core.diagnostics import CompileError
from ..core.kinds import one_of
from ..core.ops import OpInputs
from ..core.types import Element, TensorType, ValueType
from .base import EpiOp, widened

_ADDABLE = (Element.f32, Element.f16, Element.bf16, Element.i32, Element.i64)


def check_scatter(name: str, operands: Sequence[ValueType], adds: bool) -> None:
    """`operands` are the destination, the index and the rows."""
    destination, index, rows = operands
    if not destination.shape:
        raise CompileError(f"the destination of {name} needs at least one axis, not {destination}")
    if index.element.is_float:
        raise CompileError(f"the index of {name} must hold integers, not {index.element}")
    if adds and not isinstance(index, TensorType):
        raise CompileError(f"the index of {name} must be a tensor where it adds, not {index}")
    element = rows.element if adds else destination.element
    if rows != (wanted := TensorType.of(element, (*index.shape, *destination.shape[1:]))):
        raise CompileError(f"the rows that {index} puts in {destination} must be {wanted}, not {rows}")
    if element.is_packed and (adds or len(destination.shape) < 2):
        raise CompileError(f"two {element} share a byte, so {name} can only replace whole rows of them")
    if adds and destination.element not in _ADDABLE:
        raise CompileError(f"{name} adds to f32, f16, bf16, i32 or i64, not to {destination.element}")
    if adds and widened(destination.element, element) is not widened(destination.element):
        raise CompileError(f"{name} cannot add {element} to {destination.element}; add an epi.cast")


class ScatterOp(EpiOp):
    """Its first operand, with the rows that the second names replaced by, or added to, those of the third."""

    name = "epi.scatter"
    arity = 3
    attrs: ClassVar = {"combine": one_of("replace", "add").optional("replace")}

    @property
    def adds(self) -> bool:
        return self.attr("combine") == "add"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        check_scatter(cls.name, given.operands, given.attrs["combine"] == "add")
        return given.operands[:1]
