"""The producer's side of the SM90 mainloop: TMA loads into the operand pipeline."""

import itertools
from collections.abc import Iterator

from ...schedule import K_BYTES
from ..core import ptx
from ..core.dsl import Value, as_value, loop, when
from ..core.graph import KernelGraph, Term
from ..core.pipeline import PipelineState
from .sm90_operands import OperandStages
from .terms import with_shares
from .tile_grids import TileGrid, WorkTile

_PREFETCH_DISTANCE = 8
"""How many k-tiles ahead B is brought into L2."""


class Producer:
    """On a uniform grid one thread calls `load`. On any other the whole warp does, and one lane issues."""

    def __init__(self, graph: KernelGraph, grid: TileGrid, stages: OperandStages) -> None:
        self.graph, self.grid, self.stages = graph, grid, stages
        self.schedule = s = stages.schedule
        # Ranks count along M first. A goes to the CTAs in this one's row, and B to those in its column.
        first_row = sum(1 << (s.cluster_m * column) for column in range(s.cluster_n))
        first_column = (1 << s.cluster_m) - 1
        self.multicast_masks = {
            "a": as_value(first_row) << grid.rank.m if s.cluster_n > 1 else None,
            "b": as_value(first_column) << (grid.rank.n * s.cluster_m) if s.cluster_m > 1 else None,
        }

    def load(self, work: WorkTile, state: PipelineState) -> PipelineState:
        """Loads all the k-tiles of a work tile, and gives the state after them."""
        terms = self.graph.terms
        for term, share in with_shares(work, terms, self.stages.tile_k):
            state = self.load_term(term, share, state)
        return state

    def load_term(self, term: Term, work: WorkTile, state: PipelineState) -> PipelineState:
        pipeline = self.stages.pipeline

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            pipeline.producer_acquire(state)
            with when(self.grid.uniform or ptx.elect()):
                self.load_k_tile(term, work, k_tile, state)
                if self.schedule.pingpong and self.schedule.tile_m > ptx.WGMMA_ROWS:
                    self._prefetch_b(term, work, k_tile)
            return [pipeline.advance(state)]

        (state,) = loop(0, work.k_tiles, 1, load_next, [state])
        return state

    def load_k_tile(self, term: Term, work: WorkTile, k_tile: Value, state: PipelineState) -> None:
        stages = self.stages
        barrier = stages.pipeline.producer_expect(
            state, stages.loaded_bytes(self.grid.extents["m"], term.gathers)
        )
        stage = stages.address(state)
        for side, part in itertools.product("ab", range(stages.parts)):
            if stages.by_tma(side, term.gathers):
                for tensor_map, at, offset in self._boxes(term, side, work, k_tile * stages.parts + part):
                    target = stage + offset + part * stages.part_bytes
                    ptx.tma_load(tensor_map, at, target, barrier, self.multicast_masks[side])

    def _prefetch_b(self, term: Term, work: WorkTile, k_tile: Value) -> None:
        """The clusters that work on the same columns share out the k-tiles to bring into L2 early."""
        cluster_row = work.origin["tm"] // self.schedule.cluster_m
        is_own = ((k_tile + cluster_row) % _PREFETCH_DISTANCE).equals(0)
        with when(is_own & (k_tile + _PREFETCH_DISTANCE < work.k_tiles)):
            for tensor_map, at, _ in self._boxes(term, "b", work, k_tile + _PREFETCH_DISTANCE):
                ptx.tma_prefetch(tensor_map, at)

    def _boxes(
        self, term: Term, side: str, work: WorkTile, k_tile: Value
    ) -> Iterator[tuple[Value, list[Value | int], Value | int]]:
        """The tensor map, the coordinates and the offset in a stage of each box that this CTA loads.

        TMA takes longer to fill rows with zeros than to load them. What lies past the GEMM's edge does not
        count, so a box that has nothing else takes the tile's first rows or the operand's instead.
        """
        stages, grid = self.stages, self.grid
        operand, rank = (stages.a, grid.rank.n) if side == "a" else (stages.b, grid.rank.m)
        axis = "m" if side == "a" else "n"
        first, extent = work.origin[axis], grid.extents[axis]
        if side == "a" and stages.shifts_residue:
            first -= stages.residue_shift(work, extent).early_rows
        elif (self.schedule.cluster_m if side == "a" else self.schedule.cluster_n) > 1:
            first = (first < extent).select(first, 0)
        has_plain_strips = not operand.k_major and (side == "a" or grid.tile_n == self.schedule.tile_n)
        at = {**work.origin, axis: first, "k": work.k_offset + k_tile * stages.tile_k}
        for segment, (tensor_map, locate, row_step) in enumerate(term.operands[side]):
            assert isinstance(tensor_map, Value)
            k, row, *outer = locate(at)
            segment_start = (stages.first_row(side) + segment * operand.width) * K_BYTES
            for box in operand.boxes(rank):
                box_k, box_row = k + box.k, row + box.row * row_step
                if has_plain_strips and box.row:
                    box_row = (first + box.row < extent).select(box_row, row)
                inner = [box_k, box_row] if operand.k_major else [box_row, box_k]
                yield tensor_map, inner + outer, box.byte + segment_start
