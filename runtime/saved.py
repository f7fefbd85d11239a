"""A kernel on disk: a manifest, and one shared library for each variant of each architecture."""

import hashlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .native import Library, load_library

FORMAT, VERSION = "fgc-kernel", 3
"""Version 2 names each variant's architecture. Version 3 numbers them in order, and has the calls of each."""
MANIFEST = "manifest.json"


def check_version(what: object, version: object, newest: int) -> int:
    """Raises ValueError for a stored format that this release cannot read."""
    if type(version) is not int or not 1 <= version <= newest:
        advice = "upgrade fgc" if isinstance(version, int) and version > newest else "build it again"
        known = f"1 to {newest}" if newest > 1 else "1"
        raise ValueError(f"{what} has format version {version}, and this fgc reads {known}: {advice}")
    return version


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. `json` itself would drop all but the last value of a key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} is given twice in one object")
    return fields


def _file_name(entry: dict[str, Any], version: int) -> str:
    if version == 1:
        return f"variant-{entry['variant']:d}.so"
    if not re.fullmatch(r"\w{1,64}", entry["arch"], re.ASCII):
        raise ValueError(entry["arch"])
    return f"variant-{entry['variant']:d}-{entry['arch']}.so"


def _read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a saved kernel: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not the manifest of a saved kernel")
    return manifest


def _is_replaceable(directory: Path) -> bool:
    """Whether the directory is empty, or holds a saved kernel and nothing else."""
    if not directory.is_dir():
        return False
    entries = set(directory.iterdir())
    try:
        if entries:
            _read_manifest(directory)
    except (OSError, ValueError):
        return False
    own = {directory / MANIFEST, *directory.glob("variant-*.so")}
    return entries <= own and all(entry.is_file() for entry in entries)


def write(directory: Path, libraries: Sequence[Library], choices: Mapping[int, Sequence[int]]) -> None:
    """`choices` is as for `Kernel`. The directory appears by a rename, so it is never seen half written."""
    directory = directory.resolve()
    if directory.exists() and not _is_replaceable(directory):
        raise FileExistsError(
            f"{directory} holds something other than a saved kernel, so it is left as it is"
        )
    signature, archs = libraries[0].signature, list(dict.fromkeys(library.arch for library in libraries))
    entries = [
        {
            "variant": place,
            "arch": library.arch,
            "sha256": hashlib.sha256(library.image).hexdigest(),
            "calls": " ".join(f"{wanted:x}" for wanted in sorted(choices.get(place, ()))),
        }
        for place, library in enumerate(libraries)
    ]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "name": signature.name,
        "arch": archs,
        "arguments": [parameter.type for parameter in signature.arguments],
        "results": [parameter.type for parameter in signature.results],
        "variants": entries,
    }
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fgc-", dir=directory.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        for library, entry in zip(libraries, entries, strict=True):
            (new / _file_name(entry, VERSION)).write_bytes(library.image)
        (new / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        try:
            if directory.exists():
                os.rename(directory, old)
            os.rename(new, directory)
        finally:
            if old.exists() and not directory.exists():
                os.rename(old, directory)


def read(directory: Path) -> tuple[list[Library], dict[int, list[int]]]:
    """The libraries and the choices."""
    manifest, path = _read_manifest(directory), directory / MANIFEST
    version = check_version(path, manifest.get("version"), VERSION)
    try:
        files = [(directory / _file_name(entry, version), entry["sha256"]) for entry in manifest["variants"]]
        calls = [entry.get("calls", "").split() for entry in manifest["variants"]]
        choices = {place: [int(each, 16) for each in its] for place, its in enumerate(calls)}
    except (KeyError, TypeError, ValueError, AttributeError):
        files, choices = [], {}
    if not files:
        raise ValueError(f"{path} is damaged: it lists no valid variants")
    libraries = [load_library(_verified(file, checksum)) for file, checksum in files]
    if any(library.signature != libraries[0].signature for library in libraries):
        raise ValueError(f"{path} is damaged: its variants belong to different programs")
    return libraries, choices


def _verified(file: Path, checksum: str) -> bytes:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing from the saved kernel")
    image = file.read_bytes()
    if hashlib.sha256(image).hexdigest() != checksum:
        raise ValueError(f"{file} is damaged: its checksum is not the manifest's")
    return image
