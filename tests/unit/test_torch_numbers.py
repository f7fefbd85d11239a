"""Overflow guards and tails, against eager PyTorch, through each way into the frontend."""

import pytest
import torch
import torch.nn.functional as F
from fgc.compiler import interpret, print_ir
from fgc.frontends.torch import private, report, to_epi
from fgc.frontends.torch.ops import to_numpy
from torch_checks import fused, run_as_it_is
from torch_numbers import (
    GUARDS,
    assert_same,
    check_tails,
    exact,
    overflowing,
    through_backend,
    through_flex_gemm,
)

INTERPRETER = {"interpreter": True}
INDUCTOR = private.generate


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.compiler.reset()
    report(clear=True)
    monkeypatch.setattr(private, "generate", run_as_it_is)


def run(fn, *args):
    """`to_epi`'s results, as tensors of the types that eager gives."""
    given = (to_numpy(each) if isinstance(each, torch.Tensor) else each for each in args)
    return torch.tensor(interpret(to_epi(fn, *args), *given).astype("float32")).to(fn(*args).dtype)


def eager(epilogue, x, w):
    return epilogue((x.float() @ w.float()).to(x.dtype))


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_sees_what_overflows(name):
    for dtype in (torch.float16, torch.bfloat16):
        x, w = overflowing(dtype)
        assert_same(run(lambda x, w: GUARDS[name](x @ w), x, w), eager(GUARDS[name], x, w))


@pytest.mark.parametrize("through", [through_backend, through_flex_gemm])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("nan_to_num", torch.float16),
        ("nan_to_num later", torch.bfloat16),
        ("t5", torch.float16),
        ("activation", torch.float16),
        ("unequal to itself", torch.float16),
    ],
)
def test_guards_under_dynamo(through, name, dtype):
    x, w = overflowing(dtype)
    assert_same(through(GUARDS[name], INTERPRETER)(x, w), eager(GUARDS[name], x, w))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this Inductor drops such casts from its CPU code")
def test_a_guard_that_is_left_to_inductor(monkeypatch):
    monkeypatch.setattr(private, "generate", INDUCTOR)
    x, w = overflowing(torch.float16)
    got = torch.compile(lambda x, w: GUARDS["doubled"](x @ w), backend="fgc")(x, w)
    assert_same(got, eager(GUARDS["doubled"], x, w))
    assert not fused("inference")


def test_a_guard_sees_the_overflow_of_an_earlier_gemm():
    def fn(x, w):
        return ((x @ w * 2**-10) @ w.T).isfinite()

    x, w = overflowing(torch.float16)
    assert_same(torch.compile(fn, backend="fgc", options=INTERPRETER | {"any_size": True})(x, w), fn(x, w))
    assert len(fused("inference")) == 2


def test_a_limit_that_is_passed_in_may_be_a_guard():
    def fn(x, w, limit):
        return (x @ w / 2).abs().float() > limit

    for limit in (6e4, torch.tensor(6e4)):
        args = *overflowing(torch.float16), limit
        assert fn(*args).any()
        assert_same(run(fn, *args), fn(*args))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_guard_sees_what_overflows_in_fp8(dtype):
    def fn(x):
        return x.to(dtype).float().nan_to_num(1, 2, 3)

    x = torch.tensor([464, 465, -465, 61439, 61440, -1e6, torch.inf])
    assert_same(run(fn, x), fn(x))


class _Scrubbed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient / 4).nan_to_num(0, 0, 0)


def test_a_guard_on_a_gradient():
    def fn(h, w):
        return _Scrubbed.apply(h) @ w.T

    given, w = overflowing(torch.float16)
    h = torch.zeros(16, 32, dtype=torch.float16, requires_grad=True)
    compiled = torch.compile(fn, backend="fgc", options=INTERPRETER | {"any_size": True})
    assert_same(*(torch.autograd.grad(each(h, w), h, given) for each in (compiled, fn)))
    assert fused("backward")


@pytest.mark.parametrize("through", [through_backend, through_flex_gemm])
@pytest.mark.parametrize("reduce", [torch.clone, torch.sum], ids=["kept", "again"])
def test_what_a_guard_replaces_has_no_gradient(through, reduce):
    def epilogue(h):
        return reduce((h * 0.25).nan_to_num(0, 0, 0).float())

    x, w = overflowing(torch.float16)
    results = through(epilogue, INTERPRETER)(x.requires_grad_(), w), epilogue(x @ w)
    assert_same(*(torch.autograd.grad(each.sum(), x) for each in results))


def test_ordinary_limits_round_nothing():
    def fn(x, w):
        h = x @ w
        return torch.where(h > 0, h.clamp(-7, 7), F.hardswish(h)).maximum(h / 2)

    assert print_ir(to_epi(fn, *overflowing(torch.float16))).count("to = f16") == 1


@pytest.mark.parametrize("through", [through_backend, through_flex_gemm])
def test_tails(through):
    check_tails(lambda epilogue: through(epilogue, INTERPRETER), "cpu")


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_tail_of_a_fused_gradient_of_gelu(approximate):
    def fn(h, w):
        return F.gelu(h, approximate=approximate) @ w

    h, w = (-torch.arange(16, 80) / 8).repeat(8, 1).bfloat16().requires_grad_(), torch.ones(64, 8).bfloat16()
    torch.compile(fn, backend="fgc", options=INTERPRETER | {"any_size": True})(h, w).sum().backward()
    x = h.detach().double().requires_grad_()
    (8 * exact("gelu" if approximate == "none" else "tanh gelu", x)).sum().backward()
    torch.testing.assert_close(h.grad.double(), x.grad, rtol=2**-7, atol=0)
