"""Stream-K: how the tiles of a GEMM's last wave are shared out along K, and the workspace for that.

The last wave has fewer tiles than there are clusters. Each is cut into equal `parts` of K, and each cluster
takes a `share` of consecutive parts. With 5 tiles for 8 clusters there are 3 parts and a share of 2:

    tile     0 0 0 1 1 1 2 2 2 3 3 3 4 4 4
    cluster  0 0 1 1 2 2 3 3 4 4 5 5 6 6 7

Cuts at any k-tile would balance better. But clusters that are at different places along K cannot share
their operands in L2, and with a long K the last wave would then wait for memory.
"""

from typing import Any, NamedTuple

from .schedule import Schedule

MOST_PARTS = 8
_MOST_SHARE = 3
_FEWEST_K_TILES = 6
"""A shorter part saves less than its partial sums cost."""
FLAG_BYTES = 8


class Split(NamedTuple):
    parts: Any
    share: Any


def split(tiles: Any, clusters: Any, k_tiles: Any, ops: Any) -> Split:
    """For a last wave of `tiles`, which may be 0. One part means that each tile stays whole.

    The kernel and the cost model both call this. `ops` has their `minimum`, `maximum` and `where`.
    """
    most = ops.maximum(ops.minimum(k_tiles // _FEWEST_K_TILES, MOST_PARTS), 1)
    each = clusters // ops.maximum(tiles, 1)
    # With over half a wave, each spare cluster takes one part from each of `helped` tiles, on average.
    helped = ops.maximum((clusters - 1) // (clusters - tiles), 1)
    overlaps = (each < 2) & (helped < ops.minimum(most, _MOST_SHARE + 1))
    return Split(ops.where(overlaps, helped + 1, ops.minimum(each, most)), ops.where(overlaps, helped, 1))


def slot_bytes(schedule: Schedule) -> int:
    """The workspace of one CTA: its partial sums, and then a flag for each warp."""
    return 4 * schedule.tile_m * schedule.tile_n + 128
