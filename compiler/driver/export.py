"""What `fgc build` writes: a saved kernel, and beside it a C library and its header."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...backends.host.build import compile_object, link_library, link_parts, seal
from ...backends.host.c_api import BANNER, CApi, library_file, variant_symbol
from ...backends.plan import Plan
from ...backends.targets import TARGETS
from ...runtime.kernel import Kernel
from ...runtime.saved import MANIFEST
from . import build
from .libraries import in_parallel, libraries_of
from .variants import GivenShapes, each_variants_of


def export(
    module: ModuleOp, directory: Path, shapes: GivenShapes = (), **options: Any
) -> tuple[Kernel, list[str]]:
    """Returns the kernel and the C files' names. `options` are those of `each_variants_of`.

    The saved kernel and the C library have the same variants: those for `shapes`, and those that are tuned.
    """
    targets = each_variants_of(module, shapes, **options)
    kernel = Kernel(libraries_of(targets))
    plans = dict(
        in_parallel(lambda program, each: (program.image(each), program.lower_checked(each).plan), targets)
    )
    files = c_files(list(plans.values()))
    _save(kernel, files, directory.resolve())
    return kernel, list(files)


def c_files(plans: Sequence[Plan]) -> dict[str, bytes]:
    """The header and the library, by name. Several architectures each get a library that it links."""
    by_arch = {
        arch: [each for each in plans if each.arch == arch]
        for arch in dict.fromkeys(each.arch for each in plans)
    }
    api = CApi(plans)
    header, library = {api.header_file: api.header().encode()}, library_file(api.header_file)
    if len(by_arch) == 1:
        return header | {library: _library(api, plans, api.sources(len(plans)))}
    parts = {
        library_file(api.header_file, arch): _library(api, its, api.sources(len(its), part=arch))
        for arch, its in by_arch.items()
    }
    return header | {library: link_parts(api.sources_over_parts(), parts)} | parts


def _library(api: CApi, plans: Sequence[Plan], sources: Mapping[str, bytes]) -> bytes:
    """Every variant has the whole native entry, so each is sealed into an object with one global symbol."""
    built = [build.build_objects(plan, api.variant_sources(number)) for number, plan in enumerate(plans)]
    sealed = [seal(objects, variant_symbol(number)) for number, (objects, _) in enumerate(built)]
    return link_library([compile_object(sources), *sealed], built[0][1])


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
