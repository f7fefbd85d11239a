"""Builds the native entry with gcc."""

import hashlib
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..plan import Plan
from .tables import cubin_file, generate_tables

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=gnu11", "-fPIC", "-fwrapv", "-fvisibility=hidden", "-I", str(_SOURCES))


def fingerprint() -> str:
    """Changes whenever `build_entry` could give another object."""
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())
    for path in (Path(__file__), *sorted(_SOURCES.glob("*.[ch]"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _gcc(arguments: Sequence[str], files: dict[str, bytes]) -> bytes:
    """Runs gcc in a directory that holds `files`, and returns its output."""
    with tempfile.TemporaryDirectory(prefix="fgc-") as directory:
        for name, contents in files.items():
            Path(directory, name).write_bytes(contents)
        command = ["gcc", *_FLAGS, *arguments, "-o", "output"]
        try:
            done = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
        except FileNotFoundError:
            raise RuntimeError("building a kernel needs gcc, which is not on the PATH") from None
        if done.returncode:
            raise RuntimeError(f"gcc failed to build the native entry:\n{done.stderr}")
        return Path(directory, "output").read_bytes()


def build_entry() -> bytes:
    """The hand-written C as one object file, which is the same for every plan."""
    return _gcc(["-O2", "-r", "-nostdlib", *map(str, sorted(_SOURCES.glob("*.c")))], {})


def link_library(plan: Plan, entry: bytes, kernels: Sequence[tuple[str, bytes]]) -> bytes:
    """A variant's shared library. `kernels` has a name and a cubin for the copy, then for each launch."""
    files = {cubin_file(index): cubin for index, (_, cubin) in enumerate(kernels)}
    files |= {"entry.o": entry, "tables.c": generate_tables(plan, [name for name, _ in kernels]).encode()}
    link = ["-shared", "-s", "-Wl,--no-undefined,--as-needed", "tables.c", "entry.o", "-ldl", "-lpthread"]
    return _gcc(["-O1", *link], files)
