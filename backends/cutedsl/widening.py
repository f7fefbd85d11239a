"""Turns 8-bit and 4-bit floats into bf16, two at a time, for tensor cores that cannot take them.

Their bits move to where bf16 has them, and a multiplication then corrects the exponent's bias.
"""

from collections.abc import Sequence

from . import formats, ptx
from .dsl import Value, as_value, compute

_BOTH = 0x10001
_NEGATIVE_ZERO = 0x8000


def _times(pair: Value, factors: Value | int) -> Value:
    return compute("fma.rn.bf16x2 $0, $1, $2, $3;", "i32", pair, factors, _NEGATIVE_ZERO * _BOTH)


def doubled(scale: Value) -> Value:
    """A scale that bf16 holds exactly, in both halves of a word."""
    return ptx.pick_bytes(formats.cast(scale, "f32").view("i32"), as_value(0), 0x3232)


def widen_pair(tops: Value, element: str, scales: Value | None) -> Value:
    """`tops` has an element at the top of each half. The bits below them do not count."""
    form = formats.MINIFLOATS[element]
    magnitude = (1 << form.exponent + form.mantissa) - 1 << 15 - form.exponent - form.mantissa
    bits = (tops & magnitude * _BOTH) >> 8 - form.exponent
    if form.first_special is not None:  # those carry out of the exponent, which then becomes all ones
        carry = 0x80 << form.exponent
        carried = bits + (carry - (form.first_special << 7 - form.mantissa)) * _BOTH & carry * _BOTH
        bits |= carried * (0xFF >> form.exponent)
    exact = _times(bits | tops & _NEGATIVE_ZERO * _BOTH, (254 - form.bias << 7) * _BOTH)
    return exact if scales is None else _times(exact, scales)


def widen_words(words: Sequence[Value], element: str, scales: Value | None) -> list[Value]:
    """Packed elements, as words of two bf16 in the same order."""
    zero = as_value(0)
    if formats.BITS[element] == 8:
        tops = [ptx.pick_bytes(word, zero, picks) for word in words for picks in (0x1404, 0x3424)]
    else:
        tops = [ptx.pick_bytes(word << 4, word, 0x4000 + 0x1010 * i) for word in words for i in range(4)]
    return [widen_pair(each, element, scales) for each in tops]
