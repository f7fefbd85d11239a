"""The `decompose` pass."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.core.types import Element, ScalarType, type_of
from ...dialects.epi import ConstantOp, EpiOp
from ..rewriting import Builder, EpiPattern, Replacement, apply_pattern, epi_functions
from .composites import expand_composites

# (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper to compute accurately and does not cancel.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Write activations, softmax, topk, random, logical shifts and splits by sizes with primitive ops."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            expand_composites(function)
            apply_pattern(function, _DecomposePointwise())


class _DecomposePointwise(EpiPattern):
    def replacement(self, op: EpiOp, b: Builder) -> Replacement:
        match op.mnemonic, tuple(op.operands):
            case "relu", (x,):
                return b("max", x, 0.0 if type_of(op.result).element is Element.f32 else 0)
            case "clamp", (x, low, high):
                return b("min", b("max", x, low), high)
            case "silu", (x,):
                return b("mul", x, b("sigmoid", x))
            case "gelu", (x,) if op.attr("approximate") == "tanh":
                slope = b("add", b("mul", b("mul", x, _GELU_CUBIC), x), _GELU_LINEAR)
                return b("mul", x, b("sigmoid", b("mul", x, slope)))
            case "gelu", (x,):  # 1 + erf(u) is erfc(-u), which does not cancel either
                return b("mul", b("mul", x, 0.5), b("erfc", b("mul", x, -math.sqrt(0.5))))
            case "shr", (x, count) if op.attr("logical"):
                element = type_of(op.result).element
                kept = b("sub", element.bits, b("max", count, 0))
                ones = b.op(ConstantOp, [], ScalarType.of(element), value=-1)
                return b("and", b("shr", x, count), b("not", b("shl", ones, kept)))
            case _:
                return None
