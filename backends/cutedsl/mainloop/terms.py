"""Sums of GEMMs, whose terms share one accumulator.

The tile scheduler sees one long K, in which each term has a whole number of k-tiles, and at least one.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..core.dsl import Value, as_value
from ..core.graph import Term
from .tile_grids import WorkTile, k_tiles_in


def term_tiles(work: WorkTile, terms: Sequence[Term], tile_k: int) -> list[WorkTile]:
    """Each term's share of a work tile, which may be no k-tiles. The last has whatever lies past the end."""
    if len(terms) == 1:
        return [work]
    first, left = work.k_offset // tile_k, work.k_tiles  # counted from the start of the term
    shares = []
    for term in terms:
        depth = as_value(term.depth).to("i32")
        own = k_tiles_in(depth, tile_k)
        count = left if term is terms[-1] else (own - first).binary("maxsi", 0).binary("minsi", left)
        # With K = 0 the one k-tile loads from past the end of the operands, where TMA gives zeros.
        k_offset = (first + depth.equals(0).to("i32")) * tile_k
        shares.append(replace(work, extents={**work.extents, "k": depth}, k_offset=k_offset, k_tiles=count))
        first, left = (first - own).binary("maxsi", 0), left - count
    return shares


def with_shares(work: WorkTile, terms: Sequence[Term], tile_k: int) -> list[tuple[Term, WorkTile]]:
    return list(zip(terms, term_tiles(work, terms, tile_k), strict=True))


def scaled(accumulators: Sequence[Value], factor: Value) -> list[Value]:
    return [each * factor for each in accumulators]
