"""The rules for ATen's pointwise operators, casts and constants."""

import math
from collections.abc import Callable

import torch
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.types import Element
from . import idioms, private
from .aten_matmuls import scaled_fp8_matmul
from .aten_sums import combined
from .call import Call, Kind, kind_of, rule
from .conversions import DTYPES, as_in_eager, conformed, converted, element_for, rounded, saturated
from .graphs import Unsupported, is_tensor, val
from .overflow import is_watched
from .writer import Writer

_SAME_NAME = "neg abs relu sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf erfc sigmoid silu"
_RENAMED = {
    "maximum": "max",
    "minimum": "min",
    "clamp_min": "max",
    "clamp_max": "min",
    "true_divide": "div",
    "bitwise_not": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}
_LARGEST_MULTIPLIED_POWER = 16
_BEYOND_ANY_WIDTH = 64


def _pointwise(names: str) -> Callable[[Callable[..., SSAValue]], object]:
    """Registers a function of the writer and the operator's leading operands."""

    def register(function: Callable[..., SSAValue]) -> object:
        arity = function.__code__.co_argcount - 1
        return rule(Kind.POINTWISE, names)(lambda c: function(c.w, *map(c.promoted, c.args[:arity])))

    return register


@rule(Kind.POINTWISE, " ".join([_SAME_NAME, *_RENAMED]))
def _direct(c: Call) -> SSAValue:
    return c.w(_RENAMED.get(c.name, c.name), *map(c.promoted, c.args))


@rule(Kind.POINTWISE, "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def _shift(c: Call) -> SSAValue:
    """In PyTorch a negative count shifts every bit out, where in `epi` it shifts none."""
    w, (value, count) = c.w, map(c.promoted, c.args)
    if not isinstance(c.args[1], int) or converted(c.args[1], c.element) < 0:
        count = w("select", w("cmp", count, 0, pred="lt"), _BEYOND_ANY_WIDTH, count)
    return w("shl" if c.name in ("bitwise_left_shift", "__lshift__") else "shr", value, count)


@rule(Kind.POINTWISE, "add sub rsub")
def _sum(c: Call) -> SSAValue:
    first, second = c.args[:2][:: -1 if c.name == "rsub" else 1]
    if c["alpha"] == 1:
        orders = [(first, second), (second, first)] if c.name == "add" else [(first, second)]
        for one, term in orders:
            if one == 1 and (better := idioms.one_plus(c, term, 1 if c.name == "add" else -1)):
                return better
    scaled = c.promoted(second)
    if c["alpha"] != 1:
        scaled = combined(c.w, "mul", scaled, (c.promoted if c.element.is_float else c.stored)(c["alpha"]))
    return combined(c.w, "add" if c.name == "add" else "sub", c.promoted(first), scaled)


@_pointwise("mul")
def _product(w: Writer, a: SSAValue, b: SSAValue) -> SSAValue:
    return combined(w, "mul", a, b)


def _floor_remainder(w: Writer, a: SSAValue, b: SSAValue) -> tuple[SSAValue, SSAValue]:
    """The remainder with the dividend's sign, and whether the divisor's sign is the other one."""
    rest = w("rem", a, b)
    opposed = w("xor", w("cmp", rest, 0, pred="lt"), w("cmp", b, 0, pred="lt"))
    return rest, w("and", opposed, w("cmp", rest, 0, pred="ne"))


@rule(Kind.POINTWISE, "remainder fmod")
def _remainder(c: Call) -> SSAValue:
    """A number is first rounded to the tensor's type, which many periods make visible."""
    w, (a, b) = c.w, (c.promoted(each) if is_tensor(each) else c.stored(each) for each in c.args)
    if c.name == "fmod":
        return w("rem", a, b)
    rest, opposed = _floor_remainder(w, a, b)
    return w("select", opposed, w("add", rest, b), rest)


@rule(Kind.POINTWISE, "reciprocal")
def _reciprocal(c: Call) -> SSAValue:
    return idioms.reciprocal(c, c.args[0]) or c.w("recip", c.value(c.args[0]))


@rule(Kind.POINTWISE, "div floor_divide")
def _quotient(c: Call) -> SSAValue:
    w, mode = c.w, "floor" if c.name == "floor_divide" else c["rounding_mode"]
    a = (c.stored if mode and not is_tensor(c.args[0]) else c.promoted)(c.args[0])
    if mode is None and (sigmoid := idioms.reciprocal(c, c.args[1])):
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
    """An operand of another type is first converted, so that `x == 0.1` and `u8 == -1` can hold."""
    kinds = {torch.SymInt: 1, torch.SymFloat: 1.0, int: 1, float: 1.0}
    given = [kinds.get(type(val(each)), val(each)) for each in c.args]
    common = torch.result_type(*given)
    values = (
        c.stored(each, element_for(common))
        if getattr(like, "dtype", None) != common and common in DTYPES.values()
        else c.value(each)
        for each, like in zip(c.args, given, strict=True)
    )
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
    is_written = private.is_written_cast(c.node) and kind_of(source) is not Kind.RANDOM
    if (matmul := scaled_fp8_matmul(source)) and val(matmul).dtype == val(c.node).dtype:
        is_written = False  # `y *= scales` brings such a cast with it
    if c.element in (Element.bf16, Element.f16) and not is_written:
        return c.value(source)
    convert = as_in_eager if is_watched(c.node, val(c.node).dtype) else saturated
    return convert(c.w, c.value(source), c.element)


def bitcast(c: Call) -> SSAValue:
    source = element_for(val(c.args[0]).dtype)
    if source.bits != c.element.bits:
        raise Unsupported(f"fgc cannot view {source} as {c.element}, which has another width")
    return c.w("bitcast", rounded(c.w, c.value(c.args[0]), source), to=c.element)


@rule(
    Kind.POINTWISE, "full full_like new_full fill scalar_tensor empty empty_like empty_permuted empty_strided"
)
def _fill(c: Call) -> SSAValue:
    return c.stored(next((c[name] for name in ("fill_value", "value", "s") if c[name] is not None), 0))


@rule(Kind.RANDOM, "inductor_random")
def _uniform(c: Call) -> SSAValue:
    """Inductor draws a seed for each such node at each call, so the offset need not change."""
    if c["mode"] != "rand":
        raise Unsupported("fgc draws only uniform numbers")
    like = c.w.broadcast(c.w.constant(0.0), c.shape())
    return c.w.op(epi.RandomOp, like, c.value(c["seed"]), c.w.cast(c.w.constant(0), Element.i64))


@rule(Kind.POINTWISE, "arange iota")
def _arange(c: Call) -> SSAValue:
    step, start = (
        c.promoted(default if c[name] is None else c[name]) for name, default in (("step", 1), ("start", 0))
    )
    return c.w("add", c.w("mul", c.w.ramp(c.shape(), 0), step), start)
