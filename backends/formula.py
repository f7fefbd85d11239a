"""Arithmetic that a cost model can do on numbers, on NumPy arrays, or symbolically.

A model takes `ops` beside its sizes: `NUMBERS`, `numpy` itself, or `FORMULAS`. With the last it returns a
`Formula`, which the native entry evaluates in C to choose among a kernel's variants.
"""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from ..dialects.core.dims import Dim

Ops: TypeAlias = Any
"""Has NumPy's `maximum`, `minimum`, `ceil` and `where`."""


def _operator(template: str, reflected: bool = False) -> Any:
    return lambda self, other: Formula(template, (other, self) if reflected else (self, other))


@dataclass(frozen=True, eq=False)
class Formula:
    """A C expression of type double. Each operand is a formula, a number, or a size of the call."""

    template: str
    operands: tuple["Formula | Dim | float", ...] = ()

    __add__, __radd__ = _operator("{} + {}"), _operator("{} + {}", reflected=True)
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{} - {}", reflected=True)
    __mul__, __rmul__ = _operator("{} * {}"), _operator("{} * {}", reflected=True)
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{} / {}", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor({} / {})"), _operator("floor({} / {})", reflected=True)
    __pow__, __lt__, __gt__ = _operator("pow({}, {})"), _operator("{} < {}"), _operator("{} > {}")
    __and__, __rand__ = _operator("{} && {}"), _operator("{} && {}", reflected=True)

    @staticmethod
    def size(name: str) -> "Formula":
        return Formula("{}", (Dim.of(name),))


def _function(template: str, *operands: Any) -> Formula:
    return Formula(template, operands)


FORMULAS = SimpleNamespace(
    maximum=functools.partial(_function, "fmax({}, {})"),
    minimum=functools.partial(_function, "fmin({}, {})"),
    ceil=functools.partial(_function, "ceil({})"),
    where=functools.partial(_function, "{} ? {} : {}"),
)
NUMBERS = SimpleNamespace(
    maximum=max,
    minimum=min,
    ceil=math.ceil,
    where=lambda condition, chosen, other: chosen if condition else other,
)
COPIES, COPIED_BYTES = Formula("copies"), Formula("copied_bytes")
"""How many views a variant would take through aligned temporaries in a call, and their size."""
