"""What stands in for the mainloop of a GEMM whose K is 0. Its epilogue then runs alone, as a tile kernel."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ...backends.formula import Ops
from ...backends.schedule import Schedule
from ...backends.targets import Target
from ...backends.tile_schedule import BLOCK, TileSchedule
from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.factors import ONE
from ...dialects.core.types import type_of
from ..emit.cutedsl.tiles import emit_tiles
from .estimate import Estimate
from .machine import H100
from .mainloop import Mainloop, Option, Request, Tilings
from .problem import Shape, problem_of
from .tiling import Needs, needs_of

_SCHEDULE = TileSchedule()
_MOST_HELD_BYTES = 4
"""For each of a thread's points, if two CTAs are to share an SM's registers."""


class _Rates(NamedTuple):
    point_bytes: float
    slowdown: float = 1


def _cycles(rates: _Rates, shape: Shape, ops: Ops) -> Any:
    return rates.slowdown * shape.m * shape.n * rates.point_bytes / H100.memory_bytes_per_cycle + 1


def _point_bytes(gemm: tile.GemmOp, kind: type[tile.AccessOp]) -> float:
    """What such accesses move at each point, apart from values that several points share."""

    def is_full(op: tile.AccessOp) -> bool:
        return all(factors.granularity(op.index, name, gemm.domain[name]) == ONE for name in tile.AXES)

    return sum(len(op.values) * type_of(op.tensor).element.bits / 8 for op in gemm.all(kind) if is_full(op))


class NoMainloop(Mainloop):
    """It has one schedule, and like a row kernel it takes no notice of pins."""

    name, backend = "none", "cutedsl"
    requirements = 'the "cutedsl" backend, and a plain matmul whose K is 0'
    widest: ClassVar = {_SCHEDULE.tile_m: _SCHEDULE.tile_n}
    register_fields = ()

    def runs(self, target: Target, widens: bool) -> bool:
        return False

    def claims(self, op: epi.MatmulLikeOp | tile.GemmOp) -> bool:
        if isinstance(op, epi.MatmulLikeOp):
            shape = type_of(op.operands[0]).shape
            return (
                isinstance(op, epi.MatmulOp) and shape[-1].literal == 0 and len(op.matmuls[0].type.shape) == 2
            )
        if op.domain["k"].literal != 0 or "b" in op.domain or len(op.all(tile.TermOp)) + len(op.group) > 2:
            return False
        has_pairs = any(type_of(each.tensor).element.is_packed for each in op.all(tile.AccessOp))
        is_plain = op.matmul.is_plain and len(op.matmul.operands) == 2
        return is_plain and not has_pairs and not self._objection(needs_of(op))

    @staticmethod
    def _objection(needs: Needs) -> str | None:
        return "a tile kernel has one accumulator" if needs.accumulators > 1 else needs.objection(_SCHEDULE)

    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        return iter([] if self._objection(needs) else [_SCHEDULE])

    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        if not self.claims(gemm):
            raise ValueError(f"mainloop={self.name} needs {self.requirements}, and an epilogue for its tile")
        if TileSchedule(**fields) != _SCHEDULE:
            raise ValueError(f"mainloop={self.name} has only the schedule that select-schedule gives it")
        return _SCHEDULE

    def tilings(self, request: Request) -> Tilings:
        return Tilings([_SCHEDULE], [])

    def rough_estimates(self, request: Request, legal: Sequence[Schedule]) -> Mapping[Schedule, Estimate]:
        return {_SCHEDULE: self.estimate(request, _SCHEDULE)}

    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        return [Option(self.estimate(request, _SCHEDULE), _SCHEDULE, {}, (True, True))]

    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        return Estimate(_cycles, _Rates(_point_bytes(request.gemm, tile.AccessOp)))

    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        waiting = 4 * problem_of(gemm, self.backend, fast_math).held  # as f32, for a reduction
        is_light = max(_point_bytes(gemm, tile.LoadOp), waiting) <= _MOST_HELD_BYTES
        emit_tiles(gemm, schedule, 2 if is_light else 1, fast_math)

    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        return f"{schedule.tile_m}x{schedule.tile_n} with no mainloop, {BLOCK} x {BLOCK} elements to a thread"
