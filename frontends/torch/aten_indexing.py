"""The rules for ATen's gathers and scatters, and for moving elements along an axis by their positions."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import Dim, product
from ...dialects.core.types import Element
from .call import Call, Kind, rule
from .graphs import Unsupported, arguments, is_tensor, name_of, val
from .writer import ONE, shape_of

_LONGEST_UNROLLED_FLIP = 8
_BEFORE_ANY_LINE = -(2**62)
"""A position that gathers 0, where one that is merely out of range would reach into the next line."""


def positions(c: Call, length: Dim, start: Any = 0, step: Any = 1) -> SSAValue:
    """The vector `start + step * i`."""
    return c.w("add", c.w("mul", c.w.ramp([length], 0), c.value(step)), c.value(start))


def taken(c: Call, value: SSAValue, sizes: Sequence[Any], axis: int, at: SSAValue) -> SSAValue:
    """The elements at some positions along an axis, from a value that has all its axes.

    They are gathered from memory, so after a GEMM this takes a second kernel. The axes in front are merged
    with this one, which keeps the accesses of both kernels along the contiguous axis.
    """
    if not c.is_required:
        raise Unsupported("moving the elements so would need a second kernel")
    w, shape = c.w, shape_of(value)
    outer, inner = product(shape[:axis]), shape[axis + 1 :]
    if outer != ONE:
        lines = w.cast(w.ramp([outer, *[ONE] * len(shape_of(at))], 0), Element.i64)
        rows = w("add", w("mul", lines, c.value(sizes[axis])), at)
    else:
        rows = at
    gathered = w.op(epi.GatherOp, w.reshape(value, [outer * shape[axis], *inner]), rows)
    return w.reshape(gathered, [*shape[:axis], *shape_of(at), *inner])


def placed(
    c: Call, value: SSAValue, sizes: Sequence[Any], axis: int, start: Any, around: SSAValue, step: Any = 1
) -> SSAValue:
    """`around`, with a value written into it from `start` on. The axis becomes that of the node's result."""
    w = c.w
    offsets = w("sub", positions(c, c.shape()[axis]), c.value(start))
    at, inside = offsets, w("cmp", offsets, 0, pred="ge")
    if not isinstance(step, int) or step != 1:
        at = w("div", offsets, c.value(step))
        inside = w("and", inside, w("cmp", w("rem", offsets, c.value(step)), 0, pred="eq"))
    inside = w("and", inside, w("cmp", at, c.value(sizes[axis]), pred="lt"))
    inside = w.reshape(inside, [*shape_of(inside), *[ONE] * (len(sizes) - axis - 1)])
    return w("select", inside, taken(c, value, sizes, axis, at), around)


@rule(Kind.MOVE, "flip rev")
def _flip(c: Call) -> SSAValue:
    """A short axis is unrolled, as a rotary embedding's pairs are, and stays in the GEMM's kernel."""
    source, axes = c.args
    value, sizes = c.whole(source), val(source).shape
    for axis in (c.axis(each, source) for each in axes if sizes):
        length = c.shape()[axis]
        if length.literal and length.literal <= _LONGEST_UNROLLED_FLIP:
            value = c.w.concat(c.w.split(value, axis, length.literal)[::-1], axis)
        else:
            value = taken(c, value, sizes, axis, positions(c, length, sizes[axis] - 1, -1))
    return value


@rule(Kind.MOVE, "constant_pad_nd")
def _pad(c: Call) -> SSAValue:
    source, amounts, filling = c.args
    value, sizes = c.whole(source), list(val(source).shape)
    for axis, before, after in zip(reversed(range(len(sizes))), amounts[::2], amounts[1::2], strict=False):
        if (before, after) != (0, 0):
            padded = placed(c, value, sizes, axis, before, c.stored(filling))
            value, sizes[axis] = padded, val(c.node).shape[axis]
    return value


@rule(Kind.MOVE, "embedding index_select index")
def _rows(c: Call) -> SSAValue:
    table, index = c.args[0], c.args[-1] if c.name == "index_select" else c.args[1]
    axis = c.axis(c["dim"] or 0, table)
    if c.name == "index":
        given = [(i, each) for i, each in enumerate(index) if each is not None]
        axis, index = given[0] if len(given) == 1 else (0, None)
    if index is None or val(index).element_size() < 4:
        raise Unsupported("fgc indexes only one axis, with a tensor of int32 or int64")
    rows, sizes = c.whole(index), val(table).shape
    if c.name == "index":
        rows = c.w("select", c.w("cmp", rows, 0, pred="lt"), c.w("add", rows, c.value(sizes[axis])), rows)
    if not axis:
        return c.w.reshape(c.w.op(epi.GatherOp, c.whole(table), rows), c.shape())
    inside = c.w("and", c.w("cmp", rows, 0, pred="ge"), c.w("cmp", rows, c.value(sizes[axis]), pred="lt"))
    rows = c.w("select", inside, rows, _BEFORE_ANY_LINE)
    return c.w.reshape(taken(c, c.whole(table), sizes, axis, rows), c.shape())


def _picked(c: Call) -> tuple[SSAValue, int]:
    """For a gather or scatter of one element along an axis: where those elements are, and the axis."""
    source, axis, index = c.args[:3]
    axis, shape = c.axis(axis, source), c.shape(source)
    wanted = [1 if i == axis else size for i, size in enumerate(val(source).shape)]
    if len(wanted) != val(index).dim() or not all(map(c.sizes.are_equal, val(index).shape, wanted)):
        raise Unsupported(f"fgc's {c.name} takes one element from each line along the axis")
    return c.w("cmp", c.w.ramp(shape, axis), c.w.cast(c.value(index), Element.i32), pred="eq"), axis


@rule(Kind.REDUCTION, "gather")
def _gather(c: Call) -> SSAValue:
    """What is the same along the axis is subtracted afterwards, so a log-softmax needs no second pass."""
    (hit, axis), source, offsets = _picked(c), c.args[0], []
    shape = c.shape(source)
    while name_of(source) == "sub" and c.may_skip(source):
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
    if c["reduce"] or (
        is_tensor(new) and not all(map(c.sizes.are_equal, val(new).shape, val(c.args[2]).shape))
    ):
        raise Unsupported("fgc's scatter takes a source in the shape of the index, and no reduction")
    value = c.stored(new)
    return c.w("select", hit, c.w("add", old, value) if c.name == "scatter_add" else value, old)
