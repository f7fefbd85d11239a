"""Walking directed graphs."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that steps to neighbours lead to from them."""
    found, work = set(), list(starts)
    while work:
        if (each := work.pop()) not in found:
            found.add(each)
            work += neighbours(each)
    return found
