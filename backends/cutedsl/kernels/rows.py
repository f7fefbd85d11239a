"""The kernel for work that no GEMM holds: finishing partial sums, wide reductions, permutations.

Its domain is rows, `m`, with any number of loops along each. Threads sweep a row once for each link in a
chain of reductions, then once for each loop along which something is stored, and compute pointwise values
afresh in every sweep. Its parts are in `fgc.backends.cutedsl.rows`.
"""

from dataclasses import dataclass
from typing import ClassVar

from ...row_schedule import THREADS, RowSchedule
from ..core import ptx
from ..core.dsl import Value, as_value, loop, when
from ..core.graph import KernelGraph, Reduce
from ..rows.band import Band
from ..rows.evaluator import fits_vectors
from ..rows.graph import RowGraph, loop_of
from ..rows.partition import Partition
from ..rows.sweeps import is_interleaved
from .shell import Kernel

_LONGEST_NARROW = (1 << 31) - (1 << 28)
"""The vector path counts with 32 bits, which must also hold one step past the end."""


@dataclass(frozen=True)
class RowKernel(Kernel):
    """The rows that the call's layouts let move in vectors go first. The rest go element by element."""

    schedule: RowSchedule

    graph_class: ClassVar = RowGraph
    threads: ClassVar = THREADS

    @property
    def ctas_per_sm(self) -> int:
        return self.schedule.ctas_per_sm

    def run(self, graph: KernelGraph) -> None:
        assert isinstance(graph, RowGraph)
        rows, whole = graph.extents["m"], self._rows_in_vectors(graph)
        with when(whole > 0):
            _compute(Partition(graph, self.schedule, True, as_value(0), whole.to("i32")))
        with when(whole < rows):
            _compute(Partition(graph, self.schedule, False, whole, rows))

    def _rows_in_vectors(self, graph: RowGraph) -> Value:
        schedule, rows, fits = self.schedule, graph.extents["m"], as_value(1, "i1")
        for extent in graph.extents.values():
            fits &= extent < _LONGEST_NARROW
        for name in (None, *schedule.loops):
            nodes = [node for node in graph.nodes if loop_of(node.steps) == name]
            writes = [write for write in graph.writes if write.loop == name]
            for width in sorted({1, schedule.loops[name].width if name else 1}):
                fits &= fits_vectors([*nodes, *writes], (schedule.rows, width))
        for name in sorted({name for node in graph.nodes if isinstance(node, Reduce) for name in node.over}):
            fits &= is_interleaved(schedule, schedule.loops[name], graph.extents[name]) ^ 1
        for name in graph.counters:  # they serve the bands of one partition
            fits &= (rows % schedule.rows).equals(0) | (graph.extents[name] < schedule.segment + 1)
        return fits.select(rows - rows % schedule.rows, 0)


def _compute(partition: Partition) -> None:
    def compute_share(number: Value) -> None:
        Band(partition, *partition.work(number)).run()

    ptx.follow_previous_kernel()
    loop(ptx.special("ctaid.x"), partition.bands * partition.shares, ptx.special("nctaid.x"), compute_share)
