from fractions import Fraction

import pytest
from fgc.dialects.core.dims import Binding, Dim, Facts, bindings, product

M, N, E = map(Dim.of, "MNE")


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        (N * M * 6 / 4, "3*M*N/2"),
        (N * N * E / N, "E*N"),
        (N * 0, "0"),
        (product([]), "1"),
        (Dim.of(9).ceildiv(4), "3"),
        ((N * 8).ceildiv(4), "2*N"),
        ((N * 6).ceildiv(4), "ceildiv(3*N, 2)"),
        ((N / 2).ceildiv(128), "ceildiv(N, 256)"),
        (N.ceildiv(32).ceildiv(4) * M, "M*ceildiv(N, 128)"),
        ((M * N.ceildiv(4)).substitute({"N": 9, "M": E / 2}), "3*E/2"),
    ],
)
def test_normal_form(dim, text):
    assert str(dim) == text


def test_parts():
    dim = N.ceildiv(4) * M * 3 / 2
    assert dim.factored() == (Fraction(3, 2), ("M", (N, 4)))
    assert (dim.names, dim.literal, Dim.of(7).literal) == ({"M", "N"}, None, 7)
    assert dim.evaluate({"M": 2, "N": 9}) == 9


@pytest.mark.parametrize(
    "fault", [lambda: N / M, lambda: N / 0, lambda: Dim.of(5) / 2, lambda: (N / 2).evaluate({"N": 3})]
)
def test_inexact_quotients_are_refused(fault):
    with pytest.raises(ValueError, match=r"not a multiple|whole number"):
        fault()


def test_facts():
    facts = Facts((), {"N": 1000}).with_exact([N / 4, N / 6, M * E / 2])
    assert facts.exact == (N / 12, M * E / 2)
    assert facts.equal(N.ceildiv(3), N / 3)
    assert facts.simplify(N.ceildiv(8)) == N.ceildiv(8)
    assert facts.quotient(M * N * E, 24) == M * N * E / 24
    assert facts.quotient(M * N, N / 2) == M * 2
    assert [facts.quotient(N, 8), facts.quotient(M, 2), facts.quotient(N, M)] == [None] * 3
    assert [facts.upper_bound(dim) for dim in (N / 3, N.ceildiv(128) * 2, M * N)] == [333, 16, None]


def test_a_fact_about_a_ceildiv_is_simplified_by_the_others():
    assert Facts((N.ceildiv(4) / 2, N / 4)).quotient(N, 8) == N / 8


def test_a_name_is_bound_where_it_stands_alone():
    assert bindings([(N * 2, M / 2, M * E), None, (N, N)]) == {
        "M": Binding("M", 0, 1, Fraction(1, 2)),
        "N": Binding("N", 2, 0, Fraction(1)),
    }
