"""What `fgc build` writes: a saved kernel, and beside it a C library and its header."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.host.build import link_parts
from ...backends.host.c_api import BANNER, CApi, library_file
from ...backends.plan import Plan
from ...backends.targets import TARGETS
from ...backends.variant import Variant
from ...runtime.kernel import Kernel
from ...runtime.saved import MANIFEST
from .build import build_library
from .compile import kernel_of
from .variants import Variants, each_variants_of


def export(
    module: ModuleOp, directory: Path, shapes: Sequence[Mapping[str, int]] = (), **options: Any
) -> tuple[Kernel, list[str]]:
    """Returns the kernel and the C files' names. `options` are those of `each_variants_of`.

    The saved kernel has a variant for each of `shapes` and each that is tuned. The C library has the first.
    """
    targets = each_variants_of(module, shapes, **options)
    kernel, files = kernel_of(targets), c_files([_first_plan(each) for each in targets])
    _save(kernel, files, directory.resolve())
    return kernel, list(files)


def _first_plan(variants: Variants) -> Plan:
    declared = (variant for variant in variants.wanted() if not variant.aligned.layouts)
    return variants.lower(next(declared, Variant())).plan


def c_files(plans: Sequence[Plan]) -> dict[str, bytes]:
    """The header and the library, by name. With several plans, each is a library that that one links."""
    api = CApi(*plans)
    header, library = {api.header_file: api.header().encode()}, library_file(api.header_file)
    if len(plans) == 1:
        return header | {library: build_library(plans[0], api.sources())}
    parts = {
        library_file(api.header_file, each.arch): build_library(each, api.part_sources(each))
        for each in plans
    }
    return header | {library: link_parts(api.sources(), parts)} | parts


def _earlier_files(directory: Path) -> list[Path]:
    """The header and the libraries of an earlier export."""
    if not (directory / MANIFEST).is_file():
        return []
    headers = [
        path
        for path in directory.glob("fgc*.h")
        if path.is_file() and path.read_bytes().startswith(BANNER.encode())
    ]
    libraries = [directory / library_file(header.name, part) for header in headers for part in ("", *TARGETS)]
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
            for path in _earlier_files(directory):
                path.rename(old / path.name)
            kernel.save(directory)
            kept = new
        finally:
            for path in list(kept.iterdir()):
                path.rename(directory / path.name)
