"""`convert_to_fp8`, eagerly, under Inductor and under the backend."""

import pytest
from harness import DEVICE, torch

checks = pytest.importorskip("fp8_checks")
from fgc.frontends.torch import report  # noqa: E402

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
