"""What the fusion analysis finds: the kernels of a function, and where each value lies in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.dims import Dim
from ...dialects.core.factors import FREE, ONE, Axis, Index
from ...dialects.core.types import type_of
from ...dialects.epi.shape import trailing_axes
from ..graph import reachable
from ..schedule.mainloop import Mainloop
from ..schedule.tiling import Group, Needs


@dataclass(frozen=True)
class Run:
    """Consecutive ops that are in no kernel yet, up to `end`. Their `outputs` must reach memory."""

    ops: Sequence[epi.EpiOp]
    outputs: Sequence[SSAValue]
    end: epi.KernelOp | epi.ReturnOp


def loose_runs(function: epi.FuncOp) -> Iterator[Run]:
    """A function with no kernels is one run. Each may be rewritten before the next is asked for."""
    ends = [op for op in function.body.ops if isinstance(op, epi.KernelOp | epi.ReturnOp)]
    for end in ends:
        ops: list[epi.EpiOp] = []
        while isinstance(previous := (ops[-1] if ops else end).prev_op, epi.EpiOp):
            ops.append(previous)
        ops.reverse()
        if isinstance(end, epi.ReturnOp):
            outputs = [end.operands[i] for i in results_to_write(end)]
        else:
            inside = set(ops)
            outputs = [
                v for op in ops for v in op.results if any(use.operation not in inside for use in v.uses)
            ]
        if ops or outputs:
            yield Run(ops, outputs, end)


def results_to_write(returned: epi.ReturnOp) -> list[int]:
    """Each result has a tensor of its own. These are the ones that no kernel writes yet."""
    first = {value: i for i, value in reversed(list(enumerate(returned.operands)))}
    values = enumerate(returned.operands)
    return [i for i, value in values if not isinstance(value.owner, epi.KernelOp) or first[value] != i]


@dataclass(eq=False)
class Kernel:
    """A GEMM with its epilogue, or, with no `mainloop`, a row kernel. It runs `after` others.

    `columns` gives the matmuls' columns in terms of an accumulator's column `n`. `placements` has the
    indices at which the kernel holds values of each shape.
    """

    anchor: Operation
    domain: dict[str, Dim]
    mainloop: Mainloop | None = None
    matmuls: list[epi.Matmul] = field(default_factory=list)
    columns: Axis = ()
    needs: Needs = field(default_factory=Needs)
    after: set[Kernel] = field(default_factory=set)
    placements: dict[tuple[Dim, ...], list[Index]] = field(default_factory=dict)

    @property
    def pointwise_only(self) -> bool:
        return self.mainloop is not None and self.mainloop.pointwise_only

    def holds(self, shape: tuple[Dim, ...], index: Index) -> None:
        if index not in (known := self.placements.setdefault(shape, [])):
            known.append(index)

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
    """A reduction takes its operand, in the grouped shape, at `operand`. `group` is for a GEMM's."""

    operand: Placement
    group: Group | None


@dataclass(frozen=True)
class Write:
    """A value that goes to memory: as the run's output number `output`, or to the workspace.

    With `form`, which is a `to_blocked` of the value or a `scatter` of it, it goes as that.
    """

    value: SSAValue
    placement: Placement
    output: int | None = None
    form: SSAValue | None = None

    @property
    def index(self) -> SSAValue | None:
        """That of a scatter, which the kernel computes or loads."""
        op = self.form and self.form.owner
        return op.operands[1] if isinstance(op, epi.ScatterOp) and not op.adds else None


@dataclass(frozen=True)
class Boundary:
    """Why an op cannot run in the kernel `ended`."""

    ended: Kernel
    reason: str


@dataclass
class Fusion:
    """`kernels` are in the order in which they run."""

    kernels: list[Kernel] = field(default_factory=list)
    placements: dict[SSAValue, Placement] = field(default_factory=dict)
    reductions: dict[epi.ReductionOp, Reduction] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    boundaries: dict[Operation, Boundary] = field(default_factory=dict)


def broadcast_operands(
    op: epi.PointwiseOp | epi.BroadcastOp,
) -> list[tuple[SSAValue, tuple[int | None, ...]]]:
    """The values whose elements an op reads, each with the result's axes that its own follow."""
    if isinstance(op, epi.BroadcastOp):
        return [(op.operands[0], op.axes)]
    found = []
    for operand in op.operands:
        source, result = operand.owner, type_of(op.result)
        if isinstance(source, epi.BroadcastOp) and type_of(operand).shape == result.shape:
            found.append((source.operands[0], source.axes))
        else:
            found.append((operand, trailing_axes(type_of(operand), result)))
    return found


def data_operands(op: Operation) -> Sequence[SSAValue]:
    """The values whose elements an op reads. A broadcast, or a reshape that it undoes, only says which."""
    match op:
        case epi.IotaOp():
            return ()
        case epi.PointwiseOp():
            return [value for value, _ in broadcast_operands(op)]
        case epi.LocalReduceOp(operands=[operand]) if isinstance(reshape := operand.owner, epi.ReshapeOp):
            return reshape.operands if type_of(reshape.operands[0]).shape == op.grouped_shape else op.operands
        case _:
            return op.operands


def is_contracted(op: Operation) -> bool:
    """Whether it is a GEMM whose accumulators are decided. A sum's columns may yet be split."""
    return isinstance(op, epi.GemmOp) and (len(op.results) > 1 or not op.addends)


def live_ops(run: Run) -> list[epi.EpiOp]:
    live, ops = set(run.outputs), []
    for op in reversed(run.ops):
        if live.intersection(op.results):
            live.update(data_operands(op))
            ops.append(op)
    return ops[::-1]
