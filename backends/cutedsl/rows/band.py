"""What a CTA does with one band of rows: each sweep of reductions in turn, then its share of the stores."""

from collections.abc import Sequence
from typing import NamedTuple

from ...row_schedule import MOST_SHARED_BANDS
from ..core import scalar
from ..core.dsl import Value, as_value, when
from ..core.graph import Reduce
from .evaluator import BlockEvaluator, needed_along
from .graph import Write, unfused
from .indices import Block
from .lanes import Lanes
from .partition import Partition, Step
from .segments import Meeting, Totals, choose_totals
from .sweeps import Span


class Band(NamedTuple):
    """The band with this `number`, and the CTA's `share` of it."""

    partition: Partition
    number: Value
    share: Value

    def run(self) -> None:
        partition, graph = self.partition, self.partition.graph
        values = BlockEvaluator(rows := partition.rows_of(self.number))
        used = set(needed_along(graph, None, [*graph.nodes, *graph.writes]))
        per_row = [node for node in graph.nodes if node in used and not isinstance(node, Reduce)]
        for depth in range(max(partition.depths.values(), default=0) + 1):
            for step in partition.reductions:
                if partition.depths[step.sinks[0]] == depth:
                    self._reduce(step, values)
            ready = [node for node in per_row if partition.depths[node] == depth]
            values.fetch(ready, [rows])
            for node in ready:
                for point in rows.points():
                    values(node, point)
        leads = partition.lanes.lane.equals(0) & self.share.equals(0)
        values.write([each for each in graph.writes if each.loop is None], rows, rows.inside & leads)
        for step in partition.stores:
            self._store(step, values)

    def _store(self, step: Step[Write], values: BlockEvaluator) -> None:
        def visit(blocks: Sequence[Block]) -> None:
            values.fetch(step.nodes, blocks)
            with when(blocks[0].inside):
                for block in blocks:
                    values.write(step.sinks, block, block.inside)

        step.sweep.run(values.rows, self.partition.lanes, visit, share=(self.share, self.partition.shares))

    def _reduce(self, step: Step[Reduce], values: BlockEvaluator) -> None:
        partition, rows, nodes = self.partition, values.rows, step.sinks
        # Where another loop has brought more threads to a row, they repeat these.
        lanes = Lanes(partition.schedule, partition.lanes.low, step.sweep.lane_bits)
        combines = [unfused(scalar.COMBINE[node.kind]) for node in nodes]
        identities = [[scalar.identity(node.kind, node.element)] * rows.shape[0] for node in nodes]

        def add(blocks: Sequence[Block], totals: Totals) -> Totals:
            for block in blocks:
                added = [list(own) for own in totals]
                for node, combine, own in zip(nodes, combines, added, strict=True):
                    for point in block.points():
                        own[point.offsets[0]] = combine(
                            own[point.offsets[0]], values(node.operands[0], point)
                        )
                totals = [list(map(block.inside.select, *pair)) for pair in zip(added, totals, strict=True)]
            return totals

        def visit(blocks: Sequence[Block], *carried: list[Value]) -> Totals:
            values.fetch(step.nodes, blocks)
            totals = list(carried)
            return choose_totals(blocks[0].inside, lambda: add(blocks, totals), lambda: totals, totals)

        def totals_in(span: Span | None = None) -> Totals:
            return list(map(lanes.combined, step.sweep.run(rows, lanes, visit, identities, span), combines))

        def in_segments() -> Totals:
            return self._meeting(step, rows, lanes).reduce(totals_in, identities, combines, self._wants(step))

        if step.loop not in partition.segments:
            totals = totals_in()
        elif partition.vectors:  # short rows get a copy of the sweep, as they cannot afford the bookkeeping
            totals = choose_totals(
                partition.segments[step.loop].count > 1, in_segments, totals_in, identities
            )
        else:
            totals = in_segments()
        for node, own in zip(nodes, totals, strict=True):
            values.known.update({(node, point): own[point.offsets[0]] for point in rows.points()})

    def _meeting(self, step: Step[Reduce], rows: Block, lanes: Lanes) -> Meeting:
        partition, graph = self.partition, self.partition.graph
        segments = partition.segments[step.loop]
        earlier = [each for each in partition.reductions if each.loop == step.loop].index(step)
        counter = graph.counters[step.loop].address([self.number + earlier * MOST_SHARED_BANDS])
        share = partition.few_bands & (segments.count > 1) & (partition.shares > 1)
        tables = [graph.tables[node] for node in step.sinks]
        return Meeting(segments, rows, lanes, tables, graph.extents["m"], counter, share)

    def _wants(self, step: Step[Reduce]) -> Value:
        """After the last reductions of a kernel that stores only their results, one CTA goes on."""
        is_last = step is self.partition.reductions[-1] and not self.partition.stores
        return self.share.equals(0) if is_last else as_value(1, "i1")
