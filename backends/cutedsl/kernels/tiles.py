"""The tile kernel: an epilogue with no mainloop, for work on a matrix that runs along both of its axes.

A thread holds 8 x 8 elements, so it can move vectors along either axis, and a transpose stays in its
registers. Only reductions use shared memory. The CTAs of an SM take turns to load, and to compute and store.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...schedule import SharedMemory
from ...tile_schedule import BLOCK, TileSchedule
from ..core import ptx, scalar
from ..core.barriers import CTA_BARRIER
from ..core.dsl import Value, as_value, either, when
from ..core.graph import KernelGraph, Reduce
from ..core.tile import AXES, ConsumerGroup, Tile
from ..epilogue.reductions import Reduction, exchange_of
from ..mainloop.tile_grids import TileGrid, WorkTile
from ..mainloop.tile_scheduler import StaticTileScheduler
from ..rows.evaluator import fits_vectors
from ..rows.graph import Read
from ..rows.tiles import POINTS, TileEvaluator, TileGraph
from .shell import Kernel, shared_base


@dataclass(frozen=True)
class TileKernel(Kernel):
    """One stride, address or extent that breaks a vector sends the whole call element by element."""

    schedule: TileSchedule
    covered: tuple[str, ...]  # the axes that one tile spans whole, even when they are empty
    resident: int  # the CTAs that an SM should have registers for

    graph_class: ClassVar = TileGraph

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def ctas_per_sm(self) -> int:
        return self.resident

    def run(self, graph: KernelGraph) -> None:
        assert isinstance(graph, TileGraph)
        s, thread, layout = self.schedule, ptx.special("tid.x"), self.schedule.layout()
        scheduler = StaticTileScheduler(TileGrid(graph, s, s.tile_n, 1, self.covered))
        warp, lane = ptx.warp_index(thread), thread % ptx.WARP_THREADS
        consumers = ConsumerGroup(s, layout, layout, shared_base(), 0, warp, lane, CTA_BARRIER, as_value(0))
        reduces = [node for node in graph.nodes if isinstance(node, Reduce)]
        memory = SharedMemory(s, layout, [], 0, [exchange_of(node, layout) for node in reduces], 0)
        reads = [node for node in graph.nodes if isinstance(node, Read) and not node.operands]

        def compute_tiles(vectors: bool) -> None:
            def compute_tile(work: WorkTile) -> None:
                tile = Tile(consumers, work.extents, work.origin, as_value(0))
                tables = zip(reduces, memory.exchanges, strict=True)
                reductions = {node: Reduction(node, consumers, table, 0) for node, table in tables}
                values = TileEvaluator(graph, tile, reductions, vectors)
                if vectors:
                    for node in reads:
                        values.fetch([node], values.blocks(node.steps))
                if vectors and (reduces or self.resident == 1):  # or else it only adds requests
                    _prefetch_next(graph, reads, consumers, scheduler.grid, work)
                _compute(graph, values)

            scheduler.for_each(compute_tile)

        fits = fits_vectors([*graph.nodes, *graph.writes], (BLOCK, BLOCK))
        for name in AXES:
            fits &= (graph.extents[name] % BLOCK).equals(0)
        ptx.follow_previous_kernel()
        either(fits, lambda: compute_tiles(vectors=True), lambda: compute_tiles(vectors=False))


def _prefetch_next(
    graph: TileGraph, reads: Sequence[Read], consumers: ConsumerGroup, grid: TileGrid, work: WorkTile
) -> None:
    """Starts bringing the full-size inputs of the CTA's next tile into L2, while it computes this one."""
    with when((index := work.index + grid.clusters) < grid.size):
        after = grid.work_tile(index)
        values = TileEvaluator(graph, Tile(consumers, after.extents, after.origin, as_value(0)), {}, True)
        for node in reads:
            if all(node.steps.get(name) == 1 for name in AXES):
                values.prefetch(node)


def _compute(graph: TileGraph, values: TileEvaluator) -> None:
    """Each sweep makes its stores, and then the reductions that the next one may use."""
    reductions = values.reductions.values()
    if any(each.in_shared_memory for each in reductions):
        values.tile.consumers.sync()  # every warp has read the last tile's results
    sweeps = {sweep for _, sweep in graph.placed.values()} | {each.node.sweep for each in reductions}
    for sweep in sorted(sweeps):
        for write, (steps, its_sweep) in graph.placed.items():
            if its_sweep == sweep:
                values.store(write, steps)
        own = [each for each in reductions if each.node.sweep == sweep]
        for reduction in own:
            _add(reduction, values)
        for reduction in own:
            reduction.close(values.tile, lambda first, total: None)


def _add(reduction: Reduction, values: TileEvaluator) -> None:
    """A block that is inside or outside as a whole needs one mask for each of its totals."""
    node, tile = reduction.node, values.tile
    for point in POINTS:
        reduction.add(tile, point, values.value, set() if values.side > 1 else set(node.masked))
    if values.side > 1 and isinstance(inside := tile.inside((0, 0), node.masked), Value):
        identity = scalar.identity(node.kind, node.element)
        reduction.open = {
            cell: total and inside.select(total, identity) for cell, total in reduction.open.items()
        }
