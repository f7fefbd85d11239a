"""Times `transformers` blocks and models under `torch.compile`, with Inductor and with fgc.

Each backend or peer of each row has a process of its own, and four rows compile at once. A row's processes
are compared with each other and f32, and timed in turns, host time included, with the GPU to themselves.
An MLP and a step of decoding are also replayed from a CUDA graph, since the host can take longer over them
than the GPU. Peak memory is what a step allocates beyond the weights and the batch, its results included.
"""

import argparse
import contextlib
import fcntl
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import model_peers
from model_steps import (
    FP8_RECIPES,
    PACKAGES,
    ROWS,
    Step,
    has_gradients,
    is_replayed,
    module_and_batch,
    step_in_f32,
    step_of,
    use_fp8,
    warm_up,
)
from model_tables import BACKENDS, peers_table, table
from report import write_results

ROUNDS, ROUND_SECONDS = 11, 0.15
_SAMPLES, _LARGEST_DIFFERENCE, _PROFILED_STEPS, _QUEUED_STEPS = 4096, 0.2, 3, 15
_ROWS_AT_ONCE = 4
"""All their weights are on the GPU together, beside up to 40 GB for one row's steps."""


class _Turns:
    """A lock on the GPU that processes share. A process may take it again while it has it."""

    def __init__(self, path: Path) -> None:
        self._file, self._depth = path.open("a"), 0

    @contextlib.contextmanager
    def taken(self, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        fcntl.flock(self._file, mode)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                fcntl.flock(self._file, fcntl.LOCK_UN)


def _queueing(step: Step, finish: Callable[[], None]) -> float:
    """The seconds that it takes to queue a step, when the GPU is idle after another."""
    step()
    finish()
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    finish()
    return seconds


def _kernels(step: Step, finish: Callable[[], None], turns: _Turns) -> list[list[Any]]:
    """Each kernel's name, duration and start, in microseconds."""
    import torch

    with torch.profiler.profile():  # the first use is slow, so it does not get the lock
        finish()
    with turns.taken(), torch.profiler.profile() as profile:
        for _ in range(_PROFILED_STEPS):
            step()
        finish()
        torch.cuda.empty_cache()
    events = [each for each in profile.events() or () if each.device_type.name == "CUDA"]
    events.sort(key=lambda each: each.time_range.start)
    last = events[len(events) - len(events) // _PROFILED_STEPS :]
    return [[each.name, each.time_range.elapsed_us(), each.time_range.start] for each in last]


def _samples(tensor: Any) -> list[float]:
    """From all over it, so that a token which a tie sends to another expert counts for little."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES | 1].float().tolist()


def _peak_megabytes(step: Step) -> float:
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _serve(row: str, backend: str, options: argparse.Namespace, pipe: Connection) -> None:
    """Compiles and sends what it found. Then it times or profiles as it is asked, until it is sent None."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch
    import transformers
    from fgc.frontends.torch import report, timing
    from torch._inductor.runtime.benchmarking import benchmarker

    turns, finish = _Turns(options.lock), (lambda: None) if options.smoke else torch.cuda.synchronize
    transformers.logging.set_verbosity_error()
    torch._functorch.config.force_non_lazy_backward_lowering = True
    benchmarker.benchmark_gpu = turns.taken()(benchmarker.benchmark_gpu)
    timing.microseconds = turns.taken()(timing.microseconds)
    if not options.smoke:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cpu" if options.smoke else "cuda"):
        module, batch = module_and_batch(row, options)
    torch.set_default_dtype(torch.float32)
    with turns.taken(fcntl.LOCK_SH):  # so that the first compiled step is short
        warm_up(row, module, batch)
        torch.cuda.empty_cache()
    exact = None
    if backend == "inductor" and has_gradients(row):
        with turns.taken():
            exact = list(map(_samples, step_in_f32(row, module, batch)))
            torch.cuda.empty_cache()

    if backend == model_peers.BF16:
        backend = "inductor"
    elif row in FP8_RECIPES:
        use_fp8(FP8_RECIPES[row], module)
    if backend in ("fgc", model_peers.EAGER):
        model_peers.use_own_experts(module, options)
    own = {"tune": options.tune, "any_size": options.smoke, **model_peers.kernel_options(options)}
    with contextlib.ExitStack() as first_run:

        def compile_then_wait(graph: Any, inputs: Any) -> Any:
            compiler = torch._dynamo.lookup_backend(backend)
            compiled = compiler(graph, inputs, **({"options": own} if backend == "fgc" else {}))
            first_run.enter_context(turns.taken())  # Inductor times its kernels' configurations
            return compiled

        if backend in BACKENDS:
            call = torch.compile(module, backend=compile_then_wait)
        else:
            call = model_peers.call_of(backend, row, module, options)
            if options.tune:
                first_run.enter_context(turns.taken())
        step = step_of(row, call, module, batch)
        step()
        samples, peak = list(map(_samples, step())), None if options.smoke else _peak_megabytes(step)
        ways: dict[str, Callable[[], object]] = {"called": step}
        if is_replayed(row) and not options.smoke:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                step()
            ways["replayed"] = graph.replay
        torch.cuda.empty_cache()
    pipe.send({"samples": samples, "exact": exact, "peak": peak, "report": str(report()), "ways": list(ways)})
    while request := pipe.recv():
        if request == "profile":
            pipe.send(_kernels(step, finish, turns))
            continue
        if request == "host":
            pipe.send(_queueing(step, finish))
            continue
        if request == "free":
            pipe.send(torch.cuda.empty_cache())
            continue
        way, count = request
        ways[way]()
        finish()
        start = time.perf_counter()
        for _ in range(count):
            ways[way]()
        finish()
        pipe.send((time.perf_counter() - start) / count)
    torch.cuda.empty_cache()
    pipe.send(None)


def _worker(row: str, backend: str, options: argparse.Namespace, pipe: Connection) -> None:
    try:
        _serve(row, backend, options, pipe)
    except Exception:
        traceback.print_exc()
    os._exit(0)


def _difference(ours: list[list[float]], theirs: list[list[float]]) -> float:
    """The largest relative difference among the tensors, which is NaN if one holds NaN."""
    import numpy as np

    pairs = zip(ours, theirs, strict=True)
    return float(np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs]))


def _ask(pipe: Connection, request: tuple[str, int] | str | None) -> Any:
    pipe.send(request)
    return pipe.recv()


def _times(pipes: dict[str, Connection], way: str) -> dict[str, Any]:
    """The first two rounds bring the GPU to its power limit, and do not count."""
    count = max(round(ROUND_SECONDS / max(_ask(pipe, (way, 1)) for pipe in pipes.values())), 1)
    times: dict[str, list[float]] = {backend: [] for backend in pipes}
    for turn in range(2 + ROUNDS):
        for backend, pipe in pipes.items():
            seconds = _ask(pipe, (way, count))
            times[backend] += [round(seconds * 1e3, 4)] * (turn >= 2)
    return {"milliseconds": {name: statistics.median(each) for name, each in times.items()}, "rounds": times}


def _host_times(pipes: dict[str, Connection]) -> dict[str, int]:
    """In turns too, as the host's speed drifts."""
    rounds = [{name: _ask(pipe, "host") for name, pipe in pipes.items()} for _ in range(_QUEUED_STEPS)]
    return {name: round(statistics.median(each[name] for each in rounds) * 1e6) for name in pipes}


def _measure(pipes: dict[str, Connection], found: dict[str, Any]) -> dict[str, Any]:
    """A peer that fails or differs is left out. fgc's doing so is the row's fault."""
    differences = {
        name: _difference(each["samples"], found["inductor"]["samples"]) for name, each in found.items()
    }
    faults = {name: "failed" for name in pipes if name not in found}
    faults |= {
        name: f"differs by {each:.3f}" for name, each in differences.items() if not each < _LARGEST_DIFFERENCE
    }
    result = {"difference": differences["fgc"], "report": found["fgc"]["report"].splitlines()}
    if exact := found["inductor"]["exact"]:
        result["gradient_errors"] = {
            name: _difference(found[name]["samples"][1:], exact[1:]) for name in found
        }
    for name in faults.keys() & {*BACKENDS, model_peers.EAGER}:
        return result | {"fault": f"{name} {faults[name]}"}
    timed = {name: pipe for name, pipe in pipes.items() if name not in faults}
    result |= {"peak_megabytes": {name: found[name]["peak"] for name in timed}, "left_out": faults}
    result["times"] = {way: _times(timed, way) for way in found["fgc"]["ways"]}
    result["host_microseconds"] = _host_times(timed)
    for pipe in timed.values():  # another row may need the memory next
        _ask(pipe, "free")
    return result


def _result(
    pipes: dict[str, Connection], found: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    """Measures a row, and ends its processes."""
    result: dict[str, Any] = {"fault": "a backend failed"}
    with contextlib.suppress(EOFError, ConnectionError):
        if found.keys() >= set(BACKENDS):
            with _Turns(options.lock).taken():
                result = _measure(pipes, found)
            if options.profile:
                for name in found:
                    pipes[name].send("profile")
                result["profiles"] = {name: pipes[name].recv() for name in found}
        for backend in found:
            _ask(pipes[backend], None)
    return result


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    usable = [row for row in ROWS if row not in PACKAGES or importlib.util.find_spec(PACKAGES[row])]
    add("--rows", nargs="+", choices=ROWS, default=usable, metavar="ROW", help=f"any of {', '.join(ROWS)}")
    add("--layers", type=int, help="give the whole models this many layers, which compile sooner")
    add("--tune", action="store_true", help="tune the kernels of fgc's backend and of the peers")
    add("--fast-math", action="store_true", help="allow fgc approximate instructions")
    add("--profile", action="store_true", help="add each kernel's time to the results file")
    add("--start", type=float, metavar="SECONDS", help="start timing by then, even if rows still compile")
    add("--lock", type=Path, help="a file to lock while timing, for a GPU that other programs use too")
    add("--smoke", action="store_true", help="try the script with tiny sizes, on the CPU, in the interpreter")
    add("-o", "--output", type=Path, default=Path("build/models.json"), help="the results file")
    options = parser.parse_args()
    if lacking := [row for row in options.rows if row not in usable]:
        parser.error(f"the row {lacking[0]} needs {PACKAGES[lacking[0]]}")
    return options


def _run(names: list[str], rows: dict[str, Any], options: argparse.Namespace) -> None:
    """Compiles these rows all at once, and adds their results to `rows`."""
    start, context = time.perf_counter(), multiprocessing.get_context("spawn")
    pipes: dict[str, dict[str, Connection]] = {row: {} for row in names}
    found: dict[str, dict[str, Any]] = {row: {} for row in pipes}
    waiting: dict[Any, tuple[str, str]] = {}

    def say(text: str) -> None:
        print(f"{time.perf_counter() - start:4.0f} s: {text}", file=sys.stderr)

    with contextlib.ExitStack() as cleanup:
        for row in pipes:
            for backend in (*BACKENDS, *model_peers.others(row, options)):
                pipes[row][backend], theirs = context.Pipe()
                process = context.Process(target=_worker, args=(row, backend, options, theirs))
                process.start()
                cleanup.callback(process.kill)
                theirs.close()
                waiting[pipes[row][backend]] = row, backend
        while waiting:
            for pipe in wait(list(waiting), timeout=1):
                row, backend = waiting.pop(pipe)
                with contextlib.suppress(EOFError):
                    found[row][backend] = pipes[row][backend].recv()
                    say(f"{row} has compiled with {backend}")
            # Compiling takes the cores, and a short step would wait for them.
            if waiting and (options.start is None or time.perf_counter() - start < options.start):
                continue
            compiling = {row for row, _ in waiting.values()}
            for row in [each for each in pipes if each not in compiling and each not in rows]:
                rows[row] = _result(pipes[row], found[row], options)
                settings = {"layers": options.layers, "tuned": options.tune, "fast_math": options.fast_math}
                write_results(options.output, {**settings, "rows": rows})
                say(" ".join(table({row: rows[row]}).splitlines()[2:]))


def main() -> None:
    options, rows = _options(), dict[str, Any]()
    with tempfile.NamedTemporaryFile() as lock:
        options.lock = options.lock or Path(lock.name)
        for first in range(0, len(options.rows), _ROWS_AT_ONCE):
            _run(options.rows[first : first + _ROWS_AT_ONCE], rows, options)
    print(table(rows), peers_table(rows), sep="\n\n")
    sys.exit(any("fault" in each for each in rows.values()))


if __name__ == "__main__":
    main()
