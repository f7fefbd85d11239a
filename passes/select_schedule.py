"""The `select-schedule` pass."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..backends.portable_schedule import PortableSchedule
from ..backends.schedule import SHARED_BYTES, Schedule
from ..backends.targets import TARGETS
from ..dialects import tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from . import evt_limits, portable_cost, portable_tiling, tcgen05_schedule
from .built_tiles import BuiltTiles
from .cost_model import Problem, cycles, problem_of
from .probes import Unaligned, expected_k_major, flips_of
from .staging import EPILOGUE_WIDTHS, MOST_STAGES, Routes, Staging
from .tiling import WIDEST, Needs, needs_of
from .views import only_k_major

_CHOICES = {
    "tile_m": (16, 32, 64, 128, 192, 256),
    "tile_n": range(16, 257, 16),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2, 4, 8),
    "stages": range(2, MOST_STAGES + 1),
    "epilogue_n": EPILOGUE_WIDTHS,
    "input_stages": range(1, 17),
    "output_stages": range(1, 5),
    "panel": range(1, 1025),
    "split_k": (1, 2, 4, 8),
    "order": ("rows", "columns"),
    "mainloop": ("wgmma", "mma_sync", "tcgen05"),
    **portable_tiling.CHOICES,
}
_SWITCHES = ("pingpong", "swap", "dynamic")
_TILING = {field.name for field in dataclasses.fields(Schedule)} - {"input_stages", "output_stages", "panel"}
_PANEL_ROWS = 2048


class _Option(NamedTuple):
    """A whole way to run a GEMM. Its cycles include any copies."""

    cycles: float
    schedule: Schedule
    routes: Routes
    k_major: tuple[bool, ...]


@dataclass(frozen=True)
class SelectSchedule(ModulePass):
    """Choose each GEMM's mainloop, tile, cluster and pipelines, and the route of each load and store."""

    name = "select-schedule"

    target: str = "sm_90a"
    backend: Literal["cutedsl", "evt"] = "cutedsl"
    size_class: Literal["general", "thin", "tiny", "short", "small", "deep", "vast"] = "general"
    flipped: int = 0
    """Bits 2i and 2i + 1 are set where GEMM i's A and B come as transposed views. Bits 30 + 3i and the next
    two are set where TMA cannot take its A, its B, or a full-size input or output."""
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
    warps_m: int | None = None
    warps_n: int | None = None
    stage_depth: int | None = None

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {self.target!r}")
        check_fields(self.pinned)

    @property
    def tcgen05(self) -> bool:
        """Whether the GEMMs are CUTLASS's for Blackwell."""
        return self.backend == "evt" and TARGETS[self.target].tcgen05

    @property
    def only_portable(self) -> bool:
        """Whether the target or the pins leave no other mainloop."""
        pins = self.mainloop == "mma_sync" or bool(self.pinned.keys() & portable_tiling.CHOICES)
        return self.backend == "cutedsl" and (pins or not TARGETS[self.target].wgmma)

    @property
    def pinned(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(PortableSchedule))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                derived = dict(function.attr("derived"))
                gemms = (kernel for kernel in function.kernels if isinstance(kernel, tile.GemmOp))
                for i, gemm in enumerate(gemms):
                    schedule = self.for_gemm(i)._schedule(gemm, flips_of(self.flipped, i))
                    derived |= gemm.partial_counts((schedule.tile_m, schedule.tile_n // gemm.accumulators))
                set_attr(function, "target", self.target)
                set_attr(function, "derived", derived or None)

    def for_gemm(self, number: int) -> "SelectSchedule":
        """The options for one GEMM of a function. Tuning overrides it, to pin each GEMM apart."""
        return self

    def likely_sizes(self) -> Sequence[Mapping[str, int]]:
        """The sizes of the calls to expect. With none, the size class and the program's bounds stand in."""
        return ()

    def built_tiles(self, gemm: tile.GemmOp) -> BuiltTiles:
        """What earlier builds of a GEMM have shown."""
        return BuiltTiles()

    def ranked(self, gemm: tile.GemmOp, flipped: int) -> list[tuple[float, Schedule]]:
        """For tuning: each legal tiling with its cycles, best first."""
        if self.tcgen05:
            return tcgen05_schedule.ranked(gemm, self.pinned, self.size_class, self.likely_sizes())
        problem = problem_of(gemm, self.size_class, self.backend, self.likely_sizes())
        hopper, portable = self._legal(gemm)
        unaligned, found = self._unaligned(gemm), []
        if hopper:
            hopper, k_major = self._with_majors(gemm, hopper, flipped)
            copies = portable_cost.copy_cycles(problem, unaligned._replace(epilogue=False))
            found = [(estimate + copies, each) for estimate, each in _ranked(problem, hopper, k_major)]
        return sorted(found + self._ranked_portable(gemm, problem, portable), key=lambda pair: pair[0])

    def _unaligned(self, gemm: tile.GemmOp) -> Unaligned:
        function = gemm.parent_op()
        assert isinstance(function, tile.FuncOp)
        gemms = [kernel for kernel in function.kernels if isinstance(kernel, tile.GemmOp)]
        return Unaligned.of(self.flipped * (self.backend == "cutedsl"), gemms.index(gemm))

    def _mainloops(self, gemm: tile.GemmOp) -> tuple[bool, bool]:
        """Whether to consider Hopper's mainloop, and the portable one."""
        if self.mainloop == "tcgen05":
            raise error(gemm, 'mainloop=tcgen05 needs the "evt" backend, and sm_100a, sm_103a or sm_110a')
        if self.backend == "evt":
            if not TARGETS[self.target].wgmma:
                raise error(
                    gemm, f"the evt backend cannot build for {self.target}; {evt_limits.OTHER_BACKEND}"
                )
            return True, False
        if self.only_portable or gemm.all(tile.MatmulOp)[0].widens:
            if self.mainloop == "wgmma":
                limits = "sm_90a, no fp4 or microscaled operands, and no pins of the portable mainloop"
                raise error(gemm, f"mainloop=wgmma needs {limits}")
            return False, True
        unaligned = self._unaligned(gemm)
        return True, self.mainloop is None and (unaligned.a or unaligned.b)

    def _legal(self, gemm: tile.GemmOp) -> tuple[list[Schedule], list[PortableSchedule]]:
        """The tilings for Hopper's mainloop, and for the portable one."""
        matmul, needs = gemm.all(tile.MatmulOp)[0], needs_of(gemm)
        hopper, portable = self._mainloops(gemm)
        tilings = list(self._tilings(needs)) if hopper else []
        objections = [_objection(each, needs, matmul) for each in tilings]
        legal = [each for each, objection in zip(tilings, objections, strict=True) if objection is None]
        # Larger clusters leave some of the GPU idle, so they serve only where asked for.
        legal = [each for each in legal if 1 in (each.cluster_m, each.cluster_n)] or legal
        others, their_objections = ([], [])
        if portable:
            others, their_objections = portable_tiling.tilings(needs, self.pinned, TARGETS[self.target])
        if not legal and not others:
            reasons = filter(None, objections or their_objections)
            reason = min(reasons, key=lambda text: text.startswith("tile_"))
            fields = ", ".join(f"{name}={str(value).lower()}" for name, value in self.pinned.items())
            raise error(
                gemm, f"no schedule {f'has {fields}' if fields else f'suits {self.target}'}: {reason}"
            )
        return legal, others

    def _with_majors(
        self, gemm: tile.GemmOp, legal: list[Schedule], flipped: int
    ) -> tuple[list[Schedule], tuple[bool, ...]]:
        """The tilings that the backend can print, and whether A and B are then K-major."""
        lying = zip(only_k_major(gemm), _lying_k_major(gemm, flipped), strict=True)
        k_major = tuple(only or lies for only, lies in lying)
        return self._for_evt(gemm, legal, k_major) if self.backend == "evt" else (legal, k_major)

    def _schedule(self, gemm: tile.GemmOp, flipped: int) -> Schedule:
        if self.tcgen05:
            return tcgen05_schedule.record(gemm, self.ranked(gemm, flipped)[0][1], flipped)
        hopper, portable = self._legal(gemm)
        problem = problem_of(gemm, self.size_class, self.backend, self.likely_sizes())
        problem = replace(problem, built=self.built_tiles(gemm))
        staging = Staging(gemm, needs_of(gemm), self.pinned)
        options = [*self._on_hopper(staging, problem, hopper, flipped)] if hopper else []
        options += self._on_portable(staging, problem, portable, flipped)
        _, schedule, routes, k_major = min(options, key=lambda option: option.cycles)
        panel = self.panel or max(_PANEL_ROWS // (schedule.tile_m * schedule.cluster_m), 1)
        schedule = replace(schedule, panel=panel)
        for access in gemm.all(tile.AccessOp):
            set_attr(access, "via", routes.get(access, "direct"))
        set_attr(gemm, "schedule", dataclasses.asdict(schedule))
        set_attr(gemm, "k_major", k_major)
        return schedule

    def _on_hopper(
        self, staging: Staging, problem: Problem, legal: list[Schedule], flipped: int
    ) -> Iterator[_Option]:
        """The best that copies whatever TMA cannot take, and the best that copies only such operands."""
        legal, k_major = self._with_majors(staging.gemm, legal, flipped)
        unaligned = self._unaligned(staging.gemm)
        ways = [("tma", problem, unaligned)]
        if unaligned.epilogue:
            ways += [
                ("plain", portable_cost.with_plain_transfers(problem), unaligned._replace(epilogue=False))
            ]
        for mover, seen, copied in ways:
            # Only the front runners on a few shapes are estimated on all, and then divide shared memory.
            best = legal
            for shapes, kept in ((seen.shapes[:: len(seen.shapes) // 4 + 1], 64), (seen.shapes, 16)):
                best = [each for _, each in _ranked(replace(seen, shapes=shapes), best, k_major)[:kept]]
            copies = portable_cost.copy_cycles(problem, copied)
            plans = (staging.plan(each, mover) for each in best)
            yield _best(_Option(cycles(seen, s, k_major) + copies, s, routes, k_major) for s, routes in plans)

    def _loading(self, gemm: tile.GemmOp) -> portable_cost.Loading:
        matmul = gemm.all(tile.MatmulOp)[0]
        return portable_tiling.loading_of(matmul, TARGETS[self.target], self._unaligned(gemm))

    def _ranked_portable(
        self, gemm: tile.GemmOp, problem: Problem, legal: list[PortableSchedule]
    ) -> list[tuple[float, PortableSchedule]]:
        few, loading = (
            replace(problem, shapes=problem.shapes[:: len(problem.shapes) // 6 + 1]),
            self._loading(gemm),
        )
        estimates = ((portable_tiling.estimate(few, loading, each, self.pinned), each) for each in legal)
        return sorted(estimates, key=lambda pair: pair[0])

    def _on_portable(
        self, staging: Staging, problem: Problem, legal: list[PortableSchedule], flipped: int
    ) -> list[_Option]:
        gemm, loading = staging.gemm, self._loading(staging.gemm)
        k_major = _lying_k_major(gemm, flipped)
        options = [
            _Option(portable_cost.cycles(problem, loading, schedule, size), schedule, routes, k_major)
            for _, tiling in self._ranked_portable(gemm, problem, legal)[:6]
            for schedule, routes, size in portable_tiling.plans(staging, tiling, loading.target)
        ]
        return [_best(options)] if options else []

    def _for_evt(
        self, gemm: tile.GemmOp, legal: list[Schedule], k_major: tuple[bool, ...]
    ) -> tuple[list[Schedule], tuple[bool, ...]]:
        """Those that the EVT backend can print. If none can load B as it lies, B is made K-major."""
        evt_limits.check_ops(gemm)
        if (matmul := gemm.all(tile.MatmulOp)[0]).widens:
            what = f"fp4 or microscaled operands on {self.target}"
            raise error(matmul, f"the evt backend cannot multiply {what}; {evt_limits.OTHER_BACKEND}")
        if self.mainloop == "mma_sync" or self.pinned.keys() & portable_tiling.CHOICES:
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


def _lying_k_major(gemm: tile.GemmOp, flipped: int) -> tuple[bool, ...]:
    return tuple(each != bool(flipped >> i & 1) for i, each in enumerate(expected_k_major(gemm)))


def _best(options: Iterable[_Option]) -> _Option:
    return min(options, key=lambda option: (-len(option.routes), option.cycles))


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
        if fields.get("mainloop") == "mma_sync":
            if reason := portable_tiling.objection(portable := PortableSchedule(**fields), needs_of(gemm)):
                raise ValueError(reason)
            return portable
        if foreign := fields.keys() & portable_tiling.CHOICES:
            raise ValueError(f"only the portable mainloop has {min(foreign)}")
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
