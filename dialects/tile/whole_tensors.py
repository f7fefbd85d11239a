"""The ops of a function that work on whole tensors. Their kernels are the same on every backend."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.kinds import DIM, list_of
from ..core.ops import OpInputs, PlainOp
from ..core.types import TensorType, ValueType, type_of
from ..epi.scatter import check_scatter
from .base import at_most
from .points import BufferOp


class WholeTensorOp(PlainOp):
    """It fills a buffer from a source, which may be the same tensor. `shape` leaves out their padding."""

    attrs: ClassVar = {"shape": list_of(DIM)}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    @property
    def buffer(self) -> SSAValue:
        return self.operands[0]

    @property
    def source(self) -> SSAValue:
        return self.operands[1]

    @property
    def shapes(self) -> list[tuple[Dim, ...]]:
        """How much of each operand counts."""
        return [tuple(map(Dim.of, self.attr("shape")))] * 2

    def check(self) -> None:
        if not isinstance(self.buffer.owner, BufferOp) or self.parent is not self.buffer.owner.parent:
            raise CompileError(f"{self.name} stands in a tile.func, and writes to a tile.buffer")
        if type_of(self.buffer).element is not type_of(self.source).element or not self.attr("shape"):
            raise CompileError(f"{self.name} takes tensors of one element type, with at least one axis")
        for value, shape in zip(self.operands, self.shapes, strict=True):
            held = type_of(value)
            fits = (at_most(*pair, self.facts) for pair in zip(shape, held.shape, strict=True))
            if not isinstance(held, TensorType) or len(shape) != len(held.shape) or not all(fits):
                raise CompileError(f"{self.name} needs {TensorType.of(held.element, shape)}, not {held}")


class CopyOp(WholeTensorOp):
    """It does nothing where the caller gave one tensor for both."""

    name = "tile.copy"
    arity = 2


class ScatterAddOp(WholeTensorOp):
    """After the buffer come the operands of `epi.scatter`. In place, it writes only the rows it adds to."""

    name = "tile.scatter_add"
    arity = 4
    attrs: ClassVar = {**WholeTensorOp.attrs, "index_shape": list_of(DIM)}

    @property
    def shapes(self) -> list[tuple[Dim, ...]]:
        (shape, _), index = super().shapes, tuple(map(Dim.of, self.attr("index_shape")))
        return [shape, shape, index, (*index, *shape[1:])]

    def check(self) -> None:
        super().check()
        types = [
            TensorType.of(type_of(v).element, s) for v, s in zip(self.operands, self.shapes, strict=True)
        ]
        check_scatter(self.name, types[1:], adds=True)
