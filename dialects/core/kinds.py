"""What an attribute, or a field of one, may hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .diagnostics import CompileError
from .dims import Dim
from .types import Element


@dataclass(frozen=True)
class Kind:
    """What an attribute may hold. It must be present unless made `optional`."""

    description: str
    accepts: Callable[[Any], bool]
    required: bool = True
    default: Any = None

    def optional(self, default: Any = None) -> Kind:
        return replace(self, required=False, default=default)


ANY = Kind("any value", lambda value: True)
BOOL = Kind("true or false", lambda value: type(value) is bool)
INT = Kind("an integer", lambda value: type(value) is int)
SIZE = Kind("a non-negative integer", lambda value: type(value) is int and value >= 0)
NUMBER = Kind("a number", lambda value: isinstance(value, int | float))
STRING = Kind("a string", lambda value: isinstance(value, str))
ELEMENT = Kind("an element type", lambda value: isinstance(value, Element))
DIM = Kind("a dimension", lambda value: isinstance(value, Dim) or SIZE.accepts(value))


def one_of(*words: str) -> Kind:
    choices = ", ".join(f'"{word}"' for word in words)
    return Kind(choices if len(words) == 1 else f"one of {choices}", lambda value: value in words)


def list_of(item: Kind) -> Kind:
    return Kind(
        f"a list, each item {item.description}",
        lambda value: isinstance(value, tuple) and all(map(item.accepts, value)),
    )


def dict_of(item: Kind) -> Kind:
    return Kind(
        f"a dictionary, each value {item.description}",
        lambda value: isinstance(value, dict) and all(map(item.accepts, value.values())),
    )


def among(numbers: Sequence[int]) -> Kind:
    shown = numbers if len(numbers) < 7 else (*numbers[:2], "...", numbers[-1])
    return Kind(f"one of {', '.join(map(str, shown))}", lambda value: type(value) is int and value in numbers)


def tuple_of(description: str, *items: Kind) -> Kind:
    def accepts(value: Any) -> bool:
        fits = isinstance(value, tuple) and len(value) == len(items)
        return fits and all(item.accepts(each) for item, each in zip(items, value, strict=True))

    return Kind(description, accepts)


def instance_of(attribute: Any) -> Kind:
    """A typed attribute of this class."""
    return Kind(f"a #{attribute.name}", lambda value: isinstance(value, attribute))


def checked(
    owner: str, noun: str, kinds: Mapping[str, Kind], given: Mapping[str, Any], unlisted: Collection[str] = ()
) -> dict[str, Any]:
    """A value for each of `kinds`, with defaults filled in. Messages leave out the names in `unlisted`."""
    for name in given:
        if name not in kinds:
            known = ", ".join(each for each in kinds if each not in unlisted) or "none"
            raise CompileError(f"{owner} has no {noun} {name!r}; it takes {known}")
    for name, kind in kinds.items():
        if name not in given and kind.required:
            raise CompileError(f"{owner} needs the {noun} '{name}': {kind.description}")
        if name in given and not kind.accepts(given[name]):
            raise CompileError(f"{noun} '{name}' of {owner} must be {kind.description}")
    return {name: given.get(name, kind.default) for name, kind in kinds.items()}
