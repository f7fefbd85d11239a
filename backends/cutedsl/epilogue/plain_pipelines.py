"""Epilogue pipelines that a warp fills and empties with its own loads and stores, for tensors in any layout.

A box whose rows are contiguous and aligned moves in vectors. Otherwise neighbouring lanes move
neighbouring elements, so that an access still covers whole sectors of memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...schedule import BOX_ROWS
from ..core import formats, ptx
from ..core.dsl import Value, as_value, either, loop
from ..core.graph import Coordinates, Evaluator, Load, Node, Position, Transfer
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup, Point, Tile
from ..core.views import StridedView
from .pipelines import EpiloguePipeline, OutputPipeline

_AT_ONCE = 16
"""How many elements a lane reads before it writes the first."""
_WRAPPED_AT_ONCE = 4
_NOWHERE = -1

Access = tuple[Value, Value, Value]
"""An address in shared memory, one in global memory, and whether that lies inside the tensor."""


def lane_places(
    lane: Value, unit: int, row_bytes: int, numbers: Sequence[int], top: Value | int = 0
) -> Iterator[tuple[Value, Value]]:
    """The row and the byte of each of these accesses, when the lanes take `unit` bytes each."""
    across = row_bytes // unit
    for number in numbers:
        if WARP_THREADS % across == 0 or across % WARP_THREADS == 0:
            down, along = divmod(WARP_THREADS * number, across)
            yield lane // across + down + top, (lane % across + along) * unit
        else:
            position = lane + WARP_THREADS * number
            yield position // across + top, position % across * unit


class Extent(NamedTuple):
    """A sub-tile's coordinates and address in global memory, and how many rows and columns lie inside."""

    at: list[Value]
    first: Value
    rows: Value
    columns: Value


class _PlainPipeline(EpiloguePipeline):
    @property
    def _view(self) -> StridedView:
        assert isinstance(self.transfer.view, StridedView)
        return self.transfer.view

    def _extent(self, tile: Tile, subtile: int, jumps: bool = False) -> Extent:
        view, at = self._view, self.transfer.locate(tile.warp_coordinates(self.subtiles[subtile]))
        column, row, *outer = (as_value(each).to("i32") for each in at)
        rows = view.holds(at).select(BOX_ROWS if jumps else view.room(1, row).binary("minsi", BOX_ROWS), 0)
        if self.transfer.clipped:
            rows = rows.binary("minsi", tile.warp_rows(self.subtiles[subtile]))
        columns = view.room(0, column)
        return Extent([column, row, *outer], view.address(at), rows, columns)

    def _move_unaligned(self, tile: Tile, subtile: int, one_by_one: Callable[[], None]) -> None:
        one_by_one()

    def _move(
        self,
        tile: Tile,
        subtile: int,
        vectors: Callable[[Sequence[Access]], None],
        elements: Callable[[Sequence[Access], int], None],
        positions: Value | None = None,
    ) -> None:
        """Gives a sub-tile's accesses to `vectors`, or in batches to `elements`, with their bytes.

        For a scatter, each of the first lanes has its row's position in `positions`, or -1 for none.
        """
        view, size = self._view, self._view.tensor.element_bytes
        jumps, width = self.transfer.wraps or positions is not None, self.row_bytes // size
        (column, row, *outer), first, rows, columns = self._extent(tile, subtile, jumps)

        def places(unit: int, numbers: Sequence[int], top: Value | int) -> Iterator[tuple[Value, Value]]:
            return lane_places(tile.lane, unit, self.row_bytes, numbers, top)

        def row_at(down: Value) -> Value:
            if positions is not None:
                return ptx.shuffle(positions, "idx", down)
            return (row + down) % view.room(1, 0) if jumps else row + down

        def counts(down: Value, its_row: Value) -> Value:
            return down < rows if positions is None else (down < rows) & (its_row > _NOWHERE)

        count = BOX_ROWS * self.row_bytes // VECTOR_BYTES
        numbers = range(-(-count // WARP_THREADS))
        # Found outside the branch, so that the sub-tiles of the same rows share the divisions.
        found = [row_at(down) for down, _ in places(VECTOR_BYTES, numbers, 0)] if jumps else []

        def in_vectors() -> None:
            pitch, accesses = view.stride(1)[0], []
            for number, (down, byte) in enumerate(places(VECTOR_BYTES, numbers, 0)):
                shared = self._address(subtile, down % BOX_ROWS if count % WARP_THREADS else down, byte)
                line = first - pitch * row + pitch * found[number] if jumps else first + pitch * down
                accesses.append((shared, line + byte, counts(down, found[number]) if jumps else down < rows))
            vectors(accesses)

        height = next(each for each in (16, 8, 4, 2, 1) if each * width <= WARP_THREADS * _AT_ONCE)
        if jumps:  # each row then has a division's worth of code, or a shuffle
            height = min(height, max(_WRAPPED_AT_ONCE, WARP_THREADS // math.gcd(width, WARP_THREADS)))

        def in_elements(top: Value) -> None:
            base, accesses = view.address([0, 0, *outer]), []
            for down, byte in places(size, range(height * width // WARP_THREADS), top):
                address = base + view.offset(0, column + byte // size) + view.offset(1, own := row_at(down))
                shared = self._address(subtile, down, byte)
                accesses.append((shared, address, counts(down, own) & (byte // size < columns)))
            elements(accesses, size)

        def one_by_one() -> None:
            loop(0, rows, height, in_elements)

        is_aligned = view.in_vectors(first, 0) & (columns > width - 1)
        either(is_aligned, in_vectors, lambda: self._move_unaligned(tile, subtile, one_by_one))


@dataclass
class CopyGroups:
    """Counts the groups of asynchronous copies that the code traced so far has started."""

    groups: int = 0
    last: dict[tuple[EpiloguePipeline, int], int] = field(default_factory=dict)


class PlainInputPipeline(_PlainPipeline):
    def __init__(
        self,
        transfer: Transfer,
        consumers: ConsumerGroup,
        subtiles: Sequence[Point],
        offset: int,
        copies: CopyGroups,
    ) -> None:
        super().__init__(transfer, consumers, subtiles, offset)
        self.copies = copies

    def request(self, tile: Tile, subtile: int) -> None:
        """Starts loading a sub-tile, if the tile has that many. The whole warp calls this."""

        def vectors(accesses: Sequence[Access]) -> None:
            for shared, address, inside in accesses:
                ptx.copy_async(shared, address, inside)

        def elements(accesses: Sequence[Access], size: int) -> None:
            loaded = [ptx.load_global(address, size, inside) for _, address, inside in accesses]
            for (shared, _, _), bits in zip(accesses, loaded, strict=True):
                ptx.store_shared(shared, size, ptx.halves(bits) if size == 8 else [bits])

        if subtile < len(self.subtiles):
            self._move(tile, subtile, vectors, elements)
            ptx.commit_copies()
            self.copies.groups += 1
            self.copies.last[self, subtile] = self.copies.groups

    def read(self, tile: Tile, subtile: int) -> dict[tuple[Node, Point], Value]:
        if subtile >= self.stages:
            ptx.wait_copies(self.copies.groups - self.copies.last[self, subtile])
        elif subtile == 0:  # the first stages were requested before the mainloop
            ptx.wait_copies(0)
        ptx.sync_warp()  # each lane has waited for its own copies, and reads those of the others
        return self._read(tile, subtile)


class PlainOutputPipeline(_PlainPipeline, OutputPipeline):
    def _positions(self, subtile: int) -> Value | None:
        return None

    def send(self, tile: Tile, subtile: int) -> None:
        """Stores a written stage. The whole warp calls this."""

        def elements(accesses: Sequence[Access], size: int) -> None:
            loaded = [ptx.load_shared(shared, size) for shared, _, _ in accesses]
            for (_, address, inside), words in zip(accesses, loaded, strict=True):
                ptx.store_global(address, size, words, inside)

        self._move(
            tile,
            subtile,
            lambda accesses: elements(accesses, VECTOR_BYTES),
            elements,
            self._positions(subtile),
        )


class _RowEvaluator(Evaluator):
    """Evaluates nodes that depend on no column, at a row of the lane's own."""

    def __init__(self, at: Coordinates, inside: Value) -> None:
        super().__init__()
        self.at, self.inside = at, inside

    def project(self, node: Node, point: None) -> None:
        return point

    def source(self, node: Node, point: None, operands: Sequence[Value]) -> Value:
        if isinstance(node, Position):
            return as_value(node.locate(self.at)).to("i64")
        assert isinstance(node, Load)
        return node.read(self.at, operands, self.inside)


class ScatterPipeline(PlainOutputPipeline):
    """Each row goes to a position of its own. One lane holds that for each of a sub-tile's rows."""

    def find_positions(self, tile: Tile) -> None:
        """The whole warp calls this before the mainloop, which hides the loads."""
        assert self.transfer.position is not None
        self._found: dict[int, Value] = {}
        for top in dict.fromkeys(top for top, _ in self.subtiles):
            row = tile.warp_coordinates((top, 0))["m"] + tile.lane % BOX_ROWS
            evaluate = _RowEvaluator({**tile.origin, "m": row}, row < tile.extents["m"])
            position = formats.cast(evaluate(self.transfer.position, None), "i64")
            counts = evaluate.inside & position.compare("ult", self._view.room(1, 0))
            self._found[top] = counts.select(position.to("i32"), _NOWHERE)

    def _positions(self, subtile: int) -> Value:
        return self._found[self.subtiles[subtile][0]]
