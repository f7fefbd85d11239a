"""The `group-local-reduce` pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import set_attr
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE
from ...dialects.core.types import type_of
from ..rewriting import Builder, EpiPattern, Replacement, apply_pattern, epi_functions
from ..simplify.composites import expand_composites
from ..simplify.dead_ops import erase_dead_ops
from .placement import data_operands

_MOST_POINTWISE_OPS = 32


@dataclass(frozen=True)
class GroupLocalReduce(ModulePass):
    """Turn each reduction that follows a matmul, with the reshape that groups it, into `epi.local_reduce`."""

    name = "group-local-reduce"

    row_reduce: Literal["cluster", "split"] | None = None
    """How a whole row feeds back: through a cluster's shared memory, or through a second kernel."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            set_attr(function, "row_reduce", self.row_reduce or function.attr("row_reduce"))
            group_local_reduce(function)


def group_local_reduce(function: epi.FuncOp) -> None:
    """It checks no fit. `partition-kernels` demotes the groups that no tile holds."""
    expand_composites(function)
    after_a_matmul: set[Operation] = set()
    for op in function.body.ops:
        if isinstance(op, epi.MatmulLikeOp) or any(
            value.owner in after_a_matmul for value in data_operands(op)
        ):
            after_a_matmul.add(op)
    if reduces := {op for op in after_a_matmul if isinstance(op, epi.ReduceOp)}:
        apply_pattern(function, _GroupReduce(reduces))
        erase_dead_ops(function)


@dataclass
class _GroupReduce(EpiPattern):
    reduces: set[epi.ReduceOp]

    def replacement(self, op: epi.EpiOp, b: Builder) -> Replacement:
        if op not in self.reduces:
            return None
        assert isinstance(op, epi.ReduceOp)
        (operand,), shape = op.operands, op.grouped_shape
        reshape = _reshape_before(operand)
        group = reshape and _group_in(type_of(reshape.operands[0]).shape, shape, op.axes)
        if not (reshape and group):
            group = [size if axis in op.axes else ONE for axis, size in enumerate(shape)]
        elif operand.owner is reshape:
            operand = reshape.operands[0]
        else:
            operand = b.reshape(operand, type_of(reshape.operands[0]).shape)
        return b.op(epi.LocalReduceOp, [operand], kind=op.kind, group=group)


def _reshape_before(value: SSAValue) -> epi.ReshapeOp | None:
    """The reshape that gave a value its shape, if only a few pointwise ops lie between."""
    shape = type_of(value).shape
    for _ in range(_MOST_POINTWISE_OPS):
        if not isinstance(op := value.owner, epi.PointwiseOp):
            break
        full = (each for each in data_operands(op) if type_of(each).shape == shape)
        if (value := next(full, op.result)) is op.result:
            break
    return value.owner if isinstance(value.owner, epi.ReshapeOp) else None


def _group_in(source: Sequence[Dim], grouped: Sequence[Dim], axes: Sequence[int]) -> list[Dim] | None:
    """The group on each axis of `source`, if `grouped` only splits axes into a kept and a reduced one."""
    group, position = [], 0
    for size in source:
        match grouped[position : position + 2]:
            case (whole, *_) if whole == size:
                group.append(size if position in axes else ONE)
                position += 1
            case (count, length) if count * length == size and length not in (ONE, size):
                if position in axes or position + 1 not in axes:
                    return None
                group.append(length)
                position += 2
            case _:
                return None
    return group if position == len(grouped) else None
