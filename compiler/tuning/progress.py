"""A progress bar on standard error. Where that is no terminal, each step gets one line."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_WIDTH = 30
_Item = TypeVar("_Item")


def progress(label: str, items: Iterable[_Item], total: int, shown: bool = True) -> Iterator[_Item]:
    if not (shown and total and sys.stderr):
        yield from items
        return
    start, done, live = time.perf_counter(), 0, sys.stderr.isatty()

    def draw(end: str) -> None:
        bar = f"[{'#' * (_WIDTH * done // total):<{_WIDTH}}]"
        line = f"{label:<22}{bar} {done}/{total}, {time.perf_counter() - start:.0f} s"
        print("\r" * live + line, end=end, file=sys.stderr, flush=True)

    try:
        if live:
            draw("")
        for item in items:
            yield item
            done += 1
            if live:
                draw("")
    finally:
        draw("\n")
