"""`flex_gemm` on later calls, whose numbers, sizes or captures differ from the first call's."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fgc.frontends.torch import flex_gemm, ops
from torch_checks import assert_close, error, normal

INTERPRETER = {"interpreter": True}


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that ran, in order."""
    torch.compiler.reset()
    torch.manual_seed(0)
    ran, call = [], ops.FusedProgram.__call__
    monkeypatch.setattr(
        ops.FusedProgram, "__call__", lambda self, *args: ran.append(self) or call(self, *args)
    )
    return ran


def flex(epilogue, a, b):
    return flex_gemm(torch.mm, (a, b), epilogue, kernel_options=INTERPRETER)


def check(epilogue, calls, backend=None, gradients=False):
    """`calls` has the M of each call, and what else the epilogue takes."""

    def ours(a, b, value):
        return flex(lambda acc: epilogue(acc, value), a, b)

    call = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    for m, value in calls:
        a, b = normal(m, 16).requires_grad_(gradients), normal(16, 128, scale=0.25)
        got, wanted = call(a, b, value), epilogue(a.float() @ b.float(), value)
        assert_close(got, wanted)
        if gradients:
            given = normal(*got.shape)
            found = (torch.autograd.grad(each, a, given.to(each.dtype))[0] for each in (got, wanted))
            assert error(*found) < 2**-5


def _smoothed(acc, share):
    return F.cross_entropy(acc.float(), torch.arange(len(acc)), label_smoothing=share)


NUMBERS = {
    "rms_norm": (lambda acc, eps: F.rms_norm(acc, (128,), eps=eps), (1e-6, 0.5, 2.0)),
    "layer_norm": (lambda acc, eps: F.layer_norm(acc, (128,), eps=eps), (1e-6, 0.5, 2.0)),
    "label_smoothing": (_smoothed, (0.1, 0.5, 0.0)),
    "float power": (lambda acc, s: (acc.abs() + 1) ** s, (1.5, 0.5, 0.0)),
    "integer power": (lambda acc, s: acc**s, (2, 3, 4)),
    "base": (lambda acc, s: s**acc, (2.0, 1.5, 0.5)),
    "view": (lambda acc, g: acc.view(len(acc), -1, g).mean(-1), (4, 8, 32)),
    "split": (lambda acc, g: torch.mul(*acc.split(g, 1)[:2]), (64, 32, 7)),
    "step": (lambda acc, g: acc[:, ::g] * 2, (2, 4, 3)),
    "pad": (lambda acc, g: F.pad(acc, (g, 1)), (2, 5, -3)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_another_number(name):
    epilogue, values = NUMBERS[name]
    check(epilogue, [(8, each) for each in values], gradients="power" in name or name == "base")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["rms_norm", "view"])
def test_another_number_under_torch_compile(name, backend):
    epilogue, values = NUMBERS[name]
    check(epilogue, [(8, each) for each in values], backend)


def test_a_factor_stays_variable_under_torch_compile(programs):
    check(lambda acc, s: (acc * s).tanh(), [(8, 0.1 * step) for step in range(1, 12)], "aot_eager", True)
    assert len(set(programs)) == 2


def test_a_number_that_two_epilogues_and_the_caller_share():
    def fn(a, b, s):
        first = flex(lambda acc: F.rms_norm(acc, (24,), eps=s), a, b)
        return first * s + flex(lambda acc: acc * s, a, b)

    a, b, call = normal(8, 16), normal(16, 24), torch.compile(fn, backend="aot_eager", fullgraph=True)
    for s in (0.5, 2.0, 30.0):
        product = a.float() @ b.float()
        assert_close(call(a, b, s), (F.rms_norm(product, (24,), eps=s) + product) * s, 2**-5)


def test_only_the_number_that_must_be_is_fixed(programs):
    calls = [(8, (4, 1.0)), (9, (8, 2.0)), (10, (8, 3.0)), (11, (8, 4.0))]
    check(lambda acc, given: acc.view(len(acc), -1, given[0]).sum(-1) * given[1], calls)
    assert len(set(programs)) == 2 and "epi.gather" not in programs[-1].text


def test_there_is_no_limit_to_the_values():
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        check(NUMBERS["view"][0], [(8, 2), (8, 4), (8, 8)])


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, t: acc.log_softmax(1).gather(1, t[:, None]),
        lambda acc, t: acc.scatter_add(1, t[:, None], t[:, None].to(acc.dtype)),
        lambda acc, t: acc[-1] + acc[:4],
        lambda acc, t: F.pad(acc.flip(0), (0, 0, 0, -len(acc) % 16)),
    ],
    ids=["gather", "scatter", "rows", "pad"],
)
def test_another_m(epilogue, programs):
    check(epilogue, [(m, torch.randint(128, (m,))) for m in (8, 12, 100)])
    assert len(set(programs)) == 2


def test_two_modules_that_differ_in_a_number():
    a, b = normal(8, 16), normal(16, 32, scale=0.25)
    for eps in (1e-6, 0.5, 1e-6, 2.0):
        got = flex(torch.nn.RMSNorm(32, eps, dtype=torch.bfloat16), a, b)
        assert_close(got, F.rms_norm(a.float() @ b.float(), (32,), eps=eps))


def test_a_module_that_is_unfrozen_gets_gradients():
    a, b, norm = normal(8, 16), normal(16, 32), torch.nn.LayerNorm(32, dtype=torch.bfloat16)
    for is_trained in (False, False, True):
        assert flex(norm.requires_grad_(is_trained), a, b).requires_grad == is_trained


class _Scaled:
    def __init__(self, s):
        self.s = s

    def __call__(self, acc):
        return acc * self.s


def _with_helper(s):
    def helper(acc, s=s):
        return acc * s

    return lambda acc: helper(acc)


def _with_global(s):
    _GLOBALS["s"] = s
    return lambda acc: acc * _GLOBALS["s"]


def _with_rebound_default(s):
    _rebound.__defaults__ = (s,)
    return _rebound


def _rebound(acc, s=None):
    return acc * s


def _with_hook(s):
    _HOOKED.register_forward_hook(lambda module, args, result: args[0] * s)
    return _HOOKED


_GLOBALS, _HOOKED = {}, torch.nn.Identity()
CARRIERS = {
    "default": lambda s: lambda acc, s=s: acc * s,
    "keyword default": lambda s: lambda acc, *, s=s: acc * s,
    "tuple default": lambda s: lambda acc, s=(s,): acc * s[0],
    "tensor default": lambda s: lambda acc, s=torch.tensor([s]): acc * s,  # noqa: B008
    "numpy": lambda s: functools.partial(_rebound, s=np.float64(s)),
    "partial": lambda s: functools.partial(_rebound, s=s),
    "method": lambda s: _Scaled(s).__call__,
    "object": _Scaled,
    "helper": _with_helper,
    "global": _with_global,
    "rebound default": _with_rebound_default,
    "hook": _with_hook,
}


@pytest.mark.parametrize("name", CARRIERS)
def test_each_way_to_carry_a_number(name):
    a, b = normal(8, 16), normal(16, 24)
    for s in (2.0, 3.0, 5.0):
        assert_close(flex(CARRIERS[name](s), a, b), a.float() @ b.float() * s)


def test_a_default_under_torch_compile():
    a, b, call = normal(8, 16), normal(16, 24), torch.compile(flex, backend="aot_eager", fullgraph=True)
    for s in (2.0, 3.0):
        assert_close(call(CARRIERS["default"](s), a, b), a.float() @ b.float() * s)
