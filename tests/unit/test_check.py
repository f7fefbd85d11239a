"""The checker accepts what hardware may compute, and refuses planted faults."""

from itertools import combinations_with_replacement, product
from pathlib import Path

import numpy as np
import pytest
from fgc.compiler import interpret, parse
from fgc.compiler.check import Mismatch, check
from fgc.compiler.check.pointwise import pointwise_range
from fgc.compiler.check.ranges import Range
from fgc.compiler.check.sums import reduction_range
from fgc.compiler.inputs import random_inputs
from fgc.dialects.core.types import Element
from fgc.dialects.epi import POINTWISE
from fgc.dialects.epi.pointwise import Family
from fgc.dialects.epi.reduce import REDUCE_KINDS
from fgc.dialects.reference.functions import evaluate, evaluate_all

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"B": 2, "G": 3, "P": 9, "M": 128, "N": 256, "K": 200}
FLOATS = [-np.inf, -3e38, -90, -3, -2, -1, -0.4, -1e-40, -0.0, 0.0, 1e-40, 0.5, 1, 2, 2.5, 90, 3e38, np.inf]
INTEGERS = [-(2**31), -70000, -3, -1, 0, 1, 2, 31, 40, 70000, 2**31 - 1]


def program(body, arguments="%a: tensor<N x f32>, %b: tensor<N x f32>"):
    return parse(f"epi.func @f({arguments}) {{\n{body}\nepi.return %y\n}}")


def f32(*values):
    return np.array(values, np.float32)


def accepts(module, args, results, fast_math=False):
    try:
        check(module, args, results, fast_math=fast_math)
    except Mismatch:
        return False
    return True


@pytest.mark.parametrize(
    ("example", "right", "wrong"),
    [
        ("bias_gelu", '{approximate = "tanh"}', ""),
        ("bias_gelu", "%act = epi.gelu %z", "%r = epi.cast %z {to = bf16}\n%act = epi.gelu %r"),
        ("wgrad", "epi.add", "epi.sub"),
        ("swiglu", "%gate, %up =", "%up, %gate ="),
        ("swiglu_quant", "448.0", "447.0"),
        ("residual_rms", "epi.add %power, 1e-6", "epi.add %power, 1e-2"),
        ("layernorm", "epi.mul %centred, %centred", "epi.mul %acc, %acc"),
        ("softmax", "epi.exp ", "epi.exp2 "),
        ("logsumexp", '"logsumexp"', '"max"'),
        ("cross_entropy", "{axis = 1}", "{axis = 0}"),
        ("mxfp8", '"up"', '"down"'),
        ("nvfp4", "6.0", "5.5"),
        ("fp8_fast", "epi.add %scaled", "epi.add %rows"),
    ],
)
def test_a_planted_fault_fails(example, right, wrong):
    text = (EXAMPLES / f"{example}.mlir").read_text()
    module = parse(text)
    args = random_inputs(module, SIZES, 0)
    assert accepts(module, args, interpret(module, *args))
    assert not accepts(module, args, interpret(parse(text.replace(right, wrong)), *args))


def test_one_missing_term_of_a_long_sum_fails():
    module = parse(EXAMPLES / "plain.mlir")
    x, w = random_inputs(module, {"M": 16, "N": 16, "K": 4096}, 0)
    assert not accepts(module, [x, w], interpret(module, x[:, :-1], w[:, :-1]), fast_math=True)


def test_dyadic_inputs_leave_no_slack():
    module = parse(EXAMPLES / "wgrad.mlir")
    args = random_inputs(module, SIZES, 0, dyadic=True)
    result = interpret(module, *args)
    result[3, 5] = np.nextafter(result[3, 5], np.float32(np.inf))
    with pytest.raises(
        Mismatch, match=r"result 0 \(%sum\) at \[3, 5\] is .* must be in \[(.*), \1\]; 1 of 32768"
    ):
        check(module, args, result)


def test_results_of_the_wrong_form_fail():
    module, args = program("%y = epi.add %a, %b"), [f32(1), f32(2)]
    assert not any(
        accepts(module, args, wrong) for wrong in (f32(np.nan), np.array([3.0]), f32(3, 3), [f32(3)] * 2)
    )


@pytest.mark.parametrize("sign", [lambda x: x, np.abs])
def test_a_truncating_accumulator_passes(sign):
    module = program("%y = epi.matmul %a, %b", "%a: tensor<M x K x f16>, %b: tensor<K x N x f16>")
    a, b = map(sign, random_inputs(module, {"M": 8, "N": 8, "K": 2048}, 0))
    total = np.zeros((8, 8))
    for k in range(0, 2048, 8):
        total += a[:, k : k + 8].astype(float) @ b[k : k + 8].astype(float)
        total = (total.view(np.int64) >> 29 << 29).view(float)
    assert accepts(module, [a, b], total.astype(np.float32))


def test_tf32_may_truncate_but_not_to_bf16():
    module = program('%y = epi.matmul %a, %a {precision = "tf32"}', "%a: tensor<N x N x f32>")
    (a,) = random_inputs(module, {"N": 32}, 0)
    kept = [(a.view(np.int32) >> bits << bits).view(np.float32) for bits in (13, 16)]
    assert [accepts(module, [a], interpret(module, each)) for each in kept] == [True, False]


def test_a_product_may_fuse_into_a_subtraction():
    module, args = program("%p = epi.mul %a, %a\n%y = epi.sub %p, %b"), [f32(4097), f32(4097 * 4097)]
    assert [accepts(module, args, f32(y)) for y in (-1, 0, 1, 2)] == [False, True, True, False]


def test_approximations_need_fast_math():
    module, args = program("%y = epi.tanh %a"), [f32(1), f32(0)]
    assert [accepts(module, args, f32(0.7619), fast) for fast in (False, True)] == [False, True]
    assert not accepts(module, args, f32(0.763), fast_math=True)


def test_steps_and_ties_go_either_way_only_when_near():
    step = program("%t = epi.sin %a\n%y = epi.floor %t")
    assert [accepts(step, [f32(a), f32(0)], f32(y)) for a in (np.pi / 2, 1.5) for y in (0, 1)] == [1, 1, 1, 0]
    args = [f32(0, 1, 1, 0.999), f32(0, 0, 0, 0)]
    for op, allowed in (("exp", [0, 1, 1, 0]), ("abs", [0, 1, 0, 0])):
        module = program(f'%t = epi.{op} %a\n%y = epi.reduce %t {{kind = "argmax", axes = [0]}}')
        assert [accepts(module, args, np.array([index])) for index in range(4)] == allowed


def members(element):
    """Ranges with special ends, and one special member of each, in many combinations."""
    values = np.array(FLOATS, np.float32) if element == "f32" else np.array(INTEGERS, np.int32)
    low, member, high = np.array(
        list(combinations_with_replacement(values, 3)) + [(v,) * 3 for v in values] * 20
    ).T
    ends = [Range.point(end, Element[element]).low for end in (low, high)]
    if element != "f32":
        return Range.of(*ends), member
    nans = np.full(len(member) // 16, np.nan)
    some = [np.concatenate([end, end[::16][: len(nans)], nans]) for end in ends]
    member = np.concatenate([member, nans, nans]).astype(np.float32)
    return Range.of(*some, np.isnan(member)), member


def pointwise_cases():
    spellings = {
        "cmp": [f'{{pred = "{pred}"}}' for pred in ("eq", "ne", "lt", "le", "gt", "ge")],
        "cast": [f"{{to = {to}}}" for to in ("bf16", "f8E4M3FN", "i1", "i8", "i64")],
        "bitcast": ["{to = i32}", "{to = f32}"],
        "gelu": ["", '{approximate = "tanh"}'],
    }
    for (name, cls), element in product(POINTWISE.items(), ("f32", "i32")):
        if name != "select" and not (element == "f32" and cls.family in (Family.LOGIC, Family.SHIFT)):
            yield from (
                (f"{name} {', '.join(['%a'] * cls.arity)} {attrs}", element)
                for attrs in spellings.get(name, [""])
            )


def assert_inside(allowed, exact, operands):
    values = exact.astype(allowed.low.dtype)
    outside = ~(allowed.rounded().holds(values) | (np.isnan(values) & allowed.nan))
    assert not outside.any(), [
        each.map(lambda array: array[outside.argmax()]) for each in (*operands, allowed)
    ]


@pytest.mark.parametrize(("text", "element"), list(pointwise_cases()))
def test_a_range_holds_the_op_on_each_of_its_members(text, element):
    op = program(f"%y = epi.{text}", f"%a: tensor<N x {element}>").ops.first.body.first_op
    ranges, values = members(element)
    picks = np.random.default_rng(0).integers(len(values), size=(len(op.operands), 20_000))
    operands = [ranges.map(lambda array, pick=pick: array[pick]) for pick in picks]
    with np.errstate(all="ignore"):
        for fast in (False, True):
            assert_inside(pointwise_range(op, operands, fast), evaluate(op, values[picks]), operands)


@pytest.mark.parametrize(("kind", "element"), list(product(REDUCE_KINDS, ("f32", "i32"))))
def test_a_range_holds_the_reduction_of_its_members(kind, element):
    module = program(f'%y = epi.reduce %a {{kind = "{kind}", axes = [1]}}', f"%a: tensor<N x 3 x {element}>")
    op, (ranges, values) = module.ops.first.body.first_op, members(element)
    pick = np.random.default_rng(0).integers(len(values), size=(20_000, 3))
    operand = ranges.map(lambda array: array[pick])
    with np.errstate(all="ignore"):
        assert_inside(
            reduction_range(op, operand, {"N": 20_000}, False),
            evaluate_all(op, [values[pick]], {"N": 20_000})[0],
            [operand],
        )


def test_random_inputs_suit_their_roles():
    _, w, ends = random_inputs(parse(EXAMPLES / "moe_swiglu.mlir"), SIZES | {"K": 400}, 0)
    assert w.astype(float).std() == pytest.approx(0.05, rel=0.02)
    assert (ends[-1], sorted(ends)) == (128, list(ends))
    assert set(random_inputs(parse(EXAMPLES / "rope_gather.mlir"), SIZES, 0)[-1]) == set(range(9))
    assert 200 < random_inputs(parse(EXAMPLES / "cross_entropy.mlir"), SIZES, 0)[-1].max() < 256
    assert type(random_inputs(parse(EXAMPLES / "baddbmm.mlir"), SIZES, 0)[-1]) is float
    with pytest.raises(ValueError, match="needs a size for K, N"):
        random_inputs(parse(EXAMPLES / "plain.mlir"), {"M": 1}, 0)


@pytest.mark.parametrize(
    ("op", "x", "true"),
    [
        ("sigmoid %a", -16, 1.12535162e-7),
        ("sigmoid %a", -90, 8.19401262e-40),
        ("silu %a", -90, -7.37461136e-38),
        ("softplus %a", -90, 8.19401262e-40),
        ("erfc %a", 9, 4.13703175e-37),
        ("gelu %a", -6, -5.91952587e-9),
        ("gelu %a", -12, -2.13177853e-32),
        ('gelu %a {approximate = "tanh"}', -8, -3.10778294e-21),
    ],
)
def test_a_default_function_may_not_lose_its_tail(op, x, true):
    module, args = program(f"%y = epi.{op}", "%a: tensor<N x f32>"), [np.array([x], np.float32)]
    assert interpret(module, *args)[0] == pytest.approx(true, rel=1e-5, abs=0)
    check(module, args, np.array([true], np.float32))
    with pytest.raises(Mismatch):
        check(module, args, np.array([true * (1 + 2**-11)], np.float32))
