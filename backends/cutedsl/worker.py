"""The build process: `python -m fgc.backends.cutedsl.worker TARGET FILE...` writes a cubin beside each file.

TARGET has a `Target`'s fields, in JSON. Each file is printed source that defines `kernel`.
"""

import json
import runpy
import sys
from pathlib import Path

from ..targets import Target


def main(fields: str, *files: str) -> None:
    sys.modules.update(jax=None)  # pyright: ignore  # CuTeDSL would take a second or two to import it
    from .core.dsl import build_cubin

    target = Target(**json.loads(fields))
    for file in map(Path, files):
        kernel = runpy.run_path(str(file))["kernel"]
        folder = file.with_suffix("")
        folder.mkdir(exist_ok=True)
        cubin = build_cubin(kernel, kernel.parameter_bytes, kernel.threads, target, folder)
        file.with_suffix(".cubin").write_bytes(cubin)


if __name__ == "__main__":
    main(*sys.argv[1:])
