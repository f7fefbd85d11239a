"""The PyTorch frontend's tails and overflow guards on a GPU, with default options."""

import pytest
from harness import DEVICE, compile, default_backend_only, hopper_only, torch

pytest.importorskip("transformers")

from fgc.frontends.torch import ops, report
from torch_checks import fused, normal
from torch_numbers import GUARDS, assert_same, check_tails, overflowing, through_backend, through_flex_gemm

OPTIONS = {}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(ops, "compile", compile)
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)
    with torch._inductor.config.patch(compile_threads=1):  # xdist's workers already fill the cores
        yield


@hopper_only
def test_the_log_of_a_sigmoid_has_no_infinities():
    x, w = normal(1024, 256, device=DEVICE), normal(1024, 256, device=DEVICE, scale=5 / 16)
    logits = x.double() @ w.double().T
    got = through_backend(lambda h: torch.log(torch.sigmoid(h)), OPTIONS)(x, w.T)
    assert "epi.log" in fused("inference")[0].program and logits.min() < -16
    assert got.isfinite().all()
    torch.testing.assert_close(got.double(), logits.sigmoid().log(), rtol=2**-7, atol=2**-19)


@hopper_only
def test_tails_through_the_backend():
    """The points include `sigmoid(-16)`."""
    check_tails(lambda epilogue: through_backend(epilogue, OPTIONS), DEVICE, ("sigmoid", "gelu", "tanh gelu"))
    assert "epi.erfc" in fused("inference")[0].program


@default_backend_only
@pytest.mark.parametrize(
    "through", [pytest.param(through_backend, marks=hopper_only), through_flex_gemm], ids=["backend", "flex"]
)
def test_guards_see_what_overflows_in_f16(through):
    def epilogue(h):
        return tuple(GUARDS[name](h) for name in ("nan_to_num later", "any isinf", "t5", "doubled"))

    x, w = overflowing(torch.float16, DEVICE)
    assert_same(through(epilogue, OPTIONS)(x, w), epilogue((x.double() @ w.double()).half()))


def test_a_guard_that_is_left_to_inductor():
    x, w = overflowing(torch.float16, DEVICE)
    got = torch.compile(lambda x, w: GUARDS["doubled"](x @ w), backend="fgc")(x, w)
    assert_same(got, GUARDS["doubled"](x @ w))
    assert not fused("inference")
