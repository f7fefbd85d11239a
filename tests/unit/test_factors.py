import pytest
from fgc.dialects.core import factors
from fgc.dialects.core.dims import Dim, Facts
from fgc.dialects.core.factors import PART, Factor
from fgc.dialects.core.index import IndexAttr

M, N = Dim.of("M"), Dim.of("N")
DOMAIN = {"m": M, "n": N}
FACTS = Facts().with_exact([N / 256])
MATRIX = ((Factor("m", Dim.of(1), M),), (Factor("n", Dim.of(1), N),))


def dims(*sizes):
    return [Dim.of(size) for size in sizes]


def test_reshape_splits_and_joins_factors():
    heads = factors.reshaped(MATRIX, dims(M, N / 128, 1, 128), FACTS)
    assert str(IndexAttr.of(heads, DOMAIN)) == "#fgc.index<m, n floordiv 128, (), n mod 128>"
    assert factors.reshaped(heads, dims(M, N), FACTS) == MATRIX
    assert str(IndexAttr.of(factors.reshaped(MATRIX, [M * N], FACTS), DOMAIN)) == "#fgc.index<(m, n)>"


@pytest.mark.parametrize("shape", [(N, M), (M, N / 3, 3), (M * N / 512, 512)])
def test_reshape_refuses_to_cut_a_factor(shape):
    assert factors.reshaped(MATRIX, dims(*shape), FACTS) is None


def test_granularity_needs_the_slowest_factors():
    rows, outer, inner = factors.reshaped(MATRIX, dims(M, N / 128, 128), FACTS)
    steps = [factors.granularity(index, "n", N) for index in [(inner, outer), (outer,), (rows,), (inner,)]]
    assert steps == [*dims(1, 128, N), None]


@pytest.mark.parametrize(("run", "text"), [(1, "n part"), (64, "n part n"), (N / 2, "part n")])
def test_interleaved_per_head_and_stacked_halves(run, text):
    columns = factors.contracted(MATRIX[1], Factor("n", *dims(run, 2)), FACTS)
    assert " ".join(factor.source for factor in columns) == text
    assert factors.splits(columns) == [(2, Dim.of(run))]
    assert factors.granularity((columns,), "n", N / 2) == Dim.of(1)


def test_splits_nest():
    stacked = factors.contracted(MATRIX[1], Factor("n", N / 2, Dim.of(2)), FACTS)
    both = factors.contracted(stacked, Factor("n", *dims(32, 4)), FACTS)
    assert factors.splits(both) == [(2, N / 8), (4, Dim.of(32))]
    assert len(list(factors.unrolled((both,)))) == 8


def test_unrolled_parts_become_constants():
    index = ((Factor.of(PART, 2),), (Factor.of(PART, 3),))
    assert [factors.flat(each) for each in factors.unrolled(index)] == [(Factor.of(i, 6),) for i in range(6)]
