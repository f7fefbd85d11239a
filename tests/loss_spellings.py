"""The ways in which models write a linear layer and its loss, and a check of the backend against float32."""

import torch
import torch.nn.functional as F
from fgc.frontends.torch import report
from torch_checks import error, normal
from transformers.loss.loss_utils import ForCausalLMLoss

AT_ONCE, HELD, AGAIN, ONE = "three GEMMs, a chunk", "three GEMMs, holding", "four GEMMs", "one GEMM"
STORED = "stored once"


def flat(logits, target, **options):
    return F.cross_entropy(logits.float().flatten(0, 1), target.flatten(), **options)


def nanogpt(x, w, b, t):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), t.view(-1), ignore_index=-100), logits


def causal(x, w, b, t):
    logits = F.linear(x[:, 0:, :], w)
    return ForCausalLMLoss(logits, t, w.shape[0], num_items_in_batch=(t >= 0).sum()), logits


def capped(x, w, b, t):
    logits = torch.tanh(F.linear(x, w, b) / 3.0) * 3.0
    return ForCausalLMLoss(logits, t, w.shape[0]), logits


def shifted(x, w, b, t):
    logits = F.linear(x, w, b).float()
    later = logits[..., :-1, :].contiguous()
    return torch.nn.CrossEntropyLoss()(later.view(-1, w.shape[0]), t[..., 1:].reshape(-1)), logits


def classes_first(x, w, b, t):
    return F.cross_entropy((x @ w.T + b)[:, 1:].transpose(1, 2).float(), t[:, :-1], reduction="sum")


def padded_and_in_place(x, w, b, t):
    logits = F.linear(x, w, b)[..., :-5].float()
    logits /= 0.7
    return flat(logits, t.clamp(max=w.shape[0] - 6), label_smoothing=0.1)


def temperature(x, w, b, t):
    logits = torch.addmm(b, x.flatten(0, 1), w.t())
    return F.nll_loss((2.0 * (logits / 4).tanh()).float().log_softmax(-1), t.flatten()), logits


def z_loss(x, w, b, t):
    logits = F.linear(x, w).float()
    squares = torch.logsumexp(logits, dim=-1) ** 2
    loss = flat(logits, t)
    loss += 0.05 * (squares * (t != -100)).sum() / (t != -100).sum()
    return loss, squares.mean().detach()


def unmasked_z_loss(x, w, b, t):
    logits = F.linear(x, w)
    loss = flat(logits[:, :-1], t[:, 1:], label_smoothing=0.2) + b.float().square().mean()
    return loss + 0.1 * logits.float().logsumexp(-1, keepdim=True).square().mean(), logits


def both_losses(x, w, b, t):
    logits = F.linear(x, w, b).float()
    return flat(logits, t), logits.logsumexp(-1).pow(2).mean()


def masked(x, w, b, t):
    losses = flat(F.linear(x, w), t, reduction="none").view(t.shape)
    mask = (t % 3).float()
    return ((losses * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()


def focal(x, w, b, t):
    losses = flat(F.linear(x, w), t, reduction="none")
    return (losses * (1 - (-losses.detach()).exp())).mean()


def log_probabilities(x, w, b, t):
    return F.linear(x, w).float().log_softmax(-1).gather(-1, t.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def by_hand(x, w, b, t):
    logits = F.linear(x, w, b).float()
    return (logits.logsumexp(-1) - torch.gather(logits, 2, t.clamp(min=0)[..., None])[..., 0]).mean()


def with_accuracy(x, w, b, t):
    logits = F.linear(x, w)
    with torch.no_grad():
        peak = logits.amax(-1)
    return flat(logits, F.pad(t[:, 1:], (0, 1), value=-100)), peak


def two_heads(x, w, b, t):
    first, second = F.linear(x, w), F.linear(x.flip(1), w, b)
    return flat(first, t) + 0.3 * flat(second, t, ignore_index=-100), first, second


FUSED = {
    nanogpt: (AT_ONCE, STORED),
    causal: (AT_ONCE, STORED),
    capped: (AT_ONCE, STORED),
    shifted: (AT_ONCE, STORED),
    classes_first: (AT_ONCE,),
    padded_and_in_place: (AT_ONCE,),
    temperature: (AT_ONCE, STORED),
    z_loss: (AT_ONCE,),
    unmasked_z_loss: (AT_ONCE, STORED),
    both_losses: (HELD,),
    masked: (AT_ONCE,),
    focal: (HELD,),
    log_probabilities: (HELD,),
    by_hand: (HELD,),
    with_accuracy: (AT_ONCE, STORED),
    two_heads: (AT_ONCE, STORED),
}
"""Each takes x, the weight, a bias and the targets. With it is what the report says."""


def losses_in_report():
    return [each for each in report() if "cross-entropy" in each.reason]


def results_and_gradients(fn, inputs, every_result):
    *leaves, target = inputs
    leaves = [each.detach().requires_grad_() for each in leaves]
    results = fn(*leaves, target)
    results = results if isinstance(results, tuple) else (results,)
    used = [each for each in results if each.requires_grad][: None if every_result else 1]
    torch.manual_seed(1)
    given = [
        normal(*each.shape, device=each.device, scale=each.numel() ** -0.5).to(each.dtype) for each in used
    ]
    return *results, *torch.autograd.grad(used, leaves, given, allow_unused=True)


def check_spelling(fn, compiled, inputs, every_result=False):
    """Results and gradients are as near float32's as eager's are. The first result is the loss."""
    exact = [each.float() if each.is_floating_point() else each for each in inputs]
    with torch.autocast(inputs[0].device.type, enabled=False):
        wanted = results_and_gradients(fn, exact, every_result)
    got, theirs = (results_and_gradients(each, inputs, every_result) for each in (compiled, fn))
    for own, other, right in zip(got, theirs, wanted, strict=True):
        if right is None:
            assert own is None or not own.any()
            continue
        assert (own.dtype, own.shape, own.requires_grad) == (other.dtype, other.shape, other.requires_grad)
        assert error(own, right) <= 1.25 * error(other, right) + 2**-9, (
            error(own, right),
            error(other, right),
        )
    return got
