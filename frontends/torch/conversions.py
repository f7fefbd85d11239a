"""PyTorch's conversions between element types, in `epi`'s ops."""

import functools

import torch
from xdsl.ir import SSAValue

from ...dialects.core.types import Element
from ...runtime.elements import STORAGE
from . import private
from .graphs import Unsupported
from .writer import Writer, element_of

DTYPES = {
    Element(name): getattr(torch, storage.dtype)
    for name, storage in STORAGE.items()
    if not Element(name).is_packed
}
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}

_LARGEST_ROUNDED_TO_E4M3 = 464.0


def element_for(dtype: torch.dtype) -> Element:
    if dtype not in _ELEMENTS:
        raise Unsupported(f"fgc has no {dtype}")
    return _ELEMENTS[dtype]


def converted(number: bool | int | float, to: Element) -> bool | int | float:
    """A number as a tensor of this type holds it: an integer wraps, and a float is rounded."""
    if to is Element.i1:
        return bool(number)
    if to.is_float:
        with private.apart():
            return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(DTYPES[to]).item()
    least = torch.iinfo(DTYPES[to]).min
    return (int(number) - least) % 2**to.bits + least


def conformed(w: Writer, value: SSAValue, to: Element) -> SSAValue:
    """A value as PyTorch converts it to a type, except that a float is not narrowed."""
    held = element_of(value)
    if held is to or (to.is_float and held.is_float):
        return value
    if to is Element.i1:
        return w("cmp", value, 0, pred="ne")
    if to.is_float:
        return w.cast(value, Element.f32)
    if held.is_float:
        value = w.cast(w("trunc", value), Element.i64 if to is Element.i64 else Element.i32)
    if to is Element.ui8 and held is not Element.i1:
        value = w("and", value, 0xFF)
    elif to is not Element.i64 and (held is Element.i64 or to is Element.i8):
        spare = max(element_of(value).bits, 32) - to.bits
        value = w("shr", w("shl", value, spare), spare)
    return w.cast(value, to)


def rounded(w: Writer, value: SSAValue, to: Element) -> SSAValue:
    """A value that PyTorch holds in this type, and that was kept wider."""
    if to is Element.f8E8M0FNU and element_of(value) is not to:
        raise Unsupported("fgc does not round to the nearest float8_e8m0fnu; view a uint8 exponent as one")
    return w.cast(conformed(w, value, to), to)


def saturated(w: Writer, value: SSAValue, to: Element) -> SSAValue:
    """`rounded`, with the hardware's conversion to fp8, which gives the nearest finite value."""
    if to is Element.f8E5M2 and element_of(value) is not to:
        return w("cast", conformed(w, value, to), to=to)
    return rounded(w, value, to)


@functools.cache
def _e4m3_saturates() -> bool:
    """It does in PyTorch 2.13. In 2.11 a value out of range becomes NaN."""
    return converted(2 * _LARGEST_ROUNDED_TO_E4M3, Element.f8E4M3FN) == torch.finfo(torch.float8_e4m3fn).max


def as_in_eager(w: Writer, value: SSAValue, to: Element) -> SSAValue:
    """`rounded`, with PyTorch's result for a value that is out of range."""
    if to is Element.f8E4M3FN and element_of(value) is not to and not _e4m3_saturates():
        overflows = w("cmp", w("abs", conformed(w, value, to)), _LARGEST_ROUNDED_TO_E4M3, pred="gt")
        value = w("select", overflows, float("nan"), value)
    return rounded(w, value, to)
