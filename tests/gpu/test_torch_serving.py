"""The backend's timings, dynamic sizes and padded operands, and exported programs, on a GPU."""

import pytest
from harness import DEVICE, hopper_only, torch

pytest.importorskip("transformers")

import torch.nn.functional as F
import torch.utils.cpp_extension
from fgc.compiler.driver import build
from fgc.frontends.torch import flex_gemm, ops, profit, report, timing
from torch_checks import assert_close, error, fused, normal


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "fgc"))
    ops.program.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)
    with torch._inductor.config.patch(compile_threads=1):  # xdist's workers already fill the cores
        yield
    ops.program.cache_clear()


def new(*shape, scale=1.0):
    return normal(*shape, device=DEVICE, scale=scale)


def gelu_layer(x, w):
    return F.gelu(F.linear(x, w))


def test_the_timer_counts_the_gpu_and_not_the_host():
    small, large = new(64), new(1 << 27)
    quick, slow = timing.microseconds([small.neg_, large.neg_], small.device)
    assert 0 < quick < slow / 4


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_doubtful_fusion_is_timed_once_and_disturbs_nothing(mode, tmp_path):
    x, w = new(16, 2048), new(4096, 2048, scale=2048**-0.5)
    wanted, state, reports = gelu_layer(x.float(), w.float()), torch.cuda.get_rng_state(), []
    for _ in range(2):
        torch.compiler.reset()
        call = torch.compile(gelu_layer, backend="fgc", mode=mode)
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(call(x, w), wanted)
        reports.append(report(clear=True))
    assert " took " in reports[0][0].reason and reports[0] == reports[1], reports
    assert list((tmp_path / "fgc" / "verdicts").iterdir()) and torch.equal(torch.cuda.get_rng_state(), state)


def test_no_length_waits_for_a_build(monkeypatch):
    x, w = new(200, 768), new(3072, 768, scale=768**-0.5)
    torch._dynamo.mark_dynamic(x, 0)
    call = torch.compile(gelu_layer, backend="fgc", options={"any_size": True})
    call(x, w)
    monkeypatch.setattr(build, "build_library", lambda plan: pytest.fail("a call had to build"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (8192, 40, 2, 777):
            x = new(rows, 768)
            assert_close(call(x, w), gelu_layer(x.float(), w.float()))
    assert fused("inference")


@hopper_only
def test_an_unaligned_head():
    def loss(x, w):
        return F.linear(x, w).float().logsumexp(-1).sum()

    args = [new(2048, 256).requires_grad_(), new(10001, 256, scale=1 / 16).requires_grad_()]
    exact = [each.detach().float().requires_grad_() for each in args]
    call = torch.compile(loss, backend="fgc", options={"timing": False, "shape_padding": False})
    assert (
        max(map(error, torch.autograd.grad(call(*args), args), torch.autograd.grad(loss(*exact), exact)))
        < 2**-6
    )
    assert len(fused("backward")) == 2, report()


@hopper_only
def test_dropout_drawn_in_the_kernel(monkeypatch):
    monkeypatch.setattr(
        timing, "microseconds", lambda calls, device: [each() and 1.0 + i for i, each in enumerate(calls)]
    )
    monkeypatch.setattr(profit, "_RANDOM_SLOTS", 1)
    x, w = new(4096, 1024), new(1024, 1024, scale=1 / 32).requires_grad_()
    call = torch.compile(lambda: F.dropout((x @ w).sigmoid(), 0.25), backend="fgc")
    got, again = call(), call()
    kept = got != 0
    wanted = (x.float() @ w.float()).sigmoid() * kept / 0.75
    assert "epi.random" in fused("forward")[0].program
    assert (
        abs(kept.float().mean() - 0.75) < 0.005 and abs((kept == (again != 0)).float().mean() - 0.625) < 0.005
    )
    assert_close(got, wanted)
    assert error(*(torch.autograd.grad(each.sum(), w)[0] for each in (got, wanted))) < 2**-6


class Layer(torch.nn.Linear):
    def forward(self, x):
        return flex_gemm(torch.mm, (x, self.weight.T), lambda acc: (acc + self.bias).relu() * 1.5) + 1


def test_aotinductor(tmp_path):
    if not torch.utils.cpp_extension.CUDA_HOME:
        pytest.skip("AOTInductor needs the CUDA toolkit's headers")
    layer, x = Layer(256, 512, device=DEVICE, dtype=torch.bfloat16), new(300, 256)
    with torch.no_grad():
        program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
        assert_close(torch._inductor.aoti_load_package(package)(x[:77]), layer(x[:77]))
