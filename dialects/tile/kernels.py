"""The two kinds of kernel."""

from collections.abc import Hashable
from typing import ClassVar

from xdsl.ir import SSAValue

from ..core import factors
from ..core.diagnostics import CompileError, error
from ..core.dims import Dim, total
from ..core.factors import TileNumber
from ..core.kinds import BOOL, instance_of
from ..epi.kernels import PARTIALS
from .attributes import MajorsAttr, ScheduleAttr
from .base import AXES, KernelOp
from .matmul import AddendOp, MatmulOp
from .operands import TermOp
from .points import IndexedOp, ReduceOp, StoreOp
from .prologue import PrologueOp
from .sweeps import Sweeps


class GemmOp(KernelOp):
    """A kernel over a GEMM's batch `b`, rows `m` and columns `n`, with the depth `k`.

    `tile(m)` and `tile(n)` number the tiles. Each entry of `partials` names a size: how many tiles a group of
    that many positions along that axis spans. One that is `joined` shares the launch of the GEMM before it.
    """

    name = "tile.gemm"
    is_gemm = True
    attrs: ClassVar = {
        **KernelOp.attrs,
        "partials": PARTIALS,
        "schedule": instance_of(ScheduleAttr).optional(),
        "majors": instance_of(MajorsAttr).optional(),
        "joined": BOOL.optional(False),
    }

    @property
    def coordinates(self) -> dict[Hashable, Dim | None]:
        return super().coordinates | dict.fromkeys(map(TileNumber, AXES))

    @property
    def matmul(self) -> MatmulOp:
        """The first one. All of them have the same mainloop."""
        return next(op for op in self.body.ops if isinstance(op, MatmulOp))

    @property
    def group(self) -> list["GemmOp"]:
        """The GEMMs of its launch, in order."""
        members: list[GemmOp] = [self]
        while members[0].attr("joined") and isinstance(earlier := members[0].prev_op, GemmOp):
            members.insert(0, earlier)
        while isinstance(later := members[-1].next_op, GemmOp) and later.attr("joined"):
            members.append(later)
        return members

    @property
    def tensors(self) -> set[SSAValue]:
        """Those that it reads or writes."""
        return {value for op in self.walk() for value in op.operands if not self.is_ancestor(value.owner)}

    def depends_on(self, other: "GemmOp") -> bool:
        """Whether either of the two writes what the other touches."""
        written = {op.tensor for each in (self, other) for op in each.all(StoreOp)}
        return bool(self.tensors & other.tensors & written)

    @property
    def depth(self) -> Dim:
        """K, with that of the addends."""
        return total([self.domain["k"], *(op.extents[2] for op in self.all(AddendOp))])

    @property
    def gathers(self) -> tuple[bool, bool]:
        """Whether any A is gathered, and whether any B is."""
        a, b = (any(op.gathered[side] for op in self.all(TermOp)) for side in range(2))
        return a, b

    @property
    def prologues(self) -> list[PrologueOp]:
        """That of A, or that of each accumulator's B in order, or none."""
        of_b = [each for op in self.all(MatmulOp) if (each := op.prologue(1))]
        return of_b or list(filter(None, [self.matmul.prologue(0)]))

    @property
    def grouped_rows(self) -> bool:
        return self.matmul.attr("grouped_axis") == "m"

    @property
    def k_major(self) -> tuple[bool, bool]:
        """Whether the schedule reads A and B with K contiguous."""
        majors = self.attr("majors")
        return majors["a"] == "k", majors["b"] == "k"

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
        for op in self.all(PrologueOp):
            users = {(type(use.operation), use.index) for use in op.results[0].uses}
            if users != {(MatmulOp, op.side)}:
                raise error(op, f"this prologue's matrix can only be the {'AB'[op.side]} of a tile.matmul")
        reduces = (op for op in self.all(ReduceOp) if op.attr("group"))
        down = any(op.pair("group")[0] != op.pair("step")[0] for op in reduces)
        if self.grouped_rows and (down or "b" in self.domain):
            raise CompileError("where groups divide m, tile.gemm has no batch and cannot reduce along m")
        if self.attr("joined"):
            earlier = self.group[: self.group.index(self)]
            if not earlier or any(map(self.depends_on, earlier)):
                raise CompileError("a joined tile.gemm directly follows others, on which it does not depend")
        self._check_sweeps()

    def _check_sweeps(self) -> None:
        if swept := [op for op in self.body.ops if "sweep" in op.attributes]:
            sweeps = Sweeps(self)
            for op in swept:
                if sweeps.of(op) < (earliest := sweeps.earliest(op)):
                    raise error(
                        op, f"sweep {sweeps.of(op)} is too early: the operands exist from sweep {earliest}"
                    )
                if sweeps.of(op) > len(swept):
                    raise error(
                        op, f"{len(swept)} stores and reductions cannot need {sweeps.of(op) + 1} sweeps"
                    )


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
        for op in self.body.ops:
            if "sweep" in op.attributes:
                raise error(op, "only a tile.gemm has sweeps")
