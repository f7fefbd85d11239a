"""The typed attributes of `tile`: schedules, operand layouts and launches."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from ..core.diagnostics import CompileError
from ..core.kinds import BOOL, DIM, SIZE, STRING, Kind, among, instance_of, list_of, one_of, tuple_of
from ..core.ops import MAINLOOPS
from ..core.records import RecordAttr

SCHEDULE_CHOICES = {
    "tile_m": range(16, 257, 16),
    "tile_n": range(16, 257, 16),
    "pingpong": (False, True),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2, 4, 8),
    "stages": range(2, 17),
    "epilogue_n": (16, 32, 64),
    "input_stages": range(1, 17),
    "output_stages": range(1, 5),
    "raster_swizzle": range(1, 1025),
    "split_k": (1, 2, 4, 8),
    "swap": (False, True),
    "raster_order": ("rows", "columns"),
    "dynamic": (False, True),
    "stream_k": (False, True),
    "staged_scales": (False, True),
    "mainloop": MAINLOOPS,
    "warps_m": (1, 2, 3, 4, 6, 8),
    "warps_n": (1, 2, 4),
    "stage_depth": (64, 128),
}
"""Every value that each field of a schedule can have. Each mainloop allows some of them."""
SCHEDULE_ALIASES = {"panel": "raster_swizzle", "order": "raster_order"}
"""Other names for fields, which options, IR and tuning files may use."""
_REQUIRED = ("tile_m", "tile_n", "pingpong")


def canonical_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The same fields, each under its main name. Raises CompileError if one comes under both."""
    for alias, name in SCHEDULE_ALIASES.items():
        if alias in fields and name in fields:
            raise CompileError(f"{alias} is another name for {name}; give one of them")
    return {SCHEDULE_ALIASES.get(name, name): value for name, value in fields.items()}


def check_fields(fields: Mapping[str, Any]) -> None:
    """Raises ValueError unless these are fields of a schedule, each with a value that it can have."""
    for name, value in fields.items():
        if name not in SCHEDULE_CHOICES:
            raise ValueError(f"a schedule has no field {name!r}; it has {', '.join(SCHEDULE_CHOICES)}")
        if not (kind := ScheduleAttr.fields[name]).accepts(value):
            raise ValueError(f"{name} must be {kind.description}, not {value!r}")


def _kind(choices: Sequence[Any]) -> Kind:
    return (
        BOOL if type(choices[0]) is bool else one_of(*choices) if type(choices[0]) is str else among(choices)
    )


class ScheduleAttr(RecordAttr):
    """The fields of `fgc.backends.schedule.Schedule`, which has the defaults of those left out."""

    name = "tile.schedule"
    fields: ClassVar = {
        name: _kind(choices) if name in _REQUIRED else _kind(choices).optional()
        for name, choices in SCHEDULE_CHOICES.items()
    }

    @classmethod
    def of(cls, /, **given: Any) -> Self:
        return super().of(**canonical_fields(given))


class MajorsAttr(RecordAttr):
    """The axis of each operand that the mainloop reads as contiguous."""

    name = "tile.majors"
    fields: ClassVar = {"a": one_of("k", "m"), "b": one_of("k", "n")}

    @staticmethod
    def with_k_major(a: bool, b: bool) -> "MajorsAttr":
        return MajorsAttr.of(a="k" if a else "m", b="k" if b else "n")


class ViewAttr(RecordAttr):
    """What the host makes a tensor map from. `fgc.backends.plan.View` explains the fields."""

    name = "tile.view"
    fields: ClassVar = {
        "origin": list_of(DIM),
        "dims": list_of(list_of(tuple_of("[axis, step, size]", SIZE, DIM, DIM))),
        "box": list_of(SIZE),
        "swizzle": among((16, 32, 64, 128)),
        "written": BOOL.optional(False),
        "row_step": SIZE.optional(1),
        "tf32": BOOL.optional(False),
        "clipped": BOOL.optional(False),
        "shortened": BOOL.optional(False),
        "added": BOOL.optional(False),
        "optional": BOOL.optional(False),
        "l2_promotion": among((128, 256)).optional(128),
    }


class LaunchAttr(RecordAttr):
    """How to start a kernel. `fgc.backends.plan.Launch` explains the fields."""

    name = "tile.launch"
    fields: ClassVar = {
        "threads": SIZE,
        "cluster": SIZE,
        "shared_bytes": SIZE,
        "work": DIM,
        "spread": DIM,
        "most_clusters": SIZE.optional(),
        "only_copies": BOOL.optional(),
        "views": list_of(instance_of(ViewAttr)),
        "limited": list_of(DIM),
        "problem": tuple_of("a GEMM's batch, M, N and K", DIM, DIM, DIM, DIM).optional(),  # older text
        "sizes": list_of(STRING),
    }
