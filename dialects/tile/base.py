"""What all kernels, and all ops inside them, have in common."""

from collections.abc import Hashable
from functools import lru_cache
from typing import ClassVar, TypeVar

from xdsl.ir import SSAValue

from ..core.diagnostics import CompileError, error, located
from ..core.dims import Dim, Facts
from ..core.factors import Index, size_of
from ..core.index import Coordinates, IndexAttr
from ..core.kinds import DIM, STRING, dict_of, instance_of
from ..core.ops import BodyOp, PlainOp
from ..core.types import TensorType, ValueType, type_of
from ..epi import ConstantOp, PointwiseOp

AXES = ("m", "n")
INDEX = instance_of(IndexAttr)
_Op = TypeVar("_Op")


class KernelOp(BodyOp):
    """One GPU kernel. `boundary` says why it is not part of an earlier one."""

    is_gemm: ClassVar[bool] = False
    attrs: ClassVar = {"domain": dict_of(DIM), "boundary": STRING.optional()}

    @property
    def domain(self) -> dict[str, Dim]:
        return {name: Dim.of(extent) for name, extent in self.attr("domain").items()}

    @property
    def coordinates(self) -> dict[Hashable, Dim | None]:
        """Every source that an index may use."""
        return dict(self.domain.items())

    @property
    def grouped_rows(self) -> bool:
        """Whether groups divide `m`. Tiles then start where a group does, at any row."""
        return False

    def all(self, kind: type[_Op]) -> list[_Op]:
        return [op for op in self.body.ops if isinstance(op, kind)]

    def check(self) -> None:
        function = self.parent_op()
        if function is None or function.name != "tile.func" or self.body.args:
            raise CompileError(f"{self.name} takes no arguments and must be directly inside a tile.func")
        for op in self.body.ops:
            if not isinstance(op, PointOp | PointwiseOp | ConstantOp | KernelOp):
                raise error(op, f"{op.name} cannot be inside a kernel")
            if op.dialect_name() not in ("epi", "tile", self.dialect_name()):
                raise error(op, f"{op.name} cannot be inside {self.name}")
            if not isinstance(op, PointOp) and any(isinstance(v.type, TensorType) for v in op.operands):
                raise error(op, f"{op.name} takes scalars inside a kernel; use tile.load")


class PointOp(PlainOp):
    """An op inside a kernel."""

    @property
    def kernel(self) -> KernelOp:
        parent = self.parent_op()
        if not isinstance(parent, KernelOp):
            raise error(self, f"{self.name} must be inside a kernel")
        return parent

    def _decoded(self, name: str, coordinates: Coordinates, tensor: SSAValue | None) -> Index:
        with located(self):
            index = self.attr(name).over(coordinates)
        if tensor is not None and (
            not isinstance(tensor.type, TensorType) or len(index) != len(tensor.type.shape)
        ):
            raise error(self, f"'{name}' needs a tensor and one entry for each axis, not {tensor.type}")
        return index

    def _check_in_bounds(self, name: str, index: Index, tensor: SSAValue) -> None:
        """A kernel masks the points that lie outside its domain, but not those outside a tensor."""
        if (axis := _overrun_axis(index, type_of(tensor), self.facts)) is not None:
            raise CompileError(
                f"'{name}' runs over {size_of(index[axis])} elements along axis {axis} of {tensor.type}"
            )

    def _check_slice(self, name: str, origin_name: str, index: Index, tensor: SSAValue) -> None:
        """The same for an index that counts from an origin."""
        held, origin = type_of(tensor), [Dim.of(each) for each in self.attr(origin_name)]
        if len(origin) != len(held.shape):
            raise CompileError(f"'{origin_name}' needs one entry for each axis of {held}")
        for start, axis, length in zip(origin, index, held.shape, strict=True):
            if not self._ends_within(stop := start + size_of(axis), length):
                raise CompileError(f"'{name}' runs to {stop} along an axis of {length}")

    def _ends_within(self, stop: Dim, length: Dim) -> bool:
        try:
            conditions = set((length - stop).differences())
        except ValueError:
            return False
        return at_most(stop, length, self.facts) or conditions <= set(self.facts.nonnegative)


@lru_cache(maxsize=4096)
def _overrun_axis(index: Index, tensor: ValueType, facts: Facts) -> int | None:
    """The first axis that is not known to be long enough for the index."""
    pairs = enumerate(zip(index, tensor.shape, strict=True))
    return next((i for i, (axis, length) in pairs if not at_most(size_of(axis), length, facts)), None)


def at_most(size: Dim, length: Dim, facts: Facts) -> bool:
    """Whether an axis of this length is known to hold `size` elements."""
    if length.literal is not None:
        bound = facts.upper_bound(size)
        return bound is not None and bound <= length.literal
    pitch = length.factored()[0].numerator
    padded = size.ceildiv(pitch) * pitch
    return (
        facts.equal(size, length) or facts.equal(padded, length) or facts.quotient(length, size) is not None
    )
