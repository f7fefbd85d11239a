"""Several GEMMs in one launch.

Each cluster runs one of the GEMMs, as that GEMM's own kernel would. The clusters are shared out so that all
the GEMMs take as few waves as they can together. For 1024, 256 and 256 tiles on 132 SMs that is 12 waves, in
which they need 86, 22 and 22 of the SMs.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core import ptx
from ..core.dsl import ParameterBlock, Value, as_value, repeat, when, wide
from ..core.graph import KernelGraph
from ..core.parameters import ParameterLayout, Parameters
from .shell import GemmKernel


@dataclass(frozen=True)
class JoinedGemms:
    """The parts have CTAs and clusters of one size."""

    parts: Sequence[GemmKernel]
    ctas_per_sm = 1

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def threads(self) -> int:
        return self.parts[0].threads

    @property
    def signature(self) -> ParameterLayout:
        layouts = [part.signature for part in self.parts]
        buffers = tuple(buffer for each in layouts for buffer in each.buffers)
        return ParameterLayout(
            sum(each.views for each in layouts), sum(each.sizes for each in layouts), buffers
        )

    @property
    def parameter_bytes(self) -> int:
        return self.signature.size

    def _graphs(self, block: ParameterBlock) -> Iterator[KernelGraph]:
        whole = Parameters(self.signature, block)
        views, sizes, buffers = iter(whole.views), iter(whole.sizes), iter(whole.buffers)
        for part in self.parts:
            own, layout = copy.copy(whole), part.signature
            own.views = list(itertools.islice(views, layout.views))
            own.sizes = list(itertools.islice(sizes, layout.sizes))
            own.buffers = list(itertools.islice(buffers, len(layout.buffers)))
            part.program(graph := KernelGraph(own))
            yield graph

    def __call__(self, block: ParameterBlock) -> None:
        graphs, size = list(self._graphs(block)), self.parts[0].schedule.cluster
        tiles = [part.tile_grid(graph, 1, 1).size for part, graph in zip(self.parts, graphs, strict=True)]
        cluster, first = ptx.special("ctaid.x") // size, as_value(0)
        for part, graph, count in zip(
            self.parts, graphs, _shares(tiles, ptx.special("nctaid.x") // size), strict=True
        ):
            graph.clusters = cluster - first, count
            with when(graph.clusters[0].compare("ult", count)):
                part.run(graph)
            first += count


def _shares(tiles: Sequence[Value], clusters: Value) -> list[Value]:
    """How many clusters each GEMM gets. Any that are spare help a grouped one, whose tiles are more."""
    total = sum(tiles, as_value(0))

    def needed(waves: Value) -> list[Value]:
        return [(each + waves - 1) // waves for each in tiles]

    def is_short(waves: Value) -> tuple[Value, list[Value]]:
        with when(waves > total):  # there are fewer clusters than GEMMs
            ptx.trap()
        return sum(needed(waves), as_value(0)) > clusters, [waves]

    (waves,) = repeat(is_short, [(total + clusters - 1) // clusters], lambda waves: [waves + 1])
    least = needed(waves)
    spare = wide(clusters - sum(least, as_value(0)))
    return [count + (spare * each // total).to("i32") for count, each in zip(least, tiles, strict=True)]
