"""The ops that index, load, store and reduce at one point of a kernel."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from ..core import factors
from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.factors import Computed, Index
from ..core.kinds import BOOL, DIM, SIZE, STRING, list_of, one_of, tuple_of
from ..core.ops import MANY, OpInputs, PlainOp
from ..core.types import Element, ScalarType, TensorType, ValueType, type_of
from .base import INDEX, PointOp

LEVELS_IN_A_CTA = ("thread", "warp", "block")
LEVELS = (*LEVELS_IN_A_CTA, "cluster", "grid")
"""Where a reduction's elements meet, the cheapest first. "block" is a CTA's shared memory."""
_PAIR = tuple_of("two dimensions", DIM, DIM)
_COMPUTE_TYPES = (Element.f32, Element.i32, Element.i64)


class GroupOp(PointOp):
    """The group of a row: the first whose end lies past it, or else the last."""

    name = "tile.group"
    arity = 2

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        ends, row = given.operands
        if (len(ends.shape), ends.element, row) != (1, Element.i32, ScalarType.of(Element.i64)):
            raise CompileError("tile.group takes a vector of i32 and an i64")
        return [ScalarType.of(Element.i32)]


class IndexedOp(PointOp):
    attrs: ClassVar = {"index": INDEX}

    @property
    def tensor(self) -> SSAValue | None:
        return None

    @property
    def computed(self) -> Sequence[SSAValue]:
        return ()

    @property
    def _point_coordinates(self) -> dict[Hashable, Dim | None]:
        kernel = self.kernel  # an epilogue comes after all of K
        return {name: size for name, size in kernel.coordinates.items() if name != "k" or not kernel.is_gemm}

    @property
    def index(self) -> Index:
        names = self._point_coordinates | dict.fromkeys(map(Computed, range(len(self.computed))))
        return self._decoded("index", names, self.tensor)

    def check(self) -> None:
        _ = self.index
        if any(value.type != ScalarType.of(Element.i64) for value in self.computed):
            raise CompileError(f"the computed indices of {self.name} must be i64")


class IndexOp(IndexedOp):
    """The position along the one axis of its index."""

    name = "tile.index"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        if len(given.attrs["index"].data) != 1:
            raise CompileError("the index of tile.index has one axis")
        return [ScalarType.of(Element.i64)]


class AccessOp(IndexedOp):
    """A load or store of one element, or of several that follow each other along the last axis."""

    arity = range(1, MANY)
    attrs: ClassVar = {**IndexedOp.attrs, "via": one_of("tma", "plain", "shared", "direct").optional()}

    @property
    def tensor(self) -> SSAValue:
        return self.operands[0]

    @property
    def values(self) -> Sequence[SSAValue]:
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        index, count, element = self.index, len(self.values), type_of(self.tensor).element
        if not count or any(value.type != ScalarType.of(element) for value in self.values):
            raise CompileError(f"{self.name} moves at least one value, each of type {element}")
        if count > 1 and index[-1:] and index[-1][-1:] != (factors.Factor.of(0, count),):
            raise CompileError(f"the index of {count} values must end with the factor '0 mod {count}'")
        if self.attr("via") and not self.kernel.is_gemm:
            raise CompileError("only the loads and stores of a GEMM's kernel take 'via'")
        self._check_index()

    def _check_index(self) -> None:
        self._check_in_bounds("index", self.index, self.tensor)


class LoadOp(AccessOp):
    """Gives zero bits where a computed index is out of range. In a prologue, it may count from `origin`."""

    name = "tile.load"
    attrs: ClassVar = {**AccessOp.attrs, "origin": list_of(DIM).optional()}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return [ScalarType.of(given.operands[0].element)] * (given.count or 1)

    @property
    def computed(self) -> Sequence[SSAValue]:
        return self.operands[1:]

    @property
    def values(self) -> Sequence[SSAValue]:
        return self.results

    @property
    def origin(self) -> tuple[Dim, ...]:
        return tuple(map(Dim.of, self.attr("origin") or [0] * len(self.index)))

    def _check_index(self) -> None:
        if self.attr("origin") is None:
            return super()._check_index()
        if self.kernel.name != "tile.prologue":
            raise CompileError("only the loads of a tile.prologue take 'origin'")
        self._check_slice("index", "origin", self.index, self.tensor)
        pairs = zip(self.index, self.origin, strict=True)
        if any(factors.is_computed(axis) and start.literal != 0 for axis, start in pairs):
            raise CompileError("'origin' must be 0 along an axis whose index is computed")


class StoreOp(AccessOp):
    """The operands are the buffer, the values, and `computed` indices.

    Of the points that share an element, the first writes it. Where the index is computed, `per` gives
    an index that says which those are. If it is `guarded`, a computed index out of range writes nothing.
    """

    name = "tile.store"
    attrs: ClassVar = {
        **AccessOp.attrs,
        "computed": SIZE.optional(0),
        "per": INDEX.optional(),
        "guarded": BOOL.optional(False),
        "sweep": SIZE.optional(),
    }

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    @property
    def computed(self) -> Sequence[SSAValue]:
        return self.operands[1 + len(self.values) :]

    @property
    def values(self) -> Sequence[SSAValue]:
        return self.operands[1 : max(len(self.operands) - self.attr("computed"), 1)]

    @property
    def per(self) -> Index:
        return self.index if self.attr("per") is None else self._decoded("per", self._point_coordinates, None)

    def check(self) -> None:
        super().check()
        _ = self.per
        if not isinstance(self.tensor.owner, BufferOp):
            raise CompileError("tile.store writes to a tile.buffer")


class SizeOp(PointOp):
    name = "tile.size"
    attrs: ClassVar = {"value": DIM}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return [ScalarType.of(Element.i64)]


class PickOp(PointOp):
    """Like `epi.select`, but it keeps the type. With no third operand the alternative is zero bits."""

    name = "tile.pick"
    arity = range(2, 4)

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        condition, *choices = given.operands
        if condition != ScalarType.of(Element.i1) or len(set(choices)) > 1 or choices[0].shape:
            raise CompileError("tile.pick takes an i1 and scalars of one type")
        return choices[:1]


class ReduceOp(PointOp):
    """Gives every point the result of its group.

    In a `tile.rows`, the group is the loop `over`. In a `tile.gemm` it is `group` rows and columns, of
    which every `step`th counts, and a `partial` group ends at the edges of the tile.
    """

    name = "tile.reduce"
    arity = 1
    attrs: ClassVar = {
        "kind": one_of("sum", "prod", "max", "min"),
        "over": STRING.optional(),
        "group": _PAIR.optional(),
        "step": _PAIR.optional((1, 1)),
        "partial": BOOL.optional(False),
        "level": one_of(*LEVELS).optional(),
        "sweep": SIZE.optional(),
    }

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        if given.operands[0].shape or given.operands[0].element not in _COMPUTE_TYPES:
            raise CompileError(f"tile.reduce takes f32, i32 or i64, not {given.operands[0]}")
        return given.operands

    def pair(self, name: str) -> tuple[Dim, Dim]:
        rows, columns = map(Dim.of, self.attr(name))
        return rows, columns

    def check(self) -> None:
        foreign = {"over"} if self.kernel.is_gemm else {"group", "step", "partial"}
        if given := foreign & self.attributes.keys():
            raise CompileError(f"{self.name} in a {self.kernel.name} takes no '{min(given)}'")
        if self.kernel.is_gemm:
            if self.attr("group") is None:
                raise CompileError("tile.reduce in a tile.gemm needs 'group'")
            for group, step in zip(self.pair("group"), self.pair("step"), strict=True):
                if step not in (group, factors.ONE) and not (
                    step.literal and self.kernel.facts.quotient(group, step)
                ):
                    raise CompileError(f"a step of {step} does not divide a group of {group}")
        elif self.attr("over") not in self.kernel.domain.keys() - {"m"}:
            raise CompileError("tile.reduce in a tile.rows needs 'over', naming one of its loops")
        elif self.attr("level") == "cluster":
            raise CompileError('a tile.rows has no clusters, so it lacks the level "cluster"')


class BufferOp(PlainOp):
    """A result or a temporary. With `written`, kernels write only that many elements; the rest are zero."""

    name = "tile.buffer"
    attrs: ClassVar = {"written": DIM.optional()}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        if not given.written or not isinstance(given.written[0], TensorType):
            raise CompileError("tile.buffer needs a tensor result type")
        return given.written[:1]
