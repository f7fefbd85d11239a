"""Typed attributes with named fields, written `#dialect.name<{field = value, ...}>`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from xdsl.ir import Data
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .attributes import attribute_text, to_attribute, to_python
from .dims import Dim
from .index import IndexAttr
from .kinds import Kind, checked

RECORDS: dict[str, type["RecordAttr"]] = {}
"""Every kind of record, by name."""


class RecordAttr(Data[tuple[tuple[str, Any], ...]]):
    """A subclass declares `fields`. `record[name]` gives a field's value, or its default."""

    fields: ClassVar[Mapping[str, Kind]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        RECORDS[cls.name] = cls

    @classmethod
    def of(cls, /, **given: Any) -> Self:
        """Leaves out the fields that are None. Raises CompileError."""
        values = {name: to_python(to_attribute(value)) for name, value in given.items() if value is not None}
        checked(f"#{cls.name}", "field", cls.fields, values)
        return cls(tuple(values.items()))

    @property
    def given(self) -> dict[str, Any]:
        """The fields that are written."""
        return dict(self.data)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, self.fields[name].default)

    def __str__(self) -> str:
        return f"#{self.name}<{attribute_text(self.given)}>"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[str, Any], ...]:
        from .literals import read_quoted

        return read_quoted(parser, f"#{cls.name}<{{}}>").data

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string_literal(attribute_text(self.given))


def dims_in(value: Any) -> Iterator[Dim]:
    """Each `Dim` in an attribute's Python value, those inside typed attributes too."""
    work = [value]
    while work:
        item = work.pop()
        if isinstance(item, Dim):
            yield item
        elif isinstance(item, IndexAttr | RecordAttr):
            work.append(item.data)
        elif isinstance(item, tuple | dict):
            work += item.values() if isinstance(item, dict) else item
