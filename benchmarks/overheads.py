"""Measures what fgc costs besides its kernels. Host time and memory need a GPU; the rest does not."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from fgc.compiler import compile
from report import markdown, write_results
from workloads import ROWS, Row

_COMPILE = "import pathlib, sys; from fgc.compiler import compile; compile(pathlib.Path(sys.argv[1]))"
_PIPELINE = "decompose,canonicalize,cse,analyze-broadcast"
_BURST = 200
"""Few enough calls that the GPU's queue never fills and holds the host up."""


def _process_seconds(*arguments: object, cache: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"FGC_CACHE_DIR": cache}, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def start_up(program: Path) -> dict[str, float]:
    """Whole processes, imports included."""
    with tempfile.TemporaryDirectory() as cache:

        def median(*arguments: object) -> float:
            return statistics.median(_process_seconds(*arguments, cache=cache) for _ in range(3))

        return {
            "cold compile, s": _process_seconds("-c", _COMPILE, program, cache=cache),
            "cached compile, s": median("-c", _COMPILE, program),
            "fgc-opt, s": median("-m", "fgc.tools.opt", program, "--pass-pipeline", _PIPELINE),
        }


def _host_microseconds(call: Callable[[], object]) -> float:
    def burst() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST):
            call()
        return (time.perf_counter() - start) / _BURST * 1e6

    call()
    return statistics.median(burst() for _ in range(51))


def host_time() -> dict[str, float]:
    row = Row("bias_gelu", 256, 256, 64)
    x, w, b = row.arguments("cuda")
    kernel, wt = compile(row.path, jit=False), w.T
    y = kernel(x, w, b)
    return {
        "host time of a call with out=, us": _host_microseconds(lambda: kernel(x, w, b, out=y)),
        "host time of a call that allocates, us": _host_microseconds(lambda: kernel(x, w, b)),
        "host time of torch.mm with out=, us": _host_microseconds(lambda: torch.mm(x, wt, out=y)),
    }


def memory(row: Row) -> dict[str, float]:
    kernel, args = compile(row.path, shapes=[row.sizes]), row.arguments("cuda")
    torch.cuda.reset_peak_memory_stats()
    results = kernel(*args)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return {f"{row.name}: memory beyond the results, MB": extra / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("build/overheads.json"), help="the results file"
    )
    output = parser.parse_args().output
    figures = start_up(ROWS["bias_gelu"].path)
    if torch.cuda.is_available():
        figures |= host_time() | memory(ROWS["bias_gelu"]) | memory(ROWS["logsumexp"])
    else:
        print("no CUDA GPU: host time and memory are not measured", file=sys.stderr)
    write_results(output, {"overheads": figures})
    print(markdown(["what", "measured"], ([name, f"{value:.2f}"] for name, value in figures.items())))


if __name__ == "__main__":
    main()
