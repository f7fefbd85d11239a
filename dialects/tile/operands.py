"""What the ops that multiply an A by a B in a kernel's mainloop have in common."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from ..core import factors
from ..core.diagnostics import CompileError
from ..core.dims import Dim
from ..core.factors import Index
from ..core.kinds import DIM, list_of, one_of
from ..core.types import Element, type_of
from .base import INDEX, PointOp
from .prologue import PrologueOp


class TermOp(PointOp):
    """A and B come first, at the indices `a` and `b`, counted from `origin_a` and `origin_b`.

    With `gather_a` or `gather_b`, that coordinate goes through a vector of positions, and the index has the
    position in its place. One that is out of range reads zeros. Those vectors are the last operands.
    """

    attrs: ClassVar = {
        "a": INDEX,
        "b": INDEX,
        "origin_a": list_of(DIM).optional(),
        "origin_b": list_of(DIM).optional(),
        "gather_a": one_of("m", "k").optional(),
        "gather_b": one_of("k").optional(),
    }

    @property
    def outer(self) -> dict[str, Dim]:
        """The coordinates that pick a matrix."""
        raise NotImplementedError

    @property
    def extents(self) -> tuple[Dim, Dim, Dim]:
        """Those of `m`, `j` and `k`."""
        raise NotImplementedError

    @property
    def columns(self) -> factors.Axis:
        """B's column `j`, in terms of `n`."""
        raise NotImplementedError

    @property
    def elements(self) -> tuple[Element, Element]:
        return type_of(self.operands[0]).element, type_of(self.operands[1]).element

    @property
    def indices(self) -> tuple[Index, Index]:
        m, j, k = self.extents
        a = self._decoded("a", self.outer | {"m": m, "k": k}, self.operands[0])
        return a, self._decoded("b", self.outer | {"j": j, "k": k}, self.operands[1])

    @property
    def gathered(self) -> tuple[str | None, str | None]:
        return self.attr("gather_a"), self.attr("gather_b")

    @property
    def own_operands(self) -> Sequence[SSAValue]:
        """All but the gathers' positions."""
        return self.operands[: len(self.operands) - sum(map(bool, self.gathered))]

    @property
    def scales(self) -> tuple[SSAValue, ...]:
        """The block scales of A and B, or none."""
        raise NotImplementedError

    def scale_index(self, side: int) -> tuple[Index, dict[str, Dim]]:
        """The index of A's or B's scales, and the extents of its coordinates."""
        m, j, k = self.extents
        extents = ({"sm": m, "sk": k}, {"sk": k, "sj": j})[side].items()
        blocks = zip(extents, self.attr(f"block_{'ab'[side]}"), strict=True)
        names = self.outer | {
            name: self.kernel.facts.simplify(dim.ceildiv(size)) for (name, dim), size in blocks
        }
        return self._decoded(f"scale_{'ab'[side]}", names, self.scales[side]), names

    def prologue(self, side: int) -> PrologueOp | None:
        owner = self.operands[side].owner
        return owner if isinstance(owner, PrologueOp) else None

    def positions(self, side: int) -> SSAValue | None:
        return self.operands[-1 if side else len(self.own_operands)] if self.gathered[side] else None

    def table_rows(self, side: int) -> Dim:
        """The height of the table that a gathered operand's positions pick from."""
        index, along = self.indices[side], self.gathered[side]
        return factors.size_of(factor for axis in index for factor in axis if factor.source == along)

    def origin(self, side: int) -> tuple[Dim, ...]:
        given = self.attr(f"origin_{'ab'[side]}")
        return tuple(map(Dim.of, given or [0] * len(type_of(self.operands[side]).shape)))

    @property
    def is_plain(self) -> bool:
        """Whether it reads both operands from memory, whole and in order."""
        moved = any(self.attr(name) for name in TermOp.attrs if name not in "ab")
        return not (moved or self.prologue(0) or self.prologue(1))

    def check_operands(self) -> None:
        for side, (name, row, index) in enumerate(zip("ab", "mj", self.indices, strict=True)):
            extents = dict(zip("mjk", self.extents, strict=True))
            if prologue := self.prologue(side):
                own = {name: extents[name] for name in (row, "k")}
                prologue.check_extents(self.outer | own)
                whole = tuple(factors.axis(factors.Factor.of(*each)) for each in own.items())
                if index != whole or self.gathered[side] or self.attr(f"origin_{name}"):
                    raise CompileError(f"'{name}' reads a prologue's result whole, at <{row}, k>")
            if (positions := self.positions(side)) and (along := self.gathered[side]):
                held = type_of(positions)
                if held.element.is_float or held.shape != (extents[along],):
                    raise CompileError(
                        f"'gather_{name}' needs a vector of {extents[along]} integers, not {held}"
                    )
                extents[along] = self.table_rows(side)
            if any(factors.granularity(index, each, extents[each]) != factors.ONE for each in (row, "k")):
                raise CompileError(f"'{name}' must hold all of {row} and all of k, once each")
            if self.attr(f"origin_{name}"):
                self._check_slice(name, f"origin_{name}", index, self.operands[side])
            else:
                self._check_in_bounds(name, index, self.operands[side])
        for side, tensor in enumerate(self.scales):
            self._check_in_bounds(f"scale_{'ab'[side]}", self.scale_index(side)[0], tensor)
