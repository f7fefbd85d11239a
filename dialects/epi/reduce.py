"""The reductions of `epi`: the one that users write, and those that the fusion passes make of it."""

from collections.abc import Sequence
from typing import ClassVar

from ..core.diagnostics import CompileError
from ..core.dims import Dim, Facts, product
from ..core.factors import ONE
from ..core.index import IndexAttr
from ..core.kinds import DIM, INT, among, instance_of, list_of, one_of
from ..core.ops import OpInputs
from ..core.types import Element, TensorType, ValueType, type_of
from .base import EpiOp, axis_of, widened

REDUCE_KINDS = ("sum", "mean", "prod", "max", "min", "logsumexp", "argmax", "argmin", "any", "all")
WITH_POSITIONS = ("argmax", "argmin")


def _computes_in(kind: str, operand: Element) -> Element:
    if kind in ("any", "all"):
        return Element.i1
    return Element.f32 if kind in ("mean", "logsumexp") else widened(operand)


def _result_element(kind: str, operand: Element) -> Element:
    return Element.i64 if kind in WITH_POSITIONS else _computes_in(kind, operand)


def _kept(shape: Sequence[Dim], axes: Sequence[int]) -> tuple[Dim, ...]:
    return tuple(ONE if axis in axes else size for axis, size in enumerate(shape))


def regrouped(
    shape: Sequence[Dim], group: Sequence[Dim | int], facts: Facts
) -> tuple[tuple[Dim, ...], tuple[int, ...]]:
    """The shape in which each group is whole axes, and those axes. Only an axis of several groups splits."""
    if len(group) != len(shape):
        raise CompileError(f"'group' needs a size for each of the operand's {len(shape)} axes")
    sizes: list[Dim] = []
    axes: list[int] = []
    for size, length in zip(shape, map(Dim.of, group), strict=True):
        if length not in (ONE, size):
            if not facts.is_whole(length) or (count := facts.quotient(size, length)) is None:
                raise CompileError(f"groups of {length} are not known to divide an axis of {size}")
            sizes.append(count)
        if length != ONE:
            axes.append(len(sizes))
        sizes.append(size if length == ONE else length)
    return tuple(sizes), tuple(axes)


class ReductionOp(EpiOp):
    """Reduces `axes` of its operand, seen in `grouped_shape`."""

    arity = 1
    attrs: ClassVar = {"kind": one_of(*REDUCE_KINDS)}

    @property
    def kind(self) -> str:
        return self.attr("kind")

    @property
    def grouped_shape(self) -> tuple[Dim, ...]:
        raise NotImplementedError

    @property
    def axes(self) -> tuple[int, ...]:
        """Counted from the start, in order."""
        raise NotImplementedError

    @property
    def reduced_type(self) -> TensorType:
        element = _result_element(self.kind, type_of(self.operands[0]).element)
        return TensorType.of(element, _kept(self.grouped_shape, self.axes))

    @property
    def group_size(self) -> Dim:
        return product(self.grouped_shape[axis] for axis in self.axes)

    @property
    def compute_element(self) -> Element:
        """The type that the operand is converted to first."""
        return _computes_in(self.kind, type_of(self.operands[0]).element)


class ReduceOp(ReductionOp):
    """Reduces whole axes. Unless `group-local-reduce` rewrites it, it runs in a row kernel."""

    name = "epi.reduce"
    attrs: ClassVar = {**ReductionOp.attrs, "axes": list_of(INT)}

    @property
    def grouped_shape(self) -> tuple[Dim, ...]:
        return type_of(self.operands[0]).shape

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis_of(axis, type_of(self.operands[0])) for axis in self.attr("axes")))

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        axes = [axis_of(axis, operand) for axis in given.attrs["axes"]]
        if not axes or len(set(axes)) != len(axes):
            raise CompileError("'axes' must list at least one axis, and none twice")
        return [
            TensorType.of(_result_element(given.attrs["kind"], operand.element), _kept(operand.shape, axes))
        ]


class TileReductionOp(ReductionOp):
    """Reduces each block of `group` adjacent elements, in a GEMM's epilogue.

    Inside an `epi.kernel`, `index` says which element of the operand each point of the GEMM holds.
    """

    attrs: ClassVar = {**ReductionOp.attrs, "group": list_of(DIM), "index": instance_of(IndexAttr).optional()}

    @property
    def _regrouped(self) -> tuple[tuple[Dim, ...], tuple[int, ...]]:
        return regrouped(type_of(self.operands[0]).shape, self.attr("group"), self.facts)

    @property
    def grouped_shape(self) -> tuple[Dim, ...]:
        return self._regrouped[0]

    @property
    def axes(self) -> tuple[int, ...]:
        return self._regrouped[1]


class LocalReduceOp(TileReductionOp):
    """With `group = [1, 128]`, `M x N` gives `M x N/128 x 1`, as a reshape and a reduce would."""

    name = "epi.local_reduce"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,) = given.operands
        shape = _kept(*regrouped(operand.shape, given.attrs["group"], given.facts))
        return [TensorType.of(_result_element(given.attrs["kind"], operand.element), shape)]


class PartialReduceOp(TileReductionOp):
    """Gives `shares` partial results for each group, one from each tile or batch that the group spans.

    The result is a matrix, with the shares along `share_axis`. `argmax` and `argmin` give two: the best
    values and their positions. Which elements go into which share is not specified.
    """

    name = "epi.partial_reduce"
    attrs: ClassVar = {**TileReductionOp.attrs, "shares": DIM, "share_axis": among((0, 1))}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (operand,), kind = given.operands, given.attrs["kind"]
        groups = product(_kept(*regrouped(operand.shape, given.attrs["group"], given.facts)))
        shape = (
            (groups, given.attrs["shares"]) if given.attrs["share_axis"] else (given.attrs["shares"], groups)
        )
        values = TensorType.of(
            Element.i32 if kind in ("any", "all") else _computes_in(kind, operand.element), shape
        )
        if kind not in WITH_POSITIONS:
            return [values]
        narrow = given.written and given.written[-1].element is Element.i32
        return [values, values.with_element(Element.i32 if narrow else Element.i64)]


class CombineOp(EpiOp):
    """Finishes an `epi.partial_reduce` whose groups have `group_size` elements, in the written shape."""

    name = "epi.combine"
    arity = range(1, 3)
    attrs: ClassVar = {**ReductionOp.attrs, "group_size": DIM, "share_axis": among((0, 1))}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (values, *positions), kind = given.operands, given.attrs["kind"]
        result = cls.written_tensor(given, "tensor<M x 1 x f32>")
        alike = all(
            each.shape == values.shape and each.element in (Element.i32, Element.i64) for each in positions
        )
        if (
            len(positions) != (kind in WITH_POSITIONS)
            or not alike
            or values.element != widened(values.element)
        ):
            raise CompileError(f'epi.combine takes the results of an epi.partial_reduce of kind "{kind}"')
        groups = values.shape[1 - given.attrs["share_axis"]] if len(values.shape) == 2 else None
        if groups is None or not given.facts.equal(groups, product(result.shape)):
            raise CompileError(f"{values} does not hold shares for each element of {result}")
        return [result.with_element(_result_element(kind, values.element))]
