"""Builds, checks and times one case: `python -m fgc.tools.selftest.child JOB`.

It saves the job before each stage, so the command knows where a hang or a crash happened.
"""

import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from warnings import simplefilter

from ...backends.variant import Variant
from ...compiler import CompileError
from ...compiler.check import Mismatch, allowed_ranges, compare_result
from ...compiler.driver.cubins import local_bytes, spill_report
from ...compiler.driver.program import Program
from ...compiler.driver.roofline import Gpu, Work
from ...compiler.inputs import random_inputs
from ...compiler.tuning.data import Data
from ...compiler.tuning.search import FINAL_ROUNDS
from ...compiler.tuning.worker import Session
from ...dialects.core.ops import counted
from ...dialects.core.types import type_of
from ...passes.schedule.mainloops import scheduled_mainloop
from ...runtime import Kernel
from ...runtime.native import load_library
from .guards import guarded_call
from .job import Job

_BUILD_LIMIT, _HOST_LIMIT = 600, 300
"""In seconds. nvcc takes minutes for CUTLASS's tcgen05 kernels."""


def _begin(job: Job, stage: str, limit: int) -> None:
    """SIGALRM has no handler, so it also ends a process that is stuck in the driver. 0 is no limit."""
    job.outcome.stage, job.outcome.limit = stage, limit
    job.save()
    signal.alarm(limit)


def _details(program: Program, variant: Variant, image: bytes) -> Iterator[str]:
    schedules = []
    for gemm in program.lower_checked(variant).gemms:
        mainloop, schedule = scheduled_mainloop(gemm, "selftest")
        schedules.append(f"{mainloop.name} {mainloop.describe(gemm, schedule)}")
    launches = counted(load_library(image).launches, "kernel")
    yield "; ".join([*schedules, launches, spill_report(local_bytes(image))])


def _run(job: Job) -> None:
    outcome, sizes = job.outcome, job.case.sizes
    _begin(job, "the build", _BUILD_LIMIT)
    variants = job.case.variants(job.arch, job.backend)
    program, function = variants.program, variants.program.epi_function
    outcome.target = f"{program.arch} by {program.backend}"
    variant = variants.for_contiguous(sizes)
    image = program.image(variant)
    outcome.details += _details(program, variant, image)

    _begin(job, "the interpreter", _HOST_LIMIT)
    args = random_inputs(program.module, sizes, entry=program.entry)
    ranges = allowed_ranges(function, args)

    # One process has a context at a time, so none disturbs another's timing. Its exit releases the lock.
    _begin(job, "the wait for the GPU", 0)
    fcntl.flock(os.open(job.path.with_name("gpu.lock"), os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)

    _begin(job, "the launch", job.gpu_limit)
    results = guarded_call(Kernel([load_library(image)]), function, sizes, args)

    _begin(job, "the check", _HOST_LIMIT)
    for number, (result, value, allowed) in enumerate(zip(results, function.returned, ranges, strict=True)):
        compare_result(f"result {number}", result, type_of(value).element, allowed)

    _begin(job, "the timing", job.gpu_limit)
    session = Session(0)
    session.load(Data.of(function, sizes, frozenset(), dyadic=False))
    (seconds,), warnings = session.time([image], FINAL_ROUNDS)
    outcome.details += (warning.partition(". ")[0] for warning in warnings)
    outcome.least_seconds, _ = Work.of(function, sizes).least_seconds(Gpu.of(0))
    outcome.seconds = seconds


def main(path: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    simplefilter("ignore")  # the report says whether the target has run before
    job = Job.load(Path(path))
    try:
        _run(job)
    except CompileError as fault:
        if job.backend == "evt":
            job.outcome.refusal = fault.message
        else:
            job.outcome.fault = fault.message
    except (Mismatch, OSError, RuntimeError, MemoryError) as fault:
        while isinstance(fault.__context__, RuntimeError):  # cleaning up fails too
            fault = fault.__context__
        job.outcome.fault = str(fault) or "out of memory"
    job.save()
    os._exit(0)  # finalizers would call into a context that may be ruined


if __name__ == "__main__":
    main(*sys.argv[1:])
