"""The `contract-outputs` pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.attributes import get_attrs
from ...dialects.core.index import IndexAttr
from ...dialects.core.types import type_of
from ..graph import reachable
from ..indexing import accumulator_index
from ..rewriting import Builder, epi_functions
from ..schedule.mainloops import Destination
from ..simplify.composites import expand_composites
from .group_local_reduce import group_local_reduce
from .old_notes import take_old_notes
from .placement import Fusion, Kernel, is_contracted, loose_runs
from .propagation import analyse
from .unfolding import unfold_misfits


@dataclass(frozen=True)
class ContractOutputs(ModulePass):
    """Fold splits of a matmul's columns, and matmuls that share A, into one `epi.gemm`."""

    name = "contract-outputs"

    before_join: bool = False
    """Whether `join-gemms` follows. Matmuls whose results never meet then do not share a split's parts."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            if "group" in take_old_notes(function):
                group_local_reduce(function)
            contract_outputs(function, Destination.of(function), self.before_join)


def contract_outputs(function: epi.FuncOp, destination: Destination, before_join: bool = False) -> None:
    """Only as far as a tile holds the accumulators.

    A split wins over a reduction, and a reduction over a matmul that comes after it.
    """
    expand_composites(function)
    unfold_misfits(function, destination)
    for run in loose_runs(function):
        if sum(isinstance(op, epi.SplitOp | epi.MatmulLikeOp) for op in run.ops) < 2:
            continue
        fusion = analyse(function, run, destination, contracting=True, before_join=before_join)
        for kernel in fusion.kernels:
            if kernel.needs.accumulators > 1 and not is_contracted(kernel.anchor):
                _fold(kernel, fusion)


def _fold(kernel: Kernel, fusion: Fusion) -> None:
    first, *later = (matmul.op for matmul in kernel.matmuls)
    ops = [first]
    ops += (op for op in later if _hoist_operands(op, ops))
    matmuls, parts = [op.matmuls[0] for op in ops], factors.part_count(kernel.columns)
    shared = matmuls[0]
    operands = [
        *(shared.operands[0], *(each.operands[1] for each in matmuls)),
        *([shared.ends] if shared.ends else []),
        *(*shared.scales[:1], *(scale for each in matmuls for scale in each.scales[1:])),
        *(value for each in first.addends for value in (*each.operands[:2], *each.scales)),
        *([first.scale] if first.scale else []),
    ]
    columns = IndexAttr.of((kernel.columns,), kernel.domain) if parts > 1 else None
    attrs = get_attrs(first) | {"columns": columns, "grouped": shared.ends is not None or None}
    b = Builder(first)
    gemm = b.insert(epi.GemmOp.build(operands, attrs, location=first.location))
    splits = [_only_split(op.result, kernel, fusion) for op in ops]
    wholes: list[SSAValue] = []
    for op, matmul, split in zip(ops, gemm.matmuls, splits, strict=True):
        for part in matmul.results:
            part.name_hint = op.result.name_hint
        if split:
            shape = type_of(split.results[0]).shape
            b.replace(split, [b.reshape(part, shape) for part in matmul.results])
        wholes.append(
            b.op(epi.JoinColumnsOp, matmul.results, columns=columns) if columns else matmul.results[0]
        )
    for op, whole in zip(ops, wholes, strict=True):
        b.replace(op, [whole])
        _erase_if_unused(whole)


def _hoist_operands(op: epi.MatmulLikeOp, merged: Sequence[Operation]) -> bool:
    """Moves what `op` needs above the first of the `merged` matmuls, unless that includes one of them."""
    first, block = merged[0], op.parent
    assert block is not None
    between: list[Operation] = []
    cursor: Operation | None = first
    while cursor is not None and cursor is not op:
        between.append(cursor)
        cursor = cursor.next_op
    if cursor is None:  # it has moved above `first`, for another GEMM's sake
        return False
    candidates = set(between)
    needed = reachable([op], lambda each: (v.owner for v in each.operands if v.owner in candidates))  # pyright: ignore[reportArgumentType]
    if needed.intersection(merged):
        return False
    block.insert_ops_before([block.detach_op(each) for each in between if each in needed], first)
    return True


def _only_split(whole: SSAValue, kernel: Kernel, fusion: Fusion) -> epi.SplitOp | None:
    """The split that gives exactly a matmul's parts, if it is their only user, apart from reshapes."""
    user = whole.get_user_of_unique_use()
    while isinstance(user, epi.ReshapeOp):
        user = user.result.get_user_of_unique_use()
    placement = fusion.placements.get(user.results[0]) if isinstance(user, epi.SplitOp) else None
    if not isinstance(user, epi.SplitOp) or placement is None or len(factors.splits(kernel.columns)) != 1:
        return None
    part = accumulator_index(kernel.matmuls[0], factors.axis(factors.Factor.of("n", kernel.domain["n"])))
    return user if factors.flat(placement.index) == factors.flat(part) else None


def _erase_if_unused(whole: SSAValue) -> None:
    """Erases a join, and the reshapes after it, if they led only to a split that is gone."""
    chain = [whole]
    while isinstance(user := chain[-1].get_user_of_unique_use(), epi.ReshapeOp):
        chain.append(user.result)
    if isinstance(whole.owner, epi.JoinColumnsOp) and not chain[-1].uses:
        for value in reversed(chain):
            assert isinstance(value.owner, Operation)
            value.owner.detach()
            value.owner.erase()
