"""Chooses a row kernel's schedule from the layouts that its indices suggest, and its reductions' levels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from ...backends.row_schedule import LANES_DOWN, THREADS, RowLoop, RowSchedule
from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim, product
from ...dialects.core.factors import ONE, Factor
from ...dialects.core.ops import function_of
from ...dialects.core.types import type_of
from .evt_row_shape import EvtRowShape, evt_row_shape

_VECTOR_BITS = 128
_MOST_WIDTH = 16
_MOST_ROWS = 8
_VECTORS_IN_FLIGHT = 4
_ELEMENTS_IN_FLIGHT = 8
_BITS_IN_FLIGHT = 32 * 32
"""The registers that a thread's loads may fill."""
_MOST_UNROLLED_OPS = 1024
_LONGEST_DENSE_STEP = 4
"""An index that changes only after more positions than this, as a block's scale does, moves few bytes."""
_LONGEST_UNPADDED = 1024
"""Rows of a literal length up to this take narrower vectors that divide it, as they then lie aligned."""
_SM_REGISTERS = 1 << 16
_MOST_CTAS = 4
_BASE_REGISTERS, _DIVISOR_REGISTERS, _OPS_TO_A_REGISTER = 28, 24, 4
_WARP = 32
_MANY_ROWS = 1 << 32


@dataclass(frozen=True)
class RowShape:
    """The reductions along the loops in `segmented` may be long enough to go in segments."""

    schedule: RowSchedule
    segmented: frozenset[str] = frozenset()

    @property
    def level(self) -> str:
        """The highest at which a row's elements meet, at any size."""
        lanes = self.schedule.most_lanes
        in_a_cta = "thread" if lanes == 1 else "block" if self.schedule.down or lanes > _WARP else "warp"
        return "grid" if self.segmented else in_a_cta

    def describe(self) -> str:
        least, most, rows = self.schedule.least_lanes, self.schedule.most_lanes, self.schedule.rows
        threads = f"{least} to {most} threads" if least < most else f"{most} thread{'s' * (most > 1)}"
        widest = max((loop.width for loop in self.schedule.loops.values()), default=1)
        return f"{threads} to a row, each with {rows} x {widest} elements at a time"

    def grid(self, kernel: tile.RowsOp) -> tuple[Dim, Dim]:
        """The launch's `work`, which is 0 only with no rows, and its `spread`: the CTAs that it can use."""
        schedule, domain = self.schedule, kernel.domain
        across = THREADS // LANES_DOWN if schedule.down else 1
        threads = domain["m"].ceildiv(schedule.rows * across) * across * schedule.least_lanes
        threads *= product(domain[name].ceildiv(schedule.loops[name].quota) for name in _main_loops(kernel))
        rounding = 2 if schedule.least_lanes < schedule.most_lanes else 1  # to a power of two of lanes
        return domain["m"].ceildiv(_MANY_ROWS), threads.ceildiv(THREADS // rounding)


def shape_for_backend(kernel: tile.RowsOp) -> RowShape | EvtRowShape:
    function = function_of(kernel)
    return evt_row_shape(kernel) if function and function.attr("backend") == "evt" else row_shape(kernel)


def row_shape(kernel: tile.RowsOp) -> RowShape:
    """The highest level of the kernel's reductions, if it is not the best, says how threads share a row."""
    best = _best_shape(kernel)
    levels = filter(None, (op.attr("level") for op in kernel.all(tile.ReduceOp)))
    level, schedule = max(levels, key=tile.LEVELS.index, default=best.level), best.schedule
    if level == best.level:
        return best
    down = schedule.down and level != "warp"
    most = {"thread": 1, "warp": _WARP}.get(level, LANES_DOWN if down else THREADS)
    raised = tile.LEVELS.index(level) > tile.LEVELS.index(best.level)
    least = most if raised else min(schedule.least_lanes, most)
    segmented = _reduced_loops(kernel) if level == "grid" else frozenset[str]()
    return RowShape(replace(schedule, down=down, least_lanes=least, most_lanes=most), segmented)


def contiguous_axis(op: tile.AccessOp) -> int | None:
    """The axis whose stride is 1 if the tensor is row-major."""
    shape = type_of(op.tensor).shape
    return next((axis for axis in reversed(range(len(shape))) if shape[axis] != ONE), None)


def _reduced_loops(kernel: tile.RowsOp) -> frozenset[str]:
    return frozenset(op.attr("over") for op in kernel.all(tile.ReduceOp))


def _counts_tiles(kernel: tile.RowsOp, loop: str) -> bool:
    """A loop over a GEMM's partial results is short beside any other, though its extent is not known here."""
    function, names = function_of(kernel), kernel.domain[loop].names
    derived = function.attr("derived") if isinstance(function, tile.FuncOp) else {}
    return bool(names & derived.keys())


def _main_loops(kernel: tile.RowsOp) -> list[str]:
    loops = [name for name in kernel.domain if name != "m"]
    return [name for name in loops if not _counts_tiles(kernel, name)] or loops


def _is_dense(factor: Factor) -> bool:
    return (factor.step.literal or math.inf) <= _LONGEST_DENSE_STEP


def _floor_power_of_two(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


class _Accesses:
    """Along which coordinates a kernel's accesses move data, and along which they are contiguous."""

    def __init__(self, kernel: tile.RowsOp) -> None:
        self.kernel, self.loops = kernel, kernel.loops()
        self._dense: dict[SSAValue | Operation, set[object]] = {}
        for op in kernel.body.ops:
            used = op.computed if isinstance(op, tile.AccessOp) else op.operands
            dense = set[object]().union(*(self._dense.get(value, ()) for value in used))
            if isinstance(op, tile.AccessOp | tile.IndexOp):
                dense |= {factor.source for axis in op.index for factor in axis if _is_dense(factor)}
            self._dense |= dict.fromkeys([op, *op.results], {"m"} if isinstance(op, tile.ReduceOp) else dense)

    def along(self, loop: str | None) -> list[tile.AccessOp]:
        """Those with an element for nearly every position along a loop. With none, for every row."""
        return [op for op in self.kernel.all(tile.AccessOp) if (loop or "m") in self._dense[op]]

    def full(self, loop: str | None) -> list[tile.AccessOp]:
        """Those of them that also have one for nearly every row."""
        return [op for op in self.along(loop) if "m" in self._dense[op]]

    @staticmethod
    def width(accesses: Iterable[tile.AccessOp], coordinate: str) -> int:
        """How many positions fill a vector of the widest access that is contiguous along a coordinate."""
        widths = []
        for op in accesses:
            axis = contiguous_axis(op)
            own = [] if axis is None else [f for f in op.index[axis] if not isinstance(f.source, int)]
            if own and own[-1].source == coordinate and _is_dense(own[-1]):
                bits = (8 if (element := type_of(op.tensor).element).bits == 1 else element.bits) * len(
                    op.values
                )
                widths.append(_VECTOR_BITS * (own[-1].step.literal or 1) // bits)
        return min(_floor_power_of_two(min(widths, default=1)), _MOST_WIDTH)

    def most_elements(self, loop: str | None) -> int:
        """How many copies of a loop's body the code can afford."""
        ops = sum(self.loops[value] == loop for value in self.loops)
        return _floor_power_of_two(_MOST_UNROLLED_OPS // max(ops, 1))

    def loaded_bits(self, loop: str, rows: int, width: int) -> int:
        """About the registers that a block's loads fill."""
        total = 0
        for op in self.kernel.all(tile.LoadOp):
            if self.loops[op.results[0]] == loop:
                sides = {"m": rows, loop: width}
                count = len(op.results) * math.prod(n for name, n in sides.items() if name in self._dense[op])
                in_vectors = any(self.width([op], name) > 1 and n > 1 for name, n in sides.items())
                total += max(count * max(type_of(op.tensor).element.bits, 8 if in_vectors else 32), 32)
        return total


def _best_shape(kernel: tile.RowsOp) -> RowShape:
    """A thread's block extends along each coordinate along which some full-size access is contiguous."""
    accesses, main = _Accesses(kernel), _main_loops(kernel)
    loops = [name for name in kernel.domain if name != "m"]
    bounds = {name: kernel.facts.upper_bound(kernel.domain[name]) for name in loops}
    rows = accesses.width((op for loop in main or [None] for op in accesses.full(loop)), "m")
    down = rows > 1
    widths = {name: _width(kernel, accesses, name, down) for name in loops}
    widths |= {name: 1 for name in loops if name not in main}  # so that they need not lie aligned
    if not down and all(bound is not None and bound <= max(widths[n], 4) for n, bound in bounds.items()):
        rows = _VECTORS_IN_FLIGHT  # a whole row is too little to have in flight
    rows = min(rows, _MOST_ROWS, *map(accesses.most_elements, [None, *loops]))
    plans = {name: _loop(accesses, name, rows, widths[name], bounds[name]) for name in loops}

    def lanes(extents: Sequence[tuple[int | None, int]]) -> int:
        """For extents with their quotas."""
        needed = max((THREADS if n is None else -(-n // quota) for n, quota in extents), default=1)
        return min(1 << max(needed - 1, 0).bit_length(), LANES_DOWN if down else THREADS)

    def least_quota(name: str) -> int:
        """Stores, and rows of a ragged length, take more threads where they go element by element."""
        is_whole = kernel.facts.quotient(kernel.domain[name], plans[name].width) is not None
        return plans[name].quota if is_whole and name in _reduced_loops(kernel) else plans[name].element_quota

    most = lanes([(bounds[name], least_quota(name)) for name in loops])
    least = min((lanes([(kernel.domain[n].literal or 0, plans[n].quota)]) for n in loops), default=1)
    schedule = RowSchedule(down, rows, least, most, _ctas_per_sm(accesses, rows, plans), plans)
    long = (
        n for n in _reduced_loops(kernel) if (bounds[n] or math.inf) > schedule.segment and bounds[n] != 0
    )
    return RowShape(schedule, frozenset(name for name in long if not _counts_tiles(kernel, name)))


def _ctas_per_sm(accesses: _Accesses, rows: int, plans: Mapping[str, RowLoop]) -> int:
    """As many as leave a thread the registers that it is likely to need, so that it does not spill."""
    kernel, loops = accesses.kernel, accesses.loops
    loaded = (
        max(
            accesses.loaded_bits(name, rows, plan.width) * plan.unroll,
            accesses.loaded_bits(name, 1, 1) * plan.elements,
        )
        for name, plan in plans.items()
    )
    used = {
        value
        for op in kernel.body.ops
        for value in op.operands
        if any(map(loops.get, (*op.operands, *op.results)))
    }
    held = [
        value
        for value in used
        if value in loops and not loops[value] and not isinstance(value.owner, epi.ConstantOp)
    ]
    indices = (op.index for op in kernel.body.ops if isinstance(op, tile.AccessOp | tile.IndexOp))
    divisors = {f.step for index in indices for axis in index for f in axis if f.step.literal is None}
    registers = _BASE_REGISTERS + max(loaded, default=0) // 32 + rows * len(held)
    registers += _DIVISOR_REGISTERS * len(divisors) + len(loops) // _OPS_TO_A_REGISTER
    return max(min(_SM_REGISTERS // THREADS // registers, _MOST_CTAS), 1)


def _width(kernel: tile.RowsOp, accesses: _Accesses, loop: str, down: bool) -> int:
    stores = [op for op in accesses.along(loop) if isinstance(op, tile.StoreOp)]
    if stores and all(op.computed and factors.is_computed(op.index[-1]) for op in stores):
        return 1  # neighbouring threads then write what neighbours there are
    width = accesses.width(accesses.full(loop) if down else accesses.along(loop), loop)
    extent = kernel.domain[loop].literal
    if extent is not None and extent <= _LONGEST_UNPADDED:
        width = math.gcd(width, extent)
    return min(width, _MOST_ROWS) if down else width


def _loop(accesses: _Accesses, loop: str, rows: int, width: int, bound: int | None) -> RowLoop:
    most_elements = accesses.most_elements(loop) // rows
    width = min(width, most_elements)
    while width > 1 and accesses.loaded_bits(loop, rows, width) > 2 * _BITS_IN_FLIGHT:
        width //= 2
    unroll = min(
        _VECTORS_IN_FLIGHT if width > 1 else _ELEMENTS_IN_FLIGHT,
        _floor_power_of_two(_BITS_IN_FLIGHT // max(accesses.loaded_bits(loop, rows, width), 1)),
        most_elements // width,
    )
    if bound is not None:
        unroll = min(unroll, max(-(-bound // width), 1))
    # A lone load must keep as many bytes in flight as a load and a store do together.
    elements = _ELEMENTS_IN_FLIGHT * (2 if len(accesses.along(loop)) == 1 else 1)
    return RowLoop(width, unroll, min(elements, width * unroll))
