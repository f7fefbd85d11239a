"""Lets the tuner's real worker process run on the mock driver, with kernels that behave as a test says."""

import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from fgc.backends.cutedsl import build
from fgc.runtime import device


@functools.cache
def _driver():
    directory = tempfile.TemporaryDirectory()
    source, library = Path(__file__).with_name("timing.c"), Path(directory.name, "libcuda.so.1")
    options = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *options, source, "-o", library, "-ldl"], check=True)
    return directory


def cubin(behaviour="works", microseconds=100, stack=0):
    name = f"kernel_{behaviour}_{microseconds}".encode()
    records = b"".join(struct.pack("<BBHII", 4, kind, 8, 7, stack) for kind in (0x11, 0x12))
    return b"%s\0.text.%s\0%s" % (name, name, records)


def install(monkeypatch, cache, kernel_for):
    """`kernel_for` takes the integer fields of a kernel's schedule, and gives a `cubin`."""

    def build_cubins(sources, arch):
        return [
            cubin("copy", 1)
            if source == build.COPY_SOURCE
            else kernel_for({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", source)})
            for source in sources
        ]

    monkeypatch.setattr(build, "build_cubins", build_cubins)
    monkeypatch.setattr(device, "device_count", lambda: 3)
    monkeypatch.setattr(device, "device_name", lambda index: f"Mock {index}")
    monkeypatch.setenv("LD_LIBRARY_PATH", _driver().name)
    monkeypatch.setenv("FGC_CACHE_DIR", str(cache))
