"""Judging a backend's results: each element must lie in the range that the program allows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from ...dialects import epi
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim
from ...dialects.core.types import Element, type_of
from ...dialects.reference.arguments import shape_of
from ...dialects.reference.functions import accumulators, bind, evaluate_all, propagate
from ...dialects.reference.types import DTYPES, Array
from ...passes.fusion.fuse_prologues import dissolve
from ...passes.fusion.move_row_scales import scaled_operands
from ...passes.fusion.unfolding import unfold
from ...passes.simplify.composites import expand_composites
from ..syntax.parser import epi_function
from .offsets import offset_range, offset_sums
from .pointwise import pointwise_range
from .ranges import ULP, Range
from .scatter import scatter_range
from .shared_sums import SharedAccumulators
from .sums import matmul_range, reduction_range
from .top_k import top_k_ranges

_BF16_ERROR = 2.0**-8 + 4 * ULP


class Mismatch(AssertionError):
    """A result that no right kernel gives."""


def check(
    module: ModuleOp, args: Sequence[Any], results: Any, *, entry: str | None = None, fast_math: bool = False
) -> None:
    """Raises Mismatch unless `results`, one array or several, are right for an `epi` program on `args`."""
    function = epi_function(module, entry)
    results = list(results) if isinstance(results, tuple | list) else [results]
    ranges = allowed_ranges(function, args, fast_math)
    if len(results) != len(ranges):
        raise Mismatch(f"@{function.sym_name} has {len(ranges)} results, but got {len(results)}")
    for index, (value, result, allowed) in enumerate(zip(function.returned, results, ranges, strict=True)):
        label = f"result {index}" + (f" (%{value.name_hint})" if value.name_hint else "")
        compare_result(label, np.asarray(result), type_of(value).element, allowed)


def allowed_ranges(function: epi.FuncOp, args: Sequence[Any], fast_math: bool = False) -> list[Range]:
    """What each element of each result may be."""
    function = _in_parts(function)
    arrays, sizes = bind(function, args)
    offsets, sums = offset_sums(function), SharedAccumulators(function)
    products = scaled_operands(function).values() if fast_math else ()
    movable = {
        each for product in products for each in product.steps if type_of(each).element is Element.bf16
    }

    def step(op: epi.EpiOp, operands: list[Range]) -> list[Range]:
        ranges = _step(op, operands, sizes, fast_math)
        if op in offsets:
            ranges = [offset_range(ranges[0], operands, offsets[op])]
        if op.results[0] in movable:  # the rounding may come before a row's scale
            ranges = [ranges[0].joined(operands[0].padded(_BF16_ERROR))]
        return [sums.widened(op, operands, ranges[0]), *ranges[1:]]

    with np.errstate(all="ignore"):
        pairs = zip(arrays, function.body.args, strict=True)
        points = [Range.point(array, type_of(argument).element) for array, argument in pairs]
        return [each.rounded() for each in propagate(function, points, step)]


def _in_parts(function: epi.FuncOp) -> epi.FuncOp:
    """A softmax, a GEMM with addends and a prologue's sums may err as the ops that they stand for do."""

    def has_parts(op: Operation) -> bool:
        return isinstance(op, epi.SoftmaxOp | epi.PrologueOp) or (
            isinstance(op, epi.GemmOp) and bool(op.addends)
        )

    if any(map(has_parts, function.walk())):
        expand_composites(function := function.clone(), epi.SoftmaxOp)
        for op in list(filter(has_parts, function.walk())):
            if isinstance(op, epi.GemmOp):
                unfold(op)
            elif isinstance(op, epi.PrologueOp):
                dissolve(op)
    return function


def compare_result(label: str, result: Array, element: Element, allowed: Range) -> None:
    if (result.dtype, result.shape) != (DTYPES[element], allowed.low.shape):
        wanted = f"{DTYPES[element]} of shape {allowed.low.shape}"
        raise Mismatch(f"{label} must be {wanted}, but is {result.dtype} of shape {result.shape}")
    with np.errstate(invalid="ignore"):
        values = Range.point(result, element)
    wrong = ~(allowed.holds(values.low) | (values.nan & allowed.nan))
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        interval = f"in [{allowed.low[at]}, {allowed.high[at]}]" + (" or NaN" if allowed.nan[at] else "")
        raise Mismatch(
            f"{label} at {[int(i) for i in at]} is {values.low[at]}, but must be "
            f"{'NaN' if allowed.only_nan[at] else interval}; {wrong.sum()} of {wrong.size} elements are wrong"
        )


def _step(op: epi.EpiOp, operands: list[Range], sizes: Mapping[str, int], fast: bool) -> list[Range]:
    result = type_of(op.results[0])
    match op:
        case epi.PointwiseOp():
            shape = shape_of(result, sizes)
            return [pointwise_range(op, operands, fast).map(lambda array: np.broadcast_to(array, shape))]
        case epi.MatmulLikeOp():
            wholes = (matmul_range(each, each.picked(operands)) for each in op.matmuls)
            fields = ((whole.low, whole.high, whole.nan) for whole in wholes)
            split = (zip(*(accumulators(op, field, sizes) for field in each), strict=True) for each in fields)
            return [Range(*part) for parts in split for part in parts]
        case epi.ReductionOp():  # shares are not specified, so those of a partial one stand for its total
            return [reduction_range(op, operands[0], sizes, fast)] * len(op.results)
        case epi.CombineOp():
            _require_its_partial(op)
            return [operands[0].map(lambda array: array.reshape(shape_of(result, sizes)))]
        case epi.TopKOp():
            return top_k_ranges(operands[0].converted(result.element).rounded(), op.attr("k"))
        case epi.RandomOp() if not (operands[1].certain and operands[2].certain):
            return [Range.of(np.zeros(shape_of(result, sizes)), 1.0)]
        case epi.ConstantOp() | epi.DimOp() | epi.IotaOp() | epi.RandomOp():
            return [Range.point(evaluate_all(op, [each.low for each in operands], sizes)[0], result.element)]
        case epi.GroupIndexOp():  # later ends mean an earlier group
            ends = (operands[0].high, operands[0].low)
            return [Range.of(*(evaluate_all(op, [end], sizes)[0].astype(np.int64) for end in ends))]
        case epi.ScatterOp():
            return [scatter_range(op, *operands)]
        case epi.GatherOp():
            moved = [_gathered(op, operands[0], operands[1], sizes)]
        case _:
            fields = zip(*((each.low, each.high, each.nan) for each in operands), strict=True)
            moved = [
                Range(*parts) for parts in zip(*(evaluate_all(op, f, sizes) for f in fields), strict=True)
            ]
    if result.element is Element.f8E8M0FNU:  # it has no zero: padding's zero bits mean its least value
        return [each.clipped(2.0**-127, np.inf) for each in moved]
    return moved


def _require_its_partial(op: epi.CombineOp) -> None:
    share = op.operands[0]
    kernel, source = share.owner, None
    if isinstance(kernel, epi.KernelOp):
        source = kernel.yielded[kernel.results.index(share)].owner
    whole = op.attr("kind"), Dim.of(op.attr("group_size"))
    if not isinstance(source, epi.PartialReduceOp) or (source.kind, source.group_size) != whole:
        raise error(op, "only an epi.combine that finishes an epi.partial_reduce of its kind can be checked")


def _gathered(op: epi.GatherOp, table: Range, index: Range, sizes: Mapping[str, int]) -> Range:
    """An index that is not certain may read any row, or zeros."""
    rows = table.map(lambda array: evaluate_all(op, [array, index.low], sizes)[0])
    unsure = ~index.certain.reshape(index.low.shape + (1,) * (table.low.ndim - 1))
    low, high = np.fmin.reduce(table.low, axis=0, initial=0), np.fmax.reduce(table.high, axis=0, initial=0)
    return rows.replaced(unsure, Range.of(low, high, table.nan.any(axis=0)))
