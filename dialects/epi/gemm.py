"""A GEMM with several accumulators, as `contract-outputs` writes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from xdsl.ir import SSAValue

from ..core import factors
from ..core.diagnostics import CompileError
from ..core.dims import Dim, Facts
from ..core.factors import ONE, PART, Axis, Factor
from ..core.index import IndexAttr, Term
from ..core.kinds import BOOL, NUMBER, among, instance_of
from ..core.ops import MANY, OpInputs
from ..core.types import Element, TensorType, ValueType, type_of
from .base import EpiOp
from .matmul import FP8, SCALED_DEPTH, GroupedMatmulOp, Matmul, MatmulLikeOp, plain_matmul_class

_Value = TypeVar("_Value")
WHOLE_COLUMNS = IndexAttr(((Term("n", ONE, None),),))
_COLUMNS = instance_of(IndexAttr)
MOST_ADDENDS = 3
SUMMABLE = (Element.bf16, Element.f16, Element.f32)


def can_be_summed(matmul: Matmul) -> bool:
    """Whether its whole sum, over all of K, is held in f32: by the tensor cores, or as it is promoted."""
    element = type_of(matmul.operands[0]).element
    if matmul.grouped_axis == "k" or not matmul.scales:
        return matmul.grouped_axis != "k" and element in SUMMABLE
    depths = matmul.attr("block_a")[1], matmul.attr("block_b")[0]
    is_promoted = element in FP8 and not any(depth % SCALED_DEPTH for depth in depths)
    return is_promoted and matmul.attr("scale_layout") == "plain"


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


def _addend_count(attrs: Mapping[str, Any]) -> int:
    """How many operands each addend has."""
    return 4 if attrs["block_a"] else 2


def _own_count(operands: Sequence[object], attrs: Mapping[str, Any]) -> int:
    """How many operands come before those of the addends."""
    return max(len(operands) - _addend_count(attrs) * attrs["addends"] - attrs["scaled"], 0)


def _operands_by_addend(operands: Sequence[_Value], attrs: Mapping[str, Any]) -> list[tuple[_Value, ...]]:
    own, count = _own_count(operands, attrs), _addend_count(attrs)
    ends = operands[2 : 2 + attrs["grouped"]]
    given = (operands[own + count * i :][:count] for i in range(attrs["addends"]))
    return [(*each[:2], *ends, *each[2:]) for each in given]


def _operands_by_matmul(operands: Sequence[_Value], attrs: Mapping[str, Any]) -> list[tuple[_Value, ...]]:
    operands = operands[: _own_count(operands, attrs)]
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

    With `addends`, the A, B and any scales of that many more matmuls follow, which are added to its one. With
    no scales, the first is multiplied by `factor`, and if it is `scaled`, by a scalar that comes last.
    """

    name = "epi.gemm"
    arity = range(2, MANY)
    attrs: ClassVar = {
        **GroupedMatmulOp.attrs,
        "columns": _COLUMNS.optional(WHOLE_COLUMNS),
        "grouped": BOOL.optional(False),
        "addends": among(range(MOST_ADDENDS + 1)).optional(0),
        "factor": NUMBER.optional(1.0),
        "scaled": BOOL.optional(False),
    }

    @property
    def _layout(self) -> dict[str, Any]:
        """The attributes that say which operand is which."""
        return {name: self.attr(name) for name in ("grouped", "block_a", "addends", "scaled")}

    @property
    def addends(self) -> list[Matmul]:
        each = _operands_by_addend(self.operands, self._layout)
        return [Matmul(self, own, tuple(self.results)) for own in each]

    @property
    def scale(self) -> SSAValue | None:
        return self.operands[-1] if self.attr("scaled") else None

    def check(self) -> None:
        (first, *others), factor = self.matmuls, self.attr("factor")
        if self.addends and (others or not can_be_summed(first)):
            raise CompileError(
                "epi.gemm with addends takes one B of bf16, f16 or f32, or of fp8 with block scales, "
                "and no groups along K"
            )
        if first.scales and (self.scale or factor != 1):
            raise CompileError("'factor' and 'scaled' do not go with block scales")
        if len({type_of(each.operands[0]).element for each in self.terms}) > 1:
            raise CompileError("each A of epi.gemm must have the same element type")
        if ((self.scale or factor != 1) and not self.addends) or (self.scale and type_of(self.scale).shape):
            raise CompileError("'factor' and 'scaled' multiply the first addend of epi.gemm by a scalar")

    @property
    def matmuls(self) -> list[Matmul]:
        each = _operands_by_matmul(self.operands, self._layout)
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
        terms = [*each, *_operands_by_addend(given.operands, given.attrs)]
        wholes = {plain.infer(replace(given, operands=own))[0] for own in terms}
        if len(wholes) > 1 or len({own[1].element for own in terms}) > 1:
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
