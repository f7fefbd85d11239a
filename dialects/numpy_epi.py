"""The NumPy meaning of `epi` ops and functions. It defines what a program computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from . import epi
from .numpy_arguments import bind_arguments, shape_of
from .numpy_matmul import blocked_offsets, groups_of, matmul
from .numpy_pointwise import constant, pointwise
from .numpy_reduce import grouped, reduce_last
from .numpy_types import Array, convert
from .types import type_of

Value = TypeVar("Value")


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
    first = operands[0]
    element, shape = type_of(op.results[0]).element, shape_of(type_of(op.results[0]), sizes)
    match op:
        case epi.ProductOp():
            with np.errstate(all="ignore"):
                exact = matmul(op, operands)
            return [convert(exact if element.is_float else exact.astype(np.int64), element)]
        case epi.ReduceOp():
            groups = grouped(convert(first, op.compute_element), op.axes)
            return [convert(reduce_last(op.kind, groups), element)]
        case epi.GroupIndexOp():
            return [groups_of(first, np.arange(shape[0]))]
        case epi.IotaOp():
            return [np.broadcast_to(np.indices(shape, np.int32, sparse=True)[op.axis], shape)]
        case epi.TransposeOp():
            return [first.swapaxes(-1, -2)]
        case epi.ReshapeOp():
            return [first.reshape(shape)]
        case epi.SplitOp():
            return np.split(first, len(op.results), op.axis)
        case epi.ConcatOp():
            return [np.concatenate(operands, op.axis)]
        case epi.GatherOp():
            index = operands[1].astype(np.int64)
            padded = np.concatenate([first, np.zeros((1, *first.shape[1:]), first.dtype)])
            return [np.asarray(padded[np.where((index >= 0) & (index < len(first)), index, len(first))])]
        case _:
            assert isinstance(op, epi.ToBlockedOp)
            blocked = np.zeros(shape, first.dtype)
            blocked[blocked_offsets(*first.shape)] = first
            return [blocked]


def bind(function: epi.FuncOp, args: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
    types = [type_of(argument) for argument in function.body.args]
    return bind_arguments(function.arg_names, types, function.facts, args)


def propagate(
    function: epi.FuncOp,
    arguments: Sequence[Value],
    step: Callable[[epi.EpiOp, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Runs `step` on each op in order, keeping a value only until its last use."""
    last_user = {operand: op for op in function.body.ops for operand in op.operands}
    values: dict[SSAValue, Value] = dict(zip(function.body.args, arguments, strict=True))
    for op in function.body.ops:
        if isinstance(op, epi.EpiOp):
            values.update(zip(op.results, step(op, [values[each] for each in op.operands]), strict=True))
            for value in {*op.operands, *op.results}:
                if last_user.get(value, op) is op:
                    del values[value]
    return [values[each] for each in function.returned]


def run(function: epi.FuncOp, args: Sequence[Any]) -> list[Array]:
    """The function's results, each a contiguous array of its own."""
    arrays, sizes = bind(function, args)
    results = propagate(function, arrays, lambda op, operands: evaluate_all(op, operands, sizes))
    return [np.array(result, order="C") for result in results]
