"""Builds the variants that a kernel starts with, in parallel."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...backends.variant import Variant
from ...runtime.native import Library, load_library
from .program import Program
from .variants import Variants

_MOST_JOBS = 16
Built = TypeVar("Built")


def job_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_JOBS)


def in_parallel(build: Callable[[Program, Variant], Built], targets: Sequence[Variants]) -> list[Built]:
    """For each variant that the targets want. The compilers run in processes of their own."""
    jobs = [(variants.program, variant) for variants in targets for variant in variants.wanted()]
    if len(jobs) == 1:
        return [build(*jobs[0])]
    pool = ThreadPoolExecutor(job_count())
    try:
        return list(pool.map(lambda job: build(*job), jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def libraries_of(targets: Sequence[Variants]) -> list[Library]:
    return [load_library(image) for image in dict.fromkeys(in_parallel(Program.image, targets))]
