"""The loss of DTensors, as each rank's own tokens and its own part of the vocabulary."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_distributed(value: object) -> bool:
    """It imports nothing, as a build of PyTorch may lack `torch.distributed`."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Ranks:
    """What each axis of the mesh divides: the vocabulary, the tokens or nothing.

    The weight decides, and then the input. A plain tensor counts as the same on every rank.
    """

    def __init__(self, x: Any, weight: Any, *others: Any) -> None:
        """Raises ValueError."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        meshes = [each.device_mesh for each in (x, weight, *others) if is_distributed(each)]
        self.mesh = meshes[0]
        if any(each != self.mesh for each in meshes):
            raise ValueError(f"all DTensors need the same device mesh, got {', '.join(map(str, meshes))}")
        self.whole = [Replicate()] * self.mesh.ndim
        self.of_classes = list(weight.placements) if is_distributed(weight) else self.whole
        if any(
            each != Replicate() and (type(each), getattr(each, "dim", 1)) != (Shard, 0)
            for each in self.of_classes
        ):
            raise ValueError(f"weight needs the placements Shard(0) or Replicate(), got {weight.placements}")
        given = x.placements if is_distributed(x) else self.whole
        self.of_tokens = [
            each if type(each) is Shard and each.dim < x.dim() - 1 and other.is_replicate() else Replicate()
            for each, other in zip(given, self.of_classes, strict=True)
        ]
        pairs = list(zip(self.of_tokens, self.of_classes, strict=True))
        self.of_input_gradient = [Partial() if classes.is_shard() else tokens for tokens, classes in pairs]
        self.of_weight_gradient = [Partial() if tokens.is_shard() else classes for tokens, classes in pairs]
        axes = [i for i, each in enumerate(self.of_classes) if each.is_shard() and self.mesh.size(i) > 1]
        self.groups = tuple(self.mesh.get_group(axis).group_name for axis in axes)
        """Those that share the vocabulary."""

    def _local(self, tensor: Any, placements: Sequence[Any], of_gradient: Sequence[Any]) -> Tensor:
        if not is_distributed(tensor):
            tensor = self.replicated(tensor)
        if list(tensor.placements) != list(placements):
            tensor = tensor.redistribute(self.mesh, placements)
        return tensor.to_local(grad_placements=of_gradient)

    def own_tokens(self, tensor: Tensor) -> Tensor:
        return self._local(tensor, self.of_tokens, self.of_input_gradient)

    def own_classes(self, tensor: Tensor) -> Tensor:
        return self._local(tensor, self.of_classes, self.of_weight_gradient)

    def for_all_tokens(self, own: Tensor, shape: torch.Size) -> Tensor:
        """A DTensor from a value for each of this rank's tokens."""
        from torch.distributed.tensor import DTensor

        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            own, self.mesh, self.of_tokens, run_check=False, shape=shape, stride=strides
        )

    def summed(self, own: Tensor) -> Tensor:
        """A plain tensor with the sum over all the tokens, from that over this rank's.

        Each rank's sum is a shard, as what a `Partial` tensor does with its gradient varies between releases.
        """
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Shard(i) if each.is_shard() else Replicate() for i, each in enumerate(self.of_tokens)]
        sums = DTensor.from_local(own.view([1] * len(placements)), self.mesh, placements, run_check=False)
        return sums.sum().full_tensor()  # pyright: ignore[reportAttributeAccessIssue]

    def replicated(self, tensor: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(tensor, self.mesh, self.whole, run_check=False)
