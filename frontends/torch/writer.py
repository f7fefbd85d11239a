"""Building an `epi` function, with the shape operations that PyTorch has and `epi` spells differently."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.attributes import to_attribute
from ...dialects.core.dims import Dim, Facts, bindings, product
from ...dialects.core.ops import PlainOp, margins_of
from ...dialects.core.types import Element, TensorType, ValueType, type_of
from ...dialects.epi.base import widened

Operand = SSAValue | bool | int | float
Shape = Sequence[Dim]

ONE = Dim.of(1)
_LARGEST_F32 = 2.0**128 - 2.0**103
_E5M2_OVERFLOW = 61440.0


def shape_of(value: SSAValue) -> tuple[Dim, ...]:
    return type_of(value).shape


def element_of(value: SSAValue) -> Element:
    return type_of(value).element


class Writer:
    """Appends ops to a function, at `location`. Calling it appends a pointwise op."""

    def __init__(self, name: str, location: LocationAttr | None) -> None:
        self.function = epi.FuncOp.build(name, location=location)
        self.location = location
        self.facts = Facts()

    def argument(self, name: str, held: ValueType, position: int | None = None) -> SSAValue:
        names = list(self.function.arg_names)
        position = len(names) if position is None else position
        names.insert(position, name)
        self.function.properties["arg_names"] = to_attribute(names)
        self.facts = self.facts.with_exact(held.shape)
        return self.function.body.insert_arg(held, position)

    def many(self, cls: type[PlainOp], operands: Sequence[Operand], **options: Any) -> Sequence[SSAValue]:
        """The results of an op. `options` are its attributes, and perhaps its `type` or `count`."""
        written, count = options.pop("type", None), options.pop("count", None)
        values = [each if isinstance(each, SSAValue) else self.constant(each) for each in operands]
        types = None if written is None else [written]
        op = cls.build(values, options, types, location=self.location, count=count, facts=self.facts)
        self.function.body.add_op(op)
        self.facts = self.facts.with_exact(dim for each in op.results for dim in shape_of(each))
        return op.results

    def op(self, cls: type[PlainOp], *operands: Operand, **options: Any) -> SSAValue:
        return self.many(cls, operands, **options)[0]

    def __call__(self, mnemonic: str, *operands: Operand, **attrs: Any) -> SSAValue:
        return self.op(epi.POINTWISE[mnemonic], *operands, **attrs)

    def constant(self, value: bool | int | float) -> SSAValue:
        return self.op(
            epi.ConstantOp, value=math.copysign(math.inf, value) if abs(value) >= _LARGEST_F32 else value
        )

    def cast(self, value: SSAValue, to: Element) -> SSAValue:
        """Unlike `epi.cast`, this keeps the infinities of f8E5M2, whose bits follow its largest value's."""
        if element_of(value) is to:
            return value
        result = self("cast", value, to=to)
        if to is not Element.f8E5M2:
            return result
        overflows = self("cmp", self("abs", value), _E5M2_OVERFLOW, pred="ge")
        bits = self("add", self("bitcast", result, to=Element.ui8), overflows)
        return self("bitcast", self.cast(bits, Element.ui8), to=to)

    def reduce(self, value: SSAValue, kind: str, axes: Sequence[int]) -> SSAValue:
        return self.op(epi.ReduceOp, value, kind=kind, axes=list(axes))

    def reshape(self, value: SSAValue, shape: Shape) -> SSAValue:
        wanted = TensorType.of(element_of(value), shape)
        return value if value.type == wanted else self.op(epi.ReshapeOp, value, type=wanted)

    def ranked(self, value: SSAValue, rank: int) -> SSAValue:
        """With leading axes of size 1."""
        return self.reshape(value, (ONE,) * (rank - len(shape_of(value))) + shape_of(value))

    def permute(self, value: SSAValue, order: Sequence[int]) -> SSAValue:
        """Axes are brought to the front in turn, by two transposes that each exchange runs of axes."""
        value = self.ranked(value, len(order))
        sizes = shape_of(value)
        wanted = [axis for axis in order if sizes[axis] != ONE]
        held = sorted(wanted)

        def exchanged(value: SSAValue, front: int, middle: int) -> SSAValue:
            before, left, right = (
                [sizes[a] for a in run] for run in (held[:front], held[front:middle], held[middle:])
            )
            held[front:] = held[middle:] + held[front:middle]
            return self.op(epi.TransposeOp, self.reshape(value, [*before, product(left), product(right)]))

        for place, axis in enumerate(wanted):
            if held[place] != axis:
                value = exchanged(value, place, held.index(axis))
        return self.reshape(value, [sizes[axis] for axis in order])

    def ramp(self, shape: Shape, axis: int) -> SSAValue:
        """The positions along one axis of `shape`, whose other axes have size 1."""
        # `iota` needs a vector of this length but does not read it. Only `group_index` gives any length.
        nothing = self.reshape(self.constant(0), [ONE])
        like = self.op(epi.GroupIndexOp, nothing, type=TensorType.of(Element.i32, [shape[axis]]))
        along = [size if i == axis else ONE for i, size in enumerate(shape)]
        return self.reshape(self.op(epi.IotaOp, like, axis=0), along)

    def broadcast(self, value: SSAValue, shape: Shape) -> SSAValue:
        value, element = self.ranked(value, len(shape)), element_of(value)
        for axis, size in enumerate(shape):
            if shape_of(value)[axis] == ONE != size:
                value = self("select", self("cmp", self.ramp(shape, axis), 0, pred="ge"), value, 0)
        return self.cast(value, element)

    def split(self, value: SSAValue, axis: int, count: int) -> Sequence[SSAValue]:
        return self.many(epi.SplitOp, [value], axis=axis, count=count) if count > 1 else [value]

    def concat(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        elements = {element_of(each) for each in parts}
        common = elements.pop() if len(elements) == 1 else widened(*elements)
        return (
            self.op(epi.ConcatOp, *(self.cast(each, common) for each in parts), axis=axis)
            if parts[1:]
            else parts[0]
        )

    def unbound(self) -> list[str]:
        """The names of sizes that no argument gives."""
        body = self.function.body
        values = [*body.args, *(each for op in body.ops for each in op.results)]
        used = {name for each in values for dim in shape_of(each) for name in dim.names}
        return sorted(used - bindings([shape_of(each) for each in body.args]).keys())

    def finish(self, results: Sequence[SSAValue]) -> ModuleOp:
        self.many(epi.ReturnOp, results)
        self.function.facts = self.facts.with_nonnegative(margins_of(self.function))
        return ModuleOp([self.function])
