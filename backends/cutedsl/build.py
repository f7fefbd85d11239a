"""Turns printed source into cubins. CuTeDSL runs in a process of its own: it is neither light nor
safe between threads."""

import dataclasses
import hashlib
import json
import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from ...runtime import gpus
from ..targets import TARGETS
from ..tool import run_tool

_CUTEDSL, _PREFIX = "nvidia-cutlass-dsl", "CUTE_DSL_"
COPY_SOURCE = "from fgc.backends.cutedsl.prelude import StridedCopy\n\nkernel = StridedCopy()\n"


def _packages() -> list[tuple[str, str]]:
    """CuTeDSL's installed parts. Of its flavours, such as cu13, it takes the newest that the driver runs."""
    names = {re.split(r"[^\w-]", each)[0] for each in metadata.requires(_CUTEDSL) or ()}
    driver = gpus.cuda_major()
    usable = (
        name
        for name in sorted({_CUTEDSL, *names})
        if not (driver and (flavour := re.search(r"-cu(\d+)$", name)) and int(flavour[1]) > driver)
    )
    return [(name, found.version) for name in usable for found in metadata.distributions(name=name)]


@cache
def _settings() -> dict[str, str]:
    """CuTeDSL's variables, read once so that the key and the build agree. Importing it sets LIBS."""
    ours = (name for name in sorted(os.environ) if name.startswith(_PREFIX) and name != f"{_PREFIX}LIBS")
    return {name: os.environ[name] for name in ours}


@cache
def fingerprint() -> str:
    """Changes whenever the same source could give another cubin."""
    here = Path(__file__).parent
    digest = hashlib.sha256(ascii((_packages(), _settings())).encode())
    for file in sorted([*here.rglob("*.py"), *here.parent.glob("*.py")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def worker_environment() -> dict[str, str]:
    """The worker starts in another folder, so it needs absolute places to import from."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIX)}
    if places := kept.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, places.split(os.pathsep)))
    return kept | _settings()


def build_cubins(sources: Sequence[str], arch: str) -> list[bytes]:
    files = {f"kernel{i}.py": source.encode() for i, source in enumerate(sources)}
    target = json.dumps(dataclasses.asdict(TARGETS[arch]))
    command = [sys.executable, "-P", "-m", f"{__package__}.worker", target, *files]
    cubins = [name.replace(".py", ".cubin") for name in files]
    return run_tool(command, "CuTeDSL could not build a kernel", files, cubins, worker_environment())


def kernel_name(cubin: bytes) -> str:
    """The symbol of a cubin's one kernel."""
    found = re.search(rb"\.text\.(\w+)\0", cubin)
    if found is None:
        raise RuntimeError("the cubin holds no kernel")
    return found[1].decode()
