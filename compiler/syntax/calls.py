"""`epi.call`. The parser inlines the callee, so no pass ever sees a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.attributes import get_attrs
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.dims import Dim, Facts, bindings
from ...dialects.core.ops import Function, PlainOp, counted
from ...dialects.core.types import TensorType, ValueType, type_of

CALL = "epi.call"


@dataclass(frozen=True)
class Call:
    """`sizes` gives each of the callee's size names in the caller's terms. Methods raise CompileError."""

    callee: Function
    sizes: Mapping[str, Dim]

    @staticmethod
    def of(callee: Function, operands: Sequence[SSAValue]) -> "Call":
        name, parameters = f"@{callee.sym_name}", [type_of(each) for each in callee.body.args]
        if not isinstance(callee, epi.FuncOp) or callee.kernels:
            raise CompileError(f"{name} has kernels already, so it cannot be called")
        if len(operands) != len(parameters):
            raise CompileError(f"{name} takes {counted(len(parameters), 'operand')}, not {len(operands)}")
        for label, wanted, given in zip(callee.arg_names, parameters, map(type_of, operands), strict=True):
            if (type(given), given.element, len(given.shape)) != (
                type(wanted),
                wanted.element,
                len(wanted.shape),
            ):
                raise CompileError(f"%{label} of {name} needs {wanted}, not {given}")
        sizes = {}
        for size, at in bindings([each.shape for each in parameters]).items():
            extent = type_of(operands[at.argument]).shape[at.axis] * at.scale.denominator
            if (extent.literal or 0) % at.scale.numerator:
                wanted, given = parameters[at.argument], operands[at.argument].type
                raise CompileError(f"%{callee.arg_names[at.argument]} of {name} needs {wanted}, not {given}")
            sizes[size] = extent / at.scale.numerator
        return Call(callee, sizes)

    def translated(self, value: Any) -> Any:
        """A dimension, a type or an attribute of the callee's, in the caller's terms."""
        match value:
            case Dim():
                try:
                    return value.substitute(self.sizes)
                except ValueError:
                    where = ", ".join(f"{name} = {self.sizes[name]}" for name in sorted(value.names))
                    raise CompileError(
                        f"@{self.callee.sym_name} needs {value} to be a size, but {where}"
                    ) from None
            case TensorType():
                return TensorType.of(value.element, map(self.translated, value.shape))
            case tuple():
                return tuple(map(self.translated, value))
            case _:
                return value

    @property
    def quotients(self) -> list[Dim]:
        return [*self.sizes.values(), *map(self.translated, self.callee.facts.exact)]

    @property
    def margins(self) -> list[Dim]:
        """The callee's bounds come among them."""
        facts = self.callee.facts
        spare = (Dim.of(bound) - Dim.of(name) for name, bound in facts.bounds.items() if bound)
        return [self.translated(each) for each in (*facts.nonnegative, *spare)]

    @property
    def bounds(self) -> dict[str, int]:
        """Those that the callee puts on the caller's own size names."""
        bounded = ((self.sizes[name], bound) for name, bound in self.callee.facts.bounds.items())
        return {str(dim): bound for dim, bound in bounded if dim.names == {str(dim)}}

    def inlined(self, operands: Sequence[SSAValue], facts: Facts) -> tuple[list[PlainOp], list[SSAValue]]:
        """Copies of the callee's ops, which keep their own locations, and the values that it returns."""
        callee, ops = self.callee, list[PlainOp]()
        for label, parameter, operand in zip(callee.arg_names, callee.body.args, operands, strict=True):
            wanted: ValueType = self.translated(parameter.type).simplified(facts)
            if operand.type != wanted:
                raise CompileError(f"%{label} of @{callee.sym_name} needs {wanted} here, not {operand.type}")
        values = dict[SSAValue, SSAValue](zip(callee.body.args, operands, strict=True))
        for op in callee.body.ops:
            assert isinstance(op, PlainOp)
            used = [values[each] for each in op.operands]
            if isinstance(op, epi.ReturnOp):
                return ops, used
            attrs = {name: self.translated(each) for name, each in get_attrs(op).items()}
            types = self.translated(tuple(op.result_types))
            ops.append(copy := op.build(used, attrs, types, location=op.location, facts=facts))
            for old, new in zip(op.results, copy.results, strict=True):
                values[old], new.name_hint = new, old.name_hint
        raise CompileError(f"@{callee.sym_name} must end with epi.return")
