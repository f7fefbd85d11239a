"""The `move-row-scales` pass. It moves a rounding, so its result is right only under `fast_math`."""

import functools
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import get_attrs
from ...dialects.core.factors import ONE
from ...dialects.core.types import Element, type_of
from ...dialects.epi.base import broadcast
from ..rewriting import Builder, epi_functions
from ..simplify.dead_ops import erase_dead_ops

_DEEPEST = 6
_WIDE_RANGE = (Element.f32, Element.bf16)


@dataclass(frozen=True)
class MoveRowScales(ModulePass):
    """Apply the factors of A that have one value for each row, such as a norm's, to the matmul's result."""

    name = "move-row-scales"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            for operand, product in scaled_operands(function).items():
                matmuls = [use.operation for use in operand.uses if use.index == 0]
                needed_anyway = len(matmuls) < len(list(operand.uses)) or not all(map(_keeps_rows, matmuls))
                if not needed_anyway and all(value.has_one_use() for value in product.steps[1:]):
                    _move(operand, product)
            erase_dead_ops(function)


@dataclass
class Product:
    """The product of `others` and of `scales`, each with the op that applies it, by way of `steps`."""

    others: list[SSAValue] = field(default_factory=list)
    scales: list[tuple[str, SSAValue]] = field(default_factory=list)
    steps: list[SSAValue] = field(default_factory=list)


def _keeps_rows(op: object) -> bool:
    plain = isinstance(op, epi.MatmulOp | epi.GroupedMatmulOp) and op.matmuls[0]
    return bool(plain and not plain.scales and plain.grouped_axis != "k")


def _is_row_scale(value: SSAValue) -> bool:
    return type_of(value).shape[-1:] == (ONE,)


def _product(value: SSAValue, depth: int = 0) -> Product:
    """A value in which no scale is found stays whole."""
    op, held = value.owner, type_of(value)
    if _is_row_scale(value):
        return Product(scales=[("mul", value)])
    if not isinstance(op, epi.PointwiseOp) or held.element not in _WIDE_RANGE or depth == _DEEPEST:
        return Product([value])
    if op.mnemonic == "div" and _is_row_scale(op.operands[1]):
        parts = [_product(op.operands[0], depth + 1), Product(scales=[("div", op.operands[1])])]
    else:
        parts = [_product(each, depth + 1) for each in op.operands if op.mnemonic in ("mul", "cast")]
    if not (scales := [each for part in parts for each in part.scales]):
        return Product([value])
    others, steps = [x for part in parts for x in part.others], [x for part in parts for x in part.steps]
    return Product(others, scales, [value, *steps])


def scaled_operands(function: epi.FuncOp) -> dict[SSAValue, Product]:
    """Each A that has such factors. It must be bf16: without them, a value could overflow f16."""
    operands = (op.operands[0] for op in function.walk() if _keeps_rows(op))
    products = {each: _product(each) for each in operands if type_of(each).element is Element.bf16}
    return {operand: each for operand, each in products.items() if each.scales and _fills(each, operand)}


def _fills(product: Product, operand: SSAValue) -> bool:
    """Whether what remains has the operand's shape."""
    return (
        bool(product.others)
        and broadcast([type_of(x).shape for x in product.others]) == type_of(operand).shape
    )


def _move(operand: SSAValue, product: Product) -> None:
    assert isinstance(operand.owner, epi.EpiOp)
    b = Builder(operand.owner)
    unscaled = b.cast(
        functools.reduce(lambda x, y: b("mul", b.cast(x, Element.f32), y), product.others), Element.bf16
    )
    for matmul in [use.operation for use in operand.uses]:
        assert isinstance(matmul, epi.EpiOp)
        b = Builder(matmul)
        result = b.op(type(matmul), [unscaled, *matmul.operands[1:]], **get_attrs(matmul))
        for mnemonic, scale in product.scales:
            result = b(mnemonic, result, scale)
        b.replace(matmul, [result])
