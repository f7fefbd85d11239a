"""The rules for ATen's operators that write or add whole rows at computed positions."""

from collections.abc import Sequence

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import product
from ...dialects.core.types import Element
from ...dialects.epi.base import broadcast
from .call import Call, Kind, rule
from .conversions import rounded
from .graphs import Unsupported, inverse, val
from .private import Size
from .writer import shape_of

_DROPPED = -1


@rule(Kind.SCATTER, "index_copy index_add")
def _along_an_axis(c: Call) -> SSAValue:
    target, axis, index, source = c.args[:4]
    if not val(target).dim():
        raise Unsupported(f"fgc's {c.name} needs a tensor with at least one axis")
    axis = c.axis(axis, target)
    _match_sizes(c, range(axis, axis + 1), val(index).shape, source)
    values = c.whole(source)
    if c.name == "index_add" and c["alpha"] != 1:
        values = c.w("mul", values, c.promoted(c["alpha"]))
    return _scattered(c, range(axis, axis + 1), c.whole(index), values, adds=c.name == "index_add")


@rule(Kind.SCATTER, "index_put")
def _index_put(c: Call) -> SSAValue:
    _, indices, source, accumulates = c.args[:4]
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    axes = range(min(given), max(given) + 1)
    if len(axes) > len(given) or any(
        val(each).dtype not in (torch.int32, torch.int64) for each in given.values()
    ):
        raise Unsupported("fgc assigns only along adjacent axes, with tensors of int32 or int64")
    _match_sizes(c, axes, max((val(each).shape for each in given.values()), key=len), source)
    return _scattered(c, axes, _flat_position(c, axes, list(given.values())), c.value(source), accumulates)


def _match_sizes(c: Call, axes: range, index: Sequence[Size], source: Node) -> None:
    """PyTorch may have given the sizes that must agree names of their own."""
    whole = val(c.args[0]).shape
    wanted = (*whole[: axes.start], *index, *whole[axes.stop :])
    for size, other in zip(reversed(val(source).shape), reversed(wanted), strict=False):
        c.sizes.are_equal(size, other)


def _flat_position(c: Call, axes: range, indices: Sequence[Node]) -> SSAValue:
    """Among the positions of these axes together. A negative index counts from the end."""
    w, total, inside = c.w, c.w.constant(0), c.w.constant(True)
    for axis, index in zip(axes, indices, strict=True):
        size, at = w.op(epi.DimOp, value=c.shape()[axis]), w.cast(c.whole(index), Element.i64)
        at = w("select", w("cmp", at, 0, pred="lt"), w("add", at, size), at)
        inside = w("and", inside, w("and", w("cmp", at, 0, pred="ge"), w("cmp", at, size, pred="lt")))
        total = w("add", w("mul", total, size), at)
    return w("select", inside, total, _DROPPED)


def _scattered(c: Call, axes: range, index: SSAValue, values: SSAValue, adds: bool) -> SSAValue:
    """The index stands for the `axes` of the first argument, which come to the front as one."""
    if not c.is_required:
        raise Unsupported("a scatter would copy its destination")
    w, shape, rank = c.w, c.shape(), len(shape_of(index))
    before, after = shape[: axes.start], shape[axes.stop :]

    def to_front(count: int) -> list[int]:
        moved = range(axes.start, axes.start + count)
        return [*moved, *(axis for axis in range(len(before) + count + len(after)) if axis not in moved)]

    wanted = (*before, *shape_of(index), *after)
    values = w.reshape(values, shape_of(values)[-len(wanted) :] if wanted else ())
    if broadcast([shape_of(values), wanted]) != wanted:
        c.sizes.fix(val(c.args[0]).shape, "fgc cannot show that these values fit the positions")
    rows = w.permute(w.broadcast(rounded(w, values, c.element), wanted), to_front(rank))
    merged = w.reshape(c.whole(c.args[0]), (*before, product(shape[axes.start : axes.stop]), *after))
    destination = w.permute(rounded(w, merged, c.element), to_front(1))
    result = w.op(epi.ScatterOp, destination, index, rows, combine="add" if adds else None)
    return w.reshape(w.permute(result, inverse(to_front(1))), shape)
