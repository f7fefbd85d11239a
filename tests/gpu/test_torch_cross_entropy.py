"""`linear_cross_entropy`, over more than one chunk of tokens."""

import pytest
from harness import DEVICE, extra_bytes, torch

loss_checks = pytest.importorskip("loss_checks")
SIZES = {"tokens": (2, 2500), "vocabulary": 5003, "hidden": 256}


@pytest.mark.parametrize("name", loss_checks.OPTIONS)
def test_options(name):
    options = loss_checks.OPTIONS[name]
    given = loss_checks.problem(DEVICE, **SIZES, ignore_index=options.get("ignore_index", -100))
    loss_checks.check_loss(*given, {}, **options)


@pytest.mark.parametrize("changed", [{"scale": 300}, {"dtype": torch.float16}], ids=["large logits", "f16"])
def test_with_the_logsumexp_as_the_offset(changed):
    loss_checks.check_loss(*loss_checks.problem(DEVICE, **SIZES, **changed), {})


def test_memory_does_not_follow_the_logits():
    x, weight, target, _ = loss_checks.problem(DEVICE, (32768,), vocabulary=32768, hidden=128)
    leaves = x.requires_grad_(), weight.requires_grad_()
    used = extra_bytes(
        lambda: torch.autograd.grad(loss_checks.linear_cross_entropy(x, weight, target), leaves)
    )
    assert used < 0.2 * 2 * 32768**2
