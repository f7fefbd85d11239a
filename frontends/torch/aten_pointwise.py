"""The rules for ATen's pointwise operators, casts and constants."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects.numpy_types import DTYPES
from ...dialects.types import Element
from . import private
from .call import Call, Kind, element_for, rule
from .graphs import Unsupported, arguments, is_tensor, name_of, val
from .writer import Operand, Writer, element_of

_SAME_NAME = "neg abs relu sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid silu mul"
_RENAMED = {
    "maximum": "max",
    "minimum": "min",
    "clamp_min": "max",
    "clamp_max": "min",
    "fmod": "rem",
    "true_divide": "div",
    "bitwise_not": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "shr",
    "__lshift__": "shl",
    "__rshift__": "shr",
}
_LARGEST_MULTIPLIED_POWER = 16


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
    if to is Element.f8E8M0FNU and element_of(value) is not to:
        raise Unsupported("fgc does not round to the nearest float8_e8m0fnu; view a uint8 exponent as one")
    return w.cast(conformed(w, value, to), to)


def _pointwise(names: str) -> Callable[[Callable[..., SSAValue]], object]:
    """Registers a function of the writer and the operator's leading operands."""

    def register(function: Callable[..., SSAValue]) -> object:
        arity = function.__code__.co_argcount - 1
        return rule(Kind.POINTWISE, names)(lambda c: function(c.w, *map(c.promoted, c.args[:arity])))

    return register


@rule(Kind.POINTWISE, " ".join([_SAME_NAME, *_RENAMED]))
def _direct(c: Call) -> SSAValue:
    return c.w(_RENAMED.get(c.name, c.name), *map(c.promoted, c.args))


@rule(Kind.POINTWISE, "add sub rsub")
def _sum(c: Call) -> SSAValue:
    first, second = c.args[:2][:: -1 if c.name == "rsub" else 1]
    scaled = c.promoted(second)
    if c["alpha"] != 1:
        scaled = c.w("mul", scaled, c.promoted(c["alpha"]))
    return c.w("add" if c.name == "add" else "sub", c.promoted(first), scaled)


def _floor_remainder(w: Writer, a: SSAValue, b: SSAValue) -> tuple[SSAValue, SSAValue]:
    """The remainder with the dividend's sign, and whether the divisor's sign is the other one."""
    rest = w("rem", a, b)
    opposed = w("xor", w("cmp", rest, 0, pred="lt"), w("cmp", b, 0, pred="lt"))
    return rest, w("and", opposed, w("cmp", rest, 0, pred="ne"))


@_pointwise("remainder")
def _remainder(w: Writer, a: SSAValue, b: SSAValue) -> SSAValue:
    rest, opposed = _floor_remainder(w, a, b)
    return w("select", opposed, w("add", rest, b), rest)


def _sigmoid(c: Call, divisor: Any) -> SSAValue | None:
    """The reciprocal of `1 + exp(-x)`. Inductor writes SiLU and its gradient so, and a sigmoid is cheaper."""
    for name, others in (("add", [1, 1]), ("exp", []), ("neg", [])):
        if not (isinstance(divisor, Node) and c.is_computed(divisor) and name_of(divisor) == name):
            return None
        divisor, *rest = arguments(divisor).values()
        if rest != others:
            return None
    return c.w("sigmoid", c.value(divisor)) if val(divisor).is_floating_point() else None


@rule(Kind.POINTWISE, "reciprocal")
def _reciprocal(c: Call) -> SSAValue:
    return _sigmoid(c, c.args[0]) or c.w("recip", c.value(c.args[0]))


@rule(Kind.POINTWISE, "div floor_divide")
def _quotient(c: Call) -> SSAValue:
    w, mode = c.w, "floor" if c.name == "floor_divide" else c["rounding_mode"]
    a = c.promoted(c.args[0])
    if mode is None and (sigmoid := _sigmoid(c, c.args[1])):
        return w("mul", a, sigmoid)
    b = c.promoted(c.args[1])
    if mode != "floor":
        return w("trunc", w("div", a, b)) if mode and c.element.is_float else w("div", a, b)
    rest, opposed = _floor_remainder(w, a, b)
    if not c.element.is_float:
        return w("sub", w("div", a, b), opposed)
    exact = w("sub", w("round", w("div", w("sub", a, rest), b)), opposed)
    return w("select", w("cmp", b, 0, pred="eq"), w("div", a, b), exact)


@rule(Kind.POINTWISE, "floor ceil round trunc")
def _to_whole(c: Call) -> SSAValue:
    if c["decimals"]:
        raise Unsupported("fgc rounds only to whole numbers")
    return c.w(c.name, c.value(c.args[0])) if c.element.is_float else c.value(c.args[0])


@rule(Kind.POINTWISE, "pow")
def _power(c: Call) -> SSAValue:
    w, base, exponent = c.w, c.promoted(c.args[0]), c.args[1]
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return w("sqrt" if exponent > 0 else "rsqrt", base)
    if isinstance(exponent, int | float) and abs(exponent) in range(_LARGEST_MULTIPLIED_POWER + 1):
        result = base if exponent else w.constant(1)
        for digit in f"{abs(int(exponent)):b}"[1:]:
            result = w("mul", result, result)
            result = w("mul", result, base) if digit == "1" else result
        return w("recip", result) if exponent < 0 else result
    if not c.element.is_float:
        raise Unsupported("fgc raises integers only to small constant powers")
    return w("pow", base, c.promoted(exponent))


@rule(Kind.POINTWISE, "gelu")
def _gelu(c: Call) -> SSAValue:
    return c.w("gelu", c.value(c.args[0]), approximate=c["approximate"])


@_pointwise("softplus")
def _softplus(w: Writer, x: SSAValue, beta: SSAValue, threshold: SSAValue) -> SSAValue:
    scaled = w("mul", x, beta)
    return w("select", w("cmp", scaled, threshold, pred="gt"), x, w("div", w("softplus", scaled), beta))


@_pointwise("leaky_relu")
def _leaky_relu(w: Writer, x: SSAValue, slope: SSAValue) -> SSAValue:
    return w("select", w("cmp", x, 0, pred="gt"), x, w("mul", x, slope))


@_pointwise("elu")
def _elu(w: Writer, x: SSAValue, alpha: SSAValue, scale: SSAValue, input_scale: SSAValue) -> SSAValue:
    below = w("mul", w("expm1", w("mul", x, input_scale)), alpha)
    return w("mul", w("select", w("cmp", x, 0, pred="gt"), x, below), scale)


@_pointwise("fma")
def _fma(w: Writer, a: SSAValue, b: SSAValue, addend: SSAValue) -> SSAValue:
    return w("add", w("mul", a, b), addend)


@_pointwise("sign sgn")
def _sign(w: Writer, x: SSAValue) -> SSAValue:
    return w("sub", w("cmp", x, 0, pred="gt"), w("cmp", x, 0, pred="lt"))


@_pointwise("log10")
def _log10(w: Writer, x: SSAValue) -> SSAValue:
    return w("mul", w("log2", x), math.log10(2))


@_pointwise("tan")
def _tan(w: Writer, x: SSAValue) -> SSAValue:
    return w("div", w("sin", x), w("cos", x))


@_pointwise("isnan")
def _isnan(w: Writer, x: SSAValue) -> SSAValue:
    return w("cmp", x, x, pred="ne")


@_pointwise("isinf")
def _isinf(w: Writer, x: SSAValue) -> SSAValue:
    return w("cmp", w("abs", x), math.inf, pred="eq")


@rule(Kind.POINTWISE, "clamp hardtanh")
def _clamp(c: Call) -> SSAValue:
    value = c.promoted(c.args[0])
    for mnemonic, limit in zip(("max", "min"), c.args[1:], strict=True):
        value = value if limit is None else c.w(mnemonic, value, c.promoted(limit))
    return value


@rule(Kind.POINTWISE, "eq ne lt le gt ge")
def _compare(c: Call) -> SSAValue:
    """A number is first rounded to a narrow tensor's type, so that `x == 0.1` can hold."""
    given = [val(each) if is_tensor(each) else 1 for each in c.args]
    common, values = torch.result_type(*given), [c.value(each) for each in c.args]
    for i, each in enumerate(given):
        if common in (torch.bfloat16, torch.float16) and getattr(each, "dtype", None) != common:
            values[i] = rounded(c.w, values[i], element_for(common))
    return c.w("cmp", *values, pred=c.name)


@rule(Kind.POINTWISE, "logical_not logical_and logical_or logical_xor")
def _logical(c: Call) -> SSAValue:
    return c.w(
        c.name.removeprefix("logical_"), *(conformed(c.w, c.value(each), Element.i1) for each in c.args)
    )


@rule(Kind.POINTWISE, "where")
def _where(c: Call) -> SSAValue:
    return c.w("select", conformed(c.w, c.value(c.args[0]), Element.i1), *map(c.promoted, c.args[1:]))


@rule(Kind.POINTWISE, "clone lift_fresh_copy")
def _same(c: Call) -> SSAValue:
    return c.value(c.args[0])


@rule(Kind.POINTWISE, "_to_copy convert_element_type copy")
def _cast(c: Call) -> SSAValue:
    source = c.args[c.name == "copy"]
    if val(source).device != val(c.node).device:
        raise Unsupported("a kernel cannot copy between devices")
    if val(source).dtype == val(c.node).dtype:
        return c.value(source)
    if c.element in (Element.bf16, Element.f16) and not private.is_written_cast(c.node):
        return c.value(source)
    return rounded(c.w, c.value(source), c.element)


def bitcast(c: Call) -> SSAValue:
    source = element_for(val(c.args[0]).dtype)
    if source.bits != c.element.bits:
        raise Unsupported(f"fgc cannot view {source} as {c.element}, which has another width")
    return c.w("bitcast", rounded(c.w, c.value(c.args[0]), source), to=c.element)


@rule(
    Kind.POINTWISE, "full full_like new_full fill scalar_tensor empty empty_like empty_permuted empty_strided"
)
def _fill(c: Call) -> SSAValue:
    number: Operand = next((c[name] for name in ("fill_value", "value", "s") if c[name] is not None), 0)
    if isinstance(number, int | float) and c.element in (Element.bf16, Element.f16):
        return c.w.constant(float(DTYPES[c.element].type(float(number))))
    return c.promoted(number)


@rule(Kind.POINTWISE, "arange iota")
def _arange(c: Call) -> SSAValue:
    step, start = (
        c.promoted(default if c[name] is None else c[name]) for name, default in (("step", 1), ("start", 0))
    )
    return c.w("add", c.w("mul", c.w.ramp(c.shape(), 0), step), start)
