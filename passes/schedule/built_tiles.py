"""What building a GEMM with some tiles says about its speed with others.

The cost model can only guess at ptxas's register allocation and at the length of the unrolled epilogue.
A cubin states both. The weights here follow timings on an H100.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...backends.schedule import Schedule
from .machine import H100

_ANY_SPILL = 0.03
"""The share of time that the first spilled register is taken to add."""
_DOUBLING_STACK_BYTES = 400
"""The spills that double a kernel's time."""
_CYCLES_FOR_A_SPILLED_BYTE = 16
"""In each tile, where only the epilogue spills."""
_DOUBLING_CODE_BYTES = 200 * 1024
"""The code, beyond what the instruction cache holds, that doubles a kernel's time."""
_SERIALISED_FACTOR = 1.45
_RELIEVING_REGISTERS = 32
"""A tile with this many more registers to spare than one that spills is expected not to."""
_STREAM_K_REGISTERS = 24
_MOST_BUILDS = 4
_NEVER = 1e6


class Footprint(NamedTuple):
    """A thread's stack, where spilled registers go, and the kernel's machine code.

    ptxas has `serialised` a kernel's `wgmma` instructions if it made each wait for the one before.
    """

    stack_bytes: int
    code_bytes: int
    serialised: bool = False

    @property
    def slowdown(self) -> float:
        spills = _ANY_SPILL * (self.stack_bytes > 0) + self.stack_bytes / _DOUBLING_STACK_BYTES
        misses = max(self.code_bytes - H100.instruction_cache_bytes, 0) / _DOUBLING_CODE_BYTES
        return (1 + spills) * (1 + misses) * _SERIALISED_FACTOR**self.serialised


def _register_tile(s: Schedule) -> tuple[object, ...]:
    """The fields that decide what a thread holds. Clusters and pipelines hardly change a footprint."""
    return (
        s.mainloop,
        s.tile_m,
        s.tile_n,
        s.pingpong,
        s.swap,
        s.warps,
        s.warps_across,
        s.stream_k,
        s.staged_scales,
    )


def _spare_registers(s: Schedule) -> int:
    return s.registers[1] - s.accumulator_registers - _STREAM_K_REGISTERS * s.stream_k


def _expected(schedule: Schedule, built: Schedule, footprint: Footprint) -> Footprint:
    """The epilogue is unrolled over a thread's accumulator registers, so its code grows with them."""
    relief = (_spare_registers(schedule) - _spare_registers(built)) / _RELIEVING_REGISTERS
    growth = schedule.accumulator_registers / built.accumulator_registers
    return Footprint(round(footprint.stack_bytes * max(1 - relief, 0)), round(footprint.code_bytes * growth))


@dataclass(frozen=True)
class BuiltTiles:
    """The schedules with which one GEMM has been built."""

    builds: tuple[tuple[Schedule, Footprint], ...] = ()

    def footprint(self, schedule: Schedule) -> Footprint | None:
        """None unless this tile has been built."""
        tile = _register_tile(schedule)
        return next((footprint for built, footprint in self.builds if _register_tile(built) == tile), None)

    @property
    def any_slow(self) -> bool:
        return any(footprint.slowdown > 1 for _, footprint in self.builds)

    def adding(self, schedule: Schedule, footprint: Footprint) -> "BuiltTiles":
        return self if self.footprint(schedule) else BuiltTiles((*self.builds, (schedule, footprint)))

    def _likely(self, schedule: Schedule) -> Footprint | None:
        """None once there have been so many builds that only their tiles remain."""
        if footprint := self.footprint(schedule):
            return footprint
        if len(self.builds) >= _MOST_BUILDS:
            return None
        alike = (_expected(schedule, *each) for each in self.builds if each[0].mainloop == schedule.mainloop)
        return max(alike, key=lambda each: each.slowdown, default=Footprint(0, 0))

    def slowdown(self, schedule: Schedule) -> float:
        """The factor on the cost model's estimate."""
        footprint = self._likely(schedule)
        return footprint.slowdown if footprint else _NEVER

    def slowdown_and_spills(self, schedule: Schedule) -> tuple[float, float]:
        """For a mainloop that has registers to spare: the factor without the spills, and their cycles."""
        if footprint := self._likely(schedule):
            return footprint._replace(
                stack_bytes=0
            ).slowdown, _CYCLES_FOR_A_SPILLED_BYTE * footprint.stack_bytes
        return _NEVER, 0
