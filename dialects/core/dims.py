"""Symbolic sizes, and the facts under which they compare."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import sympy

Atom: TypeAlias = "str | tuple[Dim, int]"
"""A size name, or `(dim, divisor)` for a `ceildiv`."""

_CEILDIV: Any = sympy.Function("ceildiv")
_memoised = lru_cache(maxsize=1 << 16)


@dataclass(frozen=True, repr=False)
class Dim:
    """A rational coefficient times a product of atoms, as in `3*B*ceildiv(N, 128)/2`.

    Build one with `Dim.of` and the operators, which keep the normal form: the dividend of a `ceildiv`
    has a whole coefficient that shares no factor with the divisor.
    """

    expr: Any

    @staticmethod
    def of(value: int | str | Dim) -> Dim:
        return value if isinstance(value, Dim) else _leaf(value)

    def __mul__(self, other: Dim | int) -> Dim:
        return _multiply(self, Dim.of(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Dim | int) -> Dim:
        """The exact quotient. Raises ValueError if the divisor does not cancel."""
        quotient = _divide(self, Dim.of(other))
        if quotient is None:
            raise ValueError(f"{self} is not a multiple of {other}")
        return quotient

    def ceildiv(self, divisor: int) -> Dim:
        return _ceildiv(self, divisor)

    def factored(self) -> tuple[Fraction, tuple[Atom, ...]]:
        """The coefficient and the atoms: names first, in order, and repeated for a power."""
        return self._factored

    @cached_property
    def _factored(self) -> tuple[Fraction, tuple[Atom, ...]]:
        coefficient, factors = self.expr.as_coeff_mul()
        atoms: list[Atom] = []
        for factor in factors:
            base, power = factor.as_base_exp()
            atoms += [base.name if base.is_Symbol else (_intern(base.args[0]), int(base.args[1]))] * int(
                power
            )
        atoms.sort(key=lambda atom: (not isinstance(atom, str), _atom_text(atom)))
        return Fraction(coefficient.p, coefficient.q), tuple(atoms)

    @cached_property
    def literal(self) -> int | None:
        coefficient, atoms = self._factored
        return None if atoms else int(coefficient)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(symbol.name for symbol in self.expr.free_symbols)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """The value for these sizes. Raises ValueError if it is not whole."""
        coefficient, atoms = self._factored
        values = (sizes[a] if isinstance(a, str) else -(-a[0].evaluate(sizes) // a[1]) for a in atoms)
        value, remainder = divmod(coefficient.numerator * math.prod(values), coefficient.denominator)
        if remainder:
            given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(self.names))
            raise ValueError(f"{self} must be a whole number, but {given}")
        return value

    def substitute(self, mapping: Mapping[str, int | str | Dim]) -> Dim:
        coefficient, atoms = self._factored
        factors = (
            Dim.of(mapping.get(a, a)) if isinstance(a, str) else a[0].substitute(mapping).ceildiv(a[1])
            for a in atoms
        )
        return product(factors) * coefficient.numerator / coefficient.denominator

    def __str__(self) -> str:
        coefficient, atoms = self._factored
        factors = [_atom_text(atom) for atom in atoms]
        if coefficient.numerator != 1 or not atoms:
            factors.insert(0, str(coefficient.numerator))
        return "*".join(factors) + (f"/{coefficient.denominator}" if coefficient.denominator > 1 else "")

    def __repr__(self) -> str:
        return f"Dim({self})"


def product(dims: Iterable[Dim | int]) -> Dim:
    result = Dim.of(1)
    for dim in dims:
        result *= dim
    return result


def _atom_text(atom: Atom) -> str:
    return atom if isinstance(atom, str) else f"ceildiv({atom[0]}, {atom[1]})"


@_memoised
def _intern(expr: Any) -> Dim:
    return Dim(expr)


@_memoised
def _leaf(value: int | str) -> Dim:
    return _intern(sympy.Symbol(value) if isinstance(value, str) else sympy.Integer(value))


@_memoised
def _multiply(a: Dim, b: Dim) -> Dim:
    return _intern(a.expr * b.expr)


@_memoised
def _divide(a: Dim, b: Dim) -> Dim | None:
    if b.literal == 0 or (a.literal != 0 and Counter(b.factored()[1]) - Counter(a.factored()[1])):
        return None
    quotient = a.expr / b.expr
    return None if quotient.is_Rational and not quotient.is_Integer else _intern(quotient)


@_memoised
def _ceildiv(dim: Dim, divisor: int) -> Dim:
    if divisor < 1:
        raise ValueError(f"a divisor must be positive, not {divisor}")
    coefficient, atoms = dim.factored()
    if not atoms:
        return Dim.of(math.ceil(coefficient / divisor))
    ratio = coefficient / divisor
    if ratio.denominator == 1:
        return dim / divisor
    if ratio.numerator == 1 and len(atoms) == 1 and not isinstance(atoms[0], str):
        return atoms[0][0].ceildiv(atoms[0][1] * ratio.denominator)
    return _intern(_CEILDIV((dim / divisor * ratio.denominator).expr, ratio.denominator))


def _monomial(dim: Dim) -> Dim:
    """`dim` without its coefficient."""
    return _intern(dim.expr.as_coeff_Mul()[1])


@dataclass(frozen=True)
class Facts:
    """What holds at every call: each of `exact` is whole, and no name passes its entry in `bounds`."""

    exact: tuple[Dim, ...] = ()
    bounds: Mapping[str, int] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.exact, frozenset(self.bounds.items())))

    def with_exact(self, quotients: Iterable[Dim]) -> Facts:
        """These facts and more quotients. Those of one product merge: N/4 and N/6 become N/12."""
        new = [dim for dim in quotients if not self.is_whole(dim)]
        if not new:
            return self
        divisors: dict[Dim, int] = {}
        for dim in (*self.exact, *new):
            monomial = _monomial(dim)
            divisors[monomial] = math.lcm(divisors.get(monomial, 1), dim.factored()[0].denominator)
        return Facts(tuple(monomial / divisor for monomial, divisor in divisors.items()), self.bounds)

    def is_whole(self, dim: Dim) -> bool:
        """Whether `dim` is provably an integer."""
        return dim.factored()[0].denominator == 1 or self._divisors.is_whole(self.simplify(dim))

    def simplify(self, dim: Dim) -> Dim:
        """`dim` with every `ceildiv` that is known to be exact written as a quotient."""
        return self._divisors.simplify(dim)

    def equal(self, a: Dim, b: Dim) -> bool:
        return self.simplify(a) == self.simplify(b)

    def quotient(self, a: Dim | int, b: Dim | int) -> Dim | None:
        """`a / b` if that is provably an integer."""
        quotient = _divide(self.simplify(Dim.of(a)), self.simplify(Dim.of(b)))
        return quotient if quotient is not None and self.is_whole(quotient) else None

    def upper_bound(self, dim: Dim) -> int | None:
        coefficient, atoms = dim.factored()
        for atom in atoms:
            inner, divisor = (None, 1) if isinstance(atom, str) else atom
            bound = self.bounds.get(str(atom)) if inner is None else self.upper_bound(inner)
            if bound is None:
                return None
            coefficient *= -(-bound // divisor)
        return math.floor(coefficient)

    @cached_property
    def _divisors(self) -> _Divisors:
        divisors = _Divisors()
        for dim in sorted(self.exact, key=lambda dim: str(dim).count("ceildiv")):
            divisors.add(divisors.simplify(dim))
        return divisors


class _Divisors:
    """The integers known to divide single atoms and products of atoms."""

    def __init__(self) -> None:
        self._of_atom: dict[Atom, int] = {}
        self._of_product: list[tuple[Counter[Atom], int]] = []
        self._simplified: dict[Dim, Dim] = {}

    def add(self, whole: Dim) -> None:
        coefficient, atoms = whole.factored()
        if len(atoms) == 1:
            self._of_atom[atoms[0]] = math.lcm(self._of_atom.get(atoms[0], 1), coefficient.denominator)
        else:
            self._of_product.append((Counter(atoms), coefficient.denominator))
        self._simplified.clear()

    def _known(self, atoms: Iterable[Atom]) -> int:
        return math.prod(self._of_atom.get(atom, 1) for atom in atoms)

    def is_whole(self, dim: Dim) -> bool:
        coefficient, atoms = dim.factored()
        held = Counter(atoms)
        divisor = self._known(atoms)
        for part, known in self._of_product:
            if part <= held:
                divisor = math.lcm(divisor, known * self._known((held - part).elements()))
        return divisor % coefficient.denominator == 0

    def simplify(self, dim: Dim) -> Dim:
        if dim not in self._simplified:
            coefficient, atoms = dim.factored()
            factors = (Dim.of(a) if isinstance(a, str) else self._ceildiv(*a) for a in atoms)
            self._simplified[dim] = product(factors) * coefficient.numerator / coefficient.denominator
        return self._simplified[dim]

    def _ceildiv(self, dividend: Dim, divisor: int) -> Dim:
        dividend = self.simplify(dividend)
        return dividend / divisor if self.is_whole(dividend / divisor) else dividend.ceildiv(divisor)


@dataclass(frozen=True)
class Binding:
    """Axis `axis` of argument `argument` has the size `scale * name`."""

    name: str
    argument: int
    axis: int
    scale: Fraction


def bindings(shapes: Sequence[Sequence[Dim] | None]) -> dict[str, Binding]:
    """The axis that binds each name: the first where it stands alone, else the first where it is scaled."""
    found: dict[str, Binding] = {}
    for argument, shape in enumerate(shapes):
        for axis, dim in enumerate(shape or ()):
            match dim.factored():
                case scale, (str(name),) if name not in found or scale == 1 != found[name].scale:
                    found[name] = Binding(name, argument, axis, scale)
                case _:
                    pass
    return found
