"""The NumPy meaning of `epi` ops and functions. It defines what a program computes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from .. import epi
from ..core.dims import Dim
from ..core.types import Element, type_of
from .arguments import bind_arguments, shape_of
from .composite import softmax, top_positions, uniform
from .matmul import blocked_offsets, groups_of, matmul, part_columns, spread
from .pointwise import constant, pointwise
from .reduce import combined, grouped, partial_results, reduce_last
from .scatter import scatter_added, scattered
from .types import Array, convert

Value = TypeVar("Value")
_TILES_IN_A_GROUP = 3
"""Stands for every count of tiles, which only a schedule decides. Any count gives a right result."""


def evaluate(op: epi.EpiOp, operands: Sequence[Any]) -> Array:
    """A constant, or a pointwise op on any arrays that broadcast."""
    if isinstance(op, epi.ConstantOp):
        return constant(op)
    assert isinstance(op, epi.PointwiseOp)
    return pointwise(op, operands)


def evaluate_all(op: epi.EpiOp, operands: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """The results of any op. Those that only move elements accept arrays of any dtype."""
    if isinstance(op, epi.ConstantOp | epi.PointwiseOp):
        return [evaluate(op, operands)]
    if isinstance(op, epi.DimOp):
        return [np.asarray(op.value.evaluate(sizes), np.int64)]
    first = operands[0]
    element, shape = type_of(op.results[0]).element, shape_of(type_of(op.results[0]), sizes)
    match op:
        case epi.MatmulLikeOp():
            with np.errstate(all="ignore"):
                exact = [matmul(each, each.picked(operands)) for each in op.matmuls]
                addends = [matmul(each, each.picked(operands)) for each in op.addends]
                if addends:
                    scale = convert(operands[-1], element) if op.scale else 1
                    exact[0] += addends[0] * convert(op.attr("factor"), element) * scale + sum(addends[1:])
            wholes = (convert(each if element.is_float else each.astype(np.int64), element) for each in exact)
            return [part for whole in wholes for part in accumulators(op, whole, sizes)]
        case epi.ReductionOp():
            groups = groups_in(op, convert(first, op.compute_element), sizes)
            if isinstance(op, epi.PartialReduceOp):
                return partial_results(op, groups, shape[op.attr("share_axis")])
            return [convert(reduce_last(op.kind, groups), element)]
        case epi.CombineOp():
            group_size = Dim.of(op.attr("group_size")).evaluate(sizes)
            return [convert(combined(op, operands, group_size), element).reshape(shape)]
        case epi.PrologueOp():
            return [first, *(convert(reduce_last("sum", x), Element.f32)[..., None] for x in operands[1:])]
        case epi.SpreadScalesOp():
            return [spread(first, op.attr("block"), op.attr("layout"), shape)]
        case epi.JoinColumnsOp():
            return [np.concatenate(operands, -1)[..., np.argsort(part_columns(op.columns, sizes), axis=None)]]
        case epi.BroadcastOp():
            followed = [at for at in op.axes if at is not None]
            varying = np.reshape(first, [shape[at] for at in followed]).transpose(np.argsort(followed))
            lined_up = varying.reshape([size if at in followed else 1 for at, size in enumerate(shape)])
            return [np.broadcast_to(lined_up, shape)]
        case epi.GroupIndexOp():
            return [groups_of(first, np.arange(shape[0]))]
        case epi.IotaOp():
            return [np.broadcast_to(np.indices(shape, np.int32, sparse=True)[op.axis], shape)]
        case epi.TransposeOp():
            return [first.swapaxes(-1, -2)]
        case epi.ReshapeOp():
            return [first.reshape(shape)]
        case epi.SplitOp():
            lengths = [type_of(each).shape[op.axis].evaluate(sizes) for each in op.results]
            return np.split(first, np.cumsum(lengths[:-1], dtype=np.int64), op.axis)
        case epi.SliceOp():
            start, stop = (Dim.of(op.attr(name)).evaluate(sizes) for name in ("start", "stop"))
            return [np.split(first, [start, stop], op.axis)[1]]
        case epi.SoftmaxOp():
            return [convert(softmax(convert(first, element), op.axis), element)]
        case epi.TopKOp():
            positions = top_positions(values := convert(first, element), op.attr("k"))
            return [np.take_along_axis(values, positions, -1), positions]
        case epi.RandomOp():
            return [uniform(shape, *operands[1:])]
        case epi.ConcatOp():
            return [np.concatenate(operands, op.axis)]
        case epi.ScatterOp():
            index, rows = operands[1:]
            return [scatter_added(first, index, rows, element) if op.adds else scattered(first, index, rows)]
        case epi.GatherOp():
            index = operands[1].astype(np.int64)
            padded = np.concatenate([first, np.zeros((1, *first.shape[1:]), first.dtype)])
            return [np.asarray(padded[np.where((index >= 0) & (index < len(first)), index, len(first))])]
        case _:
            assert isinstance(op, epi.ToBlockedOp)
            blocked = np.zeros(shape, first.dtype)
            blocked[blocked_offsets(*first.shape)] = first
            return [blocked]


def accumulators(op: epi.MatmulLikeOp, whole: Array, sizes: Mapping[str, int]) -> list[Array]:
    """The results that an op gives for one matmul's whole result."""
    if not isinstance(op, epi.GemmOp):
        return [whole]
    return [whole[..., numbers] for numbers in part_columns(op.columns, sizes)]


def groups_in(op: epi.ReductionOp, operand: Array, sizes: Mapping[str, int]) -> Array:
    """The operand in the reduced shape, with each group's elements along one more axis."""
    return grouped(operand.reshape([size.evaluate(sizes) for size in op.grouped_shape]), op.axes)


def bind(function: epi.FuncOp, args: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
    types = [type_of(argument) for argument in function.body.args]
    arrays, sizes = bind_arguments(function.arg_names, types, function.facts, args)
    return arrays, sizes | dict.fromkeys(function.tile_counts, _TILES_IN_A_GROUP)


def _steps(block: Block) -> Iterator[tuple[Operation, Sequence[SSAValue]]]:
    """Each op in the order of execution, with the values that it uses. A kernel follows its body."""
    for op in block.ops:
        if isinstance(op, epi.KernelOp):
            yield from _steps(op.body)
            yield op, op.yielded
        elif not isinstance(op, epi.YieldOp):
            yield op, op.operands


def propagate(
    function: epi.FuncOp,
    arguments: Sequence[Value],
    step: Callable[[epi.EpiOp, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Runs `step` on each op in order, keeping a value only until its last use."""
    steps = list(_steps(function.body))
    last_user = {value: op for op, used in steps for value in used}
    values: dict[SSAValue, Value] = dict(zip(function.body.args, arguments, strict=True))
    for op, used in steps[:-1]:
        operands = [values[each] for each in used]
        results = step(op, operands) if isinstance(op, epi.EpiOp) else operands
        values.update(zip(op.results, results, strict=True))
        for value in {*used, *op.results}:
            if last_user.get(value, op) is op:
                del values[value]
    return [values[each] for each in function.returned]


def run(function: epi.FuncOp, args: Sequence[Any]) -> list[Array]:
    """The function's results, each a contiguous array of its own."""
    arrays, sizes = bind(function, args)
    results = propagate(function, arrays, lambda op, operands: evaluate_all(op, operands, sizes))
    return [np.array(result, order="C") for result in results]
