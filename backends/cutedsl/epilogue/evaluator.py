"""Evaluates a kernel's graph over the registers of an accumulator tile, for any mainloop.

The tile is visited in chunks of columns, each just wide enough to hold the groups of the reductions
that feed back. A chunk takes each of the graph's sweeps in turn, sub-tile by sub-tile.
Values are computed when first needed, so accumulator registers come free as it goes.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from ...schedule import BOX_ROWS, CHUNK_COLUMNS, Box, SharedMemory
from ..core import formats, ptx
from ..core.dsl import Value, as_value, either, when
from ..core.graph import (
    Accumulator,
    Coordinates,
    Evaluator,
    KernelGraph,
    Load,
    Node,
    Position,
    Reduce,
    Steps,
    Store,
)
from ..core.tile import AXES, ConsumerGroup, Point, Tile
from .followers import Followers
from .pipelines import EpiloguePipeline, InputPipeline, OutputPipeline, TransposedOutputPipeline, box_of
from .plain_pipelines import (
    CopyGroups,
    PlainInputPipeline,
    PlainOutputPipeline,
    ScatterPipeline,
)
from .realigning import RealigningOutputPipeline, realigns
from .reductions import Reduction, exchange_of
from .row_vectors import RowVectors

_LINE_BYTES = 128
_EARLY_REGISTERS = 8
"""How many registers may hold inputs through the mainloop, which then hides the time to load them."""
_Pipeline = TypeVar("_Pipeline", bound=EpiloguePipeline)


def _line_span(boxes: Sequence[Box], width: int, columns: int) -> int:
    """The columns to finish in a sub-tile's rows before going on to other rows.

    An output may be written over an input. It is several times slower to load one half of a line of L2 as
    the other is stored, so sub-tiles that share lines follow each other, and are requested before either.
    """
    read, written = ({box.bits for box in boxes if box.written == each} for each in (False, True))
    halves = any(2 * width * bits == 8 * _LINE_BYTES for bits in read & written)
    return 2 * width if halves and columns % (2 * width) == 0 else width


class Epilogue(Evaluator):
    """A kernel calls `initialise` once, `begin` and `finish` around each mainloop, and `drain` last."""

    def __init__(self, graph: KernelGraph, consumers: ConsumerGroup) -> None:
        super().__init__()
        self.graph, self.consumers = graph, consumers
        layout, width = consumers.layout, consumers.schedule.epilogue_n
        tops = [row for row in layout.rows.registers if row % BOX_ROWS == 0]
        self.warp_columns = layout.columns.run("register", "lane")
        boxes = [box_of(transfer) for transfer in graph.transfers]
        span = _line_span(boxes, width, self.warp_columns) if len(tops) > 1 else width
        self.subtiles = [
            (top, left)
            for first in range(0, self.warp_columns, span)
            for top in tops
            for left in range(first, first + span, width)
        ]
        self.span_ends = {(tops[-1], first + span - width) for first in range(0, self.warp_columns, span)}
        self.vectors = [node for node in graph.nodes if isinstance(node, Load) and node.staged]
        self.row_vectors = [
            RowVectors(node, consumers, self.subtiles) for node in self.vectors if node.run is not None
        ]
        reduces = [node for node in graph.nodes if isinstance(node, Reduce)]
        exchanges = [exchange_of(node, layout) for node in reduces]
        stage_bytes = graph.stage_bytes or consumers.schedule.stage_bytes
        memory = SharedMemory(consumers.schedule, layout, boxes, len(self.vectors), exchanges, stage_bytes)
        self.memory = memory

        self.inputs: list[InputPipeline | PlainInputPipeline] = []
        self.outputs: list[OutputPipeline] = []
        self.by_tma = any(isinstance(transfer.view, Value) for transfer in graph.transfers)
        copies = CopyGroups()
        for transfer, offset, barriers in zip(
            graph.transfers, memory.boxes, memory.box_barriers, strict=True
        ):
            if transfer.transposed:
                self.outputs.append(TransposedOutputPipeline(transfer, consumers, self.subtiles, offset))
            elif transfer.position:
                self.outputs.append(ScatterPipeline(transfer, consumers, self.subtiles, offset))
            elif transfer.written:
                plain = RealigningOutputPipeline if realigns(transfer, consumers) else PlainOutputPipeline
                kind = OutputPipeline if isinstance(transfer.view, Value) else plain
                self.outputs.append(kind(transfer, consumers, self.subtiles, offset))
            elif isinstance(transfer.view, Value):
                self.inputs.append(InputPipeline(transfer, consumers, self.subtiles, offset, barriers))
            else:
                self.inputs.append(PlainInputPipeline(transfer, consumers, self.subtiles, offset, copies))
        self.pools_stages = any(transfer.pooled for transfer in graph.transfers)
        self.tma_inputs = [pipeline for pipeline in self.inputs if isinstance(pipeline, InputPipeline)]
        places = zip(reduces, memory.exchanges, memory.exchange_barriers, strict=True)
        self.reductions = {
            node: Reduction(node, consumers, offset, barriers) for node, offset, barriers in places
        }
        self.full_stores = [store for store in graph.stores if self._runs(store.steps) == (1, 1)]
        sinks = [*(pipeline.transfer for pipeline in self.outputs), *self.full_stores, *reduces]
        self.unstaged: dict[Load, RowVectors] = {}  # those that the code being traced reads from memory
        self.sweeps = 1 + max((sink.sweep for sink in sinks), default=0)
        self.fed_back = self._fed_back()
        self.chunk = math.lcm(span, *map(self._least_chunk, self.fed_back))
        self.followers = {
            each: Followers(graph, each, self._group_stores(each)) for each in self.reductions.values()
        }
        self.kept = {found.kept: each for each, found in self.followers.items() if found.kept}

    def _least_chunk(self, reduction: Reduction) -> int:
        """Warps meet once for a whole tile, unless each column is a group and they all have every column."""
        extent = self.consumers.layout.columns.extent
        if not reduction.in_shared_memory:
            return reduction.group[1]
        divides = reduction.group[1] == 1 and self.warp_columns == extent and extent % CHUNK_COLUMNS == 0
        return CHUNK_COLUMNS if divides else extent

    def _group_stores(self, reduction: Reduction) -> list[Store]:
        """Those with an element for each of a reduction's groups."""
        others = (store for store in self.graph.stores if store not in self.full_stores)
        return [store for store in others if self._runs(store.steps) == reduction.group]

    def _used(self, stores: Iterable[Store]) -> set[Node]:
        """The nodes that the reductions, the output pipelines' values and these stores need."""
        used = {node for pipeline in self.outputs for node in pipeline.transfer.values}
        used.update(node for store in stores for node in store.values + store.computed)
        for node in reversed(self.graph.nodes):
            if node in used or isinstance(node, Reduce):
                used.update(node.operands)
        return used

    def _fed_back(self) -> list[Reduction]:
        """The reductions whose results a later sweep uses. The others stay open until the tile's end."""
        used = self._used(self.full_stores)
        return [reduction for node, reduction in self.reductions.items() if node in used]

    def _runs(self, steps: Steps) -> tuple[int, int]:
        """The rows and columns of a tile over which something with these steps is constant."""
        rows, columns = self.consumers.layout.axes
        return math.gcd(steps.get("m", 0), rows.extent), math.gcd(steps.get("n", 0), columns.extent)

    def initialise(self) -> None:
        """Sets up the mbarriers. Each consumer warp calls this, for its own."""
        for part in (*self.tma_inputs, *self.reductions.values()):
            part.initialise()

    @staticmethod
    def _move(pipelines: Sequence[_Pipeline], move: Callable[[Sequence[_Pipeline]], None]) -> None:
        """One lane speaks to TMA, and all of them move a plain pipeline."""
        if by_tma := [each for each in pipelines if isinstance(each.transfer.view, Value)]:
            with when(ptx.elect()):
                move(by_tma)
        if plain := [each for each in pipelines if each not in by_tma]:
            move(plain)

    def begin(
        self, origin: Coordinates, extents: Coordinates, count: Value, finishes: Value | Literal[True] = True
    ) -> Tile:
        """Starts loading a tile's inputs, before its mainloop. Unless it `finishes`, nothing else follows."""
        self.tile = tile = Tile(self.consumers, extents, origin, count)

        def request(pipelines: Sequence[InputPipeline | PlainInputPipeline]) -> None:
            for pipeline in pipelines:
                for subtile in range(pipeline.stages):
                    pipeline.request(tile, subtile)

        if self.inputs:
            with when(finishes):
                self._move(self.inputs, request)
        if (staged := self._stages_every_vector()) is not True:
            with when(as_value(staged, "i1") ^ 1):
                for vectors in self.row_vectors:
                    vectors.prefetch(tile)
        self.fetched: dict[Node, list[Value]] = {}
        for pipeline in self.outputs:
            if isinstance(pipeline, ScatterPipeline):
                pipeline.find_positions(tile)
        spare, used = _EARLY_REGISTERS, self._used(self.graph.stores)
        for node in (each for each in self.graph.nodes if each in used):
            if isinstance(node, Load) and node.staged and spare > 0:
                self.fetched[node] = self._fetch_vector(node)
                spare -= len(self.fetched[node])
            elif isinstance(node, Load) and not node.operands and "n" not in node.steps and spare > 0:
                spare -= len({self(node, (row, 0)) for row in self.consumers.layout.rows.registers})
        return tile

    def _stages_every_vector(self) -> Value | bool:
        """Whether the tile's rows share all their vectors. It takes a second copy of the epilogue to ask."""
        answers = [vectors.is_one(self.tile) for vectors in self.row_vectors]
        unknown = [each for each in answers if isinstance(each, Value)]
        if any(each is False for each in answers) or (unknown and self.graph.has_one_epilogue):
            return False
        return functools.reduce(Value.__and__, unknown) if unknown else True

    def _fetch_vector(self, node: Load) -> list[Value]:
        """This thread's share of a vector: every `consumers.threads`th column of the tile."""
        tile, width = self.tile, self.consumers.layout.columns.extent
        values = []
        for first in range(0, width, self.consumers.threads):
            column = tile.origin["n"] + tile.thread + first
            inside = (column < tile.extents["n"]) & (tile.thread < width - first)
            if node.run is not None:
                inside &= tile.origin["m"] < tile.extents["m"]
            values.append(formats.to_bits(node.read({**tile.origin, "n": column}, (), inside)))
        return values

    def _vector_address(self, node: Load, column: Value) -> Value:
        offset = self.memory.vectors[self.vectors.index(node)]
        consumers = self.consumers
        table = consumers.shared + offset  # a word for each column of each consumer group's tile
        return table + (consumers.index * consumers.layout.columns.extent + column) * 4

    def _stage_vectors(self) -> None:
        width = self.consumers.layout.columns.extent
        for node in self.vectors:
            for i, bits in enumerate(self.fetched.get(node) or self._fetch_vector(node)):
                column = self.tile.thread + i * self.consumers.threads
                formats.write_shared(self._vector_address(node, column), bits, column < width)
        self.consumers.sync()  # every warp has written its share of the vectors

    def finish(
        self,
        tile: Tile,
        accumulator: Callable[[Tile, Accumulator, Point], Value],
        overlap_budget: Value | None,
    ) -> None:
        """Computes and stores a tile, after its mainloop.

        `overlap_budget` is the cycles over which to spread the transfers, while the other consumer group
        multiplies. All CTAs reach their epilogues together, and a burst would hold up the operands' loads.
        """
        self.accumulator = accumulator
        tile.refresh()
        self.pace = None if overlap_budget is None else (ptx.clock(), overlap_budget)
        if self.tma_inputs and overlap_budget is None:
            with when(ptx.elect()):
                for pipeline in self.tma_inputs:
                    pipeline.prefetch(tile)
        if self.vectors or any(reduction.in_shared_memory for reduction in self.reductions.values()):
            self.consumers.sync()  # every warp has read what the last tile left in shared memory
        if self.vectors:
            self._stage_vectors()
        masked = {name for node in self.reductions for name in node.masked}
        staged = self._stages_every_vector()
        # Only ragged tiles pay for masks, and only those that span several runs of rows for their vectors.
        usual = [tile.is_whole(masked)] if masked and not self.graph.has_one_epilogue else []
        usual += [staged] if isinstance(staged, Value) else []
        if usual:
            either(
                functools.reduce(Value.__and__, usual),
                lambda: self._evaluate(set(), staged is not False),
                lambda: self._evaluate(masked, staged is True),
            )
        else:
            self._evaluate(masked, staged is True)

    def _evaluate(self, ragged: set[str], staged: bool) -> None:
        """Runs every sweep over every chunk. Reductions mask the axes in `ragged`."""
        known = self.known
        self.known, self.ragged, self.stored, self.visits = dict(known), ragged, False, 0
        self.unstaged = {} if staged else {vectors.node: vectors for vectors in self.row_vectors}
        for left in range(0, self.warp_columns, self.chunk):
            in_chunk = [
                i for i, (_, column) in enumerate(self.subtiles) if left <= column < left + self.chunk
            ]
            for sweep in range(self.sweeps):
                for subtile in in_chunk:
                    self._visit(subtile, sweep)
                    self._free_columns(subtile, sweep)
                for reduction in self.fed_back:
                    if reduction.node.sweep == sweep:
                        self._close(reduction, range(left, left + self.chunk))
        for reduction in self.reductions.values():
            if reduction not in self.fed_back:
                self._close(reduction)
        everywhere = [
            (r, c)
            for c in self.consumers.layout.columns.registers
            for r in self.consumers.layout.rows.registers
        ]
        done = [*self.full_stores, *(store for each in self.followers.values() for store in each.stores)]
        for store in self.graph.stores:
            if store not in done:
                self._store(store, everywhere)
        self.known = known

    def _free_columns(self, subtile: int, sweep: int) -> None:
        """Later chunks' accumulators leave no room for a total in each column, so those go once complete."""
        if self.chunk >= self.warp_columns or self.subtiles[subtile] not in self.span_ends:
            return
        for each in self.fed_back:
            if each.in_shared_memory and each.node.sweep == sweep:
                each.combine_in_warp(self.tile)

    def _close(self, reduction: Reduction, columns: range | None = None) -> None:
        """The thread that finishes a group also does what follows from its result alone."""
        tile, followers = self.tile, self.followers[reduction]

        def follow(first: Sequence[Value], total: Value) -> Value | None:
            at = {name: tile.origin[name] + offset for name, offset in zip(AXES, first, strict=True)}
            values = followers.values(total)
            for store in followers.stores:
                writes = self._is_own(store)
                for name in filter(store.steps.__contains__, AXES):
                    writes = (at[name] < tile.extents[name]) & writes
                store.write({**tile.origin, **at}, (), [values[store.values[0]]], writes)
            return followers.kept and values[followers.kept]

        reduction.close(tile, follow, columns, replaces=followers.kept is not None)

    def _is_own(self, store: Store) -> Value | bool:
        """Of a cluster's CTAs along an axis that a store lacks, the first writes."""
        own: Value | bool = True
        schedule = self.consumers.schedule
        for name, ctas in zip(AXES, (schedule.cluster_m, schedule.cluster_n), strict=True):
            if name not in store.steps and ctas > 1:
                own = self.tile.origin[name].equals(0) & own
        return own

    def drain(self) -> None:
        """Keeps the CTA's shared memory until the last stores have read it."""
        if self.outputs and self.by_tma:
            ptx.wait_stores(0)

    def _visit(self, subtile: int, sweep: int) -> None:
        """Does the work of one sweep on one sub-tile."""
        tile, (top, left) = self.tile, self.subtiles[subtile]
        layout, schedule = self.consumers.layout, self.consumers.schedule
        points = [
            (row, column)
            for column in layout.columns.registers
            if left <= column < left + schedule.epilogue_n
            for row in layout.rows.registers
            if top <= row < top + BOX_ROWS
        ]
        inputs = [pipeline for pipeline in self.inputs if pipeline.transfer.sweep == sweep]
        outputs = [pipeline for pipeline in self.outputs if pipeline.transfer.sweep == sweep]
        for node, vectors in self.unstaged.items():
            if node.sweep == sweep:
                for point, value in vectors.read(tile, subtile).items():
                    self.known.setdefault((node, self.project(node, point)), value)
        if self.pace and self.visits and (inputs or outputs):
            start, overlap_budget = self.pace
            cycles_per_visit = overlap_budget // (self.sweeps * len(self.subtiles))
            ptx.sleep_until(start + cycles_per_visit * self.visits, overlap_budget)
        self.visits += 1

        for pipeline in inputs:
            self.known.update(pipeline.read(tile, subtile))
        writes = [pipeline.prepare(tile, subtile, self) for pipeline in outputs]
        for node, reduction in self.reductions.items():
            if node.sweep == sweep:
                for point in points:
                    reduction.add(tile, point, self, self.ragged)
        for store in self.full_stores:
            if store.sweep == sweep:
                self._store(store, points)
        if outputs:
            self._acquire_output_stage()
        for write in writes:
            write()
        if inputs or outputs:
            self._start_transfers(subtile, inputs, outputs)

    def _sync_movers(self, writes: bool) -> None:
        """The threads that share a sub-tile's stages meet. Only output stages are ever pooled."""
        if writes and self.pools_stages:
            self.consumers.sync_warpgroup()
        else:
            ptx.sync_warp()

    def _acquire_output_stage(self) -> None:
        if self.by_tma:
            # Each tile starts at the first stage, which may be the one that the last tile used last.
            ptx.wait_stores(self.consumers.schedule.output_stages - 1 if self.stored else 0)
        self._sync_movers(writes=True)  # the lanes that moved the stage out are done, so all may write
        self.stored = True

    def _start_transfers(
        self,
        subtile: int,
        inputs: Sequence[InputPipeline | PlainInputPipeline],
        outputs: Sequence[OutputPipeline],
    ) -> None:
        """Refills the input stages that a sub-tile has used, and stores its output stages."""
        if self.by_tma:
            ptx.fence_for_tma()
        self._sync_movers(bool(outputs))  # every lane has read its input stages and written its output stages

        def move(pipelines: Sequence[InputPipeline | PlainInputPipeline | OutputPipeline]) -> None:
            for pipeline in pipelines:
                if isinstance(pipeline, OutputPipeline):
                    pipeline.send(self.tile, subtile)
                else:
                    pipeline.request(self.tile, subtile + pipeline.stages)
            if any(each in outputs and isinstance(each.transfer.view, Value) for each in pipelines):
                ptx.commit_stores()

        self._move([*inputs, *outputs], move)

    def _store(self, store: Store, points: Iterable[Point]) -> None:
        tile, (rows, columns) = self.tile, self._runs(store.steps)
        # A lone 4-bit value shares its byte with the next column's.
        run = 2 if store.tensor.packed and len(store.values) == 1 else 1
        for row, column in points:
            writes = tile.leads((row, column), (rows, columns * run))
            if writes is False:
                continue
            writes = tile.inside((row, column), store.steps) & writes & self._is_own(store)
            values = [self(node, (row, column + i)) for i in range(run) for node in store.values]
            computed = [self(node, (row, column)) for node in store.computed]
            store.write(tile.coordinates((row, column)), computed, values, writes)

    def project(self, node: Node, point: Point) -> Point:
        rows, columns = self._runs(node.steps)
        if rows == columns == 1:
            return point
        layout = self.consumers.layout
        return layout.rows.leaders(rows)[point[0]], layout.columns.leaders(columns)[point[1]]

    def is_given(self, node: Node) -> bool:
        return node in self.kept or super().is_given(node)

    def source(self, node: Node, point: Point, operands: Sequence[Value]) -> Value:
        tile = self.tile
        if node in self.kept:
            return self.kept[node].result(tile, point)
        match node:
            case Accumulator():
                return self.accumulator(tile, node, point)
            case Reduce():
                return self.reductions[node].result(tile, point)
            case Position():
                return as_value(node.locate(tile.coordinates(point))).to("i64")
            case Load(staged=True) if node not in self.unstaged:
                if point[0]:
                    return self(node, (0, point[1]))
                bits = formats.read_shared(self._vector_address(node, tile.offsets[1] + point[1]), "i32")
                return formats.from_bits(bits, node.tensor.element)
            case Load():
                return node.read(tile.coordinates(point), operands, tile.inside(point, node.steps))
            case _:
                raise AssertionError(f"{type(node).__name__} was needed before its sweep")
