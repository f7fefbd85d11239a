"""`flex_gemm`, with its programs run by the interpreter."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from fgc.compiler import CompileError
from fgc.frontends.torch import flex_gemm, ops, report
from torch.utils.checkpoint import checkpoint
from torch_checks import (
    MICROSCALED,
    WHOLE_CONFIG,
    assert_close,
    check_flex,
    check_left_over_gradients,
    check_scaled,
    error,
    flex_cases,
    microscaled_case,
    normal,
    scaled_cases,
)

INTERPRETER = {"interpreter": True}
CASES, SCALED = flex_cases("cpu"), scaled_cases("cpu")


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


def flex(epilogue, a, b, **options):
    return flex_gemm(torch.mm, (a, b), epilogue, kernel_options=INTERPRETER | options)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, programs):
    check_flex(CASES[name], INTERPRETER)
    assert len(programs) == 1 + (name == "loss")


@pytest.mark.parametrize("name", ["captures", "tuple", "loss", "grouped"])
def test_under_torch_compile(name, programs):
    check_flex(CASES[name], INTERPRETER, lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True))
    assert len(programs) == 1 + (name == "loss")


def test_under_inductor_with_dynamic_shapes(programs):
    options = INTERPRETER | {"config": {"tile_m": 128}}

    @torch.compile(fullgraph=True, dynamic=True)
    def layer(x, w):
        return flex_gemm(torch.mm, (x, w.T), lambda acc: acc.relu() / acc.shape[0], kernel_options=options)

    w = normal(24, 16)
    for m in (5, 9):
        x = normal(m, 16)
        assert_close(layer(x, w), (x.float() @ w.float().T).relu() / m)
    assert len(programs) == 2 and programs[0] is programs[1]


@pytest.mark.parametrize("name", SCALED)
def test_scaled_products(name):
    check_scaled(SCALED[name], INTERPRETER)


@pytest.mark.parametrize("shaped", [torch.flatten, torch.clone], ids=["vectors", "matrices"])
@pytest.mark.parametrize("name", MICROSCALED)
def test_microscaled_products_as_their_sizes_change(name, shaped, programs):
    for sizes in ((144, 272, 160), (300, 272, 160), (520, 400, 288), (272, 528, 416)):
        check_scaled(microscaled_case(name, "cpu", *sizes, shaped), INTERPRETER)
    assert programs[-1] is programs[-2]


@pytest.mark.parametrize("case", [SCALED["rows"], microscaled_case("nvfp4", "cpu")], ids=["rows", "nvfp4"])
def test_a_scaled_product_gives_gradients_to_what_is_captured(case):
    op, args, keywords, product = case
    gain = normal(product.shape[1]).requires_grad_()
    flex_gemm(
        op, args, lambda acc: acc * gain, gemm_kwargs=keywords, kernel_options=INTERPRETER
    ).sum().backward()
    assert_close(gain.grad, product.sum(0), 2**-5)


def test_groups_of_k():
    a, b, ends = normal(16, 48), normal(48, 24), torch.tensor([16, 48], dtype=torch.int32)
    got = flex_gemm(F.grouped_mm, (a, b), torch.tanh, gemm_kwargs={"offs": ends}, kernel_options=INTERPRETER)
    parts = [a[:, each].float() @ b[each].float() for each in (slice(16), slice(16, 48))]
    assert_close(got, torch.stack(parts).tanh())


@pytest.mark.parametrize("cuts_k", [False, True], ids=["rows", "k"])
@pytest.mark.parametrize(
    "epilogue", [torch.tanh, lambda acc: acc.float().tanh().sum()], ids=["kept", "again"]
)
def test_what_is_in_no_group_has_no_gradient(cuts_k, epilogue):
    check_left_over_gradients("cpu", INTERPRETER, cuts_k, epilogue)


def test_what_is_in_no_group_has_no_gradient_under_torch_compile():
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    check_left_over_gradients("cpu", INTERPRETER, False, torch.tanh, wrap)


def test_a_flip_of_pairs_stays_in_the_kernel(programs):
    flex(lambda acc: acc.view(8, -1, 2).flip(-1).flatten(1) * acc, normal(8, 16), normal(16, 32))
    assert "epi.concat" in programs[0].text and "epi.gather" not in programs[0].text


def test_beta_zero_never_reads_the_addend(programs):
    a, b, addend = normal(8, 16), normal(16, 24), torch.full((8, 24), torch.nan, dtype=torch.bfloat16)
    got = flex_gemm(
        torch.addmm, (addend, a, b), torch.relu, gemm_kwargs={"beta": 0}, kernel_options=INTERPRETER
    )
    assert_close(got, (a.float() @ b.float()).relu())
    assert "%t2" not in programs[0].text


def test_a_loss_keeps_no_logits_for_the_backward_pass():
    x, w, target = normal(64, 16).requires_grad_(), normal(512, 16).requires_grad_(), torch.arange(64)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.numel()) or each, lambda each: each
    ):
        loss = flex(lambda acc: F.cross_entropy(acc.float(), target), x, w.T)
    assert max(kept) == w.numel()
    assert_close(loss, F.cross_entropy(x.float() @ w.float().T, target), 1e-5)


def test_inside_activation_checkpointing():
    a, b = normal(8, 16).requires_grad_(), normal(16, 24)
    got = checkpoint(lambda a: flex(torch.tanh, a, b), a, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), a)[0] for each in (got, (a @ b).tanh())), 2**-4)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: acc.amax(1),
        lambda acc: (acc.float() * 1.1).max(),
        lambda acc: acc.float().view(8, -1, 4).amax(-1),
        lambda acc: acc / (acc.float() * 1.1).abs().amax(1, keepdim=True),
    ],
)
def test_the_gradient_of_a_maximum_finds_it(epilogue):
    a, b = normal(8, 16).requires_grad_(), normal(16, 24)
    got, wanted = flex(epilogue, a, b), epilogue(a.float() @ b.float())
    assert error(*(torch.autograd.grad(each.sum(), a)[0] for each in (got, wanted))) < 2**-5


def test_no_rows_and_inference_mode():
    b = normal(16, 24).requires_grad_()
    flex(torch.relu, normal(0, 16), b).sum().backward()
    assert not b.grad.any()
    with torch.inference_mode():
        a = normal(1, 16)
        assert_close(flex(torch.relu, a, b), (a.float() @ b.float()).relu())


def test_each_call_sees_its_own_captures_and_few_programs_serve_all(programs):
    w = normal(16, 24)
    for step in range(12):
        x, bias, slope = normal(4 + step, 16), normal(24), 0.5 + step
        got = flex(lambda acc: acc * slope + bias, x, w)  # noqa: B023
        assert_close(got, x.float() @ w.float() * slope + bias)
    assert len(set(programs)) == 2


def test_a_module_as_the_epilogue_gets_gradients():
    norm, a, b = torch.nn.LayerNorm(32, dtype=torch.bfloat16), normal(8, 16), normal(16, 32)
    flex(norm, a, b).sum().backward()
    wanted = F.layer_norm(a.float() @ b.float(), (32,)).sum(0)
    assert_close(norm.weight.grad, wanted, 2**-4)


def test_a_custom_backward_is_kept():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    a, b = normal(8, 16).requires_grad_(), normal(16, 24)
    flex(lambda acc: StraightThrough.apply(acc), a, b).sum().backward()
    assert_close(a.grad, 2 * b.float().sum(1).expand(8, 16))


def test_a_second_product_shares_the_kernel(programs):
    x, gate, up = normal(8, 16), normal(16, 32), normal(16, 32)
    got = flex(lambda acc: F.silu(acc) * (x @ up), x, gate)
    assert_close(got, F.silu(x.float() @ gate.float()) * (x.float() @ up.float()))
    assert [each.text.count("epi.matmul") for each in programs] == [2]


def test_random_numbers_are_the_same_in_both_passes():
    a, b = torch.eye(64, dtype=torch.bfloat16).requires_grad_(), torch.eye(64, dtype=torch.bfloat16)
    total = flex(lambda acc: (acc.float() * torch.rand(64, 64)).sum(), a, b)
    total.backward()
    assert_close(a.grad.float().trace(), total)


def test_autocast_gives_the_product_its_type():
    a, b = torch.randn(8, 16, requires_grad=True), torch.randn(16, 24)
    with torch.autocast("cpu"):
        got, wanted = flex(torch.relu, a, b), (a @ b).relu()
    assert got.dtype == torch.bfloat16
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(each.sum(), a)[0] for each in (got, wanted)))


def test_options_reach_the_compiler(programs):
    config = {"tile_m": 128, "tile_n": 128, "cluster_m": 2, "cluster_n": 1, "pingpong": True}
    flex(
        torch.relu,
        normal(512, 16),
        normal(16, 256),
        backend="QUACK",
        fast_math=True,
        config=config | {"is_dynamic_persistent": False},
    )
    assert programs[0].options == ops.Options(True, False, config | {"dynamic": False}, True)
    for name in ("tuned", "autotune"):
        flex(torch.relu, normal(8, 16), normal(16, 24), **{name: True})
        assert programs[-1].options.tune


def test_a_whole_config_of_pytorchs(programs):
    flex(torch.relu, normal(512, 16), normal(16, 256), config=WHOLE_CONFIG)
    tiling = {"tile_m": 128, "tile_n": 192, "pingpong": True, "cluster_m": 2, "cluster_n": 1, "split_k": 1}
    assert programs[0].options.schedule == tiling | {"swap": False, "dynamic": True, "raster_swizzle": 8}
    flex(torch.relu, normal(512, 16), normal(16, 256), config=WHOLE_CONFIG | {"device_capacity": 10})
    assert programs[1].options.schedule == tiling | {"swap": False}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"fast": True}, ValueError, "no kernel option 'fast'"),
        ({"fast_math": 1}, TypeError, "fast_math needs True or False"),
        ({"config": 128}, TypeError, "config needs a dict"),
        ({"config": {"cluster_k": 2}}, ValueError, "only 1 for cluster_k"),
        ({"config": {"tile_q": 1}}, CompileError, "tile_q"),
        ({"config": {"tile_m": 100}}, CompileError, "tile_m"),
        ({"interpreter": False}, CompileError, "need a GPU, and the tensors are on cpu"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        flex(torch.relu, normal(8, 16), normal(16, 24), **options)


def test_what_cannot_be_fused_is_an_error_at_its_line():
    def epilogue(acc):
        doubled = acc * 2
        return doubled.cumsum(1)

    with pytest.raises(CompileError, match=r"test_torch_flex.py:\d+:9: .* cumsum.*\n +return doubled.cumsum"):
        flex(epilogue, normal(8, 16), normal(16, 24))
    with pytest.raises(CompileError, match="set_float32_matmul_precision"):
        flex(torch.relu, torch.randn(8, 16), torch.randn(16, 24))
    with pytest.raises(CompileError, match="depends on a matmul"):
        flex_gemm(torch.add, (normal(8), normal(8)), torch.relu, kernel_options=INTERPRETER)
    total = normal(8, 24)
    with pytest.raises(CompileError, match="in place"):
        flex(lambda acc: total.add_(acc) * 2, normal(8, 16), normal(16, 24))


def test_what_does_not_follow_from_the_product_may_be_anything():
    a, b, steps = normal(8, 16), normal(16, 24), normal(24)
    assert_close(flex(lambda acc: acc + steps.cumsum(0), a, b), a.float() @ b.float() + steps.cumsum(0))


def test_the_report_has_its_kernels():
    report(clear=True)
    a, b, target = normal(48, 32).requires_grad_(), normal(32, 64), torch.arange(48)
    flex(lambda acc: F.cross_entropy(acc.float(), target), a, b)
    backward, forward = report(clear=True)
    assert (forward.graph, backward.graph) == ("flex_gemm", "flex_gemm's backward")
    assert forward.shape == (48, 64, 32) and "logsumexp" in forward.reason and "epi.matmul" in forward.program


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return flex(lambda acc: (acc + self.bias).relu(), x, self.weight.T)

    layer, x, stored = Layer(32, 64, dtype=torch.bfloat16), normal(48, 32), io.BytesIO()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict), stored)
    assert torch.equal(torch.export.load(io.BytesIO(stored.getvalue())).module()(x[:9]), layer(x[:9]))


def test_the_op_takes_what_aotinductor_passes_for_no_integers(programs):
    x, w = normal(8, 16), normal(16, 32)
    wanted = flex(torch.relu, x, w)
    assert torch.equal(ops.run.implementation(programs[0].encoded, [x, w], None, [])[0], wanted)
