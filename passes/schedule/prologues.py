"""What a `tile.prologue` asks of a schedule: the inputs that go through shared memory, and its cost."""

import math
from collections.abc import Container, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...backends.prologue import ROW_ALIGNMENT, Digit, Input, Prologue
from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim
from ...dialects.core.factors import Computed, Factor
from ...dialects.core.types import Element, type_of
from .instructions import usual_slots

_LARGEST_TABLE = 256
_SLOWEST_K_RUN = 16
"""A thread has only some of a run of k, so beyond this length it gains little from computing a value once."""
_SHARED_READ_SLOTS = 1
_WIDE_FLOATS = (Element.bf16, Element.f16, Element.f32)


def is_staged(load: tile.LoadOp) -> bool:
    """Whether it goes through shared memory. A large table does not, and each thread reads it itself."""
    computed = (factors.size_of(axis).literal for axis in load.index if factors.is_computed(axis))
    return math.prod(size or math.inf for size in computed) <= _LARGEST_TABLE


def never_wraps(factor: Factor, domain: Mapping[str, Dim]) -> bool:
    """Whether it is the slowest of its coordinate. Its last run may be partial, as a block of scales is."""
    extent, step = domain.get(str(factor.source)), factor.step.literal
    return extent is not None and (
        factor.span == extent or bool(step and factor.size == extent.ceildiv(step))
    )


def _input(load: tile.LoadOp, op: tile.PrologueOp) -> Input:
    def digit(factor: Factor) -> Digit | None:
        source, step, span = factor.source, factor.step.literal or 0, factor.span.literal or 0
        if isinstance(source, Computed):
            return Digit(source.number, 1, span)
        if source not in (op.row, "k"):
            return None
        return Digit("k" if source == "k" else "row", step, None if never_wraps(factor, op.domain) else span)

    index, element = load.index, type_of(load.tensor).element
    digits = [digit(factor) for axis in index for factor in axis]
    axis = max((i for i, each in enumerate(index) if each), default=0)
    # Only along its last axis do a 4-bit tensor's neighbours share bytes.
    dense = bool(digits and digits[-1]) and (element.bits != 4 or axis == len(index) - 1)
    return Input(tuple(filter(None, digits)), 8 if element is Element.i1 else element.bits, axis, dense)


def k_runs(op: tile.PrologueOp) -> dict[SSAValue, int]:
    """The aligned run of k over which each value is constant, or 0 if it does not depend on k."""
    runs: dict[SSAValue, int] = {}
    for each in op.body.ops:
        index = each.index if isinstance(each, tile.IndexedOp) else ()
        steps = (factor.step.literal or 1 for axis in index for factor in axis if factor.source == "k")
        runs |= dict.fromkeys(each.results, math.gcd(*steps, *(runs.get(x, 0) for x in each.operands)))
    return runs


def _issue_slots(op: tile.PrologueOp, left_out: Container[Operation] = ()) -> float:
    """For one element, roughly. Picks and conversions mostly fold into their neighbours."""
    runs, slots = k_runs(op), len(op.yielded) - 1.0
    for each in (each for each in op.body.ops if each not in left_out):
        if isinstance(each, tile.LoadOp | epi.PointwiseOp) and (run := runs[each.result]):
            own = usual_slots(each.mnemonic) if isinstance(each, epi.PointwiseOp) else _SHARED_READ_SLOTS
            slots += own / min(run, _SLOWEST_K_RUN)
    return slots


def arithmetic_slots(op: tile.PrologueOp) -> float:
    """With each run of casts to bf16, f16 and f32 as one, so that recasting a weight keeps its prologue."""
    floats = (each for each in op.all(epi.PointwiseOp) if type_of(each.result).element in _WIDE_FLOATS)
    casts = {each for each in floats if each.mnemonic == "cast"}
    return _issue_slots(op, {each for each in casts if each.operands[0].owner in casts})


def prologue_of(ops: Sequence[tile.PrologueOp]) -> Prologue | None:
    """`ops` are a GEMM's."""
    if not ops:
        return None
    inputs = (tuple(_input(load, op) for load in op.all(tile.LoadOp) if is_staged(load)) for op in ops)
    return Prologue(
        side=ops[0].side,
        inputs=tuple(inputs),
        row_alignment=1 if ops[0].grouped_rows else ROW_ALIGNMENT,
        issue_slots=sum(map(_issue_slots, ops)) / len(ops),
        sums=len(ops[0].results) - 1,
        addends=isinstance(gemm := ops[0].parent_op(), tile.GemmOp) and bool(gemm.all(tile.AddendOp)),
    )
