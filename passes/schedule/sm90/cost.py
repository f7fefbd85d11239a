"""Estimates of a GEMM's time on the SM90 mainloops, in cycles of an H100.

Three things bound the time: the slowest CTA's chain of tiles, the card's power, and memory.
`benchmarks/refit.py` fits the weights to timings, and `benchmarks/model_check.py` checks the choices.
"""

import math
import statistics
from dataclasses import dataclass

from ....backends.schedule import Schedule
from ..machine import H100
from ..problem import Problem, Shape


@dataclass(frozen=True)
class Weights:
    """In cycles, unless a comment says otherwise. A step is one `wgmma`'s 32 bytes of K."""

    # A step of the mainloop
    shared_memory_read: float = 0.69  # for 128 bytes
    least_step: float = 44
    least_swapped_step: float = 28
    single_chain_factor: float = 1.15  # one chain of dependent instructions leaves the tensor cores gaps
    narrow_strip_factor: float = 0.11  # for each further TMA box in 64 columns of an N-major B
    loaded_row: float = 0.3
    zero_filled_row: float = 1.1
    fetched_row: float = 0.0075
    multicast_step: float = 7.5
    # Promoting fp8 partial sums
    promotion_drain: float = 150
    promotion_add: float = 1.3  # for each register
    promotion_spare_registers: float = 24
    promotion_spill: float = 8  # for each register
    # Energy, as the cycles that it takes at the power limit
    tensor_core_energy: float = 0.25
    fetch_energy: float = 0.05
    shared_memory_energy: float = 0.42
    pingpong_energy_factor: float = 0.87
    epilogue_energy: float = 0.66
    memory_energy: float = 0.43
    # The epilogue
    spare_registers: float = 36
    reduction_registers: float = 12
    gather_registers: float = 48
    evt_stream_registers: float = 18  # EVT moves tensors through registers
    evt_instruction_factor: float = 1.5
    subtile_instructions: float = 74  # for each input or output
    spill_instructions: float = 24
    epilogue_start: float = 410
    epilogue_bytes_per_cycle: float = 22
    input_latency: float = 750
    pingpong_issue: float = 2.1  # for each instruction, beside the other warpgroup's mainloop
    pingpong_interference: float = 0.16
    last_epilogue_share: float = 0.73
    transpose: float = 520
    # Clusters and waves
    cluster_start: float = 760
    split_k_start: float = 1000
    split_k_hop: float = 440
    split_k_memory_factor: float = 0.96
    partial_wave_share: float = 0.34
    # The powers of the norms that blend the bounds
    chain_and_power_norm: float = 2.9
    bounds_norm: float = 4


WEIGHTS = Weights()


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


def _promoted_step(problem: Problem, s: Schedule, pieces: int, w: Weights) -> tuple[float, float]:
    """The cycles of a step whose warpgroup waits for each piece and adds it, and those that spills add."""
    tensor, registers = s.tile_m * s.tile_n / 128, s.accumulator_registers
    waits = w.promotion_drain * pieces * registers / (s.mma_shape[1] / 2) + w.promotion_add * registers
    apart = registers if problem.promotion == "whole" else s.promoted_columns / 2
    run = math.gcd(problem.scale_run, s.tile_n // problem.accumulators)
    own_rows = s.tile_m / 4 if s.swap else 4 * registers / s.tile_n
    scales = s.tile_n / run + own_rows if problem.scale_run else 0
    spilled = max(registers + apart + w.promotion_spare_registers + 4 * scales - s.registers[1], 0)
    return tensor / s.tile_warpgroups + waits / 4, w.promotion_spill * spilled


def _step(problem: Problem, s: Schedule, k_major: tuple[bool, ...], w: Weights) -> tuple[float, float]:
    """A step's cycles if the operands come in time, and its energy."""
    rows, columns = s.mma_shape
    tensor = s.tile_m * s.tile_n / 128
    pieces = columns // s.promoted_columns if problem.promotion == "pieces" else 1
    shared = (rows / 64 * (64 + columns) + rows + columns) / 4 + rows * (pieces - 1) / 4
    busy = max(tensor, w.shared_memory_read * shared, w.least_swapped_step if s.swap else w.least_step)
    if problem.promotion:
        promoted, spills = _promoted_step(problem, s, pieces, w)
        busy = max(busy, promoted) + spills
    if rows == 64 and not s.swap:
        busy *= w.single_chain_factor
    boxes = 1 if k_major[1] else 64 // math.gcd(s.tile_n // problem.accumulators, 64)
    strips = 1 + w.narrow_strip_factor * (boxes - 1)
    energy = (
        w.tensor_core_energy * tensor
        + w.fetch_energy * _fetched(s)
        + w.shared_memory_energy * shared * strips
    )
    cycles = max(busy * strips, w.loaded_row * (s.tile_m + s.tile_n), H100.tma_latency / 4 / s.stages)
    return cycles, energy * (w.pingpong_energy_factor if s.pingpong else 1)


def _fetched(s: Schedule) -> float:
    """The rows of a stage that a CTA loads itself."""
    return s.tile_m / s.cluster_n + s.tile_n / s.cluster_m


def _epilogue(problem: Problem, s: Schedule, w: Weights) -> tuple[float, float]:
    """For one tile: a thread's instructions, and the cycles from the mainloop's end to the last store."""
    width, points = s.tile_n // problem.accumulators, s.accumulator_registers / problem.accumulators
    subtiles = points * 2 / s.epilogue_n
    spills = w.spill_instructions * max(_excess_registers(problem, s, w), 0) ** 1.5
    work = points * problem.issue_slots * (w.evt_instruction_factor if problem.evt else 1)
    work += w.subtile_instructions * problem.transfers * subtiles + spills
    memory = s.tile_m * width * problem.bytes_moved / w.epilogue_bytes_per_cycle
    waits = problem.tile_loads * subtiles * w.input_latency / s.input_stages
    issuing = work * (w.pingpong_issue if s.pingpong else 1 + s.tile_warpgroups)
    hops = math.ceil((s.split_k - 1) / max(s.fan_in, 1)) * w.split_k_hop * (1 + s.tile_m * s.tile_n / 8192)
    return work, w.epilogue_start + max(issuing, memory, waits) + hops + w.transpose * s.swap


def _blend(power: float, *limits: float) -> float:
    """The largest limit, or more where others come near it."""
    return sum(each**power for each in limits) ** (1 / power)


def cycles(problem: Problem, s: Schedule, k_major: tuple[bool, ...], w: Weights = WEIGHTS) -> float:
    """The geometric mean over the problem's shapes."""
    (busy, energy), (work, epilogue) = _step(problem, s, k_major, w), _epilogue(problem, s, w)
    width, span, multicasts = s.tile_n // problem.accumulators, s.tile_m * s.cluster_m, s.multicast_ctas > 1
    clusters = (
        H100.multiprocessors if s.cluster <= 2 else H100.multiprocessors_in_large_clusters
    ) // s.cluster
    start = H100.launch_cycles + w.cluster_start * multicasts + w.split_k_start * (s.split_k > 1)
    ends = start + w.last_epilogue_share * epilogue

    def total(shape: Shape) -> float:
        batch, m, n, k_bytes, groups = shape
        # On average, half of each group's last row of tiles is empty.
        tile_rows = max(m / span + groups / 2, groups) if groups else math.ceil(m / span)
        work_tiles = batch * tile_rows * math.ceil(n / (width * s.cluster_n))
        waves, steps = math.ceil(work_tiles / clusters), max(k_bytes / 32 / s.split_k, 4)
        zero_filled = max(s.tile_m - m, 0) / s.cluster_n
        loaded = _fetched(s) - zero_filled
        loading = w.loaded_row * loaded + w.zero_filled_row * zero_filled
        mainloop = steps * (max(busy, loading) + w.fetched_row * loaded + w.multicast_step * multicasts)
        overlapped = max(mainloop + w.pingpong_interference * work, (mainloop + epilogue) / 2)
        chain = mainloop + (waves - 1) * (overlapped if s.pingpong else mainloop + epilogue)

        memory, tiles = batch * problem.traffic(shape) / H100.memory_bytes_per_cycle, work_tiles * s.cluster
        tile_energy = steps * energy + w.epilogue_energy * work * s.tile_warpgroups / s.split_k
        power = tiles * tile_energy / H100.multiprocessors + w.memory_energy * memory
        memory *= w.split_k_memory_factor if s.split_k > 1 else 1
        # A thin last wave leaves the memory idle.
        memory += w.partial_wave_share * mainloop * (waves - work_tiles / clusters) * (waves > 1)
        l2 = tiles * steps * 32 * loaded / H100.l2_bytes_per_cycle
        return ends + _blend(w.bounds_norm, _blend(w.chain_and_power_norm, chain, power), memory, l2)

    return statistics.geometric_mean(map(total, problem.shapes)) * problem.built.slowdown(s)
