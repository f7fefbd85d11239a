"""Which targets have run on hardware, and the warning about the others."""

import functools
import warnings

RUN_ON_HARDWARE = ("sm_90", "sm_90a")
"""A test holds the table in docs/targets.md to this list."""


def has_run_on_hardware(arch: str) -> bool:
    """A target's name ends with that of the machine that it is assembled for."""
    return arch.endswith(RUN_ON_HARDWARE)


@functools.cache
def warn_if_untested(arch: str) -> None:
    """For kernels that are about to be launched. It warns once in a process for each target."""
    if not has_run_on_hardware(arch):
        warnings.warn(
            f"fgc's {arch} kernels have never been tested on hardware. "
            "Run `fgc selftest` to check them on this GPU.",
            stacklevel=1,
        )
