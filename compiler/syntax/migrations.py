"""Reads the IR that earlier releases printed, in which attributes were plain lists and dictionaries."""

from typing import Any

from ...dialects import tile
from ...dialects.core.attributes import attribute_text, to_attribute, to_python
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE, PART, Computed, TileNumber
from ...dialects.core.index import IndexAttr, Term
from ...dialects.core.kinds import DIM, SIZE

RENAMED_OPS = {"evt.next_pass": "evt.next_sweep"}
_INDICES = ("index", "per", "a", "b", "columns", "scale_a", "scale_b")
_TILE_NUMBERS = {"tm": TileNumber("m"), "tn": TileNumber("n")}


def upgraded(cls: type, attrs: dict[str, Any]) -> dict[str, Any]:
    """An op's attributes in today's form. Raises CompileError."""
    if not issubclass(cls, tile.KernelOp | tile.PointOp | tile.LaunchOp):
        return attrs
    found: dict[str, Any] = {}
    for written, old in attrs.items():
        name, value = _upgraded(cls, written, to_python(to_attribute(old)))
        if name != written and name in attrs:
            raise CompileError(f"{written} is another name for {name}; give one of them")
        found[name] = value
    return found


def _upgraded(cls: type, name: str, value: Any) -> tuple[str, Any]:
    match name, value:
        case "cut", _:
            return "boundary" if issubclass(cls, tile.KernelOp) else "grouped_axis", value
        case "k_major", (bool(a), bool(b)):
            return "majors", tile.MajorsAttr.with_k_major(a, b)
        case "schedule", dict(fields):
            return name, tile.ScheduleAttr.of(**fields)
        case "launch", {"views": tuple(views)} if all(isinstance(view, dict) for view in views):
            return name, tile.LaunchAttr.of(**value | {"views": [tile.ViewAttr.of(**view) for view in views]})
        case _, tuple(axes) if name in _INDICES:
            lists = (axis if isinstance(axis, tuple) else [axis] for axis in axes)
            return name, IndexAttr(tuple(tuple(map(_term, axis)) for axis in lists))
        case _:
            return name, value


def _term(item: Any) -> Term:
    match item:
        case str(name):
            return Term(name, ONE, None)
        case (source, int(size)) if SIZE.accepts(size) and (source == PART or SIZE.accepts(source)):
            return Term(source, ONE, Dim.of(size))
        case (str(name), step, size) if DIM.accepts(step) and DIM.accepts(size):
            is_operand = name[:1] == "%" and name[1:].isdecimal()
            source = Computed(int(name[1:])) if is_operand else _TILE_NUMBERS.get(name, name)
            return Term(source, Dim.of(step), Dim.of(size))
        case _:
            raise CompileError(f"{attribute_text(item)} is not a factor")
