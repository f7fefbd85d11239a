"""Finds the GPU, runs each case in a process of its own, and prints the report."""

import collections
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...backends.cutedsl.build import worker_environment
from ...backends.targets import TARGETS, own_arch
from ...backends.tool import how_it_ended, run_tool
from ...compiler.driver.cache import cache_directory
from ...compiler.driver.libraries import job_count
from ...compiler.driver.roofline import Gpu
from ...runtime import gpus
from ...runtime.driver import cuda
from . import report
from .cases import CASES
from .job import Job, Outcome

_JOB_BYTES = 3 << 30
"""The host memory to allow for each case that runs at once."""
_ANOTHER = "CUDA_VISIBLE_DEVICES chooses among several"


def selftest(names: Sequence[str], arch: str | None, backend: str | None, gpu_limit: int) -> None:
    """No `names` means every case. Raises RuntimeError unless some case passes and none fails."""
    if unknown := [name for name in names if name not in CASES]:
        raise ValueError(f"there is no case {unknown[0]!r}; use any of {', '.join(CASES)}")
    start, gpu = time.perf_counter(), _first_gpu()
    print(report.header(gpu, _target(gpu, arch)), flush=True)
    verdicts = collections.Counter[str]()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with tempfile.TemporaryDirectory(prefix="fgc-") as folder:
        jobs = {
            name: Job(Path(folder, name), CASES[name], arch, backend, gpu_limit) for name in names or CASES
        }
        pool = ThreadPoolExecutor(max(1, min(job_count(), memory // _JOB_BYTES)))
        try:
            for name, outcome in zip(jobs, pool.map(_outcome, jobs.values()), strict=True):
                verdicts[report.verdict(outcome)] += 1
                print(report.entry(name, CASES[name], outcome), flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    passed, failed, skipped = verdicts["ok"], verdicts["FAILED"], verdicts["skipped"]
    seconds = time.perf_counter() - start
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped, in {seconds:.0f} s", flush=True)
    if failed:
        raise RuntimeError("the selftest failed; paste the report above into a bug report")
    if not passed:
        raise RuntimeError("nothing was tested, because every case was skipped")


def _no_gpu(reason: str) -> RuntimeError:
    return RuntimeError(f"nothing was tested, because there is no usable GPU: {reason}")


def _first_gpu() -> Gpu:
    if gpus.driver() is None:
        raise _no_gpu(f"NVIDIA's driver, {gpus.DRIVER}, was not found")
    try:
        cuda("cuInit", 0)
        gpu = Gpu.of(0)
    except (RuntimeError, OSError) as fault:
        hidden = "; CUDA_VISIBLE_DEVICES is set" * ("CUDA_VISIBLE_DEVICES" in os.environ)
        raise _no_gpu(f"{fault}{hidden}") from None
    return gpu


def _target(gpu: Gpu, arch: str | None) -> str:
    found = f"{gpu.name} is sm_{gpu.capability}"
    if (own := own_arch(gpu.capability)) is None:
        raise _no_gpu(f"{found}, which fgc has no kernels for; {_ANOTHER}")
    suited = [name for name, target in TARGETS.items() if target.runs_on == gpu.capability]
    if arch is not None and arch not in suited:
        raise ValueError(f"{found}, so --arch needs {' or '.join(suited)}, got {arch!r}; {_ANOTHER}")
    return arch or own


def _outcome(job: Job) -> Outcome:
    """The process starts in a folder of its own, and shares the cores with the other cases."""
    job.save()
    settings = {"FGC_CACHE_DIR": str(cache_directory().absolute()), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.child", job.path]
    died = "its process died"
    try:
        run_tool(command, died, environment=worker_environment() | settings)
    except RuntimeError as fault:
        died = str(fault).rstrip(":\n")
    outcome = Job.load(job.path).outcome
    if died.endswith(how_it_ended(-signal.SIGALRM)):
        died = f"it hung, and was ended after {outcome.limit} s"
    if not (outcome.fault or outcome.refusal) and outcome.seconds is None:
        outcome.fault = died
    return outcome
