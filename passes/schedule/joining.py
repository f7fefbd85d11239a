"""What the schedules of GEMMs in one launch must have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...backends.schedule import Schedule
from ...dialects import tile
from .mainloop import Mainloop, Request

MOST_JOINED = 4
_LARGEST_CLUSTER = 2
"""Each GEMM needs a cluster of its own, even in a context with 8 SMs."""
_OWN_FIELDS = ("stages", "epilogue_n", "input_stages", "output_stages", "raster_swizzle", "raster_order")


def shared_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the tiling. Each GEMM has pipelines of its own."""
    return {name: value for name, value in fields.items() if name not in _OWN_FIELDS}


def can_be_joined(schedule: Schedule) -> bool:
    return schedule.cluster <= _LARGEST_CLUSTER and not (schedule.stream_k or schedule.dynamic)


def shared_tilings(
    mainloop: Mainloop, request: Request, legal: Sequence[Schedule], others: Sequence[tile.GemmOp]
) -> Sequence[Schedule]:
    """Those of a GEMM's `legal` tilings that the `others` in its launch can have too."""

    def key(schedule: Schedule) -> tuple[Any, ...]:
        return schedule.threads, *shared_fields(vars(schedule)).values()

    for other in others:
        own = mainloop.tilings(replace(request, gemm=other, pinned=shared_fields(request.pinned))).legal
        offered = set(map(key, filter(can_be_joined, own)))
        legal = [each for each in legal if key(each) in offered]
    return legal
