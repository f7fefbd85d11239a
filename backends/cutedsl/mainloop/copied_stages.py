"""Fills the stages of the operand pipeline with `cp.async`, where the consumers' threads read them.

Each thread waits for its own copies and then arrives. `cp.async.mbarrier.arrive` would spare it the wait, but
racecheck reports hazards in pipelines that use it, and those would hide any real race.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..core import ptx
from ..core.dsl import State, Value, as_value, either, loop, repeat, when
from ..core.pipeline import Pipeline, PipelineState


def either_state(condition: Value, chosen: PipelineState, other: PipelineState) -> PipelineState:
    return PipelineState(*(condition.select(*each) for each in zip(chosen, other, strict=True)))


def fill_stages(
    pipeline: Pipeline, k_tiles: Value, state: PipelineState, copy: Callable[[Value, PipelineState], None]
) -> PipelineState:
    """Each calling thread starts its `copy` for every k-tile, and arrives for it half a pipeline later.

    The consumers release a stage only once the next is full, so a lag over `stages - 2` would deadlock.
    """
    lag = (pipeline.stages - 1) // 2

    def arrive(_: Value, oldest: PipelineState) -> list[PipelineState]:
        ptx.fence_for_tma()  # `wgmma` reads through the same proxy as TMA
        pipeline.producer_commit(oldest, as_value(1, "i1"))
        return [pipeline.advance(oldest)]

    def fill(k_tile: Value, state: PipelineState, oldest: PipelineState) -> list[PipelineState]:
        pipeline.producer_acquire(state)
        copy(k_tile, state)
        ptx.commit_copies()
        with when(is_due := k_tile > lag - 1):
            ptx.wait_copies(lag)
            arrive(k_tile, oldest)
        return [pipeline.advance(state), either_state(is_due, pipeline.advance(oldest), oldest)]

    state, oldest = loop(0, k_tiles, 1, fill, [state, state])
    ptx.wait_all_copies()
    loop(0, k_tiles.binary("minui", lag), 1, arrive, [oldest])
    return state


class _Turn(NamedTuple):
    """A k-tile that a warp fills, and the producer's state there."""

    k_tile: Value
    state: PipelineState


def fill_in_turns(
    pipeline: Pipeline,
    k_tiles: Value,
    state: PipelineState,
    warp: Value,
    warps: int,
    copy: Callable[[Value, PipelineState], None],
    finish: Callable[[Value, PipelineState], None],
) -> None:
    """The stages are dealt out among `warps`, and this `warp` calls `finish` before it arrives on its own.

    If its next stage is free, it starts on that before it waits for the last one's copies.
    """
    stages, stage = pipeline.stages, as_value(state.stage)

    def turn_at(later: Value, k_tile: Value, state: PipelineState) -> _Turn:
        """That of the stage `later`, or of the warp's first where there is no such stage."""
        wraps = later > stages - 1
        distance = wraps.select(warp + stages, later) - state.stage
        own = PipelineState(wraps.select(warp, later), as_value(state.phase) ^ wraps.to("i32"))
        return _Turn(k_tile + distance, own)

    def after(turn: _Turn, moves: Value) -> _Turn:
        following = turn_at(as_value(turn.state.stage) + warps, *turn)
        return _Turn(moves.select(following.k_tile, turn.k_tile), either_state(moves, following[1], turn[1]))

    def start(turn: _Turn) -> None:
        pipeline.producer_acquire(turn.state)
        copy(*turn)
        ptx.commit_copies()

    def end(turn: _Turn, flying: Value) -> None:
        finish(*turn)
        either(flying > 1, lambda: ptx.wait_copies(1), lambda: ptx.wait_copies(0))
        pipeline.producer_commit(turn.state, as_value(1, "i1"))

    def step(newest: _Turn, oldest: _Turn, flying: Value) -> tuple[Value, State]:
        is_free = ptx.count_lanes(pipeline.is_empty(newest.state)).equals(ptx.WARP_THREADS)
        has_two = (warp + warps < stages) & flying.equals(1)
        starts = (newest.k_tile < k_tiles) & (flying.equals(0) | has_two & is_free)
        either(starts, lambda: start(newest), lambda: end(oldest, flying))
        oldest = after(oldest, starts ^ 1)
        return oldest.k_tile < k_tiles, [after(newest, starts), oldest, flying + starts.select(1, -1)]

    first = turn_at(stage + (warp + warps - stage % warps) % warps, as_value(0), state)
    with when((warp < stages) & (first.k_tile < k_tiles)):
        repeat(step, [first, first, as_value(0)])
