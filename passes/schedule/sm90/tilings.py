"""The tilings that fgc's SM90 mainloop allows, and why it refuses the others."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....backends.prologue import CooperativeSchedule, HelpedSchedule, InterleavedSchedule
from ....backends.schedule import Schedule
from ....dialects import tile
from ....dialects.core.types import Element, type_of
from ....dialects.tile.attributes import SCHEDULE_CHOICES
from ..mainloop import Tilings
from ..tiling import Needs

WIDEST = {
    (128, True): 208,
    (128, False): 256,
    (256, False): 208,
    (192, True): 128,
    (192, False): 192,
    (64, True): 256,
    (64, False): 256,
}
"""For each (tile_m, pingpong), the largest tile_n whose accumulator fits the registers."""
_TALLEST_SWAPPED = {128: 256, 192: 192}
"""For each tile_n of a swapped tile with a warpgroup to every 64 columns, the largest tile_m."""
_PAIRED = (128, 256)
"""The tallest swapped tile with two computed Bs, and its width. A warpgroup has 64 columns of each."""
ROW_CLUSTERS = (1, 2, 4, 8)
_TILE_FIELDS = ("tile_m", "tile_n", "pingpong", "swap")
_PIPELINE_FIELDS = ("input_stages", "output_stages", "raster_swizzle")
"""Fields that have no bearing on whether a tiling is legal."""


class Traits(NamedTuple):
    """What matters about a GEMM's matmuls."""

    grouped: bool
    scaled: bool
    f32_scales: bool
    copied: tuple[bool, ...]  # whether the producer's threads move A, and B, in place of TMA

    @staticmethod
    def of(gemm: tile.GemmOp) -> "Traits":
        elements = {type_of(each).element for term in gemm.all(tile.TermOp) for each in term.scales}
        copied = tuple(
            gathers or bool(gemm.matmul.prologue(side)) for side, gathers in enumerate(gemm.gathers)
        )
        return Traits(gemm.matmul.ends is not None, bool(elements), elements == {Element.f32}, copied)


def schedule_with(fields: Mapping[str, Any], needs: Needs) -> Schedule:
    """Where B has a prologue, several warpgroups share a tile's columns, or else its K."""
    s = Schedule(**fields)
    widths = {1: _TALLEST_SWAPPED, 2: _PAIRED[1:]}.get(needs.accumulators, ())
    if not (needs.prologue and s.swap) or s.pingpong:
        return s
    if s.tile_n in widths:
        return CooperativeSchedule(**fields)
    is_narrow = s.tile_n == 64 * needs.accumulators and needs.accumulators <= 2
    if is_narrow and not s.transposes_in_registers:
        return HelpedSchedule(**fields)
    return InterleavedSchedule(**fields) if needs.accumulators == 2 and s.tile_n in _TALLEST_SWAPPED else s


@functools.lru_cache(maxsize=64)
def tilings(needs: Needs, traits: Traits, pins: frozenset[tuple[str, Any]], sizes_known: bool) -> Tilings:
    """Stream-K takes workspace and makes the bits depend on M, so it is offered only for known sizes."""
    pinned = {name: value for name, value in pins if name not in _PIPELINE_FIELDS}
    legal, objections = list[Schedule](), list[str]()
    for fields in _combinations({name: SCHEDULE_CHOICES[name] for name in _TILE_FIELDS}, pinned):
        if (
            fields["swap"]
            and fields["tile_m"] in (128, 192, 256)
            and "swap" not in pinned
            and not needs.prologue
        ):
            continue  # the unswapped tile has a cheaper epilogue
        if reason := _tile_objection(schedule_with(fields, needs), needs, traits):
            objections.append(reason)
            continue
        for schedule in _arrangements(fields, needs, traits, sizes_known):
            if reason := objection(schedule, needs, traits):
                objections.append(reason)
            else:
                legal.append(schedule)
    # Large clusters leave some SMs idle, so they pay only at sizes that do not fill the GPU anyway.
    legal = [
        each for each in legal if not _multicasts_widely(each, needs) or (sizes_known and not each.stream_k)
    ] or legal
    return Tilings(tuple(legal), tuple(dict.fromkeys(objections)))


def _multicasts_widely(s: Schedule, needs: Needs) -> bool:
    return s.multicast_ctas > 2 and needs.axes[1].covers is None


def _combinations(choices: Mapping[str, Sequence[Any]], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    free = {name: values for name, values in choices.items() if name not in given}
    return ({**given, **dict(zip(free, values, strict=True))} for values in itertools.product(*free.values()))


def _arrangements(
    given: Mapping[str, Any], needs: Needs, traits: Traits, sizes_known: bool
) -> Iterator[Schedule]:
    """The ways to run a tile. One that is always refused comes only if pinned, for the message's sake."""
    a_sharers, b_sharers = ((1,) if copied else (1, 2) for copied in traits.copied)  # only TMA multicasts
    a_sharers += (4,) * (sizes_known and not traits.grouped and not any(traits.copied))
    stages_scales = traits.f32_scales and not any(traits.copied)
    choices = {
        "cluster_m": b_sharers,
        "cluster_n": a_sharers if needs.axes[1].covers is None else ROW_CLUSTERS,
        "split_k": SCHEDULE_CHOICES["split_k"],
        "stream_k": (False, True) if sizes_known and not traits.grouped else (False,),
        # Pinned stages may leave no room for the scales.
        "staged_scales": (True, False)[: 1 + ("stages" in given)] if stages_scales else (False,),
    }
    for fields in _combinations(choices, given):
        shares_k = fields["cluster_m"] * fields["cluster_n"] > 1 or fields["stream_k"]
        if not (fields["split_k"] > 1 and shares_k and "split_k" not in given):
            yield schedule_with(fields, needs)


def _tile_objection(s: Schedule, needs: Needs, traits: Traits) -> str | None:
    if needs.prologue and s.swap != bool(needs.prologue.side):
        return "`wgmma` takes only its A from registers, so a prologue needs swap for B, and none for A"
    if not s.swap:
        if s.tile_m % 64:
            return "tile_m is a multiple of 64 unless the operands are swapped"
        fits = s.tile_n <= WIDEST.get((s.tile_m, s.pingpong), 0)
    elif 64 % s.tile_m and s.tile_m < 64 and not needs.prologue:  # which gains from more warpgroups
        return "tile_m is 16, 32, or 64 or more where the operands are swapped"
    elif isinstance(s, InterleavedSchedule):
        if s.tile_m % s.transposed_rows:
            return f"tile_m is a multiple of {s.transposed_rows} where two computed Bs are interleaved"
        fits = s.tile_m <= _TALLEST_SWAPPED[s.tile_n]
    elif s.transposes_in_registers and needs.prologue and needs.accumulators == 2 and not s.pingpong:
        if s.tile_n != _PAIRED[1]:
            return "tile_n is 128, 192 or 256 where two Bs have prologues and tile_m is 48 or over 64"
        fits = s.tile_m <= _PAIRED[0]
    elif s.transposes_in_registers:
        if s.pingpong or needs.accumulators > 1 or traits.scaled:
            return "tile_m is at most 64 where the operands are swapped, with ping-pong, parts or scales"
        if s.tile_n not in _TALLEST_SWAPPED:
            return "tile_n is 128 or 192 where the operands are swapped and tile_m is over 64"
        fits = s.tile_m <= _TALLEST_SWAPPED[s.tile_n]
    else:
        unit = 64 * (needs.accumulators if traits.scaled or needs.prologue else 1)
        return (
            f"tile_n must be a multiple of {unit} where the operands are swapped" if s.tile_n % unit else None
        )
    return None if fits else "the accumulator does not fit the registers"


def objection(s: Schedule, needs: Needs, traits: Traits) -> str | None:
    if reason := _tile_objection(s, needs, traits):
        return reason
    if s.tile_m % (8 * s.cluster_n):
        return "each CTA of a cluster loads a multiple of 8 rows"
    if s.cluster > 8:
        return "a cluster has at most 8 CTAs"
    if s.split_k > 1 and traits.grouped and not needs.prologue:
        return "a grouped GEMM cannot split K unless an operand has a prologue"
    if s.split_k > 1 and s.multicast_ctas > 1:
        return "the cluster that splits K has one CTA along M and along N"
    if s.stream_k and (traits.grouped or s.split_k > 1 or s.dynamic):
        return "stream_k does not go with groups, split_k or dynamic"
    if s.staged_scales and not traits.f32_scales:
        return "staged_scales needs block scales of f32"
    if any(traits.copied) and (s.dynamic or s.staged_scales):
        return "a gathered or computed operand leaves no producer warp for dynamic or staged_scales"
    if needs.prologue and needs.prologue.sums and (s.split_k > 1 or s.stream_k):
        return "a prologue's sums need all of K, so they do not go with split_k or stream_k"
    if reason := needs.objection(s):
        return reason
    fits = s.tile_n // needs.accumulators // s.warps_across % s.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"
