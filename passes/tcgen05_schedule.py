"""The schedules of CUTLASS's GEMMs for Blackwell's tensor cores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.schedule import Schedule
from ..dialects import tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error


def ranked(
    gemm: tile.GemmOp, pinned: Mapping[str, Any], size_class: str, sizes: Sequence[Mapping[str, int]]
) -> list[tuple[float, Schedule]]:
    raise error(gemm, 'the evt backend cannot build for Blackwell; the "cutedsl" backend can')


def record(gemm: tile.GemmOp, schedule: Schedule, flipped: int) -> Schedule:
    set_attr(gemm, "schedule", dataclasses.asdict(schedule))
    return schedule


def checked(gemm: tile.GemmOp, schedule: Schedule) -> Schedule:
    raise ValueError("no target has this mainloop")
