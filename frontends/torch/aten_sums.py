"""Sums of matmuls, in the form that `sum-matmuls` looks for.

PyTorch reshapes each linear layer's result before it adds them. Here the sum is reshaped instead.
"""

from xdsl.ir import SSAValue

from ...dialects import epi
from .writer import Writer, shape_of


def _has_matmul_term(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, epi.PointwiseOp) and op.mnemonic in ("add", "sub", "mul"):
        return any(each.type == value.type and _has_matmul_term(each) for each in op.operands)
    return isinstance(op, epi.MatmulOp | epi.GroupedMatmulOp)


def _before_reshape(value: SSAValue) -> SSAValue | None:
    source = value
    while isinstance(source.owner, epi.ReshapeOp):
        source = source.owner.operands[0]
    return source if source is not value and _has_matmul_term(source) else None


def combined(w: Writer, mnemonic: str, a: SSAValue, b: SSAValue) -> SSAValue:
    """The `add`, `sub` or `mul` of two values."""
    matmuls = (op for op in w.function.body.ops if isinstance(op, epi.MatmulLikeOp))
    if len({op.operands[0] for op in matmuls}) > 1:
        for own, other in ((a, b), (b, a)):
            is_term = mnemonic != "mul" and shape_of(other) == shape_of(own)
            if (is_term or not shape_of(other)) and (source := _before_reshape(own)):
                inner = _before_reshape(other) or other
                given = source, w.reshape(inner, shape_of(source)) if is_term else other
                return w.reshape(w(mnemonic, *given[:: 1 if own is a else -1]), shape_of(own))
    return w(mnemonic, a, b)
