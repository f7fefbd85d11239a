"""`convert_to_fp8`, eagerly on the CPU and under the backend in the interpreter."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fgc.compiler import parse
from fgc.compiler.driver.lowering import scheduled
from fgc.dialects import tile
from fgc.frontends.torch import convert_to_fp8, fp8_matmul, private, report
from fp8_checks import TOLERANCE, Mlp, check_special_values, check_step, converted, scaled_by_lines, step
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch_checks import error, fused, run_as_it_is


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)
    monkeypatch.setattr(private, "generate", run_as_it_is)


def compiled(fn, any_size=True):
    return torch.compile(
        fn, backend="fgc", options={"interpreter": True, "any_size": any_size}, fullgraph=True
    )


def test_it_says_what_it_left_and_keeps_the_parameters():
    hooked = nn.Linear(128, 128)
    hooked.forward = hooked.forward
    parts = {"mlps": nn.ModuleList([Mlp(), Mlp()]), "odd": nn.Linear(128, 100), "hooked": hooked}
    parts |= {"attention": nn.MultiheadAttention(128, 2), "wide": nn.Linear(128, 128).double()}
    model = nn.ModuleDict(parts)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    done = convert_to_fp8(model, lambda layer, name: not name.endswith("down"))
    assert done.converted == ("mlps.0.gate", "mlps.0.up", "mlps.1.gate", "mlps.1.up")
    assert str(done).splitlines()[:4] == [
        "4 of 10 linear layers are in fp8",
        "left mlps.*.down: the filter refused it [2 times]",
        "left odd: out_features = 100 is not a positive multiple of 128",
        "left hooked: its forward has been replaced",
    ]
    assert "NonDynamicallyQuantizableLinear" in done.left["attention.out_proj"]
    assert "float64" in done.left["wide"]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert len(convert_to_fp8(model).converted) == 6


def test_bad_input():
    with pytest.raises(TypeError, match=r"needs an nn\.Module"):
        convert_to_fp8([nn.Linear(128, 128)])
    with pytest.raises(TypeError, match="filter needs a function"):
        convert_to_fp8(Mlp(), ["gate"])
    layer, _ = converted(nn.Linear(128, 128))
    with pytest.raises(ValueError, match="needs 128 features"):
        layer(torch.zeros(2, 256).bfloat16())
    with pytest.raises(TypeError, match="with no autocast"):
        layer(torch.zeros(2, 128))


def rounded(x, rows, columns):
    """To fp8 and back, a block at a time."""
    result = torch.empty_like(x)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            block = x[i : i + rows, j : j + columns]
            scale = block.abs().max() / 448
            result[i : i + rows, j : j + columns] = (block / scale).to(torch.float8_e4m3fn).float() * scale
    return result


def test_each_gemm_has_the_recipes_blocks():
    layer, _ = converted(nn.Linear(256, 384, bias=False), dtype=torch.float32)
    x, dy = torch.randn(200, 256), torch.randn(200, 384)
    w = rounded(layer.weight.detach(), 128, 128)
    wanted = rounded(x, 1, 128) @ w.T, rounded(dy, 1, 128) @ w, rounded(dy, 128, 1).T @ rounded(x, 128, 1)
    assert max(map(error, step(layer, layer, x, dy), wanted)) < 1e-3


@pytest.mark.parametrize("tokens", [(), (3, 43)])
def test_any_number_of_tokens(tokens):
    model, exact = converted(Mlp(bias=True))
    check_step(model, exact, model, *tokens)


def test_no_tokens_and_frozen_weights():
    model, _ = converted(Mlp())
    y, *gradients = step(model, model, *torch.zeros(2, 0, 128).bfloat16())
    assert y.shape == (0, 128) and not any(each.any() for each in gradients)
    x, given = torch.randn(2, 8, 128).bfloat16()
    _, wanted, *_ = step(model, model, x, given)
    model.requires_grad_(False)(x.requires_grad_()).backward(given)
    assert x.grad.equal(wanted)


def test_zeros_nan_and_infinity():
    layer, _ = converted(nn.Linear(128, 128, bias=False))
    check_special_values(layer, layer)


def test_the_programs_of_the_op_agree_with_its_reference():
    a, bt = torch.randn(2, 256, 384).to(torch.float8_e4m3fn)
    for columns in (1, 128):
        scales = torch.rand(256, 3), torch.rand(3, 256 // columns)
        (got,) = fp8_matmul._program(columns, torch.float32)._interpreted([a, bt, *scales], [])
        assert error(got, fp8_matmul.block_scaled_mm(a, bt.T, *scales, columns, torch.float32)) < 1e-5


def test_fused_casts_agree_and_hide_nothing():
    model, exact = converted(Mlp())
    call = compiled(model)
    check_step(model, exact, call, 128)
    assert all("f8E4M3FN}" in fused(graph)[0].program for graph in ("forward", "backward"))
    x, given = torch.randn(2, 128, 128).bfloat16()
    assert not any(each.any() for each in step(model, call, x * 0, given))
    x[3, 4] = torch.inf
    y, _, *of_weights = step(model, call, x, given)
    assert (~y.isfinite()).sum() == (~y[3].isfinite()).sum() == 128
    assert not any(each.isfinite().all() for each in of_weights)


def passes(graph):
    """For each pass with no matmul, how many fp8 matrices it writes."""
    results = (parse(each.program).ops.first.returned for each in fused(graph) if not each.products)
    return sorted(sum("f8" in str(value.type) for value in each) for each in results)


def test_casts_that_need_a_whole_line_take_one_pass_for_each_matrix():
    model, exact = scaled_by_lines(Mlp(144, 2064), by_lines=True)
    check_step(model, exact, compiled(model), 272)
    assert fused("forward")[0].products == 2 and "amax" in fused("forward")[0].reason
    # The input and its gradient come from no matmul, so a pass finds their maxima too.
    # Only the last weight is no larger than its input, and so has both casts in the forward pass.
    assert passes("forward") == [0, 0, 2, 2, 2] and passes("backward") == [0, 1, 1, 2, 2, 2]


def test_autocast_checkpointing_and_dynamic_ragged_tokens():
    model, exact = converted(nn.Sequential(nn.Linear(128, 128), nn.SiLU()), dtype=torch.float32)

    @torch.autocast("cpu", torch.bfloat16)
    def mixed(x):
        return checkpoint(model, x, use_reentrant=False)

    calls = mixed, compiled(mixed)
    for tokens in (150, 300):
        x, given = torch.randn(2, tokens, 128)
        wanted = step(exact, exact, x, given)
        for call in calls:
            x = x.clone().requires_grad_()
            torch._dynamo.maybe_mark_dynamic(x, 0)
            y = call(x)
            gradients = torch.autograd.grad(y, [x, *model.parameters()], given.bfloat16())
            assert y.dtype == torch.bfloat16 and {each.dtype for each in gradients} == {torch.float32}
            assert max(map(error, [y, *gradients], wanted)) < TOLERANCE
    assert fused("forward") and fused("backward")


def tma_stores(decision):
    """The shapes of what the decision's one GEMM writes in fp8."""
    (gemm,) = scheduled(parse(decision.program)).kernels
    stores = [op for op in gemm.all(tile.StoreOp) if "f8" in str(op.tensor.type)]
    assert {op.attr("via") for op in stores} == {"tma"}
    return sorted(op.tensor.type.shape[0].literal for op in stores)


def test_a_large_mlp_has_both_casts_in_its_epilogues():
    tokens, inner = 16384, 14336
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = Mlp(4096, inner)
        for layer in model.children():
            layer.weight = nn.Parameter(layer.weight.bfloat16())
        convert_to_fp8(model)
        x, call = torch.empty(tokens, 4096, dtype=torch.bfloat16), compiled(model, any_size=False)
        step(model, call, x, x)
        with torch.no_grad():
            call(x)
    forward, backward, inference = (fused(graph)[0] for graph in ("forward", "backward", "inference"))
    assert forward.products == inference.products == 2
    assert tma_stores(forward) == [inner, tokens] and tma_stores(inference) == [tokens]
    assert tma_stores(backward) == [inner, inner, tokens, tokens]
    assert passes("forward") == [2, 2, 2, 2] and passes("backward") == [2]


def test_fsdp(tmp_path):
    script = Path(__file__).parents[1] / "fp8_ranks.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("gradients agree") == 2
