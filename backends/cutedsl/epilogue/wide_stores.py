"""Stores a patch of 16 rows by 16 columns straight from registers, in accesses that fill memory sectors."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from ..core import formats, ptx
from ..core.dsl import Value, either
from ..core.graph import Store
from ..core.tile import Point, Tile

COLUMNS = 16


def store_patch(
    tile: Tile, store: Store, values: Mapping[Point, Sequence[Value]], one_by_one: Callable[[], None]
) -> None:
    """`values` has the thread's points of the patch. `one_by_one` serves at an edge or an odd address."""
    rows, columns = (sorted(set(axis)) for axis in zip(*values, strict=True))
    column_bytes = len(store.values) * formats.BITS[store.tensor.element] // 8
    trades = column_bytes == 2  # two lanes then exchange pairs, so that each has four adjacent columns
    size = 8 if trades else math.gcd(2 * column_bytes, 16)
    count, odd = size * 8 // formats.BITS[store.tensor.element], (tile.lane & 1).equals(1)
    accesses: list[tuple[Value, Sequence[Value], Value | bool]] = []
    starts = [store.tensor.address(store.locate(tile.coordinates((row, columns[0])))) for row in rows]
    for row, start in zip(rows, starts, strict=True):
        pairs = [[*values[row, left], *values[row, left + 1]] for left in columns[::2]]
        inside = tile.inside((row, 0), "m")
        if trades:
            (near,), (far,) = map(formats.pack, pairs)
            given = ptx.shuffle(odd.select(near, far), "bfly", 1)
            words = [odd.select(given, near), odd.select(far, given)]
            accesses.append((start + odd.select(6 * column_bytes, 0), words, inside))
            continue
        for pair, left in zip(pairs, columns[::2], strict=True):
            for i in range(0, len(pair), count):
                offset = (left - columns[0]) * column_bytes + i // count * size
                accesses.append((start + offset, formats.pack(pair[i : i + count]), inside))

    def at_once() -> None:
        for address, words, inside in accesses:
            ptx.store_global(address, size, words, inside)

    # The four lanes of a row all get the same answer.
    low_bits = functools.reduce(Value.__or__, (address.to("i32") for address, _, _ in accesses)) % size
    whole = tile.warp_coordinates((0, columns[0] + COLUMNS - 1))["n"] < tile.extents["n"]
    either(low_bits.equals(0) & store.tensor.strides[-1].equals(1) & whole, at_once, one_by_one)
