"""What stands in for a cost model on SM100, which fgc has never timed: a table of default tilings."""

from typing import Any, NamedTuple

from ....backends.formula import NUMBERS, Ops
from ....backends.schedule import Schedule
from ..estimate import Estimate
from ..machine import H100
from ..problem import Shape

_MULTIPLIED_BYTES_PER_CYCLE = 1.2e6
"""It only sets a GEMM against the copies of its tensors."""


class _Rates(NamedTuple):
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    scaled: bool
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


def preference(s: Schedule, rows: int, scaled: bool) -> Estimate:
    """A schedule counts as slower the further it is from the default. `rows` are those of one MMA."""
    return Estimate(_cycles, _Rates(rows, s.tile_n, s.cluster_m, s.cluster_n, scaled))


def _cycles(r: _Rates, shape: Shape, ops: Ops) -> Any:
    pairs = zip(r, default_tiling(shape.m, shape.n, r.scaled, ops), strict=False)
    distance = sum(1 - ops.minimum(ours, best) / ops.maximum(ours, best) for ours, best in pairs)
    multiplying = shape.batch * shape.m * shape.n * shape.k_bytes / _MULTIPLIED_BYTES_PER_CYCLE
    return (H100.launch_cycles + multiplying) * (1 + distance / 4) * r.slowdown
