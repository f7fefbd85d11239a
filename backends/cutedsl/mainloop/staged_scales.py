"""f32 block scales that reach the SM90 consumers through the stages of the operand pipeline.

Between two MMAs the tensor cores wait for the consumers, so these should not be finding addresses or waiting
for global memory. Two spare warps of the producer warpgroup do that, one for A's scales and one for B's.
They use `cp.async`, which takes scales in any layout.

- Full barriers: every lane of both warps arrives too, once its copies have landed.
- Empty barriers: both warps wait, as the producer does.
"""

from collections.abc import Sequence

from ...schedule import SCALE_BYTES
from ..core import formats, ptx
from ..core.dsl import Value, loop
from ..core.graph import KernelGraph
from ..core.pipeline import PipelineState
from ..core.ptx import WARP_THREADS
from ..core.tile import ConsumerGroup
from .promotion import Promotion, Scale
from .sm90_operands import OperandStages
from .tile_grids import WorkTile

SCALE_WARPS = {"a": 2, "b": 3}


class StagedPromotion(Promotion):
    """A stage's table has a scale for each row of the tile, and then one for each `span` of its columns."""

    def __init__(
        self, graph: KernelGraph, consumers: ConsumerGroup, work: WorkTile, stages: OperandStages
    ) -> None:
        super().__init__(graph, consumers, work)
        self.stages, self.schedule, self.lane = stages, consumers.schedule, consumers.lane
        self.span = self.run if self.run and all(each.aligned for each in self.segments) else 1

    def _entry(self, state: PipelineState, number: Value | int) -> Value:
        return self.stages.scales_address(state) + number * SCALE_BYTES

    def load(self, side: str, state: PipelineState) -> PipelineState:
        """Loads one operand's scales for all the k-tiles of the work tile. A whole warp calls this."""
        work, pipeline = self.work, self.stages.pipeline
        # For each of the lane's copies: its entry in the table, and the row or column that it stands for.
        if side == "a":
            groups = [(0, self.schedule.tile_m, self.row_scale)]
        else:
            count = self.width // self.span
            groups = [
                (
                    self.schedule.tile_m + number * count,
                    count,
                    lambda i, k, left=number * self.width: self.column_scale(left, i * self.span, k),
                )
                for number in range(len(self.segments))
            ]

        def load_next(k_tile: Value, state: PipelineState) -> list[PipelineState]:
            pipeline.producer_acquire(state)
            k = work.k_offset + k_tile * self.stages.tile_k
            for first, count, find in groups:
                for start in range(0, count, WARP_THREADS):
                    number = self.lane + start
                    tensor, index, inside = find(number, k)
                    active = count - start >= WARP_THREADS or number < count
                    ptx.copy_word(self._entry(state, number + first), tensor.address(index), inside, active)
            ptx.arrive_after_copies(pipeline.full_barrier(state))
            return [pipeline.advance(state)]

        (state,) = loop(0, work.k_tiles, 1, load_next, [state])
        return state

    def read(self, state: PipelineState, aligned: bool) -> Scale:
        """A full stage's scales. Unless `reads_late`, it has read them all by the time that it returns."""

        def of_column(column: Value | int) -> Value:
            return formats.read_shared(self._entry(state, column // self.span + self.schedule.tile_m), "f32")

        rows: Sequence[Value] = [
            formats.read_shared(self._entry(state, self.row + row), "f32")
            for row in self.layout.rows.registers
        ]
        runs = [of_column(self.left + left) for left in self.lefts if aligned]
        return self.combined([*rows, *runs], aligned, lambda column: of_column(self.column + column))

    def reads_late(self, aligned: bool) -> bool:
        """Whether each column's scale is read only as it is needed."""
        return not (aligned and self.run)
