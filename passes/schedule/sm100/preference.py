"""What stands in for a cost model on SM100, which fgc has never timed: a table of default tilings."""

from typing import Any, NamedTuple

from ....backends.formula import NUMBERS, Ops
from ....backends.schedule import Schedule
from ..built_tiles import Footprint
from ..estimate import Estimate
from ..machine import H100
from ..problem import Problem, Shape

_MULTIPLIED_BYTES_PER_CYCLE = 1.2e6
"""It only sets a GEMM against the copies of its tensors."""
_COLUMN_UNIT = 32
_SPARE_REGISTERS = 40
_CODE_BYTES = 21
"""For each instruction of the epilogue, which has 16. The rest is a margin for the kernel around it."""


class _Rates(NamedTuple):
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    scaled: bool
    parts: int  # the accumulators of a tile that may be as narrow as the GEMM, or 0
    slowdown: float = 1


def default_tiling(m: Any, n: Any, scaled: Any, ops: Ops = NUMBERS) -> tuple[Any, ...]:
    """The tile and the cluster. For dense GEMMs they are PyTorch's measured defaults."""
    small, large = ops.minimum(m, n), ops.maximum(m, n)
    rules = (  # the last that holds decides
        ((small > 767) & (large > 4095), (256, 256, 2, 2)),
        ((small > 1024) & (small < 2048), (128, 256, 2, 1)),
        (small > 2047, (256, 256, 2, 2)),
        ((small > 1023) & (small < 1025) & (large > 4095), (256, 256, 2, 1)),
        ((small > 1023) & (large < 1025), (128, 192, 2, 1)),
        (small < 512, (128, 192, 2, 1)),
        (scaled > 0, (256, 256, 2, 1)),
        ((scaled > 0) & (small < 512), (128, 128, 1, 1)),
    )
    tiling = (128, 256, 2, 1)
    for holds, fields in rules:
        tiling = tuple(ops.where(holds, new, old) for new, old in zip(fields, tiling, strict=True))
    return tiling


def preference(s: Schedule, rows: int, scaled: bool, parts: int = 0) -> Estimate:
    """A schedule counts as slower the further it is from the default. `rows` are those of one MMA."""
    return Estimate(_cycles, _Rates(rows, s.tile_n, s.cluster_m, s.cluster_n, scaled, parts))


def likely_footprint(problem: Problem, s: Schedule) -> Footprint:
    """For fgc's own mainloop. It errs on the large side, so that a second build is seldom needed.

    ptxas starts a tile's loads together: of the k-tile's sum, of the columns' scales, and of gathered inputs.
    """
    copies = 1 + bool(problem.scale_run and not s.staged_scales) + problem.gathers
    copies += (problem.scale_run == 1 and not s.staged_scales) / 2
    excess = max(s.accumulator_registers * copies + _SPARE_REGISTERS - s.registers[1], 0)
    instructions = s.accumulator_registers / problem.accumulators * problem.issue_slots
    return Footprint(round(4 * excess), round(instructions * _CODE_BYTES))


def _cycles(r: _Rates, shape: Shape, ops: Ops) -> Any:
    n = shape.n * ops.maximum(r.parts, 1)
    rows, columns, *cluster = default_tiling(shape.m, n, r.scaled, ops)
    columns = ops.where(r.parts > 0, ops.minimum(columns, ops.ceil(n / _COLUMN_UNIT) * _COLUMN_UNIT), columns)
    pairs = zip(r, (rows, columns, *cluster), strict=False)
    distance = sum(1 - ops.minimum(ours, best) / ops.maximum(ours, best) for ours, best in pairs)
    multiplying = shape.batch * shape.m * n * shape.k_bytes / _MULTIPLIED_BYTES_PER_CYCLE
    return (H100.launch_cycles + multiplying) * (1 + distance / 4) * r.slowdown
