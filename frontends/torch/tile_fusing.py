"""Putting a tile kernel in place of each region that gains from one. Nothing here is timed."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from ...backends.tile_schedule import BLOCK, TileSchedule
from ...compiler import CompileError, parse, print_ir
from ...compiler.driver import lowering
from ...dialects.core.diagnostics import Position
from ...passes.schedule.mainloops import schedule_of
from . import ops, private
from .call import Kind, kind_of
from .choosing import Settings
from .devices import why_no_estimates
from .graphs import Unsupported, count, is_aligned, listed, location_of, module_of, nbytes, val
from .lowering import refuse_boundary
from .profit import Estimate, time_to_move
from .regions import is_stored, viewed
from .reporting import Decision
from .tile_regions import TileRegion, TileSearch, crosses_rows, ends_a_pass, transposes
from .translate import Tiles, Translation, as_region

_LEAST_SAVING = 10.0
"""In microseconds. A call of fgc's takes longer on the host than one of Inductor's kernels."""


def _saving(region: TileRegion) -> float:
    """Inductor reads the matrices in each of its kernels. Transposed bytes are taken to halve its speed."""
    read, size = sum(map(nbytes, region.matrices)), count(min(region.matrices))
    large = [each for each in region.outputs if count(each) == size]
    transposed = [each for each in large if any(map(transposes, region.cones[each]))]
    reduced = {crosses_rows(each) for each in region.nodes if kind_of(each) is Kind.REDUCTION}
    kernels = (True in reduced) + bool(transposed) + (False in reduced or len(transposed) < len(large))
    slowed = sum(read + nbytes(each) for each in transposed if val(each).element_size() == 1)
    written_first = sum(nbytes(each) for each in region.matrices if not is_stored(viewed(each)))
    return time_to_move((kernels - 1) * read + slowed - 2 * written_first)


def _moves_in_vectors(region: TileRegion) -> bool:
    large = (each for each in region.outputs if count(each) == count(min(region.matrices)))
    is_whole = not any(size % BLOCK for size in region.shape)
    return is_whole and all(is_aligned(val(each)) for each in (*region.matrices, *large))


@functools.lru_cache(256)
def _objection(text: str) -> str | None:
    try:
        gemms = lowering.scheduled(parse(text)).gemms
    except CompileError as fault:
        return fault.message
    is_tiled = [isinstance(schedule_of(each, "the backend"), TileSchedule) for each in gemms] == [True]
    return None if is_tiled else "it would not be one tile kernel"


def _translated(region: TileRegion) -> Translation:
    """Raises Unsupported."""
    numbers = {node: number for number, node in enumerate(region.nodes)}
    tiles = Tiles(region.matrices, region.columns)
    translation = as_region(region.nodes, region.outputs, lambda n: Position("", numbers[n], 1), tiles=tiles)
    refuse_boundary(translation, region.nodes)
    if reason := _objection(print_ir(translation.module)):
        raise Unsupported(reason)
    return translation


def _decision(label: str, seed: Node, region: TileRegion, reason: str) -> Decision:
    return Decision(
        label,
        module_of(seed),
        location_of(seed),
        region.shape,
        f"a pass with no matmul: {reason}",
        products=0,
    )


def _fuse_around(
    seed: Node, barriers: list[Node], label: str, settings: Settings
) -> tuple[Decision, list[Node]] | None:
    """The decision and the nodes that it is about, unless there is nothing to gain."""
    banned, left = set[Node](), None
    while region := TileSearch(seed, banned, barriers).region():
        saving = _saving(region)
        if saving <= 0 or not (settings.any_size or (saving > _LEAST_SAVING and _moves_in_vectors(region))):
            break
        try:
            translation = _translated(region)
            work = listed(each for each in region.nodes if kind_of(each) is not Kind.VIEW)
            decision = _decision(label, seed, region, f"{work}; it should save {Estimate(saving)}")
            encoded = ops.encode(translation, replace(settings.options, tune=False))
            ops.replace(region.nodes, region.outputs, translation, encoded, anchor=region.outputs[0])
            return replace(decision, program=print_ir(translation.module)), region.nodes
        except Unsupported as fault:
            left = left or (_decision(label, seed, region, str(fault)), region.nodes)
            if fault.node is None or fault.node in banned:
                break
            banned.add(fault.node)
    return left


def fuse_tiles(graph: Graph, label: str, settings: Settings) -> Iterator[Decision]:
    """After the matmuls have taken their epilogues. Long reductions go last, once their users have gone."""
    barriers, done = list(filter(private.mutates, graph.nodes)), set[Node]()
    for seed in sorted(filter(crosses_rows, graph.nodes), key=ends_a_pass):
        if seed in done or not (settings.interpreter or not why_no_estimates(val(seed).device)):
            continue
        if found := _fuse_around(seed, barriers, label, settings):
            done.update(found[1])
            yield found[0]
