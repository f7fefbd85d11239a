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


def _elf(name, stack):
    """A cubin with one kernel of one instruction."""
    sections = {
        b".text." + name: bytes(16),
        b".symtab": bytes(24),
        b".nv.info": struct.pack("<BBHII", 4, 0x12, 8, 0, stack),
    }
    sections[b".shstrtab"] = names = b"\0".join([*sections, b".shstrtab\0"])
    body, table = b"", b""
    for title, contents in sections.items():
        table += struct.pack("<I20xQQ24x", names.index(title), 64 + len(body), len(contents))
        body += contents
    return struct.pack("<4s14xH20xQ10xHHH", b"\x7fELF", 190, 64 + len(body), 64, 4, 3) + body + table


def cubin(behaviour="works", microseconds=100, stack=0):
    name = f"kernel_{behaviour}_{microseconds}".encode()
    return name + b"\0" + _elf(name, stack)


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
