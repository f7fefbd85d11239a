"""Fills the stages of the operand pipeline with `cp.async`, where the consumers' threads read them.

Each thread waits for its own copies and then arrives. `cp.async.mbarrier.arrive` would spare it the wait, but
racecheck reports hazards in pipelines that use it, and those would hide any real race.
"""

from collections.abc import Callable

from ..core import ptx
from ..core.dsl import Value, as_value, loop, when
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
