"""Evaluates a program over the registers of an accumulator tile, for any mainloop.

The tile is visited in chunks of columns, each just wide enough to hold the groups of the reductions
that feed back. A chunk takes one pass, sub-tile by sub-tile, for each link in a chain of such
reductions. Values are computed when first needed, so accumulator registers come free as it goes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from ..schedule import BOX_ROWS, SharedMemory
from . import formats, ptx, wide_stores
from .dsl import Value, as_value, either, when
from .plain_rings import Copies, PlainInputRing, PlainOutputRing
from .program import Accumulator, Coordinates, Evaluator, Load, Node, Position, Program, Reduce, Steps, Store
from .reductions import Reduction, exchange_of
from .rings import InputRing, OutputRing, box_of
from .tile import AXES, Point, Team, Tile

_EARLY_REGISTERS = 8
"""How many registers may hold inputs through the mainloop, which then hides the time to load them."""


class Epilogue(Evaluator):
    def __init__(self, program: Program, team: Team) -> None:
        super().__init__()
        self.program, self.team = program, team
        layout, width = team.layout, team.schedule.epilogue_n
        tops = [row for row in layout.rows.registers if row % BOX_ROWS == 0]
        self.warp_columns = layout.columns.run("register", "lane")
        self.subtiles = [(top, left) for left in range(0, self.warp_columns, width) for top in tops]
        self.vectors = [node for node in program.nodes if isinstance(node, Load) and node.staged]
        reduces = [node for node in program.nodes if isinstance(node, Reduce)]
        boxes = [box_of(transfer) for transfer in program.transfers]
        exchanges = [exchange_of(node, layout) for node in reduces]
        self.memory = memory = SharedMemory(team.schedule, layout, boxes, len(self.vectors), exchanges)

        self.inputs: list[InputRing | PlainInputRing] = []
        self.outputs: list[OutputRing] = []
        self.by_tma = all(isinstance(transfer.view, Value) for transfer in program.transfers)
        copies = Copies()
        for transfer, offset, barriers in zip(
            program.transfers, memory.boxes, memory.box_barriers, strict=True
        ):
            if transfer.written:
                kind = OutputRing if self.by_tma else PlainOutputRing
                self.outputs.append(kind(transfer, team, self.subtiles, offset))
            elif self.by_tma:
                self.inputs.append(InputRing(transfer, team, self.subtiles, offset, barriers))
            else:
                self.inputs.append(PlainInputRing(transfer, team, self.subtiles, offset, copies))
        self.tma_inputs = [ring for ring in self.inputs if isinstance(ring, InputRing)]
        places = zip(reduces, memory.exchanges, memory.exchange_barriers, strict=True)
        self.reductions = {node: Reduction(node, team, offset, barriers) for node, offset, barriers in places}
        self.full_stores = [store for store in program.stores if self._runs(store.steps) == (1, 1)]
        self._plan_passes()

    def _plan_passes(self) -> None:
        """Finds the first pass in which each node can be computed, and the first that needs it."""
        self.ready: dict[Node, int] = {}
        for node in self.program.nodes:
            self.ready[node] = self._pass_of(node.operands) + isinstance(node, Reduce)
        sinks = [ring.transfer.values for ring in self.outputs]
        sinks += [store.values + store.computed for store in self.full_stores]
        sinks += [node.operands for node in self.reductions]
        self.needed: dict[Node, int] = {}
        for sink in sorted(sinks, key=self._pass_of, reverse=True):
            self.needed |= dict.fromkeys(sink, self._pass_of(sink))
        for node in reversed(self.program.nodes):
            if node in self.needed:
                for operand in node.operands:
                    self.needed[operand] = min(self.needed.get(operand, self.needed[node]), self.needed[node])
        self.passes = 1 + max(map(self._pass_of, sinks), default=0)
        whole = self.team.layout.columns.extent
        fed_back = [each for node, each in self.reductions.items() if node in self.needed]
        widths = (whole if each.in_block else each.group[1] for each in fed_back)
        self.chunk = math.lcm(self.team.schedule.epilogue_n, *widths)

    def _pass_of(self, nodes: Iterable[Node]) -> int:
        return max((self.ready[node] for node in nodes), default=0)

    def _runs(self, steps: Steps) -> tuple[int, int]:
        """The rows and columns of a tile over which something with these steps is constant."""
        rows, columns = self.team.layout.axes
        return math.gcd(steps.get("m", 0), rows.extent), math.gcd(steps.get("n", 0), columns.extent)

    def initialise(self) -> None:
        for part in (*self.tma_inputs, *self.reductions.values()):
            part.initialise()

    def _as_mover(self) -> AbstractContextManager[None]:
        """One lane speaks to TMA, and all of them move a plain ring."""
        return when(not self.by_tma or ptx.elect())

    def begin(self, origin: Coordinates, extents: Coordinates, count: Value) -> Tile:
        """Starts loading a tile's inputs, before its mainloop."""
        self.tile = tile = Tile(self.team, extents, origin, count)
        if self.inputs:
            with self._as_mover():
                for ring in self.inputs:
                    for step in range(ring.slots):
                        ring.request(tile, step)
        self.fetched: dict[Node, list[Value]] = {}
        spare = _EARLY_REGISTERS
        for node in self.program.nodes:
            if isinstance(node, Load) and node.staged and spare > 0:
                self.fetched[node] = self._fetch_vector(node)
                spare -= len(self.fetched[node])
            elif isinstance(node, Load) and not node.operands and "n" not in node.steps and spare > 0:
                spare -= len({self(node, (row, 0)) for row in self.team.layout.rows.registers})
        return tile

    def _fetch_vector(self, node: Load) -> list[Value]:
        """This thread's share of a vector: every `team.threads`th column of the tile."""
        tile, width = self.tile, self.team.layout.columns.extent
        values = []
        for first in range(0, width, self.team.threads):
            column = tile.origin["n"] + tile.thread + first
            inside = (column < tile.extents["n"]) & (tile.thread < width - first)
            values.append(formats.to_bits(node.read({**tile.origin, "n": column}, (), inside)))
        return values

    def _vector_address(self, node: Load, column: Value) -> Value:
        offset = self.memory.vectors[self.vectors.index(node)]
        return self.team.shared + offset + (self.team.index * self.team.layout.columns.extent + column) * 4

    def _stage_vectors(self) -> None:
        width = self.team.layout.columns.extent
        for node in self.vectors:
            for i, bits in enumerate(self.fetched.get(node) or self._fetch_vector(node)):
                column = self.tile.thread + i * self.team.threads
                formats.write_shared(self._vector_address(node, column), bits, column < width)
        self.team.sync()

    def finish(
        self, tile: Tile, accumulator: Callable[[Tile, Accumulator, Point], Value], leisure: Value | None
    ) -> None:
        """`leisure` is the cycles over which the transfers may be spread, while another team multiplies.

        All blocks reach their epilogues together, and a burst of transfers would hold up the operands.
        """
        self.accumulator = accumulator
        tile.refresh()
        self.pace = None if leisure is None else (ptx.clock(), leisure)
        if self.tma_inputs and leisure is None:
            with when(ptx.elect()):
                for ring in self.tma_inputs:
                    ring.prefetch(tile)
        if self.vectors or any(reduction.in_block for reduction in self.reductions.values()):
            self.team.sync()  # every warp has read what the last tile left in shared memory
        if self.vectors:
            self._stage_vectors()
        masked = {name for node in self.reductions for name in node.masked}
        if masked and not self.program.masks_every_tile:  # only ragged tiles pay for the masks
            either(tile.is_whole(masked), lambda: self._evaluate(set()), lambda: self._evaluate(masked))
        else:
            self._evaluate(masked)

    def _evaluate(self, ragged: set[str]) -> None:
        known = self.known
        self.known, self.ragged, self.stored, self.visits = dict(known), ragged, False, 0
        for left in range(0, self.warp_columns, self.chunk):
            steps = [i for i, (_, column) in enumerate(self.subtiles) if left <= column < left + self.chunk]
            for number in range(self.passes):
                for step in steps:
                    self._visit(step, number)
                for node, reduction in self.reductions.items():
                    if node in self.needed and self.ready[node] == number + 1:
                        self._close(reduction)
        for node, reduction in self.reductions.items():
            if node not in self.needed:
                self._close(reduction)
        everywhere = [
            (r, c) for c in self.team.layout.columns.registers for r in self.team.layout.rows.registers
        ]
        for store in self.program.stores:
            if store not in self.full_stores and not self._stores_groups(store):
                self._store(store, everywhere)
        self.known = known

    def _stores_groups(self, store: Store) -> bool:
        """Whether a store just writes each result of a reduction whose groups meet in shared memory."""
        node, *others = store.values + store.computed
        reduction = self.reductions.get(node) if isinstance(node, Reduce) and not others else None
        return bool(reduction and reduction.in_block and reduction.group == self._runs(store.steps))

    def _close(self, reduction: Reduction) -> None:
        """The thread that finishes a group also makes such stores, which saves a visit to every register."""
        tile = self.tile
        stores = [s for s in self.program.stores if s.values[0] is reduction.node and self._stores_groups(s)]

        def write(first: Sequence[Value], total: Value) -> None:
            at = {name: tile.origin[name] + offset for name, offset in zip(AXES, first, strict=True)}
            for store in stores:
                writes = self._is_own(store)
                for name in filter(store.steps.__contains__, AXES):
                    writes = (at[name] < tile.extents[name]) & writes
                store.tensor.write(store.locate({**tile.origin, **at}), [total], writes)

        reduction.close(tile, write)

    def _is_own(self, store: Store) -> Value | bool:
        """Of a cluster's blocks along an axis that a store lacks, the first writes."""
        own: Value | bool = True
        for name, blocks in zip(
            AXES, (self.team.schedule.cluster_m, self.team.schedule.cluster_n), strict=True
        ):
            if name not in store.steps and blocks > 1:
                own = self.tile.origin[name].equals(0) & own
        return own

    def drain(self) -> None:
        """Keeps the block's shared memory until the last stores have read it."""
        if self.outputs and self.by_tma:
            ptx.wait_stores(0)

    def _visit(self, step: int, number: int) -> None:
        """Does the work of one pass on one sub-tile."""
        tile, (top, left) = self.tile, self.subtiles[step]
        layout, schedule = self.team.layout, self.team.schedule
        points = [
            (row, column)
            for column in layout.columns.registers
            if left <= column < left + schedule.epilogue_n
            for row in layout.rows.registers
            if top <= row < top + BOX_ROWS
        ]
        inputs = [
            ring
            for ring in self.inputs
            if number == min(self.needed[node] for node in ring.transfer.values if node in self.needed)
        ]
        outputs = [ring for ring in self.outputs if self._pass_of(ring.transfer.values) == number]
        if self.pace and self.visits and (inputs or outputs):
            start, leisure = self.pace
            ptx.sleep_until(start + leisure // (self.passes * len(self.subtiles)) * self.visits, leisure)
        self.visits += 1
        for ring in inputs:
            self.known.update(ring.read(tile, step))
        writes = [ring.prepare(tile, step, self) for ring in outputs]
        for node, reduction in self.reductions.items():
            if self.ready[node] == number + 1:
                for point in points:
                    reduction.add(tile, point, self, self.ragged)
        for store in self.full_stores:
            if self._pass_of(store.values + store.computed) == number:
                (self._store_wide if store.wide else self._store)(store, points)
        if outputs:
            if self.by_tma:
                # Each tile starts at the first slot, which may be the one that the last tile used last.
                ptx.wait_stores(schedule.output_stages - 1 if self.stored else 0)
            ptx.sync_warp()
            self.stored = True
        for write in writes:
            write()
        if inputs or outputs:
            if self.by_tma:
                ptx.fence_for_tma()
            ptx.sync_warp()
            with self._as_mover():
                for ring in inputs:
                    ring.request(tile, step + ring.slots)
                for ring in outputs:
                    ring.send(tile, step)
                if outputs and self.by_tma:
                    ptx.commit_stores()

    def _store_wide(self, store: Store, points: Iterable[Point]) -> None:
        for _, group in itertools.groupby(points, lambda point: point[1] // wide_stores.COLUMNS):
            values = {point: [self(node, point) for node in store.values] for point in group}
            wide_stores.store_patch(self.tile, store, values, functools.partial(self._store, store, values))

    def _store(self, store: Store, points: Iterable[Point]) -> None:
        tile, (rows, columns) = self.tile, self._runs(store.steps)
        # A lone 4-bit value shares its byte with the next column's.
        run = 2 if store.tensor.element == "f4E2M1FN" and len(store.values) == 1 else 1
        for row, column in points:
            writes = tile.leads((row, column), (rows, columns * run))
            if writes is False:
                continue
            writes = tile.inside((row, column), store.steps) & writes & self._is_own(store)
            values = [self(node, (row, column + i)) for i in range(run) for node in store.values]
            computed = [self(node, (row, column)) for node in store.computed]
            store.tensor.write(store.locate(tile.coordinates((row, column)), *computed), values, writes)

    def project(self, node: Node, point: Point) -> Point:
        rows, columns = self._runs(node.steps)
        if rows == columns == 1:
            return point
        layout = self.team.layout
        return layout.rows.leaders(rows)[point[0]], layout.columns.leaders(columns)[point[1]]

    def source(self, node: Node, point: Point, operands: Sequence[Value]) -> Value:
        tile = self.tile
        match node:
            case Accumulator():
                return self.accumulator(tile, node, point)
            case Reduce():
                return self.reductions[node].result(tile, point)
            case Position():
                return as_value(node.locate(tile.coordinates(point))).to("i64")
            case Load(staged=True):
                bits = formats.read_shared(self._vector_address(node, tile.offsets[1] + point[1]), "i32")
                return formats.from_bits(bits, node.tensor.element)
            case Load():
                return node.read(tile.coordinates(point), operands, tile.inside(point, node.steps))
            case _:
                raise AssertionError(f"{type(node).__name__} was needed before its pass")
