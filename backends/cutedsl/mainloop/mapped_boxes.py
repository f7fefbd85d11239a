"""Loads by TMA those of a prologue's boxes that have tensor maps."""

from ...prologue import WORD_BITS
from ..core import ptx
from ..core.dsl import Value, all_of, when
from ..core.graph import KernelGraph, Load
from .prologue_boxes import first_point
from .tile_grids import WorkTile


def has_mapped_boxes(graph: KernelGraph) -> bool:
    return any(isinstance(node, Load) and node.mapped for each in graph.prologues for node in each.nodes)


class MappedBoxes:
    """TMA `serves` all of them, or none if the host could not map one. Threads must then copy them."""

    def __init__(self, graph: KernelGraph) -> None:
        self._views = graph.parameters.views
        loads = ((each, node) for each in graph.prologues for node in each.nodes if isinstance(node, Load))
        self._boxes = [(each, node.box, *node.mapped) for each, node in loads if node.mapped and node.box]
        found = (graph.parameters.is_encoded(self._views[view]) for _, _, view, _ in self._boxes)
        self.serves = all_of(found)
        self.bytes = self.serves.select(sum(box.size for _, box, _, _ in self._boxes), 0)

    def load(self, work: WorkTile, k_tile: Value, tile_k: int, stage: Value, barrier: Value) -> None:
        """One thread calls this."""
        with when(self.serves):
            for prologue, box, view, locate in self._boxes:
                first, *rest = locate(first_point(prologue, work, k_tile, tile_k))
                word = (
                    first // (WORD_BITS // box.bits)
                    if box.bits < WORD_BITS
                    else first * (box.bits // WORD_BITS)
                )
                ptx.tma_load(self._views[view], [word, *rest], stage + box.start, barrier, None)
