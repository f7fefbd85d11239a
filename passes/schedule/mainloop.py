"""What the compiler asks of a mainloop: its constraints, its schedules, their cost, and its source."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from ...backends.schedule import Schedule, SharedMemory
from ...backends.targets import Target
from ...backends.variant import OperandLayouts
from ...dialects import tile
from .built_tiles import BuiltTiles
from .problem import Problem, problem_of
from .staging import CopyKinds
from .tiling import Needs

_RASTER_ROWS = 2048
"""How many rows the tiles that run together cover, so that their operands stay in L2."""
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

    @functools.cached_property
    def problem(self) -> Problem:
        return replace(problem_of(self.gemm, self.size_class, self.backend, self.sizes), built=self.built)


class Option(NamedTuple):
    """A whole way to run a GEMM. Its cycles include any copies of unaligned tensors."""

    cycles: float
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
    takes_unaligned: ClassVar[bool] = False
    """Whether it reads operands that TMA cannot take."""
    weights: ClassVar[Any] = None
    """Those of its cost model, if it has one."""

    # Constraints

    @abstractmethod
    def runs(self, target: Target, widens: bool) -> bool:
        """`widens` is whether the operands are fp4 or microscaled."""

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
        s = Schedule(tile_m, tile_n, pingpong=False)
        return SharedMemory(s, s.layout(needs.accumulators), [], 0, needs.exchanges_for(s)).size

    @abstractmethod
    def checked(self, gemm: tile.GemmOp, fields: Mapping[str, Any], target: Target) -> Schedule:
        """The schedule with these fields, which may have been written by hand. Raises ValueError."""

    # Candidate schedules, and their cost

    @abstractmethod
    def tilings(self, request: Request) -> Tilings:
        """Raises CompileError if the GEMM or a pin rules out the mainloop itself."""

    @abstractmethod
    def ranked(self, request: Request, legal: Sequence[Schedule]) -> list[tuple[float, Schedule]]:
        """Each tiling with its estimated cycles, the best first."""

    @abstractmethod
    def options(self, request: Request, legal: Sequence[Schedule]) -> Iterable[Option]:
        """The best tilings, with their pipelines and copy kinds decided."""

    def estimator(self, request: Request, schedule: Schedule) -> Callable[[Any], float]:
        """A whole schedule's cycles as a function of the `weights`, for fitting them."""
        raise NotImplementedError(f"mainloop={self.name} has no cost model")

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


def by_cycles(estimates: Iterable[tuple[float, Schedule]]) -> list[tuple[float, Schedule]]:
    return sorted(estimates, key=lambda pair: pair[0])


def best_option(options: Iterable[Option], pinned: Mapping[str, Any]) -> Option:
    """The fastest of those that move the most tensors through shared memory, with its raster swizzle."""
    best = min(options, key=lambda option: (-len(option.copy_kinds), option.cycles))
    swizzle = pinned.get(
        "raster_swizzle", max(_RASTER_ROWS // (best.schedule.tile_m * best.schedule.cluster_m), 1)
    )
    return best._replace(schedule=replace(best.schedule, raster_swizzle=swizzle))
