"""The build process: `python -m fgc.backends.cutedsl.worker ARCH FILE...` writes a cubin beside each file.

Each file is printed source that defines `kernel`.
"""

import runpy
import sys
from pathlib import Path

from .dsl import build_cubin


def main(arch: str, *files: str) -> None:
    for file in map(Path, files):
        kernel = runpy.run_path(str(file))["kernel"]
        folder = file.with_suffix("")
        folder.mkdir(exist_ok=True)
        cubin = build_cubin(kernel, kernel.parameter_bytes, kernel.threads, arch, folder)
        file.with_suffix(".cubin").write_bytes(cubin)


if __name__ == "__main__":
    main(*sys.argv[1:])
