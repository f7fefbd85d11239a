"""The search for a program's fastest schedules."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from ...backends.variant import Layouts, Variant, aligned, frozen
from ...dialects.core.diagnostics import CompileError
from ..driver.build import build_library, entry_object
from ..driver.cubins import local_bytes
from ..driver.libraries import job_count
from ..driver.lowering import Schedules
from ..driver.program import Program
from ..driver.shortlist import Shortlists
from .progress import progress
from .space import Space, as_built, resolved
from .trials import Bench, Trial, sound

CANDIDATES = {"cutedsl": 32, "evt": 12}
SCREENING_ROUNDS, FINAL_ROUNDS = 5, 21
_FINALISTS = 4
_SPILL_HANDICAP = 1.1


@dataclass(frozen=True)
class Request:
    """Sizes to share one variant. `transposed` numbers the arguments that come as transposed views."""

    layouts: Layouts
    shapes: Sequence[Mapping[str, int]]
    transposed: frozenset[int] = frozenset()

    @property
    def variant(self) -> Variant:
        """With its schedules still open."""
        return Variant(self.layouts, shapes=tuple(map(frozen, self.shapes)))


@dataclass(frozen=True)
class Outcome:
    """`finalists` were timed together at the end, and start with the winner.

    `screenings` has the candidates of each earlier timing, with the times that they had then.
    """

    request: Request
    gpu: str
    untuned: Trial
    trials: Sequence[Trial]
    screenings: Sequence[Sequence[Trial]]
    finalists: Sequence[Trial]

    @property
    def winner(self) -> Trial:
        return self.finalists[0]


def ranking(trials: Sequence[Trial]) -> list[Trial]:
    """Fastest first. A candidate that spills loses to one that does not, unless that one is far slower."""
    left = sound(trials)
    least = min((trial.local_bytes or 0 for trial in left), default=0)  # some epilogues need a stack
    return sorted(left, key=lambda t: t.mean_seconds * _SPILL_HANDICAP ** ((t.local_bytes or 0) > least))


def _key(gemms: Schedules) -> str:
    return json.dumps(gemms, sort_keys=True)


class Tuner:
    """Tunes one program on one GPU. Its requests share their builds."""

    def __init__(
        self, program: Program, device: int = 0, jobs: int | None = None, shown: bool = True
    ) -> None:
        self._program, self._shown = program, shown
        if not program.general.gemms:
            raise CompileError(f"@{program.function.sym_name} has no matmul, so there is nothing to tune")
        self._pool = ThreadPoolExecutor(jobs or job_count())
        self._builds: dict[tuple[Variant, str], Future[bytes]] = {}
        self._shortlists = Shortlists(program)
        self._entry = self._pool.submit(entry_object)
        self._bench = Bench(program, device, shown)

    def close(self) -> None:
        self._bench.close()
        self._pool.shutdown(cancel_futures=True)

    def _untuned(self, request: Request) -> Variant:
        """The variant that a call would get."""
        sizes = request.shapes[0]
        return self._shortlists.of(sizes, request.layouts).best(sizes)[0]

    def _start(self, request: Request, gemms: Schedules) -> Future[bytes]:
        """Requests share a build, unless their sizes decide on prologues or on unaligned tensors' copies."""
        variant = request.variant
        if request.layouts == aligned(request.layouts) and not self._program.has_few_rows(variant):
            variant = Variant(request.layouts)

        def build() -> bytes:
            plan = self._program.lower(variant, gemms).plan
            self._entry.result()
            return build_library(plan)

        key = variant, _key(gemms)
        if key not in self._builds:
            self._builds[key] = self._pool.submit(build)
        return self._builds[key]

    def _new(
        self, request: Request, offers: Iterable[Schedules], count: int, tried: dict[str, Trial]
    ) -> list[Trial]:
        """Starts to build the first `count` offers that are not among `tried`, and adds them."""
        new = []
        for gemms in itertools.islice((each for each in offers if _key(each) not in tried), count):
            self._start(request, gemms)
            new.append(tried.setdefault(_key(gemms), Trial(gemms)))
        return new

    def _finish(self, request: Request, trials: Sequence[Trial]) -> None:
        builds = {self._start(request, trial.gemms): trial for trial in trials}
        for build in progress("building", as_completed(builds), len(builds), self._shown):
            trial = builds[build]
            try:
                trial.image = build.result()
            except (CompileError, RuntimeError) as fault:
                trial.fault = f"was not built: {str(fault).strip().splitlines()[-1]}"
            else:
                trial.local_bytes = local_bytes(trial.image)

    def prepare(self, request: Request, candidates: int, also: Sequence[Schedules] = ()) -> list[Schedules]:
        """Starts the first builds that `tune` will want, and returns their schedules."""
        untuned = resolved(self._program, self._untuned(request))
        space = Space(self._program, request.variant, untuned, 0)
        tried: dict[str, Trial] = {}
        self._new(request, itertools.chain([untuned], space.tilings()), candidates, tried)
        self._new(request, also, len(also), tried)
        return [trial.gemms for trial in tried.values()]

    def wait(self) -> None:
        """Until all builds have ended."""
        for _ in progress("building", as_completed(self._builds.values()), len(self._builds)):
            pass

    def tune(
        self,
        request: Request,
        candidates: int | None = None,
        refine: bool = True,
        also: Sequence[Schedules] = (),
        rounds: tuple[int, int] = (SCREENING_ROUNDS, FINAL_ROUNDS),
    ) -> Outcome:
        """Takes each GEMM in turn: `candidates` tilings, and then half as many neighbours of the best.

        `also` adds whole schedules to the first tilings. Raises RuntimeError if no candidate works.
        """
        program, bench, shapes = self._program, self._bench, request.shapes
        if any(0 in sizes.values() for sizes in shapes):
            raise CompileError("tuning needs sizes of at least 1")
        count = candidates or CANDIDATES[program.backend]
        tried: dict[str, Trial] = {}
        untuned = self._new(request, [as_built(program, self._untuned(request))], 1, tried)[0]
        screenings = []
        leaders: list[Trial] = []

        def screen(space: Space, new: list[Trial]) -> list[Trial]:
            if not new:
                return leaders
            for trial in new:
                trial.cycles = space.cycles(trial.gemms)
            self._finish(request, new)
            bench.check([*leaders, *new], shapes, request.transposed)
            bench.time([*leaders, *new], shapes, request.transposed, rounds[0])
            screenings.append([replace(trial) for trial in (*leaders, *new)])
            return self._working([*leaders, *new])[:_FINALISTS]

        for number in range(len(untuned.gemms)):
            space = Space(program, request.variant, (leaders or [untuned])[0].gemms, number)
            new = self._new(request, space.tilings(), count - 1, tried)
            if number == 0:
                new = [untuned, *new, *self._new(request, also, len(also), tried)]
            leaders = screen(space, new)
            if refine and program.backend != "evt":  # nvcc is too slow for a second step
                leaders = screen(
                    space, self._new(request, space.neighbours(leaders[0].gemms), count // 2, tried)
                )
        finalists = list(dict.fromkeys([untuned, *leaders]))
        bench.time(finalists, shapes, request.transposed, rounds[1])
        trials = list(tried.values())
        return Outcome(request, bench.gpu.name, untuned, trials, screenings, self._working(finalists))

    @staticmethod
    def _working(trials: Sequence[Trial]) -> list[Trial]:
        if ranked := ranking(trials):
            return ranked
        raise RuntimeError(f"no candidate of {len(trials)} works; the first {trials[0].fault}")
