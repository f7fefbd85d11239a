"""The disk cache of builds.

An entry is one file: a checksum, then the contents. It appears by a rename, so processes share the
cache without locks, and one that is killed leaves at most a partial file that nobody reads.
"""

import hashlib
import os
import uuid
import warnings
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("FGC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fgc"


def default_tuning_file() -> Path:
    return cache_directory() / "tuning.json"


class Entry:
    """The place of one build, named by everything that the build depends on."""

    def __init__(self, kind: str, *key: object) -> None:
        self._path = cache_directory() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()

    def _checksum(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + contents).digest()

    def read(self) -> bytes | None:
        """None if the entry is missing or damaged."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return contents if checksum == self._checksum(contents) else None

    def write(self, contents: bytes) -> bytes:
        """Returns `contents`. A cache that cannot be written costs a warning, and not the build."""
        partial = self._path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(self._checksum(contents) + contents)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            message = f"fgc cannot cache builds in {cache_directory()} ({error.strerror}): set FGC_CACHE_DIR"
            warnings.warn(message, stacklevel=1)
        return contents
