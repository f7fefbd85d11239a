"""A GEMM with several accumulators, as `contract-outputs` writes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from ..core import factors
from ..core.diagnostics import CompileError
from ..core.dims import Dim, Facts
from ..core.factors import ONE, PART, Axis, Factor
from ..core.index import IndexAttr, Term
from ..core.kinds import BOOL, instance_of
from ..core.ops import MANY, OpInputs
from ..core.types import TensorType, ValueType, type_of
from .base import EpiOp
from .matmul import GroupedMatmulOp, Matmul, MatmulLikeOp, plain_matmul_class

_Value = TypeVar("_Value")
WHOLE_COLUMNS = IndexAttr(((Term("n", ONE, None),),))
_COLUMNS = instance_of(IndexAttr)


def _part_count(columns: IndexAttr) -> int:
    sizes = (term.size for axis in columns.data for term in axis if term.source == PART)
    return math.prod((size and size.literal) or 1 for size in sizes)


def _decoded(columns: IndexAttr, width: Dim, facts: Facts) -> Axis:
    """The column of the whole, in terms of the column `n` of a part that is `width` wide."""
    index = columns.over({"n": width, PART: None})
    digits = [factor for axis in index for factor in axis if factor.source != PART]
    in_order = factors.axis(*digits) == factors.axis(Factor.of("n", width))
    if len(index) != 1 or not in_order or not all(facts.is_whole(factor.size) for factor in digits):
        raise CompileError("'columns' has one axis, with all of n in order and any factors 'part mod COUNT'")
    return factors.flat(index)


def _operands_by_matmul(operands: Sequence[_Value], attrs: Mapping[str, Any]) -> list[tuple[_Value, ...]]:
    grouped, scaled = attrs["grouped"], attrs["block_a"] is not None
    count, spare = divmod(len(operands) - 1 - grouped - scaled, 1 + scaled)
    if spare or count < 1:
        raise CompileError(
            "epi.gemm takes A, each B, the ends if it is grouped, and any scales of A and of each B"
        )
    a, rest = operands[0], operands[1 + count :]
    shared, b_scales = rest[: grouped + scaled], rest[grouped + scaled :]
    return [(a, operands[1 + i], *shared, *b_scales[i : i + 1]) for i in range(count)]


class GemmOp(MatmulLikeOp):
    """One A times each of several Bs, with each result's columns split into parts that meet in one thread.

    It has a result for each part of each B. `columns` gives B's column in terms of a part's column `n`:
    `(part mod 2, n)` is the two halves, and `(n, part mod 2)` the even and the odd columns.
    """

    name = "epi.gemm"
    arity = range(2, MANY)
    attrs: ClassVar = {
        **GroupedMatmulOp.attrs,
        "columns": _COLUMNS.optional(WHOLE_COLUMNS),
        "grouped": BOOL.optional(False),
    }

    @property
    def matmuls(self) -> list[Matmul]:
        each = _operands_by_matmul(self.operands, {name: self.attr(name) for name in ("grouped", "block_a")})
        parts = len(self.results) // len(each)
        return [Matmul(self, own, tuple(self.results[i * parts :][:parts])) for i, own in enumerate(each)]

    @property
    def columns(self) -> Axis:
        return _decoded(self.attr("columns"), type_of(self.results[0]).shape[-1], self.facts)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        plain = plain_matmul_class(given.attrs["grouped"], given.attrs["block_a"] is not None)
        if not given.attrs["block_a"] and (given.attrs["block_b"] or given.attrs["scale_layout"] != "plain"):
            raise CompileError("epi.gemm with scales needs the attribute 'block_a'")
        each = _operands_by_matmul(given.operands, given.attrs)
        wholes = {plain.infer(replace(given, operands=own))[0] for own in each}
        if len(wholes) > 1 or len({own[1].element for own in each}) > 1:
            raise CompileError("each B of epi.gemm must have the same element type, and give the same shape")
        (whole,), parts = wholes, _part_count(given.attrs["columns"])
        if (width := given.facts.quotient(whole.shape[-1], parts)) is None:
            raise CompileError(f"{whole.shape[-1]} columns are not known to divide into {parts} parts")
        if given.count not in (None, parts * len(each)):
            raise CompileError(f"epi.gemm gives {parts * len(each)} results, not {given.count}")
        _decoded(given.attrs["columns"], width, given.facts)
        return [TensorType.of(whole.element, (*whole.shape[:-1], width))] * (parts * len(each))


class JoinColumnsOp(EpiOp):
    """Puts parts together along the last axis. It undoes the split of an `epi.gemm` with these `columns`."""

    name = "epi.join_columns"
    arity = range(1, MANY)
    attrs: ClassVar = {"columns": _COLUMNS}

    @property
    def axis(self) -> int:
        return len(type_of(self.result).shape) - 1

    @property
    def columns(self) -> Axis:
        return _decoded(self.attr("columns"), type_of(self.operands[0]).shape[-1], self.facts)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        part, count = given.operands[0], _part_count(given.attrs["columns"])
        if len(set(given.operands)) > 1 or len(given.operands) != count or not part.shape:
            raise CompileError(f"epi.join_columns takes {count} tensors of one type")
        _decoded(given.attrs["columns"], part.shape[-1], given.facts)
        return [TensorType.of(part.element, (*part.shape[:-1], part.shape[-1] * count))]
