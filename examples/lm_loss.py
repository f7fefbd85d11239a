"""A language model's loss, with no logits stored in the forward pass. Prints its peak memory and eager's.

The backward pass multiplies again, and writes only the logits' gradient, in bf16.
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from fgc.frontends.torch import flex_gemm
from torch import Tensor


def eager_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(torch.mm(hidden, weight.T).float(), target)


def fused_loss(hidden: Tensor, weight: Tensor, target: Tensor, **options: bool) -> Tensor:
    return flex_gemm(
        torch.mm,
        (hidden, weight.T),
        lambda logits: F.cross_entropy(logits.float(), target),
        kernel_options=options,
    )


def measure(loss_fn: Callable[..., Tensor], *args: Tensor) -> tuple[float, float, float]:
    """The loss, and the peak megabytes beyond the arguments: after the forward pass, and after both."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = loss_fn(*args)
    forward = torch.cuda.max_memory_allocated() - before
    torch.autograd.grad(loss, args[:2])
    return loss.item(), forward / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 4096), ("hidden", 2048), ("vocabulary", 128256)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    sizes = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "error: this example needs a GPU\n")
    torch.manual_seed(0)
    like = {"device": "cuda", "dtype": torch.bfloat16}
    hidden = torch.randn(sizes.tokens, sizes.hidden, **like).requires_grad_()
    weight = (torch.randn(sizes.vocabulary, sizes.hidden, **like) * sizes.hidden**-0.5).requires_grad_()
    target = torch.randint(sizes.vocabulary, (sizes.tokens,), device="cuda")

    print(f"{'':10}{'loss':>10}{'forward, MB':>14}{'with backward, MB':>20}")
    for name, loss_fn in (("eager", eager_loss), ("flex_gemm", fused_loss)):
        measure(loss_fn, hidden, weight, target)  # the first call builds kernels and takes cuBLAS's workspace
        loss, forward, both = measure(loss_fn, hidden, weight, target)
        print(f"{name:10}{loss:10.4f}{forward:14.0f}{both:20.0f}")


if __name__ == "__main__":
    main()
