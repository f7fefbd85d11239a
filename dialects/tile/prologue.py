"""An operand that the mainloop computes."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from ..core.diagnostics import CompileError, error
from ..core.dims import Dim
from ..core.kinds import DIM, dict_of
from ..core.ops import MANY, OpInputs, PlainOp
from ..core.types import Element, ScalarType, TensorType, ValueType, type_of
from ..epi import ConstantOp, PointwiseOp
from ..epi.prologue import COMPUTABLE
from .base import KernelOp
from .points import IndexOp, LoadOp, PickOp, SizeOp


class YieldOp(PlainOp):
    """A prologue's element of the operand, and then the terms of its sums."""

    name = "tile.yield"
    arity = range(1, MANY)
    traits = traits_def(IsTerminator())

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        element, *terms = given.operands
        if element not in list(map(ScalarType.of, COMPUTABLE)) or set(terms) - {ScalarType.of(Element.f32)}:
            raise CompileError("tile.yield takes a scalar of bf16 or f16, and then any of f32")
        return ()

    def check(self) -> None:
        if not isinstance(self.parent_op(), PrologueOp) or self.next_op is not None:
            raise CompileError("tile.yield must be the last op of a tile.prologue")


class PrologueOp(KernelOp):
    """Its body computes one element of A at (`m`, `k`), or of one accumulator's B at (`j`, `k`).

    The domain also has the GEMM's batch `b` or group `g`, if the matrix depends on it. The first result is
    that matrix, which is never in memory. Each further one is a sum along `k`, for the epilogue's row.
    """

    name = "tile.prologue"
    attrs: ClassVar = {"domain": dict_of(DIM)}

    @property
    def side(self) -> int:
        """0 for A, and 1 for B."""
        return int("j" in self.domain)

    @property
    def row(self) -> str:
        """The coordinate across K."""
        return "mj"[self.side]

    @property
    def grouped_rows(self) -> bool:
        parent = self.parent_op()
        return self.side == 0 and isinstance(parent, KernelOp) and parent.grouped_rows

    @property
    def yielded(self) -> Sequence[SSAValue]:
        last = self.body.last_op
        return last.operands if isinstance(last, YieldOp) else ()

    @property
    def yielded_types(self) -> Sequence[ValueType]:
        if not self.yielded or not {self.row, "k"} <= self.domain.keys():
            raise error(self, "tile.prologue has a domain with k and with m or j, and ends with tile.yield")
        element, *sums = map(type_of, self.yielded)
        return [TensorType.of(element.element, (self.domain[self.row], self.domain["k"])), *sums]

    def check(self) -> None:
        gemm = self.parent_op()
        if not (isinstance(gemm, KernelOp) and gemm.is_gemm) or self.body.args:
            raise CompileError("tile.prologue takes no arguments and must be directly inside a tile.gemm")
        if self.side and len(self.results) > 1:
            raise CompileError("only the prologue of A can give sums")
        for op in self.body.ops:
            if not isinstance(op, LoadOp | IndexOp | SizeOp | PickOp | PointwiseOp | ConstantOp | YieldOp):
                raise error(op, f"{op.name} cannot be inside a tile.prologue")
            if isinstance(op, LoadOp) and len(op.results) > 1:
                raise error(op, "a prologue loads one element at a time")
            if not isinstance(op, LoadOp) and any(isinstance(v.type, TensorType) for v in op.operands):
                raise error(op, f"{op.name} takes scalars inside a kernel; use tile.load")
            if any(value.owner.parent_op() is gemm for value in op.operands):
                raise error(op, "a prologue runs before the epilogue, and cannot use its values")

    def check_extents(self, extents: dict[str, Dim]) -> None:
        """`extents` are those of the matmul that takes the operand."""
        if not self.domain.items() <= extents.items():
            wanted = ", ".join(f"{name} = {extent}" for name, extent in extents.items())
            raise error(self, f"the domain of this prologue must be within its matmul's: {wanted}")
