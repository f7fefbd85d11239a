"""Attributes as plain Python values.

The values are int, float, str, bool, `Element`, `TensorType`, `Dim`, the typed attributes of `index.py` and
`records.py`, and tuples and dicts of them. A literal `Dim` is stored as an int, and a list as a tuple.
"""

import json
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FloatAttr,
    FloatData,
    IntAttr,
    IntegerAttr,
    StringAttr,
    UnitAttr,
    f64,
    i1,
)
from xdsl.ir import Attribute, Data, Operation
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .dims import Dim
from .types import Element, ScalarType


class DimAttr(Data[Dim]):
    name = "fgc.dim"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Dim:
        from .literals import read_quoted

        read = read_quoted(parser)
        return read if isinstance(read, Dim) else parser.raise_error(f"{read} is not a dimension")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self.data}">')


def to_attribute(value: Any) -> Attribute:
    match value:
        case bool():
            return IntegerAttr(int(value), i1)
        case int():
            return IntAttr(value)
        case float():
            return FloatAttr(float(value), f64)
        case str():
            return StringAttr(str(value))
        case Element():
            return ScalarType.of(value)
        case Dim():
            return DimAttr(value) if value.literal is None else IntAttr(value.literal)
        case Attribute():
            return value
        case tuple() | list():
            return ArrayAttr([to_attribute(item) for item in value])
        case Mapping():
            return DictionaryAttr({key: to_attribute(item) for key, item in value.items()})
        case _:
            raise TypeError(f"an attribute cannot hold a {type(value).__name__}")


def to_python(attribute: Attribute) -> Any:
    """The inverse of `to_attribute`. It also reads the builtin attributes that an xDSL pass may set."""
    match attribute:
        case IntAttr() | StringAttr() | FloatData() | DimAttr():
            return attribute.data
        case ArrayAttr():
            return tuple(to_python(item) for item in attribute.data)
        case ScalarType():
            return attribute.element
        case DictionaryAttr():
            return {key: to_python(item) for key, item in attribute.data.items()}
        case IntegerAttr():
            return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
        case FloatAttr():
            return attribute.value.data
        case UnitAttr():
            return True
        case _:
            return attribute


def attribute_text(value: Any) -> str:
    match value:
        case bool() | str():
            return json.dumps(value)
        case tuple():
            return f"[{', '.join(map(attribute_text, value))}]"
        case dict():
            entries = (f"{_key_text(key)} = {attribute_text(item)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
        case _:
            return str(value)


def _key_text(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else json.dumps(key)


def get_attr(op: Operation, name: str, default: Any = None) -> Any:
    attribute = op.attributes.get(name)
    return default if attribute is None else to_python(attribute)


def set_attr(op: Operation, name: str, value: Any) -> None:
    """Sets an attribute, or removes it if `value` is None."""
    if value is None:
        op.attributes.pop(name, None)
    else:
        op.attributes[name] = to_attribute(value)


def get_attrs(op: Operation) -> dict[str, Any]:
    return {name: to_python(attribute) for name, attribute in op.attributes.items()}
