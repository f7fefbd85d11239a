"""Tunes a program, and keeps the winners in a tuning file."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...backends.variant import pack_layouts
from ..driver.program import Program
from . import file
from .lookup import Tuning, distance, gpu_name
from .search import Outcome, Request, Tuner


def requests_for(program: Program, shapes: Sequence[Mapping[str, int]]) -> list[Request]:
    """Each shape gets a variant of its own, unless `batch_invariant` makes them share one."""
    distinct = [sizes for i, sizes in enumerate(shapes) if sizes not in shapes[:i]]
    if program.batch_invariant:
        return [Request(frozenset(), distinct)] * bool(distinct)
    return [Request(program.layouts_for(sizes), [sizes]) for sizes in distinct]


def tune(
    program: Program, requests: Sequence[Request], path: Path, device: int = 0, candidates: int | None = None
) -> Iterator[Outcome]:
    """Each outcome is in the file before the next search starts."""
    file.check_writable(path)
    with contextlib.closing(Tuner(program, device)) as tuner:
        for request in requests:
            outcome = tuner.tune(request, candidates)
            entry = file.Entry(
                name=program.function.sym_name,
                backend=program.backend,
                arch=program.arch,
                fast_math=program.fast_math,
                batch_invariant=program.batch_invariant,
                pinned=dict(program.schedule),
                flipped=pack_layouts(request.layouts),
                gpu=outcome.gpu,
                shapes=[dict(sizes) for sizes in request.shapes],
                schedules=[dict(schedule) for schedule in outcome.winner.gemms],
                program=program.text,
            )
            timed = {"microseconds": outcome.winner, "untuned_microseconds": outcome.untuned}
            notes = {name: [round(each * 1e6, 1) for each in trial.seconds] for name, trial in timed.items()}
            file.add(path, entry, notes)
            yield outcome


def tune_missing(
    program: Program, requests: Sequence[Request], path: Path, device: int = 0, factor: float = 1
) -> None:
    """Skips what the file has for this GPU, at sizes within `factor` of those requested."""
    tuning, gpu = Tuning(program, path) if path.exists() else None, gpu_name(device)

    def is_tuned(request: Request) -> bool:
        return any(
            gpu in (None, entry.gpu)
            and entry.pinned == program.schedule
            and all(distance(entry, sizes) <= math.log2(factor) for sizes in request.shapes)
            for entry in (tuning.near(request.shapes[0], request.layouts) if tuning else ())
        )

    if missing := [request for request in requests if not is_tuned(request)]:
        for _ in tune(program, missing, path, device):
            pass
