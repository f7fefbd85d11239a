"""Finds the 4-bit fields that a prologue takes from its words in the order of K, whatever ops say so.

It follows the field's bits back through shifts, masks, casts and picks, once for each k of a word.
"""

import operator
from collections.abc import Mapping

from xdsl.ir import SSAValue

from ....backends.prologue import ROW_ALIGNMENT, WORD_BITS, InputBox
from ....dialects import epi, tile
from ....dialects.core import factors
from ....dialects.core.types import Element, type_of
from .pairs import is_exact, mnemonic, operands

_BITS = 4
_IN_WORD = WORD_BITS // _BITS
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "cast": int}
_LARGEST_NUMBER = 127
"""Up to this, no integer type but `i1` wraps or saturates."""


def nibble_load(value: SSAValue, boxes: Mapping[tile.LoadOp, InputBox]) -> tile.LoadOp | None:
    """The load, if for each k the value's low 4 bits are field `k % 8` of a word in that load's box."""
    origins = [_origin(value, k, 0) for k in range(_IN_WORD)]
    if not (first := origins[0]) or not (box := boxes.get(load := first[0])) or load.computed or box.skewed:
        return None
    in_order = all(each == (load, _BITS * k - box.offset({"k": k})) for k, each in enumerate(origins))
    return load if in_order and _in_words(box) else None


def _in_words(box: InputBox) -> bool:
    """Whether each row's aligned runs of 8 k start a word, and all lie alike."""
    if any(mode.source == "row" and ROW_ALIGNMENT % mode.step for mode in box.modes):
        return False
    depth = max((mode.step * mode.extent for mode in box.modes if mode.source == "k"), default=0)
    starts = [box.offset({"k": k}) for k in range(0, depth, _IN_WORD)]
    alike = all(
        box.offset({"k": k}) == starts[k // _IN_WORD] + box.offset({"k": k % _IN_WORD}) for k in range(depth)
    )
    strides = (mode.stride for mode in box.modes if mode.source == "row")
    return alike and not any(each % WORD_BITS for each in (*starts, *strides))


def _origin(value: SSAValue, k: int, low: int) -> tuple[tile.LoadOp, int] | None:
    """The load that gives a value's 4 bits from `low` on, and where in its element they start."""
    element, given, name = type_of(value).element, operands(value), mnemonic(value)
    if not 0 <= low <= element.bits - _BITS:
        return None
    if isinstance(value.owner, tile.LoadOp):
        return value.owner, low
    if element.is_float:
        return None
    if isinstance(value.owner, tile.PickOp) and len(given) == 3:
        condition = _number(given[0], k)
        return None if condition is None else _origin(given[1 if condition else 2], k, low)
    if any(type_of(each).element.is_float for each in given):
        return None
    if name == "cast" and is_exact(given[0], element):
        return _origin(given[0], k, low)
    if name in ("shl", "shr") and (count := _number(given[1], k)) is not None:
        return _origin(given[0], k, low + (count if name == "shr" else -count))
    for masked, mask in (given, given[::-1]) if name == "and" else ():
        if (_number(mask, k) or 0) >> low & 15 == 15:
            return _origin(masked, k, low)
    return None


def _number(value: SSAValue, k: int) -> int | None:
    """A small integer that depends on nothing but `k % 8`."""
    op, element, number = value.owner, type_of(value).element, None
    if element.is_float:
        return None
    if isinstance(op, epi.ConstantOp):
        number = int(op.attr("value"))
    elif isinstance(op, tile.IndexOp):
        own = list(factors.weighted(op.index[0]))
        if all(each.source == "k" and _IN_WORD % (each.span.literal or 3) == 0 for each, _ in own):
            number = sum(k // (f.step.literal or 1) % f.count * (weight.literal or 0) for f, weight in own)
    elif isinstance(op, epi.PointwiseOp):
        given = [_number(each, k) for each in op.operands]
        if None not in given and op.mnemonic == "cmp":
            return int(getattr(operator, op.attr("pred"))(*given))
        if None not in given and op.mnemonic in _ARITHMETIC:
            number = _ARITHMETIC[op.mnemonic](*given)
    largest = 1 if element is Element.i1 else _LARGEST_NUMBER
    return number if number is not None and 0 <= number <= largest else None
