"""The `torch.compile` backend, with its programs run by the interpreter.

Inductor is slow to build for the CPU, so most tests run the rest of each graph as it stands.
"""

import argparse
import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import lm_loss
import mock_cuda
import model_steps
import pytest
import torch
import torch.nn.functional as F
from fgc.compiler import parse
from fgc.compiler.driver.lowering import lower, scheduled
from fgc.dialects import tile
from fgc.frontends.torch import choosing, dynamo, flex_gemm, ops, private, profit, report
from fgc.runtime import Kernel, frameworks
from functorch.compile import make_boxed_func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch_checks import assert_close, check_model, error, fused, gated, normal, run_as_it_is, scaled_cases

OPTIONS = {"interpreter": True, "any_size": True}
INDUCTOR = private.generate


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Each run of a program: the program, its tensors and its numbers."""
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)
    monkeypatch.setattr(private, "generate", run_as_it_is)
    ran, call = [], ops.FusedProgram.__call__
    monkeypatch.setattr(ops.FusedProgram, "__call__", lambda *args: ran.append(args) or call(*args))
    return ran


def compiled(fn, options=OPTIONS, **keywords):
    return torch.compile(fn, backend="fgc", options=options, fullgraph=True, **keywords)


def check(fn, *args, call=None):
    """Against float32, for the results and for any gradients."""
    exact = [each.detach().float().requires_grad_(each.requires_grad) for each in args]
    got, wanted = (call or compiled(fn))(*args), fn(*exact)
    got, wanted = (each if isinstance(each, tuple) else (each,) for each in (got, wanted))
    for result, reference, like in zip(got, wanted, torch.utils._pytree.tree_leaves(fn(*args)), strict=True):
        assert (result.dtype, result.stride()) == (like.dtype, like.stride())
        assert_close(result, reference, 2**-5)
    if got[0].requires_grad:
        given = [normal(*each.shape) for each in got]
        gradients = torch.autograd.grad(got, args, given)
        references = torch.autograd.grad(wanted, exact, [each.float() for each in given])
        assert max(map(error, gradients, references)) < 2**-6


def leaves(*shapes):
    return [
        normal(*shape, scale=shape[-1] ** -0.5 if i else 1).requires_grad_() for i, shape in enumerate(shapes)
    ]


def gated_leaves(batch=2, length=8):
    return leaves((batch, length, 32), (64, 32), (64, 32), (32, 64))


def kernels(decision):
    function = scheduled(parse(decision.program))
    return ["gemm" if isinstance(each, tile.GemmOp) else "rows" for each in function.kernels]


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit"])
def test_models(name):
    check_model(name, "cpu", OPTIONS, steps=4)


@pytest.mark.parametrize("training", [False, True])
def test_gate_and_up_share_a_kernel(training, calls):
    with torch.set_grad_enabled(training):
        check(gated, *gated_leaves())
    (forward,) = fused("forward" if training else "inference")
    assert forward.products == 2 and kernels(forward) == ["gemm"]
    assert len(fused("backward")) == 2 * training and len(calls) == 1 + 2 * training


def rope(x, w, cos, sin):
    q = F.linear(x, w).view(2, 8, -1, 32).transpose(1, 2)
    return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * sin


def other_users(x, w):
    product = x @ w
    return product.cumsum(0), (active := product.relu()), active.cumsum(1), active * 2


def stacked(x, w):
    gate, up = (x @ w).chunk(2, -1)
    return F.gelu(gate) * up


def interleaved(x, w):
    product = x @ w
    return product[:, ::2].sigmoid() * product[:, 1::2]


def head_norm(x, w, gain):
    return F.rms_norm((x @ w).view(-1, 4, 16), (16,), gain, 1e-6)


@pytest.mark.parametrize(
    ("fn", "shapes", "op"),
    [
        (rope, [(2, 8, 32), (64, 32), (8, 32), (8, 32)], "concat"),
        (other_users, [(16, 32), (32, 64)], "relu"),
        (stacked, [(16, 32), (32, 64)], "split"),
        (interleaved, [(16, 32), (32, 64)], "split"),
        (head_norm, [(16, 32), (32, 64), (16,)], "reduce"),
        (lambda a, b, c: (a @ b).tanh() * c, [(3, 16, 32), (3, 32, 16), (3, 1, 16)], "tanh"),
        (
            lambda x, w, b: torch.addmm(b, x, w, beta=2, alpha=0.5).exp().sum(0),
            [(16, 32), (32, 64), (64,)],
            "reduce",
        ),
    ],
)
def test_epilogues(fn, shapes, op):
    check(fn, *(each.detach() for each in leaves(*shapes)))
    (decision,) = fused("inference")
    assert f"epi.{op}" in decision.program
    check(fn, *leaves(*shapes))


def test_a_value_from_between_two_products_keeps_them_apart():
    def fn(x, gate, up):
        first = x @ gate
        return first.relu() * (x @ (up * first.cumsum(0)[-1].tanh()))

    check(fn, *(each.detach() for each in leaves((16, 32), (32, 64), (32, 64))))
    assert [each.products for each in report()] == [1, 1]


def test_an_argument_that_is_changed_is_read_first():
    def fn(x, w, total):
        result = (x @ w).relu() + total
        total.zero_()
        return result

    x, w, total = normal(16, 32), normal(32, 64), normal(16, 64)
    wanted = fn(x.float(), w.float(), total.float())
    assert_close(compiled(fn)(x, w, total), wanted)
    assert fused("inference") and not total.any()


def test_the_branches_of_a_cond_are_fused():
    def fn(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).relu(), lambda: (x @ w).sigmoid())

    check(fn, normal(16, 32), normal(32, 64))
    assert len(fused("inference")) == 2


def test_intermediates_stay_wide_and_written_casts_stay():
    x, w = torch.zeros(8, 8).bfloat16(), torch.ones(8, 8).bfloat16()
    x[:, 0], x[:, 1] = 1, 2**-9
    for fn, wanted in (
        (lambda x, w: x @ w - 1, 2**-9),
        (lambda x, w: F.silu((x @ w) * 32) - 32, 2**-4),
        (lambda x, w: ((x @ w).float().mul(2).bfloat16().float() - 2).bfloat16(), 0),
        (lambda x, w: ((x @ w) * -1.75).to(torch.int8), -1),
    ):
        assert (compiled(fn)(x, w) == wanted).all()
    assert len(fused("inference")) == 4


def test_the_gradients_of_flex_gemm_are_fused_further():
    def fn(x, first, second):
        if x.dtype == torch.float32:
            return ((x @ first).tanh() @ second).sigmoid()
        for w, epilogue in ((first, torch.tanh), (second, torch.sigmoid)):
            x = flex_gemm(torch.mm, (x, w), epilogue, kernel_options={"interpreter": True})
        return x

    check(fn, *leaves((16, 32), (32, 64), (64, 32)))
    assert len(fused("backward")) == 1 and not fused("forward")


def test_activation_checkpointing():
    check(lambda *args: checkpoint(gated, *args, use_reentrant=False), *gated_leaves())
    assert len(fused("backward")) == 3


def test_scaled_and_grouped_products():
    op, args, keywords, product = scaled_cases("cpu")["rows"]
    assert_close(compiled(lambda: op(*args, **keywords).relu())(), product.relu())
    a, experts, ends = normal(32, 16), normal(2, 16, 24), torch.tensor([16, 32], dtype=torch.int32)
    got = compiled(lambda: F.grouped_mm(a, experts, offs=ends).tanh())()
    assert_close(got, (a.view(2, 16, 16).float() @ experts.float()).tanh().view(32, 24))
    assert len(fused("inference")) == 2


def test_a_maximum_is_fused_unless_its_gradient_must_find_it():
    def fn(x, w):
        return ((x @ w).float() * 1.1).amax(1)

    x, w = leaves((16, 32), (32, 64))
    assert_close(*(torch.autograd.grad(each(x, w).sum(), w)[0] for each in (compiled(fn), fn)))
    assert "needs equal bits" in report()[0].reason
    check(fn, x.detach(), w.detach())
    assert fused("inference")


def test_autocast():
    args = [each.detach().float().requires_grad_() for each in gated_leaves()]
    with torch.autocast("cpu"):
        got = compiled(gated)(*args)
    wanted = gated(*args)
    assert got.dtype == torch.bfloat16 and error(got, wanted) < 2**-6
    assert max(map(error, *(torch.autograd.grad(each.sum(), args) for each in (got, wanted)))) < 2**-6
    assert [each.products for each in fused("forward")] == [2] and fused("backward")


def test_dropout_is_applied_in_the_kernel():
    x, w = leaves((64, 32), (32, 64))
    got = compiled(lambda x, w: F.dropout((x @ w).exp(), 0.5))(x, w)
    kept = got != 0
    wanted = (x.float() @ w.float()).exp() * kept * 2
    assert 0.4 < kept.float().mean() < 0.6 and "i1" in fused("forward")[0].program
    assert_close(got, wanted)
    assert error(*(torch.autograd.grad(each.sum(), w)[0] for each in (got, wanted))) < 2**-6


def test_dynamic_shapes_with_inductor(monkeypatch, calls):
    monkeypatch.setattr(private, "generate", INDUCTOR)
    call = compiled(gated, dynamic=True)
    for batch, length in ((2, 8), (3, 5), (4, 11)):
        check(gated, *gated_leaves(batch, length), call=call)
    assert len(calls) == 9 and len({program for program, *_ in calls}) == 3 == sum(
        each.fused for each in report()
    )


def test_inductors_code_skips_the_dispatcher(monkeypatch, calls):
    monkeypatch.setattr(private, "generate", INDUCTOR)
    call, args = compiled(lambda x, w: (x @ w).relu()), (normal(8, 16), normal(16, 32))
    with torch._inductor.config.patch(fx_graph_cache=False):
        first = call(*args)
    monkeypatch.setattr(ops.run, "_op", None)
    assert torch.equal(call(*args), first) and len(calls) == 2


class _AsIfOnAGpu(mock_cuda.FakeFramework):
    def describe(self, frame, index, tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        frame.set_tensor(index, tensor.data_ptr(), 0, dtype, tensor.shape, tensor.stride())

    def allocate(self, shape, dtype, device, stream):
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def workspace(self, size, device, stream):
        return (memory := torch.empty(size, dtype=torch.uint8)), memory.data_ptr()


@pytest.mark.filterwarnings("error::fgc.runtime.SlowPathWarning")
def test_the_native_entry_takes_each_call_with_no_copy(monkeypatch):
    built = []

    def build(module, **options):
        built.append(list(options["shapes"][0].values()))
        plan = lower(module).plan
        named = tuple(replace(each, source="kernel") for each in plan.launches)
        return Kernel([mock_cuda.library(replace(plan, launches=named))])

    monkeypatch.setattr(ops, "compile", build)
    monkeypatch.setattr(choosing, "why_no_kernels", lambda device: None)
    monkeypatch.setitem(frameworks.FRAMEWORKS, torch.Tensor, _AsIfOnAGpu())
    call = compiled(gated, {"any_size": True})
    mock_cuda.driver().take()
    try:
        for batch, length in ((2, 8), (3, 5), (4, 11)):
            call(*gated_leaves(batch, length)).sum().backward()
            assert len(mock_cuda.driver().take()) == 3
    finally:
        ops.program.cache_clear()
    assert built == [[]] * 3 + [[range(2, 2**17 + 1)] * 2] * 3


def test_the_example_loss():
    hidden, weight = leaves((32, 16), (128, 16))
    target = torch.arange(32).masked_fill(torch.arange(32) < 4, -100)
    got = lm_loss.fused_loss(hidden, weight, target, interpreter=True)
    wanted = lm_loss.eager_loss(hidden.float(), weight.float(), target)
    assert_close(got, wanted, 1e-5)
    assert max(map(error, *(torch.autograd.grad(each, (hidden, weight)) for each in (got, wanted)))) < 2**-6


@pytest.mark.parametrize("row", model_steps.ROWS)
def test_each_benchmark_row_gives_results_to_compare(row):
    if row == "lora-train":
        pytest.importorskip("peft")
    module, batch = model_steps.module_and_batch(row, argparse.Namespace(smoke=True, layers=None))
    results = model_steps.step_of(row, module, module, batch)()
    assert len(results) == (1 if "infer" in row or "decode" in row else 3 if "loss" in row else 4)
    assert all(each.isfinite().all() and each.any() for each in results)


def test_opcheck(calls):
    x, w = leaves((3, 8, 32), (32, 64))
    compiled(lambda x, w: (x @ w).relu() / x.shape[1], dynamic=True)(x, w).sum().backward()
    program, tensors, numbers = calls[0]
    assert numbers == [8]
    for given in ([each.detach() for each in tensors], tensors):
        results = torch.library.opcheck(ops.run, (program.encoded, given, numbers, []))
        assert set(results.values()) == {"SUCCESS"}


def test_fast_math_is_off_unless_asked_for(calls):
    for dtype, options in ((torch.bfloat16, {}), (torch.float16, {}), (torch.bfloat16, {"fast_math": True})):
        compiled(lambda x, w: (x @ w).tanh(), OPTIONS | options)(
            normal(8, 8, dtype=dtype), normal(8, 8, dtype=dtype)
        )
    assert [program.options.fast_math for program, *_ in calls] == [False, False, True]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch has no names for compiled regions")
def test_a_name_goes_to_inductor(monkeypatch):
    """PyTorch 2.16 hands `torch.compile`'s `name` to any backend, where 2.13 keeps it for Inductor."""
    seen = []

    def generate(graph, inputs, **options):
        seen.append(options["compile_region_name"])
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(private, "generate", generate)
    backend = functools.partial(dynamo.backend, options=OPTIONS, name="block")
    check(gated, *gated_leaves(), call=torch.compile(gated, backend=backend))
    assert seen == ["block"] * 2 and fused("forward")


def test_a_flip_of_pairs_is_fused_and_what_must_go_through_memory_is_left():
    def fn(x, w, y, other):
        product = x @ w
        return product + product.view(16, -1, 2).flip(-1).flatten(1), F.pad((y @ other).flip(1), (3, 5))

    check(fn, normal(16, 32), normal(32, 64), normal(16, 32), normal(32, 48))
    pairs, whole = report()
    assert "rev" in pairs.reason and kernels(pairs) == ["gemm"]
    assert not whole.fused and "second kernel" in whole.reason


def test_modes_and_other_options_go_to_inductor(monkeypatch):
    seen = []

    def generate(graph, inputs, **options):
        seen.append(options["cudagraphs"].value)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(private, "generate", generate)
    for keywords in ({}, {"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True, **OPTIONS}}):
        torch.compile(lambda x: x + 1, backend="fgc", **keywords)(normal(4))
    assert seen == [False, True, True]
    for options, message in (({"fast_maths": True}, "fast_maths"), ({"tune": 1}, "True or False")):
        with pytest.raises(Exception, match=message):
            compiled(lambda x: x + 2, options)(normal(4))


def test_tuning_is_on_in_the_max_autotune_modes_or_when_asked_for(monkeypatch):
    seen = []
    monkeypatch.setattr(dynamo, "fuse", lambda graph, label, settings: seen.append(settings.tune))
    modes = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
    for keywords in (*({"mode": each} for each in modes), {"options": {"tune": True}}):
        torch.compile(lambda x: x + 1, backend="fgc", **keywords)(normal(4))
    assert seen == [False, False, True, True, True]


def decide(fn, *shapes, dtype=torch.bfloat16, options={"interpreter": True}):  # noqa: B006
    """What the backend does at sizes that are too large to run here."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        compiled(fn, options)(*(torch.empty(shape, dtype=dtype) for shape in shapes))
    return report(clear=True)


@pytest.mark.parametrize(
    ("epilogue", "sizes", "reason"),
    [
        (F.gelu, (16384, 3072, 768), "should save"),
        (F.gelu, (16, 8192, 2048), "should save"),
        (F.gelu, (16, 256, 256), "too small"),
        (F.gelu, (512, 3072, 2048), "only a timing could show"),
        (F.gelu, (1024, 1024, 256), "too small"),
        (F.gelu, (16384, 50257, 768), "should save"),
        (F.gelu, (16384, 3072, 771), "should save"),
        (torch.relu, (4096, 4096, 65536), "relu would gain too little"),
        (lambda acc: acc, (16384, 3072, 768), "leaves the graph as it is"),
        (lambda acc: acc.cumsum(0), (16384, 3072, 768), "read only by"),
        (torch.atan, (16384, 3072, 768), "cannot compute atan"),
        (lambda acc: acc.float().softmax(-1), (16384, 8192, 768), "amax of 8192 elements feeds back"),
    ],
)
def test_what_is_worth_fusing(epilogue, sizes, reason):
    m, n, k = sizes
    (decision,) = decide(lambda x, w: epilogue(x @ w.T), (m, k), (n, k))
    assert reason in decision.reason and decision.fused == (reason == "should save")
    assert decision.shape == sizes and decision.source.startswith("test_torch_backend.py:")


def test_what_fgc_cannot_run_is_left_with_a_reason():
    def fn(x, w):
        return (x @ w.T).relu()

    shapes = (16384, 768), (3072, 768)
    assert "only as TF32" in decide(fn, *shapes, dtype=torch.float32)[0].reason
    assert "need a GPU" in decide(fn, *shapes, options={})[0].reason


def test_the_report_joins_repeated_layers():
    layers = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()) for _ in range(3))
    )
    model = torch.nn.Sequential(layers, torch.nn.Linear(32, 8)).bfloat16()
    with torch.no_grad():
        compiled(model)(normal(16, 32))
    assert [each.module for each in report()] == ["0.0.0", "0.1.0", "0.2.0", "1"]
    assert str(report(clear=True)).splitlines() == [
        "fgc fused 3 of 4 matmuls",
        "inference: fused 16 x 32 x 32 in *.*.*: relu; it should save 0.0 us [3 times]",
        "inference: left 16 x 8 x 32 in *: its result leaves the graph as it is",
    ]
    assert not report()


def test_ranks_that_share_a_cold_cache(tmp_path):
    """Each also builds the kernel, as it would for a GPU."""
    script = Path(__file__).parents[1] / "torch_ranks.py"
    caches = {"FGC_CACHE_DIR": str(tmp_path / "fgc"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = subprocess.run(
        [sys.executable, script, "cpu", tmp_path], env=os.environ | caches, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("gradients agree") == 2
    assert len(list((tmp_path / "fgc" / "libraries").iterdir())) >= 1


def test_the_experts_weight_gradient_counts_its_groups():
    with FakeTensorMode() as mode:
        dy, x, ends = normal(512, 256), normal(512, 2048), torch.zeros(128, dtype=torch.int32)
    graph = private.trace(lambda dy, x, ends: (F.grouped_mm(dy.T, x, offs=ends), dy.T @ x), [dy, x, ends])
    with mode:
        assert [profit.is_too_small(each) for each in graph.graph.output_node().args[0]] == [False, True]
