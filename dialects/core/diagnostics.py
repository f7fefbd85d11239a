"""Source positions, and the error that points at one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, NameLoc, StringAttr
from xdsl.ir import Operation

_EXCERPT_WIDTH = 200


@dataclass(frozen=True)
class Position:
    """A line and column, both counted from 1, with the text of that line."""

    file: str
    line: int
    column: int
    text: str = ""

    def location(self) -> LocationAttr:
        """The xDSL location. It carries the line's text, so that the IR needs no table of sources."""
        place = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(self.column))
        return NameLoc(StringAttr(self.text), place)

    def excerpt(self) -> str:
        """The line, or the part of a long one around the column, and a caret under it."""
        start = max(0, self.column - _EXCERPT_WIDTH // 2) if len(self.text) > _EXCERPT_WIDTH else 0
        shown = "".join(
            c if c.isprintable() or c == "\t" else " " for c in self.text[start:][:_EXCERPT_WIDTH]
        )
        indent = "".join(c if c == "\t" else " " for c in shown[: self.column - 1 - start])
        return f"{shown}\n{indent}^"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def position_of(location: LocationAttr) -> Position | None:
    text, place = (location.desc.data, location.location) if isinstance(location, NameLoc) else ("", location)
    if not isinstance(place, FileLineColLoc):
        return None
    return Position(place.filename.data, place.line.data, place.column.data, text)


class CompileError(Exception):
    """A fault in a program or a pipeline. `str()` gives the whole diagnostic."""

    def __init__(self, message: str, position: Position | None = None) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        if self.position is None:
            return f"error: {self.message}"
        heading = f"{self.position}: error: {self.message}"
        return f"{heading}\n{self.position.excerpt()}" if self.position.text else heading


def error(op: Operation, message: str) -> CompileError:
    """An error at `op`, or at the nearest op around it that has a position."""
    holder: Operation | None = op
    while holder is not None:
        if position := position_of(holder.location):
            return CompileError(message, position)
        holder = holder.parent_op()
    return CompileError(message)


@contextmanager
def located(where: Operation | LocationAttr | None) -> Iterator[None]:
    """Gives a position to a CompileError that is raised without one."""
    try:
        yield
    except CompileError as fault:
        if fault.position is not None or where is None:
            raise
        if isinstance(where, Operation):
            raise error(where, fault.message) from None
        raise CompileError(fault.message, position_of(where)) from None
