"""A tuning file: JSON with a version, and an entry for each search's winner."""

import dataclasses
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...backends.variant import Layouts, unpack_layouts
from ...dialects.core.diagnostics import CompileError
from ...dialects.tile.attributes import SCHEDULE_ALIASES, canonical_fields
from ...runtime.saved import without_repeats

FORMAT, VERSION = "fgc-tuning", 1


@dataclass(frozen=True)
class Entry:
    """All but `schedules` says what was tuned. The file also has the times, for people to read."""

    name: str
    backend: str
    arch: str
    fast_math: bool
    batch_invariant: bool
    pinned: dict[str, Any]
    flipped: int
    gpu: str
    shapes: list[dict[str, int]]
    schedules: list[dict[str, Any]]
    program: str

    @property
    def layouts(self) -> Layouts:
        return unpack_layouts(self.flipped)

    def with_fields(self, rename: Callable[[Mapping[str, Any]], dict[str, Any]]) -> "Entry":
        return dataclasses.replace(
            self, pinned=rename(self.pinned), schedules=list(map(rename, self.schedules))
        )

    def replaces(self, other: "Entry") -> bool:
        """Whether it was tuned for the same things, and for all of the other's shapes."""
        alike = dataclasses.replace(other, shapes=self.shapes, schedules=self.schedules) == self
        return alike and all(sizes in self.shapes for sizes in other.shapes)


def _entry(path: Path, number: int, fields: Any) -> Entry:
    def damaged(what: str) -> CompileError:
        return CompileError(f"the tuning file {path} is damaged: entry {number} {what}")

    if not isinstance(fields, dict):
        raise damaged("is not an object")
    for field in dataclasses.fields(Entry):
        if type(fields.get(field.name)) is not getattr(field.type, "__origin__", field.type):
            raise damaged(f"has no valid {field.name!r}")
    entry = Entry(**{field.name: fields[field.name] for field in dataclasses.fields(Entry)})
    for name, items in (("shapes", entry.shapes), ("schedules", entry.schedules)):
        if not items or not all(isinstance(each, dict) for each in items):
            raise damaged(f"has no valid {name!r}")
    if not all(type(size) is int and size > 0 for sizes in entry.shapes for size in sizes.values()):
        raise damaged("has a size that is not a positive integer")
    if not 0 <= entry.flipped < 2**55:
        raise damaged("has no valid 'flipped'")
    return entry.with_fields(canonical_fields)


def _as_stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 of the format has the other names of these fields."""
    stored = {name: alias for alias, name in SCHEDULE_ALIASES.items()}
    return {stored.get(name, name): value for name, value in fields.items()}


def text_of(entries: list[dict[str, Any]]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "entries": entries})


def _contents(path: Path) -> dict[str, Any]:
    try:
        stored = path.read_bytes()
        contents = json.loads(stored or text_of([]), object_pairs_hook=without_repeats)
    except OSError as fault:
        raise CompileError(f"cannot read the tuning file {path}: {fault.strerror}") from None
    except (ValueError, RecursionError) as fault:
        raise CompileError(f"the tuning file {path} is damaged, or is something else: {fault}") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise CompileError(f"{path} is not a tuning file")
    version = contents.get("version")
    if type(version) is int and version > VERSION:
        raise CompileError(
            f"the tuning file {path} has format version {version}, and this fgc reads {VERSION}: upgrade fgc"
        )
    if type(version) is not int or version < 1 or not isinstance(contents.get("entries"), list):
        raise CompileError(f"the tuning file {path} is damaged: it needs a version and a list of entries")
    return contents


def read(path: Path) -> list[Entry]:
    """The oldest first. Raises CompileError."""
    return [_entry(path, number, fields) for number, fields in enumerate(_contents(path)["entries"])]


def check_writable(path: Path) -> None:
    """Fails now where `add` would fail after the search."""
    if path.exists():
        read(path)
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        raise CompileError(f"cannot write the tuning file {path}: {fault.strerror}") from None
    if not all(os.access(each, os.W_OK) for each in (folder, path) if each.exists()):
        raise CompileError(f"cannot write the tuning file {path}: it or its folder is read-only")


def add(path: Path, entry: Entry, notes: dict[str, Any]) -> None:
    """Writers take turns, so none loses an entry. The file changes by a rename, so readers need no lock.

    Other entries are kept as they are, with any fields that this release does not know.
    """
    path = path.resolve()
    partial = path.with_name(f".fgc-{uuid.uuid4().hex}")
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        exists = path.exists()
        contents = _contents(path) if exists else json.loads(text_of([]))
        kept = [
            each for i, each in enumerate(contents["entries"]) if not entry.replaces(_entry(path, i, each))
        ]
        contents["entries"] = [*kept, dataclasses.asdict(entry.with_fields(_as_stored)) | notes]
        partial.write_text(json.dumps(contents, indent=2) + "\n")
        if exists:
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        os.close(folder)
