"""Turns printed C++ into an object file."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from ..tool import run_tool
from . import toolkit

INCLUDE = Path(__file__).parent / "include"
_HOST_FLAGS = "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-gnu-unique"
"""A unique symbol could not be made local, as a C library of several variants needs."""
_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", _HOST_FLAGS)
_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def fingerprint() -> str:
    """Changes whenever the same source could give another object. Raises RuntimeError for a missing tool."""
    cutlass, nvcc, host_compiler = toolkit.cutlass(), toolkit.nvcc(), shutil.which("gcc")
    headers = sorted(os.path.join(folder, name) for folder, _, names in os.walk(cutlass) for name in names)
    stamps = [(file, os.stat(file).st_mtime_ns) for file in (nvcc.path, host_compiler, *headers) if file]
    settings = [os.environ.get(name) for name in _SETTINGS]
    digest = hashlib.sha256(ascii((platform.machine(), nvcc.banner, stamps, settings)).encode())
    for file in (Path(__file__), *sorted(INCLUDE.rglob("*.hpp"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def build_object(source: str, arch: str) -> bytes:
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    command = [toolkit.nvcc_for(arch).path, *_FLAGS, target, "-Iown", "-Istock", "-c", "kernels.cu"]
    files = {"kernels.cu": source.encode(), "own": INCLUDE, "stock": toolkit.cutlass()}
    return run_tool(command, "nvcc could not build a kernel", files, ["kernels.o"])[0]


def libraries() -> list[str]:
    """What an object links. The CUDA runtime is static, so that the library needs only the driver."""
    command = [toolkit.nvcc().path, "--dryrun", "-c", "kernels.cu"]
    plan = os.fsdecode(subprocess.run(command, capture_output=True).stderr)
    homes = re.findall(r"(?m)^#\$ TOP=(.*)$", plan)
    folders = (f"-L{home}/{name}" for home in homes for name in ("lib64", "lib"))
    return [*folders, "-lcudart_static", "-lstdc++", "-lm", "-lrt"]
