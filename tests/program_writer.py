"""Writes the text of an `epi` function one op at a time, and knows each value's type."""

import math
from dataclasses import dataclass

from fgc.compiler.syntax.printer import attribute_text
from fgc.dialects.core.dims import Facts
from fgc.dialects.core.ops import OpInputs
from fgc.dialects.core.types import Element, ScalarType, TensorType, ValueType
from fgc.dialects.epi import EPI

_OPS = {op.name: op for op in EPI.operations}
_GREATEST_MULTIPLE = 512


@dataclass(frozen=True)
class Value:
    name: str
    type: ValueType

    @property
    def shape(self):
        return self.type.shape

    @property
    def element(self):
        return self.type.element


def _as_value(operand):
    if isinstance(operand, Value):
        return operand
    return Value(repr(operand), ScalarType.of(Element.i32 if isinstance(operand, int) else Element.f32))


class Writer:
    def __init__(self):
        self.arguments, self.lines, self.multiples = [], [], {}
        self.least, self._count = {}, 0

    def _argument(self, type):
        self.arguments.append(Value(f"%in{len(self.arguments)}", type))
        return self.arguments[-1]

    def argument(self, element, shape):
        return self._argument(TensorType.of(Element[element], shape))

    def host_scalar(self, element):
        return self._argument(ScalarType.of(Element[element]))

    def size_names(self):
        return sorted({name for argument in self.arguments for dim in argument.shape for name in dim.names})

    def divides(self, dim, divisor):
        """Makes `dim` a multiple of `divisor`, unless its size would then have to be large."""
        if dim.literal is not None:
            return dim.literal % divisor == 0
        coefficient, (name,) = (dim / divisor).factored()
        if not isinstance(name, str):  # a sum
            return coefficient.denominator == 1
        multiple = math.lcm(self.multiples.get(name, 1), coefficient.denominator)
        if multiple <= _GREATEST_MULTIPLE:
            self.multiples[name] = multiple
        return multiple <= _GREATEST_MULTIPLE

    def _write(self, mnemonic, operands, attrs, written=None, count=1):
        cls = _OPS[f"epi.{mnemonic}"]
        operands = [_as_value(operand) for operand in operands]
        attrs = {name: value for name, value in attrs.items() if value is not None}
        types = tuple(operand.type for operand in operands)
        inferred = cls.infer(
            OpInputs(types, cls.checked_attrs(attrs), written and (written,), count, Facts())
        )
        results = [Value(f"%v{self._count + index}", each) for index, each in enumerate(inferred)]
        self._count += count
        suffix = (f" {attribute_text(attrs)}" if attrs else "") + (f" : {written}" if written else "")
        self.lines.append(f"{_names(results)} = {cls.name} {_names(operands)}{suffix}")
        return results

    def op(self, mnemonic, *operands, **attrs):
        return self._write(mnemonic, operands, attrs)[0]

    def split(self, value, count, axis):
        return self._write("split", [value], {"axis": axis}, count=count)

    def several(self, mnemonic, value, count, **attrs):
        return self._write(mnemonic, [value], attrs, count=count)

    def at_least(self, dim, least):
        """Makes `dim` at least this, if it is a name alone or scaled, and says whether it is."""
        coefficient, atoms = dim.factored()
        if len(atoms) == 1 and isinstance(atoms[0], str):
            self.least[atoms[0]] = max(self.least.get(atoms[0], 1), math.ceil(least / coefficient))
            return True
        return (dim.literal or 0) >= least

    def reshape(self, value, shape):
        wanted = TensorType.of(value.element, shape)
        return value if wanted == value.type else self._write("reshape", [value], {}, wanted)[0]

    def text(self, results, bounds):
        arguments = ", ".join(f"{each.name}: {each.type}" for each in self.arguments)
        attributes = f" attributes {attribute_text({'bounds': bounds})}" if bounds else ""
        body = "".join(f"  {line}\n" for line in [*self.lines, f"epi.return {_names(results)}"])
        return f"epi.func @generated({arguments}){attributes} {{\n{body}}}\n"


def _names(values):
    return ", ".join(value.name for value in values)
