"""The private interfaces of PyTorch that the loss uses. Each works in 2.11 and in 2.13."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node


def all_reduce(values: torch.Tensor, kind: str, group: str) -> torch.Tensor:
    """A custom op cannot take a process group, but it can take the group's name."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(values.contiguous(), kind, group))


def group_named(name: str) -> Any:
    from torch._C._distributed_c10d import _resolve_process_group

    return _resolve_process_group(name)  # pyright: ignore[reportArgumentType]


def fake_mode_of(tensor: Any) -> Any:
    """Of a fake tensor, or of a DTensor that holds one."""
    return getattr(tensor, "_local_tensor", tensor).fake_mode


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a fake value stands for a tensor of no subclass."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided


def memory_of(tensor: torch.Tensor) -> int:
    """A key that a fake tensor shares with its views."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether anything in the graph may have changed a fake tensor in place."""
    return tensor.is_inference() or tensor._version > 0


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)
