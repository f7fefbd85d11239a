"""A plan's size expressions as C."""

import functools
from collections.abc import Iterable

from ...dialects.core.dims import Atom, Dim, Sum
from ..formula import Formula
from ..plan import Plan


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
        factors = list(map(self._atom, atoms))
        if coefficient.numerator != 1 or not atoms:
            factors.append(_literal(coefficient.numerator))
        whole = _product(factors)
        return whole if coefficient.denominator == 1 else f"{whole} / {_literal(coefficient.denominator)}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Sum):
            sides = ([f"s[{self.slot(term)}]" for term in side] for side in (atom.added, atom.subtracted))
            totals = (functools.reduce("size_add({}, {})".format, side) for side in sides if side)
            return f"({' - '.join(totals)})"
        if isinstance(atom, str):
            return f"s[{self.slot(atom)}]"
        return f"size_ceildiv(s[{self.slot(atom[0])}], {_literal(atom[1])})"

    def _formula(self, root: Formula) -> str:
        """Statements that compute each part once, and return the whole."""
        names: dict[str, str] = {}  # by expression
        known: dict[Formula, str] = {}

        def text(operand: Formula | Dim | float) -> str:
            if isinstance(operand, Dim):
                return f"(double)s[{self.slot(operand)}]"
            return known[operand] if isinstance(operand, Formula) else f"({float(operand)!r})"

        work = [root]
        while work:
            node = work[-1]
            if waiting := [each for each in node.operands if isinstance(each, Formula) and each not in known]:
                work += waiting
                continue
            expression = node.template.format(*map(text, work.pop().operands))
            known[node] = names.setdefault(expression, f"v{len(names)}")
        statements = (f"  double {name} = {expression};\n" for expression, name in names.items())
        return f"{''.join(statements)}  return {known[root]};\n"

    def finish(self) -> tuple[str, list[str]]:
        """The functions that plan.h declares, and the text of each slot's size."""
        cycles = self._formula(self._plan.cycles)
        return (
            f"void plan_evaluate(int64_t *s) {{\n{''.join(self._statements)}}}\n\n"
            f"double plan_cycles(const int64_t *s, double copies, double copied_bytes) {{\n{cycles}}}\n"
        ), [str(dim) for dim in self._slots]


def _literal(number: int) -> str:
    return str(min(number, 2**63 - 1))
