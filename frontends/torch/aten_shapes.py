"""The rules for ATen's views, joins, gathers and scatters."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.dims import Dim, product
from ...dialects.types import Element
from .aten_pointwise import bitcast
from .call import Call, Kind, rule
from .graphs import Unsupported, arguments, examples, name_of, val
from .private import Size
from .writer import ONE, shape_of

_MOST_PARTS = 64


def reshaped(c: Call, value: SSAValue, before: Sequence[Dim], after: Sequence[Dim]) -> SSAValue:
    """The value of a tensor of shape `before`, as one of shape `after`."""
    if product(shape_of(value)) == ONE:
        return c.w.reshape(value, [ONE] * len(after)) if shape_of(value) else value
    if [size for size in before if size != ONE] != [size for size in after if size != ONE]:
        return c.w.reshape(c.w.broadcast(value, before), after)
    held = (ONE,) * (len(before) - len(shape_of(value))) + shape_of(value)
    kept = (own for own, size in zip(held, before, strict=True) if size != ONE)
    return c.w.reshape(value, [ONE if size == ONE else next(kept) for size in after])


@rule(Kind.VIEW, "view _unsafe_view reshape squeeze unsqueeze")
def _reshape(c: Call) -> SSAValue:
    if c["dtype"] is not None:
        return bitcast(c)
    before, after = c.shape(c.args[0]), c.shape()
    if not c.w.facts.equal(product(before), product(after)):
        odd = (size for size in val(c.node).shape if c.sizes.dim(size) not in before)
        c.sizes.fix(odd, "fgc cannot show that the sizes of this reshape agree")
    return reshaped(c, c.value(c.args[0]), before, after)


@rule(Kind.VIEW, "alias detach expand")
def _same(c: Call) -> SSAValue:
    return c.value(c.args[0])


@rule(Kind.VIEW, "permute transpose t")
def _permute(c: Call) -> SSAValue:
    source, *given = c.args
    order = list(range(val(source).dim()))
    if c.name == "permute":
        order = [c.axis(each, source) for each in given[0]]
    elif order:
        first, second = given or (0, -1)
        order[first], order[second] = order[second], order[first]
    return c.w.permute(c.value(source), order)


def _share(c: Call, part: Size, whole: Size) -> Fraction:
    """The fraction that `part` is of `whole` in every call."""
    example, total = examples([part, whole])
    share = Fraction(example, total or 1)
    if c.sizes.dim(part) * share.denominator != c.sizes.dim(whole) * share.numerator:
        c.sizes.fix([part, whole], "fgc cuts an axis only at a fixed fraction of its size")
    return share


def _part_count(shares: Sequence[Fraction]) -> int:
    count = math.lcm(*(each.denominator for each in shares))
    if count > _MOST_PARTS:
        raise Unsupported(f"fgc cuts an axis only into equal parts, at most {_MOST_PARTS}")
    return count


def _cut(c: Call, source: Node, axis: int, start: Size, length: Size) -> tuple[list[SSAValue], slice]:
    """A tensor in equal parts, and those that a range covers."""
    first, covered = (_share(c, each, val(source).shape[axis]) for each in (start, length))
    if not covered:
        raise Unsupported("fgc has no empty slices")
    count = _part_count([first, covered])
    return list(c.w.split(c.whole(source), axis, count)), slice(
        int(first * count), int((first + covered) * count)
    )


def _position(given: Any, size: Size) -> Size:
    position = val(given) or 0
    position = position + size if position < 0 else position
    return 0 if position < 0 else position


def _interleaved(c: Call, source: Node, axis: int, taken: Node) -> tuple[list[SSAValue], int]:
    """For a slice with a step: the tensor's strands, each with an axis of size 1, and the one taken."""
    shape, step, start = c.shape(source), c["step"], c["start"] or 0
    regular = isinstance(step, int) and isinstance(start, int) and 0 <= start < step <= _MOST_PARTS
    if not regular or c.shape(taken)[axis] * step != shape[axis]:
        raise Unsupported("a slice with a step must run through an axis that the step divides")
    grouped = c.w.reshape(
        c.whole(source), [*shape[:axis], shape[axis] / step, Dim.of(step), *shape[axis + 1 :]]
    )
    return list(c.w.split(grouped, axis + 1, step)), start


@rule(Kind.VIEW, "slice select")
def _slice(c: Call) -> SSAValue:
    source = c.args[0]
    axis = c.axis(c["dim"], source)
    if c.name == "slice" and c.shape() == c.shape(source):
        return c.value(source)
    if c.name == "slice" and c["step"] != 1:
        strands, taken = _interleaved(c, source, axis, c.node)
        return c.w.reshape(strands[taken], c.shape())
    length = val(c.node).shape[axis] if c.name == "slice" else 1
    parts, taken = _cut(c, source, axis, _position(c.args[2], val(source).shape[axis]), length)
    return c.w.reshape(c.w.concat(parts[taken], axis), c.shape())


@rule(Kind.MOVE, "slice_scatter select_scatter")
def _overwrite(c: Call) -> SSAValue:
    target, source, axis, start = c.args[:4]
    axis = c.axis(axis, target)
    sizes = [size for i, size in enumerate(val(source).shape) if i != axis or c.name == "select_scatter"]
    for size, dim in zip(sizes, c.shape()[:axis] + c.shape()[axis + 1 :], strict=True):
        c.sizes.equate(size, dim)
    new = c.whole(source)
    if c.name == "slice_scatter" and c["step"] != 1:
        strands, taken = _interleaved(c, target, axis, source)
        strands[taken] = c.w.reshape(new, shape_of(strands[taken]))
        return c.w.reshape(c.w.concat(strands, axis + 1), c.shape())
    length = val(source).shape[axis] if c.name == "slice_scatter" else 1
    parts, taken = _cut(c, target, axis, _position(start, val(target).shape[axis]), length)
    shape = [c.sizes.dim(length) if i == axis else size for i, size in enumerate(c.shape())]
    parts[taken] = c.w.split(c.w.reshape(new, shape), axis, len(parts[taken]))
    return c.w.concat(parts, axis)


@rule(Kind.VIEW, "split split_with_sizes unbind")
def _split(c: Call) -> list[SSAValue]:
    source = c.args[0]
    axis = c.axis(c["dim"], source)
    lengths = [1 if c.name == "unbind" else each.shape[axis] for each in val(c.node)]
    shares = [_share(c, each, val(source).shape[axis]) for each in lengths]
    if not all(shares):
        raise Unsupported("fgc has no empty slices")
    count = _part_count(shares)
    parts = iter(c.w.split(c.whole(source), axis, count))
    joined = (c.w.concat([next(parts) for _ in range(int(share * count))], axis) for share in shares)
    return [
        c.w.reshape(each, c.sizes.shape(fake.shape)) for each, fake in zip(joined, val(c.node), strict=True)
    ]


@rule(Kind.MOVE, "cat")
def _cat(c: Call) -> SSAValue:
    axis, sources = (
        c.axis(c["dim"], c.node),
        [each for each in c.args[0] if 0 not in examples(val(each).shape)],
    )
    if not sources:
        raise Unsupported("fgc cannot join tensors that are all empty")
    shares = [_share(c, val(each).shape[axis], val(c.node).shape[axis]) for each in sources]
    count = _part_count(shares)
    cut = (
        c.w.split(c.whole(each), axis, int(share * count))
        for each, share in zip(sources, shares, strict=True)
    )
    return c.w.concat([part for parts in cut for part in parts], axis)


@rule(Kind.MOVE, "embedding index_select index")
def _rows(c: Call) -> SSAValue:
    table, index = c.args[0], c.args[-1] if c.name == "index_select" else c.args[1]
    if c.name == "index":
        index = index[0] if len(index) == 1 else None
    if index is None or c.axis(c["dim"] or 0, table) or val(index).element_size() < 4:
        raise Unsupported("fgc indexes only the first axis, with one tensor of int32 or int64")
    rows = c.whole(index)
    if c.name == "index":
        length = c.value(val(table).shape[0])
        rows = c.w("select", c.w("cmp", rows, 0, pred="lt"), c.w("add", rows, length), rows)
    return c.w.reshape(c.w.op(epi.GatherOp, c.whole(table), rows), c.shape())


def _picked(c: Call) -> tuple[SSAValue, int]:
    """For a gather or scatter of one element along an axis: where those elements are, and the axis."""
    source, axis, index = c.args[:3]
    axis, shape = c.axis(axis, source), c.shape(source)
    if c.shape(index) != tuple(ONE if i == axis else size for i, size in enumerate(shape)):
        raise Unsupported(f"fgc's {c.name} takes one element from each line along the axis")
    return c.w("cmp", c.w.ramp(shape, axis), c.w.cast(c.value(index), Element.i32), pred="eq"), axis


@rule(Kind.REDUCTION, "gather")
def _gather(c: Call) -> SSAValue:
    """What is the same along the axis is subtracted afterwards, so a log-softmax needs no second pass."""
    (hit, axis), source, offsets = _picked(c), c.args[0], []
    shape = c.shape(source)
    while name_of(source) == "sub" and c.is_computed(source):
        minuend, offset, alpha = arguments(source).values()
        if alpha != 1 or not isinstance(minuend, Node) or c.shape(minuend) != shape:
            break
        if shape_of(c.w.ranked(c.value(offset), len(shape)))[axis] != ONE:
            break
        source, offsets = minuend, [c.value(offset), *offsets]
    result = c.w.reduce(c.w.broadcast(c.w("select", hit, c.value(source), 0), shape), "sum", [axis])
    for offset in offsets:
        result = c.w("sub", result, offset)
    return result


@rule(Kind.MOVE, "scatter scatter_add")
def _scatter(c: Call) -> SSAValue:
    (hit, _), old, new = _picked(c), c.value(c.args[0]), c.args[3]
    if c["reduce"] or (isinstance(new, Node) and c.shape(new) != c.shape(c.args[2])):
        raise Unsupported("fgc's scatter takes a source in the shape of the index, and no reduction")
    value = c.promoted(new)
    return c.w("select", hit, c.w("add", old, value) if c.name == "scatter_add" else value, old)
