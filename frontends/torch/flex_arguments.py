"""The arguments of PyTorch's own `flex_gemm`, in fgc's terms. Dynamo traces these functions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F

from . import private
from .loss_shards import is_distributed

Settings = tuple[bool, bool, bool, tuple[tuple[str, Any], ...]]
"""`fast_math`, `tune`, `interpreter` and the schedule, as constants that Dynamo can hold."""

_FLAGS = ("fast_math", "tuned", "autotune", "interpreter")

# The fields of QuACK's `GemmConfig`, which PyTorch's `config` holds, where they are not a schedule's too.
_RENAMED_FIELDS = {
    "is_dynamic_persistent": "dynamic",
    "swap_ab": "swap",
    "max_swizzle_size": "raster_swizzle",
}
_FIXED_FIELDS = {"tile_k": None, "num_warps": None, "cluster_k": 1, "use_tma_gather": False}
_TILE_SCHEDULER_FIELDS = ("is_dynamic_persistent", "max_swizzle_size")
_TCGEN05_GENERATIONS = (10, 11)


def _schedule(config: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """CUTLASS schedules the tiles of a tcgen05 kernel, so a config for such a GPU does not pin that."""
    is_tcgen05 = config.get("device_capacity") in _TCGEN05_GENERATIONS
    pins = []
    for name, value in config.items():
        if name in _FIXED_FIELDS:
            if value != _FIXED_FIELDS[name]:
                raise ValueError(f"fgc takes only {_FIXED_FIELDS[name]} for {name} in config, got {value!r}")
        elif name != "device_capacity" and not (is_tcgen05 and name in _TILE_SCHEDULER_FIELDS):
            literal = operator.index(value) if type(value) is int else value  # Dynamo then guards on it
            pins.append((_RENAMED_FIELDS.get(name) or name, literal))
    return tuple(pins)


def settings_of(options: Mapping[str, Any]) -> Settings:
    for name, value in options.items():
        if name not in (*_FLAGS, "config", "backend"):
            raise ValueError(
                f"flex_gemm has no kernel option {name!r}; it has backend, config, {', '.join(_FLAGS)}"
            )
        if name in _FLAGS and not isinstance(value, bool):
            raise TypeError(f"the kernel option {name} needs True or False, got {value!r}")
    config = options.get("config") or {}
    if not isinstance(config, Mapping):
        raise TypeError(f"the kernel option config needs a dict, got {type(config).__name__}")
    tune = options.get("tuned", False) or options.get("autotune", False)
    return options.get("fast_math", False), tune, options.get("interpreter", False), _schedule(config)


def gemm_call(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    """A call that can be traced.

    PyTorch wants all tensors in `gemm_args`, so the two scales follow each other there, although a recipe
    stands between them in the function's signature.
    """
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"gemm_args needs a tuple of the matmul's arguments, got {type(args).__name__}")
    if any(map(is_distributed, args)):
        raise TypeError("flex_gemm takes no DTensor; give it each rank's own tensors, as local_map does")
    is_grouped = op is F.scaled_grouped_mm  # pyright: ignore[reportAttributeAccessIssue]
    has_recipes = is_grouped or op is F.scaled_mm  # pyright: ignore[reportAttributeAccessIssue]
    if has_recipes and len(args) == 4 and "scale_b" not in kwargs:
        args, kwargs = args[:3], {**kwargs, "scale_b": args[3]}
    return private.scaled_grouped_mm if is_grouped else op, args, kwargs
