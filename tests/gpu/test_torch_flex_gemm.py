"""`flex_gemm` and the custom op on a GPU."""

import pytest
from harness import DEVICE, TARGET, compile, default_backend_only, hopper_only, torch

pytest.importorskip("transformers")

import lm_loss
from fgc.frontends.torch import flex_gemm, ops, to_epi
from torch_checks import (
    MICROSCALED,
    WHOLE_CONFIG,
    assert_close,
    check_flex,
    check_left_over_gradients,
    check_scaled,
    flex_cases,
    microscaled_case,
    normal,
    scaled_cases,
)

SIZES = {"m": 208, "n": 320, "k": 136}
OPTIONS = {}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(ops, "compile", compile)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(compile_threads=1):  # xdist's workers already fill the cores
        yield


@pytest.mark.parametrize("name", flex_cases("cpu"))
def test_results_and_gradients(name):
    check_flex(flex_cases(DEVICE, **SIZES)[name], OPTIONS)


@hopper_only
@default_backend_only
def test_under_torch_compile_with_a_pinned_schedule():
    options = {"backend": "QUACK", "fast_math": True, "config": WHOLE_CONFIG}
    case = flex_cases(DEVICE, **SIZES)["captures"]
    check_flex(case, OPTIONS | options, lambda fn: torch.compile(fn, fullgraph=True))


@pytest.mark.skipif(not TARGET.fp8, reason="the architecture has no fp8")
@pytest.mark.parametrize("name", ["rows", "recipe blocks", "grouped", "grouped scales together"])
def test_scaled_products(name):
    check_scaled(scaled_cases(DEVICE)[name], OPTIONS)


@default_backend_only
@pytest.mark.parametrize("name", MICROSCALED)
def test_microscaled_products(name):
    for rows in (144, 300):
        check_scaled(microscaled_case(name, DEVICE, rows), OPTIONS)


@default_backend_only
@pytest.mark.parametrize("cuts_k", [False, True], ids=["rows", "k"])
def test_what_is_in_no_group_has_no_gradient(cuts_k):
    check_left_over_gradients(DEVICE, OPTIONS, cuts_k, torch.tanh)


@pytest.mark.parametrize("wrap", [lambda fn: fn, torch.compile], ids=["eager", "compiled"])
def test_numbers_that_change_between_calls(wrap):
    """A default, a float that the kernel takes, and a scalar that lies on the CPU."""
    a, b = normal(208, 136, device=DEVICE), normal(136, 320, device=DEVICE)
    call = wrap(lambda epilogue: flex_gemm(torch.mm, (a, b), epilogue, kernel_options=OPTIONS))
    for scale in (0.5, 2.0, 3.0):
        shift = torch.tensor(scale + 1)
        got = call(lambda acc, scale=scale, shift=shift: acc * scale + shift)
        assert_close(got, a.float() @ b.float() * scale + shift)


def test_opcheck(monkeypatch):
    calls, call = [], ops.FusedProgram.__call__
    monkeypatch.setattr(ops.FusedProgram, "__call__", lambda *args: calls.append(args) or call(*args))
    a, b = normal(208, 136, device=DEVICE), normal(136, 320, device=DEVICE)
    flex_gemm(torch.mm, (a, b), lambda acc: (acc.relu(), acc.float().amax(1)), kernel_options=OPTIONS)
    program, tensors, _ = calls[0]
    assert set(torch.library.opcheck(ops.run, (program.encoded, tensors, [], [])).values()) == {"SUCCESS"}


def test_a_module_from_to_epi_serves_other_sizes():
    def layer(x, w, alpha):
        return (torch.nn.functional.linear(x, w) * alpha).tanh()

    kernel = compile(to_epi(layer, normal(2, 3, 8), normal(16, 8), 1.0))
    x, w = normal(3, 100, 136, device=DEVICE), normal(320, 136, device=DEVICE)
    assert_close(kernel(x, w, 0.125), layer(x.float(), w.float(), 0.125))


def test_the_example_loss_stores_no_logits():
    tokens, vocabulary = 2048, 32000
    hidden = normal(tokens, 256, device=DEVICE).requires_grad_()
    weight = normal(vocabulary, 256, device=DEVICE, scale=1 / 16).requires_grad_()
    args = hidden, weight, torch.randint(vocabulary, (tokens,), device=DEVICE)
    fused, eager = (lm_loss.measure(each, *args) for each in (lm_loss.fused_loss, lm_loss.eager_loss))
    logits = tokens * vocabulary * 2 / 1e6
    assert fused[0] == pytest.approx(eager[0], rel=1e-3)
    assert fused[1] < logits / 10 and fused[2] < eager[2] / 2
