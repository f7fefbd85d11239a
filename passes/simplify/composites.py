"""Writes `softmax`, `topk`, `random` and a split by sizes with the ops that the fusion passes know."""

import itertools
from collections.abc import Sequence
from types import UnionType

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import Dim
from ...dialects.core.types import Element, TensorType, type_of
from ...dialects.epi.composite import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, UNIFORM_BITS
from ..rewriting import Builder

_LOW_WORD = 0xFFFFFFFF
_SIGN_BIT, _NAN_BITS = -(1 << 31), 0x7FC00000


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

    Floats go as integer keys, which compare in one instruction, and leave room for a key below them all.
    """
    is_float, at = type_of(x).element.is_float, b.op(epi.IotaOp, [x], axis=-1)
    keys = _ordered_keys(b, x) if is_float else x
    lowest = -(1 << type_of(keys).element.bits - 1)
    values, positions, later = list[SSAValue](), list[SSAValue](), None
    for _ in range(k):
        left = b("select", later, keys, lowest) if later else keys
        best = b.reduce("max", left, -1)
        ties = b("cmp", left, best, pred="eq")
        ties = b("and", ties, later) if later and not is_float else ties  # an integer may be the lowest
        first = b.reduce("min", b("select", ties, at, 2**31 - 1), -1)
        beyond = b("cmp", at, first, pred="gt")
        if is_float:
            later = b("cmp", keys, b("select", beyond, b("add", best, 1), best), pred="lt")
        else:
            later = b("or", b("cmp", keys, best, pred="lt"), b("and", ties, beyond))
        values.append(_float_of_key(b, best) if is_float else best)
        positions.append(b.cast(first, Element.i64))
    return [b.op(epi.ConcatOp, each, axis=-1) for each in (values, positions)]


def _ordered_keys(b: Builder, x: SSAValue) -> SSAValue:
    """i32 in the order of these f32, in which the zeros are equal, and every NaN is the same and greatest."""
    bits = b("bitcast", x, to=Element.i32)
    signed = b("select", b("cmp", bits, 0, pred="lt"), b("sub", _SIGN_BIT, bits), bits)
    return b("select", b("cmp", x, x, pred="ne"), _NAN_BITS, signed)


def _float_of_key(b: Builder, key: SSAValue) -> SSAValue:
    bits = b("select", b("cmp", key, 0, pred="lt"), b("sub", _SIGN_BIT, key), key)
    return b("bitcast", bits, to=Element.f32)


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
