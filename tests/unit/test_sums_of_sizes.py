"""Sums in dimensions, and the slices and unequal parts that they make possible."""

import mock_cuda
import numpy as np
import pytest
from fgc.compiler import CompileError, compile, interpret, parse, print_ir
from fgc.compiler.driver.lowering import lower
from fgc.dialects.core.dims import Dim, Facts
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_cuda import driver, empty

A, B, N = map(Dim.of, "ABN")
QKV = """
epi.func @qkv(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>,
              %qb: tensor<Q x f32>, %kb: tensor<KV x f32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %q, %k, %v = epi.split %acc {axis = 1, sizes = [Q, KV, KV]}
  %qz = epi.add %q, %qb
  %kz = epi.add %k, %kb
  %later = epi.slice %v {axis = 0, start = 2, stop = M}
  %both = epi.concat %kz, %qz {axis = 1}
  epi.return %both, %later
}"""


def function(body, arguments="%x: tensor<M x N x f32>"):
    return "epi.func @f({}) {{\n{}\n}}".format(arguments, body.replace("; ", "\n"))


def dimension(text):
    module = parse(function("epi.return %y", f"%x: tensor<A x B x N x f32>, %y: tensor<{text} x f32>"))
    return module.ops.first.body.args[1].type.shape[0]


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("B + 2*A", "2*A + B"),
        ("N-1", "N - 1"),
        ("1 - 3 + N", "N - 2"),
        ("7 - N", "7 - N"),
        ("2*A + 4*B", "2*(A + 2*B)"),
        ("A*N + N", "N*(A + 1)"),
        ("(A + 1)*N - A*N", "N"),
        ("N/2 + 1", "(N + 2)/2"),
        ("ceildiv(N - 1, 4) + 1", "ceildiv(N - 1, 4) + 1"),
        ("A - A", "0"),
    ],
)
def test_a_sum_has_one_form(written, printed):
    assert str(dimension(written)) == printed
    assert dimension(printed) == dimension(written)


_DIMS = st.recursive(
    st.sampled_from(["A", "B", "N", "1", "2", "6"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+*-"), inner)
        | st.builds("ceildiv({}, {})".format, inner, st.integers(1, 4))
    ),
    max_leaves=6,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(_DIMS, st.tuples(*[st.integers(0, 20)] * 3))
def test_a_dimension_keeps_its_value(text, values):
    sizes = dict(zip("ABN", values, strict=True))
    try:
        dim = dimension(text)
    except CompileError as fault:
        assert "a dimension cannot be -" in fault.message
        return
    assert dim.evaluate(sizes) == eval(text, {"ceildiv": lambda a, b: -(-a // b), **sizes})
    assert dimension(str(dim)) == dim


def test_facts_about_the_terms_hold_for_their_sum():
    facts = Facts((A / 128, B / 64), {"A": 256, "B": 64})
    assert facts.is_whole((A + 2 * B) / 128) and not facts.is_whole((A + B) / 128)
    assert [facts.upper_bound(each) for each in (A + 2 * B, A - 6, A - B, A + N)] == [384, 250, 256, None]


@pytest.mark.parametrize("sizes", [(5, 3, 2), (2, 0, 1), (3, 4, 0)])
def test_parts_and_slices_are_numpy_s(sizes):
    (m, q, kv), rng, module = sizes, np.random.default_rng(0), parse(QKV)
    x, w = (rng.integers(-3, 4, (rows, 8)).astype("bfloat16") for rows in (m, q + 2 * kv))
    qb, kb = (rng.integers(-3, 4, size).astype(np.float32) for size in (q, kv))
    acc = x.astype(np.float32) @ w.astype(np.float32).T
    wanted = np.concatenate([acc[:, q : q + kv] + kb, acc[:, :q] + qb], 1), acc[2:, q + kv :]
    for each in (module, lower(module).module, lower(module, backend="evt").module):
        for got, true in zip(interpret(parse(print_ir(each)), x, w, qb, kb), wanted, strict=True):
            np.testing.assert_array_equal(got, true, strict=True)


def test_equal_sizes_fuse_as_a_plain_split_does():
    text = function(
        "%acc = epi.matmul %x, %w; %a, %b = epi.split %acc {axis = 1, sizes = [N/2, N/2]}; "
        "%y = epi.mul %a, %b; epi.return %y",
        "%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>",
    )
    assert len(lower(parse(text)).plan.launches) == 1


@pytest.mark.parametrize(
    ("m", "n", "native", "interpreted"),
    [
        (4, 40, r"needs N, which 2\*KV \+ Q limits, to be at most 32, got 40", r"2\*KV \+ Q - N must not be"),
        (4, 24, r"needs 2\*KV \+ Q, which N limits, to be at most 24, got 32", r"N - 2\*KV - Q must not be"),
        (1, 32, r"\(%x\) needs 2, which M limits, to be at most 1", "M - 2 must not be negative, but M = 1"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_any_launch(
    m, n, native, interpreted, monkeypatch, tmp_path
):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    mock_cuda.builds_named(monkeypatch)
    args = [
        empty((m, 8), "bfloat16"),
        empty((n, 8), "bfloat16"),
        empty((16,), "float32"),
        empty((8,), "float32"),
    ]
    driver().take()
    with pytest.raises(ValueError, match=native):
        compile(QKV, arch="sm_90a")(*args)
    assert not driver().take()
    with pytest.raises(ValueError, match=interpreted):
        interpret(parse(QKV), *map(np.asarray, args))


def test_a_call_allocates_results_whose_sizes_are_sums(monkeypatch, tmp_path):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    mock_cuda.builds_named(monkeypatch)
    args = [
        empty((5, 8), "bfloat16"),
        empty((32, 8), "bfloat16"),
        empty((16,), "float32"),
        empty((8,), "float32"),
    ]
    assert [each.shape for each in compile(QKV, arch="sm_90a")(*args)] == [(5, 24), (3, 8)]
    driver().take()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = epi.slice %x {axis = 1, start = 0, stop = N + 1}", r"stops at N \+ 1, past the axis's N"),
        ("%y = epi.slice %x {axis = 1, start = 5, stop = 3}", "starts at 5, after its stop at 3"),
        ("%y = epi.slice %x {axis = 1, start = -1, stop = N}", "'start' of epi.slice must be a dimension"),
        ("%y = epi.slice %x {axis = 1, start = Z, stop = Z}", "size Z must appear in an argument"),
        ("%y, %z = epi.split %x {axis = 1, sizes = [N, 1]}", r"add up to N \+ 1, and the axis has N"),
        ("%y, %z = epi.split %x {axis = 1, sizes = [N]}", "gives 1 result, not 2"),
        ("%y = epi.split %x {axis = 1, sizes = []}", "needs one result for each part"),
        ("%t = epi.transpose %x; %y = epi.concat %x, %t {axis = 1}", "differ only along its axis"),
        ("%y = epi.dim {value = 1 - 2}", "a dimension cannot be -1"),
        ("%y = epi.dim {value = " + "*".join(["(M + N + 1)"] * 9) + " + 1}", "at most 64 terms"),
    ],
)
def test_mistakes_are_located(body, message):
    with pytest.raises(CompileError, match=rf"<input>:\d+:\d+: error: .*{message}"):
        parse(function(f"{body}; epi.return %y"))
