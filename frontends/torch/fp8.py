"""`convert_to_fp8`: which of a model's linear layers take the fp8 block recipe."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from .fp8_linear import DTYPES, Fp8Linear
from .fp8_matmul import BLOCK
from .loss_shards import is_distributed

_NUMBERED = re.compile(r"(?<![^.])[0-9]+(?=\.)")
"""A block's number in a layer's name."""


@dataclass(frozen=True)
class Fp8Conversion:
    """The names of the linear layers that are now in fp8, and of the others with the reason for each."""

    converted: tuple[str, ...]
    left: dict[str, str]

    def __str__(self) -> str:
        """Repeated layers share a line."""
        lines = Counter(
            f"left {_NUMBERED.sub('*', name) or 'the model'}: {reason}" for name, reason in self.left.items()
        )
        head = f"{len(self.converted)} of {len(self.converted) + len(self.left)} linear layers are in fp8"
        return "\n".join([head, *(line + f" [{n} times]" * (n > 1) for line, n in lines.items())])


def _why_left(layer: nn.Linear) -> str | None:
    if is_distributed(layer.weight):
        return "its weight is a DTensor; convert before fully_shard"
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may compute something else than nn.Linear"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if layer.weight.dtype not in DTYPES:
        return f"its weight is {layer.weight.dtype}, and the recipe takes bf16, f16 or f32"
    for name, size in (("in_features", layer.in_features), ("out_features", layer.out_features)):
        if size % BLOCK or not size:
            return f"{name} = {size} is not a positive multiple of {BLOCK}"
    return None


def convert_to_fp8(model: nn.Module, filter: Callable[[nn.Linear, str], bool] | None = None) -> Fp8Conversion:
    """Gives linear layers DeepSeek-V3's block recipe, in place. Parameters, hooks and `state_dict` stay.

    `filter(layer, name)` says whether to convert a layer. One that is already in fp8 stays so.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model needs an nn.Module, got {type(model).__name__}")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter needs a function of a layer and its name, got {filter!r}")
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    left = {}
    for name, layer in layers.items():
        if isinstance(layer, Fp8Linear):
            continue
        if reason := "the filter refused it" if filter and not filter(layer, name) else _why_left(layer):
            left[name] = reason
    converted = tuple(name for name in layers if name not in left)
    for name in converted:  # only now, so that a filter which raises leaves the model as it was
        if not isinstance(layers[name], Fp8Linear):
            layers[name].__class__ = Fp8Linear
    return Fp8Conversion(converted, left)
