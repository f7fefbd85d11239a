"""The `fuse-prologues` pass."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ...backends.prologue import Prologue
from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.dims import product
from ...dialects.core.factors import ONE, Axis, Factor
from ...dialects.core.types import Element, type_of
from ...dialects.epi.prologue import COMPUTABLE
from ..graph import reachable
from ..indexing import prologue_side, widens
from ..operands import matmul_operands, sources_of
from ..rewriting import Builder, epi_functions
from ..schedule.mainloops import Destination
from ..schedule.prologues import arithmetic_slots, is_staged, prologue_of
from ..simplify.dead_ops import erase_dead_ops
from ..simplify.decompose import Decompose
from ..to_tile.prologues import built_prologue
from .widening import widened_matmul, widened_operand

_ELEMENTWISE = (
    *(epi.PointwiseOp, epi.ConstantOp, epi.DimOp, epi.IotaOp, epi.GatherOp, epi.SpreadScalesOp),
    *(epi.BroadcastOp, epi.ReshapeOp, epi.TransposeOp, epi.SplitOp, epi.ConcatOp),
)
"""The ops whose elements each follow from a few of their operands'."""
_OPERAND_BITS, _MOST_BITS = 16, 40
_MOST_ISSUE_SLOTS = 12
"""For each element. With more, the tensor cores would wait even for the tallest tile's operand."""


@dataclass(frozen=True)
class FusePrologues(ModulePass):
    """Have the mainloop compute an operand that follows element by element from narrower arguments."""

    name = "fuse-prologues"

    few_rows: bool = False
    """Whether M is small, as in decoding. A launch then counts for more than work that each tile repeats, so
    the arguments need not be narrower, and sums along A's rows go into the mainloop too."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Decompose().apply(ctx, op)
        for function in epi_functions(op):
            if _takes_prologues(function, destination := Destination.of(function)):
                for each in [each for each in function.body.ops if isinstance(each, epi.MatmulLikeOp)]:
                    self._fuse(self._widened(each.matmuls[0], destination), function)
                erase_dead_ops(function)

    def _widened(self, matmul: epi.Matmul, destination: Destination) -> epi.Matmul:
        """`wgmma` has no fp4 or microscaled operands: use a B widened in a prologue, and a copy of A."""
        is_single = not isinstance(matmul.op, epi.GemmOp) and matmul.grouped_axis != "k"
        if destination.target.wgmma and widens(matmul) and is_single:
            b_operand = widened_operand(matmul, 1)
            return widened_matmul(matmul, b_operand) if self._pays([b_operand], 1, matmul.op) else matmul
        return matmul

    def _fuse(self, matmul: epi.Matmul, function: epi.FuncOp) -> None:
        """The tensor cores take only one operand from registers. B, the weight, comes first."""
        if not _is_free(matmul.op):
            return
        for side, operand in reversed(list(enumerate(matmul_operands(matmul, function.facts)))):
            value = matmul.operands[side]
            if isinstance(operand.value.owner, epi.EpiOp) and self._pays([value], side, matmul.op):
                users = [op for op in function.body.ops if _is_free(op) and op.operands[side] is value]
                reductions = _row_sums(value, users) if self.few_rows and side == 0 else []
                with_sums = self._pays([value, *(each.operands[0] for each in reductions)], side, matmul.op)
                _mark(users if side == 0 else [matmul.op], side, reductions if with_sums else [])
                return

    def _pays(self, values: Sequence[SSAValue], side: int, matmul: epi.MatmulLikeOp) -> bool:
        """For an operand and the terms of its sums."""
        if not _is_elementwise(values):
            return False
        if (needs := _staged_prologue(values, side, matmul)) is None:
            return False
        narrow = needs.element_bits < (_MOST_BITS if self.few_rows else _OPERAND_BITS)
        return narrow and needs.issue_slots <= _MOST_ISSUE_SLOTS


def _staged_prologue(
    values: Sequence[SSAValue], side: int, matmul: epi.MatmulLikeOp, columns: Axis = ()
) -> Prologue | None:
    """Builds it to see what it would take, unless some input could not go through shared memory.

    If B's `columns` are split, it is that of the first part. Its `issue_slots` are `arithmetic_slots`.
    """
    *outer, rows, across = type_of(values[0]).shape
    extents = dict(zip(("mk", "kj")[side], (rows, across / factors.part_count(columns)), strict=True))
    index = [*factors.row_major("b", outer), *(factors.axis(Factor.of(*each)) for each in extents.items())]
    if columns:
        (part,) = next(iter(factors.unrolled((columns,))))
        index[-1] = tuple(replace(f, source="j") if f.source == "n" else f for f in part)
    memory = {each: each for each in sources_of(values) if not isinstance(each.owner, epi.EpiOp)}
    op = built_prologue(values, tuple(index), {"b": product(outer), **extents}, memory, matmul.facts, matmul)
    needs = prologue_of([op]) if all(map(is_staged, op.all(tile.LoadOp))) else None
    needs = needs and replace(needs, issue_slots=arithmetic_slots(op))
    op.erase()
    return needs


def cuts_inputs(matmul: epi.Matmul, columns: Axis) -> bool:
    """Whether splitting B's columns like this would keep its prologue from staging the inputs."""
    op = matmul.operands[1].owner
    if not isinstance(op, epi.PrologueOp) or factors.part_count(columns) == 1:
        return False
    staged = functools.partial(_staged_prologue, op.operands, 1, matmul.op)
    return not staged(columns) and bool(staged())


def _takes_prologues(function: epi.FuncOp, destination: Destination) -> bool:
    return destination.backend == "cutedsl" and destination.takes_prologues and not function.kernels


def _is_elementwise(values: Sequence[SSAValue]) -> bool:
    """Whether they follow from the arguments alone, with no reduction or matmul."""
    owners = (each.owner for each in sources_of(values))
    ops = (op for op in owners if isinstance(op, epi.EpiOp) and not isinstance(op, _ELEMENTWISE))
    return all(isinstance(op, epi.SliceOp) and isinstance(op.operands[0], BlockArgument) for op in ops)


def _can_take(matmul: epi.Matmul) -> bool:
    is_plain = not matmul.scales and matmul.grouped_axis != "k"
    return is_plain and type_of(matmul.operands[0]).element in COMPUTABLE


def _is_free(op: Operation) -> bool:
    """Whether it is a single matmul that could take a prologue, and has none yet."""
    is_single = isinstance(op, epi.MatmulOp | epi.GroupedMatmulOp)
    return is_single and _can_take(op.matmuls[0]) and prologue_side(op.matmuls[0]) is None


def _users(op: Operation) -> Iterator[Operation]:
    return (use.operation for result in op.results for use in result.uses)


def _row_sums(operand: SSAValue, matmuls: Sequence[Operation]) -> list[epi.ReduceOp]:
    """The sums and means along K, of A's own arguments, that serve only these matmuls' epilogues."""
    function, held = matmuls[0].parent, type_of(operand)
    assert function is not None
    if len({each.results[0].type for each in matmuls}) > 1:  # one with no columns would add nothing up
        return []
    epilogues = reachable(matmuls, _users)
    shapes = (*held.shape[:-1], ONE), type_of(matmuls[0].results[0]).shape  # before and at the accumulators
    arguments = {each for each in sources_of([operand]) if each.owner is function}

    def fits(op: epi.ReduceOp) -> bool:
        terms = op.operands[0]
        along_k = tuple(op.axes) == (len(held.shape) - 1,) and type_of(terms) == held.with_element(
            Element.f32
        )
        users = reachable(_users(op), lambda each: () if each in epilogues else _users(each))
        per_row = all(
            isinstance(x, epi.PointwiseOp) and type_of(x.result).shape == shapes[x in epilogues]
            for x in users
        )
        own = _is_elementwise([terms]) and arguments & sources_of([terms])
        return op.kind in ("sum", "mean") and along_k and per_row and bool(own)

    return [op for op in function.ops if isinstance(op, epi.ReduceOp) and fits(op)]


def _mark(matmuls: Sequence[Operation], side: int, reductions: Sequence[epi.ReduceOp]) -> None:
    """The prologue comes before the first matmul, and all that uses its sums after it."""
    first, terms = matmuls[0], [each.operands[0] for each in reductions]
    block, operand = first.parent, first.operands[side]
    assert block is not None
    earlier = set(itertools.takewhile(lambda op: op is not first, block.ops))
    needed = {each.owner for each in sources_of(terms)} - earlier
    waiting = reachable(reductions, _users) & earlier
    block.insert_ops_before([block.detach_op(op) for op in list(block.ops) if op in needed], first)
    block.insert_ops_after([block.detach_op(op) for op in list(block.ops) if op in waiting], first)
    prologue = Builder(first).insert(epi.PrologueOp.build([operand, *terms], location=first.location))
    prologue.results[0].name_hint = operand.name_hint
    for each in matmuls:
        each.operands[side] = prologue.results[0]
    for reduction, total in zip(reductions, prologue.results[1:], strict=True):
        b = Builder(reduction)
        if reduction.kind == "mean":
            total = b("div", total, b.op(epi.DimOp, [], value=type_of(operand).shape[-1]))
        b.replace(reduction, [total])


def dissolve(op: epi.PrologueOp) -> None:
    """Writes the same maths with no prologue."""
    b = Builder(op)
    b.replace(op, [op.operands[0], *(b.reduce("sum", each, -1) for each in op.operands[1:])])


def dissolve_unsupported(function: epi.FuncOp, destination: Destination) -> None:
    """The prologues may have been made for another target, or by hand."""
    for op in [op for op in function.body.ops if isinstance(op, epi.PrologueOp)]:
        if not (
            _takes_prologues(function, destination) and _is_elementwise(op.operands) and _is_in_place(op)
        ):
            dissolve(op)


def _is_in_place(op: epi.PrologueOp) -> bool:
    """Whether only matmuls that can take it use the operand, and the sums are used only after one of them."""
    operand, *sums = op.results
    for user in {use.operation for use in operand.uses}:
        if not isinstance(user, epi.MatmulLikeOp):
            return False
        if any(operand in each.operands for each in user.addends):
            return False
        for matmul in user.matmuls:
            a, b = (isinstance(each.owner, epi.PrologueOp) for each in matmul.operands[:2])
            if not _can_take(matmul) or a == b or (sums and b) or (a and user.addends):
                return False
    assert op.parent is not None
    users = (each for each in op.parent.ops if set(each.operands) & set(op.results))
    return bool(operand.uses) and operand in next(users).operands
