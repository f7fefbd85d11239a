"""An fp8 matmul times scales for the tensor, its rows or its columns, as a matmul with block scales.

The mainloop then applies the scales as it promotes, so terms whose scales differ can share an accumulator.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import Facts
from ...dialects.core.factors import ONE
from ...dialects.core.types import TensorType, type_of
from ...dialects.epi.matmul import FP8, SCALED_DEPTH
from ..rewriting import Builder


class Factored(NamedTuple):
    """`matmul` times each of `of_a`, which have one column, and each of `of_b`, which have one row."""

    matmul: epi.Matmul
    of_a: Sequence[SSAValue]
    of_b: Sequence[SSAValue]


def _is_one(value: SSAValue) -> bool:
    while isinstance(value.owner, epi.ReshapeOp):
        value = value.owner.operands[0]
    return isinstance(value.owner, epi.ConstantOp) and value.owner.attr("value") == 1


def _leaves(value: SSAValue, whole: object) -> Iterator[SSAValue]:
    """The factors of a product of type `whole` that nothing else uses."""
    op = value.owner
    if (
        isinstance(op, epi.PointwiseOp)
        and op.mnemonic == "mul"
        and value.type == whole
        and value.has_one_use()
    ):
        for operand in op.operands:
            yield from _leaves(operand, whole)
    else:
        yield value


def factored(value: SSAValue) -> Factored | None:
    """None unless the value is such a product, with a tensor to scale each operand."""
    leaves = [each for each in _leaves(value, value.type) if not _is_one(each)]
    product = next((each for each in leaves if isinstance(each.owner, epi.MatmulOp)), None)
    if product is None or not product.has_one_use() or product.type != value.type:
        return None
    assert isinstance(product.owner, epi.MatmulOp)
    (matmul,) = product.owner.matmuls
    if type_of(matmul.operands[0]).element not in FP8 or matmul.attr("fast_accum"):
        return None
    of_a, of_b, scalars = list[SSAValue](), list[SSAValue](), list[SSAValue]()
    for leaf in (each for each in leaves if each is not product):
        held = type_of(leaf)
        rows, columns = (ONE, ONE, *held.shape)[-2:]
        if not (isinstance(held, TensorType) and held.element.is_float and ONE in (rows, columns)):
            return None
        (of_a if rows != ONE else of_b if columns != ONE else scalars).append(leaf)
    for scalar in scalars:
        min(of_a, of_b, key=len).append(scalar)
    return Factored(matmul, of_a, of_b) if of_a and of_b and len(matmul.type.shape) == 2 else None


def block_scaled(terms: Sequence[Factored], b: Builder, facts: Facts) -> list[epi.Matmul]:
    """New matmuls with the same blocks. Their scales are broadcasts, which a mainloop reads in place."""
    by_column = any(type_of(each).shape[-1:] not in ((), (ONE,)) for term in terms for each in term.of_b)
    blocks = (1, SCALED_DEPTH), (SCALED_DEPTH, 1 if by_column else SCALED_DEPTH)

    def table(factors: Sequence[SSAValue], operand: SSAValue, block: Sequence[int]) -> SSAValue:
        scale = functools.reduce(lambda x, y: b("mul", x, y), factors)
        shape = [size.ceildiv(n) for size, n in zip(type_of(operand).shape, block, strict=True)]
        return b.op(epi.BroadcastOp, [scale], TensorType.of(type_of(scale).element, shape).simplified(facts))

    made = []
    for matmul, *factors in terms:
        tables = map(table, factors, matmul.operands, blocks)
        op = b.op(epi.ScaledMatmulOp, [*matmul.operands, *tables], block_a=blocks[0], block_b=blocks[1]).op
        assert isinstance(op, epi.ScaledMatmulOp)
        made += op.matmuls
    return made
