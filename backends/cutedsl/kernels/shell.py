"""What the kernels that run a printed program have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ...schedule import Schedule
from ..core import ptx
from ..core.barriers import CTA_BARRIER
from ..core.dsl import ParameterBlock, Value, shared_memory
from ..core.graph import KernelGraph
from ..core.parameters import ParameterLayout, Parameters
from ..mainloop.tile_grids import KGroupedGrid, MGroupedGrid, TileGrid


@dataclass(frozen=True)
class Kernel(ABC):
    """The build process reads `name`, `parameter_bytes` and a subclass's `threads`, and traces a call."""

    program: Callable[[KernelGraph], None]  # the printed function
    signature: ParameterLayout
    name: str

    graph_class: ClassVar[type[KernelGraph]] = KernelGraph

    @property
    def parameter_bytes(self) -> int:
        return self.signature.size

    @property
    def ctas_per_sm(self) -> int:
        return 1

    def __call__(self, block: ParameterBlock) -> None:
        graph = self.graph_class(Parameters(self.signature, block))
        self.program(graph)
        self.run(graph)

    @abstractmethod
    def run(self, graph: KernelGraph) -> None:
        """Traces what one thread does."""


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """A persistent GEMM, with the printed program as its epilogue."""

    schedule: Schedule
    elements: tuple[str, str]  # the PTX types in which the tensor cores take A and B
    k_major: tuple[bool, bool]  # whether K is the contiguous axis of A, and of B
    accumulators: int = 1  # how many lie side by side in a tile
    covered: tuple[str, ...] = ()  # the axes that one cluster spans whole, even when they are empty
    promotes: bool = False  # whether short fp8 MMAs are added up outside the tensor cores
    grouped_axis: str | None = None  # "m" or "k"

    @property
    def threads(self) -> int:
        return self.schedule.threads

    def tile_grid(self, graph: KernelGraph, tile_k: int, k_alignment: int) -> TileGrid:
        """With groups along K, a work tile starts at a multiple of `k_alignment`."""
        shape = graph, self.schedule, self.schedule.tile_n // self.accumulators, tile_k, self.covered
        if self.grouped_axis == "k":
            return KGroupedGrid(*shape, k_alignment)
        return MGroupedGrid(*shape) if self.grouped_axis == "m" else TileGrid(*shape)

    def k_alignment(self, graph: KernelGraph, tile_k: int) -> int:
        """For TMA. A box starts on a multiple of 16 bytes, and a k-tile has one scale."""
        if not any(self.k_major):
            return 1
        return tile_k if graph.scales else ptx.VECTOR_BYTES // ptx.operand_bytes(self.elements[0])

    def sync_cluster(self) -> None:
        """Every thread of the cluster arrives and waits."""
        if self.schedule.cluster > 1:
            ptx.sync_cluster()
        else:
            ptx.sync(CTA_BARRIER, self.schedule.threads)


def shared_base() -> Value:
    """The address of the CTA's shared memory. Without the shuffle, it is derived again in every loop."""
    return ptx.shuffle(shared_memory(), "idx", 0)
