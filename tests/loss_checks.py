"""`linear_cross_entropy` against PyTorch in float64, on any device."""

import functools
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from fgc.frontends.torch import linear_cross_entropy, loss_chunks, replay
from fgc.frontends.torch.loss_programs import LossPrograms
from torch_checks import error, normal

OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "ignore_index": {"ignore_index": 3},
    "label_smoothing": {"label_smoothing": 0.1},
    "softcap": {"softcap": 2.0},
    "z_loss": {"z_loss": 0.05},
    "softcap and z_loss": {"softcap": 3.0, "z_loss": 0.01, "reduction": "sum"},
    "all": {"label_smoothing": 0.2, "softcap": 3.0, "z_loss": 0.01, "reduction": "none"},
}


def recorded_gemms(monkeypatch):
    """The names of the programs whose GEMM has work to do from now on. A chunk then has 16 tokens."""
    ran, run = [], LossPrograms.run

    def recorded(self, program, values):
        if "matmul" in program.text and ("ends" not in program.arguments or values["ends"].item()):
            ran.extend(re.findall(r"@loss_(\w+)", program.text))
        return run(self, program, values)

    monkeypatch.setattr(LossPrograms, "run", recorded)
    monkeypatch.setattr(replay, "_history", lambda signature: replay._History())
    monkeypatch.setattr(loss_chunks, "chunk_size", lambda classes: 16)
    monkeypatch.setattr(loss_chunks, "most_in_one_chunk", lambda classes, width: 16)
    return ran


def reference(
    x, w, target, bias=None, *, softcap=None, z_loss=0.0, reduction="mean", ignore_index=-100, **rest
):
    logits, flat = F.linear(x, w, bias).flatten(0, -2), target.flatten()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(logits, flat, reduction="none", ignore_index=ignore_index, **rest)
    losses = losses + z_loss * logits.logsumexp(1).square() * (flat != ignore_index)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / ((flat != ignore_index).sum() if reduction == "mean" else 1)


def problem(
    device, tokens=(2, 20), vocabulary=37, hidden=16, dtype=torch.bfloat16, scale=2.0, ignore_index=-100
):
    torch.manual_seed(0)
    like = {"device": device, "dtype": dtype}
    target = torch.randint(vocabulary, tokens, device=device)
    target.view(-1)[::7] = ignore_index
    weight = normal(vocabulary, hidden, scale=scale * hidden**-0.5, **like)
    return normal(*tokens, hidden, **like), weight, target, normal(vocabulary, **like)


def check_loss(x, weight, target, bias, kernel_options, call=linear_cross_entropy, **options):
    def run(fn, convert, **more):
        leaves = [convert(each).detach().requires_grad_() for each in (x, weight, bias) if each is not None]
        loss = fn(*leaves[:2], target, *leaves[2:], **options, **more)
        given = torch.linspace(0.3, 1.7, loss.numel(), device=x.device).view(loss.shape)
        return loss, torch.autograd.grad(loss, leaves, given.to(loss.dtype))

    loss, gradients = run(call, lambda each: each, kernel_options=kernel_options)
    wanted, wanted_gradients = run(reference, torch.Tensor.double)
    torch.testing.assert_close(loss, wanted.float(), rtol=2e-5, atol=2e-5)
    for got, right in zip(gradients, wanted_gradients, strict=True):
        assert got.dtype == x.dtype and error(got, right) < 2**-7.5
        assert (got - right).abs().max() <= 2**-6 * right.abs().max()
    return loss


def check_replays(call, x, weight, target, bias, monkeypatch):
    """The third call runs none of the loop's Python, and gives the bits that the loop gives for its data."""
    ran, run = [], LossPrograms.run
    monkeypatch.setattr(LossPrograms, "run", lambda *args: ran.append(run(*args)))
    monkeypatch.setattr(replay, "_history", functools.cache(replay._history.__wrapped__))

    def step(turn):
        leaves = [each.roll(turn, -1).requires_grad_() for each in (x, weight, bias) if each is not None]
        loss = call(*leaves[:2], target.roll(turn, -1), *leaves[2:])
        return loss, *torch.autograd.grad(loss, leaves, torch.full_like(loss, 1 + turn))

    first, second = step(0), step(1)
    assert ran and not torch.equal(first[1], second[1])
    ran.clear()
    torch.testing.assert_close((step(0), step(1)), (first, second), rtol=0, atol=0)
    assert not ran


def check_ranks(device, directory):
    """Runs `parallel_checks.py`, whose ranks share caches that are empty at first."""
    caches = {"FGC_CACHE_DIR": str(directory / "fgc"), "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor")}
    command = [sys.executable, Path(__file__).parent / "parallel_checks.py", device, directory]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ranks_of_checks = Counter(re.findall(r"^passed (\w+)$", done.stdout, re.MULTILINE))
    assert sorted(ranks_of_checks.values()) == [2] * 6 + [4] * 4, done.stdout
