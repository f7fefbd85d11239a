"""What the ops of `epi` share: their base class, widening and broadcasting."""

from collections.abc import Sequence

from xdsl.irdl import traits_def
from xdsl.traits import Pure

from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.kinds import (
    ANY,
    BOOL,
    DIM,
    SIZE,
    STRING,
    Kind,
    dict_of,
    list_of,
)
from ..core.ops import Function, OpInputs, PlainOp
from ..core.types import Element, TensorType, ValueType

_BROADCAST_KINDS = Kind("a list of kinds of broadcast", list_of(STRING).accepts)
_GROUP = Kind(
    "{m, n, partial}", lambda value: isinstance(value, dict) and set(value) == {"m", "n", "partial"}
)
_PARTS = Kind(
    "{matmuls, splits}", lambda value: isinstance(value, dict) and set(value) == {"matmuls", "splits"}
)
OLD_NOTES = {
    name: kind.optional()
    for name, kind in (
        ("factors", Kind("an index", list_of(ANY).accepts)),
        ("broadcast", _BROADCAST_KINDS),
        ("group", _GROUP),
        ("parts", _PARTS),
        ("kernel", SIZE),
        ("spill", BOOL),
        ("cut", STRING),
        ("domain", dict_of(DIM)),
    )
}
"""What the fusion passes of earlier releases wrote on ops. `passes/fusion/old_notes.py` replaces them."""


class EpiOp(PlainOp):
    """An op with no side effects."""

    notes = OLD_NOTES
    traits = traits_def(Pure())

    @classmethod
    def written_tensor(cls, given: OpInputs, example: str) -> ValueType:
        """The result type of an op that cannot infer it."""
        if not given.written or not isinstance(given.written[0], TensorType):
            raise CompileError(f"{cls.name} needs a tensor result type, as in ': {example}'")
        return given.written[0]


def require_outside_kernels(op: EpiOp) -> None:
    if not isinstance(op.parent_op(), Function):
        raise CompileError(f"this {op.name} cannot be inside a kernel; write it as decompose does")


def widened(*elements: Element) -> Element:
    """The type in which arithmetic on these elements happens."""
    if any(element.is_float for element in elements):
        return Element.f32
    return Element.i64 if Element.i64 in elements else Element.i32


def axis_of(axis: int, operand: ValueType) -> int:
    """`axis`, counted from the start."""
    rank = len(operand.shape)
    if not -rank <= axis < rank:
        raise CompileError(f"axis {axis} is out of range for {operand}")
    return axis % rank


def broadcast(shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...] | None:
    """The NumPy broadcast of shapes, where a dimension matches an equal one or a literal 1."""
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = {shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis].literal != 1}
        if len(dims) > 1:
            return None
        result.append(dims.pop() if dims else Dim.of(1))
    return tuple(result)
