"""Element types on the device: casts between them, and their bits in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from . import ptx
from .dsl import Value, compute, constant, library, target

BITS = {
    **dict.fromkeys(("f32", "i32"), 32),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("f8E4M3FN", "f8E5M2", "f8E8M0FNU", "i8", "ui8", "i1"), 8),
    **dict.fromkeys(("f4E2M1FN", "i4", "ui4"), 4),
    "i64": 64,
}
"""The width of each type in memory."""

_INTEGER_RANGES = {
    "i4": (-8, 7),
    "ui4": (0, 15),
    "i8": (-128, 127),
    "ui8": (0, 255),
    "i32": (-(1 << 31), (1 << 31) - 1),
}
_FP8 = {"f8E4M3FN": "e4m3x2", "f8E5M2": "e5m2x2"}


class Minifloat(NamedTuple):
    """The bits of its fields, its largest number, and the first code after that, if there is one."""

    exponent: int
    mantissa: int
    largest: float
    first_special: int | None

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.exponent + self.mantissa


MINIFLOATS = {
    "f8E4M3FN": Minifloat(4, 3, 448.0, 0x7F),
    "f8E5M2": Minifloat(5, 2, 57344.0, 0x7C),
    "f4E2M1FN": Minifloat(2, 1, 6.0, None),
}


def _is_paired(element: str) -> bool:
    """Whether the GPU has an instruction that rounds two f32 to this type."""
    return element in ("f16", "bf16") or (element in _FP8 and target().fp8)


def _from_minifloat(bits: Value, form: Minifloat) -> Value:
    magnitude = bits & form.sign - 1
    moved = magnitude << 23 - form.mantissa | (bits & form.sign) << 32 - form.sign.bit_length()
    if form.first_special is not None:
        moved = (magnitude < form.first_special).select(moved, moved | 0x7F800000)
    return moved.view("f32") * 2.0 ** (127 - form.bias)


def _round_pair(low: Value, high: Value, element: str) -> Value:
    if element not in _FP8:
        return compute(f"cvt.rn.{element}x2.f32 $0, $2, $1;", "i32", low, high)
    convert = f"cvt.rn.satfinite.{_FP8[element]}.f32 pair, $2, $1;"
    return compute(f"{{ .reg .b16 pair; {convert} cvt.u32.u16 $0, pair; }}", "i32", low, high)


def _widen(value: Value) -> Value:
    """The same number as an f32, an i32 or an i64."""
    element = value.element
    if element in ("f32", "i32", "i64"):
        return value
    if element == "i1":
        return value.to("i32")
    bits = value.view("i32")
    match element:
        case "ui4" | "ui8":
            return bits
        case "i4" | "i8":
            return (bits << 32 - BITS[element]).binary("shrsi", 32 - BITS[element])
        case "bf16":
            return (bits << 16).view("f32")
        case "f16":
            return compute("{ .reg .b16 half; cvt.u16.u32 half, $1; cvt.f32.f16 $0, half; }", "f32", bits)
        case "f8E8M0FNU":
            ends = bits.equals(0) | bits.equals(255)  # 2^-127 and NaN both set the first mantissa bit
            return (bits << 23 | ends.select(1 << 22, 0)).view("f32")
        case _ if not _is_paired(element):
            return _from_minifloat(bits, MINIFLOATS[element])
        case _:
            convert = f"cvt.u16.u32 pair, $1; cvt.rn.f16x2.{_FP8[element]} $0, pair;"
            return _widen(compute(f"{{ .reg .b16 pair; {convert} }}", "f16", bits))


def _to_e8m0(x: Value, rounding: str) -> Value:
    exponent = (x.view("i32") + (0x7FFFFF if rounding == "up" else 0) >> 23).binary("minui", 254)
    return x.equals(x).select((x > 2.0**-127).select(exponent, 0), 255)


def _to_minifloat(x: Value, form: Minifloat) -> Value:
    size = compute(f"min.f32 $0, $1, {form.largest};", "f32", library("absf", x))
    dropped = 23 - form.mantissa
    # Adding a power of two whose last place is the format's spacing rounds to nearest even.
    exponent = (size.view("i32") & 0x7F800000).binary("maxui", 128 - form.bias << 23)
    magic = (exponent + (dropped << 23)).view("f32")
    code = ((size + magic - magic) * 2.0 ** (form.bias - 127)).view("i32") >> dropped
    signed = code | x.view("i32") >> 32 - form.sign.bit_length() & form.sign
    return x.equals(x).select(signed, 0 if form.first_special is None else form.sign - 1)


def _to_integer(x: Value, element: str) -> Value:
    if x.element == "f32":
        if element == "i64":
            return x.equals(x).select(compute("cvt.rni.s64.f32 $0, $1;", "i64", x), 0)
        x = compute("cvt.rni.s32.f32 $0, $1;", "i32", x)
    if x.element == element:
        return x
    if element == "i64":
        return x.convert("extsi", "i64")
    low, high = _INTEGER_RANGES[element]
    clamped = x.binary("maxsi", low).binary("minsi", high).to("i32")
    return clamped if element == "i32" else (clamped & (1 << BITS[element]) - 1).view(element)


def cast(value: Value, element: str, rounding: str = "") -> Value:
    x = _widen(value)
    if element == "i1":
        return x > (0.5 if x.element == "f32" else 0)
    if element == "i64" or element in _INTEGER_RANGES:
        return _to_integer(x, element)
    if x.element != "f32":
        x = x.convert("sitofp", "f32")
    if element == "f32":
        return x
    if element == "f8E8M0FNU":
        return _to_e8m0(x, rounding).view(element)
    if not _is_paired(element):
        return _to_minifloat(x, MINIFLOATS[element]).view(element)
    rounded = _round_pair(x, constant(0, "f32"), element).view(element)
    rounded.unrounded = x
    return rounded


def from_bits(bits: Value, element: str) -> Value:
    return bits.compare("ne", 0) if element == "i1" else bits.view(element)


def to_bits(value: Value) -> Value:
    if value.element == "i64":
        return value
    return value.to("i32") if value.element == "i1" else value.view("i32")


def pack(values: Sequence[Value]) -> list[Value]:
    """Consecutive elements as 32-bit words, the first element lowest."""
    element = values[0].element
    if element == "i64":
        return [half for value in values for half in ptx.halves(value)]
    width = BITS[element]
    unrounded = [value.unrounded for value in values if value.unrounded is not None]
    if len(unrounded) == len(values) and len(values) % 2 == 0:
        fields = [_round_pair(unrounded[i], unrounded[i + 1], element) for i in range(0, len(values), 2)]
        width *= 2
    else:
        fields = [to_bits(value) for value in values]
    words: list[Value] = []
    for i, field in enumerate(fields):
        shift = i * width % 32
        words.append(words.pop() | field << shift if shift else field)
    return words


def unpack(words: Sequence[Value], element: str, count: int) -> list[Value]:
    if element == "i64":
        return [ptx.join(words[2 * i], words[2 * i + 1]) for i in range(count)]
    width = BITS[element]
    fields = (words[i * width // 32] >> i * width % 32 & (1 << width) - 1 for i in range(count))
    return [from_bits(field, element) for field in fields]


def read_shared(address: Value, element: str) -> Value:
    return unpack(ptx.load_shared(address, BITS[element] // 8), element, 1)[0]


def write_shared(address: Value, value: Value, condition: Value | bool = True) -> None:
    ptx.store_shared(address, BITS[value.element] // 8, pack([value]), condition)
