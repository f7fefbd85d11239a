"""Stores of contiguous rows that start at any byte, as those of an odd vocabulary's logits do.

L2 takes far longer over a write to part of a sector than over a whole one. So the lanes shift a row's whole
sectors into vectors, and join what is left at its end to the start of the next sub-tile.
"""

from collections.abc import Callable, Iterator, Sequence

from ...schedule import BOX_ROWS
from ..core import ptx
from ..core.dsl import Value, as_value, either, when
from ..core.graph import Transfer
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup, Point, Tile
from .pipelines import box_of
from .plain_pipelines import Extent, PlainOutputPipeline, lane_places

_SECTOR_BYTES = 32


def realigns(transfer: Transfer, consumers: ConsumerGroup) -> bool:
    """It takes more code, so it is for `wgmma`, whose plain stores mostly serve unaligned tensors."""
    sectors, rest = divmod(box_of(transfer).row_bytes(consumers.schedule), _SECTOR_BYTES)
    return consumers.schedule.mainloop == "wgmma" and sectors > 1 and not rest and not transfer.wraps


class RealigningOutputPipeline(PlainOutputPipeline):
    """A row's *head* is its bytes before the first whole sector, and its *tail* those after the last.

    Together they are one sector's worth, and they go by element.
    """

    def __init__(
        self, transfer: Transfer, consumers: ConsumerGroup, subtiles: Sequence[Point], offset: int
    ) -> None:
        super().__init__(transfer, consumers, subtiles, offset)
        self.size, self.middle = self._view.tensor.element_bytes, self.row_bytes - _SECTOR_BYTES
        self.ends: dict[int, list[list[Value]]] = {}  # each sub-tile's heads and tails, for this lane

    def _places(self, tile: Tile, extent: Extent, unit: int, row_bytes: int) -> Iterator[tuple[Value, ...]]:
        """Each access's row and byte, the row's address, and the bytes of its head."""
        numbers, pitch = range(BOX_ROWS * row_bytes // unit // WARP_THREADS), self._view.stride(1)[0]
        for down, byte in lane_places(tile.lane, unit, row_bytes, numbers):
            line = extent.first + pitch * down
            yield down, byte, line, (0 - line.to("i32")) & _SECTOR_BYTES - 1

    def _is_whole(self, extent: Extent) -> Value:
        return extent.columns > self.row_bytes // self.size - 1

    def _neighbour(self, subtile: int, step: int) -> int | None:
        top, left = self.subtiles[subtile]
        beside = top, left + step * self.consumers.schedule.epilogue_n
        return self.subtiles.index(beside) if beside in self.subtiles else None

    def _are_joined(self, tile: Tile, left: int | None, right: int | None) -> Value:
        """Whether the rows of one sub-tile go on in the other, which then stores the first one's tails."""
        if left is None or right is None:
            return as_value(0, "i1")
        one, other = self._extent(tile, left), self._extent(tile, right)
        follows = other.first.equals(one.first + self.row_bytes) & other.rows.equals(one.rows)
        return follows & self._is_whole(one) & self._is_whole(other)

    def send(self, tile: Tile, subtile: int) -> None:
        # Read outside the branches, as the next sub-tile needs them too.
        places = self._places(tile, self._extent(tile, subtile), self.size, _SECTOR_BYTES)
        own = ((down, (byte < head).select(byte, byte + self.middle)) for down, byte, _, head in places)
        self.ends[subtile] = [ptx.load_shared(self._address(subtile, *each), self.size) for each in own]
        super().send(tile, subtile)

    def _move_unaligned(self, tile: Tile, subtile: int, one_by_one: Callable[[], None]) -> None:
        extent = self._extent(tile, subtile)

        def in_sectors() -> None:
            self._store_middles(tile, subtile, extent)
            self._store_ends(tile, subtile, extent)

        either(
            self._view.in_vectors(extent.first, 0, size=1) & self._is_whole(extent), in_sectors, one_by_one
        )

    def _store_middles(self, tile: Tile, subtile: int, extent: Extent) -> None:
        stores = []
        for down, byte, line, head in self._places(tile, extent, VECTOR_BYTES, self.row_bytes):
            start = byte + (head & VECTOR_BYTES)
            both = (self._address(subtile, down, (start + i) % self.row_bytes) for i in (0, VECTOR_BYTES))
            words = [word for address in both for word in ptx.load_shared(address, VECTOR_BYTES)]
            inside = (down < extent.rows) & (byte < self.middle)
            stores.append((line + (byte + head), VECTOR_BYTES, _shifted(words, head, self.size), inside))
        for each in stores:
            ptx.store_global(*each)

    def _store_ends(self, tile: Tile, subtile: int, extent: Extent) -> None:
        previous, ends = self._neighbour(subtile, -1), self.ends[subtile]
        takes_tails = self._are_joined(tile, previous, subtile)
        keeps_tails = self._are_joined(tile, subtile, self._neighbour(subtile, 1)) ^ 1
        places = list(self._places(tile, extent, self.size, _SECTOR_BYTES))
        earlier = ends if previous is None else self.ends[previous]
        for (down, byte, line, head), own, other in zip(places, ends, earlier, strict=True):
            in_head = byte < head
            words = [in_head.select(*pair) for pair in zip(own, other, strict=True)]
            address = line - _SECTOR_BYTES + in_head.select(byte + _SECTOR_BYTES, byte)
            ptx.store_global(address, self.size, words, (down < extent.rows) & (in_head | takes_tails))
        with when(keeps_tails):
            for (down, byte, line, head), own in zip(places, ends, strict=True):
                in_tail = (down < extent.rows) & (byte > head - 1)
                ptx.store_global(line + (byte + self.middle), self.size, own, in_tail)


def _shifted(words: Sequence[Value], count: Value, size: int) -> list[Value]:
    """The 16 of these 32 bytes that start at `count` modulo 16, which is a multiple of `size`."""
    for step in (2, 1) if size < 8 else (2,):
        stays = (count & 4 * step).equals(0)
        words = [stays.select(own, later) for own, later in zip(words, words[step:], strict=False)]
    if size >= 4:
        return list(words[:4])
    picks = (count & 3) * 0x1111 + 0x3210
    return [ptx.pick_bytes(words[i], words[i + 1], picks) for i in range(4)]
