"""The cache of timings that say whether a fusion gains. Of several processes, the first to write decides."""

import hashlib
import json
import math
import os
import statistics
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path

from ...compiler.driver.cache import cache_directory

_FORMAT, _VERSION = "fgc-verdict", 1
_MOST_SHARE = 0.99
"""Of Inductor's time, that a fusion may take. A smaller gain may be noise."""


@dataclass(frozen=True)
class Verdict:
    """Microseconds at each of the sizes that were timed, the largest first."""

    fused: tuple[float, ...]
    unfused: tuple[float, ...]

    @property
    def _shares(self) -> list[float]:
        return [own / other for own, other in zip(self.fused, self.unfused, strict=True)]

    @property
    def gains(self) -> bool:
        return max(self._shares[0], statistics.fmean(self._shares)) < _MOST_SHARE

    def __str__(self) -> str:
        own, other = (", ".join(f"{each:.1f}" for each in times) for times in (self.fused, self.unfused))
        return f"took {own} us, and Inductor's kernels {other}"


def _path(key: str) -> Path:
    return cache_directory() / "verdicts" / f"{hashlib.sha256(f'{_VERSION} {key}'.encode()).hexdigest()}.json"


def read(key: str) -> Verdict | None:
    """None if the file is missing or damaged."""
    try:
        stored = json.loads(_path(key).read_bytes())
        fused, unfused = (tuple(map(float, stored[name])) for name in ("fused", "unfused"))
        is_ours = (stored["format"], stored["version"]) == (_FORMAT, _VERSION)
    except (OSError, ValueError, TypeError, KeyError):
        return None
    are_times = len(fused) == len(unfused) > 0 and all(0 < each < math.inf for each in fused + unfused)
    return Verdict(fused, unfused) if is_ours and are_times else None


def publish(key: str, verdict: Verdict, gpu: str) -> Verdict:
    """Gives the verdict that holds from now on, which is another process's if that came first."""
    path = _path(key)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(
                json.dumps({"format": _FORMAT, "version": _VERSION, "gpu": gpu, **vars(verdict)})
            )
            try:
                os.link(partial, path)  # unlike a rename, this fails if the file exists
            except OSError:  # that, or the file system has no links
                if read(key) is None:
                    partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        message = f"fgc cannot cache timings in {cache_directory()} ({error.strerror}): set FGC_CACHE_DIR"
        warnings.warn(message, stacklevel=1)
    return read(key) or verdict
