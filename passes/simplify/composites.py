"""Writes `softmax`, `topk`, `random` and a split by sizes with the ops that the fusion passes know."""

import itertools
import math
from collections.abc import Sequence
from types import UnionType

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import Dim
from ...dialects.core.types import Element, TensorType, type_of
from ...dialects.epi.composite import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, UNIFORM_BITS
from ..rewriting import Builder

_LOW_WORD = 0xFFFFFFFF


def expand_composites(function: epi.FuncOp, kinds: type | UnionType = epi.CompositeOp | epi.SplitOp) -> None:
    for op in list(function.body.ops):
        if isinstance(op, kinds) and (values := _expansion(op, b := Builder(op))):
            b.replace(op, values)
    record_slice_margins(function)


def record_slice_margins(function: epi.FuncOp) -> None:
    """The ends of slices that a pass has made are new differences, though they follow from the old ones."""
    margins = (each for op in function.body.ops if isinstance(op, epi.SliceOp) for each in op.margins())
    if (facts := function.facts.with_nonnegative(margins)) != function.facts:
        function.facts = facts


def _expansion(op: object, b: Builder) -> Sequence[SSAValue]:
    match op:
        case epi.SoftmaxOp(operands=[given]):
            x = b.cast(given, Element.f32)
            weights = b("exp", b("sub", x, b.reduce("max", x, op.axis)))
            return [b("div", weights, b.reduce("sum", weights, op.axis))]
        case epi.TopKOp(operands=[x]):
            return _top_k(b, b.cast(x, type_of(op.results[0]).element), op.attr("k"))
        case epi.RandomOp(operands=[like, seed, offset]):
            return [_uniform(b, like, seed, offset)]
        case epi.SplitOp() if op.attr("sizes"):
            return _parts(b, op)
        case _:
            return ()


def _parts(b: Builder, op: epi.SplitOp) -> Sequence[SSAValue]:
    sizes = [type_of(each).shape[op.axis] for each in op.results]
    if len(set(sizes)) == 1 and op.facts.equal(sizes[0] * len(sizes), type_of(op.operands[0]).shape[op.axis]):
        equal = epi.SplitOp.build(op.operands, {"axis": op.axis}, location=op.location, count=len(sizes))
        return b.insert(equal).results
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=Dim.of(0)))
    return [b.op(epi.SliceOp, op.operands, axis=op.axis, start=start, stop=stop) for start, stop in ends]


def _top_k(b: Builder, x: SSAValue, k: int) -> Sequence[SSAValue]:
    """Each rank takes the greatest of the elements that come after the last rank's, and then its position.

    Masking the earlier ranks with -inf would not do, since a row may hold -inf itself.
    """
    element, at = type_of(x).element, b.op(epi.IotaOp, [x], axis=-1)
    lowest = -math.inf if element.is_float else -(1 << element.bits - 1)
    values, positions, later = list[SSAValue](), list[SSAValue](), None
    for _ in range(k):
        best = b.reduce("max", b("select", later, x, lowest) if later else x, -1)
        ties, lower = b("cmp", x, best, pred="eq"), b("cmp", x, best, pred="lt")
        if element.is_float:
            is_nan, found_nan = (b("cmp", each, each, pred="ne") for each in (x, best))
            ties = b("or", ties, b("and", is_nan, found_nan))
            lower = b("or", lower, b("and", b("not", is_nan), found_nan))
        first = b.reduce("min", b("select", b("and", ties, later) if later else ties, at, 2**31 - 1), -1)
        later = b("or", lower, b("and", ties, b("cmp", at, first, pred="gt")))
        values.append(best)
        positions.append(b.cast(first, Element.i64))
    return [b.op(epi.ConcatOp, each, axis=-1) for each in (values, positions)]


def _uniform(b: Builder, like: SSAValue, seed: SSAValue, offset: SSAValue) -> SSAValue:
    """An i64 holds each 32-bit word, so that a product has both its halves."""

    def words(number: SSAValue) -> list[SSAValue]:
        wide = b.cast(number, Element.i64)
        return [b("and", wide, _LOW_WORD), b("and", b("shr", wide, 32), _LOW_WORD)]

    position = b.op(epi.DimOp, [], value=0)
    for axis, size in enumerate(type_of(like).shape):
        earlier = b("mul", position, b.op(epi.DimOp, [], value=size))
        position = b("add", earlier, b.op(epi.IotaOp, [like], axis=axis))
    counter, key = [*words(b("shr", position, 2)), *words(offset)], words(seed)
    for _ in range(PHILOX_ROUNDS):
        (low, high), (other_low, other_high) = (
            words(b("mul", *each)) for each in zip(counter[::2], PHILOX_MULTIPLIERS, strict=True)
        )
        first, third = b("xor", other_high, counter[1]), b("xor", high, counter[3])
        counter = [b("xor", first, key[0]), other_low, b("xor", third, key[1]), low]
        key = [b("and", b("add", *each), _LOW_WORD) for each in zip(key, PHILOX_KEY_STEPS, strict=True)]
    odd, upper = (b("cmp", b("and", position, bit), 0, pred="ne") for bit in (1, 2))
    word = b("select", upper, *(b("select", odd, counter[i + 1], counter[i]) for i in (2, 0)))
    bits = b.cast(b("shr", word, 32 - UNIFORM_BITS), Element.i32)
    values = b("mul", b("add", bits, 0.5), 2.0**-UNIFORM_BITS)
    return values if type_of(like).shape else b.op(epi.ReshapeOp, [values], TensorType.of(Element.f32, ()))
