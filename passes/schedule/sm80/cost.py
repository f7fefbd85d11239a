"""Estimates of a GEMM's time on the SM80 mainloop, in cycles. `benchmarks/refit.py` fits the weights."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....backends.formula import Ops
from ....backends.sm80_schedule import MOST_REGISTERS, Sm80Schedule
from ....backends.targets import Target
from ....backends.variant import OperandLayouts
from ..built_tiles import BuiltTiles
from ..estimate import Estimate, blend
from ..machine import H100
from ..problem import Problem, Shape, with_plain_transfers


@dataclass(frozen=True)
class Weights:
    """In an H100's cycles, unless a comment says otherwise. A step is one `mma.sync`'s 32 bytes of K."""

    # Registers
    fragment_copies: float = 1.75
    scale_registers: float = 24
    promotion_registers: float = 16
    epilogue_registers: float = 32
    gather_registers: float = 48
    other_registers: float = 44
    # A step of the mainloop
    accumulators_per_cycle: float = 74
    widened_row: float = 0.8
    gathered_words_per_cycle: float = 14
    spilled_register: float = 7
    four_warp_factor: float = 1.05
    two_stage_factor: float = 1.1
    barrier: float = 60
    # The epilogue
    subtile_instructions: float = 60  # for each input or output
    spill_instructions: float = 24
    input_latency: float = 750
    epilogue_start: float = 400
    # The power of the norm that blends the bounds
    bounds_norm: float = 6


WEIGHTS = Weights()


@dataclass(frozen=True)
class Loading:
    """How operands reach a stage. A stage has `growth` bytes for each in memory."""

    target: Target
    layouts: OperandLayouts
    element_bytes: int  # in a stage
    growth: int


def _registers(problem: Problem, loading: Loading, s: Sm80Schedule, w: Weights) -> float:
    """Those that a thread needs: the more of the mainloop's and the epilogue's."""
    fragments = (s.tile_m // s.warps_m + s.tile_n // s.warps_n) // 4
    in_flight = s.stage_bytes / s.threads / 4 * (1 / loading.growth + 1 / 8) * (loading.growth > 1)
    scales = (w.scale_registers + s.tile_m / s.warps_m / 2) * bool(problem.scale_run and problem.promotion)
    mainloop = (
        w.fragment_copies * fragments + in_flight + scales + w.promotion_registers * bool(problem.promotion)
    )
    points = s.accumulator_registers / problem.accumulators
    share = points * min((problem.held_columns or s.tile_n) * s.warps_n * problem.accumulators / s.tile_n, 1)
    held = max(problem.held - problem.accumulators, 0) * share
    epilogue = held + w.epilogue_registers + w.gather_registers * problem.gathers
    return s.accumulator_registers + max(mainloop, epilogue) + w.other_registers


def _step(
    problem: Problem, loading: Loading, s: Sm80Schedule, spilled: float, w: Weights
) -> tuple[float, float]:
    """The cycles for which a step keeps its SM busy, and those that it takes with the SM to itself."""
    steps_in_stage, rows, layouts = s.stage_depth // 32, s.tile_m + s.tile_n, loading.layouts
    tensor = s.tile_m * s.tile_n / w.accumulators_per_cycle
    shared = (s.tile_m * s.warps_n + s.tile_n * s.warps_m + rows) / 4
    gathered_words = (s.tile_m * layouts.a_unaligned + s.tile_n * layouts.b_unaligned) * 8
    gathering = gathered_words * (1 + 4 / loading.element_bytes) / w.gathered_words_per_cycle
    others = rows * w.widened_row * (loading.growth > 1) + gathering
    if problem.prologue:  # each warp that needs a row computes it, and an SM issues 4 instructions a cycle
        others += problem.prologue_slots(s) * (s.warps_n, s.warps_m)[problem.prologue.side] / 4
    a, b = problem.operand_shares
    l2 = (a * s.tile_m + b * s.tile_n) * 32 / loading.growth / H100.l2_bytes_per_cycle_and_sm
    busy = max((tensor**4 + (shared + others) ** 4) ** 0.25, l2) + w.spilled_register * spilled
    alone = (
        busy * max(4 / s.warps, 1) * (w.four_warp_factor if s.warps <= 4 else 1) + w.barrier / steps_in_stage
    )
    if loading.growth > 1:  # registers hold one stage, for most of a k-tile
        alone = max(alone, H100.load_latency / (steps_in_stage - 1))
    else:  # a stage's last loads start late in a k-tile
        in_flight = (s.stages - 1) * steps_in_stage
        alone = max(alone, (H100.load_latency + alone * (steps_in_stage - 1)) / in_flight)
        busy *= w.two_stage_factor if s.stages == 2 else 1
    round_trips = math.ceil(gathered_words * steps_in_stage / s.threads / 16)
    return busy, alone + round_trips * H100.load_latency / steps_in_stage


class Rates(NamedTuple):
    tile_m: float
    width: float  # of one accumulator
    accumulators: float  # as they weigh on B's bytes
    stage_bytes: float  # of K, in memory
    stage_steps: float
    busy: float
    alone: float
    epilogue_issue: float
    ends: float
    multiprocessors: float
    resident: float
    point_bytes: float
    norm: float
    slowdown: float


def estimate(
    problem: Problem,
    loading: Loading,
    s: Sm80Schedule,
    shared_bytes: int,
    built: BuiltTiles,
    w: Weights = WEIGHTS,
) -> Estimate:
    target, registers = loading.target, _registers(problem, loading, s, w)
    by_registers = H100.registers // (s.threads * int(min(registers + 16, MOST_REGISTERS)))
    reserved = H100.reserved_shared_bytes
    resident = max(min(by_registers, (target.shared_bytes + reserved) // (shared_bytes + reserved)), 1)
    spilled = max(registers - MOST_REGISTERS, 0)
    busy, alone = _step(problem, loading, s, spilled, w)

    if loading.layouts.epilogue_unaligned:
        problem = with_plain_transfers(problem)
    points = s.accumulator_registers / problem.accumulators
    subtiles = points * 2 / s.epilogue_n
    moving = w.subtile_instructions * problem.transfers * subtiles
    work = points * problem.issue_slots + moving + w.spill_instructions * spilled
    waits = problem.tile_loads * subtiles * w.input_latency / s.input_stages
    ends = H100.load_latency + w.epilogue_start + max(work * (1 + s.warps / 4), waits)
    rates = Rates(
        tile_m=s.tile_m,
        width=s.tile_n / problem.accumulators,
        accumulators=problem.accumulators * problem.operand_shares[1],
        stage_bytes=s.stage_depth / loading.growth,
        stage_steps=s.stage_depth // 32,
        busy=busy,
        alone=alone,
        epilogue_issue=work * s.warps / 4,
        ends=ends,
        multiprocessors=target.multiprocessors,
        resident=resident,
        point_bytes=problem.bytes_moved,
        norm=w.bounds_norm,
        slowdown=built.slowdown(s),
    )
    return Estimate(_cycles, rates)


def _cycles(r: Rates, shape: Shape, ops: Ops) -> Any:
    tiles = shape.batch * shape.tile_rows(r.tile_m, ops) * ops.ceil(shape.n / r.width)
    steps = ops.ceil(shape.k_bytes / r.stage_bytes) * r.stage_steps
    per_sm = ops.ceil(tiles / r.multiprocessors)
    throughput = per_sm * (steps * r.busy + r.epilogue_issue)
    chain = ops.ceil(per_sm / r.resident) * (steps * r.alone + r.ends)
    memory = shape.traffic(r.accumulators, r.point_bytes, ops) / H100.memory_bytes_per_cycle
    return (H100.launch_cycles + blend(r.norm, throughput, chain, memory)) * r.slowdown
