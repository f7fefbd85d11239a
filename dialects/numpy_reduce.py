"""The NumPy meaning of reductions."""

import math

import numpy as np

from .numpy_types import Array


def grouped(values: Array, axes: tuple[int, ...]) -> Array:
    """`values` with size 1 on `axes`, and their elements in row-major order along one more axis."""
    kept = [1 if axis in axes else size for axis, size in enumerate(values.shape)]
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    return moved.reshape(*kept, math.prod(values.shape[axis] for axis in axes))


def reduce_last(kind: str, groups: Array) -> Array:
    """Reduces the last axis away. Floats give float64, and integers wrap in their own type."""
    is_float = groups.dtype.kind == "f"
    if is_float:
        groups = groups.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        match kind:
            case "sum" | "prod":
                return getattr(np, kind)(groups, axis=-1, dtype=groups.dtype)
            case "mean":
                return groups.sum(axis=-1) / groups.shape[-1]
            case "max":
                return groups.max(axis=-1, initial=-np.inf if is_float else np.iinfo(groups.dtype).min)
            case "min":
                return groups.min(axis=-1, initial=np.inf if is_float else np.iinfo(groups.dtype).max)
            case "logsumexp":
                top = groups.max(axis=-1, initial=-np.inf)
                shift = np.where(np.isfinite(top), top, 0)
                return np.log(np.exp(groups - shift[..., None]).sum(axis=-1)) + shift
            case "argmax" | "argmin" if groups.shape[-1] == 0:
                return np.full(groups.shape[:-1], -1, np.int64)
            case _:
                return getattr(np, kind)(groups, axis=-1)
