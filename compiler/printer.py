"""IR to text that parses again."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ..dialects.attributes import get_attrs
from ..dialects.base import BodyOp


def print_ir(ir: Operation) -> str:
    """The text of a module or of one function, with every result type written."""
    functions = ir.ops if isinstance(ir, ModuleOp) else [ir]
    return "\n".join("".join(_Printer().lines(function, "")) for function in functions)


def attribute_text(value: Any) -> str:
    match value:
        case bool() | str():
            return json.dumps(value)
        case tuple():
            return f"[{', '.join(map(attribute_text, value))}]"
        case Mapping():
            entries = (f"{_key_text(key)} = {attribute_text(item)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
        case _:
            return str(value)


def _key_text(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else json.dumps(key)


class _Printer:
    """Prints one function, giving each value a name of its own."""

    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}
        self._taken: set[str] = set()
        self._next_suffix: Counter[str] = Counter()

    def _define(self, value: SSAValue, exact: str | None = None) -> str:
        """Numbered suffixes are the printer's to give, so a hint's own are dropped, as xDSL drops them."""
        parts = (
            (exact or value.name_hint or "").encode("ascii", "ignore").decode().replace("-", "_").split("_")
        )
        while len(parts) > 1 and parts[-1].isdigit():
            parts.pop()
        stem = "_".join(parts)
        name = exact or stem
        while not name or name in self._taken:
            self._next_suffix[stem] += 1
            name = f"{stem}_{self._next_suffix[stem]}" if stem else str(self._next_suffix[stem] - 1)
        self._taken.add(name)
        self._names[value] = f"%{name}"
        return f"%{name}"

    def lines(self, op: Operation, indent: str) -> Iterator[str]:
        attributes = attribute_text(get_attrs(op)) if op.attributes else ""
        if isinstance(op, BodyOp):
            named = zip(op.body.args, op.arg_names, strict=True)
            arguments = ", ".join(f"{self._define(value, name)}: {value.type}" for value, name in named)
            suffix = attributes and f" attributes {attributes}"
            yield f"{indent}{op.name} @{op.sym_name}({arguments}){suffix} {{\n"
            for inner in op.body.ops:
                yield from self.lines(inner, indent + "  ")
            yield f"{indent}}}\n"
            return
        operands = ", ".join(self._names[value] for value in op.operands)
        results = ", ".join(map(self._define, op.results))
        types = ", ".join(map(str, op.result_types))
        parts = (results and f"{results} =", op.name, operands, attributes, types and f": {types}")
        yield f"{indent}{' '.join(filter(None, parts))}\n"
