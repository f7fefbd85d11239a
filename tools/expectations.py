"""Matching errors against `// expected-error {{text}}` comments.

A comment speaks of its own line, or of another with `@+N`, `@-N`, `@above` or `@below`. The last two
mean the nearest line that holds no such comment.
"""

import re
from collections.abc import Iterator, Sequence

from ..dialects.core.diagnostics import CompileError, Position

_MARK = re.compile(r"//\s*expected-error\b")
_EXPECTATION = re.compile(r"\s*(?:@([-+][0-9]{1,9}|above|below)\s*)?\{\{(.*)\}\}\s*")


def mismatches(
    text: str, file: str, first_line: int, raised: Sequence[CompileError]
) -> Iterator[CompileError]:
    """An error for each expectation in `text` that is not met, and for each error that is not expected."""
    lines = text.split("\n")
    marks = {index: mark for index, line in enumerate(lines) if (mark := _MARK.search(line))}
    unexpected = list(raised)
    for index, mark in marks.items():
        position = Position(file, first_line + index, mark.start() + 1, lines[index].rstrip())
        expectation = _EXPECTATION.fullmatch(lines[index], mark.end())
        if expectation is None:
            yield CompileError("an expectation is written 'expected-error @+1 {{text}}'", position)
            continue
        where, wanted = expectation.groups()
        step = {"above": -1, "below": 1}.get(where, 0)
        target = index + (step or int(where or 0))
        while step and target in marks:
            target += step
        for fault in unexpected:
            place = fault.position
            if place and (place.file, place.line) == (file, first_line + target) and wanted in fault.message:
                unexpected.remove(fault)
                break
        else:
            yield CompileError(f"expected error was not produced: {wanted}", position)
    for fault in unexpected:
        yield CompileError(f"unexpected error: {fault.message}", fault.position)
