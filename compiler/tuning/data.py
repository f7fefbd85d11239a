"""What candidates run on: a description from which the worker makes its own tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...dialects import epi
from ...dialects.core.types import Element, type_of
from ...dialects.reference.arguments import shape_of
from ..inputs import Recipe, recipes

CALLS = 5
"""The calls in one CUDA graph."""


@dataclass(frozen=True)
class Data:
    """`transposed` numbers the arguments whose last two axes are exchanged in memory.

    Dyadic values are for checking, since their sums are exact. Normal ones are for timing, since a GPU at
    its power limit runs faster on simple values.
    """

    arguments: tuple[Recipe, ...]
    results: tuple[tuple[Element, tuple[int, ...]], ...]
    transposed: frozenset[int] = frozenset()
    dyadic: bool = False

    @staticmethod
    def of(
        function: epi.FuncOp, sizes: Mapping[str, int], transposed: frozenset[int], dyadic: bool
    ) -> "Data":
        results = tuple((each.element, shape_of(each, sizes)) for each in map(type_of, function.returned))
        return Data(tuple(recipes(function, sizes)), results, transposed, dyadic)
