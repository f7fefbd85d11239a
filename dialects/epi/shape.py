"""The ops of `epi` that move or index elements."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ..core.diagnostics import CompileError
from ..core.dims import Dim, product, total
from ..core.factors import ONE, PART, Axis, Factor
from ..core.index import IndexAttr
from ..core.kinds import BOOL, DIM, INT, instance_of, list_of, one_of
from ..core.ops import MANY, OpInputs
from ..core.types import Element, ScalarType, TensorType, ValueType, type_of
from .base import EpiOp, axis_of, require_outside_kernels

_IN_OPERAND = {"in_operand": BOOL.optional(False)}
"""Lets a mainloop read through the op, where it can. `fuse-operands` writes it."""


def _with_dim(operand: ValueType, axis: int, dim: Dim) -> TensorType:
    return TensorType.of(operand.element, (*operand.shape[:axis], dim, *operand.shape[axis + 1 :]))


def blocked_size(rows: Dim, columns: Dim) -> Dim:
    """The length of a `rows` by `columns` matrix in the `to_blocked` layout."""
    return rows.ceildiv(128) * columns.ceildiv(4) * 512


class TransposeOp(EpiOp):
    name = "epi.transpose"
    arity = 1

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        if len(operand.shape) < 2:
            raise CompileError(f"epi.transpose needs at least two axes, not {operand}")
        *leading, rows, columns = operand.shape
        return [TensorType.of(operand.element, (*leading, columns, rows))]


class ReshapeOp(EpiOp):
    name = "epi.reshape"
    arity = 1

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        result = cls.written_tensor(given, "tensor<M x N/2 x 2 x f32>")
        before, after = product(operand.shape), product(result.shape)
        if not given.facts.equal(before, after):
            raise CompileError(f"cannot reshape {operand} ({before} elements) to {result} ({after} elements)")
        return [result.with_element(operand.element)]


class AlongAxisOp(EpiOp):
    arity: ClassVar[int | range] = 1
    attrs: ClassVar = {"axis": INT}

    @property
    def axis(self) -> int:
        """The axis, counted from the start."""
        return axis_of(self.attr("axis"), type_of(self.operands[0]))


def margin(larger: Dim, smaller: Dim, fault: str) -> Dim:
    """What each call checks not to be negative. Raises CompileError with `fault` if it always is."""
    try:
        return larger - smaller
    except ValueError:
        raise CompileError(fault) from None


class SliceOp(AlongAxisOp):
    name = "epi.slice"
    attrs: ClassVar = {**AlongAxisOp.attrs, "start": DIM, "stop": DIM, **_IN_OPERAND}

    @staticmethod
    def _margins(size: Dim, start: Dim | int, stop: Dim | int) -> tuple[Dim, ...]:
        first, end = Dim.of(start), Dim.of(stop)
        length = margin(end, first, f"this slice starts at {start}, after its stop at {stop}")
        return length, first, end, margin(size, end, f"this slice stops at {stop}, past the axis's {size}")

    def margins(self) -> Iterable[Dim]:
        return self._margins(
            type_of(self.operands[0]).shape[self.axis], self.attr("start"), self.attr("stop")
        )

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        axis = axis_of(given.attrs["axis"], operand)
        length, *_ = cls._margins(operand.shape[axis], given.attrs["start"], given.attrs["stop"])
        return [_with_dim(operand, axis, length)]


class SplitOp(AlongAxisOp):
    """A part for each result. They are equal unless it has `sizes`. `build` takes their number as `count`."""

    name = "epi.split"
    attrs: ClassVar = {**AlongAxisOp.attrs, "sizes": list_of(DIM).optional()}

    @staticmethod
    def _margins(size: Dim, sizes: Sequence[Dim | int]) -> tuple[Dim, ...]:
        whole = total(map(Dim.of, sizes))
        fault = f"these parts add up to {whole}, and the axis has {size}"
        return margin(size, whole, fault), margin(whole, size, fault)

    def margins(self) -> Iterable[Dim]:
        sizes = self.attr("sizes")
        return () if sizes is None else self._margins(type_of(self.operands[0]).shape[self.axis], sizes)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        axis = axis_of(given.attrs["axis"], operand)
        size = operand.shape[axis]
        if sizes := given.attrs["sizes"]:
            cls._margins(size, sizes)
            return [_with_dim(operand, axis, Dim.of(each)) for each in sizes]
        if not given.count or sizes is not None:
            raise CompileError("epi.split needs one result for each part")
        if (size.literal or 0) % given.count:
            raise CompileError(f"cannot split an axis of size {size} into {given.count} equal parts")
        return [_with_dim(operand, axis, size / given.count)] * given.count

    def check(self) -> None:
        if self.attr("sizes"):
            require_outside_kernels(self)


class ConcatOp(AlongAxisOp):
    name = "epi.concat"
    arity = range(1, MANY)

    @property
    def is_even(self) -> bool:
        """Whether the parts are equal, as `columns` assumes."""
        return len(set(self.operand_types)) == 1

    @property
    def columns(self) -> Axis:
        """The result's axis, in terms of the operand's number and a position `n` in it."""
        size = type_of(self.operands[0]).shape[self.axis]
        return Factor.of(PART, len(self.operands)), Factor.of("n", size)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        first = given.operands[0]
        axis = axis_of(given.attrs["axis"], first)
        for other in given.operands:
            if len(other.shape) != len(first.shape) or _with_dim(other, axis, first.shape[axis]) != first:
                raise CompileError(
                    f"epi.concat joins parts that differ only along its axis, not {first} and {other}"
                )
        return [_with_dim(first, axis, total(each.shape[axis] for each in given.operands))]


class IotaOp(AlongAxisOp):
    name = "epi.iota"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (like,) = given.operands
        axis_of(given.attrs["axis"], like)
        return [like.with_element(Element.i32)]


class DimOp(EpiOp):
    name = "epi.dim"
    attrs: ClassVar = {"value": DIM}

    @property
    def value(self) -> Dim:
        return Dim.of(self.attr("value"))

    def margins(self) -> Iterable[Dim]:
        return (self.value,)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return [ScalarType.of(Element.i64)]


class GatherOp(EpiOp):
    name = "epi.gather"
    arity = 2
    attrs: ClassVar = _IN_OPERAND

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        table, index = given.operands
        if not table.shape:
            raise CompileError(f"the table of epi.gather needs at least one axis, not {table}")
        if index.element.is_float:
            raise CompileError(f"the index of epi.gather must hold integers, not {index.element}")
        return [TensorType.of(table.element, (*index.shape, *table.shape[1:]))]


class ToBlockedOp(EpiOp):
    name = "epi.to_blocked"
    arity = 1

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        if len(operand.shape) != 2:
            raise CompileError(f"epi.to_blocked needs two axes, not {operand}")
        return [TensorType.of(operand.element, [blocked_size(*operand.shape)])]


class BroadcastOp(EpiOp):
    """Repeats a scalar or a tensor to the shape that is written.

    `index` gives the operand's element for the result's element (d0, d1, ...). By default the axes line up
    from the right. `kind` names that index, and must agree with it.
    """

    name = "epi.broadcast"
    arity = 1
    attrs: ClassVar = {
        "kind": one_of("scalar", "row", "column", "general").optional(),
        "index": instance_of(IndexAttr).optional(),
    }

    @classmethod
    def attrs_for(cls, operand: ValueType, result: ValueType) -> dict[str, Any]:
        """Those of NumPy's broadcast."""
        axes = trailing_axes(operand, result)
        index = tuple(() if at is None else (Factor.of(f"d{at}", result.shape[at]),) for at in axes)
        return {
            "kind": _broadcast_kind(axes, result),
            "index": IndexAttr.of(index, _coordinates(result)) if index else None,
        }

    @property
    def axes(self) -> tuple[int | None, ...]:
        """For each axis of the operand, the result's axis that it follows, or None if its size is 1."""
        return self._axes(self.attr("index"), type_of(self.operands[0]), type_of(self.result))

    @staticmethod
    def _axes(index: IndexAttr | None, operand: ValueType, result: ValueType) -> tuple[int | None, ...]:
        if index is None:
            return trailing_axes(operand, result)
        coordinates = _coordinates(result)
        whole: dict[Axis, int | None] = {(Factor.of(*each),): i for i, each in enumerate(coordinates.items())}
        whole[()] = None
        if not set(decoded := index.over(coordinates)) <= whole.keys():
            raise CompileError("each axis in the index of epi.broadcast is one of d0, d1, ..., or ()")
        return tuple(whole[axis] for axis in decoded)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,), result = given.operands, cls.written_tensor(given, "tensor<M x N x f32>")
        axes = cls._axes(given.attrs["index"], operand, result)
        used = [at for at in axes if at is not None]
        distinct = len(set(used)) == len(used) and min(used, default=0) >= 0
        if not distinct or tuple(ONE if at is None else result.shape[at] for at in axes) != operand.shape:
            by = f" by {given.attrs['index']}" if given.attrs["index"] else ""
            raise CompileError(f"epi.broadcast cannot repeat {operand} to {result}{by}")
        if given.attrs["kind"] not in (None, kind := _broadcast_kind(axes, result)):
            raise CompileError(f'the kind of this broadcast is "{kind}", not "{given.attrs["kind"]}"')
        return [result.with_element(operand.element)]


def trailing_axes(operand: ValueType, result: ValueType) -> tuple[int | None, ...]:
    """`BroadcastOp.axes` where the axes line up from the right."""
    first = len(result.shape) - len(operand.shape)
    return tuple(None if size == ONE else at for at, size in enumerate(operand.shape, first))


def _coordinates(result: ValueType) -> dict[str, Dim]:
    return {f"d{i}": size for i, size in enumerate(result.shape)}


def _broadcast_kind(axes: Sequence[int | None], result: ValueType) -> str:
    """As in CUTLASS, a "row" has a value for each column, and a "column" has one for each row."""
    varying, last = set(axes) - {None}, len(result.shape) - 1
    if last not in varying:
        return "column" if varying else "scalar"
    return "row" if len(varying) == 1 else "general"
