"""The pointwise ops of `epi`, one row of a table each, and constants."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar

from ..core.diagnostics import CompileError
from ..core.kinds import (
    BOOL,
    ELEMENT,
    NUMBER,
    Kind,
    one_of,
)
from ..core.ops import OpInputs
from ..core.types import Element, ScalarType, TensorType, ValueType, type_of
from .base import EpiOp, broadcast, widened

_F32_OVERFLOW = 2.0**128 - 2.0**103


class ConstantOp(EpiOp):
    """A scalar. Its value is rounded to its type when it is used."""

    name = "epi.constant"
    attrs: ClassVar = {"value": NUMBER}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        value = given.attrs["value"]
        if isinstance(value, bool):
            fitting = [Element.i1]
        else:
            integers = (Element.i32, Element.i64) if isinstance(value, int) else ()
            fitting = [each for each in integers if -(1 << each.bits - 1) <= value < 1 << each.bits - 1]
            if (fitting or given.written or not integers) and not _F32_OVERFLOW <= abs(value) < math.inf:
                fitting.append(Element.f32)
        if not fitting:
            raise CompileError(f"{value} does not fit {'i64' if isinstance(value, int) else 'f32'}")
        written = given.written[0].element if given.written else None
        return [ScalarType.of(written if written in fitting else fitting[0])]


class Family(Enum):
    """How a pointwise op's types follow from its operands'."""

    ARITHMETIC = auto()  # widens
    FLOAT = auto()  # works in f32, on integers too
    LOGIC = auto()  # integers only, and keeps i1
    SHIFT = auto()  # integers only
    COMPARE = auto()
    SELECT = auto()
    CAST = auto()
    BITCAST = auto()


class PointwiseOp(EpiOp):
    """An op applied to each element of its broadcast operands. On scalars alone it gives a scalar."""

    family: ClassVar[Family]

    @classmethod
    def computes_in(cls, operands: Sequence[Element]) -> Element:
        """The type that operands are converted to first. The condition of `select` stays i1."""
        match cls.family:
            case Family.FLOAT:
                return Element.f32
            case Family.BITCAST:
                return operands[0]
            case Family.LOGIC if all(each is Element.i1 for each in operands):
                return Element.i1
            case _:
                return widened(*operands)

    @property
    def compute_element(self) -> Element:
        return self.computes_in([type_of(operand).element for operand in self.operands])

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        element = cls._result_element(given)
        if all(isinstance(operand, ScalarType) for operand in given.operands):
            return [ScalarType.of(element)]
        shape = broadcast([operand.shape for operand in given.operands])
        if shape is None:
            listed = " and ".join(str(operand) for operand in given.operands if operand.shape)
            raise CompileError(f"{cls.name} cannot broadcast {listed}{_reshape_hint(given.operands)}")
        return [TensorType.of(element, shape)]

    @classmethod
    def _result_element(cls, given: OpInputs) -> Element:
        elements = [operand.element for operand in given.operands]
        first, to = elements[0], given.attrs.get("to", Element.f32)
        match cls.family:
            case Family.LOGIC | Family.SHIFT if floats := [each for each in elements if each.is_float]:
                raise CompileError(f"{cls.name} takes integers, not {floats[0]}")
            case Family.SELECT if first is not Element.i1:
                raise CompileError(f"the condition of epi.select must be i1, not {first}; use epi.cmp")
            case Family.CAST if to is Element.f8E8M0FNU and given.attrs["round"] is None:
                raise CompileError('a cast to f8E8M0FNU needs {round = "up"} or {round = "down"}')
            case Family.CAST if to is not Element.f8E8M0FNU and given.attrs["round"] is not None:
                raise CompileError(f"a cast to {to} rounds to nearest; only f8E8M0FNU takes 'round'")
            case Family.BITCAST if first.bits != to.bits:
                raise CompileError(
                    f"epi.bitcast needs equal widths: {first} has {first.bits} bits, {to} {to.bits}"
                )
            case Family.CAST | Family.BITCAST:
                return to
            case Family.COMPARE:
                return Element.i1
            case _:
                return cls.computes_in(elements)


def _reshape_hint(operands: Sequence[ValueType]) -> str:
    """Suggests trailing axes of size 1, where they would line a lower-rank operand up."""
    widest = max((operand.shape for operand in operands), key=len)
    for operand in operands:
        if broadcast([operand.shape, widest]) is None:
            for ones in range(1, len(widest) - len(operand.shape) + 1):
                padded = TensorType.of(operand.element, (*operand.shape, *[1] * ones))
                if broadcast([padded.shape, widest]) is not None:
                    return f"; axes line up from the right, so reshape {operand} to {padded}"
    return ""


_TABLE: tuple[tuple[str, int, Family, Mapping[str, Kind]], ...] = (
    ("neg abs relu", 1, Family.ARITHMETIC, {}),
    ("recip sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf erfc", 1, Family.FLOAT, {}),
    ("sigmoid silu softplus floor ceil round trunc", 1, Family.FLOAT, {}),
    ("gelu", 1, Family.FLOAT, {"approximate": one_of("none", "tanh").optional("none")}),
    ("not", 1, Family.LOGIC, {}),
    ("add sub mul div rem min max", 2, Family.ARITHMETIC, {}),
    ("pow", 2, Family.FLOAT, {}),
    ("and or xor", 2, Family.LOGIC, {}),
    ("shl", 2, Family.SHIFT, {}),
    ("shr", 2, Family.SHIFT, {"logical": BOOL.optional(False)}),
    ("cmp", 2, Family.COMPARE, {"pred": one_of("eq", "ne", "lt", "le", "gt", "ge")}),
    ("select", 3, Family.SELECT, {}),
    ("clamp", 3, Family.ARITHMETIC, {}),
    ("cast", 1, Family.CAST, {"to": ELEMENT, "round": one_of("up", "down").optional()}),
    ("bitcast", 1, Family.BITCAST, {"to": ELEMENT}),
)

POINTWISE: Mapping[str, type[PointwiseOp]] = {
    mnemonic: type(
        f"{mnemonic.capitalize()}Op",
        (PointwiseOp,),
        {"name": f"epi.{mnemonic}", "arity": arity, "family": family, "attrs": attrs},
    )
    for mnemonics, arity, family, attrs in _TABLE
    for mnemonic in mnemonics.split()
}
"""The class of each pointwise op, by mnemonic."""
