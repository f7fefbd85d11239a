"""Finds nvcc and CUTLASS's headers, and turns printed C++ into an object file."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from ..tool import run_tool

INCLUDE = Path(__file__).parent / "include"
_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")


def _in_wheel(distribution: str, path: str) -> Path | None:
    found = (Path(str(each.locate_file(path))) for each in metadata.distributions(name=distribution))
    return next(filter(Path.exists, found), None)


def _cutlass() -> Path:
    """The folder that holds `cutlass/` and `cute/`."""
    if named := os.environ.get("FGC_CUTLASS"):
        if not Path(named, "include/cutlass/version.h").is_file():
            raise RuntimeError(f"FGC_CUTLASS is {named!r}, which has no include/cutlass/version.h")
        return Path(named, "include").resolve()
    if found := _in_wheel("nvidia-cutlass", "cutlass_library/source/include"):
        return found
    raise RuntimeError(
        "the evt backend needs CUTLASS's headers: install fgc[evt], or name a folder in FGC_CUTLASS"
    )


def _nvcc() -> Path:
    if found := shutil.which("nvcc") or _in_wheel("nvidia-cuda-nvcc", "nvidia/cu13/bin/nvcc"):
        return Path(found).resolve()
    raise RuntimeError("the evt backend needs nvcc: put it on the PATH, or install fgc[nvcc]")


def fingerprint() -> str:
    """Changes whenever the same source could give another object. Raises RuntimeError for a missing tool."""
    digest, cutlass = hashlib.sha256(), _cutlass()
    digest.update(repr((cutlass, _nvcc(), _nvcc().stat().st_mtime_ns)).encode())
    for file in (Path(__file__), cutlass / "cutlass/version.h", *sorted(INCLUDE.rglob("*.hpp"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def build_object(source: str, arch: str) -> bytes:
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    command = [_nvcc(), *_FLAGS, target, "-I", INCLUDE, "-I", _cutlass(), "-c", "kernels.cu"]
    with tempfile.TemporaryDirectory(prefix="fgc-") as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        run_tool(command, "nvcc could not build a kernel", folder)
        return Path(folder, "kernels.o").read_bytes()


def libraries() -> list[str]:
    """What an object links. The CUDA runtime is static, so that the library needs only the driver."""
    plan = subprocess.run([_nvcc(), "--dryrun", "-c", "kernels.cu"], capture_output=True, text=True).stderr
    homes = re.findall(r"(?m)^#\$ TOP=(.*)$", plan)
    folders = (f"-L{home}/{name}" for home in homes for name in ("lib64", "lib"))
    return [*folders, "-lcudart_static", "-lstdc++", "-lm", "-lrt"]
