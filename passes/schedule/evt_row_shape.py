"""How the EVT backend's row kernel arranges its threads, which is fixed when it is built."""

from dataclasses import dataclass

from ...backends.row_schedule import THREADS
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE

_LANES = {"thread": 1, "warp": 32, "block": THREADS, "grid": THREADS}


@dataclass(frozen=True)
class EvtRowShape:
    """`lanes` threads share a row. With `down`, neighbouring threads take neighbouring rows."""

    lanes: int
    down: bool

    @property
    def level(self) -> str:
        return "thread" if self.lanes == 1 else "block" if self.down or self.lanes > 32 else "warp"

    def describe(self) -> str:
        return f"{self.lanes} threads to a row"

    def grid(self, kernel: tile.RowsOp) -> tuple[Dim, Dim]:
        """The bands of rows, and how many CTAs may share each band's stores."""
        domain = kernel.domain
        stored = (name for op in kernel.all(tile.StoreOp) for name in factors.sources(op.per) if name != "m")
        extent = next((domain[name] for name in stored if isinstance(name, str) and name in domain), ONE)
        # CTAs that share a row each repeat its reductions, which pays only when the rows are few.
        few_rows = (kernel.facts.upper_bound(domain["m"]) or THREADS) < THREADS
        shared = few_rows or not kernel.all(tile.ReduceOp)
        return domain["m"].ceildiv(THREADS // self.lanes), extent.ceildiv(16 * self.lanes) if shared else ONE


def evt_row_shape(kernel: tile.RowsOp) -> EvtRowShape:
    """The highest level of the kernel's reductions says how many threads may share a row."""
    best = _best_shape(kernel)
    levels = filter(None, (op.attr("level") for op in kernel.all(tile.ReduceOp)))
    level = max(levels, key=tile.LEVELS.index, default=best.level)
    return best if level == best.level else EvtRowShape(_LANES[level], down=level == "thread" and best.down)


def _best_shape(kernel: tile.RowsOp) -> EvtRowShape:
    """Neighbouring threads follow the axis along which most of the loops' accesses are contiguous."""
    loops = {name: extent for name, extent in kernel.domain.items() if name != "m"}
    accesses = (factors.flat(op.index) for op in kernel.all(tile.AccessOp))
    fastest = [
        next(factor.source for factor in reversed(index) if not isinstance(factor.source, int))
        for index in accesses
        if loops.keys() & set(factors.sources([index]))
    ]
    rows = kernel.facts.upper_bound(kernel.domain["m"])
    few_rows = rows is not None and rows < 32
    bounds = [kernel.facts.upper_bound(extent) for extent in loops.values()]
    longest = None if None in bounds else max(filter(None, bounds), default=1)
    if not few_rows and 2 * fastest.count("m") > len(fastest):
        return EvtRowShape(1 if longest is not None and longest <= 16 else 8, True)
    if longest is not None and longest <= 1024 and not few_rows:
        return EvtRowShape(min(1 << (-(-longest // 4) - 1).bit_length(), 32), False)
    # A loop over a count of tiles is short, though its extent is not known here.
    function = kernel.parent_op()
    derived = function.attr("derived") if isinstance(function, tile.FuncOp) else {}
    short = all(extent.names <= derived.keys() for extent in loops.values())
    return EvtRowShape(32 if short and not few_rows else THREADS, False)
