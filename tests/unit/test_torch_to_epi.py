"""`to_epi`: each rule against PyTorch, in the interpreter and through the lowering."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fgc.compiler import CompileError, interpret, parse, print_ir
from fgc.compiler.driver.lowering import lower, scheduled
from fgc.dialects import epi, tile
from fgc.dialects.core.diagnostics import position_of
from fgc.frontends.torch import to_epi
from fgc.frontends.torch.ops import to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_checks import normal, scaled_cases


def run(module, *args):
    results = interpret(
        module, *(to_numpy(each) if isinstance(each, torch.Tensor) else each for each in args)
    )
    return results if isinstance(results, tuple) else (results,)


def check(fn, *args, module=None):
    module = parse(print_ir(module or to_epi(fn, *args)))
    wanted = fn(*args)
    wanted = wanted if isinstance(wanted, tuple | list) else (wanted,)
    for each in (module, lower(module).module):
        for number, (got, reference) in enumerate(zip(run(each, *args), map(to_numpy, wanted), strict=True)):
            assert (got.dtype, got.shape) == (reference.dtype, reference.shape), number
            if reference.dtype == np.float32:
                np.testing.assert_allclose(got, reference, rtol=2e-5, atol=2e-6, err_msg=f"result {number}")
            else:
                np.testing.assert_array_equal(got, reference, err_msg=f"result {number}")


def signature(module):
    return print_ir(module).splitlines()[0]


def kernels(module):
    function = scheduled(module)
    return ["gemm" if isinstance(each, tile.GemmOp) else "rows" for each in function.kernels]


FLOATS = {
    "arithmetic": lambda x, y: (x + y, x.sub(y, alpha=3), 2 - x, x * y, x / y, 1 / x, -x, x.abs(), x.sign()),
    "rounding": lambda x, y: (
        x.floor(), x.ceil(), x.round(), x.trunc(), x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc"),
        x.frac(),
    ),
    "powers": lambda x, y: (
        x**2, x**5, x**-3, x**0, x.abs() ** 0.5, x.abs() ** -0.5, x.abs() ** y, 2**x, x.abs() ** 1.5,
    ),
    "functions": lambda x, y: (
        x.exp(), x.exp2(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p(), x.sin(), x.cos(), x.tan(),
        x.tanh(), x.erf(), x.erfc(), x.sqrt(), x.rsqrt(),
    ),
    "activations": lambda x, y: (
        F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.sigmoid(), F.softplus(x, 2, 3),
        F.elu(x), F.selu(x), F.mish(x), F.leaky_relu(x, 0.2), F.hardswish(x), F.relu6(x), F.logsigmoid(x),
        F.glu(x),
        y / (1 + (-x).exp()), (1 + (-x).exp()).reciprocal(),
        1 + x.erf(), 1 - x.erf(), x.tanh() + 1, 1 - x.tanh(), 1 - (t := x.tanh()) * t, 1 + t * t, t - 1,
    ),
    "choices": lambda x, y: (
        x.maximum(y), torch.min(x, y), x.clamp(-1, 0.5), x.clamp(min=y), torch.where(x > y, x, 0),
        x.masked_fill(y < 0, -torch.inf), x.log().nan_to_num(), x.lerp(y, 0.25), x.addcmul(x, y, value=2),
    ),
    "predicates": lambda x, y: (
        x == y, x != 1, x <= y, x.log().isnan(), (x / 0).isinf(), x.isfinite(), x.logical_and(y > 0),
        ~(x > 0) | (y > 0), (x > 0) + (y > 0),
    ),
    "reductions": lambda x, y: (
        x.sum(), x.sum(0), x.mean(-1, keepdim=True), x.prod(1), x.amax((0, 1)), x.min(), *x.max(1),
        *x.topk(3), *x.topk(2, dim=0),
        x.argmin(0), x.argmax(), x.logsumexp(1), (x > 2).any(1), (x > -2).all(), (x > 0).sum(0),
    ),
    "norms": lambda x, y: (
        x.softmax(-1), x.log_softmax(0), x.var(1), x.std(0, correction=0),
        F.layer_norm(x, x.shape[1:], y[0], y[1]), F.rms_norm(x, x.shape[1:]), F.normalize(x),
    ),
    "views": lambda x, y: (
        x.T * 2, x.view(2, 3, 2, 4).permute(2, 0, 3, 1) + 1, x.flatten() + 1, x[None, :, None].squeeze(0) + 1,
        y[0].expand(3, 6, 8) * x,
    ),
    "slices": lambda x, y: (
        x[:, 2:6] + 1, x[:, 1::2] - x[:, ::2], x[-1] * 2, x[-9:3] + 1, x[3:] + y[:3],
        *(each * 2 for each in x.split([4, 2, 2], 1)), sum(x.view(6, 4, 2).unbind(2)),
    ),
    "joins": lambda x, y: (
        torch.cat([x, y], 1), torch.cat([x, y[:2]]), torch.stack([x, y], -1), x.repeat_interleave(2, 1),
        x.slice_scatter(y[:, :4], 1, 4), x.slice_scatter(y[:, :4], 1, 1, None, 2),
        x.select_scatter(y[0], 0, 2),
    ),
    "flips and pads": lambda x, y: (
        x.flip(1), x.flip(0, 1), x.flatten().flip(0), x.view(2, 12, 2).flip(1), F.pad(x, (1, 2)),
        F.pad(x, (-1, 3, 2, -2), value=-torch.inf), F.pad(x > 0, (0, 0, 1, 0), value=True), x.roll(3, 1),
    ),
    "irregular parts": lambda x, y: (
        x[:, 1:7:2] + 1, x[1::4] + 1, (wide := torch.cat([x, y] * 9 + [x[:, :1]], 1)), wide[:, 3:100] + 1,
        wide[:, -2] + 1, *(each + 1 for each in wide.split(60, 1)), wide.slice_scatter(y, 1, 5, 29, 3),
        wide.select_scatter(y[:, 0], 1, 77),
    ),
    "constants": lambda x, y: (
        torch.ones_like(x), x + torch.arange(x.shape[1]), x * torch.arange(2, 20, 3)[:, None],
        x * torch.tensor(0.5), x.tril(), x / x.shape[1], x * x.shape[0] ** -0.5,
    ),
    "in place": lambda x, y: ((x + y).mul_(2).relu_(),),
    "casts": lambda x, y: (
        x.bfloat16().float(), x.half(), x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2).float(), x.bool(),
        x.view(torch.int32) >> 23, x.bfloat16().view(torch.float16),
    ),
    "truncation": lambda x, y: (
        (x * 9).int(), (x * 9).long(), (x * 9).to(torch.int8), (x.abs() * 9).to(torch.uint8),
        (x * 9).int().float(),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FLOATS)
def test_float_rules(name):
    torch.manual_seed(0)
    check(FLOATS[name], torch.randn(6, 8) * 2, torch.randn(6, 8))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_and_round_as_in_pytorch(dtype):
    def fn(x, y):
        casts = (x.to(each) for each in (torch.int8, torch.uint8, torch.int32, torch.int64))
        return (
            x + y,
            x * y,
            -x,
            x // y,
            x % y,
            x.fmod(y),
            x / y,
            x & y,
            ~x,
            x << 3,
            x >> 1,
            x**2,
            x.sum(0),
            *casts,
        )

    limits = torch.iinfo(dtype)
    torch.manual_seed(0)
    x, y = torch.randint(limits.min, limits.max, (2, 4, 8), dtype=dtype)
    check(fn, x, torch.where(y % 5 == 0, 7, y) | 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_comparison_rounds_a_number_to_the_tensors_type(dtype):
    def fn(x, limit, counts):
        return x == 0.1, x > 0.3, x <= 0.3, x.float() == 0.1, x == limit, x == 2049, x == counts

    x = torch.tensor([0.1, 0.3, 2049], dtype=dtype)
    check(fn, x, torch.tensor(0.1), torch.tensor([0, 1, 2049]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_a_number_wraps_into_an_integer_tensors_type(dtype):
    def fn(x, wide):
        wrapped = (
            (x == s, x < s, x // s, x % s, x.fmod(s), s // (x | 1), x + s, x & s)
            for s in (-2, 300, 2**32 - 1)
        )
        limited = x.clamp(min=-1), x.masked_fill(x > 9, -1) > 9, x == wide, x // wide, x.maximum(wide)
        return *itertools.chain(*wrapped), *limited, x / -2, x < 2.5

    check(fn, torch.tensor([0, 2, -1, -2, 44, 127, -126, 254]).to(dtype), torch.tensor(-2))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_a_shift_count_out_of_range_shifts_every_bit_out(dtype):
    def fn(x, counts):
        return x << counts, x >> counts, 5 << counts, *(f for s in (-1, 70, 257) for f in (x << s, x >> s))

    check(fn, torch.tensor([[3], [-100]]).to(dtype), torch.tensor([-128, -1, 0, 7, 8, 32, 64]).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.int64, (2.7, -2.7, 2**40 + 1, 2.0**24 + 1)),
        (torch.uint8, (2.7, -1)),
        (torch.bool, (0.5, 0, -2)),
        (torch.float16, (0.3, 65504, -torch.inf)),
        (torch.float8_e4m3fn, (0.3, 440.0, torch.nan)),
        (torch.float8_e5m2, (0.3, 5e4, -torch.inf)),
    ],
)
def test_a_fill_holds_what_its_type_can(dtype, numbers):
    def fn(x, mask):
        fills = [torch.full_like(x, each) for each in numbers]
        chosen = [torch.where(mask, x, each) for each in fills]
        stored = [each.view(torch.uint8) for each in fills + chosen if dtype == torch.float8_e5m2]
        return [*(each.float() for each in fills + chosen), *stored]

    check(fn, torch.ones(4).to(dtype), torch.arange(4) < 2)


def test_a_number_is_rounded_before_a_narrow_tensor_is_divided_by_it_with_a_remainder():
    check(lambda x: (x % 0.1, x.fmod(0.1), 2.7 // x), torch.tensor([1, 0.3, 700], dtype=torch.half))


def test_one_argument_is_written_into_another():
    def fn(x, row, rows):
        return x.select_scatter(row, 0, 1), x.slice_scatter(rows, 0, 2)

    check(fn, torch.randn(4, 8), torch.randn(8), torch.randn(2, 8))


def test_a_join_of_nothing_is_refused():
    with pytest.raises(CompileError, match="all empty"):
        to_epi(lambda x: torch.cat([x, x]), torch.randn(0, 8))


def test_indexing():
    def fn(x, table, rows):
        picked = rows[:, None] % 8
        gathers = table[rows - 3], F.embedding(rows, table), table.index_select(0, rows), x.gather(1, picked)
        return (
            *gathers,
            x[:, rows % 8 - 3],
            x.scatter(1, picked, -1.0),
            x.scatter_add(1, picked, x[:, :1]),
            F.cross_entropy(x, rows % 8),
        )

    torch.manual_seed(0)
    check(fn, torch.randn(6, 8), torch.randn(10, 8), torch.randint(10, (6,)))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.permutations(range(4)), st.lists(st.integers(1, 3), min_size=4, max_size=4))
def test_any_permutation(order, shape):
    check(lambda x: x.permute(order) + 1, torch.arange(float(np.prod(shape))).view(shape))


def test_sizes_are_symbolic_even_where_the_example_has_equal_ones():
    def linear(x, w, b):
        return F.linear(x, w, b).relu()

    module = to_epi(
        linear, *(torch.empty(s, dtype=torch.bfloat16, device="meta") for s in ((8, 8), (8, 8), 8))
    )
    assert signature(module) == (
        "epi.func @linear(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x bf16>) {"
    )
    check(linear, *(torch.randint(-3, 4, s).bfloat16() for s in ((3, 5), (7, 5), (7,))), module=module)


def test_splits_become_conditions_and_one_kernel():
    def fn(x, w):
        gate, up = (x @ w).chunk(2, -1)
        return (gate * up).view(*x.shape[:2], -1, 16).amax(-1)

    module = to_epi(fn, normal(2, 3, 8), normal(8, 64))
    assert "%w: tensor<K x N x bf16>) attributes {exact = [N/32]}" in signature(module)
    assert kernels(module) == ["gemm"]
    check(fn, *(torch.randint(-1, 2, s).bfloat16() for s in ((4, 5, 6), (6, 96))), module=module)


def test_block_scales_follow_symbolic_sizes():
    def fn(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)

    module = to_epi(fn, *scaled_cases("cpu")["blocks"][1])
    assert "%scale_b: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>" in signature(module)
    _, args, _, product = scaled_cases("cpu", m=64, n=384, k=256)["blocks"]
    np.testing.assert_allclose(run(module, *args)[0], product, rtol=1e-4, atol=1e-4)


def test_a_size_that_cannot_stay_symbolic_is_checked_at_each_call():
    module = to_epi(lambda x: x[:, :4] * 2, torch.randn(3, 8))
    assert "tensor<D0 x 8 x f32>" in signature(module)
    with pytest.raises(ValueError, match="needs the shape"):
        run(module, torch.randn(3, 12))


def test_floats_are_host_scalars_and_other_numbers_are_constants():
    def fn(x, alpha, power):
        return x**power * alpha

    module, x = to_epi(fn, torch.randn(4), 0.5, 3), torch.randn(5)
    assert signature(module) == "epi.func @fn(%x: tensor<D0 x f32>, %alpha: f32) {"
    np.testing.assert_allclose(run(module, x, 0.25)[0], fn(x, 0.25, 3), rtol=1e-6)


def test_intermediates_stay_wide_and_written_casts_stay():
    x, w = torch.tensor([[1.0, 2**-9]]).bfloat16(), torch.ones(2, 1).bfloat16()
    for fn, wanted in (
        (lambda x, w: x @ w - 1, 2**-9),
        (lambda x, w: F.hardshrink(x @ w).float() - 1, 2**-9),
        (lambda x, w: (x @ w).float().bfloat16() - 1, 0),
    ):
        assert run(to_epi(fn, x, w), x, w)[0].item() == wanted


def test_cross_entropy_never_stores_the_logits():
    def loss(x, w, target):
        return F.cross_entropy((x @ w.T).float(), target, reduction="none")

    module = to_epi(loss, normal(8, 16), normal(24, 16), torch.zeros(8, dtype=torch.long))
    assert kernels(module) == ["gemm", "rows"]
    lowered = print_ir(scheduled(module))
    assert not any("x N x" in line for line in lowered.splitlines() if "tile.buffer" in line)


def test_ops_have_the_lines_of_the_source():
    def fn(x, w):
        product = x @ w
        return product.tanh()

    ops = list(to_epi(fn, normal(4, 8), normal(8, 8)).walk())
    (matmul,) = (position_of(op.location) for op in ops if isinstance(op, epi.MatmulOp))
    (tanh,) = (position_of(op.location) for op in ops if op.name == "epi.tanh")
    first = fn.__code__.co_firstlineno
    assert (matmul.file, matmul.line, tanh.line) == (__file__, first + 1, first + 2)
    assert tanh.text.strip() == "return product.tanh()"


CAPTURED = torch.randn(8)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.cumsum(0), "cannot compute cumsum"),
        (lambda x: x.double(), "no torch.float64"),
        (lambda x: x + CAPTURED, "not an argument"),
        (lambda x: x.relu_(), "in place"),
        (lambda x: x @ x.T, "TF32"),
        (lambda x: x[:, :0] + 1, "empty slices"),
        (lambda x: x * 2 if x.sum() > 0 else x, "cannot branch on a tensor's values"),
    ],
)
def test_errors_name_the_line(fn, message):
    with pytest.raises(CompileError, match=rf"test_torch_to_epi.py:{fn.__code__.co_firstlineno}:.*{message}"):
        to_epi(fn, torch.randn(4, 8))


def test_tf32_follows_pytorch():
    torch.set_float32_matmul_precision("high")
    try:
        assert 'precision = "tf32"' in print_ir(to_epi(torch.mm, torch.randn(4, 8), torch.randn(8, 4)))
    finally:
        torch.set_float32_matmul_precision("highest")


def _assigned(cache, slot, rows):
    cache = cache.clone()
    cache[slot] = rows
    return cache


SCATTERS = {
    "index_copy": lambda d, i, r: d.index_copy(0, i % 9, r),
    "index_copy along columns": lambda d, i, r: d.T.index_copy(1, i % 9, r.T),
    "index_add": lambda d, i, r: d.index_add(0, i % 3, r, alpha=0.5),
    "index_add to zeros, in place": lambda d, i, r: torch.zeros_like(d).index_add_(0, (i % 2).int(), r),
    "index_add of integers": lambda d, i, r: (d * 9).long().index_add(0, i % 2, (r * 9).long()),
    "assignment": _assigned,
    "assignment of a row": lambda d, i, r: _assigned(d, i, r[0]),
    "assignment of a number": lambda d, i, r: _assigned(d, i, 2.5),
    "assignment along columns": lambda d, i, r: _assigned(d.T, (slice(None), i), r.T),
    "two indices": lambda d, i, r: d.index_put((i, i % 3), r[:, 0]),
    "accumulate": lambda d, i, r: d.index_put((i % 2, i % 3), r[:, 0], accumulate=True),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name):
    check(SCATTERS[name], torch.randn(9, 6), torch.tensor([4, -1, 0, -7]), torch.randn(4, 6))


def test_a_scatter_is_a_store_of_the_gemm_and_may_be_in_place():
    def layer(x, w, cache, slot):
        return cache.index_copy(0, slot, (x @ w.T).view(x.shape[0], -1, 8))

    module = to_epi(layer, normal(5, 16), normal(24, 16), normal(7, 3, 8), torch.arange(5))
    assert kernels(module) == ["gemm"]
    assert scheduled(module).attr("in_place") == ((0, 2),)


def test_a_mask_is_no_index():
    with pytest.raises(CompileError, match="only along adjacent axes, with tensors of int32 or int64"):
        to_epi(lambda x, y: x.index_put((x > 0,), y), torch.randn(4), torch.tensor(1.0))
