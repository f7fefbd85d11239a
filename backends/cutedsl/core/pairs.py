"""Two neighbouring elements of a 16-bit operand in one register, as the tensor cores take them.

A prologue computes in pairs wherever that gives the bits that f32 would: `passes/emit/cutedsl/pairs.py`
decides. `element` is "bf16" or "f16".
"""

from ...prologue import INTEGER_BASES
from . import formats, ptx
from .dsl import Value, as_value, compute

BOTH = 0x10001
"""Times this, 16 bits are in both halves of a word."""
_SIGN = 0x8000
_ONES = {"bf16": 0x3F80, "f16": 0x3C00}
_EXPONENT_BITS = {"bf16": 8, "f16": 5}


def _fma(a: Value, b: Value | int, c: Value | int, element: str) -> Value:
    return compute(f"fma.rn.{element}x2 $0, $1, $2, $3;", "i32", a, b, c)


def mul(a: Value, b: Value | int, element: str) -> Value:
    return _fma(a, b, _SIGN * BOTH, element)


def sub(a: Value, b: Value, element: str) -> Value:
    return _fma(b, (_SIGN | _ONES[element]) * BOTH, a, element)


def rounded(low: Value, high: Value, element: str) -> Value:
    return formats.pack([x if x.element == element else formats.cast(x, element) for x in (low, high)])[0]


def biased(low: Value, high: Value, bits: int, element: str) -> Value:
    """For two i32, the floats `base + x`, where x is so many low bits. Those become the base's mantissa."""
    return _biased_halves(ptx.pick_bytes(low, high, 0x5410), bits, 0, element)


def biased_nibbles(both: Value, first: int, flipped: int, element: str) -> Value:
    """The same for the nibbles from bit `first` of a word's halves, whose `flipped` bits are inverted."""
    return _biased_halves(both >> first, 4, flipped, element)


def _biased_halves(both: Value, bits: int, flipped: int, element: str) -> Value:
    base = INTEGER_BASES[element]
    base_bits = _ONES[element] + (base.bit_length() - 1) * base  # the exponent's unit is the base too
    mask, added = (1 << bits) - 1, base_bits | flipped
    return compute("lop3.b32 $0, $1, $2, $3, 0x6A;", "i32", both, mask * BOTH, added * BOTH)  # a & b ^ c


def power_of_two(exponent: Value) -> Value:
    """An `f8E8M0FNU` as bf16, in both halves."""
    bits = (exponent.view("i32") * (BOTH << 7)).binary("maxui", BOTH << 6)  # 2^-127 is subnormal
    return _fma(bits, 0, bits, "bf16")  # infinity becomes NaN


def widened_tops(tops: Value, source: str, element: str) -> Value:
    """For 8-bit or 4-bit floats, each at the top of its half. The bits below them do not count.

    Their bits move to where the wider type has them, and a multiplication then corrects the exponent's bias.
    """
    form, exponent = formats.MINIFLOATS[source], _EXPONENT_BITS[element]
    mantissa, magnitude_bits = 15 - exponent, form.exponent + form.mantissa
    magnitude_mask = ((1 << magnitude_bits) - 1) << (15 - magnitude_bits)
    bits = (tops & (magnitude_mask * BOTH)) >> (exponent - form.exponent)
    if form.first_special is not None:  # those carry out of the exponent, which then becomes all ones
        carry = 1 << (mantissa + form.exponent)
        first_special = form.first_special << (mantissa - form.mantissa)
        carried = (bits + (carry - first_special) * BOTH) & (carry * BOTH)
        bits |= carried * ((1 << exponent - form.exponent) - 1)
    signs = tops & (_SIGN * BOTH)
    return _rebiased(bits | signs, form, element)


def _rebiased(pair: Value, form: formats.Minifloat, element: str) -> Value:
    """Multiplies by 2 to the difference of the exponents' biases."""
    return mul(pair, (2 * _ONES[element] - (form.bias << 15 - _EXPONENT_BITS[element])) * BOTH, element)


def widened_nibbles(both: Value, first: int, element: str) -> Value:
    """For the 4-bit floats from bit `first` of a word's halves."""
    if element != "bf16":
        return widened_tops(both << 12 - first, "f4E2M1FN", element)
    if first < 8:  # one copy for the magnitude, and one for the sign
        copies = (both & (0xF << first) * BOTH) * ((1 << 6 | 1 << 12) >> first)
    else:  # the high byte's two nibbles share a word, with their magnitudes moved away from their signs
        copies = (
            compute("lop3.b32 $0, $1, $2, $3, 0xE4;", "i32", both, both >> 6, 0x8800 * BOTH) << 12 - first
        )
    return _rebiased(copies & (_SIGN | 7 << 6) * BOTH, formats.MINIFLOATS["f4E2M1FN"], element)


def widened(low: Value, high: Value, element: str) -> Value:
    """The same for two values. Where they were neighbours in memory, LLVM undoes their unpacking."""
    (packed,) = formats.pack([low, high])
    if formats.BITS[low.element] == 8:
        return widened_tops(ptx.pick_bytes(packed, as_value(0), 0x1404), low.element, element)
    return widened_tops(packed * (1 << 12 | 1 << 24), low.element, element)
