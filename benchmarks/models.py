"""Times `transformers` blocks and models under `torch.compile`, with Inductor and with fgc.

Each backend of each row is compiled in a process of its own, all at once. A row's two processes are
compared for their results, and then timed in turns, host time included, with the GPU to themselves.
A block is also replayed from a CUDA graph, since on its own it can take the host longer than the GPU.
"""

import argparse
import contextlib
import fcntl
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

from model_steps import ROWS, Step, module_and_batch, step_of
from report import markdown, write_results

BACKENDS = ("inductor", "fgc")
ROUNDS, ROUND_SECONDS = 11, 0.15
_SAMPLES, _LARGEST_DIFFERENCE, _PROFILED_STEPS = 4096, 0.2, 3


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


def _kernels(step: Step, finish: Callable[[], None], turns: _Turns) -> dict[str, Any]:
    """The host's time for a step, and the time of each kernel that it launches, in microseconds."""
    import torch

    with turns.taken():
        start = time.perf_counter()
        step()
        host = time.perf_counter() - start
        finish()
    with torch.profiler.profile():  # the first use is slow, so it does not get the lock
        finish()
    with turns.taken(), torch.profiler.profile() as profile:
        for _ in range(_PROFILED_STEPS):
            step()
        finish()
    events = [each for each in profile.events() or () if each.device_type.name == "CUDA"]
    events.sort(key=lambda each: each.time_range.start)
    last = events[len(events) - len(events) // _PROFILED_STEPS :]
    return {"host": host * 1e6, "kernels": [[each.name, each.time_range.elapsed_us()] for each in last]}


def _serve(row: str, backend: str, options: argparse.Namespace, pipe: Connection) -> None:
    """Compiles and sends what it found. Then it times or profiles as it is asked, until it is sent None."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch
    import transformers
    from fgc.frontends.torch import report
    from torch._inductor.runtime.benchmarking import benchmarker

    turns, finish = _Turns(options.lock), (lambda: None) if options.smoke else torch.cuda.synchronize
    transformers.logging.set_verbosity_error()
    torch._functorch.config.force_non_lazy_backward_lowering = True
    benchmarker.benchmark_gpu = turns.taken()(benchmarker.benchmark_gpu)
    if not options.smoke:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cpu" if options.smoke else "cuda"):
        module, batch = module_and_batch(row, options)
    torch.set_default_dtype(torch.float32)
    with turns.taken(fcntl.LOCK_SH):  # loads the libraries, so that the first compiled step is short
        step_of(row, module, module, {name: each[:1] for name, each in batch.items()})()
        torch.cuda.empty_cache()

    own = {"tune": options.tune, "interpreter": options.smoke, "any_size": options.smoke}
    compiler = torch._dynamo.lookup_backend(backend)
    with contextlib.ExitStack() as first_run:

        def compile_then_wait(graph: Any, inputs: Any) -> Any:
            compiled = compiler(graph, inputs, **({"options": own} if backend == "fgc" else {}))
            first_run.enter_context(turns.taken())  # Inductor times its kernels' configurations
            return compiled

        step = step_of(row, torch.compile(module, backend=compile_then_wait), module, batch)
        step()
        samples = [each.detach().flatten()[-_SAMPLES:].float().tolist() for each in step()]
        ways: dict[str, Callable[[], object]] = {"called": step}
        if row.endswith("mlp") and not options.smoke:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                step()
            ways["replayed"] = graph.replay
        torch.cuda.empty_cache()
    pipe.send({"samples": samples, "report": str(report()), "ways": list(ways)})
    while request := pipe.recv():
        if request == "profile":
            pipe.send(_kernels(step, finish, turns))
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


def _measure(pipes: dict[str, Connection], found: dict[str, Any]) -> dict[str, Any]:
    difference = _difference(found["fgc"]["samples"], found["inductor"]["samples"])
    result = {"difference": difference, "report": found["fgc"]["report"].splitlines()}
    if not difference < _LARGEST_DIFFERENCE:
        return result | {"fault": f"the results differ by {difference:.3f}"}
    return result | {"times": {way: _times(pipes, way) for way in found["fgc"]["ways"]}}


def _result(
    pipes: dict[str, Connection], found: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    """Measures a row, and ends its processes."""
    result: dict[str, Any] = {"fault": "a backend failed"}
    with contextlib.suppress(EOFError, ConnectionError):
        if len(found) == len(pipes):
            with _Turns(options.lock).taken():
                result = _measure(pipes, found)
            if options.profile:
                for pipe in pipes.values():
                    pipe.send("profile")
                result["profiles"] = {name: pipe.recv() for name, pipe in pipes.items()}
        for backend in found:
            _ask(pipes[backend], None)
    return result


def table(rows: dict[str, dict[str, Any]]) -> str:
    def lines(name: str, row: dict[str, Any]) -> Iterator[list[str]]:
        if "fault" in row:
            yield [f"`{name}`", "", "", row["fault"]]
        for way, times in row.get("times", {}).items():
            theirs, ours = times["milliseconds"]["inductor"], times["milliseconds"]["fgc"]
            label = f"`{name}`" + ", in a CUDA graph" * (way == "replayed")
            yield [label, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.3f}"]

    header = ["Row", "Inductor, ms", "fgc, ms", "Speed over Inductor"]
    return markdown(header, (line for name in ROWS if name in rows for line in lines(name, rows[name])))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=f"any of {', '.join(ROWS)}")
    add("--layers", type=int, help="give the whole models this many layers, which compile sooner")
    add("--tune", action="store_true", help="tune fgc's kernels")
    add("--profile", action="store_true", help="add each kernel's time to the results file")
    add("--start", type=float, metavar="SECONDS", help="start timing by then, even if rows still compile")
    add("--lock", type=Path, help="a file to lock while timing, for a GPU that other programs use too")
    add("--smoke", action="store_true", help="try the script with tiny sizes, on the CPU, in the interpreter")
    add("-o", "--output", type=Path, default=Path("build/models.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options, start = _options(), time.perf_counter()
    context, rows = multiprocessing.get_context("spawn"), dict[str, Any]()
    pipes: dict[str, dict[str, Connection]] = {row: {} for row in options.rows}
    found: dict[str, dict[str, Any]] = {row: {} for row in pipes}
    waiting: dict[Any, tuple[str, str]] = {}

    def say(text: str) -> None:
        print(f"{time.perf_counter() - start:4.0f} s: {text}", file=sys.stderr)

    with tempfile.NamedTemporaryFile() as lock, contextlib.ExitStack() as cleanup:
        options.lock = options.lock or Path(lock.name)
        for row in pipes:
            for backend in BACKENDS:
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
                write_results(options.output, {"layers": options.layers, "tuned": options.tune, "rows": rows})
                say(" ".join(table({row: rows[row]}).splitlines()[2:]))
    print(table(rows))
    sys.exit(any("fault" in each for each in rows.values()))


if __name__ == "__main__":
    main()
