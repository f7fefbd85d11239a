"""Which results of a `tile` function may be written over an argument."""

import itertools
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.factors import ONE


def in_place_pairs(function: tile.FuncOp) -> Iterator[tuple[int, int]]:
    """The results that may overwrite an argument: each thread reads only what it then writes.

    So may a scatter's result overwrite its destination.
    """
    arguments = function.body.args
    for i, result in enumerate(function.returned):
        users = [use.operation for use in result.uses]
        stores = [op for op in users if isinstance(op, tile.StoreOp)]
        filler = next(
            (op for op in users if isinstance(op, tile.WholeTensorOp) and op.buffer is result), None
        )
        for j, argument in enumerate(arguments):
            if argument.type != result.type or not argument.uses:
                continue
            if _is_last_use(argument, filler) if filler else _only_overwritten(argument, stores):
                yield i, j


def _is_last_use(argument: SSAValue, op: tile.WholeTensorOp) -> bool:
    """Whether the argument is the op's source, and nothing else reads it from then on."""
    assert op.parent is not None
    later = itertools.dropwhile(lambda each: each is not op, op.parent.walk())
    return op.source is argument and sum(list(each.operands).count(argument) for each in later) == 1


def _only_overwritten(argument: SSAValue, stores: list[tile.StoreOp]) -> bool:
    kernel, by_index = stores[0].kernel, {store.index: store for store in stores}
    if any(store.computed for store in stores):
        return False
    # A row kernel reads again in each loop, and its CTAs repeat whatever precedes their stores.
    if isinstance(kernel, tile.RowsOp) and (kernel.all(tile.ReduceOp) or len(kernel.domain) > 2):
        return False
    for use in argument.uses:
        load = use.operation
        if not isinstance(load, tile.LoadOp) or load.kernel is not kernel or load.index not in by_index:
            return False
        shared = any(
            factors.granularity(load.index, name, extent) != ONE
            for name, extent in kernel.domain.items()
            if name != "k"
        )
        if shared or not _feeds(load, by_index[load.index]):
            return False
    return True


def _feeds(load: tile.LoadOp, store: tile.StoreOp) -> bool:
    reached: set[Operation] = {load}
    for op in load.kernel.body.ops:
        if any(operand.owner in reached for operand in op.operands):
            reached.add(op)
    return store in reached
