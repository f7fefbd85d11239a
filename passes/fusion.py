"""What the fusion analysis finds: the kernels of a function, and where each value lies in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, OpResult, SSAValue

from ..dialects import epi, factors, tile
from ..dialects.dims import Dim, Facts, product
from ..dialects.factors import FREE, ONE, Axis, Factor, Index
from ..dialects.types import type_of
from .graph import reachable
from .tiling import Group, Needs


@dataclass(eq=False)
class Kernel:
    """A GEMM with its epilogue, or, with no `matmuls`, a kernel over rows. It runs `after` others.

    `columns` gives the products' columns in terms of the contracted coordinate `n`.
    """

    anchor: Operation
    domain: dict[str, Dim]
    matmuls: list[epi.ProductOp] = field(default_factory=list)
    columns: Axis = ()
    needs: Needs = field(default_factory=Needs)
    after: set[Kernel] = field(default_factory=set)
    placements: dict[tuple[Dim, ...], list[Index]] = field(default_factory=dict)

    def loop(self, extent: Dim) -> str:
        """The name of a row kernel's loop of this extent."""
        name = next((name for name, each in self.domain.items() if name != "m" and each == extent), None)
        name = name or ("n" if len(self.domain) == 1 else f"n{len(self.domain) - 1}")
        self.domain[name] = extent
        return name

    def looped(self, index: Index) -> Index:
        """The index with its free factors made the digits of one loop."""
        sizes = [factor.size for axis in index for factor in axis if factor.source == FREE]
        digits = iter(factors.row_major(self.loop(product(sizes)), sizes) if sizes else ())
        return tuple(tuple(next(digits)[0] if f.source == FREE else f for f in axis) for axis in index)

    def steps(self, index: Index) -> dict[str, Dim | None]:
        """The granularity of an index along each coordinate."""
        return {name: factors.granularity(index, name, extent) for name, extent in self.domain.items()}

    def is_full(self, index: Index) -> bool:
        """Whether the index tells all the points of the domain apart."""
        if not self.matmuls:
            return FREE in factors.sources(index)
        return all(step == ONE for name, step in self.steps(index).items() if name != "k")


def closure(kernels: Iterable[Kernel]) -> set[Kernel]:
    """These kernels and all that must run before them."""
    return reachable(kernels, lambda kernel: kernel.after)


@dataclass(frozen=True)
class Placement:
    """A kernel computes the value's element `index` at each point of its domain."""

    kernel: Kernel
    index: Index


@dataclass(frozen=True)
class Reduction:
    """A reduce op whose operand is taken at `operand`. `group` is its geometry in a GEMM's tiles."""

    operand: Placement
    group: Group | None


@dataclass(frozen=True)
class Write:
    """A value that goes to memory: as result number `result`, or to the workspace.

    With `blocked`, which is a `to_blocked` of the value, it goes in that form.
    """

    value: SSAValue
    placement: Placement
    result: int | None = None
    blocked: SSAValue | None = None


@dataclass
class Fusion:
    """`kernels` are in the order in which they run. `cuts` gives the ops that forced one, and why."""

    kernels: list[Kernel] = field(default_factory=list)
    placements: dict[SSAValue, Placement] = field(default_factory=dict)
    reductions: dict[epi.ReduceOp, Reduction] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    cuts: dict[Operation, tuple[Kernel, str]] = field(default_factory=dict)


def data_operands(op: Operation) -> Sequence[SSAValue]:
    """The operands whose elements an op reads."""
    return () if isinstance(op, epi.IotaOp) else op.operands


def live_ops(function: epi.FuncOp) -> list[epi.EpiOp]:
    live, ops = set(function.returned), []
    for op in reversed(function.body.ops):
        if isinstance(op, epi.EpiOp) and live.intersection(op.results):
            live.update(data_operands(op))
            ops.append(op)
    return ops[::-1]


def through_view(value: SSAValue, index: Index, facts: Facts) -> Index | None:
    """The same element in the operand of a transpose, reshape or split, if factors can say which."""
    match op := value.owner:
        case epi.TransposeOp():
            return factors.transposed(index)
        case epi.ReshapeOp():
            return factors.reshaped(index, type_of(op.operands[0]).shape, facts)
        case epi.SplitOp():
            assert isinstance(value, OpResult)
            part = Factor.of(value.index, len(op.results))
            return factors.replaced(index, op.axis, factors.axis(part, *index[op.axis]))
        case _:
            return None


def has_blocked_scales(op: epi.ProductOp) -> bool:
    return bool(op.scales) and op.attr("scale_layout") == "blocked"


def scale_extents(op: epi.ProductOp, facts: Facts) -> dict[str, Dim]:
    """How many blocks a scaled product has along each axis. `sk` is A's."""
    (rows, depth), columns = type_of(op.operands[0]).shape[-2:], type_of(op.result).shape[-1]
    blocks = zip(
        ("sm", "sk", "sj"), (rows, depth, columns), (*op.attr("block_a"), op.attr("block_b")[1]), strict=True
    )
    return {name: facts.simplify(extent.ceildiv(size)) for name, extent, size in blocks}


def matmul_operands(op: epi.ProductOp, facts: Facts, fold: bool = False) -> Iterator[tuple[SSAValue, Index]]:
    """For A, B and any scales, the value that must be in memory, and its index as `tile.matmul` has it."""
    batch = () if op.cut else type_of(op.result).shape[:-2]
    values = (*op.operands[:2], *op.scales)
    for value, names in zip(values, (("m", "k"), ("k", "j"), ("sm", "sk"), ("sk", "sj")), strict=False):
        shape = type_of(value).shape
        if "sk" in names and has_blocked_scales(op):
            extents = scale_extents(op, facts)
            across, along = (Factor.of(name, extents[name]) for name in sorted(names, key="sk".__eq__))
            matrix = [tile.blocked_axis(across, along, facts)]
        else:
            matrix = [factors.axis(Factor.of(*each)) for each in zip(names, shape[-2:], strict=True)]
        leading = factors.row_major("g", shape[: -len(matrix)]) if op.cut else factors.row_major("b", batch)
        if fold and names[0] in ("m", "sm"):
            *leading, matrix[0] = factors.row_major(names[0], (*batch, shape[-2]))
        index = factors.broadcast_from((*leading, *matrix), shape)
        while (inner := through_view(value, index, facts)) is not None:
            assert isinstance(value.owner, Operation)
            value, index = value.owner.operands[0], inner
        yield value, index


def mainloop_of(op: epi.ProductOp) -> tuple[object, ...]:
    """What products must have in common to share a kernel: everything but B and its scales."""
    attrs = {name: op.attr(name) for name in op.attrs}
    return op.operands[0], type_of(op.operands[1]).element, op.result_types, op.ends, op.scales[:1], attrs


def element_count(value: SSAValue) -> Dim:
    return product(type_of(value).shape)
