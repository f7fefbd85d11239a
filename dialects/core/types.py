"""Element types, and the types of values."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .dims import Dim, Facts


class Element(Enum):
    f32 = "f32"
    f16 = "f16"
    bf16 = "bf16"
    f8E4M3FN = "f8E4M3FN"
    f8E5M2 = "f8E5M2"
    f8E8M0FNU = "f8E8M0FNU"
    f4E2M1FN = "f4E2M1FN"
    i1 = "i1"
    i4 = "i4"
    ui4 = "ui4"
    i8 = "i8"
    ui8 = "ui8"
    i32 = "i32"
    i64 = "i64"

    @property
    def bits(self) -> int:
        """The width of a value. That of `i1` is 1, though it takes a byte in memory."""
        return int(self.value.lstrip("bfui").partition("E")[0])

    @property
    def is_float(self) -> bool:
        return "f" in self.value

    @property
    def is_packed(self) -> bool:
        """Whether two share a byte in memory, along a tensor's last axis."""
        return self.bits == 4

    def __str__(self) -> str:
        return self.value


def integer_range(element: Element) -> tuple[int, int]:
    least = 0 if element in (Element.i1, Element.ui4, Element.ui8) else -(1 << element.bits - 1)
    return least, least + (1 << element.bits) - 1


class ValueType(Data[tuple[Element, tuple[Dim, ...]]], TypeAttribute):
    """What tensors and scalars have in common."""

    @property
    def element(self) -> Element:
        return self.data[0]

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.data[1]

    def with_element(self, element: Element) -> ValueType:
        return type(self)((element, self.shape))

    def simplified(self, facts: Facts) -> ValueType:
        return type(self)((self.element, tuple(map(facts.simplify, self.shape))))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Element, tuple[Dim, ...]]:
        from .literals import read_quoted

        read = read_quoted(parser)
        return read.data if type(read) is cls else parser.raise_error(f"{read} is not a !{cls.name}")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self}">')


class TensorType(ValueType):
    name = "fgc.tensor"

    @staticmethod
    def of(element: Element, shape: Iterable[Dim | int | str]) -> TensorType:
        return TensorType((element, tuple(Dim.of(dim) for dim in shape)))

    def __str__(self) -> str:
        return f"tensor<{' x '.join(map(str, (*self.shape, self.element)))}>"


class ScalarType(ValueType):
    name = "fgc.scalar"

    @staticmethod
    def of(element: Element) -> ScalarType:
        return ScalarType((element, ()))

    def __str__(self) -> str:
        return str(self.element)


def stored_shape(element: Element, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """A tensor's shape in memory, where two 4-bit elements share a byte."""
    return (*shape[:-1], shape[-1] / 2) if shape and element.is_packed else shape


def type_of(value: SSAValue) -> ValueType:
    assert isinstance(value.type, ValueType)
    return value.type
