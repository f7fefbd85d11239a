"""The NumPy meaning of matrix multiplication."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from ..core import factors
from ..core.factors import PART, Axis
from ..epi import Matmul
from ..epi.matmul import scale_layout
from .types import Array


def blocked_offsets(rows: int, columns: int) -> Array:
    """Where each element of a matrix goes in the `to_blocked` layout."""
    r, c = np.ogrid[:rows, :columns]
    return 512 * (r // 128 * -(-columns // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


def clamped_ends(ends: Array, limit: int) -> Array:
    """Group ends that never decrease and lie between 0 and `limit`."""
    return np.maximum.accumulate(np.clip(ends.astype(np.int64), 0, limit))


def groups_of(ends: Array, rows: Array) -> Array:
    """For each row, the first group whose end lies past it, or else the last."""
    return np.asarray(np.searchsorted(np.maximum.accumulate(ends[:-1]), rows, side="right"), np.int32)


def spread_scales(op: Matmul, side: int, scales: Array, shape: tuple[int, ...]) -> Array:
    """The scale of each element of operand `side`, which has this shape."""
    return spread(
        scales, op.attr(("block_a", "block_b")[side]), scale_layout(op.attr("scale_layout"), side), shape
    )


def spread(scales: Array, block: Sequence[int], layout: str, shape: tuple[int, ...]) -> Array:
    if layout != "plain":
        rows, columns = (-(-extent // size) for extent, size in zip(shape[-2:], block, strict=True))
        scales = scales[
            ..., blocked_offsets(rows, columns) if layout == "blocked" else blocked_offsets(columns, rows).T
        ]
    r, c = np.ogrid[: shape[-2], : shape[-1]]
    return scales[..., r // block[0], c // block[1]]


def contract(op: Matmul, a: Array, b: Array, operands: Sequence[Array]) -> Array:
    """`a` times `b`, which are float64, in groups if the op has group ends."""
    if op.grouped_axis is None:
        return a @ b
    by_rows = op.grouped_axis == "m"
    ends = clamped_ends(operands[2], a.shape[0 if by_rows else 1])
    result = np.zeros((*(() if by_rows else ends.shape), a.shape[0], b.shape[-1]))
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if by_rows:
            result[start:end] = a[start:end] @ b[group]
        else:
            result[group] = a[:, start:end] @ b[start:end]
    return result


def matmul(op: Matmul, operands: Sequence[Array]) -> Array:
    """The result in float64. That is exact for bytes, as their sums stay far below 2^53."""
    sides = [operand.astype(np.float64) for operand in operands[:2]]
    for side, scales in enumerate(operands[-2:] if op.scales else ()):
        sides[side] *= spread_scales(op, side, scales.astype(np.float64), sides[side].shape)
    return contract(op, sides[0], sides[1], operands)


def part_columns(columns: Axis, sizes: Mapping[str, int]) -> Array:
    """For each part that `columns` makes, the numbers of its columns in the whole."""
    shape = [factor.size.evaluate(sizes) for factor in columns]
    parts = [i for i, factor in enumerate(columns) if factor.source == PART]
    numbers = np.moveaxis(np.arange(np.prod(shape, dtype=np.int64)).reshape(shape), parts, range(len(parts)))
    return numbers.reshape(count := factors.part_count(columns), numbers.size // count)
