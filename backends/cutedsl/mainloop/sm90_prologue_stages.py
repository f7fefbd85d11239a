"""What the producer and the consumers share, where an operand of the SM90 mainloop has a prologue.

A stage holds k-tiles of the other operand, and then a box of each of the prologue's inputs.

- Full barriers: TMA reports to them, and every thread that copies to the stage arrives once its copies land.
- Empty barriers: every consumer thread arrives, and with multicast each warp too. Those that fill wait.
- Landing barriers, where K is shuffled: TMA reports to these instead, and the warp that shuffles waits.
"""

from dataclasses import replace

from ...schedule import MBARRIER_BYTES
from ..core.dsl import Value
from ..core.graph import KernelGraph
from ..core.pipeline import Barriers, Pipeline
from .sm90_operands import OperandStages
from .tile_grids import WorkTile


def with_deep_addends(graph: KernelGraph, tile_k: int) -> KernelGraph:
    """An addend takes a stage for each `tile_k` of its K. The tile scheduler takes all for equally deep."""
    parts = (graph.tile_k or tile_k) // tile_k
    return replace(graph, addends=[replace(term, depth=term.depth * parts) for term in graph.addends])


def of_addends(stages: OperandStages) -> OperandStages:
    """The same stages, as they hold two plain operands."""
    return replace(stages, computed=None, parts=1)


def landing(stages: OperandStages) -> Pipeline:
    """The landing barriers, each at the end of its stage."""
    size = stages.stage_bytes
    return Pipeline(stages.pipeline.stages, Barriers(stages.start, size, size - MBARRIER_BYTES))


def whole_stages(work: WorkTile, tile_k: int) -> tuple[Value, Value]:
    """How many of a work tile's stages end within K, and how much of K lies from its start on."""
    depth = (work.extents["k"].to("i32") - work.k_offset).binary("maxsi", 0)
    return (depth // tile_k).binary("minui", work.k_tiles), depth


def rows_from(work: WorkTile) -> Value:
    """Those that A has from the tile's first on."""
    return work.extents["m"].to("i32") - work.origin["m"]
