"""The `select-schedule` pass."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..backends.schedule import SHARED_BYTES, Schedule, SharedMemory
from ..backends.targets import TARGETS
from ..dialects import factors, tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from ..dialects.types import type_of
from . import evt_limits, tcgen05_schedule
from .cost_model import Problem, cycles, problem_of
from .tiling import WIDEST, Needs, needs_of
from .views import box_of, is_k_major, only_k_major, tile_view

_CHOICES = {
    "tile_m": (16, 32, 64, 128, 192, 256),
    "tile_n": range(16, 257, 16),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2, 4, 8),
    "stages": range(2, 17),
    "epilogue_n": (16, 32, 64),
    "input_stages": range(1, 17),
    "output_stages": range(1, 5),
    "panel": range(1, 1025),
    "split_k": (1, 2, 4, 8),
    "order": ("rows", "columns"),
    "mainloop": ("wgmma", "mma_sync", "tcgen05"),
}
_SWITCHES = ("pingpong", "swap", "dynamic")
_TILING = {field.name for field in dataclasses.fields(Schedule)} - {"input_stages", "output_stages", "panel"}
_MOST_VECTORS = 8
_PANEL_ROWS = 2048
_GOOD_STAGES = 4


@dataclass(frozen=True)
class SelectSchedule(ModulePass):
    """Choose each GEMM's tile, cluster and pipelines, and the route of each load and store."""

    name = "select-schedule"

    target: str = "sm_90a"
    backend: Literal["cutedsl", "evt"] = "cutedsl"
    size_class: Literal["general", "thin", "tiny", "short", "small", "deep", "vast"] = "general"
    flipped: int = 0
    """Bits 2i and 2i + 1 are set where GEMM i's A and B come as transposed views."""
    tile_m: int | None = None
    tile_n: int | None = None
    pingpong: bool | None = None
    cluster_m: int | None = None
    cluster_n: int | None = None
    stages: int | None = None
    epilogue_n: int | None = None
    input_stages: int | None = None
    output_stages: int | None = None
    panel: int | None = None
    split_k: int | None = None
    swap: bool | None = None
    order: Literal["rows", "columns"] | None = None
    dynamic: bool | None = None
    mainloop: Literal["wgmma", "mma_sync", "tcgen05"] | None = None

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {self.target!r}")
        check_fields(self.pinned)

    @property
    def tcgen05(self) -> bool:
        """Whether the GEMMs are CUTLASS's for Blackwell."""
        return self.backend == "evt" and TARGETS[self.target].tcgen05

    @property
    def pinned(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(Schedule))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                derived = dict(function.attr("derived"))
                gemms = (kernel for kernel in function.kernels if isinstance(kernel, tile.GemmOp))
                for i, gemm in enumerate(gemms):
                    schedule = self.for_gemm(i)._schedule(gemm, self.flipped >> 2 * i)
                    derived |= gemm.partial_counts((schedule.tile_m, schedule.tile_n // gemm.accumulators))
                set_attr(function, "target", self.target)
                set_attr(function, "derived", derived or None)

    def for_gemm(self, number: int) -> "SelectSchedule":
        """The options for one GEMM of a function. Tuning overrides it, to pin each GEMM apart."""
        return self

    def likely_sizes(self) -> Sequence[Mapping[str, int]]:
        """The sizes of the calls to expect. With none, the size class and the program's bounds stand in."""
        return ()

    def ranked(self, gemm: tile.GemmOp, flipped: int) -> list[tuple[float, Schedule]]:
        """For tuning: each legal tiling with its cycles, best first."""
        if self.tcgen05:
            return tcgen05_schedule.ranked(gemm, self.pinned, self.size_class, self.likely_sizes())
        legal, k_major = self._legal(gemm, flipped)
        problem = problem_of(gemm, self.size_class, self.backend, self.likely_sizes())
        return _ranked(problem, legal, k_major)

    def _legal(self, gemm: tile.GemmOp, flipped: int) -> tuple[list[Schedule], tuple[bool, ...]]:
        matmul, needs = gemm.all(tile.MatmulOp)[0], needs_of(gemm)
        if self.mainloop == "tcgen05":
            raise error(gemm, 'mainloop=tcgen05 needs the "evt" backend, and sm_100a, sm_103a or sm_110a')
        if self.backend == "evt" and not TARGETS[self.target].wgmma:
            raise error(gemm, f"the evt backend cannot build for {self.target}; {evt_limits.OTHER_BACKEND}")
        k_major = tuple(
            only or is_k_major(index) != bool(flipped >> i & 1)
            for i, (index, only) in enumerate(zip(matmul.indices, only_k_major(gemm), strict=True))
        )
        tilings = list(self._tilings(needs))
        objections = [_objection(each, needs, matmul) for each in tilings]
        legal = [each for each, objection in zip(tilings, objections, strict=True) if objection is None]
        # Larger clusters leave some of the GPU idle, so they serve only where asked for.
        legal = [each for each in legal if 1 in (each.cluster_m, each.cluster_n)] or legal
        if legal and self.backend == "evt":
            legal, k_major = self._for_evt(gemm, legal, k_major)
        if not legal:
            fields = ", ".join(f"{name}={str(value).lower()}" for name, value in self.pinned.items())
            reason = min(filter(None, objections), key=lambda text: text.startswith("tile_"))
            raise error(gemm, f"no schedule has {fields}: {reason}")
        return legal, k_major

    def _schedule(self, gemm: tile.GemmOp, flipped: int) -> Schedule:
        if self.tcgen05:
            return tcgen05_schedule.record(gemm, self.ranked(gemm, flipped)[0][1], flipped)
        legal, k_major = self._legal(gemm, flipped)
        problem = problem_of(gemm, self.size_class, self.backend, self.likely_sizes())
        staging = _Staging(gemm, needs_of(gemm), self.pinned)
        # Only the front runners on a few shapes are estimated on all, and then have shared memory divided.
        for shapes, kept in ((problem.shapes[:: len(problem.shapes) // 4 + 1], 64), (problem.shapes, 16)):
            legal = [each for _, each in _ranked(replace(problem, shapes=shapes), legal, k_major)[:kept]]
        plans = [staging.plan(each) for each in legal]
        schedule, routes = min(plans, key=lambda plan: (-len(plan[1]), cycles(problem, plan[0], k_major)))
        panel = self.panel or max(_PANEL_ROWS // (schedule.tile_m * schedule.cluster_m), 1)
        schedule = replace(schedule, panel=panel)
        for access in gemm.all(tile.AccessOp):
            set_attr(access, "via", routes.get(access, "direct"))
        set_attr(gemm, "schedule", dataclasses.asdict(schedule))
        set_attr(gemm, "k_major", k_major)
        return schedule

    def _for_evt(
        self, gemm: tile.GemmOp, legal: list[Schedule], k_major: tuple[bool, ...]
    ) -> tuple[list[Schedule], tuple[bool, ...]]:
        """Those that the EVT backend can print. If none can load B as it lies, B is made K-major."""
        evt_limits.check_ops(gemm)
        if (matmul := gemm.all(tile.MatmulOp)[0]).widens:
            what = f"fp4 or microscaled operands on {self.target}"
            raise error(matmul, f"the evt backend cannot multiply {what}; {evt_limits.OTHER_BACKEND}")
        if self.mainloop == "mma_sync":
            raise error(gemm, f"the evt backend has no mainloop on mma.sync; {evt_limits.OTHER_BACKEND}")
        for name in self.pinned.keys() & evt_limits.CUTLASS_DECIDES:
            raise error(gemm, f"the evt backend cannot pin {name}; {evt_limits.OTHER_BACKEND}")
        needs = needs_of(gemm)
        for b_k_major in (k_major[1], True):
            if kept := [each for each in legal if evt_limits.objection(each, needs, b_k_major) is None]:
                return [each for each in kept if each.tile_n in evt_limits.WIDTHS] or kept, (
                    k_major[0],
                    b_k_major,
                )
        plainest = min(legal, key=lambda each: each.swap)
        raise error(gemm, str(evt_limits.objection(plainest, needs, True)))

    def _tilings(self, needs: Needs) -> Iterator[Schedule]:
        pinned, covered = self.pinned, needs.axes[1].covers is not None
        options = {
            **{name: field_values(name) for name in ("tile_m", "tile_n", "pingpong", "cluster_m", "split_k")},
            "cluster_n": (1, 2, 4, 8) if covered else (1, 2),
            "swap": (False, True),
        } | {name: [pinned[name]] for name in pinned.keys() & _TILING}
        for values in itertools.product(*options.values()):
            fields = dict(zip(options, values, strict=True))
            # Each of these is refused anyway, and is tried only if it is pinned, for the sake of the message.
            splits = fields["split_k"] > 1 and "split_k" not in pinned
            shares = fields["cluster_m"] * fields["cluster_n"] > 1
            swaps = fields["swap"] and "swap" not in pinned
            if not (splits and shares) and not (swaps and fields["tile_m"] > 64):
                yield Schedule(**fields)


def field_values(name: str) -> list[Any]:
    """Every value that a field of a schedule can have."""
    return list(_CHOICES.get(name, (False, True)))


def check_fields(fields: dict[str, Any]) -> None:
    """Raises ValueError unless these are fields of a schedule, each with a value that it can have."""
    for name, value in fields.items():
        if name in _SWITCHES:
            if type(value) is not bool:
                raise ValueError(f"{name} must be true or false, not {value!r}")
        elif name not in _CHOICES:
            raise ValueError(f"a schedule has no field {name!r}; it has {', '.join((*_CHOICES, *_SWITCHES))}")
        elif value not in (choices := _CHOICES[name]) or type(value) is not type(choices[0]):
            listed = ", ".join(map(str, choices if len(choices) < 7 else (*choices[:2], "...", choices[-1])))
            raise ValueError(f"{name} must be one of {listed}, not {value!r}")


def _ranked(
    problem: Problem, tilings: list[Schedule], k_major: tuple[bool, ...]
) -> list[tuple[float, Schedule]]:
    estimates = ((cycles(problem, _roughly(each), k_major), each) for each in tilings)
    return sorted(estimates, key=lambda pair: pair[0])


def _roughly(tiling: Schedule) -> Schedule:
    """A tiling with the pipelines that it is likely to get."""
    stages = SHARED_BYTES * 7 // 8 // tiling.stage_bytes
    return replace(tiling, stages=stages, epilogue_n=math.gcd(tiling.tile_n, 32), input_stages=2)


def _objection(schedule: Schedule, needs: Needs, matmul: tile.MatmulOp) -> str | None:
    width = schedule.tile_n // needs.accumulators
    if schedule.swap:
        if schedule.tile_m > 64:
            return "tile_m is at most 64 where the operands are swapped"
        if schedule.tile_n % 64 or (matmul.scales and width % 64):
            unit = 64 * (needs.accumulators if matmul.scales else 1)
            return f"tile_n must be a multiple of {unit} where the operands are swapped"
        if schedule.tile_m < 8 * schedule.cluster_n:
            return "each block of a cluster loads at least 8 rows"
    elif schedule.tile_m < 64:
        return "tile_m is at least 64 unless the operands are swapped"
    elif schedule.tile_n > WIDEST.get((schedule.tile_m, schedule.pingpong), 0):
        return "the accumulator does not fit the registers"
    if schedule.cluster > 8:
        return "a cluster has at most 8 blocks"
    if schedule.split_k > 1 and matmul.ends:
        return "a grouped product cannot split K"
    if schedule.split_k > 1 and schedule.sharers > 1:
        return "the cluster that splits K has one block along M and along N"
    if reason := needs.objection(schedule):
        return reason
    fits = width // schedule.warps_across % schedule.epilogue_n == 0
    return None if fits else "epilogue_n must divide the columns that a warp has of an accumulator"


def schedule_of(gemm: tile.GemmOp, user: str) -> Schedule:
    """The schedule that this pass has recorded, checked again in case it was written by hand."""
    fields = gemm.attr("schedule")
    if fields is None or len(gemm.attr("k_major") or ()) != 2:
        raise error(gemm, f"{user} needs a schedule; run select-schedule first")
    try:
        check_fields(fields)
        if missing := {"tile_m", "tile_n", "pingpong"} - fields.keys():
            raise ValueError(f"it lacks {min(missing)}")
        if (schedule := Schedule(**fields)).mainloop == "tcgen05":
            return tcgen05_schedule.checked(gemm, schedule)
        if reason := _objection(schedule, needs_of(gemm), gemm.all(tile.MatmulOp)[0]):
            raise ValueError(reason)
        if any(
            only and not given for only, given in zip(only_k_major(gemm), gemm.attr("k_major"), strict=True)
        ):
            raise ValueError("these operands can only be K-major")
    except ValueError as fault:
        raise error(gemm, f"the schedule is not valid: {fault}") from None
    return schedule


def shared_memory(schedule: Schedule, needs: Needs, routes: dict[tile.AccessOp, str]) -> SharedMemory:
    boxes = [box_of(op) for op, route in routes.items() if route == "tma"]
    vectors = sum(len(op.values) for op, route in routes.items() if route == "shared")
    layout = schedule.layout(needs.accumulators)
    return SharedMemory(schedule, layout, boxes, vectors, needs.exchanges_for(schedule))


def is_vector(op: tile.AccessOp) -> bool:
    """Whether a load depends on the column alone, and so can be staged once for a tile."""
    along = set(factors.sources(op.index)) - {"b"}
    return isinstance(op, tile.LoadOp) and along == {"n"} and type_of(op.tensor).element.bits <= 32


class _Staging:
    """Divides shared memory between the mainloop's stages and the epilogue's rings."""

    def __init__(self, gemm: tile.GemmOp, needs: Needs, pinned: dict[str, Any]) -> None:
        self.gemm, self.needs, self.pinned = gemm, needs, pinned
        accesses = sorted(gemm.all(tile.AccessOp), key=lambda op: isinstance(op, tile.LoadOp))
        self.vectors = [op for op in accesses if is_vector(op) and len(op.values) <= 2][:_MOST_VECTORS]
        self.boxed = {
            width: [op for op in accesses if tile_view(op, width, gemm.facts)]
            for width in _CHOICES["epilogue_n"]
        }
        self.narrowest = min((box_of(op).bits for ops in self.boxed.values() for op in ops), default=16)

    def _room(self, schedule: Schedule, routes: dict[tile.AccessOp, str]) -> int:
        """How many stages fit beside the epilogue."""
        spare = SHARED_BYTES - shared_memory(schedule, self.needs, routes).size
        return schedule.stages + spare // (schedule.stage_bytes + 16)

    def _widths(self, schedule: Schedule) -> list[int]:
        """Sub-tile widths, best first: those at which TMA can move the most, in rows of about 64 bytes."""
        width = schedule.tile_n // self.needs.accumulators // schedule.warps_across
        options = [self.pinned["epilogue_n"]] if "epilogue_n" in self.pinned else _CHOICES["epilogue_n"]
        widths = [each for each in options if width % each == 0]
        ideal = max(512 // self.narrowest, 32)
        most = max(len(self.boxed[each]) for each in widths)
        best = next(self.boxed[each] for each in widths if len(self.boxed[each]) == most)
        return sorted((w for w in widths if self.boxed[w] == best), key=lambda w: abs(math.log2(w / ideal)))

    def plan(self, tiling: Schedule) -> tuple[Schedule, dict[tile.AccessOp, str]]:
        widths = self._widths(tiling)
        rings = {name: value for name, value in self.pinned.items() if name.endswith("_stages")}
        options = [
            replace(
                tiling, **{"epilogue_n": width, "input_stages": inputs, "output_stages": outputs, **rings}
            )
            for inputs, outputs in ((2, 2), (2, 1), (1, 1))
            for width in widths
        ]
        if tiling.pingpong:  # it can wait for its rings, and gains more from rows that fill memory's bursts
            options.sort(key=lambda each: each.epilogue_n * self.narrowest < 512)
        routes = dict.fromkeys(self.vectors, "shared") | dict.fromkeys(self.boxed[widths[0]], "tma")
        least = self.pinned.get("stages", 3)
        while routes and max(self._room(each, routes) for each in options) < least:
            routes.popitem()
        rooms = [self._room(each, routes) for each in options]
        wanted = min(self.pinned.get("stages", _GOOD_STAGES), max(rooms))
        schedule, room = next(each for each in zip(options, rooms, strict=True) if each[1] >= wanted)
        loads = any(isinstance(op, tile.LoadOp) and route == "tma" for op, route in routes.items())
        # Waiting for inputs costs more than a mainloop stage beyond the first few gains.
        while loads and "input_stages" not in rings and schedule.input_stages < 4:
            deeper = replace(schedule, input_stages=schedule.input_stages + 1)
            if self._room(deeper, routes) < wanted:
                break
            schedule, room = deeper, self._room(deeper, routes)
        return replace(schedule, stages=self.pinned.get("stages", min(room, max(_CHOICES["stages"])))), routes
