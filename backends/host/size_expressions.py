"""A plan's size expressions as C."""

import functools
from collections.abc import Iterable

from ...dialects.core.dims import Dim
from ..plan import Plan
from ..size_class import RULES, SIZE_CLASSES


def _product(factors: Iterable[str]) -> str:
    return functools.reduce("size_mul({}, {})".format, factors)


class Sizes:
    """Gives each size that a plan mentions a slot in one array, and writes the code that fills it."""

    def __init__(self, plan: Plan, bound: Iterable[str]) -> None:
        self._plan = plan
        self._derived = dict(plan.derived)
        self._slots = {Dim.of(name): slot for slot, name in enumerate(bound)}
        self._statements: list[str] = []

    def slot(self, size: Dim | int | str) -> int:
        dim = Dim.of(size)
        if dim not in self._slots:
            expression = self._expression(dim)
            self._slots[dim] = len(self._slots)
            self._statements.append(f"  s[{self._slots[dim]}] = {expression};\n")
        return self._slots[dim]

    def _expression(self, dim: Dim) -> str:
        coefficient, atoms = dim.factored()
        if coefficient == 1 and len(atoms) == 1 and isinstance(atoms[0], str):
            return f"s[{self.slot(self._derived[atoms[0]])}]"
        factors = [
            f"s[{self.slot(atom)}]"
            if isinstance(atom, str)
            else f"size_ceildiv(s[{self.slot(atom[0])}], {_literal(atom[1])})"
            for atom in atoms
        ]
        if coefficient.numerator != 1 or not atoms:
            factors.append(_literal(coefficient.numerator))
        whole = _product(factors)
        return whole if coefficient.denominator == 1 else f"{whole} / {_literal(coefficient.denominator)}"

    def _classification(self) -> list[str]:
        lines = []
        for rule in RULES if self._plan.problem else ():
            sizes = zip(self._plan.problem or (), rule.block, strict=True)
            count = _product(f"s[{self.slot(size.ceildiv(block))}]" for size, block in sizes if block)
            holds = f"{count} >= {rule.least} && {count} <= {rule.most}"
            lines.append(f"  if ({holds}) return {SIZE_CLASSES.index(rule.size_class)};\n")
        return lines

    def finish(self) -> tuple[str, list[str]]:
        """The functions that plan.h declares, and the text of each slot's size."""
        classification = "".join(self._classification())
        return (
            f"void plan_evaluate(int64_t *s) {{\n{''.join(self._statements)}}}\n\n"
            f"int plan_size_class(const int64_t *s) {{\n{classification}  return 0;\n}}\n"
        ), [str(dim) for dim in self._slots]


def _literal(number: int) -> str:
    return str(min(number, 2**63 - 1))
