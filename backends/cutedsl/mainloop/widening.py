"""Turns 8-bit and 4-bit floats into bf16, two at a time, for tensor cores that cannot take them."""

from collections.abc import Sequence

from ..core import formats, pairs, ptx
from ..core.dsl import Value, as_value


def doubled(scale: Value) -> Value:
    """A scale that bf16 holds exactly, in both halves of a word."""
    return ptx.pick_bytes(formats.cast(scale, "f32").view("i32"), as_value(0), 0x3232)


def scaled(pair: Value, scales: Value | None) -> Value:
    return pair if scales is None else pairs.mul(pair, scales, "bf16")


def widen_words(words: Sequence[Value], element: str, scales: Value | None) -> list[Value]:
    """Packed elements, as words of two bf16 in the same order."""
    zero = as_value(0)
    if formats.BITS[element] == 8:
        tops = [ptx.pick_bytes(word, zero, picks) for word in words for picks in (0x1404, 0x3424)]
    else:
        tops = [ptx.pick_bytes(word << 4, word, 0x4000 + 0x1010 * i) for word in words for i in range(4)]
    return [scaled(pairs.widened_tops(each, element, "bf16"), scales) for each in tops]
