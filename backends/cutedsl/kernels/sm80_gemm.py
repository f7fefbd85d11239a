"""The SM80 GEMM kernel: `cp.async`, `ldmatrix` and `mma.sync`, which every GPU since Ampere has.

It is persistent, but not warp-specialised: all warps load, multiply and run the epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...sm80_schedule import Sm80Schedule
from ..core import ptx
from ..core.barriers import CTA_BARRIER
from ..core.dsl import Value, as_value
from ..core.graph import KernelGraph, Term
from ..core.tile import ConsumerGroup
from ..core.views import StridedView
from ..epilogue.accumulators import InRegisters
from ..epilogue.evaluator import Epilogue
from ..mainloop.sm80_loaders import Source
from ..mainloop.sm80_multistage import Multistage, Operands
from ..mainloop.sm80_operands import Segment
from ..mainloop.sm80_prologue import PrologueMultistage
from ..mainloop.terms import scaled, with_shares
from ..mainloop.tile_grids import WorkTile
from ..mainloop.tile_scheduler import StaticTileScheduler
from .shell import GemmKernel, shared_base


@dataclass(frozen=True)
class Sm80Gemm(GemmKernel):
    """`k_major` only says which layouts are fast. Any others work too."""

    schedule: Sm80Schedule
    widens: bool = False  # whether the operands become bf16 as they load

    def run(self, graph: KernelGraph) -> None:
        s = self.schedule
        tile_k = s.stage_depth // ptx.operand_bytes(self.elements[0])
        k_alignment = tile_k if graph.scales else 1  # so that a k-tile starts where a block of scales may
        scheduler = StaticTileScheduler(self.tile_grid(graph, tile_k, k_alignment))
        terms = graph.terms

        thread = ptx.special("tid.x")
        consumers = ConsumerGroup(
            schedule=s,
            layout=s.layout(self.accumulators),
            mma_layout=s.segmented_layout(graph.segments),
            shared=shared_base(),
            index=0,
            warp=ptx.warp_index(thread),
            lane=thread % ptx.WARP_THREADS,
            barrier=CTA_BARRIER,
            rank_n=as_value(0),
        )
        epilogue = Epilogue(graph, consumers)

        def compute_tile(work: WorkTile) -> None:
            tile = epilogue.begin(work.origin, work.extents, as_value(0))
            accumulators: Sequence[Value] = ()
            for term, share in with_shares(work, terms, tile_k):
                operands, memory = self._operands(graph, term, tile_k), epilogue.memory
                kind = PrologueMultistage if graph.prologues and term is terms[-1] else Multistage
                mainloop = kind(graph.during(term), s, operands, consumers, memory, share, accumulators)
                accumulators = mainloop.run()
                if term.factor:
                    accumulators = scaled(accumulators, term.factor())
            work.release()
            epilogue.finish(tile, InRegisters(consumers, accumulators), overlap_budget=None)

        ptx.follow_previous_kernel()
        scheduler.begin()
        scheduler.for_each(compute_tile)

    def _operands(self, graph: KernelGraph, term: Term, tile_k: int) -> Operands:
        s, element_bytes = self.schedule, ptx.operand_bytes(self.elements[0])
        can_transpose = element_bytes == 2 and not self.widens  # in `ldmatrix`; otherwise a stage is K-major
        sources: list[Source] = []
        segments: list[Segment] = []
        start = 0
        for side, k_major, rows, warps in zip(
            "ab", self.k_major, (s.tile_m, s.tile_n), (s.warps_m, s.warps_n), strict=True
        ):
            for i, (view, locate, row_step) in enumerate(term.operands.get(side, ())):
                width = rows // len(term.operands[side])
                assert isinstance(view, StridedView)
                scales = graph.scales[side][i] if graph.scales and not self.promotes else None
                sources.append(Source(side, view, locate, row_step, k_major, scales, term.gathers.get(side)))
                segments.append(
                    Segment(start, width, tile_k, element_bytes, k_major or not can_transpose, warps)
                )
                start += width * s.stage_depth
        return Operands(sources, segments, self.elements, self.widens, self.promotes)
