"""The NumPy meaning of the pointwise ops. Float ops work in float64 and round once to f32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.types import type_of
from ..epi import ConstantOp, PointwiseOp
from .types import DTYPES, Array, cast, convert


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).tolist()), np.float64, np.size(x)).reshape(np.shape(x))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def gelu_gate(x: Array, approximate: str) -> Array:
    """The function from 0 to 1 in `gelu(x) = x * gate(x)`, in forms that do not cancel for negative x."""
    if approximate == "tanh":
        return sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    return _each(math.erfc, x * -math.sqrt(0.5)) / 2


def _maximum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _shift_count(count: Array) -> Array:
    return np.clip(count, 0, 8 * count.itemsize)


_ANY_TYPE: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rem": np.fmod,
    "min": _minimum,
    "max": _maximum,
    "relu": lambda x: _maximum(x, np.zeros((), x.dtype)),
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
}

ON_FLOATS: dict[str, Callable[..., Any]] = _ANY_TYPE | {
    "div": np.divide,
    "pow": np.power,
    "recip": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": lambda x: _each(math.erf, x),
    "erfc": lambda x: _each(math.erfc, x),
    "sigmoid": sigmoid,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x, approximate: x * gelu_gate(x, approximate),
}

ON_INTEGERS: dict[str, Callable[..., Any]] = _ANY_TYPE | {
    "div": _truncated_quotient,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda x, count: np.left_shift(x, _shift_count(count)),
    "shr": lambda x, count: np.right_shift(x, _shift_count(count)),
}

PREDICATES: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def constant(op: ConstantOp) -> Array:
    return convert(op.attr("value"), type_of(op.result).element)


def pointwise(op: PointwiseOp, operands: Sequence[Any]) -> Array:
    """The op on arrays that broadcast, whatever the shapes in its types."""
    element = op.compute_element
    values = [convert(operand, element) for operand in operands]
    with np.errstate(all="ignore"):
        match op.mnemonic:
            case "bitcast":
                return values[0].view(DTYPES[op.attr("to")])
            case "cast":
                return cast(values[0], op.attr("to"), op.attr("round"))
            case "cmp":
                result = PREDICATES[op.attr("pred")](*values)
            case "shr" if op.attr("logical"):
                unsigned = f"u{values[0].itemsize}"
                result = np.right_shift(values[0].view(unsigned), _shift_count(values[1]).astype(unsigned))
                result = np.asarray(result).view(values[0].dtype)
            case "select":
                result = np.where(operands[0], values[1], values[2])
            case name if element.is_float:
                result = ON_FLOATS[name](
                    *(value.astype(np.float64) for value in values), *map(op.attr, op.attrs)
                )
            case name:
                result = ON_INTEGERS[name](*values)
    return convert(result, type_of(op.result).element)
