"""Rings that a warp fills and empties with its own loads and stores, for tensors in any layout.

A box whose rows are contiguous and aligned moves in vectors. Otherwise neighbouring lanes move
neighbouring elements, so that an access still covers whole sectors of memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..schedule import BOX_ROWS
from . import ptx
from .dsl import Value, as_value, either, loop
from .program import Node, Transfer
from .rings import OutputRing, Ring
from .tile import Point, Team, Tile
from .views import StridedView

_AT_ONCE = 16
"""How many elements a lane reads before it writes the first."""

Access = tuple[Value, Value, Value]
"""An address in shared memory, one in global memory, and whether that lies inside the tensor."""


class _PlainRing(Ring):
    @property
    def _view(self) -> StridedView:
        assert isinstance(self.transfer.view, StridedView)
        return self.transfer.view

    def _move(
        self,
        tile: Tile,
        step: int,
        vectors: Callable[[Sequence[Access]], None],
        elements: Callable[[Sequence[Access], int], None],
    ) -> None:
        """Gives a sub-tile's accesses to `vectors`, or in batches to `elements`, with their bytes."""
        view, size = self._view, self._view.tensor.element_bytes
        at = self.transfer.locate(tile.warp_coordinates(self.subtiles[step]))
        column, row, *outer = (as_value(each).to("i32") for each in at)
        rows = view.holds(at).select(view.room(1, row).binary("minsi", BOX_ROWS), 0)
        columns = view.room(0, column)
        first, width = view.address(at), self.row_bytes // size

        def places(unit: int, numbers: Sequence[int], top: Value | int) -> Iterator[tuple[Value, Value]]:
            """The row and the byte of each of these accesses, when the lanes take `unit` bytes each."""
            across = self.row_bytes // unit
            for number in numbers:
                if 32 % across == 0 or across % 32 == 0:
                    down, along = divmod(32 * number, across)
                    yield tile.lane // across + down + top, (tile.lane % across + along) * unit
                else:
                    yield (tile.lane + 32 * number) // across + top, (tile.lane + 32 * number) % across * unit

        def in_vectors() -> None:
            pitch, count = view.stride(1)[0], BOX_ROWS * self.row_bytes // 16
            accesses = []
            for r, b in places(16, range(-(-count // 32)), 0):
                shared = self._address(step, r % BOX_ROWS if count % 32 else r, b)
                accesses.append((shared, first + pitch * r + b, r < rows))
            vectors(accesses)

        height = next(each for each in (16, 8, 4, 2, 1) if each * width <= 32 * _AT_ONCE)

        def in_elements(top: Value) -> None:
            base, accesses = view.address([0, 0, *outer]), []
            for r, b in places(size, range(height * width // 32), top):
                address = base + view.offset(0, column + b // size) + view.offset(1, row + r)
                accesses.append((self._address(step, r, b), address, (r < rows) & (b // size < columns)))
            elements(accesses, size)

        def one_by_one() -> None:
            loop(0, rows, height, in_elements)

        either(view.in_vectors(first, 0) & (columns > width - 1), in_vectors, one_by_one)


@dataclass
class Copies:
    """Counts the groups of asynchronous copies that the code traced so far has started."""

    groups: int = 0
    last: dict[tuple[Ring, int], int] = field(default_factory=dict)


class PlainInputRing(_PlainRing):
    def __init__(
        self, transfer: Transfer, team: Team, subtiles: Sequence[Point], offset: int, copies: Copies
    ) -> None:
        super().__init__(transfer, team, subtiles, offset)
        self.copies = copies

    def request(self, tile: Tile, step: int) -> None:
        """Starts loading a sub-tile, if the tile has that many. The whole warp calls this."""

        def vectors(accesses: Sequence[Access]) -> None:
            for shared, address, inside in accesses:
                ptx.copy_async(shared, address, inside)

        def elements(accesses: Sequence[Access], size: int) -> None:
            loaded = [ptx.load_global(address, size, inside) for _, address, inside in accesses]
            for (shared, _, _), bits in zip(accesses, loaded, strict=True):
                ptx.store_shared(shared, size, ptx.halves(bits) if size == 8 else [bits])

        if step < len(self.subtiles):
            self._move(tile, step, vectors, elements)
            ptx.commit_copies()
            self.copies.groups += 1
            self.copies.last[self, step] = self.copies.groups

    def read(self, tile: Tile, step: int) -> dict[tuple[Node, Point], Value]:
        if step >= self.slots:
            ptx.wait_copies(self.copies.groups - self.copies.last[self, step])
        elif step == 0:  # the first slots were requested before the mainloop
            ptx.wait_copies(0)
        ptx.sync_warp()
        return self._read(tile, step)


class PlainOutputRing(_PlainRing, OutputRing):
    def send(self, tile: Tile, step: int) -> None:
        """Stores a written slot. The whole warp calls this."""

        def elements(accesses: Sequence[Access], size: int) -> None:
            loaded = [ptx.load_shared(shared, size) for shared, _, _ in accesses]
            for (_, address, inside), words in zip(accesses, loaded, strict=True):
                ptx.store_global(address, size, words, inside)

        self._move(tile, step, lambda accesses: elements(accesses, 16), elements)
