"""Turns 8-bit and 4-bit floats into bf16, two at a time, for tensor cores that cannot take them.

Their bits move to where bf16 has them, and a multiplication then corrects the exponent's bias.
"""

from collections.abc import Sequence

from ..core import formats, ptx
from ..core.dsl import Value, as_value, compute

_BOTH = 0x10001
"""Times this, 16 bits are in both halves of a word."""
_BF16_EXPONENT, _BF16_MANTISSA, _BF16_BIAS = 8, 7, 127
_NEGATIVE_ZERO = 0x8000


def _times(pair: Value, factors: Value | int) -> Value:
    return compute("fma.rn.bf16x2 $0, $1, $2, $3;", "i32", pair, factors, _NEGATIVE_ZERO * _BOTH)


def doubled(scale: Value) -> Value:
    """A scale that bf16 holds exactly, in both halves of a word."""
    return ptx.pick_bytes(formats.cast(scale, "f32").view("i32"), as_value(0), 0x3232)


def widen_pair(tops: Value, element: str, scales: Value | None) -> Value:
    """`tops` has an element at the top of each half. The bits below them do not count."""
    form = formats.MINIFLOATS[element]
    magnitude_bits = form.exponent + form.mantissa
    magnitude_mask = ((1 << magnitude_bits) - 1) << (15 - magnitude_bits)
    bits = (tops & (magnitude_mask * _BOTH)) >> (_BF16_EXPONENT - form.exponent)
    if form.first_special is not None:  # those carry out of the exponent, which then becomes all ones
        carry = 1 << (_BF16_MANTISSA + form.exponent)
        first_special = form.first_special << (_BF16_MANTISSA - form.mantissa)
        carried = (bits + (carry - first_special) * _BOTH) & (carry * _BOTH)
        bits |= carried * (0xFF >> form.exponent)
    signs = tops & (_NEGATIVE_ZERO * _BOTH)
    bias_correction = (2 * _BF16_BIAS - form.bias) << _BF16_MANTISSA  # 2^(127 - bias), as a bf16
    exact = _times(bits | signs, bias_correction * _BOTH)
    return exact if scales is None else _times(exact, scales)


def widen_words(words: Sequence[Value], element: str, scales: Value | None) -> list[Value]:
    """Packed elements, as words of two bf16 in the same order."""
    zero = as_value(0)
    if formats.BITS[element] == 8:
        tops = [ptx.pick_bytes(word, zero, picks) for word in words for picks in (0x1404, 0x3424)]
    else:
        tops = [ptx.pick_bytes(word << 4, word, 0x4000 + 0x1010 * i) for word in words for i in range(4)]
    return [widen_pair(each, element, scales) for each in tops]
