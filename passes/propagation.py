"""The fusion analysis: one forward sweep that gives each value's axes as factors of a kernel's domain.

A matmul, or a reduction of something in memory, starts a kernel. An op joins the kernel of an operand
if its own axes follow from that operand's. Otherwise the operand is cut: it goes through memory. Values
that depend on memory alone belong to no kernel, and are computed wherever they are needed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import BlockArgument, Operation, SSAValue

from ..dialects import epi, factors, tile
from ..dialects.attributes import get_attr
from ..dialects.diagnostics import error
from ..dialects.dims import Dim, product
from ..dialects.factors import FREE, ONE, PART, Axis, Factor, Index
from ..dialects.types import Element, type_of
from .fusion import (
    Fusion,
    Kernel,
    Placement,
    Reduction,
    closure,
    data_operands,
    element_count,
    has_blocked_scales,
    live_ops,
    mainloop_of,
    matmul_operands,
)
from .spills import Spills
from .tiling import Group, Needs, contraction_needs, fits

_MOST_PARTS = 64
_EXCHANGE_BYTES = {"argmax": 16, "argmin": 16}


class _Misfit(Exception):
    """An op cannot run in the kernel of its operand."""


class _Contracted(Exception):
    """A split has changed the domain of a GEMM, so the sweep starts again."""


def analyse(function: epi.FuncOp, pointwise: bool = False) -> Fusion:
    """With `pointwise`, a GEMM has one accumulator, and stores only whole results of 8 to 32 bits."""
    if get_attr(function, "row_reduce") not in (None, "cluster", "split"):
        raise error(function, 'row_reduce must be "cluster" or "split"')
    contractions: dict[Operation, Axis] = {}
    while True:
        try:
            return _Sweep(function, contractions, pointwise).run()
        except _Contracted:
            continue


def _fed_back(ops: Sequence[epi.EpiOp]) -> set[SSAValue]:
    """The values that some later op broadcasts, directly or not."""
    found: set[SSAValue] = set()
    for op in reversed(ops):
        for operand in () if isinstance(op, epi.ProductOp) else data_operands(op):
            widened = isinstance(op, epi.PointwiseOp) and element_count(operand) != element_count(op.result)
            if widened or found.intersection(op.results):
                found.add(operand)
    return found


def _check_scales(op: epi.ProductOp) -> None:
    blocks = op.attr("block_a"), op.attr("block_b")
    if tile.is_microscaled(op.operands[0], op.scales, *blocks):
        return
    if reason := tile.scaling_objection(type_of(op.operands[0]).element, *blocks):
        raise error(op, reason)
    if has_blocked_scales(op):
        raise error(op, "blocked scales are not supported on the GPU, except for MXFP8, MXFP4 and NVFP4")


class _Sweep:
    def __init__(self, function: epi.FuncOp, contractions: dict[Operation, Axis], pointwise: bool) -> None:
        self.function, self.facts, self.contractions = function, function.facts, contractions
        self.pointwise = pointwise
        self.ops = live_ops(function)
        self.fed_back = _fed_back(self.ops)
        self.fusion = Fusion()
        self.placed = self.fusion.placements
        self.spills = Spills(self.fusion, self.facts, pointwise)

    def run(self) -> Fusion:
        for op in self.ops:
            if isinstance(op, epi.ProductOp):
                self._multiply(op)
            elif isinstance(op, epi.GroupIndexOp):
                self.spills.leave(
                    op, self._in_memory(op, op.operands, "group_index reads its ends from memory")
                )
            elif not self._follow(op):
                self.spills.leave(op)
                if isinstance(op, epi.ReduceOp):
                    self._start_rows(op)
        self.spills.finish(self.function, self.ops)
        return self.fusion

    def _place(self, op: Operation, placement: Placement) -> None:
        known = placement.kernel.placements.setdefault(type_of(op.results[0]).shape, [])
        if placement.index not in known:
            known.append(placement.index)
        self.placed.update(dict.fromkeys(op.results, placement))

    def _in_memory(self, op: Operation, values: Iterable[SSAValue], reason: str) -> set[Kernel]:
        """The kernels that write these values for an op."""
        before = set[Kernel]()
        for value in values:
            if not isinstance(value, BlockArgument):
                before.add(kernel := self.spills.materialise(value, op))
                self.fusion.cuts.setdefault(op, (kernel, reason))
        return before

    def _multiply(self, op: epi.ProductOp) -> None:
        a = type_of(op.operands[0])
        if op.scales:
            _check_scales(op)
        operands = [value for value, _ in matmul_operands(op, self.facts)]
        operands += [op.ends] if op.ends else []
        before = self._in_memory(op, operands, "a matmul reads its operands from memory")
        *batch, rows, columns = type_of(op.result).shape
        kernel = next((each for each in self.fusion.kernels if self._can_share(each, op, before)), None)
        if kernel is None:
            split = self.contractions.get(op, factors.axis(Factor.of("n", columns)))
            domain = {
                "b": product(batch),
                "m": rows,
                "n": columns / factors.part_count(split),
                "k": a.shape[-1],
            }
            self.fusion.kernels.append(
                kernel := Kernel(op, domain, [], split, contraction_needs(0, split) or Needs())
            )
        kernel.needs = self._with_matmul(kernel)
        kernel.matmuls.append(op)
        kernel.after |= before
        down = factors.axis(Factor.of("m", rows))
        self._place(op, Placement(kernel, (*factors.row_major("b", batch), down, kernel.columns)))

    @staticmethod
    def _with_matmul(kernel: Kernel) -> Needs:
        return replace(
            kernel.needs, accumulators=kernel.needs.accumulators + factors.part_count(kernel.columns)
        )

    def _can_share(self, kernel: Kernel, op: epi.ProductOp, before: set[Kernel]) -> bool:
        """Whether a matmul can be one more accumulator of a kernel that loads the same A."""
        return (
            bool(kernel.matmuls)
            and not self.pointwise
            and mainloop_of(kernel.matmuls[0]) == mainloop_of(op)
            and kernel not in closure(before)
            and fits(self._with_matmul(kernel))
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
            before = self.spills.sources(others)
            try:
                if kernel in closure(before):
                    raise _Misfit("it needs a result that is complete only when the kernel ends")
                placement = self._result(op, kernel, own)
            except _Misfit as misfit:
                self.fusion.cuts[op] = kernel, str(misfit)
                continue
            for value in others:
                if value in self.placed:
                    self.fusion.cuts.setdefault(
                        op, (self.placed[value].kernel, "its operands come from two kernels")
                    )
            kernel.after |= before
            self._place(op, placement)
            return True
        return False

    def _result(self, op: epi.EpiOp, kernel: Kernel, own: dict[SSAValue, Index]) -> Placement:
        index, shape = next(iter(own.values())), type_of(op.results[0]).shape
        if self.pointwise and kernel.matmuls:
            if not isinstance(op, epi.PointwiseOp | epi.ReshapeOp):
                raise _Misfit("this target's epilogue has only pointwise ops")
            if (element := type_of(op.results[0]).element).bits in (4, 64):
                raise _Misfit(f"this target's epilogue cannot store {element}")
        match op:
            case epi.ReduceOp():
                return self._reduce(op, Placement(kernel, index))
            case epi.PointwiseOp():
                result = self._broadcast(kernel, own.values(), shape)
            case epi.TransposeOp():
                result = factors.transposed(index)
            case epi.GatherOp() if op.operands[0] not in own:
                result = self._broadcast(kernel, [index + ((),) * (len(shape) - len(index))], shape)
            case epi.ReshapeOp():
                result = self._reshaped(index, shape)
            case epi.SplitOp():
                part, rest = self._reshaped([index[op.axis]], [Dim.of(len(op.results)), shape[op.axis]])
                for factor in part:
                    if factor.source not in (PART, FREE):
                        self._contract(kernel, factor)
                result = factors.replaced(index, op.axis, rest)
            case epi.ConcatOp() if len(set(own.values())) == 1:
                part = Factor.of(PART if kernel.matmuls else FREE, len(op.operands))
                result = factors.replaced(index, op.axis, factors.axis(part, *index[op.axis]))
                if factors.part_count(factors.flat(result)) > _MOST_PARTS:
                    raise _Misfit(f"it makes more than {_MOST_PARTS} values from each element")
            case _:
                raise _Misfit("it moves elements between threads")
        return Placement(kernel, result)

    def _reshaped(self, index: Iterable[Axis], shape: Sequence[Dim]) -> Index:
        if (result := factors.reshaped(index, shape, self.facts)) is None:
            raise _Misfit("its axes are not whole factors of the kernel's")
        return result

    def _broadcast(self, kernel: Kernel, operands: Iterable[Index], shape: Sequence[Dim]) -> Index:
        padded = [((),) * (len(shape) - len(index)) + index for index in operands]
        choices = [set(axes) - {()} for axes in zip(*padded, strict=True)]
        index = tuple(next(iter(each), ()) for each in choices)
        steps = kernel.steps(index)
        if any(len(each) > 1 for each in choices) or None in steps.values():
            raise _Misfit("its operands lie in different threads")
        missing = [i for i, size in enumerate(shape) if size != ONE and not index[i]]
        if not missing or not kernel.matmuls:
            return tuple(
                (Factor.of(FREE, shape[i]),) if i in missing else each for i, each in enumerate(index)
            )
        for known in kernel.placements.get(tuple(shape), ()):
            if all(known[i] == each for i, each in enumerate(index) if i not in missing):
                return known
        raise _Misfit("its result has axes that the kernel lacks")

    def _contract(self, kernel: Kernel, factor: Factor) -> None:
        """Unrolls a factor of the columns, so that the columns that differ only in it meet in one thread."""
        if not kernel.matmuls or factor.source != "n":
            raise _Misfit("only a GEMM's columns can be split within a kernel")
        columns = factors.contracted(kernel.columns, factor, self.facts)
        needs = columns and contraction_needs(len(kernel.matmuls), columns)
        if not columns or not needs or not fits(needs):
            raise _Misfit(f"no tile holds {factor.size} more parts in runs of {factor.step} columns")
        self.contractions[kernel.anchor] = columns
        raise _Contracted

    def _reduce(self, op: epi.ReduceOp, operand: Placement) -> Placement:
        kernel = operand.kernel
        kept = tuple(() if i in op.axes else each for i, each in enumerate(operand.index))
        before, after = kernel.steps(operand.index), kernel.steps(kept)
        if not kernel.matmuls:
            if before["m"] != after["m"] or FREE in factors.sources(kept):
                raise _Misfit("it reduces other axes than the kernel loops over")
            self.fusion.reductions[op] = Reduction(operand, None)
            return Placement(kernel, kept)
        size, step = (after["m"], after["n"]), (before["m"], before["n"])
        if not (size[0] and size[1] and step[0] and step[1]):
            raise _Misfit("its groups are not runs of neighbouring rows and columns")
        group = Group((size[0], size[1]), (step[0], step[1]))
        if group.reduces(0) and kernel.matmuls[0].cut == "m":
            raise _Misfit("it reduces rows, and a grouped product's tiles begin at any row")
        if before["b"] == after["b"] and self._hold(op, kernel, group):
            self.fusion.reductions[op] = Reduction(operand, group)
            return Placement(kernel, kept)
        if not self._hold(op, kernel, group := replace(group, partial=True)):
            raise _Misfit(f"no tile holds its groups of {size[0]} x {size[1]}")
        self.fusion.reductions[op] = Reduction(operand, group)
        self.fusion.cuts[op] = (
            kernel,
            "its groups span several tiles, whose partial results are then combined",
        )
        finish = self.spills.row_kernel(op, element_count(op.result), self.spills.sources(op.operands))
        return Placement(finish, factors.row_major("m", type_of(op.result).shape))

    def _hold(self, op: epi.ReduceOp, kernel: Kernel, group: Group) -> bool:
        """Makes a GEMM's tiles hold a reduction's groups, if some tile can."""
        extents = kernel.domain["m"], kernel.domain["n"]
        wide = op.compute_element is Element.i64 or op.kind == "logsumexp"
        size = _EXCHANGE_BYTES.get(op.kind, 8 if wide else 4)
        needs = kernel.needs.with_group(group, extents, self.facts, size)
        if group.reduces(1) and group.size[1] == extents[1] and not group.partial:
            form, fed_back = get_attr(self.function, "row_reduce"), op.result in self.fed_back
            if fed_back and form == "split":
                return False
            if fed_back and form == "cluster" and not (needs and fits(needs)):
                raise error(op, 'row_reduce = "cluster" needs rows that the program bounds by 2048 or less')
            # A cluster pays only where it saves a trip through memory.
            alone = not fed_back and kernel.needs.axes[1].covers is None
            if needs and alone and not fits(replace(needs, one_block=True)):
                return False
        if needs is None or not fits(needs):
            return False
        kernel.needs = needs
        return True

    def _start_rows(self, op: epi.ReduceOp) -> None:
        shape = type_of(op.operands[0]).shape
        kernel = self.spills.row_kernel(op, element_count(op.result), self.spills.sources(op.results))
        kept = factors.row_major("m", type_of(op.result).shape)
        operand = tuple(
            factors.axis(Factor.of(FREE, shape[i])) if i in op.axes else each for i, each in enumerate(kept)
        )
        self.fusion.reductions[op] = Reduction(Placement(kernel, operand), None)
        self._place(op, Placement(kernel, kept))
