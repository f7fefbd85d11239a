"""`compile`'s options as plain values, whatever types they came in. Each function raises CompileError."""

import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...dialects.core.diagnostics import CompileError

_TEXT = (str, bytes, os.PathLike)


def _plain(value: Any) -> Any:
    """NumPy's scalars, and subclasses such as enums, as Python's own."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    return str.__str__(value) if isinstance(value, str) else value


def switch(option: str, value: object) -> bool:
    """Any text would count as true, "false" too."""
    if (value := _plain(value)) is None or isinstance(value, int):
        return bool(value)
    advice = "; name a tuning file with tuning=" * (option == "tune" and isinstance(value, _TEXT))
    raise CompileError(f"{option} needs True or False{advice or f', got {value!r}'}")


def name(option: str, value: object) -> str | None:
    if value is None or isinstance(value, str):
        return _plain(value)
    raise CompileError(f"{option} needs a name, got {value!r}")


def path(option: str, value: object) -> Path | None:
    if value is None:
        return None
    if isinstance(value, _TEXT):
        return Path(os.fsdecode(value))
    raise CompileError(f"{option} needs the path of a file, got {value!r}")


def _fields(given: Any, needs: str, ranges: bool = False) -> dict[str, Any]:
    """From a mapping, or from pairs as `dict` takes them."""
    fault = CompileError(f"{needs}, got {given!r}")
    if isinstance(given, _TEXT) or not isinstance(given, Iterable):
        raise fault
    fields: dict[str, Any] = {}
    for pair in given.items() if isinstance(given, Mapping) else given:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise fault
        key, value = map(_plain, pair)
        if key in fields:
            raise CompileError(f"{key} is given twice in {given!r}")
        if not isinstance(value, int | float | str | None) and not (ranges and isinstance(value, range)):
            raise CompileError(f"{key} needs a Python or NumPy scalar{' or a range' * ranges}, got {value!r}")
        fields[key] = value
    return fields


def pins(schedule: object) -> dict[str, Any]:
    needs = "schedule needs a dictionary of fields, such as {'tile_n': 128, 'pingpong': True}"
    return {} if schedule is None else _fields(schedule, needs)


def shapes(given: object) -> list[dict[str, int | range]]:
    needs = "shapes needs a list of sizes by name, such as [{'M': 16, 'N': 4096, 'K': 4096}]"
    if given is None:
        return []
    if isinstance(given, (*_TEXT, Mapping)) or not isinstance(given, Iterable):
        raise CompileError(f"{needs}, got {given!r}")
    return [_fields(sizes, needs, ranges=True) for sizes in given]
