"""What the compiler asks of a mainloop: its constraints, its schedules, their cost, and its source."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple

from ...backends.schedule import Schedule
from ...backends.targets import Target
from ...backends.variant import OperandLayouts
from ...dialects import epi, tile
from .built_tiles import BuiltTiles
from .estimate import Estimate, Estimates, geometric_means
from .problem import Problem, Shape, likely_shapes, problem_of
from .staging import CopyKinds
from .tiling import Needs

RASTER_ROWS = 2048
"""How many rows the tiles that run together cover, so that their operands stay in L2."""
_BEST_OVERALL, _BEST_AT_A_SHAPE = 16, 3
_COLUMN_UNIT = 16
_WIDEST_SEARCHED = 1 << 16


@dataclass(frozen=True)
class Request:
    """One GEMM to schedule. With no `sizes`, the size class and the program's bounds stand in for them."""

    gemm: tile.GemmOp
    arch: str
    target: Target
    backend: str
    pinned: Mapping[str, Any]
    size_class: str
    sizes: Sequence[Mapping[str, int]]
    layouts: OperandLayouts
    built: BuiltTiles
    fast_math: bool

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.gemm, self.backend, self.fast_math)

    @functools.cached_property
    def shapes(self) -> Sequence[Shape]:
        return likely_shapes(self.gemm, self.size_class, self.sizes)


class Option(NamedTuple):
    """A whole way to run a GEMM."""

    estimate: Estimate
    schedule: Schedule
    copy_kinds: CopyKinds
    k_major: tuple[bool, ...]


class Tilings(NamedTuple):
    """The tilings that suit a request, and why each of the others does not."""

    legal: Sequence[Schedule]
    objections: Sequence[str]


class Mainloop(ABC):
    """One generation's mainloop on one backend. `mainloops.py` lists the instances."""

    name: ClassVar[str]
    """Its tensor-core instruction, which is a schedule's `mainloop`."""
    backend: ClassVar[str]
    requirements: ClassVar[str]
    """Completes "mainloop=NAME needs ..."."""
    widest: ClassVar[Mapping[int, int]]
    """For each tile_m that can hold reductions, the largest tile_n."""
    own_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of a schedule that only it has. Pinning one selects it."""
    fixed_fields: ClassVar[tuple[str, ...]] = ()
    """Those that its library decides, and so cannot be pinned or tuned."""
    register_fields: ClassVar[tuple[str, ...]]
    """Those that decide how many accumulator registers a thread has."""
    row_ctas: ClassVar[int] = 1
    """How many CTAs of a cluster can share the rows of a reduction."""
    pointwise_only: ClassVar[bool] = False
    """Whether its epilogue has one accumulator and no reductions, and stores 8 to 32 bits an element."""
    blocked_scales: ClassVar[bool] = False
    """Whether its tensor cores read MX and NVFP4 scales themselves, in the `to_blocked` layout."""
    sums_scaled: ClassVar[bool] = False
    """Whether each term of a sum of GEMMs can have block scales of its own."""
    takes_unaligned: ClassVar[bool] = False
    """Whether it reads operands that TMA cannot take."""
    takes_prologues: ClassVar[bool] = True
    """If not, fusion makes none where it is pinned."""
    gives_way: ClassVar[bool] = False
    """Whether the next mainloop serves where it has no schedule, with the pins, for a kernel."""
    is_implied: ClassVar[bool] = True
    """Whether its name means it in a function with no `backend`. Released IR has such schedules."""
    weights: ClassVar[Any] = None
    """Those of its cost model, if it has one."""

    # Constraints

    @abstractmethod
    def runs(self, target: Target, widens: bool) -> bool:
        """`widens` is whether the operands are fp4 or microscaled."""

    def claims(self, op: epi.MatmulLikeOp | tile.GemmOp) -> bool:
        """Whether it takes this GEMM from those that `run`, on any target."""
        return False

    def lacks(self, op: epi.MatmulLikeOp | tile.GemmOp, target: Target) -> str | None:
        """What it cannot take of a GEMM's operands. The answer is the same before and after fusion."""
        return None

    @abstractmethod
    def tiles(self, needs: Needs, target: Target) -> Iterator[Schedule]:
        """Tiles that hold these accumulators and reductions. There is one if any schedule has one."""

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (the instances live as long as the process)
    def fits(self, needs: Needs, target: Target) -> bool:
        return any(self.tiles(needs, target))

    def misfit(self, needs: Needs, target: Target) -> str:
        """The limit that rules these needs out, and what they ask: "needs tile_n = 768; the limit is 256"."""
        rows, columns = needs.axes
        heights = [height for height in sorted(self.widest) if rows.allows(height)]
        if not heights:
            return f"needs a tile_m that {rows.text}; the choices are {_listed(sorted(self.widest))}"
        unit, ctas = math.lcm(_COLUMN_UNIT, columns.multiple), 1 if needs.one_cta else self.row_ctas
        widths = range(unit, _WIDEST_SEARCHED, unit)
        width = next((each for each in widths if columns.allows(each, ctas) and needs.lines_up(each)), None)
        limit = max(self.widest[height] for height in heights)
        if width is None:
            return f"needs a multiple of {_COLUMN_UNIT} columns that {columns.text}; the limit is {limit}"
        if (tile_n := width * needs.accumulators) > limit:
            shared = f" in each of {ctas} CTAs" * (ctas > 1 and columns.covers is not None)
            narrowed = f" with tile_m = {_listed(heights)}" * (limit < max(self.widest.values()))
            return f"needs tile_n = {tile_n}{shared}; the limit is {limit}{narrowed}"
        if (size := self.least_shared_bytes(needs, heights[0], tile_n)) > target.shared_bytes:
            return f"needs {size} bytes of shared memory; the limit is {target.shared_bytes}"
        return f"needs a tile of {heights[0]} x {tile_n} or a multiple, and this mainloop has none that fits"

    def least_shared_bytes(self, needs: Needs, tile_m: int, tile_n: int) -> int:
        """For the fewest stages of such a tile, and the tables through which its reductions meet."""
        return needs.shared_memory(Schedule(tile_m, tile_n, pingpong=False)).size

    @abstractmethod
    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        """The schedule with these fields, which may have been written by hand. Raises ValueError."""

    # Candidate schedules, and their cost

    @abstractmethod
    def tilings(self, request: Request) -> Tilings:
        """Raises CompileError if the GEMM or a pin rules out the mainloop itself."""

    @abstractmethod
    def rough_estimates(self, request: Request, legal: Sequence[Schedule]) -> Mapping[Schedule, Estimate]:
        """For each tiling that it can print, with the pipelines that the tiling is likely to get."""

    @abstractmethod
    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        """The `front_runners` among the tilings, with their pipelines and copy kinds decided."""

    @abstractmethod
    def estimate(self, request: Request, schedule: Schedule, weights: Any = None) -> Estimate:
        """For a whole schedule, with the copy kinds that the GEMM has, and apart from the host's copies.

        `weights` stand in for the model's own, to fit them.
        """

    def free_fields(self, schedule: Schedule) -> dict[str, Any]:
        """Those that are fgc's to decide. Pinning them gives the same schedule again."""
        fixed = {*self.fixed_fields, *["mainloop"] * (self.backend == "evt")}  # it has one for each target
        return {name: value for name, value in asdict(schedule).items() if name not in fixed}

    # Output

    @abstractmethod
    def emit(
        self, gemm: tile.GemmOp, schedule: Schedule, target: Target, number: int, fast_math: bool
    ) -> None:
        """Replaces a GEMM, which is kernel `number` of its module, with a `tile.launch`."""

    @abstractmethod
    def describe(self, gemm: tile.GemmOp, schedule: Schedule) -> str:
        """The schedule in a few words, for `fgc explain`."""


def _listed(numbers: Sequence[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, numbers[:-1])), str(numbers[-1])]))


def front_runners(estimates: Mapping[Schedule, Estimate], shapes: Sequence[Shape]) -> list[Schedule]:
    """The few that are best over all the shapes, and the few that are best at each."""
    tilings, table = list(estimates), Estimates(list(estimates.values())).cycles(shapes)
    overall = sorted(range(len(tilings)), key=geometric_means(table).__getitem__)[:_BEST_OVERALL]
    at_each = table.argsort(axis=0, kind="stable")[:_BEST_AT_A_SHAPE].ravel().tolist()
    return [tilings[i] for i in dict.fromkeys([*overall, *at_each])]


def finished(options: Iterable[Option], pinned: Mapping[str, Any]) -> Iterator[Option]:
    """Those that move the most tensors through shared memory, each with its raster swizzle."""
    options = list(options)
    most = max(len(option.copy_kinds) for option in options)
    for option in (each for each in options if len(each.copy_kinds) == most):
        s = option.schedule
        swizzle = pinned.get("raster_swizzle", max(RASTER_ROWS // (s.tile_m * s.cluster_m), 1))
        yield option._replace(schedule=replace(s, raster_swizzle=swizzle))
