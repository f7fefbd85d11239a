"""The private interfaces of PyTorch that the loss uses. Each works in 2.11 and in 2.13."""

import torch


def all_reduce(values: torch.Tensor, kind: str, group: str) -> torch.Tensor:
    """A custom op cannot take a process group, but it can take the group's name."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(values.contiguous(), kind, group))
