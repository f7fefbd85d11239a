"""Builds the native entry with gcc."""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..plan import Plan
from ..tool import run_tool
from .tables import KernelCode, cubin_file, generate_tables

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
    command = ["gcc", *_FLAGS, *arguments, "-o", "output"]
    try:
        return run_tool(command, "gcc failed to build the native entry", files, ["output"])[0]
    except FileNotFoundError:
        raise RuntimeError("building a kernel needs gcc, which is not on the PATH") from None


def build_entry() -> bytes:
    """The hand-written C as one object file, which is the same for every plan."""
    return _gcc(["-O2", "-r", "-nostdlib", *map(str, sorted(_SOURCES.glob("*.c")))], {})


def plan_object(plan: Plan, kernels: Sequence[KernelCode], extra: Mapping[str, bytes]) -> bytes:
    """A variant's tables as an object file. `kernels` has the copy, then each launch's kernel.

    `extra` holds further C sources and headers, by name.
    """
    files = {cubin_file(index): each.cubin for index, each in enumerate(kernels) if each.cubin is not None}
    files |= {"tables.c": generate_tables(plan, kernels).encode(), **extra}
    return compile_object(files)


def compile_object(files: Mapping[str, bytes]) -> bytes:
    return _gcc(["-O1", "-r", "-nostdlib", *(name for name in files if name.endswith(".c"))], dict(files))


def seal(objects: Sequence[bytes], symbol: str) -> bytes:
    """Several objects as one, in which every symbol but this one is local."""
    files = {f"object{index}.o": each for index, each in enumerate(objects)}
    joined = _gcc(["-r", "-nostdlib", "-Wl,--force-group-allocation", *files], files)
    command = ["objcopy", f"--keep-global-symbol={symbol}", "joined.o", "sealed.o"]
    try:
        return run_tool(command, "objcopy failed to seal a variant", {"joined.o": joined}, ["sealed.o"])[0]
    except FileNotFoundError:
        raise RuntimeError("building a C library needs objcopy, which comes with gcc's linker") from None


def link_library(objects: Sequence[bytes], libraries: Sequence[str] = ()) -> bytes:
    files = {f"object{index}.o": each for index, each in enumerate(objects)}
    link = ["-shared", "-s", "-Wl,--no-undefined,--as-needed,--exclude-libs,ALL"]
    return _gcc([*link, *files, *libraries, "-ldl", "-lm", "-lpthread"], files)


def link_parts(sources: Mapping[str, bytes], parts: Mapping[str, bytes]) -> bytes:
    """A library of C `sources` that needs the libraries `parts`, and finds them beside itself."""
    inputs = [*(name for name in sources if name.endswith(".c")), "-L.", *(f"-l:{name}" for name in parts)]
    return _gcc(["-O2", "-shared", "-s", "-Wl,--no-undefined,-rpath,$ORIGIN", *inputs], {**sources, **parts})
