"""Symbolic sizes, and the facts under which they compare."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import sympy

Atom: TypeAlias = "str | tuple[Dim, int] | Sum"
"""A size name, `(dim, divisor)` for a `ceildiv`, or a sum."""

_CEILDIV: Any = sympy.Function("ceildiv")
_SUM: Any = sympy.Function("sum")
"""It keeps SymPy from distributing a coefficient over the terms."""
_MOST_TERMS = 64
_memoised = lru_cache(maxsize=1 << 16)


@dataclass(frozen=True)
class Sum:
    """Terms with whole coefficients, no common factor, and no sums among their own atoms."""

    added: tuple[Dim, ...]
    subtracted: tuple[Dim, ...]

    def mapped(self, function: Callable[[Dim], Dim]) -> Dim:
        return total(map(function, self.added), map(function, self.subtracted))

    def spelled(self, text_of: Callable[[Dim], str] = str) -> str:
        return " - ".join([" + ".join(map(text_of, self.added)), *map(text_of, self.subtracted)])


@dataclass(frozen=True, repr=False)
class Dim:
    """A rational coefficient times a product of atoms, as in `3*B*ceildiv(N, 128)*(S + 1)/2`.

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

    def __add__(self, other: Dim | int) -> Dim:
        return total([self, Dim.of(other)])

    def __sub__(self, other: Dim | int) -> Dim:
        """Raises ValueError if the difference can never be positive or zero."""
        return total([self], [Dim.of(other)])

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
            atoms += [_atom_of(base)] * int(power)
        atoms.sort(key=lambda atom: (not isinstance(atom, str), _atom_text(atom)))
        return Fraction(coefficient.p, coefficient.q), tuple(atoms)

    @cached_property
    def literal(self) -> int | None:
        coefficient, atoms = self._factored
        return None if atoms else int(coefficient)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(symbol.name for symbol in self.expr.free_symbols)

    def differences(self) -> Iterator[Dim]:
        """The sums in it that subtract, and so may be negative."""
        for atom in self._factored[1]:
            if isinstance(atom, Sum):
                yield from (each for term in (*atom.added, *atom.subtracted) for each in term.differences())
                yield from [atom.mapped(Dim.of)] * bool(atom.subtracted)
            elif isinstance(atom, tuple):
                yield from atom[0].differences()

    def atom_values(self, value_of: Callable[[Dim], Any], size_of: Callable[[str], Any], ceildiv: Any) -> Any:
        """The product of the atoms, in any kind of number. `value_of` gives that of a dimension in one."""

        def value(atom: Atom) -> Any:
            if isinstance(atom, Sum):
                return sum(map(value_of, atom.added)) - sum(map(value_of, atom.subtracted))
            return size_of(atom) if isinstance(atom, str) else ceildiv(value_of(atom[0]), atom[1])

        return math.prod(map(value, self._factored[1]))

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """The value for these sizes. Raises ValueError if it is not whole."""
        coefficient = self._factored[0]
        atoms = self.atom_values(lambda dim: dim.evaluate(sizes), sizes.__getitem__, lambda a, b: -(-a // b))
        value, remainder = divmod(coefficient.numerator * atoms, coefficient.denominator)
        if remainder:
            raise ValueError(f"{self} must be a whole number, but {self.values_text(sizes)}")
        return value

    def values_text(self, sizes: Mapping[str, int]) -> str:
        return ", ".join(f"{name} = {sizes[name]}" for name in sorted(self.names))

    def rebuilt(self, replacement: Callable[[Atom], Dim]) -> Dim:
        coefficient, atoms = self._factored
        return product(map(replacement, atoms)) * coefficient.numerator / coefficient.denominator

    def substitute(self, mapping: Mapping[str, int | str | Dim]) -> Dim:
        """Raises ValueError if that leaves a fraction or a negative number."""

        def replacement(atom: Atom) -> Dim:
            if isinstance(atom, Sum):
                return atom.mapped(lambda term: term.substitute(mapping))
            if isinstance(atom, str):
                return Dim.of(mapping.get(atom, atom))
            return atom[0].substitute(mapping).ceildiv(atom[1])

        return self.rebuilt(replacement)

    @property
    def as_sum(self) -> Sum | None:
        """The sum that it is, if it has no other factor."""
        coefficient, atoms = self._factored
        return atoms[0] if coefficient == len(atoms) == 1 and isinstance(atoms[0], Sum) else None

    def __str__(self) -> str:
        if self.as_sum:
            return self.as_sum.spelled()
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


def total(added: Iterable[Dim], subtracted: Iterable[Dim] = ()) -> Dim:
    """Raises ValueError if no term of the result is positive, unless it is 0."""
    expr = sympy.Add(*map(_expanded, added), *(-_expanded(each) for each in subtracted))
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(expr)]
    if expr != 0 and all(coefficient < 0 for coefficient, _ in terms):
        raise ValueError(f"a dimension cannot be -{_intern(-expr) if len(terms) == 1 else f'({-expr})'}")
    if len(terms) > _MOST_TERMS:
        raise ValueError(f"a dimension has at most {_MOST_TERMS} terms")
    if len(terms) == 1:
        return _intern(expr)
    shared = functools.reduce(operator.and_, (Counter(rest.as_powers_dict()) for _, rest in terms))
    common = sympy.Mul(*(base**power for base, power in shared.items()))
    content, rest = sympy.Add(*(coefficient * rest / common for coefficient, rest in terms)).primitive()
    return _intern(content * common * _SUM(rest))


def _expanded(dim: Dim) -> Any:
    """Its expression as a sum of products, whose only sums are inside `ceildiv`."""
    terms = [sympy.Integer(1)]
    for factor in sympy.Mul.make_args(dim.expr):
        base, power = factor.as_base_exp()
        for parts in [base.args[0].args] * int(power) if base.func is _SUM else [[factor]]:
            terms = [term * part for term in terms for part in parts]
            if len(terms) > _MOST_TERMS:
                raise ValueError(f"a dimension has at most {_MOST_TERMS} terms")
    return sympy.Add(*terms)


def _atom_of(base: Any) -> Atom:
    if base.func is not _SUM:
        return base.name if base.is_Symbol else (_intern(base.args[0]), int(base.args[1]))

    def side(sign: int) -> tuple[Dim, ...]:
        terms = (_intern(sign * each) for each in base.args[0].args if sign * each.as_coeff_Mul()[0] > 0)
        return tuple(sorted(terms, key=lambda term: (term.literal is not None, str(_monomial(term)))))

    return Sum(side(1), side(-1))


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Sum):
        return f"({atom.spelled()})"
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
    if ratio.numerator == 1 and len(atoms) == 1 and isinstance(atoms[0], tuple):
        return atoms[0][0].ceildiv(atoms[0][1] * ratio.denominator)
    return _intern(_CEILDIV((dim / divisor * ratio.denominator).expr, ratio.denominator))


def _monomial(dim: Dim) -> Dim:
    """`dim` without its coefficient."""
    return _intern(dim.expr.as_coeff_Mul()[1])


@dataclass(frozen=True)
class Facts:
    """What holds at every call: each of `exact` is whole, and none of `nonnegative` is under 0.

    No name passes its entry in `bounds`.
    """

    exact: tuple[Dim, ...] = ()
    bounds: Mapping[str, int] = field(default_factory=dict)
    nonnegative: tuple[Dim, ...] = ()

    def __hash__(self) -> int:
        return hash((self.exact, frozenset(self.bounds.items()), self.nonnegative))

    def with_nonnegative(self, dims: Iterable[Dim]) -> Facts:
        """These facts, and that no difference in these dimensions is negative."""
        differences = (each for dim in dims for each in dim.differences())
        return replace(self, nonnegative=tuple(dict.fromkeys([*self.nonnegative, *differences])))

    def with_exact(self, quotients: Iterable[Dim]) -> Facts:
        """These facts and more quotients. Those of one product merge: N/4 and N/6 become N/12."""
        new = [dim for dim in quotients if not self.is_whole(dim)]
        if not new:
            return self
        divisors: dict[Dim, int] = {}
        for dim in (*self.exact, *new):
            monomial = _monomial(dim)
            divisors[monomial] = math.lcm(divisors.get(monomial, 1), dim.factored()[0].denominator)
        return replace(self, exact=tuple(monomial / divisor for monomial, divisor in divisors.items()))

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
        for bound in map(self._atom_bound, atoms):
            if bound is None:
                return None
            coefficient *= bound
        return math.floor(coefficient)

    def _atom_bound(self, atom: Atom) -> int | None:
        if isinstance(atom, str):
            return self.bounds.get(atom)
        if isinstance(atom, tuple):
            return None if (bound := self.upper_bound(atom[0])) is None else -(-bound // atom[1])
        bounds = [bound for term in atom.added if (bound := self.upper_bound(term)) is not None]
        least = sum(term.literal or 0 for term in atom.subtracted)
        return max(sum(bounds) - least, 0) if len(bounds) == len(atom.added) else None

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
        return math.prod(math.lcm(self._of_atom.get(atom, 1), self._of_terms(atom)) for atom in atoms)

    def _of_terms(self, atom: Atom) -> int:
        if not isinstance(atom, Sum):
            return 1
        terms = (term.factored() for term in (*atom.added, *atom.subtracted))
        return math.gcd(*(coefficient.numerator * self._known(atoms) for coefficient, atoms in terms))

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
            self._simplified[dim] = dim.rebuilt(self._simplified_atom)
        return self._simplified[dim]

    def _simplified_atom(self, atom: Atom) -> Dim:
        if isinstance(atom, Sum):
            return atom.mapped(self.simplify)
        if isinstance(atom, str):
            return Dim.of(atom)
        dividend, divisor = self.simplify(atom[0]), atom[1]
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
