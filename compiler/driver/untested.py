"""Which targets have run on hardware, and the warning about the others."""

import functools
import warnings

from ...backends.targets import TARGETS
from ...runtime import gpus

RUN_ON_HARDWARE = ("sm_90", "sm_90a")
"""A test holds the table in docs/targets.md to this list."""


def has_run_on_hardware(arch: str) -> bool:
    return TARGETS[arch].machine in RUN_ON_HARDWARE


@functools.cache
def warn_if_untested(arch: str) -> None:
    """For kernels that are about to be launched. It warns once in a process for each target."""
    if not has_run_on_hardware(arch):
        warnings.warn(
            f"fgc's {arch} kernels have never been tested on hardware. "
            "Run `fgc selftest` to check them on this GPU.",
            stacklevel=1,
        )


def warn_if_untested_here(arch: str) -> None:
    """Where the compiler will not see the launch. Building for another machine's GPU is silent."""
    if not has_run_on_hardware(arch) and TARGETS[arch].runs_on in gpus.capabilities():
        warn_if_untested(arch)
