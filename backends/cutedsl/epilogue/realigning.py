"""Stores of contiguous rows that start at any byte, as those of an odd vocabulary's logits do.

L2 takes far longer over a write to part of a sector than over a whole one. So the lanes shift a row's whole
sectors into vectors.
"""

from collections.abc import Callable, Iterator, Sequence

from ...schedule import BOX_ROWS, SECTOR_BYTES
from ..core import ptx
from ..core.dsl import Value, either
from ..core.graph import Transfer
from ..core.ptx import VECTOR_BYTES, WARP_THREADS
from ..core.tile import ConsumerGroup, Tile
from .pipelines import box_of
from .plain_pipelines import Extent, PlainOutputPipeline, lane_places


def realigns(transfer: Transfer, consumers: ConsumerGroup) -> bool:
    """It takes more code, so it is for `wgmma`, whose plain stores mostly serve unaligned tensors."""
    sectors, rest = divmod(box_of(transfer).row_bytes(consumers.schedule), SECTOR_BYTES)
    return consumers.schedule.mainloop == "wgmma" and sectors > 1 and not rest and not transfer.wraps


class RealigningOutputPipeline(PlainOutputPipeline):
    """A row's *head* is its bytes before the first whole sector, and its *tail* those after the last.

    Together they are one sector's worth, and they go by element. Joining a tail to the next sub-tile's head
    costs more in instructions than it saves in L2.
    """

    def _move_unaligned(self, tile: Tile, subtile: int, one_by_one: Callable[[], None]) -> None:
        extent, size = self._extent(tile, subtile), self._view.tensor.element_bytes
        fits = self._view.in_vectors(extent.first, 0, size=1) & (extent.columns > self.row_bytes // size - 1)
        either(fits, lambda: self._realign(tile, subtile, extent), one_by_one)

    def _realign(self, tile: Tile, subtile: int, extent: Extent) -> None:
        pitch, size = self._view.stride(1)[0], self._view.tensor.element_bytes
        middle = self.row_bytes - SECTOR_BYTES

        def places(unit: int, row_bytes: int) -> Iterator[tuple[Value, Value, Value, Value]]:
            """Each access's row and byte, the row's address, and the bytes of its head."""
            numbers = range(BOX_ROWS * row_bytes // unit // WARP_THREADS)
            for down, byte in lane_places(tile.lane, unit, row_bytes, numbers):
                line = extent.first + pitch * down
                yield down, byte, line, (0 - line.to("i32")) & SECTOR_BYTES - 1

        stores = []
        for down, byte, line, head in places(VECTOR_BYTES, self.row_bytes):
            start = byte + (head & VECTOR_BYTES)
            both = (self._address(subtile, down, (start + i) % self.row_bytes) for i in (0, VECTOR_BYTES))
            words = [word for address in both for word in ptx.load_shared(address, VECTOR_BYTES)]
            inside = (down < extent.rows) & (byte < middle)
            stores.append((line + (byte + head), VECTOR_BYTES, _shifted(words, head, size), inside))
        for down, byte, line, head in places(size, SECTOR_BYTES):
            own = (byte < head).select(byte, byte + middle)
            words = ptx.load_shared(self._address(subtile, down, own), size)
            stores.append((line + own, size, words, down < extent.rows))
        for each in stores:
            ptx.store_global(*each)


def _shifted(words: Sequence[Value], count: Value, size: int) -> list[Value]:
    """The 16 of these 32 bytes that start at `count` modulo 16, which is a multiple of `size`."""
    for step in (2, 1) if size < 8 else (2,):
        stays = (count & 4 * step).equals(0)
        words = [stays.select(own, later) for own, later in zip(words, words[step:], strict=False)]
    if size >= 4:
        return list(words[:4])
    picks = (count & 3) * 0x1111 + 0x3210
    return [ptx.pick_bytes(words[i], words[i + 1], picks) for i in range(4)]
