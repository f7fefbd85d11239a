"""Turns printed source into cubins. CuTeDSL runs in a process of its own: it is neither light nor
safe between threads."""

import dataclasses
import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from ..targets import TARGETS
from ..tool import run_tool

COPY_SOURCE = "from fgc.backends.cutedsl.strided_copy import StridedCopy\n\nkernel = StridedCopy()\n"


@cache
def fingerprint() -> str:
    """Changes whenever the same source could give another cubin."""
    here = Path(__file__).parent
    digest = hashlib.sha256(metadata.version("nvidia-cutlass-dsl-libs-base").encode())
    shared = (here.parent / f"{name}.py" for name in ("layout", "schedule", "portable_schedule", "targets"))
    for file in (*sorted(here.glob("*.py")), *shared):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def build_cubins(sources: Sequence[str], arch: str) -> list[bytes]:
    with tempfile.TemporaryDirectory(prefix="fgc-") as folder:
        files = [Path(folder, f"kernel{i}.py") for i in range(len(sources))]
        for file, source in zip(files, sources, strict=True):
            file.write_text(source, encoding="utf-8")
        target = json.dumps(dataclasses.asdict(TARGETS[arch]))
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", target, *map(str, files)]
        run_tool(command, "CuTeDSL could not build a kernel")
        return [file.with_suffix(".cubin").read_bytes() for file in files]


def kernel_name(cubin: bytes) -> str:
    """The symbol of a cubin's one kernel."""
    found = re.search(rb"\.text\.(\w+)\0", cubin)
    if found is None:
        raise RuntimeError("the cubin holds no kernel")
    return found[1].decode()
