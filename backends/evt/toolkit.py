"""Finds nvcc and CUTLASS's headers."""

import functools
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ...runtime import gpus

_OLDEST = {"sm_90a": (12, 0), "sm_100a": (12, 8), "sm_103a": (12, 9), "sm_110a": (13, 0)}
"""The first release of nvcc that knows each target."""


class Nvcc(NamedTuple):
    path: Path
    release: tuple[int, int]
    banner: str  # what --version prints, which tells builds apart behind a wrapper script too

    def __str__(self) -> str:
        return f"{self.path} is {self.release[0]}.{self.release[1]}"

    @property
    def suits_driver(self) -> bool:
        """A library holds this toolkit's CUDA runtime, which needs a driver of its own major release."""
        return self.release[0] <= (gpus.cuda_major() or self.release[0])


def _in_wheel(distribution: str, path: str) -> Path | None:
    found = (Path(str(each.locate_file(path))) for each in metadata.distributions(name=distribution))
    return next(filter(Path.exists, found), None)


def cutlass() -> Path:
    """The folder that holds `cutlass/` and `cute/`."""
    if named := os.environ.get("FGC_CUTLASS"):
        if not Path(named, "include/cutlass/version.h").is_file():
            raise RuntimeError(f"FGC_CUTLASS is {named!r}, which has no include/cutlass/version.h")
        return Path(named, "include").resolve()
    if found := _in_wheel("nvidia-cutlass", "cutlass_library/source/include"):
        return found.resolve()
    raise RuntimeError(
        "the evt backend needs CUTLASS's headers: install fgc[evt], or name a folder in FGC_CUTLASS"
    )


@functools.cache
def _described(path: Path, _modified: int) -> Nvcc:
    """One that does not give its release is taken to be older than any."""
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return Nvcc(path, (int(release[1]), int(release[2])) if release else (0, 0), banner)


def nvcc() -> Nvcc:
    """The PATH's, unless that of fgc[nvcc] suits the driver better or knows more targets."""
    places = shutil.which("nvcc"), _in_wheel("nvidia-cuda-nvcc", "nvidia/cu13/bin/nvcc")
    found = [_described(path, path.stat().st_mtime_ns) for path in (Path(p).resolve() for p in places if p)]
    if not found:
        raise RuntimeError("the evt backend needs nvcc: put it on the PATH, or install fgc[nvcc]")
    return max(found, key=lambda each: (each.suits_driver, sum(each.release >= r for r in _OLDEST.values())))


def nvcc_for(arch: str) -> Nvcc:
    """Raises RuntimeError if it is too old."""
    found, (major, minor) = nvcc(), _OLDEST[arch]
    if found.release < (major, minor):
        raise RuntimeError(
            f"the evt backend needs nvcc {major}.{minor} or later for {arch}, and {found}: "
            "put a newer one on the PATH, or install fgc[nvcc]"
        )
    return found
