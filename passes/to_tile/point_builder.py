"""Builds the scalar ops of a kernel's body, each once."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import SSAValue

from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.attributes import to_attribute
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, Facts, product
from ...dialects.core.factors import ONE, Axis, Computed, Factor, Index
from ...dialects.core.index import IndexAttr
from ...dialects.core.ops import PlainOp
from ...dialects.core.types import Element, ScalarType, ValueType, type_of

_MOST_OPS = 50_000
Operand = SSAValue | int | float


class PointBuilder:
    """`location` is given to the ops that it builds. A factor's source may be an i64 value."""

    def __init__(self, kernel: tile.KernelOp, domain: dict[str, Dim], facts: Facts) -> None:
        self.kernel, self.domain, self.facts = kernel, domain, facts
        self.location: LocationAttr = kernel.location
        self._built: dict[Hashable, PlainOp] = {}
        self._extents: dict[SSAValue, Dim] = {}

    def op(
        self,
        cls: type[PlainOp],
        operands: Sequence[Operand] = (),
        types: Sequence[ValueType] | None = None,
        **attrs: Any,
    ) -> PlainOp:
        values = [each if isinstance(each, SSAValue) else self.constant(each) for each in operands]
        given = {name: to_attribute(value) for name, value in attrs.items() if value is not None}
        key = cls, tuple(values), tuple(types or ()), tuple(given.items())
        if key not in self._built or cls is tile.AddendOp:  # two equal addends both count
            if len(self._built) > _MOST_OPS:
                raise error(self.kernel, f"this kernel would have more than {_MOST_OPS} ops")
            self._built[key] = cls.build(values, given, types, location=self.location, facts=self.facts)
            self.kernel.body.add_op(self._built[key])
        return self._built[key]

    def __call__(self, mnemonic: str, *operands: Operand, **attrs: Any) -> SSAValue:
        return self.op(epi.POINTWISE[mnemonic], operands, **attrs).result

    def constant(self, value: float, element: Element | None = None) -> SSAValue:
        return self.op(epi.ConstantOp, (), element and [ScalarType.of(element)], value=value).result

    def cast(self, value: SSAValue, element: Element) -> SSAValue:
        return value if type_of(value).element is element else self("cast", value, to=element)

    def size(self, dim: Dim) -> SSAValue:
        if dim.literal is not None:
            return self.constant(dim.literal, Element.i64)
        return self.op(tile.SizeOp, value=dim).result

    def position(self, axis: Axis) -> SSAValue:
        """The i64 position along an axis."""
        if not any(isinstance(factor.source, SSAValue) for factor in axis):
            return self.op(tile.IndexOp, index=IndexAttr.of((axis,), self.domain)).result
        total = None
        for factor in axis:
            if not isinstance(digit := factor.source, SSAValue):
                digit = self.position((factor,))
            elif factor.step != ONE or self._extents[digit] != factor.size:
                digit = self("rem", self("div", digit, self.size(factor.step)), self.size(factor.size))
            total = digit if total is None else self("add", self("mul", total, self.size(factor.size)), digit)
        assert total is not None
        return total

    def computed(self, position: SSAValue, shape: Sequence[Dim]) -> Index:
        """The index at which a computed position counts the elements of this shape."""
        return factors.row_major(self._counting(position, product(shape)), shape)

    def checked_axis(self, position: SSAValue, size: Dim) -> Axis:
        """An axis at a computed position, which keeps its factor even if it has one element."""
        return (Factor.of(self._counting(position, size), size),)

    def _counting(self, position: SSAValue, extent: Dim) -> SSAValue:
        """A value has one extent, by which a factor that is all of it is told from one that wraps."""
        while self._extents.setdefault(position, extent) != extent:
            position = self("add", position, 0)
        return position

    def reshaped(self, index: Sequence[Axis], shape: Sequence[Dim]) -> Index:
        """The same element in another shape: by factors where possible, or else by division."""
        if (regrouped := factors.reshaped(index, shape, self.facts)) is not None:
            return regrouped
        # A row kernel finds its reductions' results by the row's factors, so those stay apart if they can.
        runs = (tuple(run) for _, run in itertools.groupby(factors.flat(index), lambda f: f.source == "m"))
        merged = [run if run[0].source == "m" else self._as_one(run) for run in runs]
        regrouped = factors.reshaped(merged, shape, self.facts)
        return self.computed(self.position(factors.flat(index)), shape) if regrouped is None else regrouped

    def _as_one(self, run: Axis) -> Axis:
        return run if len(run) == 1 else self.computed(self.position(run), [factors.size_of(run)])[0]

    def _access(self, index: Index) -> tuple[IndexAttr, list[SSAValue]]:
        """An index as an attribute, and the operands for its computed axes."""
        operands: list[SSAValue] = []
        axes = []
        for axis in index:
            if any(isinstance(factor.source, SSAValue) for factor in axis):
                operands.append(self.position(axis))
                axis = (Factor.of(Computed(len(operands) - 1), factors.size_of(axis)),)
            axes.append(axis)
        return IndexAttr.of(tuple(axes), self.domain), operands

    def load(self, tensor: SSAValue, index: Index, origin: Sequence[Dim] | None = None) -> SSAValue:
        """Elements that are interleaved along `n` are loaded together."""
        count, chosen = 1, 0
        match factors.flat(index)[-2:]:
            case (Factor("n", step), Factor(int(part)) as last) if step == ONE and index[-1][-1:] == (last,):
                if not any(isinstance(factor.source, SSAValue) for factor in index[-1]):
                    count, chosen = last.count, part
                    index = (*index[:-1], (*index[-1][:-1], Factor.of(0, count)))
            case _:
                pass
        attribute, computed = self._access(index)
        types = [ScalarType.of(type_of(tensor).element)] * count
        return self.op(tile.LoadOp, [tensor, *computed], types, index=attribute, origin=origin).results[
            chosen
        ]

    def store(
        self,
        buffer: SSAValue,
        index: Index,
        values: Sequence[SSAValue],
        per: Index | None = None,
        guarded: bool = False,
    ) -> None:
        attribute, computed = self._access(index)
        shared = None if per is None else IndexAttr.of(per, self.domain)
        operands = [buffer, *values, *computed]
        attrs = {"computed": len(computed) or None, "per": shared, "guarded": guarded or None}
        self.op(tile.StoreOp, operands, index=attribute, **attrs)
