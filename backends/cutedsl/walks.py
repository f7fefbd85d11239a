"""Which tiles a GEMM has, in what order, and which share of K each one sums.

Work is numbered by clusters. They sweep panels of tiles back and forth, so that operands stay in L2.
"""

from collections.abc import Container
from dataclasses import dataclass, replace

from ..schedule import Schedule
from . import ptx
from .dsl import Value, as_value, constant
from .groups import Groups
from .program import Coordinates, Program


@dataclass(frozen=True)
class Job:
    """One block's tile. It takes `steps` stages from `k` on, and what lies past `extents` does not count."""

    origin: Coordinates
    extents: Coordinates
    k: Value
    steps: Value
    k_start: Value | None = None  # where TMA's own clipping is not enough: the first k that counts


class Walk:
    """Every tile sums all of K, or with `split_k` an equal share."""

    uniform = True
    """Whether all jobs have as many steps, and one thread can find them."""

    def __init__(
        self, program: Program, schedule: Schedule, width: int, depth: int, covered: Container[str]
    ) -> None:
        self.program, self.width, self.depth = program, width, depth
        self.schedule = s = schedule
        self.extents = extents = {name: extent.to("i32") for name, extent in program.extents.items()}
        # With K = 0 the one step loads from past the end of the operands, where TMA gives zeros.
        self.k_steps = ((extents["k"] + (depth * s.split_k - 1)) // (depth * s.split_k)).binary("maxui", 1)
        self.k_first = extents["k"].equals(0).select(depth, 0)
        self.tiles_m, self.tiles_n = (
            constant(1, "i32") if name in covered else (extents[name] + (span - 1)) // span
            for name, span in (("m", s.tile_m * s.cluster_m), ("n", width * s.cluster_n))
        )
        swizzle = program.parameters.swizzle
        most = self.tiles_m if s.order == "rows" else self.tiles_n
        self.panel = (swizzle > 0).select(swizzle, s.panel).binary("minui", most).to("i32")
        self.work = self.tiles_m * self.tiles_n * extents.get("b", 1)
        block = ptx.special("ctaid.x")
        self.first, self.clusters = block // s.cluster, ptx.special("nctaid.x") // s.cluster
        self.rank_m, self.rank_n = block % s.cluster_m, block // s.cluster_m % s.cluster_n
        self.rank_k = block % s.split_k
        if s.split_k > 1:
            self.k_first += self.rank_k * self.k_steps * depth

    def begin(self) -> None:
        """Reads what the walk needs from memory, once the stream's previous kernel has ended."""

    def steps(self, work: Value) -> Value:
        return self.job(work).steps

    def job(self, work: Value) -> Job:
        batch = work // (self.tiles_m * self.tiles_n) if "b" in self.extents else constant(0, "i32")
        origin = self._place(work - batch * self.tiles_m * self.tiles_n, self.tiles_m)
        return Job({"b": batch, **origin}, self.program.extents, self.k_first, self.k_steps)

    def _place(self, work: Value, tiles_m: Value) -> dict[str, Value]:
        """This block's tile in a matrix that is `tiles_m` clusters high."""
        s = self.schedule
        way = 1 if s.order == "rows" else -1
        cut, length = (tiles_m, self.tiles_n)[::way]
        panel = work // (length * self.panel)
        within = work - panel * length * self.panel
        breadth = (cut - panel * self.panel).binary("minui", self.panel)
        along = within // breadth
        across = panel * self.panel + within - along * breadth
        row, column = (across, (panel & 1).equals(0).select(along, length - 1 - along))[::way]
        row, column = row * s.cluster_m + self.rank_m, column * s.cluster_n + self.rank_n
        return {"m": row * s.tile_m, "n": column * self.width, "tm": row, "tn": column}

    def _groups(self, axis: str, span: int | None) -> Groups:
        assert self.program.ends is not None
        ends, count = self.program.ends
        return Groups(ends, as_value(count).to("i32"), self.extents[axis], span)


class RowGroups(Walk):
    """Each group of rows has tiles of its own. So have the rows past the last, which sum only zeros."""

    uniform = False

    def begin(self) -> None:
        self.span = self.schedule.tile_m * self.schedule.cluster_m
        self.groups = self._groups("m", self.span)
        rest = self.groups.find(as_value(2**31 - 1))
        self.grouped_work = rest.before * self.tiles_n
        self.work = self.grouped_work + (rest.end - rest.start + (self.span - 1)) // self.span * self.tiles_n

    def steps(self, work: Value) -> Value:
        return (work < self.grouped_work).select(self.k_steps, 1)

    def job(self, work: Value) -> Job:
        group = self.groups.find(work // self.tiles_n)
        tiles_m = (group.end - group.start + (self.span - 1)) // self.span
        origin = self._place(work - group.before * self.tiles_n, tiles_m)
        number = group.number.binary("minsi", self.groups.count - 1).binary("maxsi", 0)
        origin |= {"b": constant(0, "i32"), "g": number, "m": origin["m"] + group.start}
        k = (work < self.grouped_work).select(self.k_first, self.k_steps * self.depth)
        return Job(origin, {**self.extents, "m": group.end}, k, self.steps(work))


class DepthGroups(Walk):
    """Each batch sums its own group of K, from a multiple of `alignment`. The mainloop clears the surplus."""

    uniform = False
    alignment = 1

    def job(self, work: Value) -> Job:
        job = super().job(work)
        _, start, end, _ = self._groups("k", None).find(job.origin["b"])
        k = start // self.alignment * self.alignment
        steps = ((end - k + (self.depth - 1)) // self.depth).binary("maxui", 1)
        extents = {**self.extents, "k": (start < end).select(end, 0)}
        return replace(job, extents=extents, k=k, steps=steps, k_start=start)


WALKS = {None: Walk, "m": RowGroups, "k": DepthGroups}
"""By the axis that groups cut."""
