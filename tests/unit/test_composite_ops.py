"""`softmax`, `topk`, `random`, `dim`, logical shifts and hexadecimal literals, before and after lowering."""

from pathlib import Path

import numpy as np
import pytest
from fgc.compiler import CompileError, interpret, parse, print_ir
from fgc.compiler.check import Mismatch, check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fgc.dialects.reference.composite import philox
from test_sums_of_sizes import function

EXAMPLES = Path(__file__).parents[2] / "examples"
NAN, INF = np.nan, np.inf
RANDOM = function(
    "%u = epi.random %x, %seed, %offset; epi.return %u",
    "%x: tensor<B x M x N x i1>, %seed: tensor<i64>, %offset: i64",
)


def results(text, *args):
    """The interpreter's, which the lowered program must match exactly."""
    module = parse(print_ir(parse(text)))
    first, second = (interpret(each, *args) for each in (module, lower(module).module))
    check(module, args, first)
    np.testing.assert_equal(second, first)
    return first


@pytest.mark.parametrize(
    ("counter", "key", "block"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, block):
    counter, key, block = (
        [np.uint64(int(word, 16)) for word in each.split()] for each in (counter, key, block)
    )
    assert philox(counter, key) == block


def test_random_takes_a_block_for_every_four_elements():
    values = results(RANDOM, np.zeros((1, 2, 3), bool), np.int64(0), 0)
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert values.ravel()[:4].tolist() == [((word >> 9) + 0.5) / 2**23 for word in words]


def test_random_is_uniform_and_depends_on_every_word_of_its_seed_and_offset():
    like, pairs = np.zeros((3, 41, 101), bool), [(1, 0), (1 + 2**32, 0), (1, 1), (1, 2**32), (-1, -(2**63))]
    draws = np.array([results(RANDOM, like, np.int64(seed), offset).ravel() for seed, offset in pairs])
    assert 0 < draws.min() < draws.max() < 1
    assert np.abs(np.sort(draws) - np.linspace(0, 1, like.size)).max() < 0.02
    assert np.abs(np.corrcoef(draws) - np.eye(len(pairs))).max() < 0.04
    flat = results(RANDOM, like.reshape(1, 1, -1), np.int64(1), 0)
    np.testing.assert_array_equal(flat.ravel(), draws[0])


def top(element="f32", k=4):
    return function(f"%v, %i = epi.topk %x {{k = {k}}}; epi.return %v, %i", f"%x: tensor<M x N x {element}>")


def test_topk_puts_nan_first_and_ties_in_order():
    rows = [[1, 3, 3, -0.0, 0.0], [-INF] * 5, [2, NAN, INF, NAN, -INF], [NAN] * 5, [-INF, -INF, 7, -INF, 7]]
    values, positions = results(top(), x := np.array(rows, np.float32))
    assert positions.tolist() == [[1, 2, 0, 3], [0, 1, 2, 3], [1, 3, 2, 0], [0, 1, 2, 3], [2, 4, 0, 1]]
    np.testing.assert_array_equal(values, np.take_along_axis(x, positions, 1))


@pytest.mark.parametrize(("element", "dtype"), [("i32", np.int32), ("i64", np.int64), ("i8", np.int8)])
def test_topk_of_integers_reaches_their_least(element, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values, positions = results(top(element), np.array([[low, high, low, high - 1, low]], dtype))
    assert (values.tolist(), positions.tolist()) == ([[high, high - 1, low, low]], [[1, 3, 0, 2]])


def test_topk_needs_k_elements():
    with pytest.raises(ValueError, match="N - 4 must not be negative, but N = 3"):
        interpret(parse(top()), np.zeros((2, 3), np.float32))


def test_the_checker_allows_only_near_ties_of_topk_to_go_either_way():
    module = parse(function("%e = epi.exp %x; %v, %i = epi.topk %e {k = 3}; epi.return %v, %i"))
    x = np.array([[0.5, 0.5 + 2**-23, 0.25, -1]], np.float32)
    values, _ = interpret(module, x)
    for order in ([0, 1, 2], [1, 0, 2]):
        check(module, [x], [values, np.array([order])])
    for wrong in ([values, np.array([[1, 0, 3]])], [values[:, ::-1], np.array([[1, 0, 2]])]):
        with pytest.raises(Mismatch):
            check(module, [x], wrong)


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_does_not_overflow(axis):
    module = parse(function(f"%y = epi.softmax %x {{axis = {axis}}}; epi.return %y"))
    x = np.array([[1000, 1000, -INF], [1000, 1000, -INF], [-INF, -INF, 3]], np.float32)
    for each in (module, lower(module).module):
        check(module, [x], y := interpret(each, x))
        assert y.tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]]


@pytest.mark.parametrize("bits", [32, 64])
def test_a_logical_shift_fills_with_zeros(bits):
    arguments = f"%x: tensor<M x 1 x i{bits}>, %n: tensor<N x i32>"
    text = function("%y = epi.shr %x, %n {logical = true}; epi.return %y", arguments)
    words, counts = [-1, -(2 ** (bits - 1)), 5, -77], [-(2**31), -1, 0, 1, 31, 32, 63, 64, 2**31 - 1]
    shifted = results(text, np.array(words, f"i{bits // 8}")[:, None], np.array(counts, np.int32))
    wanted = [[word % 2**bits >> min(max(count, 0), bits) for count in counts] for word in words]
    assert shifted.view(f"u{bits // 8}").tolist() == wanted


def test_hexadecimal_literals_and_sizes_as_values():
    body = (
        "%a = epi.add 0x7fffFFFF, 0; %b = epi.add 0x9E3779B9, 0; "
        "%c = epi.constant {value = 0xFFFFFFFFFFFFFFFE}; "
        "%d = epi.add -0x10, 0; %n = epi.dim {value = 2*N - 1}; epi.return %a, %b, %c, %d, %n"
    )
    found = results(function(body, "%x: tensor<0x8xNxf32>"), np.zeros((0, 8, 4), np.float32))
    assert [each.item() for each in found] == [2**31 - 1, 0x9E3779B9, -2, -16, 7]
    assert [each.itemsize for each in found] == [4, 8, 4, 4, 8]


@pytest.mark.parametrize(("name", "launches"), [("router", 1), ("gumbel_sample", 2)])
def test_the_examples_store_no_logits(name, launches):
    module = parse(EXAMPLES / f"{name}.mlir")
    lowered, args = lower(module), random_inputs(module, {"M": 40, "N": 300, "K": 64})
    check(module, args, interpret(lowered.module, *args))
    assert len(lowered.plan.launches) == launches
    assert not any("N" in size.names for each in lowered.plan.buffers[len(args) :] for size in each.shape)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y, %i = epi.topk %x {k = 33}", "'k' of epi.topk must be one of 1, 2, ..., 32"),
        ("%y, %i = epi.topk %x {k = 5}", "cannot take 5 values from an axis of 4"),
        ("%y = epi.softmax %x {axis = 2}", "axis 2 is out of range"),
        ("%y = epi.random %x, 0.5, 0", "the seed of epi.random must be i64 or tensor<i64>, not f32"),
        ("%y = epi.add %x, 0x10000000000000000", "does not fit 64 bits"),
        ("%y = epi.sofmax %x", r"unknown op 'epi.sofmax'; did you mean epi.softmax\?"),
        ("%y = topk %x", r"did you mean epi.topk\?"),
        ("%y = epi.sort %x", "unknown op 'epi.sort'\n"),
        ("%y = epi.cumsum %x", "unknown op 'epi.cumsum'\n"),
    ],
)
def test_mistakes_are_located(body, message):
    with pytest.raises(CompileError, match=rf"<input>:2:\d+: error: .*{message}"):
        parse(function(f"{body}; epi.return %y", "%x: tensor<M x 4 x f32>"))
