"""The SM80 multistage mainloop.

All warps both load and multiply. Their `cp.async` copies run `stages - 1` k-tiles ahead, one group of copies
for each. There are no mbarriers: the warps meet at the CTA's barrier once in each k-tile. A k-block is the
part of a k-tile that one `mma.sync` takes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...schedule import SharedMemory
from ...sm80_schedule import Sm80Schedule
from ..core import ptx
from ..core.dsl import State, Value, as_value, choose, constant, loop
from ..core.graph import KernelGraph
from ..core.tile import ConsumerGroup
from .gathering import GatherLoader
from .prologue_boxes import BoxLoader
from .promotion import Promotion, Scale
from .sm80_loaders import Loader, Source, WideningLoader
from .sm80_operands import Segment
from .tile_grids import WorkTile

_MMA_ROWS, _MMA_COLUMNS = 16, 8
_A_REGISTERS, _B_REGISTERS, _C_REGISTERS = 4, 2, 4
"""A thread's share of one `mma.sync`."""


@dataclass(frozen=True)
class Operands:
    """Where A and then each segment of B lie, in memory and in a stage. One with a prologue is left out."""

    sources: Sequence[Source]
    segments: Sequence[Segment]
    elements: tuple[str, str]
    widens: bool
    promotes: bool


class Multistage:
    """The mainloop of one work tile. It knows a stage by its address."""

    def __init__(
        self,
        graph: KernelGraph,
        schedule: Sm80Schedule,
        operands: Operands,
        consumers: ConsumerGroup,
        memory: SharedMemory,
        work: WorkTile,
        earlier: Sequence[Value] = (),
    ) -> None:
        """`earlier` has the accumulators to add to, unless they start from zero."""
        self.operands, self.consumers, self.work, self.earlier = operands, consumers, work, list(earlier)
        self.schedule = s = schedule
        self.graph, self.stage_bytes = graph, memory.stage_bytes
        self.first_stage = consumers.shared + memory.stages
        self.tile_k, self.k_blocks = operands.segments[0].tile_k, s.stage_depth // ptx.MMA_K_BYTES
        # Nothing that is derived from these stays in registers through the epilogue.
        self.warp, self.lane = warp, lane = ptx.opaque(consumers.warp), ptx.opaque(consumers.lane)
        kind = WideningLoader if operands.widens else Loader
        self.loaders: list[Loader | BoxLoader] = [
            (GatherLoader if source.gather else kind)(
                source, segment, work, warp * ptx.WARP_THREADS + lane, s.threads
            )
            for source, segment in zip(operands.sources, operands.segments, strict=True)
        ]
        segments = {
            source.side: each for source, each in zip(operands.sources, operands.segments, strict=True)
        }
        offsets = {
            side: each.lane_offset(self.warp_along(side), lane, rows_first=side == "a")
            for side, each in segments.items()
        }
        self.lane_offsets = [offsets[source.side] for source in operands.sources]
        self.promotion = Promotion(graph, consumers, work) if operands.promotes else None
        element = "i32" if operands.elements[0] in ("s8", "u8") else "f32"
        self.accumulator_types = [element] * s.accumulator_registers

    def warp_along(self, side: str) -> Value:
        """The warp's number among those that divide A's rows, or B's columns."""
        return self.warp % self.schedule.warps_m if side == "a" else self.warp // self.schedule.warps_m

    def run(self) -> Sequence[Value]:
        """The tile's accumulators."""
        regular = functools.reduce(Value.__and__, (each.in_whole_vectors() for each in self.loaders))
        regular &= self.promotion.aligned() if self.promotion else True
        accumulators = choose(regular, self._regular_loop, self._general_loop, self.accumulator_types)
        ptx.wait_copies(0)
        self.consumers.sync()  # every warp has read the stages, which are then free for the next tile
        return accumulators

    def _zeros(self) -> list[Value]:
        return [constant(0, self.accumulator_types[0])] * len(self.accumulator_types)

    def _next_stage(self, stage: Value) -> Value:
        last = self.first_stage + (self.schedule.stages - 1) * self.stage_bytes
        return stage.equals(last).select(self.first_stage, stage + self.stage_bytes)

    def _load(self, k_tile: Value, stage: Value, whole: bool) -> Value:
        """Starts filling a stage, and gives the next one."""
        for loader in self.loaders:
            loader.load(k_tile, stage, whole)
        ptx.commit_copies()
        return self._next_stage(stage)

    def _wait_for_stage(self) -> None:
        """After this the oldest stage may be read, and the one before it filled again.

        Each thread waits for its own copies into the oldest. Then all arrive and wait on the CTA's barrier.
        """
        ptx.wait_copies(self.schedule.stages - 2)
        self.consumers.sync()

    def _reader(self, stage: Value, k_tile: Value, whole: bool) -> Callable[[int], list[Value]]:
        """It gives this thread's registers of a k-block: all of A's, and then all of B's."""
        places = list(zip(self.operands.segments, self.lane_offsets, strict=True))
        return lambda k_block: [x for each, offset in places for x in each.fragments(stage, offset, k_block)]

    def _fetch_scales(self, k_tile: Value | int, aligned: bool) -> list[Value]:
        if not self.promotion:
            return []
        return self.promotion.fetch(self.work.k_offset + k_tile * self.tile_k, aligned)

    def _scales(self, k_tile: Value, fetched: Sequence[Value], aligned: bool) -> Scale | None:
        k = self.work.k_offset + k_tile * self.tile_k
        return self.promotion.scales(k, fetched, aligned) if self.promotion else None

    def _mma(self, accumulators: list[Value], fragments: Sequence[Value], scale: Scale | None) -> None:
        """Adds a k-block in serpentine order, so that each instruction shares an operand with the last."""
        layout, elements = self.consumers.mma_layout, self.operands.elements
        if elements[0] == "tf32":
            fragments = [ptx.round_to_tf32(word) for word in fragments]
        tops = [row for row in layout.rows.registers if row % _MMA_ROWS == 0]
        lefts = [column for column in layout.columns.registers if column % _MMA_COLUMNS == 0]
        of_b = fragments[_A_REGISTERS * len(tops) :]
        downwards = list(enumerate(tops))
        for j, left in enumerate(lefts):
            b = of_b[_B_REGISTERS * j : _B_REGISTERS * (j + 1)]
            for i, top in reversed(downwards) if j % 2 else downwards:
                a = fragments[_A_REGISTERS * i : _A_REGISTERS * (i + 1)]
                if self.promotion:
                    piece = ptx.mma(self._zeros()[:_C_REGISTERS], a, b, elements)
                    self.promotion.add(accumulators, piece, (top, left), scale)
                else:
                    first = layout.register(top, left)
                    own = slice(first, first + _C_REGISTERS)
                    accumulators[own] = ptx.mma(accumulators[own], a, b, elements)

    def _regular_loop(self) -> Sequence[Value]:
        """For operands that move in whole vectors.

        It reads fragments one k-block early, and spreads a k-tile's copies among the MMAs.
        """
        lead, last_block = self.schedule.stages - 1, self.k_blocks - 1

        def fill(k_tile: Value, stage: Value) -> list[Value]:
            return [self._load(k_tile, stage, whole=True)]

        def add_k_tile(
            k_tile: Value,
            stage: Value,
            free_stage: Value,
            accumulators: list[Value],
            fragments: list[Value],
            scales: list[Value],
        ) -> State:
            next_scales = self._fetch_scales(k_tile + 1, aligned=True)
            scale = self._scales(k_tile, scales, aligned=True)
            moves = [move for each in self.loaders for move in each.moves(k_tile + lead, free_stage, True)]
            per_block = len(moves) if self.operands.widens else math.ceil(len(moves) / last_block)
            ends, read = [], self._reader(stage, k_tile, whole=True)
            for k_block in range(last_block):
                next_fragments = read(k_block + 1)
                ends += [move() for move in moves[k_block * per_block : (k_block + 1) * per_block]]
                self._mma(accumulators, fragments, scale)
                fragments = next_fragments
            for end in filter(None, ends):
                end()
            ptx.commit_copies()

            # The last k-block is in registers, so its MMAs can cover the first reads of the next stage.
            self._wait_for_stage()
            next_stage = self._next_stage(stage)
            next_fragments = self._reader(next_stage, k_tile + 1, whole=True)(0)
            self._mma(accumulators, fragments, scale)
            return [next_stage, stage, accumulators, next_fragments, next_scales]

        (free_stage,) = loop(0, as_value(lead), 1, fill, [self.first_stage])
        scales = self._fetch_scales(0, aligned=True)
        self._wait_for_stage()
        fragments = self._reader(self.first_stage, as_value(0), whole=True)(0)
        start = [self.first_stage, free_stage, self.earlier or self._zeros(), fragments, scales]
        _, _, accumulators, _, _ = loop(0, self.work.k_tiles, 1, add_k_tile, start)
        return accumulators

    def _general_loop(self) -> Sequence[Value]:
        """For any operands. It reads nothing early, which leaves the registers to element-wise loads."""
        lead = self.schedule.stages - 1

        def load_and_add(loaded_k_tile: Value, free_stage: Value, accumulators: list[Value]) -> State:
            """Loads one k-tile, and multiplies the one that was loaded `lead` iterations before."""
            self._wait_for_stage()
            k_tile = loaded_k_tile - lead
            stage = self._load(loaded_k_tile, free_stage, whole=False)

            def add() -> list[Value]:
                added, read = list(accumulators), self._reader(stage, k_tile, whole=False)
                scale = self._scales(k_tile, self._fetch_scales(k_tile, aligned=False), aligned=False)
                for k_block in range(self.k_blocks):
                    self._mma(added, read(k_block), scale)
                return added

            return [stage, choose(k_tile > -1, add, lambda: accumulators, self.accumulator_types)]

        _, accumulators = loop(
            0, self.work.k_tiles + lead, 1, load_and_add, [self.first_stage, self.earlier or self._zeros()]
        )
        return accumulators
