"""Which tiles a GEMM has, in what order, and which range of K each one covers.

A grid numbers the work by clusters: one work index gives each CTA of a cluster its `WorkTile`. The tile
scheduler then decides which cluster takes which index.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...schedule import Schedule
from ..core import ptx
from ..core.dsl import Value, as_value, constant
from ..core.graph import Coordinates, KernelGraph
from ..core.groups import Groups

_PAST_EVERY_GROUP = 2**31 - 1


class Sharing(NamedTuple):
    """A work tile's place among those that stream-K makes of one output tile."""

    finishes: Value  # whether it has the last k-tiles, and so runs the epilogue
    senders: Value  # if it finishes, how many clusters have the earlier k-tiles
    number: Value  # among its cluster's work tiles


@dataclass(frozen=True)
class WorkTile:
    """One CTA's output tile, over `k_tiles` k-tiles from `k_offset` on. That need not be all of K."""

    index: Value
    origin: Coordinates
    extents: Coordinates  # what lies past them does not count
    k_offset: Value
    k_tiles: Value
    k_group_start: Value | None = None  # with groups along K, the first k that counts

    # The tile scheduler fills in the rest.
    previous_index: Value | None = None  # of the cluster's work before this, and negative for its first
    sharing: Sharing | None = None
    release: Callable[[], None] = lambda: None
    """Lets the scheduler fetch further work. Each warp that is given the tile calls it once."""


class ClusterRank(NamedTuple):
    """A CTA's place in its cluster. A cluster spans M and N, or else it splits K."""

    m: Value
    n: Value
    k: Value


def _ceil_div(value: Value, divisor: int) -> Value:
    return (value + (divisor - 1)) // divisor


def k_tiles_in(depth: Value, tile_k: int) -> Value:
    return _ceil_div(depth, tile_k).binary("maxui", 1)


class TileGrid:
    """The tiles of a dense GEMM. Each covers all of K, or with `split_k` an equal share.

    `tile_n` is the width of one accumulator. `tiles_m` and `tiles_n` count clusters, and an axis that is
    `covered` has exactly one. The work indices run up to `size`.
    """

    uniform = True
    """Whether all work tiles have as many k-tiles, and a single thread can find them without its warp."""

    def __init__(
        self, graph: KernelGraph, schedule: Schedule, tile_n: int, tile_k: int, covered: Container[str]
    ) -> None:
        self.graph, self.tile_n, self.tile_k = graph, tile_n, tile_k
        self.schedule = s = schedule
        self.extents = extents = {name: extent.to("i32") for name, extent in graph.extents.items()}
        if graph.addends:  # `terms.py` explains this K
            depths = (as_value(term.depth).to("i32") for term in graph.terms)
            extents["k"] = sum((k_tiles_in(depth, tile_k) for depth in depths), as_value(0)) * tile_k
        # With K = 0 the one k-tile loads from past the end of the operands, where TMA gives zeros.
        self.k_tiles = k_tiles_in(extents["k"], tile_k * s.split_k)
        self.k_offset = extents["k"].equals(0).select(tile_k, 0)
        self.tiles_m, self.tiles_n = (
            constant(1, "i32") if name in covered else _ceil_div(extents[name], span)
            for name, span in (("m", s.tile_m * s.cluster_m), ("n", tile_n * s.cluster_n))
        )
        asked = graph.parameters.raster_swizzle
        widest = self.tiles_m if s.raster_order == "rows" else self.tiles_n
        self.raster_swizzle = (asked > 0).select(asked, s.raster_swizzle).binary("minui", widest).to("i32")
        self.size = self.tiles_m * self.tiles_n * extents.get("b", 1)

        cta = ptx.special("ctaid.x")
        self.cluster_index, self.clusters = cta // s.cluster, ptx.special("nctaid.x") // s.cluster
        if graph.clusters:
            self.cluster_index, self.clusters = graph.clusters
        self.rank = ClusterRank(cta % s.cluster_m, cta // s.cluster_m % s.cluster_n, cta % s.split_k)
        if s.split_k > 1:
            self.k_offset += self.rank.k * self.k_tiles * tile_k

    def begin(self) -> None:
        """Reads what the grid needs from memory, once the stream's previous kernel has ended."""

    def k_tiles_of(self, index: Value) -> Value:
        return self.work_tile(index).k_tiles

    def work_tile(self, index: Value) -> WorkTile:
        batch = index // (self.tiles_m * self.tiles_n) if "b" in self.extents else constant(0, "i32")
        origin = self._rasterise(index - batch * self.tiles_m * self.tiles_n, self.tiles_m)
        return WorkTile(index, {"b": batch, **origin}, self.graph.extents, self.k_offset, self.k_tiles)

    def _rasterise(self, index: Value, tiles_m: Value) -> dict[str, Value]:
        """This CTA's tile in a matrix that is `tiles_m` clusters high.

        The matrix is cut into bands, `raster_swizzle` clusters broad. Indices run across a band and then
        along it, and every other band runs backwards, so that operands stay in L2. For 4 by 3 clusters,
        with the raster order "rows" and a swizzle of 2:

             0   2   4
             1   3   5
            10   8   6
            11   9   7
        """
        s, swizzle = self.schedule, self.raster_swizzle
        bands_of_rows = s.raster_order == "rows"
        total_breadth, length = (tiles_m, self.tiles_n) if bands_of_rows else (self.tiles_n, tiles_m)
        band = index // (length * swizzle)
        within = index - band * length * swizzle
        breadth = (total_breadth - band * swizzle).binary("minui", swizzle)  # the last band may be narrower
        along = within // breadth
        across = band * swizzle + within - along * breadth
        along = (band & 1).equals(0).select(along, length - 1 - along)
        row, column = (across, along) if bands_of_rows else (along, across)
        row, column = row * s.cluster_m + self.rank.m, column * s.cluster_n + self.rank.n
        return {"m": row * s.tile_m, "n": column * self.tile_n, "tm": row, "tn": column}

    def _groups(self, axis: str, span: int | None) -> Groups:
        assert self.graph.ends is not None
        ends, count = self.graph.ends
        return Groups(ends, as_value(count).to("i32"), self.extents[axis], span)


class MGroupedGrid(TileGrid):
    """Each group of rows has tiles of its own. So have the rows past the last group, unless they are skipped.

    Those take one k-tile from past the end of K, which leaves zeros in their accumulators.
    """

    uniform = False

    def begin(self) -> None:
        self.cluster_rows = self.schedule.tile_m * self.schedule.cluster_m
        self.groups = self._groups("m", self.cluster_rows)
        rest = self.groups.find(as_value(_PAST_EVERY_GROUP))
        self.grouped_size = rest.before * self.tiles_n
        self.size = self.grouped_size
        if not self.graph.skips_ungrouped_rows:
            self.size += _ceil_div(rest.end - rest.start, self.cluster_rows) * self.tiles_n

    def k_tiles_of(self, index: Value) -> Value:
        return (index < self.grouped_size).select(self.k_tiles, 1)

    def work_tile(self, index: Value) -> WorkTile:
        group = self.groups.find(index // self.tiles_n)
        tiles_m = _ceil_div(group.end - group.start, self.cluster_rows)
        origin = self._rasterise(index - group.before * self.tiles_n, tiles_m)
        number = group.number.binary("minsi", self.groups.count - 1).binary("maxsi", 0)
        origin |= {"b": constant(0, "i32"), "g": number, "m": origin["m"] + group.start}
        past_k = self.k_tiles * (self.tile_k * self.schedule.split_k)
        k_offset = (index < self.grouped_size).select(self.k_offset, past_k)
        return WorkTile(index, origin, {**self.extents, "m": group.end}, k_offset, self.k_tiles_of(index))


class KGroupedGrid(TileGrid):
    """Each batch covers its own group of K.

    Its first k-tile starts at a multiple of `k_alignment`, so the first and the last may hold terms of the
    neighbouring groups. The mainloop leaves those out.
    """

    uniform = False

    def __init__(
        self,
        graph: KernelGraph,
        schedule: Schedule,
        tile_n: int,
        tile_k: int,
        covered: Container[str],
        k_alignment: int,
    ) -> None:
        super().__init__(graph, schedule, tile_n, tile_k, covered)
        self.k_alignment = k_alignment

    def work_tile(self, index: Value) -> WorkTile:
        work = super().work_tile(index)
        _, start, end, _ = self._groups("k", None).find(work.origin["b"])
        k_offset = start // self.k_alignment * self.k_alignment
        k_tiles = k_tiles_in(end - k_offset, self.tile_k)
        extents = {**self.extents, "k": (start < end).select(end, 0)}
        return replace(work, extents=extents, k_offset=k_offset, k_tiles=k_tiles, k_group_start=start)
