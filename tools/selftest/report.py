"""The text of the report. It is meant to be published, so it names no user and no folder."""

import contextlib
import getpass
import os
import platform
import re
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ...compiler.driver.program import toolchain
from ...compiler.driver.roofline import Gpu
from ...dialects.core.types import Element
from ...runtime import device
from ...runtime.driver import cuda
from ...runtime.untested import has_run_on_hardware
from .cases import Case
from .job import Outcome

_PACKAGES = ("nvidia-cutlass-dsl", "nvidia-cutlass", "nvidia-cuda-nvcc", "cuda-bindings", "numpy")
_DRIVER_RELEASE = Path("/sys/module/nvidia/version")
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/'\"]+/)+")
_MOST_LINES = 12
"""Of a fault, which may hold a compiler's whole output."""


def header(gpu: Gpu, arch: str) -> str:
    multiprocessors = device.device_attribute(0, "MULTIPROCESSOR_COUNT")
    tensor_cores = gpu.operations_a_second(Element.bf16)
    lines = {
        "GPU": f"{gpu.name}, sm_{gpu.capability}, {multiprocessors} SMs",
        "roofline": f"{tensor_cores / 1e12:.0f} TFLOP/s in bf16, {gpu.bytes_a_second / 1e9:.0f} GB/s",
        "driver": _driver(),
        "target": arch + ", which fgc's own tests have never run on" * (not has_run_on_hardware(arch)),
        "fgc": f"{_version('fgc') or 'not installed'}, toolchain {toolchain()[:12]}",
        "packages": ", ".join(f"{name} {found}" for name in _PACKAGES if (found := _version(name))),
        "host": f"Python {platform.python_version()}, {platform.machine()}, {' '.join(platform.libc_ver())}",
    }
    return "\n".join(["fgc selftest", *(f"  {label:<10}{text}" for label, text in lines.items()), ""])


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _driver() -> str:
    major, minor = divmod(cuda("cuDriverGetVersion") // 10, 100)
    release = _DRIVER_RELEASE.read_text().strip() if os.access(_DRIVER_RELEASE, os.R_OK) else "unknown"
    return f"release {release}, for CUDA {major}.{minor}"


def verdict(outcome: Outcome) -> str:
    return "skipped" if outcome.refusal else "FAILED" if outcome.fault or outcome.seconds is None else "ok"


def entry(name: str, case: Case, outcome: Outcome) -> str:
    sizes = ",".join(f"{size}={value}" for size, value in case.sizes.items())
    line = f"{verdict(outcome):<8}{name:<15}{f'@{case.entry} {sizes}':<40}"
    if outcome.seconds:
        line += f"{outcome.seconds * 1e6:8.1f} us {outcome.least_seconds / outcome.seconds:4.0%} of roofline"
    below = textwrap.indent(anonymous("\n".join(_explanation(outcome))), " " * 8)
    return f"{line.rstrip()}\n{below}"


def _explanation(outcome: Outcome) -> Iterator[str]:
    if outcome.target:
        yield ": ".join([outcome.target, *outcome.details[:1]])
    yield from outcome.details[1:]
    if outcome.refusal:
        yield outcome.refusal
    if outcome.fault:
        lines, half = f"in {outcome.stage}: {outcome.fault}".splitlines(), _MOST_LINES // 2
        yield from lines if len(lines) <= _MOST_LINES else [*lines[:half], "...", *lines[-half:]]


def anonymous(text: str) -> str:
    """Keeps only the last part of each path."""
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
    text = _FOLDERS.sub(".../", text)
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", text)
    return text
