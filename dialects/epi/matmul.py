"""The matrix multiplications of `epi`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from xdsl.ir import SSAValue

from ..core.diagnostics import CompileError
from ..core.dims import Dim, Facts
from ..core.kinds import (
    BOOL,
    Kind,
    one_of,
)
from ..core.ops import OpInputs
from ..core.types import Element, TensorType, ValueType, type_of
from .base import EpiOp, broadcast
from .shape import blocked_size

_Value = TypeVar("_Value")
FP8 = {Element.f8E4M3FN, Element.f8E5M2}
SCALED_DEPTH = 128
"""How many fp8 terms the tensor cores add up, before the sum is scaled and promoted."""
_BYTES = {Element.i8, Element.ui8}
MULTIPLIABLE = ({Element.bf16}, {Element.f16}, {Element.f32}, FP8, {Element.f4E2M1FN}, _BYTES)

BLOCK = Kind(
    "two positive integers",
    lambda value: (
        isinstance(value, tuple) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)
    ),
)
_PRECISION = {"precision": one_of("tf32").optional(), "fast_accum": BOOL.optional(False)}
_SCALING = {
    "block_a": BLOCK,
    "block_b": BLOCK,
    "scale_layout": one_of("plain", "blocked").optional("plain"),
}


def scale_layout(layout: str, side: int) -> str:
    """As `epi.spread_scales` names that of A's or of B's scales, given the matmul's."""
    return "blocked_transposed" if side and layout == "blocked" else layout


@dataclass(frozen=True)
class Matmul:
    """One A times one B. `operands` are A, B, any group ends and any scales, in that order.

    `results` are the whole result, or its parts if an `epi.gemm` has split the columns.
    """

    op: "MatmulLikeOp"
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]

    def attr(self, name: str) -> Any:
        return self.op.attr(name)

    @property
    def scales(self) -> tuple[SSAValue, ...]:
        """Those of A and B, or none."""
        return self.operands[-2:] if len(self.operands) > 3 else ()

    @property
    def ends(self) -> SSAValue | None:
        """Those of the groups, if there are groups."""
        return self.operands[2] if len(self.operands) % 2 else None

    @property
    def grouped_axis(self) -> str | None:
        """The axis that the groups divide, "m" or "k"."""
        if self.ends is None:
            return None
        return "m" if len(type_of(self.operands[1]).shape) == 3 else "k"

    @property
    def type(self) -> TensorType:
        """That of the whole result."""
        part = type_of(self.results[0])
        return TensorType.of(part.element, (*part.shape[:-1], type_of(self.operands[1]).shape[-1]))

    def picked(self, values: Sequence[_Value]) -> list[_Value]:
        """Of values that stand for the op's operands, those that stand for this matmul's."""
        by_operand = dict(zip(self.op.operands, values, strict=True))
        return [by_operand[operand] for operand in self.operands]


class MatmulLikeOp(EpiOp):
    """An op that multiplies matrices."""

    @property
    def matmuls(self) -> list[Matmul]:
        return [Matmul(self, tuple(self.operands), tuple(self.results))]

    @property
    def addends(self) -> list[Matmul]:
        """The further matmuls that it adds to its one. Each has the op's results."""
        return []

    @property
    def terms(self) -> list[Matmul]:
        """Every A times B that it multiplies."""
        return [*self.matmuls, *self.addends]

    @property
    def scale(self) -> SSAValue | None:
        """The scalar that multiplies the first addend."""
        return None

    @classmethod
    def _result_type(cls, given: OpInputs) -> TensorType:
        a, b = given.operands[:2]
        if min(len(a.shape), len(b.shape)) < 2:
            raise CompileError(f"{cls.name} needs operands with at least two axes, not {a} and {b}")
        if a.shape[-1] != b.shape[-2]:
            hint = "; transpose the second operand" if a.shape[-1] == b.shape[-1] else ""
            raise CompileError(
                f"{cls.name} cannot contract {a.shape[-1]} with {b.shape[-2]} in {a} by {b}{hint}"
            )
        leading = broadcast([a.shape[:-2], b.shape[:-2]])
        if leading is None:
            raise CompileError(f"{cls.name} cannot broadcast the leading dimensions of {a} and {b}")
        elements = {a.element, b.element}
        if not any(elements <= family for family in MULTIPLIABLE):
            raise CompileError(f"{cls.name} cannot multiply {a.element} by {b.element}; add an epi.cast")
        if a.element is Element.f32 and given.attrs["precision"] is None:
            raise CompileError('f32 operands need {precision = "tf32"}, or a cast to a narrower type')
        if a.element is not Element.f32 and given.attrs["precision"] is not None:
            raise CompileError(f"'precision' is for f32 operands, not {a.element}")
        if given.attrs["fast_accum"] and not elements <= FP8:
            raise CompileError(f"'fast_accum' is for fp8 operands, not {a.element}")
        element = Element.f32 if a.element.is_float else Element.i32
        return TensorType.of(element, (*leading, a.shape[-2], b.shape[-1]))

    @classmethod
    def _check_scales(cls, given: OpInputs) -> None:
        """The scales are the last two operands. Blocked scales of B run along N first, as those of A do."""
        for side, operand, scale in zip("ab", given.operands, given.operands[-2:], strict=False):
            block = given.attrs[f"block_{side}"]
            if block is None:
                raise CompileError(f"{cls.name} with scales needs the attribute 'block_{side}'")
            if not (operand.element.is_float and scale.element.is_float):
                raise CompileError(f"scaled operands and their scales are floats, not {operand} and {scale}")
            layout = scale_layout(given.attrs["scale_layout"], "ab".index(side))
            _require_scales(operand, scale, block, layout, given.facts)


def _group_count(ends: ValueType) -> Dim:
    if len(ends.shape) != 1 or ends.element is not Element.i32:
        raise CompileError(f"group ends must be a vector of i32, not {ends}")
    return ends.shape[0]


class MatmulOp(MatmulLikeOp):
    name = "epi.matmul"
    arity = 2
    attrs: ClassVar = _PRECISION

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return [cls._result_type(given)]


class ScaledMatmulOp(MatmulLikeOp):
    name = "epi.scaled_matmul"
    arity = 4
    attrs: ClassVar = _SCALING | _PRECISION

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        result = cls._result_type(given)
        cls._check_scales(given)
        return [result]


class GroupedMatmulOp(MatmulLikeOp):
    name = "epi.grouped_matmul"
    arity = range(3, 6, 2)
    attrs: ClassVar = {name: kind.optional(kind.default) for name, kind in _SCALING.items()} | _PRECISION

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        a, b, ends, *scales = given.operands
        groups = _group_count(ends)
        if len(a.shape) != 2 or b.shape[:-2] not in ((), (groups,)):
            raise CompileError(f"{cls.name} takes [M, K] by [{groups}, K, N] or by [K, N], not {a} by {b}")
        result = cls._result_type(given)
        if scales:
            cls._check_scales(given)
        elif given.attrs["block_a"] or given.attrs["block_b"] or given.attrs["scale_layout"] != "plain":
            raise CompileError(f"{cls.name} has scaling attributes but no scales")
        matrix = result.shape[-2:]
        return [TensorType.of(result.element, matrix if len(b.shape) == 3 else (groups, *matrix))]


class GroupIndexOp(EpiOp):
    name = "epi.group_index"
    arity = 1

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        _group_count(given.operands[0])
        result = cls.written_tensor(given, "tensor<M x i32>")
        if len(result.shape) != 1:
            raise CompileError(f"epi.group_index gives a vector, not {result}")
        return [result.with_element(Element.i32)]


class SpreadScalesOp(EpiOp):
    """The scale of each element of a matrix, from one for each `block`.

    With the layout "blocked" the scales are `to_blocked` of that table, and with "blocked_transposed" of its
    transpose, as a scaled matmul has those of A and of B.
    """

    name = "epi.spread_scales"
    arity = 1
    attrs: ClassVar = {
        "block": BLOCK,
        "layout": one_of("plain", "blocked", "blocked_transposed").optional("plain"),
    }

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        (scales,), result = given.operands, cls.written_tensor(given, "tensor<M x K x f8E8M0FNU>")
        if len(result.shape) < 2:
            raise CompileError(f"epi.spread_scales gives a matrix, not {result}")
        _require_scales(result, scales, given.attrs["block"], given.attrs["layout"], given.facts)
        return [result.with_element(scales.element)]


def _require_scales(
    matrix: ValueType, scales: ValueType, block: Sequence[int], layout: str, facts: Facts
) -> None:
    blocks = [dim.ceildiv(size) for dim, size in zip(matrix.shape[-2:], block, strict=True)]
    if layout != "plain":
        blocks = [blocked_size(*(blocks if layout == "blocked" else reversed(blocks)))]
    wanted = TensorType.of(scales.element, (*matrix.shape[:-2], *blocks)).simplified(facts)
    if scales != wanted:
        raise CompileError(f"the scales of {matrix} must be {wanted}, not {scales}")


def plain_matmul_class(grouped: bool, scaled: bool) -> type[MatmulLikeOp]:
    return GroupedMatmulOp if grouped else ScaledMatmulOp if scaled else MatmulOp
