"""The NumPy meaning of reductions."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.types import type_of
from ..epi.reduce import WITH_POSITIONS, CombineOp, PartialReduceOp
from .types import DTYPES, Array, convert

_STATE_KIND = {"mean": "sum", "argmax": "max", "argmin": "min"}
"""The reduction that gives a share's value, where that is not the kind itself."""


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


def partial_results(op: PartialReduceOp, groups: Array, shares: int) -> list[Array]:
    """The states of `shares` runs of each group's elements. `groups` has those along its last axis."""
    rows = groups.reshape(math.prod(groups.shape[:-1]), groups.shape[-1])
    states = [np.empty((len(rows), shares), DTYPES[type_of(value).element]) for value in op.results]
    for share, positions in enumerate(np.array_split(np.arange(rows.shape[1]), shares) if shares else ()):
        run = rows[:, positions]
        states[0][:, share] = convert(
            reduce_last(_STATE_KIND.get(op.kind, op.kind), run), type_of(op.results[0]).element
        )
        if op.kind in WITH_POSITIONS:
            nowhere = np.iinfo(states[1].dtype).max
            states[1][:, share] = positions[reduce_last(op.kind, run)] if positions.size else nowhere
    return states if op.attr("share_axis") else [state.T for state in states]


def combined(op: CombineOp, states: Sequence[Array], group_size: int) -> Array:
    """A vector with each group's result."""
    kind: str = op.attr("kind")
    values, *positions = states if op.attr("share_axis") else [state.T for state in states]
    total = reduce_last(_STATE_KIND.get(kind, kind), values > 0 if kind in ("any", "all") else values)
    if kind not in WITH_POSITIONS:
        with np.errstate(all="ignore"):
            return total / np.float64(group_size) if kind == "mean" else total
    nowhere, is_best = np.iinfo(positions[0].dtype).max, (values == total[:, None]) | (values != values)
    first = np.where(is_best, positions[0], nowhere).min(axis=-1, initial=nowhere)
    return np.where(first == nowhere, -1, first)
