"""What `fgc build` writes: a saved kernel, and beside it a C library and its header."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..backends.host.c_api import BANNER, CApi, library_file
from ..backends.plan import Variant
from ..runtime.kernel import Kernel
from ..runtime.saved import MANIFEST
from .build import build_library
from .compile import kernel_of
from .tuned import variants_of


def export(
    module: ModuleOp, directory: Path, shapes: Sequence[Mapping[str, int]] = (), **options: Any
) -> tuple[Kernel, list[str]]:
    """Returns the kernel and the C files' names. `options` are those of `variants_of`.

    The saved kernel has a variant for each of `shapes` and each that is tuned. The C library has the first.
    """
    variants = variants_of(module, shapes, **options)
    kernel = kernel_of(variants, jit=False)
    plan = variants.lower(next((each for each in variants.wanted() if not each.flipped), Variant())).plan
    api = CApi(plan)
    files = {
        api.header_file: api.header().encode(),
        library_file(api.header_file): build_library(plan, api.sources()),
    }
    _save(kernel, files, directory.resolve())
    return kernel, list(files)


def _c_files(directory: Path) -> list[Path]:
    """The header and the library of an earlier export."""
    if not (directory / MANIFEST).is_file():
        return []
    headers = [
        path
        for path in directory.glob("fgc*.h")
        if path.is_file() and path.read_bytes().startswith(BANNER.encode())
    ]
    libraries = [directory / library_file(header.name) for header in headers]
    return [*headers, *filter(Path.is_file, libraries)]


def _save(kernel: Kernel, files: Mapping[str, bytes], directory: Path) -> None:
    """`Kernel.save` replaces a saved kernel alone, so earlier C files wait outside until it has.

    Each file appears by a rename, so a program that has the earlier library loaded runs on.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fgc-", dir=directory.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        old.mkdir()
        for name, contents in files.items():
            (new / name).write_bytes(contents)
        kept = old
        try:
            for path in _c_files(directory):
                path.rename(old / path.name)
            kernel.save(directory)
            kept = new
        finally:
            for path in list(kept.iterdir()):
                path.rename(directory / path.name)
