"""The fusion analysis: one forward walk that gives each value's axes as factors of a kernel's domain.

A matmul, or a reduction of something in memory, starts a kernel. An op joins the kernel of an operand if
its own axes follow from that operand's. Otherwise it is a fusion boundary, and the operand is materialised.
Values that depend on memory alone belong to no kernel, and are computed wherever they are needed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.dims import Dim
from ...dialects.core.factors import FREE, ONE, PART, Axis, Factor, Index
from ...dialects.core.types import type_of
from ..graph import reachable
from ..indexing import (
    accumulator_index,
    check_scales,
    crosses_batches,
    element_count,
    reduced_group,
    widens,
    without_axes,
)
from ..operands import matmul_operands, read_from_memory
from ..schedule.mainloops import Destination
from .fitting import Misfit, TileFit
from .fuse_prologues import cuts_inputs
from .materialization import Materializer
from .placement import (
    Boundary,
    Fusion,
    Kernel,
    Placement,
    Reduction,
    Run,
    broadcast_operands,
    closure,
    data_operands,
    is_contracted,
    live_ops,
)

_MOST_VALUES = 64
"""How many values a concat may make from each element of the accumulator."""


class _Contracted(Exception):
    """A split has changed the domain of a GEMM, so the walk starts again."""


def analyse(
    function: epi.FuncOp,
    run: Run,
    destination: Destination,
    contracting: bool = False,
    before_join: bool = False,
) -> Fusion:
    """With `contracting`, plain matmuls may share a kernel and split their columns, as an `epi.gemm` does."""
    contractions: dict[Operation, Axis] | None = {} if contracting else None
    while True:
        try:
            return _Propagation(function, run, destination, contractions, before_join).fusion_of_run()
        except _Contracted:
            continue


def _fed_back(ops: Sequence[epi.EpiOp]) -> set[SSAValue]:
    """The values that some later op broadcasts, directly or not."""
    found: set[SSAValue] = set()
    for op in reversed(ops):
        broadcasts = isinstance(op, epi.PointwiseOp | epi.BroadcastOp)
        for operand in () if isinstance(op, epi.MatmulLikeOp) else data_operands(op):
            widened = broadcasts and element_count(operand) != element_count(op.result)
            if widened or found.intersection(op.results):
                found.add(operand)
    return found


def _shared_by(matmul: epi.Matmul) -> tuple[object, ...]:
    """What matmuls must have in common to share a kernel: everything but B and its scales."""
    attrs = {name: matmul.attr(name) for name in matmul.op.attrs}
    _, b, *_ = matmul_operands(matmul, matmul.op.facts)
    b_kind = type_of(matmul.operands[1]).element, b.positions, b.prologue is None
    return (
        matmul.operands[0],
        b_kind,
        matmul.type,
        matmul.ends,
        matmul.scales[:1],
        attrs,
    )


def _apart(kernel: Kernel, matmul: epi.Matmul) -> bool:
    """Whether no op needs both the matmul's result and one of the kernel's."""

    def users(op: Operation) -> Iterable[Operation]:
        return (use.operation for result in op.results for use in result.uses)

    both = reachable([matmul.op], users) & reachable((each.op for each in kernel.matmuls), users)
    return not any(op.results for op in both)


class _Propagation:
    def __init__(
        self,
        function: epi.FuncOp,
        run: Run,
        destination: Destination,
        contractions: dict[Operation, Axis] | None,
        before_join: bool,
    ) -> None:
        self.before_join = before_join
        self.run, self.facts, self.destination, self.contractions = (
            run,
            function.facts,
            destination,
            contractions,
        )
        self.ops = live_ops(run)
        self.fusion = Fusion()
        self.placed = self.fusion.placements
        self.memory = Materializer(self.fusion, self.facts)
        self.fit = TileFit(function, destination.target, _fed_back(self.ops))
        self.own_ops = set(run.ops)

    def fusion_of_run(self) -> Fusion:
        for op in self.ops:
            if isinstance(op, epi.MatmulLikeOp):
                self._multiply(op)
            elif isinstance(op, epi.GroupIndexOp):
                self.memory.leave(op, self._in_memory(op, op.operands, "it reads its ends from memory"))
            elif isinstance(op, epi.CombineOp):
                self._combine(op)
            elif isinstance(op, epi.ScatterOp):
                self._scatter(op)
            elif not self._follow(op):
                self.memory.leave(op)
                if isinstance(op, epi.ReductionOp):
                    self._start_rows(op)
        self.memory.finish(self.run, self.ops)
        return self.fusion

    def _place(self, op: Operation, placement: Placement) -> None:
        placement.kernel.holds(type_of(op.results[0]).shape, placement.index)
        self.placed.update(dict.fromkeys(op.results, placement))

    def _in_memory(self, op: Operation, values: Iterable[SSAValue], reason: str) -> set[Kernel]:
        """The kernels that write these values for an op."""
        before = set[Kernel]()
        for value in values:
            if value.owner in self.own_ops:
                before.add(kernel := self.memory.materialise(value, op))
                if element_count(value).literal != 0:  # or no kernel need write it
                    self.fusion.boundaries.setdefault(op, Boundary(kernel, reason))
        return before

    def _multiply(self, op: epi.MatmulLikeOp) -> None:
        matmuls = op.matmuls
        first = matmuls[0]
        check_scales(first)
        before = self._in_memory(
            op, read_from_memory(op, self.facts), "a matmul reads its operands from memory"
        )
        sharing = (each for each in self.fusion.kernels if self._can_share(each, first, before))
        kernel = next(sharing, None) or self._start_gemm(op)
        kernel.matmuls += matmuls
        kernel.needs = replace(
            kernel.needs, accumulators=len(kernel.matmuls) * factors.part_count(kernel.columns)
        )
        kernel.after |= before
        kernel.holds(first.type.shape, accumulator_index(first, kernel.columns))
        columns = factors.axis(Factor.of("n", kernel.domain["n"])) if is_contracted(op) else kernel.columns
        self._place(op, Placement(kernel, accumulator_index(first, columns)))
        if isinstance(prologue := first.operands[0].owner, epi.PrologueOp):
            for sums in prologue.results[1:]:
                self.placed.setdefault(sums, Placement(kernel, accumulator_index(first, ())))

    def _start_gemm(self, op: epi.MatmulLikeOp) -> Kernel:
        domain, mainloop = epi.gemm_domain(op), self.destination.mainloops(op, widens(op.matmuls[0]))[0]
        if isinstance(op, epi.GemmOp) and is_contracted(op):
            columns = op.columns
        else:
            columns = (self.contractions or {}).get(op, factors.axis(Factor.of("n", domain["n"])))
            domain["n"] /= factors.part_count(columns)
        kernel = Kernel(
            op, domain, mainloop, [], columns, self.fit.accumulators(mainloop, op.matmuls, columns)
        )
        self.fusion.kernels.append(kernel)
        return kernel

    def _may_contract(self, kernel: Kernel) -> bool:
        return self.contractions is not None and bool(kernel.matmuls) and not is_contracted(kernel.anchor)

    def _can_share(self, kernel: Kernel, matmul: epi.Matmul, before: set[Kernel]) -> bool:
        """Whether a matmul can add its accumulators to a kernel that loads the same A."""
        return (
            self._may_contract(kernel)
            and not (matmul.op.addends or kernel.matmuls[0].op.addends)
            and _shared_by(kernel.matmuls[0]) == _shared_by(matmul)
            and kernel not in closure(before)
            and self.fit.has_room_for_a_matmul(kernel)
            and not cuts_inputs(matmul, kernel.columns)
            and not (self.before_join and factors.part_count(kernel.columns) > 1 and _apart(kernel, matmul))
        )

    def _follow(self, op: epi.EpiOp) -> bool:
        """Puts an op in the kernel of one of its operands, the latest GEMM for choice."""
        operands = data_operands(op)
        owners = {self.placed[value].kernel for value in operands if value in self.placed}
        order = self.fusion.kernels.index
        for kernel in sorted(owners, key=lambda each: (bool(each.matmuls), order(each)), reverse=True):
            own = {
                v: self.placed[v].index
                for v in operands
                if v in self.placed and self.placed[v].kernel is kernel
            }
            others = [value for value in operands if value not in own]
            before = self.memory.sources(others)
            try:
                if kernel in closure(before):
                    raise Misfit("it needs a result that is complete only when the kernel ends")
                placement = self._result(op, kernel, own)
            except Misfit as misfit:
                self.fusion.boundaries[op] = Boundary(kernel, str(misfit))
                continue
            for value in others:
                if value in self.placed:
                    boundary = Boundary(self.placed[value].kernel, "its operands come from two kernels")
                    self.fusion.boundaries.setdefault(op, boundary)
            kernel.after |= before
            self._place(op, placement)
            return True
        return False

    def _result(self, op: epi.EpiOp, kernel: Kernel, own: dict[SSAValue, Index]) -> Placement:
        index, shape = next(iter(own.values())), type_of(op.results[0]).shape
        if kernel.pointwise_only:
            if not isinstance(op, epi.PointwiseOp | epi.BroadcastOp | epi.ReshapeOp):
                raise Misfit("this target's epilogue has only pointwise ops")
            if (element := type_of(op.results[0]).element).bits in (4, 64):
                raise Misfit(f"{element} has {element.bits} bits; this target's epilogue stores 8 to 32")
        match op:
            case epi.ReductionOp():
                return self._reduce(op, Placement(kernel, self._reshaped(index, op.grouped_shape)))
            case epi.PointwiseOp() | epi.BroadcastOp():
                reads = [(own[value], axes) for value, axes in broadcast_operands(op) if value in own]
                result = self._broadcast(kernel, reads, shape)
            case epi.TransposeOp():
                result = factors.transposed(index)
            case epi.GatherOp() if op.operands[0] not in own:
                result = self._broadcast(kernel, [(index, range(len(index)))], shape)
            case epi.GatherOp():
                raise Misfit("its table's rows lie in other threads")
            case epi.ReshapeOp():
                result = self._reshaped(index, shape)
            case epi.SplitOp():
                part, rest = self._reshaped([index[op.axis]], [Dim.of(len(op.results)), shape[op.axis]])
                for factor in part:
                    if factor.source not in (PART, FREE):
                        self._contract(kernel, factor)
                result = factors.replaced(index, op.axis, rest)
            case epi.SliceOp():
                raise Misfit("a slice is read from memory")
            case epi.ConcatOp() if not op.is_even:
                raise Misfit("parts of unequal sizes are joined from memory")
            case epi.ConcatOp() | epi.JoinColumnsOp() if len(set(own.values())) == 1:
                result = self._joined(op, kernel, index)
            case _:
                raise Misfit("it moves elements between threads")
        return Placement(kernel, result)

    def _reshaped(self, index: Iterable[Axis], shape: Sequence[Dim]) -> Index:
        if (result := factors.reshaped(index, shape, self.facts)) is None:
            sizes = " x ".join(str(factor.size) for factor in factors.flat(index))
            raise Misfit(
                f"the axes {' x '.join(map(str, shape))} are not whole factors of the kernel's {sizes}"
            )
        return result

    def _joined(self, op: epi.ConcatOp | epi.JoinColumnsOp, kernel: Kernel, index: Index) -> Index:
        position, columns = op.axis, op.columns
        rest = iter(self._reshaped([index[position]], [each.size for each in columns if each.source != PART]))
        unrolled = PART if kernel.matmuls else FREE
        digits = (
            (Factor.of(unrolled, each.size),) if each.source == PART else next(rest) for each in columns
        )
        result = factors.replaced(index, position, factors.flat(digits))
        if (count := factors.part_count(factors.flat(result))) > _MOST_VALUES:
            raise Misfit(f"it makes {count} values from each element; the limit is {_MOST_VALUES}")
        return result

    def _broadcast(
        self, kernel: Kernel, reads: Sequence[tuple[Index, Sequence[int | None]]], shape: Sequence[Dim]
    ) -> Index:
        """`reads` has each operand's index, and the result's axes that its own follow."""
        choices: list[set[Axis]] = [set() for _ in shape]
        for operand, axes in reads:
            for axis, at in zip(operand, axes, strict=True):
                if axis and at is not None:
                    choices[at].add(axis)
        index = tuple(next(iter(each), ()) for each in choices)
        if any(len(each) > 1 for each in choices) or None in kernel.steps(index).values():
            raise Misfit("its operands lie in different threads")
        missing = [i for i, size in enumerate(shape) if size != ONE and not index[i]]
        if not missing or not kernel.matmuls:
            return tuple(
                (Factor.of(FREE, shape[i]),) if i in missing else each for i, each in enumerate(index)
            )
        for known in kernel.placements.get(tuple(shape), ()):
            if all(known[i] == each for i, each in enumerate(index) if i not in missing):
                return known
        raise Misfit(f"it broadcasts along an axis of {shape[missing[0]]}, which the GEMM lacks")

    def _contract(self, kernel: Kernel, factor: Factor) -> None:
        """Unrolls a factor of the columns, so that the columns that differ only in it meet in one thread."""
        if not kernel.matmuls or factor.source != "n":
            raise Misfit("only a GEMM's columns can be split within a kernel")
        columns = factors.contracted(kernel.columns, factor, self.facts)
        if columns is None:
            raise Misfit(
                f"its {factor.size} parts in runs of {factor.step} do not nest in the earlier split's"
            )
        assert kernel.mainloop is not None
        self.fit.accumulators(kernel.mainloop, kernel.matmuls, columns)
        if any(cuts_inputs(each, columns) for each in kernel.matmuls):
            raise Misfit("its parts may cut the words or the blocks of scales that B's prologue reads")
        if self.contractions is None or not self._may_contract(kernel):
            raise Misfit("contract-outputs has not folded it into an epi.gemm")
        self.contractions[kernel.anchor] = columns
        raise _Contracted

    def _reduce(self, op: epi.ReductionOp, operand: Placement) -> Placement:
        kernel, kept = operand.kernel, without_axes(operand.index, op.axes)
        if not kernel.matmuls:
            if kernel.steps(operand.index)["m"] != kernel.steps(kept)["m"] or FREE in factors.sources(kept):
                raise Misfit("it reduces other axes than the kernel loops over")
            self.fusion.reductions[op] = Reduction(operand, None)
            return Placement(kernel, kept)
        if not isinstance(op, epi.LocalReduceOp):
            raise Misfit("group-local-reduce has not made it an epi.local_reduce")
        kernel.holds(op.grouped_shape, operand.index)
        if (group := reduced_group(operand.index, op.axes, kernel.domain)) is None:
            raise Misfit("its groups are not runs of adjacent rows and columns")
        if group.reduces(0) and kernel.matmuls[0].grouped_axis == "m":
            raise Misfit("it reduces rows, and a grouped GEMM's tiles begin at any row")
        try:
            if crosses_batches(operand.index, op.axes):
                raise Misfit("it reduces across batches, and a tile lies in one")
            kernel.needs = self.fit.with_reduction(op, kernel, group)
        except Misfit as whole:
            kernel.needs = self.fit.with_reduction(op, kernel, group := replace(group, partial=True))
            self.fusion.reductions[op] = Reduction(operand, group)
            self.fusion.boundaries[op] = Boundary(kernel, f"{whole}, so each tile writes a partial result")
            finish = self.memory.row_kernel(
                op, element_count(op.result), self.memory.sources(data_operands(op))
            )
            return Placement(finish, factors.row_major("m", type_of(op.result).shape))
        self.fusion.reductions[op] = Reduction(operand, group)
        return Placement(kernel, kept)

    def _scatter(self, op: epi.ScatterOp) -> None:
        destination, index, rows = op.operands
        if op.adds:
            self.memory.scatter(op, self._in_memory(op, op.operands, "it adds rows from memory"), False)
            return
        before = self._in_memory(op, [destination], "it reads its destination from memory")
        fuses = self.destination.backend != "evt"
        kernel = self.memory.scatter(op, before | self.memory.sources([index]), fuses)
        if rows in self.placed and (ended := self.placed[rows].kernel) is not kernel:
            late = "its index or destination is complete only when the kernel ends"
            self.fusion.boundaries[op] = Boundary(ended, late if fuses else "EVT scatters in a row kernel")

    def _combine(self, op: epi.CombineOp) -> None:
        before = self._in_memory(op, op.operands, "it reads partial results from memory")
        kernel = self.memory.row_kernel(op, element_count(op.result), before)
        self._place(op, Placement(kernel, factors.row_major("m", type_of(op.result).shape)))

    def _start_rows(self, op: epi.ReductionOp) -> None:
        kernel = self.memory.row_kernel(op, element_count(op.result), self.memory.sources(op.results))
        kept, shape = factors.row_major("m", type_of(op.result).shape), op.grouped_shape
        operand = tuple(
            factors.axis(Factor.of(FREE, shape[i])) if i in op.axes else each for i, each in enumerate(kept)
        )
        self.fusion.reductions[op] = Reduction(Placement(kernel, operand), None)
        self._place(op, Placement(kernel, kept))
