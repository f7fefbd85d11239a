"""Times fgc beside its peers. Only ratios within one run mean anything: a card drifts at its power limit.

Each candidate is first checked against float64. Five calls are captured in a CUDA graph, a row's graphs
are replayed in rotating order for 21 rounds, and the median counts.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import quack_peer
import timing
import torch
from candidates import PEERS, Binder, Fgc, Peer, candidates
from fgc.compiler import CompileError, parse
from fgc.compiler.driver.program import Program
from fgc.compiler.tuning import keeping
from fgc.compiler.tuning.search import Request
from fgc.tools.cli import parse_schedule
from fgc.tools.tune import schedules_text
from report import RESULTS, suite_tables, write_results
from workloads import ROWS, UNALIGNED_ROWS, Results, Row

DEVICE = "cuda"
_ALL = ROWS | UNALIGNED_ROWS


def _outputs(row: Row, args: Results) -> Results:
    """Tensors for the results, full of NaN unless they are also arguments."""
    if row.workload.in_place:
        return [args[-1]]
    results = row.workload.finish(torch.empty(row.m, row.n, device="meta"), *(arg.to("meta") for arg in args))
    return [torch.full(each.shape, torch.nan, device=DEVICE).to(each.dtype) for each in results]


def _brief(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"


def _take_turns_at_autotuning(lock: str) -> None:
    """Inductor keeps what it times while warming up, so no two processes may time at once."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu

    def alone(*args: Any, **options: Any) -> Any:
        with open(lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return benchmark(*args, **options)

    benchmarker.benchmark_gpu = alone


def _warm(row: Row, candidate: Fgc | Peer) -> None:
    if isinstance(candidate, Fgc):
        return candidate.warm(row)
    args = row.arguments(DEVICE)
    candidate.binder(row)(args, _outputs(row, args))()
    del args
    torch.compiler.reset()
    torch.cuda.empty_cache()


def warm_builds(work: Mapping[Row, Sequence[Fgc | Peer]], jobs: int) -> None:
    """Fills the disk caches of fgc, Inductor and QuACK. A failure here shows again when its row runs."""
    tasks = [
        (row, each)
        for row, entrants in work.items()
        for each in entrants
        if each.name not in ("bare", "library")
    ]
    tasks.sort(key=lambda task: task[1].name not in ("evt fast", "autotuned"))
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.NamedTemporaryFile() as lock,
        ProcessPoolExecutor(jobs, context, _take_turns_at_autotuning, (lock.name,)) as pool,
    ):
        futures = [pool.submit(_warm, *task) for task in tasks]
        for (row, candidate), future in zip(tasks, futures, strict=True):
            if failure := future.exception():
                print(f"warming {row.name}, {candidate.name}: {_brief(failure)}", file=sys.stderr)


def _fault(row: Row, binder: Binder, args: Results, reference: Results) -> str | None:
    own = [*args[:-1], args[-1].clone()] if row.workload.in_place else args
    call = binder(own, _outputs(row, own))
    _outputs(row, own)  # leaves NaN in the memory that a candidate which allocates will be given
    results = [each.reshape(wanted.shape) for each, wanted in zip(call(), reference, strict=True)]
    return row.workload.fault(results, reference)


def measure(row: Row, entrants: Sequence[Fgc | Peer]) -> dict[str, Any]:
    args = row.arguments(DEVICE)
    reference, out = row.workload.reference(args), _outputs(row, args)
    copies = timing.rotated(args)
    binders, calls, graphs, faults = {}, {}, {}, {}
    for candidate in entrants:
        try:
            binder = candidate.binder(row)
            whole = candidate.name != "bare" or row.program == "plain"
            if whole and (fault := _fault(row, binder, args, reference)):
                faults[candidate.name] = fault
            else:
                binders[candidate.name] = binder
        except Exception as failure:
            faults[candidate.name] = _brief(failure)
    for name, binder in binders.items():  # only now, because these calls change an argument that is in place
        try:
            calls[name] = [binder(copy, out) for copy in copies]  # they own memory that the graph uses
            graphs[name] = timing.capture(calls[name])
        except Exception as failure:
            faults[name] = _brief(failure)
    return {
        "program": row.program,
        "sizes": row.sizes,
        "microseconds": timing.microseconds(graphs),
        "faults": faults,
    }


def tune_fgc(row: Row, path: Path, count: int | None) -> float | None:
    """Returns the seconds that it took."""
    start, program = time.perf_counter(), Program(parse(row.text), fast_math=True)
    request = Request(program.layouts_for(row.sizes), [row.sizes], row.workload.transposed)
    try:
        (outcome,) = keeping.tune(program, [request], path, candidates=count)
    except (CompileError, RuntimeError) as failure:
        print(f"tuning {row.name}: {_brief(failure)}", file=sys.stderr)
        return None
    seconds, untuned = time.perf_counter() - start, outcome.untuned.gemms
    for trial in outcome.trials:
        if trial.fault or trial in outcome.finalists:
            changes = "untuned" if trial is outcome.untuned else schedules_text(trial.gemms, untuned)
            verdict = trial.fault or f"{trial.seconds[0] * 1e6:.1f} us"
            print(f"  {changes}: {verdict}", file=sys.stderr)
    print(f"{row.name} tuned in {seconds:.0f} s", file=sys.stderr)
    return seconds


def quack_configs(rows: Sequence[Row], path: Path, tune: bool, swaps: bool) -> dict[str, Any]:
    """Each row's winning config. With `tune`, rows that the file lacks are tuned and added."""
    configs = json.loads(path.read_text()) if path.exists() else {}
    for row in rows:
        if (
            tune
            and row.name not in configs
            and row.program in {*quack_peer.PROGRAMS} - {*quack_peer.FP8_CONFIGS}
        ):
            start, args = time.perf_counter(), row.arguments(DEVICE)
            try:
                configs[row.name] = quack_peer.tune(row, args, _outputs(row, args), swaps)
            except Exception as failure:
                print(f"tuning QuACK for {row.name}: {_brief(failure)}", file=sys.stderr)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(configs, indent=1) + "\n")
            print(f"QuACK tuned for {row.name} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return configs


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--rows", nargs="+", choices=_ALL, default=list(ROWS), metavar="ROW", help=f"any of {', '.join(_ALL)}"
    )
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="the peers to time (default: all)")
    add("--no-max-autotune", action="store_true", help="leave out torch.compile's slowest mode to build")
    add("--no-evt", action="store_true", help="leave out the EVT backend, which is slow to build")
    add("--no-exact", action="store_true", help="leave out fgc without fast_math")
    add(
        "--schedule",
        type=parse_schedule,
        action="append",
        default=[],
        help="add fgc with these fields pinned",
    )
    add(
        "--evt-schedule",
        type=parse_schedule,
        action="append",
        default=[],
        help="the same, on the EVT backend",
    )
    add("--tuning", type=Path, default=RESULTS / "tuning.json", help="the tuning file of the tuned column")
    add("--tune", action="store_true", help="tune the rows first, into that file")
    add("--candidates", type=int, help="the tilings that --tune tries (default: as fgc tune)")
    add(
        "--quack-configs", type=Path, default=RESULTS / "quack.json", help="tuned QuACK's config for each row"
    )
    add("--tune-quack", action="store_true", help="first tune QuACK for the rows which that file lacks")
    add("--no-quack-swaps", action="store_true", help="halve that search: swap operands only when decoding")
    add("--keep", action="store_true", help="keep the other rows of the results file")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that build beforehand; 0 for none")
    add("--build-only", action="store_true", help="stop once the builds are cached")
    add("-o", "--output", type=Path, default=Path("build/suite.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options = _options()
    if not torch.cuda.is_available():
        sys.exit("error: the suite needs a CUDA GPU")
    peers = [name for name in options.peers if not (options.no_max_autotune and name == "autotuned")]
    start, chosen = time.perf_counter(), [_ALL[name] for name in options.rows]
    searches = {row: tune_fgc(row, options.tuning, options.candidates) for row in chosen if options.tune}
    configs = quack_configs(chosen, options.quack_configs, options.tune_quack, not options.no_quack_swaps)
    kinds = options.schedule, not options.no_exact, not options.no_evt, options.tuning
    work = {
        row: candidates(row, peers, *kinds, configs.get(row.name))
        + [Fgc(True, tuple(schedule.items()), "evt") for schedule in options.evt_schedule]
        for row in chosen
    }
    if options.jobs:
        warm_builds(work, options.jobs)
        print(f"built after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if options.build_only:
        return
    rows: dict[str, Any] = {}
    kept = json.loads(options.output.read_text())["rows"] if options.keep and options.output.exists() else {}
    try:
        for row, entrants in work.items():
            rows[row.name] = measure(row, entrants)
            if searches.get(row):
                rows[row.name]["tuning_seconds"] = searches[row]
            every = kept | rows
            write_results(options.output, {"rows": {name: every[name] for name in _ALL if name in every}})
            print(f"{row.name} done after {time.perf_counter() - start:.0f} s", file=sys.stderr)
            torch.compiler.reset()
            torch.cuda.empty_cache()
    finally:
        print(suite_tables(rows, peers))


if __name__ == "__main__":
    main()
