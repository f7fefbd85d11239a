"""The rules for ATen's views and joins."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects.core.dims import Dim, product
from .aten_indexing import placed, positions, taken
from .aten_pointwise import bitcast
from .call import Call, Kind, rule
from .conversions import conformed
from .graphs import Unsupported, examples, val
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


def _shares(c: Call, parts: Sequence[Size], whole: Size) -> list[int] | None:
    """How many equal pieces of an axis each part and the whole have, in every call.

    None if the axis cannot be unrolled so, and the elements must be moved by their positions.
    """
    *lengths, total = examples([*parts, whole])
    shares = [Fraction(each, total or 1) for each in lengths]
    count = math.lcm(*(each.denominator for each in shares))
    if count > _MOST_PARTS:
        return None
    for part, share in zip(parts, shares, strict=True):
        if c.sizes.dim(part) * share.denominator != c.sizes.dim(whole) * share.numerator:
            if c.sizes.should_stay_symbolic(whole):
                return None
            c.sizes.fix([part, whole], "fgc cuts an axis only at a fixed fraction of its size")
    return [*(int(each * count) for each in shares), count]


def _cut(c: Call, source: Node, axis: int, start: Size, length: Size) -> tuple[list[SSAValue], slice] | None:
    """A tensor in equal parts, and those that a range covers."""
    if examples([length]) == [0]:
        raise Unsupported("fgc has no empty slices")
    if not (shares := _shares(c, [start, length], val(source).shape[axis])):
        return None
    first, covered, count = shares
    return list(c.w.split(c.whole(source), axis, count)), slice(first, first + covered)


def _position(given: Any, size: Size) -> Size:
    position = 0 if given is None else val(given)
    position = position + size if position < 0 else position
    return 0 if position < 0 else position


def _strands(c: Call, source: Node, axis: int, start: Size, length: Size) -> list[SSAValue] | None:
    """For a slice with a step that runs through a whole axis: the strands, each with an axis of size 1."""
    shape, step, size = c.shape(source), val(c["step"]), val(source).shape[axis]
    first, stride, count, total = examples([start, step, length, size])
    if not first < stride <= _MOST_PARTS or count * stride != total:
        return None
    if not (isinstance(step, int) and isinstance(start, int)) or c.sizes.dim(length) * step != shape[axis]:
        if c.sizes.should_stay_symbolic(size):
            return None
        c.sizes.fix([step, start, length], "fgc cuts an axis only at a fixed fraction of its size")
    grouped = [*shape[:axis], shape[axis] / step, Dim.of(step), *shape[axis + 1 :]]
    return list(c.w.split(c.w.reshape(c.whole(source), grouped), axis + 1, step))


def _range(c: Call, source: Node, axis: int, start: Size, length: Size, step: Any = 1) -> SSAValue:
    at = positions(c, c.sizes.dim(length), start, step)
    return taken(c, c.whole(source), val(source).shape, axis, at)


@rule(Kind.VIEW, "slice select")
def _slice(c: Call) -> SSAValue:
    source, step = c.args[0], c["step"] or 1
    axis = c.axis(c["dim"], source)
    if c.name == "slice" and c.shape() == c.shape(source):
        return c.value(source)
    start = _position(c.args[2], val(source).shape[axis])
    length = val(c.node).shape[axis] if c.name == "slice" else 1
    if step != 1 and (strands := _strands(c, source, axis, start, length)):
        value = strands[start]
    elif step == 1 and (cut := _cut(c, source, axis, start, length)):
        value = c.w.concat(cut[0][cut[1]], axis)
    else:
        value = _range(c, source, axis, start, length, step)
    return c.w.reshape(value, c.shape())


@rule(Kind.MOVE, "slice_scatter select_scatter")
def _overwrite(c: Call) -> SSAValue:
    (target, source, axis, start), step = c.args[:4], c["step"] or 1
    axis = c.axis(axis, target)
    sizes = list(val(source).shape)
    if c.name == "select_scatter":
        sizes.insert(axis, 1)
    for i, (size, dim) in enumerate(zip(sizes, c.shape(), strict=True)):
        if i != axis:
            c.sizes.equate(size, dim)
    new = c.w.reshape(conformed(c.w, c.whole(source), c.element), c.sizes.shape(sizes))
    start = _position(start, val(target).shape[axis])
    if step != 1 and (strands := _strands(c, target, axis, start, sizes[axis])):
        strands[start] = c.w.reshape(new, shape_of(strands[start]))
        return c.w.reshape(c.w.concat(strands, axis + 1), c.shape())
    if step == 1 and (cut := _cut(c, target, axis, start, sizes[axis])):
        parts, covered = cut
        parts[covered] = c.w.split(new, axis, len(parts[covered]))
        return c.w.concat(parts, axis)
    return placed(c, new, sizes, axis, start, c.value(target), step)


@rule(Kind.VIEW, "split split_with_sizes unbind")
def _split(c: Call) -> list[SSAValue]:
    source = c.args[0]
    axis = c.axis(c["dim"], source)
    lengths = [1 if c.name == "unbind" else each.shape[axis] for each in val(c.node)]
    if 0 in examples(lengths):
        raise Unsupported("fgc has no empty slices")
    if shares := _shares(c, lengths, val(source).shape[axis]):
        parts = iter(c.w.split(c.whole(source), axis, shares.pop()))
        values = [c.w.concat(list(itertools.islice(parts, share)), axis) for share in shares]
    else:
        starts = itertools.accumulate(lengths, initial=0)
        values = [_range(c, source, axis, *each) for each in zip(starts, lengths, strict=False)]
    return [
        c.w.reshape(each, c.sizes.shape(fake.shape)) for each, fake in zip(values, val(c.node), strict=True)
    ]


@rule(Kind.MOVE, "cat")
def _cat(c: Call) -> SSAValue:
    axis = c.axis(c["dim"], c.node)
    sources = [each for each in c.args[0] if 0 not in examples(val(each).shape)]
    if not sources:
        raise Unsupported("fgc cannot join tensors that are all empty")
    lengths = [val(each).shape[axis] for each in sources]
    if shares := _shares(c, lengths, val(c.node).shape[axis]):
        cut = (c.w.split(c.whole(each), axis, share) for each, share in zip(sources, shares, strict=False))
        return c.w.concat([part for parts in cut for part in parts], axis)
    joined = c.w.constant(0)
    for source, start in zip(sources, itertools.accumulate(lengths, initial=0), strict=False):
        joined = placed(c, c.whole(source), val(source).shape, axis, start, joined)
    return joined
