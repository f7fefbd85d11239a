"""`#fgc.index`: an index as an attribute, written as an affine map's results are.

`#fgc.index<m, (1 mod 2, n floordiv 128)>` is row `m`, and in the right half of the columns, number `n / 128`.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Data
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .diagnostics import CompileError
from .dims import Dim
from .factors import ONE, PART, UNORDERED, Factor, Index

Coordinates = Mapping[Hashable, Dim | None] | Mapping[str, Dim]
"""The sources that an index may use. Those with an extent may leave out the size of their slowest factor."""


class Term(NamedTuple):
    """A factor as it is written. With no `size`, it runs to the end of its coordinate."""

    source: Hashable
    step: Dim
    size: Dim | None

    def __str__(self) -> str:
        step, size = (f"({dim})" if dim and dim.as_sum else dim for dim in (self.step, self.size))
        divided = f" floordiv {step}" * (self.step != ONE)
        return f"{self.source}{divided}{'' if size is None else f' mod {size}'}"


class IndexAttr(Data[tuple[tuple[Term, ...], ...]]):
    name = "fgc.index"

    @staticmethod
    def of(index: Index, coordinates: Coordinates) -> "IndexAttr":
        extents: Mapping[Hashable, Dim | None] = dict(coordinates.items())

        def term(factor: Factor) -> Term:
            slowest = factor.step.literal != 0 and extents.get(factor.source) == factor.span
            return Term(factor.source, factor.step, None if slowest else factor.size)

        return IndexAttr(tuple(tuple(map(term, axis)) for axis in index))

    def over(self, coordinates: Coordinates) -> Index:
        """The index that it stands for. Raises CompileError if it uses other sources."""
        return _index(self, tuple(coordinates.items()))

    @property
    def _axes_text(self) -> str:
        axes = ((", ".join(map(str, axis)), len(axis)) for axis in self.data)
        return ", ".join(text if count == 1 else f"({text})" for text, count in axes)

    def __str__(self) -> str:
        return f"#{self.name}<{self._axes_text}>"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[Term, ...], ...]:
        from .literals import read_quoted

        return read_quoted(parser, f"#{cls.name}<{{}}>").data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self._axes_text}">')


@lru_cache(maxsize=4096)
def _index(attribute: IndexAttr, coordinates: tuple[tuple[Hashable, Dim | None], ...]) -> Index:
    return tuple(tuple(_factor(term, dict(coordinates)) for term in axis) for axis in attribute.data)


def _factor(term: Term, coordinates: Mapping[Hashable, Dim | None]) -> Factor:
    source, step, size = term
    if isinstance(source, int):
        if step != ONE or size is None or not source < (size.literal or 0):
            raise CompileError(f"'{term}' is not a constant factor, such as '1 mod 2'")
    elif source not in coordinates:
        raise CompileError(f"'{term}' is not a factor over {', '.join(map(str, coordinates)) or 'nothing'}")
    elif source in UNORDERED and (step != ONE or size is None):
        raise CompileError(f"'{term}' must be written '{source} mod SIZE'")
    if source == PART and not (size and size.literal):
        raise CompileError(f"the size of '{term}' must be a positive integer")
    if size is not None:
        return Factor(source, step, size)
    if (extent := coordinates[source]) is None:
        raise CompileError(f"'{term}' needs a size, as in '{term} mod SIZE'")
    try:
        return Factor(source, step, extent / step)
    except ValueError as fault:
        raise CompileError(f"in '{term}', {fault}") from None
