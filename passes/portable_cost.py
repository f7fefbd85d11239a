"""Estimates, in cycles, of the portable mainloop and of the other ways to take unaligned tensors.

The weights are an H100's. Other GPUs differ here only in their multiprocessors and shared memory.
"""

import math
import statistics
from dataclasses import dataclass, replace

from ..backends.portable_schedule import MOST_REGISTERS, PortableSchedule
from ..backends.targets import Target
from .cost_model import Problem, Shape
from .probes import Unaligned

_MEMORY_BYTES, _COPY_BYTES = 1700, 1100  # in a cycle, for the whole GPU
_CACHE_BYTES = 40  # in a cycle, for one multiprocessor
_LAUNCH, _LOAD_LATENCY, _BARRIER = 3100, 1000, 60
_ELEMENT_SLOTS = 7
"""The instructions that move one element of an unaligned input or output."""
_REGISTER_FILE, _RESERVED_BYTES = 65536, 1024


@dataclass(frozen=True)
class Loading:
    """How operands reach a stage. A stage has `growth` bytes for each in memory."""

    target: Target
    unaligned: Unaligned
    element_bytes: int  # in a stage
    growth: int


def with_plain_transfers(problem: Problem) -> Problem:
    """The problem when the warps move its inputs and outputs element by element."""
    return replace(problem, issue_slots=problem.issue_slots + _ELEMENT_SLOTS * problem.transfers)


def copy_cycles(problem: Problem, copied: Unaligned) -> float:
    """What it takes to copy these tensors to or from aligned temporaries."""

    def total(batch: int, m: int, n: int, k_bytes: int, groups: int) -> float:
        sizes = m * k_bytes, max(groups, 1) * n * problem.accumulators * k_bytes, m * n * problem.bytes_moved
        moved = batch * sum(size for size, each in zip(sizes, copied, strict=True) if each)
        return 2 * moved / _COPY_BYTES + _LAUNCH * (copied.a + copied.b + copied.epilogue * problem.transfers)

    return statistics.geometric_mean(total(*shape) for shape in problem.shapes) if any(copied) else 0


def _registers(problem: Problem, loading: Loading, s: PortableSchedule) -> float:
    """Those that a thread needs: the more of the mainloop's and the epilogue's."""
    fragments = (s.tile_m // s.warps_m + s.tile_n // s.warps_n) // 4
    in_flight = s.stage_bytes / s.threads / 4 * (1 / loading.growth + 1 / 8) * (loading.growth > 1)
    scales = (24 + s.tile_m / s.warps_m / 2) * bool(problem.scale_run and problem.promotion)
    mainloop = 1.75 * fragments + in_flight + scales + 16 * bool(problem.promotion)
    points = s.accumulator_registers / problem.accumulators
    share = points * min((problem.held_columns or s.tile_n) * s.warps_n * problem.accumulators / s.tile_n, 1)
    epilogue = max(problem.held - problem.accumulators, 0) * share + 32 + 48 * problem.gathers
    return s.accumulator_registers + max(mainloop, epilogue) + 44


def cycles(problem: Problem, loading: Loading, s: PortableSchedule, shared_bytes: int) -> float:
    """The geometric mean over the problem's shapes."""
    target, registers = loading.target, _registers(problem, loading, s)
    resident = min(
        _REGISTER_FILE // (s.threads * int(min(registers + 16, MOST_REGISTERS))),
        (target.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES),
    )
    resident, spilled = max(resident, 1), max(registers - MOST_REGISTERS, 0)

    # For 32 bytes of K in a stage.
    substeps, rows = s.stage_depth // 32, s.tile_m + s.tile_n
    tensor = s.tile_m * s.tile_n / 74
    shared = (s.tile_m * s.warps_n + s.tile_n * s.warps_m + rows) / 4
    gathered = (s.tile_m * loading.unaligned.a + s.tile_n * loading.unaligned.b) * 8  # words
    others = rows * 0.8 * (loading.growth > 1) + gathered * (1 + 4 / loading.element_bytes) / 14
    busy = max((tensor**4 + (shared + others) ** 4) ** 0.25, rows * 32 / loading.growth / _CACHE_BYTES)
    busy += 7 * spilled
    alone = busy * max(4 / s.warps, 1) * (1.05 if s.warps <= 4 else 1) + _BARRIER / substeps
    if loading.growth > 1:  # registers hold one stage, for most of a step
        alone = max(alone, _LOAD_LATENCY / (substeps - 1))
    else:  # a stage's last loads start late in a step
        alone = max(alone, (_LOAD_LATENCY + alone * (substeps - 1)) / ((s.stages - 1) * substeps))
        busy *= 1.1 if s.stages == 2 else 1
    alone += math.ceil(gathered * substeps / s.threads / 16) * _LOAD_LATENCY / substeps

    if loading.unaligned.epilogue:
        problem = with_plain_transfers(problem)
    points = s.accumulator_registers / problem.accumulators
    subtiles = points * 2 / s.epilogue_n
    work = points * problem.issue_slots + 60 * problem.transfers * subtiles + 24 * spilled
    waits = problem.tile_loads * subtiles * 750 / s.input_stages
    ends = _LOAD_LATENCY + 400 + max(work * (1 + s.warps / 4), waits)

    def total(shape: Shape) -> float:
        batch, m, n, k_bytes, groups = shape
        bands = max(m / s.tile_m + groups / 2, groups) if groups else math.ceil(m / s.tile_m)
        jobs = batch * bands * math.ceil(n * problem.accumulators / s.tile_n)
        steps = max(math.ceil(k_bytes * loading.growth / s.stage_depth), 1) * substeps
        each = math.ceil(jobs / target.multiprocessors)
        throughput = each * (steps * busy + work * s.warps / 4)
        chain = math.ceil(each / resident) * (steps * alone + ends)
        moved = (m + max(groups, 1) * n * problem.accumulators) * k_bytes + m * n * problem.bytes_moved
        limits = throughput, chain, batch * moved / _MEMORY_BYTES
        return _LAUNCH + sum(limit**6 for limit in limits) ** (1 / 6)

    return statistics.geometric_mean(map(total, problem.shapes)) * problem.built.slowdown(s)
