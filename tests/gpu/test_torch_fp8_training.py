"""`convert_to_fp8`, eagerly, under Inductor and under the backend."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICE, torch

checks = pytest.importorskip("fp8_checks")
from fgc.frontends.torch import report  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

WAYS = {
    "eager": lambda model: model,
    "inductor": torch.compile,
    "fgc": lambda model: torch.compile(model, backend="fgc", options={"any_size": True}),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)


@pytest.mark.parametrize("way", WAYS)
def test_results_and_gradients(way):
    model, exact = checks.converted(checks.Mlp(384, 1024, bias=True), DEVICE)
    call = WAYS[way](model)
    for tokens in (1024, 333):
        checks.check_step(model, exact, call, tokens)
    assert any(each.fused for each in report()) == (way == "fgc")


@pytest.mark.parametrize("way", WAYS)
def test_zeros_nan_and_infinity(way):
    layer, _ = checks.converted(torch.nn.Linear(256, 256, bias=False), DEVICE)
    checks.check_special_values(layer, WAYS[way](layer))


@pytest.mark.parametrize("by_lines", [False, True])
def test_scales_for_tensors_and_for_lines(by_lines):
    model, exact = checks.scaled_by_lines(checks.Mlp(384, 1024), by_lines, DEVICE)
    checks.check_step(model, exact, WAYS["fgc"](model), 1040)
    assert any(each.fused and not each.products for each in report())


@pytest.mark.parametrize(("recipe", "tolerance"), [("tensorwise", 0.13), ("rowwise", checks.TOLERANCE)])
def test_torchao(recipe, tolerance):
    """`tensorwise` has its gradients in E5M2."""
    float8 = pytest.importorskip("torchao.float8")
    model = checks.Mlp(384, 1024).to(DEVICE, torch.bfloat16)
    exact = copy.deepcopy(model).float()
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    checks.check_step(model, exact, WAYS["fgc"](model), 1040, tolerance=tolerance)
    assert any(each.fused and each.products == 2 and "max" in each.reason for each in report())
    assert any(each.fused and not each.products for each in report())


def test_autocast_and_checkpointing():
    model, exact = checks.converted(checks.Mlp(384, 1024), DEVICE, torch.float32)

    @torch.autocast(DEVICE, torch.bfloat16)
    def mixed(x):
        return checkpoint(model, x, use_reentrant=False)

    x, given = torch.randn(2, 512, 384, device=DEVICE)
    wanted = checks.step(exact, exact, x, given)
    for call in (mixed, WAYS["fgc"](mixed)):
        y, *gradients = checks.step(model, call, x, given)
        assert y.dtype == torch.bfloat16 and {each.dtype for each in gradients} == {torch.float32}
        assert max(map(checks.error, [y, *gradients], wanted)) < checks.TOLERANCE
    assert {each.graph for each in report() if each.fused} == {"forward", "backward"}


def test_fsdp_on_one_rank(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "fp8_ranks.py", tmp_path, "compiled", "gpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "gradients agree" in done.stdout
