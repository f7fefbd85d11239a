"""A range of the columns of an operand that has a prologue, as the same maths on slices of the arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import epi
from ...dialects.core.attributes import get_attrs
from ...dialects.core.dims import Dim, Facts, product
from ...dialects.core.factors import ONE
from ...dialects.core.types import TensorType, type_of
from ..rewriting import Builder


class Range(NamedTuple):
    """The positions from `start` up to `stop`, along an axis that is counted from the first."""

    axis: int
    start: Dim
    stop: Dim


def ranges_within(operand: SSAValue, whole: Range, facts: Facts) -> dict[SSAValue, Range] | None:
    """What that range needs of each value, unless it cuts a word or a block of scales, say."""
    ranges, work = dict[SSAValue, Range](), [(operand, whole)]
    while work:
        value, wanted = work.pop()
        if value in ranges or isinstance(value, BlockArgument):
            if ranges.setdefault(value, wanted) != wanted:
                return None
            continue
        op = value.owner
        assert isinstance(op, Operation)
        if (inner := _operand_ranges(op, wanted, facts)) is None:
            return None
        if any(ranges.setdefault(result, wanted) != wanted for result in op.results):
            return None
        work += [(each, own) for each, own in zip(op.operands, inner, strict=True) if own]
    return ranges


def _operand_ranges(op: Operation, wanted: Range, facts: Facts) -> Sequence[Range | None] | None:
    """For each operand, its range, or None for all of it."""
    axis, shape = wanted.axis, type_of(op.results[0]).shape
    shapes = [type_of(each).shape for each in op.operands]

    def along(own: int | None) -> Range | None:
        return None if own is None or own < 0 else wanted._replace(axis=own)

    match op:
        case epi.PointwiseOp() | epi.PrologueOp():
            axes = [axis + len(each) - len(shape) for each in shapes]
            pairs = zip(axes, shapes, strict=True)
            return [along(own) if own >= 0 and each[own] == shape[axis] else None for own, each in pairs]
        case epi.BroadcastOp() if op.attr("index") is None:
            return [along(op.axes.index(axis) if axis in op.axes else None)]
        case epi.TransposeOp():
            return [along({len(shape) - 1: axis - 1, len(shape) - 2: axis + 1}.get(axis, axis))]
        case epi.SplitOp() | epi.ConcatOp() | epi.IotaOp() if op.axis != axis:
            return [wanted] * len(shapes)
        case epi.GatherOp() if axis < len(shapes[1]):
            return [None, wanted]
        case epi.ReshapeOp() if before := _before_reshape(wanted, shape, shapes[0], facts):
            return [before]
        case _:
            return None


def _before_reshape(wanted: Range, shape: Sequence[Dim], own: Sequence[Dim], facts: Facts) -> Range | None:
    """The operand's axis must start where the result's does, and the range be whole positions of it."""
    size, outer = shape[wanted.axis], product(shape[: wanted.axis])
    axes = (i for i, each in enumerate(own) if each != ONE and facts.equal(product(own[:i]), outer))
    if (axis := next(axes, None)) is None:
        return None
    if finer := facts.quotient(own[axis], size):
        return Range(axis, wanted.start * finer, wanted.stop * finer)
    if not (coarser := facts.quotient(size, own[axis])):
        return None
    start, stop = (facts.quotient(each, coarser) for each in wanted[1:])
    return None if start is None or stop is None else Range(axis, start, stop)


def sliced_operand(b: Builder, operand: SSAValue, ranges: dict[SSAValue, Range]) -> SSAValue:
    """Builds the operand's range. `ranges` come from `ranges_within`."""
    copies: dict[SSAValue, SSAValue] = {}
    for value, own in ranges.items():
        if isinstance(value, BlockArgument):
            copies[value] = b.op(epi.SliceOp, [value], axis=own.axis, start=own.start, stop=own.stop)
    last = operand.owner
    assert isinstance(last, Operation) and last.parent is not None
    for op in [op for op in last.parent.ops if op.results and op.results[0] in ranges]:
        assert isinstance(op, epi.EpiOp)
        (axis, start, stop), held = ranges[op.results[0]], type_of(op.results[0])
        narrowed = TensorType.of(held.element, (*held.shape[:axis], stop - start, *held.shape[axis + 1 :]))
        inner = _operand_ranges(op, ranges[op.results[0]], op.facts) or ()
        operands = [copies[each] if own else each for each, own in zip(op.operands, inner, strict=True)]
        types = [narrowed] * len(op.results)
        copy = b.insert(type(op).build(operands, get_attrs(op), types, location=op.location))
        for old, new in zip(op.results, copy.results, strict=True):
            copies[old], new.name_hint = new, old.name_hint
    return copies[operand]
