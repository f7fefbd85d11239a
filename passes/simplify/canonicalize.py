"""The `canonicalize` pass. No rule here changes a value or a type: `x + 0.0` stays, for -0.0's sake."""

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import set_attr
from ...dialects.core.types import Element, ScalarType, type_of
from ...dialects.epi.shape import AlongAxisOp
from ..rewriting import Builder, EpiPattern, Replacement, apply_pattern, epi_functions
from .dead_ops import erase_dead_ops

# Each of these is exact, or rounds correctly when computed in float64 and then rounded to f32.
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs}
_FLOAT_FOLDS = _FOLDS | {"div": operator.truediv, "recip": lambda x: 1 / x, "sqrt": math.sqrt}
_INTEGER_FOLDS = _FOLDS | {
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}

# The right operand that leaves the left one as it is, for floats and for integers.
_NEUTRAL = {"add": (-0.0, 0), "sub": (0.0, 0), "mul": (1.0, 1), "div": (1.0, 1)}
_COMMUTATIVE = ("add", "mul")
_IDEMPOTENT = ("abs", "relu", "floor", "ceil", "round", "trunc")


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Fold constants, views and identities, count axes from the start, and drop dead ops."""

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            apply_pattern(function, _Simplify())
            erase_dead_ops(function)


class _Simplify(EpiPattern):
    def replacement(self, op: epi.EpiOp, b: Builder) -> Replacement:
        if isinstance(op, epi.PointwiseOp):
            same = next((each for each in _equal_values(op) if each.type == op.result.type), None)
            return same or _folded_constant(op, b)
        if isinstance(op, epi.DimOp) and op.value.literal is not None:
            return b.op(epi.ConstantOp, [], type_of(op.result), value=op.value.literal)
        if isinstance(op, AlongAxisOp):
            set_attr(op, "axis", op.axis)
        elif isinstance(op, epi.ReduceOp):
            set_attr(op, "axes", op.axes)
        return _folded_view(op, b) if op.operands else None


def _folded_view(op: epi.EpiOp, b: Builder) -> SSAValue | Sequence[SSAValue] | None:
    source = op.operands[0]
    match op, source.owner:
        case ((epi.ReshapeOp() | epi.SplitOp() | epi.ConcatOp()), _) if source.type == op.results[0].type:
            return source if len(op.results) == 1 else None
        case epi.SliceOp(), _ if source.type == op.result.type and op.attr("start") == 0:
            return source
        case epi.TransposeOp(), epi.TransposeOp() as inner:
            return inner.operands[0]
        case epi.ReshapeOp(), epi.ReshapeOp() as inner:
            return b.op(epi.ReshapeOp, inner.operands, type_of(op.result))
        case epi.ConcatOp() as concat, epi.SplitOp() as split:
            whole = concat.axis == split.axis and tuple(concat.operands) == tuple(split.results)
            whole = whole and concat.result.type == split.operands[0].type
            return split.operands[0] if whole else None
        case epi.SplitOp() as split, epi.ConcatOp() as concat:
            parts = concat.axis == split.axis and concat.operand_types == split.result_types
            return tuple(concat.operands) if parts else None
        case _:
            return None


def _equal_values(op: epi.PointwiseOp) -> Sequence[SSAValue]:
    """Values that equal the op's result, provided that they have its type."""
    first, last = op.operands[0], op.operands[-1]
    inner = first.owner
    repeated = isinstance(inner, epi.PointwiseOp) and inner.name == op.name
    match op.mnemonic:
        case "cast" if op.attr("to") is Element.f8E5M2:
            return []  # the cast saturates infinities
        case "cast" | "bitcast" if first.type == op.result.type:
            return [first]
        case "neg" | "not" | "bitcast" if repeated and isinstance(inner, epi.PointwiseOp):
            return [inner.operands[0]]
        case name if name in _IDEMPOTENT and repeated:
            return [first]
        case "min" | "max" | "and" | "or" if first is last:
            return [first]
        case "select" if op.operands[1] is last:
            return [last]
        case name if name in _NEUTRAL:
            neutral = repr(_NEUTRAL[name][0 if op.compute_element.is_float else 1])
            pairs = [(first, last), (last, first)] if name in _COMMUTATIVE else [(first, last)]
            return [kept for kept, other in pairs if repr(_constant(other, op.compute_element)) == neutral]
        case _:
            return []


def _to_f32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def _constant(value: SSAValue, element: Element) -> int | float | None:
    """The number that a constant is once converted to `element`, unless it is no constant."""
    if not isinstance(value.owner, epi.ConstantOp):
        return None
    number = value.owner.attr("value")
    if not element.is_float:
        return int(number)
    return None if isinstance(number, int) and abs(number) > 1 << 53 else _to_f32(number)


def _folded_constant(op: epi.PointwiseOp, b: Builder) -> SSAValue | None:
    element = op.compute_element
    fold = (_FLOAT_FOLDS if element.is_float else _INTEGER_FOLDS).get(op.mnemonic)
    numbers = [_constant(operand, element) for operand in op.operands]
    if fold is None or None in numbers or element is Element.i1:
        return None
    try:
        value = fold(*numbers)  # pyright: ignore[reportArgumentType, reportCallIssue]
        half = 1 << element.bits - 1
        value = _to_f32(value) if element.is_float else (value + half) % (2 * half) - half
    except (ArithmeticError, ValueError):
        return None
    return None if math.isnan(value) else b.op(epi.ConstantOp, [], ScalarType.of(element), value=value)
