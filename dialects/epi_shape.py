"""The ops of `epi` that move, index or reduce elements."""

from collections.abc import Sequence
from typing import ClassVar

from .base import INT, MANY, Signature, list_of, one_of
from .diagnostics import CompileError
from .dims import Dim, product
from .epi_base import EpiOp, axis_of, widened
from .types import Element, TensorType, ValueType, type_of

REDUCE_KINDS = ("sum", "mean", "prod", "max", "min", "logsumexp", "argmax", "argmin", "any", "all")


def _with_dim(operand: ValueType, axis: int, dim: Dim) -> TensorType:
    return TensorType.of(operand.element, (*operand.shape[:axis], dim, *operand.shape[axis + 1 :]))


def blocked_size(rows: Dim, columns: Dim) -> Dim:
    """The length of a `rows` by `columns` matrix in the `to_blocked` layout."""
    return rows.ceildiv(128) * columns.ceildiv(4) * 512


class TransposeOp(EpiOp):
    name = "epi.transpose"
    arity = 1

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (operand,) = given.operands
        if len(operand.shape) < 2:
            raise CompileError(f"epi.transpose needs at least two axes, not {operand}")
        *leading, rows, columns = operand.shape
        return [TensorType.of(operand.element, (*leading, columns, rows))]


class ReshapeOp(EpiOp):
    name = "epi.reshape"
    arity = 1

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (operand,) = given.operands
        result = cls.written_tensor(given, "tensor<M x N/2 x 2 x f32>")
        before, after = product(operand.shape), product(result.shape)
        if not given.facts.equal(before, after):
            raise CompileError(f"cannot reshape {operand} ({before} elements) to {result} ({after} elements)")
        return [result.with_element(operand.element)]


class _AlongAxis(EpiOp):
    arity: ClassVar[int | range] = 1
    attrs: ClassVar = {"axis": INT}

    @property
    def axis(self) -> int:
        """The axis, counted from the start."""
        return axis_of(self.attr("axis"), type_of(self.operands[0]))


class SplitOp(_AlongAxis):
    """Equal parts, one for each result. `build` takes their number as `count`."""

    name = "epi.split"

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (operand,) = given.operands
        axis = axis_of(given.attrs["axis"], operand)
        size = operand.shape[axis]
        if not given.count:
            raise CompileError("epi.split needs one result for each part")
        if (size.literal or 0) % given.count:
            raise CompileError(f"cannot split an axis of size {size} into {given.count} equal parts")
        return [_with_dim(operand, axis, size / given.count)] * given.count


class ConcatOp(_AlongAxis):
    name = "epi.concat"
    arity = range(1, MANY)

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        first = given.operands[0]
        axis = axis_of(given.attrs["axis"], first)
        for other in given.operands:
            if other != first:
                raise CompileError(f"epi.concat joins parts of one type, not {first} and {other}")
        return [_with_dim(first, axis, first.shape[axis] * len(given.operands))]


class IotaOp(_AlongAxis):
    name = "epi.iota"

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (like,) = given.operands
        axis_of(given.attrs["axis"], like)
        return [like.with_element(Element.i32)]


class GatherOp(EpiOp):
    name = "epi.gather"
    arity = 2

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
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
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (operand,) = given.operands
        if len(operand.shape) != 2:
            raise CompileError(f"epi.to_blocked needs two axes, not {operand}")
        return [TensorType.of(operand.element, [blocked_size(*operand.shape)])]


class ReduceOp(EpiOp):
    name = "epi.reduce"
    arity = 1
    attrs: ClassVar = {"kind": one_of(*REDUCE_KINDS), "axes": list_of(INT)}

    @property
    def kind(self) -> str:
        return self.attr("kind")

    @property
    def axes(self) -> tuple[int, ...]:
        """The reduced axes, counted from the start, in order."""
        return tuple(sorted(axis_of(axis, type_of(self.operands[0])) for axis in self.attr("axes")))

    @property
    def compute_element(self) -> Element:
        """The type that the operand is converted to first."""
        return self._computes_in(self.kind, type_of(self.operands[0]).element)

    @staticmethod
    def _computes_in(kind: str, operand: Element) -> Element:
        if kind in ("any", "all"):
            return Element.i1
        return Element.f32 if kind in ("mean", "logsumexp") else widened(operand)

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        (operand,) = given.operands
        kind = given.attrs["kind"]
        axes = [axis_of(axis, operand) for axis in given.attrs["axes"]]
        if not axes or len(set(axes)) != len(axes):
            raise CompileError("'axes' must list at least one axis, and none twice")
        element = Element.i64 if kind in ("argmax", "argmin") else cls._computes_in(kind, operand.element)
        return [
            TensorType.of(element, (1 if axis in axes else dim for axis, dim in enumerate(operand.shape)))
        ]
