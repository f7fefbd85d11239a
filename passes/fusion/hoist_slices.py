"""The `hoist-slices` pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import get_attrs
from ...dialects.core.dims import Dim, product
from ...dialects.core.factors import ONE
from ...dialects.core.types import type_of
from ..indexing import prologue_side
from ..rewriting import Builder, epi_functions
from ..simplify.composites import expand_composites, record_slice_margins
from ..simplify.dead_ops import erase_dead_ops
from .sliced_prologues import Range, ranges_within, sliced_operand


@dataclass(frozen=True)
class HoistSlices(ModulePass):
    """Slice a matmul's operand in place of its result, so that each range gets an epilogue of its own."""

    name = "hoist-slices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            expand_composites(function)
            movable: dict[object, epi.EpiOp] = {}
            for each in function.body.ops:
                follows = any(value.owner in movable for value in each.operands)
                if _is_plain_matmul(each) or (follows and isinstance(each, epi.PointwiseOp | epi.ReshapeOp)):
                    assert isinstance(each, epi.EpiOp)
                    movable[each] = each
            for each in reversed(movable.values()):
                if isinstance(user := each.result.get_user_of_unique_use(), epi.SplitOp):
                    _as_slices(user)
                _hoist_above(each)
            if any(isinstance(each, epi.PrologueOp) for each in function.body.ops):
                erase_dead_ops(function)
            record_slice_margins(function)


def _is_plain_matmul(op: Operation) -> bool:
    """Each range would repeat a prologue of A."""
    if not isinstance(op, epi.MatmulOp | epi.GroupedMatmulOp):
        return False
    return not op.matmuls[0].scales and prologue_side(op.matmuls[0]) != 0


def _as_slices(split: epi.SplitOp) -> None:
    """Equal parts of which some are joined again stand for unequal ranges, as PyTorch's splits arrive."""
    parts, size = list[SSAValue](split.results), type_of(split.results[0]).shape[split.axis]
    joins: dict[int, epi.ConcatOp] = {}  # by their first part
    for first, part in enumerate(parts):
        user = part.get_user_of_unique_use()
        if isinstance(user, epi.ConcatOp) and user.axis == split.axis and 1 < len(user.operands) < len(parts):
            run = parts[first : first + len(user.operands)]
            if list(user.operands) == run and all(each.has_one_use() for each in run):
                joins[first] = user
    if not joins:
        return
    b = Builder(split)

    def sliced(first: int, count: int) -> SSAValue:
        return b.op(
            epi.SliceOp, split.operands, axis=split.axis, start=size * first, stop=size * (first + count)
        )

    for first, join in joins.items():
        b.replace(join, [sliced(first, len(join.operands))])
    for number, part in enumerate(parts):
        if part.uses:
            part.replace_all_uses_with(sliced(number, 1))
    split.detach()
    split.erase()


def _bounds(op: epi.SliceOp) -> tuple[Dim, Dim]:
    return Dim.of(op.attr("start")), Dim.of(op.attr("stop"))


def _precedes(first: epi.SliceOp, second: epi.SliceOp) -> bool:
    try:
        return not any((_bounds(second)[0] - _bounds(first)[1]).differences())
    except ValueError:
        return False


def _merge_equal_slices(value: SSAValue) -> None:
    """They move up to the value, where the one that stays comes before all their users."""
    kept: dict[object, epi.SliceOp] = {}
    for op in [use.operation for use in value.uses]:
        if isinstance(op, epi.SliceOp):
            assert op.parent is not None and isinstance(value.owner, Operation)
            if (first := kept.setdefault((op.axis, _bounds(op)), op)) is not op:
                op.parent.insert_op_after(op.parent.detach_op(first), value.owner)
                Builder(op).replace(op, first.results)


def _only_slices(value: SSAValue) -> Sequence[epi.SliceOp]:
    """The value's users, if they are slices along one axis that cannot overlap. No work is then repeated."""
    _merge_equal_slices(value)
    users = [use.operation for use in value.uses]
    slices = [each for each in users if isinstance(each, epi.SliceOp)]
    pairs = itertools.combinations(slices, 2)
    apart = all(a.axis == b.axis and (_precedes(a, b) or _precedes(b, a)) for a, b in pairs)
    return slices if apart and len(slices) == len(users) else ()


def _operand_axes(op: epi.EpiOp, axis: int) -> list[tuple[int, Dim] | None] | None:
    """For each operand, the axis to slice and how many of its positions make one of the result's."""
    shape, shapes = type_of(op.result).shape, [type_of(each).shape for each in op.operands]
    last = axis - len(shape)
    match op:
        case epi.PointwiseOp():
            return [
                (last, ONE) if len(each) >= -last and each[last] == shape[last] else None for each in shapes
            ]
        case epi.ReshapeOp():  # the axis, with all that follow it, must be the operand's last
            inner = product(shape[axis + 1 :])
            return [(-1, inner)] if shapes[0][-1:] == (shape[axis] * inner,) else None
        case epi.MatmulLikeOp() if last == -1:
            return [None, (-1, ONE), None][: len(shapes)]
        case epi.MatmulLikeOp() if last == -2 and op.matmuls[0].grouped_axis != "m":
            return [(-2, ONE), None, None][: len(shapes)]
        case _:
            return None


def _hoist_into_prologue(op: epi.MatmulLikeOp, slices: Sequence[epi.SliceOp]) -> None:
    """Each range of B's columns gets a prologue of its own, which reads its part of the arguments."""
    a, operand, *others = op.operands
    last = len(type_of(operand).shape) - 1
    found = [ranges_within(operand, Range(last, *_bounds(each)), op.facts) for each in slices]
    for each, ranges in zip(slices, found, strict=True) if all(found) else ():
        assert ranges is not None
        operands = [a, sliced_operand(b := Builder(each), operand, ranges), *others]
        narrowed = type(op).build(operands, get_attrs(op), [type_of(each.result)], location=op.location)
        b.replace(each, b.insert(narrowed).results)


def _hoist_above(op: epi.EpiOp) -> None:
    slices = _only_slices(op.result)
    if not slices or (axes := _operand_axes(op, slices[0].axis)) is None:
        return
    if isinstance(op, epi.MatmulLikeOp) and prologue_side(op.matmuls[0]) and axes[1]:
        _hoist_into_prologue(op, slices)
        return
    for each in slices:
        b, (start, stop), operands = Builder(each), _bounds(each), list[SSAValue]()
        for value, along in zip(op.operands, axes, strict=True):
            if along is not None:
                value = b.op(
                    epi.SliceOp, [value], axis=along[0], start=start * along[1], stop=stop * along[1]
                )
            operands.append(value)
        narrowed = type(op).build(operands, get_attrs(op), [type_of(each.result)], location=op.location)
        b.replace(each, b.insert(narrowed).results)
    op.detach()
    op.erase()
