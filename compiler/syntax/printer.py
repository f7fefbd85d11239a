"""IR to text that parses again."""

from collections import Counter
from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects.core.attributes import attribute_text, get_attrs
from ...dialects.core.ops import BodyOp


def print_ir(ir: Operation) -> str:
    """The text of a module or of one function, with every result type written."""
    if not isinstance(ir, Operation):
        raise TypeError(f"print_ir needs a module, as parse gives, got {type(ir).__name__}")
    functions = ir.ops if isinstance(ir, ModuleOp) else [ir]
    return "\n".join("".join(_Printer().lines(function, "")) for function in functions)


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
            body = [line for inner in op.body.ops for line in self.lines(inner, indent + "  ")]
            results = ", ".join(map(self._define, op.results))  # last, so that the body keeps the plain names
            yield f"{indent}{results and f'{results} = '}{op.name} @{op.sym_name}({arguments}){suffix} {{\n"
            yield from body
            yield f"{indent}}}\n"
            return
        operands = ", ".join(self._names[value] for value in op.operands)
        results = ", ".join(map(self._define, op.results))
        types = ", ".join(map(str, op.result_types))
        parts = (results and f"{results} =", op.name, operands, attributes, types and f": {types}")
        yield f"{indent}{' '.join(filter(None, parts))}\n"
