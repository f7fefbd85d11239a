"""`fgc tune`: find a program's fastest schedules on this GPU, and keep them in a tuning file."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..compiler.driver.cubins import spill_report
from ..compiler.driver.explain import sizes_text
from ..compiler.driver.lowering import Schedules
from ..compiler.driver.program import Program
from ..compiler.tuning import keeping
from ..compiler.tuning.search import Outcome
from ..compiler.tuning.trials import Trial
from ..dialects.core.ops import counted


def tune(program: Program, shapes: Sequence[Mapping[str, int]], path: Path, candidates: int | None) -> None:
    start = time.perf_counter()
    for outcome in keeping.tune(program, keeping.requests_for(program, shapes), path, candidates=candidates):
        print(f"@{program.function.sym_name} on {outcome.gpu}, for {program.arch} by {program.backend}")
        print("\n".join(_report(outcome)), flush=True)
    print(f"kept in {path} after {time.perf_counter() - start:.0f} s; use it with --tuning, or tuning=")


def _fields(schedule: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={str(value).lower()}" for name, value in schedule.items())


def schedules_text(gemms: Schedules, base: Schedules | None = None) -> str:
    """As `--schedule` takes each GEMM's. With `base`, only what differs from it."""
    if base:
        pairs = zip(gemms, base, strict=True)
        gemms = [
            {name: ours[name] for name in ours if ours[name] != theirs.get(name)} for ours, theirs in pairs
        ]
    return "; ".join(_fields(schedule) or "the same" for schedule in gemms)


def _report(outcome: Outcome) -> Iterator[str]:
    untuned, winner = outcome.untuned, outcome.winner

    def named(trial: Trial) -> str:
        return "untuned" if trial is untuned else schedules_text(trial.gemms, untuned.gemms)

    yield f"  microseconds at {'; '.join(map(sizes_text, outcome.request.shapes))}"
    for trial in outcome.finalists:
        times = "".join(f"{seconds * 1e6:10.1f}" for seconds in trial.seconds)
        yield f"  {times}  {named(trial)}" + f" ({spill_report(trial.local_bytes)})" * bool(trial.local_bytes)
    failed = [trial for trial in outcome.trials if trial.fault]
    for trial in failed:
        yield f"  {named(trial)} {trial.fault}"
    spilling = sum(bool(trial.local_bytes) for trial in outcome.trials)
    yield f"  {counted(len(outcome.trials), 'candidate')}: {len(failed)} failed, and {spilling} spilled"
    gain = (
        "" if untuned.fault else f", {untuned.mean_seconds / winner.mean_seconds:.3f} times the untuned speed"
    )
    yield f"  best: {schedules_text(winner.gemms)} ({spill_report(winner.local_bytes)}){gain}"
