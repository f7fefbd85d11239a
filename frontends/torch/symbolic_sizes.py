"""PyTorch's symbolic sizes as `epi`'s dimensions."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, NoReturn

import torch

from ...dialects.core.dims import Dim, product
from . import private
from .graphs import Unsupported
from .private import Size


class Restart(Exception):
    """Something was learnt about a size that dimensions made earlier do not show."""


def _expressions(a: Size, b: Size) -> tuple[Any, Any]:
    first, second = (each if isinstance(each, int) else private.expression(each) for each in (a, b))
    return first, second


def evaluate(dim: Dim, size_of: Callable[[str], Any]) -> Any:
    """`Dim.evaluate` for sizes that may be symbolic. It does not check that quotients are exact."""
    coefficient = dim.factored()[0]
    atoms = dim.atom_values(lambda each: evaluate(each, size_of), size_of, lambda a, b: (a + b - 1) // b)
    return coefficient.numerator * atoms // coefficient.denominator


class Sizes:
    """With `may_fix`, a size that `epi` cannot keep symbolic becomes the literal of the example."""

    def __init__(self, may_fix: bool) -> None:
        self._may_fix = may_fix
        self._dims: dict[Any, Dim] = {}
        self.named: dict[str, Any] = {}
        """The expression that each name stands for."""
        self.rows: set[Any] = set()
        """The symbols in a GEMM's batch and M, which may be new in every call."""
        self._known: torch.SymInt | None = None

    def suggest(self, name: str, size: Size) -> None:
        expr = private.expression(size) if isinstance(size, torch.SymInt) else None
        if expr is not None and expr.is_Symbol and expr not in self._dims and name not in self.named:
            self._name(name, expr)

    def _fresh(self) -> str:
        return next(name for i in count() if (name := f"D{i}") not in self.named)

    def _name(self, name: str, expr: Any) -> Dim:
        self.named[name], self._dims[expr] = expr, Dim.of(name)
        return self._dims[expr]

    def size(self, name: str) -> torch.SymInt:
        assert self._known is not None
        return private.size_for(self.named[name], self._known)

    def shape(self, sizes: Iterable[Size]) -> tuple[Dim, ...]:
        return tuple(map(self.dim, sizes))

    def dim(self, size: Size) -> Dim:
        if isinstance(size, int):
            return Dim.of(size)
        self._known = size
        return self._dim(private.expression(size))

    def _dim(self, expr: Any) -> Dim:
        if expr not in self._dims:
            self._dims[expr] = self._converted(expr) or self._name(self._fresh(), expr)
        return self._dims[expr]

    def _converted(self, expr: Any) -> Dim | None:
        """None for an expression that gets a name of its own."""
        expr = self._exact(expr)
        coefficient, rest = expr.as_coeff_Mul()
        if division := private.floor_division(expr):
            (added, dividend), divisor = division[0].as_coeff_Add(), division[1]
            rounds_up = divisor.is_Integer and added == divisor - 1
            return self._dim(dividend).ceildiv(int(divisor)) if rounds_up else None
        if not coefficient.is_Rational or coefficient < 0:
            return None
        if rest == 1:
            return Dim.of(int(coefficient))
        powers = rest.as_powers_dict()
        if expr in powers or not all(power.is_Integer and power > 0 for power in powers.values()):
            return None
        factors = (self._dim(base) for base, power in powers.items() for _ in range(power))
        return product(factors) * int(coefficient.p) / int(coefficient.q)

    def _exact(self, expr: Any) -> Any:
        """`expr` with quotients for the floor divisions that leave nothing over, as `(N + 1) // 2` may."""
        if not expr.args or not (expr.is_Add or expr.is_Mul or private.floor_division(expr)):
            return expr
        parts = [self._exact(each) for each in expr.args]
        if not private.floor_division(expr):
            return expr.func(*parts)
        (added, dividend), divisor = parts[0].as_coeff_Add(), parts[1]
        assert self._known is not None
        if divisor.is_Integer and 0 <= added < divisor and not dividend.is_Add:
            whole = expr.args[0].as_coeff_Add()[1]
            return dividend / divisor if private.divides(int(divisor), whole, self._known) else expr
        quotient = dividend / divisor
        return quotient if quotient.is_Integer and private.equal(expr, quotient, self._known) else expr

    def equate(self, size: Size, dim: Dim) -> None:
        """Takes a size that has a name of its own to be `dim`. Each call checks that it is."""
        if (
            isinstance(size, int)
            or (own := self.dim(size)) == dim
            or str(own) not in self.named.keys() - dim.names
        ):
            return
        self._dims = {expr: each for expr, each in self._dims.items() if str(own) not in each.names}
        self._dims[self.named.pop(str(own))] = dim
        raise Restart

    def are_equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal in this call. If so, a call in which they differ gets a new graph."""
        if self.dim(a) == self.dim(b):
            return True
        before, known = _expressions(a, b), b if isinstance(a, int) else a
        if isinstance(known, int) or not private.equal(*before, known):
            return False
        if _expressions(a, b) != before:  # PyTorch has replaced a symbol by the other size
            self._restart()
        self.equate(a, self.dim(b))
        self.equate(b, self.dim(a))
        return False

    def _dividend(self, dim: Dim) -> torch.SymInt:
        return evaluate(dim * dim.factored()[0].denominator, self.size)

    def is_whole_in_example(self, dim: Dim) -> bool:
        """It adds no guard."""
        dividend = private.example(self._dividend(dim))
        return dividend is not None and dividend % dim.factored()[0].denominator == 0

    def is_known_whole(self, dim: Dim) -> bool:
        """Whether the guards so far say so, as those of `torch._check` do."""
        return private.is_known_to_divide(dim.factored()[0].denominator, self._dividend(dim))

    def is_whole(self, dim: Dim) -> bool:
        """Whether it is in this call. A call for which the answer differs gets a new graph."""
        dividend = self._dividend(dim)
        return private.divides(dim.factored()[0].denominator, private.expression(dividend), dividend)

    def should_stay_symbolic(self, size: Size) -> bool:
        return not self._may_fix and not self.rows.isdisjoint(private.symbols(size))

    def fix(self, sizes: Iterable[Any], reason: str) -> NoReturn:
        """Gives up on keeping these sizes symbolic."""
        symbolic = [
            size for size in sizes if isinstance(private.settled(size), torch.SymInt | torch.SymFloat)
        ]
        if not (self._may_fix and symbolic and all(private.example(size) is not None for size in symbolic)):
            raise Unsupported(reason)
        for size in symbolic:
            private.fix(size)
        self._restart()

    def _restart(self) -> NoReturn:
        self._dims.clear()
        self.named.clear()
        raise Restart
