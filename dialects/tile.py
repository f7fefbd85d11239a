"""The `tile` dialect: kernels, and what one point of each one's domain loads, computes and stores.

Values inside a kernel are scalars, and `epi`'s pointwise ops compute on them. Indices are written as
`factors.encode` gives them. In an index, `%0`, `%1`, ... name the op's computed index operands.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from . import factors
from .attributes import get_attrs
from .base import (
    ANY,
    BOOL,
    DIM,
    MANY,
    SIZE,
    STRING,
    BodyOp,
    Function,
    Kind,
    PlainOp,
    Signature,
    dict_of,
    function_of,
    list_of,
    one_of,
)
from .diagnostics import CompileError, error
from .dims import Dim, Facts, bindings
from .epi import ConstantOp, PointwiseOp
from .epi_matmul import BLOCK, FP8, MULTIPLIABLE
from .factors import Factor, Index
from .types import Element, ScalarType, TensorType, ValueType, type_of

LEVELS = ("thread", "warp", "block", "cluster", "grid")
AXES = ("m", "n")
SCALED_DEPTH = 128
MICROSCALED = {
    (Element.f8E4M3FN, Element.f8E8M0FNU): 32,
    (Element.f8E5M2, Element.f8E8M0FNU): 32,
    (Element.f4E2M1FN, Element.f8E8M0FNU): 32,
    (Element.f4E2M1FN, Element.f8E4M3FN): 16,
}
"""MXFP8, MXFP4 and NVFP4: for the types of an operand and its scales, how many terms share a scale."""
_INDEX = list_of(ANY)
_PAIR = Kind("two dimensions", lambda value: list_of(DIM).accepts(value) and len(value) == 2)
_COMPUTE_TYPES = (Element.f32, Element.i32, Element.i64)
_ANY_EXTENT = Dim.of(0)  # for coordinates that an index never names whole
_Op = TypeVar("_Op")


class KernelOp(BodyOp):
    """One GPU kernel. `cut` says why it is not part of an earlier one."""

    attrs: ClassVar = {"domain": dict_of(DIM), "cut": STRING.optional()}

    @property
    def domain(self) -> dict[str, Dim]:
        return {name: Dim.of(extent) for name, extent in self.attr("domain").items()}

    @property
    def coordinates(self) -> dict[str, Dim]:
        """Every name that an index may use."""
        return self.domain

    @property
    def facts(self) -> Facts:
        function = function_of(self)
        return function.facts if function else Facts()

    @property
    def grouped_rows(self) -> bool:
        """Whether groups cut `m`. Tiles then start where a group does, at any row."""
        return next((op.attr("cut") for op in self.body.ops if isinstance(op, MatmulOp)), None) == "m"

    def all(self, kind: type[_Op]) -> list[_Op]:
        return [op for op in self.body.ops if isinstance(op, kind)]

    def check(self) -> None:
        if not isinstance(self.parent_op(), FuncOp) or self.body.args:
            raise CompileError(f"{self.name} takes no arguments and must be directly inside a tile.func")
        for op in self.body.ops:
            if not isinstance(op, PointOp | PointwiseOp | ConstantOp):
                raise error(op, f"{op.name} cannot be inside a kernel")
            if not isinstance(op, PointOp) and any(isinstance(v.type, TensorType) for v in op.operands):
                raise error(op, f"{op.name} takes scalars inside a kernel; use tile.load")


class GemmOp(KernelOp):
    """A kernel over a GEMM's batch `b`, rows `m` and columns `n`, with the depth `k`.

    `tm` and `tn` number the tiles. Each entry of `partials` names a size: how many tiles a group of
    that many positions along that axis spans.
    """

    name = "tile.gemm"
    attrs: ClassVar = {
        **KernelOp.attrs,
        "partials": dict_of(list_of(ANY)).optional({}),
        "schedule": dict_of(ANY).optional(),
        "k_major": list_of(BOOL).optional(),
    }

    @property
    def coordinates(self) -> dict[str, Dim]:
        return self.domain | {"tm": _ANY_EXTENT, "tn": _ANY_EXTENT}

    @property
    def accumulators(self) -> int:
        return sum(len(op.results) for op in self.all(MatmulOp))

    def partial_counts(self, tile: tuple[int, int]) -> dict[str, Dim]:
        spans = self.attr("partials").items()
        return {name: Dim.of(group).ceildiv(tile[AXES.index(along)]) for name, (along, group) in spans}

    def check(self) -> None:
        super().check()
        if self.domain.keys() - {"b"} != {"m", "n", "k"}:
            raise CompileError("the domain of tile.gemm has m, n, k and perhaps b")
        for op in self.all(MatmulOp):
            op.verify_()
        if len({op.mainloop for op in self.all(MatmulOp)}) != 1:
            raise CompileError("tile.gemm needs a tile.matmul; several must share A and their parts")
        reduces = (op for op in self.all(ReduceOp) if op.attr("group"))
        down = any(op.pair("group")[0] != op.pair("step")[0] for op in reduces)
        if self.grouped_rows and (down or "b" in self.domain):
            raise CompileError("where groups cut m, tile.gemm has no batch and cannot reduce along m")
        for span in self.attr("partials").values():
            if len(span) != 2 or span[0] not in AXES or not DIM.accepts(span[1]):
                raise CompileError('each entry of \'partials\' must be ["m" or "n", group]')


class RowsOp(KernelOp):
    """A kernel over rows `m`. Every other coordinate is a loop along a row."""

    name = "tile.rows"

    def loops(self) -> dict[SSAValue, str | None]:
        """The loop along which each value varies, if any."""
        found: dict[SSAValue, str | None] = {}
        for op in self.body.ops:
            names = {found.get(operand) for operand in op.operands}
            if isinstance(op, IndexedOp):
                names |= set(factors.sources(op.index)) & self.domain.keys() - {"m"}
            if isinstance(op, ReduceOp):
                names = names - {op.attr("over")}
            if len(names - {None}) > (0 if isinstance(op, ReduceOp) else 1):
                raise error(op, f"{op.name} mixes the loops of a tile.rows")
            found |= dict.fromkeys(op.results, next((str(name) for name in names if name), None))
        return found

    def check(self) -> None:
        super().check()
        if "m" not in self.domain or not all(name.isidentifier() for name in self.domain):
            raise CompileError("the domain of tile.rows has m, and a name for each loop")
        self.loops()


class PointOp(PlainOp):
    """An op inside a kernel."""

    @property
    def kernel(self) -> KernelOp:
        parent = self.parent_op()
        if not isinstance(parent, KernelOp):
            raise error(self, f"{self.name} must be inside a kernel")
        return parent

    def _decoded(self, name: str, coordinates: dict[str, Dim], tensor: SSAValue | None) -> Index:
        try:
            index = factors.decode(self.attr(name), coordinates)
        except ValueError as fault:
            raise error(self, str(fault)) from None
        if tensor is not None and (
            not isinstance(tensor.type, TensorType) or len(index) != len(tensor.type.shape)
        ):
            raise error(self, f"'{name}' needs a tensor and one entry for each axis, not {tensor.type}")
        return index


class MatmulOp(PointOp):
    """The product's elements at this point, one for each choice of the "part" factors in `columns`.

    `columns` is an axis that gives the product's column `j` in terms of `n`. After A and B come the ends of
    the groups, `g`, if they `cut` "m" or "k", and then any scales. Those are indexed by the numbers of
    their blocks: `sm`, `sj` and `sk`. Scales in the `to_blocked` form are no special case: their last
    axis has the factors that `blocked_axis` gives.

    Indices count elements, also where two 4-bit ones share a byte along a tensor's last axis.
    """

    name = "tile.matmul"
    arity = range(2, 6)
    attrs: ClassVar = {
        "a": _INDEX,
        "b": _INDEX,
        "columns": _INDEX.optional(("n",)),
        "fast_accum": BOOL.optional(False),
        "cut": one_of("m", "k").optional(),
        "scale_a": _INDEX.optional(),
        "scale_b": _INDEX.optional(),
        "block_a": BLOCK.optional(),
        "block_b": BLOCK.optional(),
    }

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        elements = {operand.element for operand in given.operands[:2]}
        if not any(elements <= family for family in MULTIPLIABLE):
            raise CompileError("tile.matmul takes two operands of bf16, f16, f32, fp8, fp4 or bytes")
        return [ScalarType.of(Element.f32 if elements.pop().is_float else Element.i32)] * (given.count or 1)

    @property
    def elements(self) -> tuple[Element, Element]:
        return type_of(self.operands[0]).element, type_of(self.operands[1]).element

    @property
    def ends(self) -> SSAValue | None:
        return self.operands[2] if self.attr("cut") else None

    @property
    def scales(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands[3 if self.attr("cut") else 2 :])

    @property
    def microscaled(self) -> bool:
        """Whether it is MXFP8, MXFP4 or NVFP4. An element times its scale has no more digits than bf16."""
        return is_microscaled(self.operands[0], self.scales, self.attr("block_a"), self.attr("block_b"))

    @property
    def widens(self) -> bool:
        """Whether tensor cores older than Blackwell's need the operands scaled and widened to bf16."""
        return self.microscaled or self.elements[0] is Element.f4E2M1FN

    @property
    def promotes(self) -> bool:
        """Whether each 128 terms leave the tensor cores, to be scaled or to be added in full precision."""
        if self.microscaled:
            return False
        return bool(self.scales) or (self.elements[0] in FP8 and not self.attr("fast_accum"))

    @property
    def columns(self) -> factors.Axis:
        names = {"n": self.kernel.domain["n"], factors.PART: _ANY_EXTENT}
        return factors.flat(self._decoded("columns", names, None))

    @property
    def outer(self) -> dict[str, Dim]:
        """The coordinates that pick a matrix."""
        batch = {name: extent for name, extent in self.kernel.domain.items() if name == "b"}
        return batch | ({"g": type_of(self.operands[2]).shape[0]} if self.attr("cut") == "m" else {})

    @property
    def _extents(self) -> tuple[Dim, Dim, Dim]:
        domain = self.kernel.domain
        return domain["m"], domain["n"] * len(self.results), domain["k"]

    @property
    def indices(self) -> tuple[Index, Index]:
        m, j, k = self._extents
        a = self._decoded("a", self.outer | {"m": m, "k": k}, self.operands[0])
        return a, self._decoded("b", self.outer | {"j": j, "k": k}, self.operands[1])

    def scale_index(self, side: int) -> tuple[Index, dict[str, Dim]]:
        """The index of A's or B's scales, and the extents of its coordinates."""
        m, j, k = self._extents
        extents = ({"sm": m, "sk": k}, {"sk": k, "sj": j})[side].items()
        blocks = zip(extents, self.attr(f"block_{'ab'[side]}"), strict=True)
        names = self.outer | {
            name: self.kernel.facts.simplify(dim.ceildiv(size)) for (name, dim), size in blocks
        }
        return self._decoded(f"scale_{'ab'[side]}", names, self.scales[side]), names

    @property
    def mainloop(self) -> tuple[object, ...]:
        """What products must have in common to share a kernel."""
        attrs = (self.attr(name) for name in ("fast_accum", "cut", "scale_a", "block_a", "block_b"))
        return (
            self.operands[0],
            self.indices[0],
            self.columns,
            self.elements,
            self.ends,
            *self.scales[:1],
            *attrs,
        )

    def check(self) -> None:
        if not isinstance(self.kernel, GemmOp):
            raise CompileError("tile.matmul must be inside a tile.gemm")
        scaling = [self.attr(name) is not None for name in ("scale_a", "scale_b", "block_a", "block_b")]
        if len(set(scaling)) > 1 or len(self.operands) != 2 + bool(self.attr("cut")) + 2 * scaling[0]:
            raise CompileError(
                "tile.matmul takes ends with 'cut', and two scales with their indices and blocks"
            )
        if self.ends and (len(type_of(self.ends).shape), type_of(self.ends).element) != (1, Element.i32):
            raise CompileError("the ends of tile.matmul must be a vector of i32")
        whole = factors.granularity((self.columns,), "n", self.kernel.domain["n"]) == factors.ONE
        if not whole or factors.part_count(self.columns) != len(self.results):
            raise CompileError("'columns' must hold all of n, and a part for each result")
        if self.scales:
            _ = self.scale_index(0), self.scale_index(1)
            reason = scaling_objection(self.elements[0], self.attr("block_a"), self.attr("block_b"))
            if reason and not self.microscaled:
                raise CompileError(reason)


def is_microscaled(
    a: SSAValue, scales: Sequence[SSAValue], block_a: Sequence[int], block_b: Sequence[int]
) -> bool:
    depths = {MICROSCALED.get((type_of(a).element, type_of(each).element)) for each in scales}
    return len(depths) == 1 and (*block_a, *block_b) == (1, *depths, *depths, 1)


def blocked_axis(across: Factor, along: Factor, facts: Facts) -> factors.Axis:
    """Where `to_blocked` puts an element of a matrix, given its whole row and column coordinates."""
    row, column = across.source, along.source
    digits = (
        (row, 128, across.size.ceildiv(128)),
        (column, 4, along.size.ceildiv(4)),
        *((row, 1, 32), (row, 32, 4), (column, 1, 4)),
    )
    return factors.axis(*(Factor(name, Dim.of(step), facts.simplify(Dim.of(n))) for name, step, n in digits))


def scaling_objection(element: Element, block_a: Sequence[int], block_b: Sequence[int]) -> str | None:
    """Why a kernel cannot apply such scales to its partial products, if it cannot."""
    if element is Element.f4E2M1FN:
        return (
            f"these scales are not supported on the GPU; {element} takes f8E8M0FNU for blocks of 1 x 32, "
            "or f8E4M3FN for 1 x 16"
        )
    if element not in FP8:
        return f"scales on {element} operands are not supported on the GPU; they need fp8 or fp4"
    if block_a[1] % SCALED_DEPTH or block_b[0] % SCALED_DEPTH:
        return (
            f"these blocks are not supported on the GPU; along K they must be multiples of {SCALED_DEPTH}, "
            "unless they are 1 x 32 with scales of f8E8M0FNU"
        )
    return None


class GroupOp(PointOp):
    """The group of a row: the first whose end lies past it, or else the last."""

    name = "tile.group"
    arity = 2

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        ends, row = given.operands
        if (len(ends.shape), ends.element, row) != (1, Element.i32, ScalarType.of(Element.i64)):
            raise CompileError("tile.group takes a vector of i32 and an i64")
        return [ScalarType.of(Element.i32)]


class IndexedOp(PointOp):
    attrs: ClassVar = {"index": _INDEX}

    @property
    def tensor(self) -> SSAValue | None:
        return None

    @property
    def computed(self) -> Sequence[SSAValue]:
        return ()

    @property
    def index(self) -> Index:
        names = {name: extent for name, extent in self.kernel.coordinates.items() if name != "k"}
        names |= {f"%{i}": _ANY_EXTENT for i in range(len(self.computed))}
        return self._decoded("index", names, self.tensor)

    def check(self) -> None:
        _ = self.index
        if any(value.type != ScalarType.of(Element.i64) for value in self.computed):
            raise CompileError(f"the computed indices of {self.name} must be i64")


class IndexOp(IndexedOp):
    """The position along the one axis of its index."""

    name = "tile.index"

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        if len(given.attrs["index"]) != 1:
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
        count, element = len(self.values), type_of(self.tensor).element
        if not count or any(value.type != ScalarType.of(element) for value in self.values):
            raise CompileError(f"{self.name} moves at least one value, each of type {element}")
        if count > 1 and self.index[-1:] and self.index[-1][-1:] != (factors.Factor.of(0, count),):
            raise CompileError(f"the index of {count} values must end with the factor [0, {count}]")


class LoadOp(AccessOp):
    """Gives zero bits where a computed index is out of range."""

    name = "tile.load"

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        return [ScalarType.of(given.operands[0].element)] * (given.count or 1)

    @property
    def computed(self) -> Sequence[SSAValue]:
        return self.operands[1:]

    @property
    def values(self) -> Sequence[SSAValue]:
        return self.results


class StoreOp(AccessOp):
    """The operands are the buffer, the values, and `computed` indices.

    Of the points that share an element, the first writes it. Where the index is computed, `per` gives
    an index that says which those are.
    """

    name = "tile.store"
    attrs: ClassVar = {**AccessOp.attrs, "computed": SIZE.optional(0), "per": _INDEX.optional()}

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        return ()

    @property
    def computed(self) -> Sequence[SSAValue]:
        return self.operands[1 + len(self.values) :]

    @property
    def values(self) -> Sequence[SSAValue]:
        return self.operands[1 : max(len(self.operands) - self.attr("computed"), 1)]

    @property
    def per(self) -> Index:
        return self.index if self.attr("per") is None else self._decoded("per", self.kernel.coordinates, None)

    def check(self) -> None:
        super().check()
        _ = self.per
        if not isinstance(self.tensor.owner, BufferOp):
            raise CompileError("tile.store writes to a tile.buffer")


class SizeOp(PointOp):
    name = "tile.size"
    attrs: ClassVar = {"value": DIM}

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        return [ScalarType.of(Element.i64)]


class PickOp(PointOp):
    """Like `epi.select`, but it keeps the type. With no third operand the alternative is zero bits."""

    name = "tile.pick"
    arity = range(2, 4)

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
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
    }

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        if given.operands[0].shape or given.operands[0].element not in _COMPUTE_TYPES:
            raise CompileError(f"tile.reduce takes f32, i32 or i64, not {given.operands[0]}")
        return given.operands

    def pair(self, name: str) -> tuple[Dim, Dim]:
        rows, columns = map(Dim.of, self.attr(name))
        return rows, columns

    def check(self) -> None:
        if isinstance(self.kernel, GemmOp):
            if self.attr("group") is None:
                raise CompileError("tile.reduce in a tile.gemm needs 'group'")
            for group, step in zip(self.pair("group"), self.pair("step"), strict=True):
                if step not in (group, factors.ONE) and not (
                    step.literal and self.kernel.facts.quotient(group, step)
                ):
                    raise CompileError(f"a step of {step} does not divide a group of {group}")
        elif self.attr("over") not in self.kernel.domain.keys() - {"m"}:
            raise CompileError("tile.reduce in a tile.rows needs 'over', naming one of its loops")


class BufferOp(PlainOp):
    """A result or a temporary. With `written`, kernels write only that many elements; the rest are zero."""

    name = "tile.buffer"
    attrs: ClassVar = {"written": DIM.optional()}

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        if not given.written or not isinstance(given.written[0], TensorType):
            raise CompileError("tile.buffer needs a tensor result type")
        return given.written[:1]


class LaunchOp(PlainOp):
    """A printed kernel. Its operands are the buffers that it uses, and `launch` says how to start it."""

    name = "tile.launch"
    arity = range(MANY)
    attrs: ClassVar = {"launch": dict_of(ANY), "source": STRING}


class ReturnOp(PlainOp):
    name = "tile.return"
    arity = range(1, MANY)
    traits = traits_def(IsTerminator())

    def check(self) -> None:
        if len(set(self.operands)) < len(self.operands) or not all(
            isinstance(value.owner, BufferOp) for value in self.operands
        ):
            raise CompileError("tile.return takes distinct tile.buffer values")


class FuncOp(Function):
    """Buffers and kernels. `in_place` lists the [result, argument] pairs that may be one tensor."""

    name = "tile.func"
    attrs: ClassVar = {
        **Function.attrs,
        "in_place": list_of(list_of(SIZE)).optional(()),
        "target": STRING.optional(),
        "derived": dict_of(DIM).optional({}),
    }

    @property
    def kernels(self) -> list[KernelOp]:
        return [op for op in self.body.ops if isinstance(op, KernelOp)]

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        last = self.body.last_op
        return tuple(last.operands) if isinstance(last, ReturnOp) else ()

    def _dims(self) -> Iterator[Dim]:
        work: list[object] = [
            each for op in self.walk() for each in (get_attrs(op), *(type_of(v).shape for v in op.results))
        ]
        while work:
            item = work.pop()
            if isinstance(item, Dim):
                yield item
            elif isinstance(item, tuple | dict):
                work += item.values() if isinstance(item, dict) else item

    def check(self) -> None:
        for op in self.body.ops:
            if not isinstance(op, ReturnOp if op.next_op is None else BufferOp | KernelOp | LaunchOp):
                raise error(op, "a tile.func holds buffers and kernels, and ends with tile.return")
        if not self.returned:
            raise CompileError(f"@{self.sym_name} must end with tile.return")
        known = {*bindings([type_of(each).shape for each in self.body.args]), *self.attr("derived")}
        known.update(*(op.attr("partials") for op in self.kernels if isinstance(op, GemmOp)))
        if unbound := frozenset().union(*(dim.names for dim in self._dims())) - known:
            raise CompileError(f"nothing binds the size {min(unbound)}")


TILE = Dialect(
    "tile",
    [
        *(FuncOp, ReturnOp, BufferOp, GemmOp, RowsOp, LaunchOp),
        *(MatmulOp, LoadOp, StoreOp, IndexOp, SizeOp, GroupOp, PickOp, ReduceOp),
    ],
)
