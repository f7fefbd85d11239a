"""The GEMM itself, as the source of a kernel's accumulators."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from ..core import factors
from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.index import IndexAttr, Term
from ..core.kinds import BOOL, DIM, NUMBER, one_of
from ..core.ops import OpInputs
from ..core.types import Element, ScalarType, ValueType, type_of
from ..epi.gemm import SUMMABLE
from ..epi.matmul import BLOCK, FP8, MULTIPLIABLE
from .base import INDEX
from .operands import TermOp
from .scales import is_microscaled, scaling_objection

_SCALING = {
    "scale_a": INDEX.optional(),
    "scale_b": INDEX.optional(),
    "block_a": BLOCK.optional(),
    "block_b": BLOCK.optional(),
}


class MatmulOp(TermOp):
    """The accumulators at this point, one for each choice of the "part" factors in `columns`.

    `columns` is an axis that gives the result's column `j` in terms of `n`. After A and B come the ends of
    the groups, `g`, if there is a `grouped_axis`, and then any scales. Those are indexed by the numbers of
    their blocks: `sm`, `sj` and `sk`. Scales in the `to_blocked` form are no special case: their last
    axis has the factors that `blocked_axis` gives.

    Indices count elements, also where two 4-bit ones share a byte along a tensor's last axis.
    """

    name = "tile.matmul"
    arity = range(2, 8)
    attrs: ClassVar = {
        **TermOp.attrs,
        "columns": INDEX.optional(IndexAttr(((Term("n", factors.ONE, None),),))),
        "fast_accum": BOOL.optional(False),
        "grouped_axis": one_of("m", "k").optional(),
        **_SCALING,
    }

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        elements = {operand.element for operand in given.operands[:2]}
        if not any(elements <= family for family in MULTIPLIABLE):
            raise CompileError("tile.matmul takes two operands of bf16, f16, f32, fp8, fp4 or bytes")
        return [ScalarType.of(Element.f32 if elements.pop().is_float else Element.i32)] * (given.count or 1)

    @property
    def ends(self) -> SSAValue | None:
        return self.operands[2] if self.attr("grouped_axis") else None

    @property
    def scales(self) -> tuple[SSAValue, ...]:
        return tuple(self.own_operands[3 if self.attr("grouped_axis") else 2 :])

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
        names = {"n": self.kernel.domain["n"], factors.PART: None}
        return factors.flat(self._decoded("columns", names, None))

    @property
    def outer(self) -> dict[str, Dim]:
        """The coordinates that pick a matrix."""
        batch = {name: extent for name, extent in self.kernel.domain.items() if name == "b"}
        return batch | ({"g": type_of(self.operands[2]).shape[0]} if self.attr("grouped_axis") == "m" else {})

    @property
    def extents(self) -> tuple[Dim, Dim, Dim]:
        domain = self.kernel.domain
        return domain["m"], domain["n"] * len(self.results), domain["k"]

    @property
    def mainloop(self) -> tuple[object, ...]:
        """What matmuls must have in common to share a kernel."""
        attrs = (self.attr(name) for name in ("fast_accum", "grouped_axis", "scale_a", "block_a", "block_b"))
        return (
            self.operands[0],
            self.indices[0],
            self.origin(0),
            self.gathered[0],
            self.positions(0),
            self.columns,
            self.elements,
            self.ends,
            self.gathered[1],
            self.positions(1),
            bool(self.prologue(1)),
            *self.scales[:1],
            *attrs,
        )

    def check(self) -> None:
        if not self.kernel.is_gemm:
            raise CompileError("tile.matmul must be inside a tile.gemm")
        scaling = [self.attr(name) is not None for name in _SCALING]
        if (
            len(set(scaling)) > 1
            or len(self.own_operands) != 2 + bool(self.attr("grouped_axis")) + 2 * scaling[0]
        ):
            raise CompileError(
                "tile.matmul takes ends with 'grouped_axis', and two scales with their indices and blocks"
            )
        if self.ends and (len(type_of(self.ends).shape), type_of(self.ends).element) != (1, Element.i32):
            raise CompileError("the ends of tile.matmul must be a vector of i32")
        whole = factors.granularity((self.columns,), "n", self.kernel.domain["n"]) == factors.ONE
        if not whole or factors.part_count(self.columns) != len(self.results):
            raise CompileError("'columns' must hold all of n, and a part for each result")
        if self.ends and self.attr("grouped_axis") == "k":
            groups = type_of(self.ends).shape[0]
            if self.kernel.domain.get("b", factors.ONE) != groups:
                raise CompileError(f"groups along k are the batches, so the domain needs b = {groups}")
        self.check_operands()
        if prologues := [each for each in map(self.prologue, range(2)) if each]:
            if len(prologues) > 1 or self.scales or self.attr("grouped_axis") == "k":
                raise CompileError("only one operand can have a prologue, with no scales or groups along k")
            if self.prologue(1) and len(self.results) > 1:
                raise CompileError("where B has a prologue, each part needs a tile.matmul of its own")
        if any(self.gathered) and self.widens:
            raise CompileError("tile.matmul cannot gather fp4 or microscaled operands")
        if self.scales:
            reason = scaling_objection(self.elements[0], self.attr("block_a"), self.attr("block_b"))
            if reason and not self.microscaled:
                raise CompileError(reason)


class AddendOp(TermOp):
    """A further A times B, over `depth` terms, that goes into the accumulators of the kernel's one matmul.

    It has that matmul's groups and columns. If that has block scales, its own follow B, with the same blocks.
    Otherwise a kernel's first addend may be multiplied by `factor`, and by a scalar that follows B.
    """

    name = "tile.addend"
    arity = range(2, 7)
    attrs: ClassVar = {**TermOp.attrs, "depth": DIM, "factor": NUMBER.optional(1.0), **_SCALING}

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    @property
    def _matmul(self) -> MatmulOp:
        return self.kernel.all(MatmulOp)[0]

    @property
    def outer(self) -> dict[str, Dim]:
        return self._matmul.outer

    @property
    def extents(self) -> tuple[Dim, Dim, Dim]:
        return *self._matmul.extents[:2], Dim.of(self.attr("depth"))

    @property
    def columns(self) -> factors.Axis:
        return self._matmul.columns

    @property
    def scale(self) -> SSAValue | None:
        return self.own_operands[2] if len(self.own_operands) == 3 else None

    @property
    def scales(self) -> tuple[SSAValue, ...]:
        return tuple(self.own_operands[2:]) if len(self.own_operands) == 4 else ()

    def check(self) -> None:
        if len(self.kernel.all(MatmulOp)) != 1 or len(self.own_operands) not in (2, 3, 4):
            raise CompileError(
                "tile.addend takes A, B and perhaps a scalar or scales, beside one tile.matmul"
            )
        matmul = self._matmul
        in_f32 = matmul.promotes if matmul.scales else matmul.elements[0] in SUMMABLE
        if not in_f32 or matmul.attr("grouped_axis") == "k" or self.elements != matmul.elements:
            raise CompileError(
                "tile.addend needs a matmul of its own type, bf16, f16 or f32, or fp8 with block scales, "
                "over all of K"
            )
        given = {bool(self.scales), *(self.attr(name) is not None for name in _SCALING)}
        same_blocks = all(self.attr(name) == matmul.attr(name) for name in ("block_a", "block_b"))
        if given != {bool(matmul.scales)} or not same_blocks or (self.scales and self.attr("factor") != 1):
            raise CompileError("tile.addend has scales if its matmul has, with the same blocks and no factor")
        if self.prologue(0) or self.prologue(1) or matmul.prologue(0):
            raise CompileError("beside a tile.addend, only the B of the tile.matmul can have a prologue")
        if (self.scale or self.attr("factor") != 1) and self is not self.kernel.all(AddendOp)[0]:
            raise CompileError("only a kernel's first tile.addend can be scaled")
        if self.scale and (type_of(self.scale).shape or self.scale.owner.parent_op() is self.kernel):
            raise CompileError("the scale of tile.addend is a host scalar, or a tensor with no axes")
        self.check_operands()
