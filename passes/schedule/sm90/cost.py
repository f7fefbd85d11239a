"""Estimates of a GEMM's time on the SM90 mainloops, in cycles of an H100.

Four things bound the time: the slowest CTA's chain of tiles, the card's power, memory, and L2.
`benchmarks/refit.py` fits the weights to timings, and `benchmarks/model_check.py` checks the choices.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....backends import stream_k
from ....backends.formula import Ops
from ....backends.prologue import Prologue
from ....backends.schedule import K_BYTES, Schedule
from ..built_tiles import BuiltTiles
from ..estimate import Estimate, blend
from ..machine import H100
from ..mainloop import RASTER_ROWS
from ..problem import Problem, Shape


@dataclass(frozen=True)
class Weights:
    """In cycles, unless a comment says otherwise. A step is one `wgmma`'s 32 bytes of K."""

    # A step of the mainloop, if its operands come in time
    shared_memory_read: float = 0.525  # for 128 bytes
    least_step: float = 34.2
    least_swapped_step: float = 28
    single_chain_factor: float = 0.969  # for a tile of 64 rows, whose MMAs form one dependent chain
    single_chain_multicast_factor: float = 1.19  # where B is multicast to such a tile
    wide_single_chain_factor: float = 1.15  # in ping-pong, where only CTAs in step keep L2 ahead of it
    gathering_pingpong_factor: float = 1.055  # the producer's warps then share issue slots with an epilogue
    shallow_pipeline_share: float = 0.104  # with three stages; each further one leaves a third of it
    multicast_step: float = 3.77
    large_multicast_step: float = 6.4  # where over two CTAs multicast
    # Loading a step's operands
    loaded_row: float = 0.24  # for each row that the CTA loads itself
    multicast_row: float = 0.0723  # more for each of those that it multicasts
    stored_row: float = 0.3  # for each row that arrives in its shared memory
    zero_filled_row: float = 0.161  # for each row past an operand's end
    latency: float = 2200  # of a stage, which the others in flight hide
    straggler_power: float = 0.0723  # of the waves, by which an edge tile's delay is averaged out
    # Promoting fp8 partial sums
    promotion_drain: float = 101
    promotion_add: float = 0.132  # for each register
    promotion_spare_registers: float = 79.4
    promotion_spill: float = 0.504  # for each register
    unstaged_scale: float = 2.44  # for each scale that a thread reads from global memory
    column_scale: float = 0.479  # for each register, where every column has its own scale
    column_scale_factor: float = 1.06  # on such a step
    column_scale_step: float = 60
    lone_piece_factor: float = 1.12  # on a step with block scales, where a k-tile is a single piece
    scaled_stream_k_factor: float = 1.04  # on a step with block scales
    # A step with a prologue, and what such a kernel's start takes more
    prologue_row: float = 0.452  # for each row of the computed operand
    lone_prologue_row: float = 0.513  # where one warpgroup computes them all
    prologue_tensor_share: float = 0.458
    prologue_stage: float = 293  # shared by a stage's steps
    third_warpgroup_row_factor: float = 0.625  # on computing the rows
    third_warpgroup_factor: float = 1.47  # on the rest of a step
    prologue_split_k_start: float = 896
    prologue_stream_k_start: float = 176
    prologue_pingpong_start: float = 2810
    prologue_stream_k_factor: float = 1.08  # on a step, with at least 128 accumulator registers
    # Energy, as the cycles that it takes at the power limit
    tensor_core_energy: float = 0.0113
    fetch_energy: float = 0.123
    shared_memory_energy: float = 0.54
    pingpong_energy_factor: float = 0.836
    epilogue_energy: float = 2.14
    memory_energy: float = 0.0183
    throttling_onset: float = 122000  # a kernel this short is slowed by half as much
    # L2, with factors on the bytes of the operands' rows
    l2_bytes: float = 3.7e07  # what it holds of the operands
    l2_bytes_per_cycle: float = 8140
    zero_filled_l2_factor: float = 6.91
    shared_b_gain: float = 0.743  # without clusters, CTAs that load the same lines of B cost L2 less
    few_rows_l2_factor: float = 0.944  # where few tiles share B, they wait for its lines to come from memory
    multicast_l2_factor: float = 0.813  # on the rows that are multicast
    l2_output_factor: float = 1.29
    # Memory
    memory_factor: float = 1.02
    odd_width_memory_factor: float = 1.03  # for the epilogue's inputs, unless 64 divides a tile's columns
    epilogue_input_factor: float = 1.19  # on the epilogue's bytes, where it reads some of them
    missed_share: float = 2.59  # of the operands that outgrow L2
    drift_share: float = 0.244  # of all loads, which miss L2 once the CTAs have drifted apart along K
    drift_bytes: float = 45800  # of K, at which half of that is reached
    drift_waves: float = 48.4  # likewise
    pingpong_drift_factor: float = 1.49
    # The epilogue
    spare_registers: float = 31.9
    reduction_registers: float = 8.25
    gather_registers: float = 48
    evt_stream_registers: float = 18  # EVT moves tensors through registers
    evt_instruction_factor: float = 1.5
    subtile_instructions: float = 48.1  # for each input or output
    spill_instructions: float = 26.7
    epilogue_start: float = 917
    epilogue_bytes_per_cycle: float = 48.8
    input_latency: float = 1040
    single_stage_input_latency: float = 1600
    pingpong_issue: float = 3.5  # for each instruction, beside the other warpgroup's mainloop
    pingpong_interference: float = 0.00947
    last_epilogue_share: float = 1.39
    pingpong_last_epilogue_share: float = 0.74
    transpose: float = 373
    # Starting a kernel, and its waves
    start: float = 2550
    pingpong_start: float = 936
    cluster_start: float = 352
    large_cluster_start: float = 200  # more, where over two CTAs multicast
    grouped_tile: float = 447  # to find a tile's group
    partial_wave_share: float = 0.329  # of a mainloop, for which a thin last wave leaves the memory idle
    partial_wave_l2_share: float = 0.253  # likewise for L2
    # Split-K and stream-K
    split_k_start: float = 251
    split_k_hop: float = 390
    stream_k_start: float = 874
    partial_sums_latency: float = 537
    partial_sums_hop: float = 430
    partial_sums_bytes_per_cycle: float = 60.1
    sending_share: float = 2.24  # what sending a tile's partial sums takes, over receiving them
    # The powers of the norms that blend the bounds
    step_norm: float = 3.6
    chain_and_power_norm: float = 2
    bounds_norm: float = 4.22


WEIGHTS = Weights()
_WIDE_CHAIN = 192
_FEWEST_SHARING = 8
"""With fewer columns to a scale, a thread reads one for each column."""
_TIMED_PROLOGUE_SLOTS = 6
"""Prologues of up to so many ops an element take about as long as int4, on which the weights were timed."""


def _excess_registers(problem: Problem, s: Schedule, w: Weights) -> float:
    """Those that the epilogue would spill."""
    width = s.tile_n // problem.accumulators
    per_value = (
        s.accumulator_registers / problem.accumulators * min((problem.held_columns or width) / width, 1)
    )
    held = max(problem.held - problem.accumulators, 0) * per_value
    extra = held + w.reduction_registers * bool(problem.held) + w.gather_registers * problem.gathers
    extra += w.evt_stream_registers * problem.streams * problem.evt
    return s.accumulator_registers + extra + w.spare_registers - s.budget(problem.grouped)[1]


def _scale_run(problem: Problem, s: Schedule) -> int:
    """The columns of a tile that share a scale. With no scales, all do."""
    return math.gcd(problem.scale_run, s.tile_n // problem.accumulators)


def _promoted_step(problem: Problem, s: Schedule, pieces: int, w: Weights) -> tuple[float, float]:
    """The cycles of a step whose warpgroup waits for each piece and adds it, and those that spills add."""
    tensor, registers = s.tile_m * s.tile_n / 128, s.accumulator_registers
    waits = w.promotion_drain * pieces * registers / (s.mma_shape[1] / 2) + w.promotion_add * registers
    apart = registers if problem.promotion == "whole" else s.promoted_columns / 2
    run = _scale_run(problem, s)
    own_rows = s.tile_m / 4 if s.swap else 4 * registers / s.tile_n
    scales = s.tile_n / run + own_rows if problem.scale_run else 0
    by_column = run < _FEWEST_SHARING
    waits += w.column_scale * registers * by_column + w.unstaged_scale * scales * (not s.staged_scales)
    scales = own_rows if by_column and s.staged_scales else scales
    spilled = max(registers + apart + w.promotion_spare_registers + 4 * scales - s.registers[1], 0)
    return tensor / s.tile_warpgroups + waits / 4, w.promotion_spill * spilled


def _scaled_step(problem: Problem, s: Schedule, busy: float, w: Weights) -> float:
    """f32 arithmetic is slow beside another warpgroup's `wgmma`, so large tiles hide it best."""
    if _scale_run(problem, s) < _FEWEST_SHARING:
        busy = w.column_scale_factor * busy + w.column_scale_step
    elif s.accumulator_registers == s.promoted_columns // 2 and s.tile_warpgroups == 2:
        busy *= w.lone_piece_factor
    return busy * w.scaled_stream_k_factor**s.stream_k


def _prologue_step(prologue: Prologue, s: Schedule, w: Weights) -> float:
    """Timings show that the tensor cores hardly overlap with the work on their operand."""
    per_row = w.prologue_row if s.tile_warpgroups + s.helpers > 1 else w.lone_prologue_row
    computing = s.mma_shape[0] * per_row * max(prologue.issue_slots / _TIMED_PROLOGUE_SLOTS, 1)
    stage = w.prologue_stage * 16 / prologue.stage(s).tile_k
    rest = w.prologue_tensor_share * s.tile_m * s.tile_n / 128 + stage
    if s.tile_warpgroups > 2:
        computing, rest = computing * w.third_warpgroup_row_factor, rest * w.third_warpgroup_factor
    return (computing + rest) * w.prologue_stream_k_factor ** (s.stream_k and s.accumulator_registers >= 128)


def _step(problem: Problem, s: Schedule, w: Weights) -> tuple[float, float]:
    """A step's cycles if the operands come in time, and its energy."""
    rows, columns = s.mma_shape
    tensor = s.tile_m * s.tile_n / 128
    pieces = columns // s.promoted_columns if problem.promotion == "pieces" else 1
    shared = (rows / 64 * (64 + columns) + rows + columns) / 4 + rows * (pieces - 1) / 4
    busy = max(tensor, w.shared_memory_read * shared, w.least_swapped_step if s.swap else w.least_step)
    if problem.promotion:
        promoted, spills = _promoted_step(problem, s, pieces, w)
        busy = max(busy, promoted) + spills
    is_scaled = problem.promotion == "pieces" and problem.scale_run and not s.swap
    scaling = _scaled_step(problem, s, busy, w) / busy if is_scaled else 1
    busy *= scaling
    if problem.prologue:
        busy = max(busy, _prologue_step(problem.prologue, s, w))
    if rows == 64 and not s.swap:
        busy *= w.single_chain_factor * w.single_chain_multicast_factor ** (s.cluster_m > 1)
        busy *= w.wide_single_chain_factor ** (s.pingpong and columns > _WIDE_CHAIN)
    busy *= 1 + w.shallow_pipeline_share * 3.0 ** (3 - s.stages)
    energy = (
        w.tensor_core_energy * tensor
        + w.fetch_energy * _fetched(problem, s)
        + w.shared_memory_energy * shared
    )
    a, b = problem.operand_shares
    steps_in_stage = problem.prologue.stage(s).tile_k / 16 if problem.prologue else 4
    cycles = max(busy, w.stored_row * (a * s.tile_m + b * s.tile_n), w.latency / steps_in_stage / s.stages)
    return cycles, energy * scaling * (w.pingpong_energy_factor if s.pingpong else 1)


def _fetched(problem: Problem, s: Schedule) -> float:
    """The rows of a stage that a CTA loads itself."""
    a, b = problem.operand_shares
    return a * s.tile_m / s.cluster_n + b * s.tile_n / s.cluster_m


def _requests(problem: Problem, s: Schedule, k_major: tuple[bool, ...]) -> tuple[float, float]:
    """The lines of A and B that a CTA asks for in a stage. Those of narrow MN-major strips are more."""
    sides = zip((s.tile_m, s.tile_n // problem.accumulators), k_major, problem.operand_shares, strict=True)
    a, b = (share if contiguous else 64 / math.gcd(rows, 64) for rows, contiguous, share in sides)
    return a * s.tile_m / s.cluster_n, b * s.tile_n / s.cluster_m


def _epilogue(problem: Problem, s: Schedule, w: Weights) -> tuple[float, float]:
    """For one tile: a thread's instructions, and the cycles from the mainloop's end to the last store."""
    width, points = s.tile_n // problem.accumulators, s.accumulator_registers / problem.accumulators
    subtiles = points * 2 / s.epilogue_n
    spills = w.spill_instructions * max(_excess_registers(problem, s, w), 0) ** 1.5
    work = points * problem.issue_slots * (w.evt_instruction_factor if problem.evt else 1)
    work += w.subtile_instructions * problem.transfers * subtiles + spills
    memory = s.tile_m * width * problem.bytes_moved / w.epilogue_bytes_per_cycle
    latency = w.input_latency if s.input_stages > 1 else w.single_stage_input_latency
    waits = problem.tile_loads * subtiles * latency / s.input_stages
    issuing = work * (w.pingpong_issue if s.pingpong else 1 + s.tile_warpgroups)
    hops = math.ceil((s.split_k - 1) / max(s.fan_in, 1)) * w.split_k_hop * (1 + s.tile_m * s.tile_n / 8192)
    return work, w.epilogue_start + max(issuing, memory, waits) + hops + w.transpose * s.swap


class Rates(NamedTuple):
    """What follows from the schedule alone. Times are in cycles."""

    # The tiling
    tile_m: float
    cluster_m: float
    cluster_n: float
    cluster: float  # its CTAs
    clusters: float  # those that run at once
    span_m: float  # a cluster's rows
    span_n: float
    accumulators: float  # as they weigh on B's bytes
    split_k: float
    stream_k: float
    pingpong: float
    # A stage's loads
    fetched: float  # see `_fetched`
    loading: float  # a step's share of their time
    a_requests: float  # as they weigh on L2
    b_requests: float
    unclustered: float
    box_m: float  # the rows that are loaded whole, or else not at all
    box_n: float
    shortens: float  # whether an A with fewer rows than a tile gets a shorter box
    shift: float  # how many rows past A's end the residue shift avoids
    # Memory
    wave_rows: float  # a tile's share of the rows of A and B that a wave reads
    point_bytes: float  # that the epilogue moves
    drift: float
    memory_factor: float
    # A step
    busy: float
    multicast: float
    step_energy: float
    # A tile
    epilogue: float
    epilogue_energy: float
    interference: float  # what a ping-pong epilogue takes from the other mainloop
    partial_sums: float  # receiving one cluster's, with stream-K
    # The kernel
    ends: float  # its start, and its last epilogue
    slowdown: float


def estimate(
    problem: Problem, s: Schedule, k_major: tuple[bool, ...], built: BuiltTiles, w: Weights = WEIGHTS
) -> Estimate:
    (busy, energy), (work, epilogue) = _step(problem, s, w), _epilogue(problem, s, w)
    multicasts, width = s.multicast_ctas > 1, s.tile_n // problem.accumulators
    multiprocessors = H100.multiprocessors if s.cluster <= 2 else H100.multiprocessors_in_large_clusters
    start = (
        w.start
        + w.pingpong_start * s.pingpong
        + w.cluster_start * multicasts
        + w.large_cluster_start * (s.multicast_ctas > 2)
        + w.split_k_start * (s.split_k > 1)
    )
    if problem.prologue:
        start += w.prologue_split_k_start * (s.split_k > 1) + w.prologue_stream_k_start * s.stream_k
        start += w.prologue_pingpong_start * s.pingpong
    slowdown, spills = built.slowdown(s), 0.0
    if s.pingpong and not (problem.promotion or problem.prologue or problem.gathers_operand or problem.evt):
        slowdown, spills = built.slowdown_and_spills(s)  # so a long K hides them
    epilogue += spills
    a_requests, b_requests = _requests(problem, s, k_major)
    sent = a_requests * (s.cluster_n > 1) + b_requests * (s.cluster_m > 1)
    rates = Rates(
        tile_m=s.tile_m,
        box_m=s.tile_m if k_major[0] else math.gcd(s.tile_m, 64),
        box_n=width if k_major[1] or problem.accumulators > 1 else math.gcd(width, 64),
        drift=w.drift_share * (w.pingpong_drift_factor if s.pingpong else 1),
        shortens=s.shortens_a(k_major[0], problem.grouped),
        loading=w.loaded_row * _fetched(problem, s) + w.multicast_row * sent,
        a_requests=a_requests * w.multicast_l2_factor ** (s.cluster_n > 1),
        b_requests=b_requests * w.multicast_l2_factor ** (s.cluster_m > 1),
        unclustered=s.cluster == 1,
        shift=s.tile_n * (k_major[0] and not problem.scale_run),
        wave_rows=RASTER_ROWS / H100.multiprocessors + s.tile_m * s.tile_n / RASTER_ROWS,
        cluster_m=s.cluster_m,
        span_m=s.tile_m * s.cluster_m,
        span_n=width * s.cluster_n,
        cluster=s.cluster,
        cluster_n=s.cluster_n,
        clusters=multiprocessors // s.cluster,
        split_k=s.split_k,
        stream_k=s.stream_k,
        pingpong=s.pingpong,
        accumulators=problem.accumulators * problem.operand_shares[1],
        point_bytes=problem.bytes_moved * w.epilogue_input_factor**problem.tile_loads,
        fetched=_fetched(problem, s),
        busy=busy,
        multicast=w.large_multicast_step if s.multicast_ctas > 2 else w.multicast_step * multicasts,
        step_energy=energy,
        epilogue_energy=w.epilogue_energy * work * s.tile_warpgroups / s.split_k,
        interference=w.pingpong_interference * work + spills,
        epilogue=epilogue,
        partial_sums=w.partial_sums_hop + s.tile_m * s.tile_n * 4 / w.partial_sums_bytes_per_cycle,
        ends=start
        + w.stream_k_start * s.stream_k
        + (w.pingpong_last_epilogue_share if s.pingpong else w.last_epilogue_share) * epilogue,
        memory_factor=w.memory_factor * w.odd_width_memory_factor ** (problem.tile_loads and width % 64 > 0),
        slowdown=slowdown * w.gathering_pingpong_factor ** (s.pingpong and problem.gathers_operand),
    )
    return Estimate(_model(w), rates)


@functools.lru_cache(maxsize=2)
def _model(w: Weights) -> Callable[[Rates, Shape, Ops], Any]:
    return functools.partial(_cycles, w)


def _zero_filled(r: Rates, shape: Shape, rows: Any, columns: Any, ops: Ops) -> tuple[Any, Any]:
    """The rows of a stage that lie past an operand's end: in the worst CTA, and on average over the tiles.

    TMA takes longer over these than over real ones.
    """
    past_m = ops.where(shape.groups > 0, 0, rows * r.span_m - shape.m)
    past_m = past_m - past_m // r.box_m * r.box_m
    past_m = ops.where(shape.m < r.tile_m, past_m * (1 - r.shortens), ops.maximum(past_m - r.shift, 0))
    past_n = columns * r.span_n - shape.n
    past_n = (past_n - past_n // r.box_n * r.box_n) * r.accumulators
    worst = past_m / r.cluster_n + past_n / r.cluster_m
    return worst, (past_m / rows + past_n / columns) / (r.cluster_m * r.cluster_n)


def _traffic(
    w: Weights, r: Rates, shape: Shape, loads: Any, waves: Any, zeros: Any, ops: Ops
) -> tuple[Any, Any]:
    """The cycles that memory and L2 take. `loads` are the bytes of one row, over all steps of all tiles."""
    least = shape.traffic(r.accumulators, r.point_bytes, ops)
    outputs = shape.batch * shape.m * shape.n * r.point_bytes
    operands = least - outputs
    # Operands that outgrow L2 are read again for each wave.
    missed = ops.maximum(loads * r.wave_rows - operands, 0) * operands / (operands + w.l2_bytes)
    # Over many long waves the CTAs drift apart along K, and no longer find each other's operands in L2.
    apart = shape.k_bytes**2 / (shape.k_bytes**2 + w.drift_bytes**2) * (waves - 1) / (waves + w.drift_waves)
    cached = outputs * w.l2_bytes / (outputs + w.l2_bytes)
    memory = least - cached + w.missed_share * missed + r.drift * apart * loads * r.fetched
    with_b = 1 - r.span_m / ops.maximum(shape.m / ops.maximum(shape.groups, 1), r.span_m)
    b = r.b_requests / (1 + w.shared_b_gain * r.unclustered * with_b)
    b = b * (1 + w.few_rows_l2_factor * 4 * with_b * (1 - with_b))
    rows = r.a_requests + b + w.zero_filled_l2_factor * zeros
    l2 = loads * rows + w.l2_output_factor * outputs
    return memory / H100.memory_bytes_per_cycle, l2 / w.l2_bytes_per_cycle


def _cycles(w: Weights, r: Rates, shape: Shape, ops: Ops) -> Any:
    rows, columns = shape.tile_rows(r.span_m, ops), ops.ceil(shape.n / r.span_n)
    work_tiles = shape.batch * rows * columns
    tiles, steps = work_tiles * r.cluster, 4 * ops.ceil(shape.k_bytes / K_BYTES / r.split_k)
    most_zeros, mean_zeros = _zero_filled(r, shape, rows, columns, ops)
    waves = ops.ceil(work_tiles / r.clusters)
    zeros = mean_zeros + (most_zeros - mean_zeros) / waves**w.straggler_power
    loading = r.loading + w.zero_filled_row * zeros
    mainloop = steps * (blend(w.step_norm, r.busy, loading) + r.multicast)
    mainloop = mainloop + w.grouped_tile * (shape.groups > 0)
    overlapped = ops.maximum(mainloop + r.interference, (mainloop + r.epilogue) / 2)

    last_tiles = work_tiles - work_tiles // r.clusters * r.clusters
    parts, share = stream_k.split(last_tiles, r.clusters, steps // 4, ops)
    shares = (r.stream_k > 0) & (last_tiles > 0) & (parts > 1)
    last_wave = ops.where(shares, share / parts, 1)
    senders = ops.ceil(parts / share) - 1
    exchange = ops.where(shares, w.partial_sums_latency + r.partial_sums * (senders + w.sending_share), 0)
    later_waves = (waves - 1) * ops.where(r.pingpong, overlapped, mainloop + r.epilogue)
    chain = mainloop * last_wave + later_waves

    memory, l2 = _traffic(w, r, shape, tiles * steps * 32, waves, mean_zeros, ops)
    power = (
        tiles * (steps * r.step_energy + r.epilogue_energy) / H100.multiprocessors + w.memory_energy * memory
    )
    power = power * chain / (chain + w.throttling_onset)
    # A thin last wave leaves the memory idle.
    idle = ops.maximum(waves - 1 + last_wave - work_tiles / r.clusters, 0) * (waves > 1)
    memory = memory * r.memory_factor + w.partial_wave_share * mainloop * idle
    l2 = l2 + w.partial_wave_l2_share * mainloop * idle
    bound = blend(w.bounds_norm, blend(w.chain_and_power_norm, chain, power), memory, l2)
    return (r.ends + exchange + bound) * r.slowdown
