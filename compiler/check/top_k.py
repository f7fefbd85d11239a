"""The ranges of the results of `topk`."""

import numpy as np

from ...dialects.reference.composite import top_positions
from .ranges import Range


def top_k_ranges(operand: Range, k: int) -> list[Range]:
    """The value of each rank can only rise with any element, so it lies between those of the two ends.

    Its position is that of any element whose range meets its own, unless all of those are certain.
    """
    least = operand.low  # NaN where only that is allowed, which ranks highest
    most = np.where(operand.nan, np.nan, operand.high) if operand.is_float else operand.high
    positions = top_positions(least, k)
    low = np.take_along_axis(least, positions, -1)
    high = np.take_along_axis(most, top_positions(most, k), -1)

    every, firsts, lasts = np.arange(least.shape[-1]), [], []
    for rank in range(k):
        at = (..., slice(rank, rank + 1))
        meets = ~_below(most, low[at]) & ~_below(high[at], least)
        unsure = (meets & ~operand.certain).any(-1, keepdims=True)
        first = np.where(meets, every, len(every)).min(-1, keepdims=True)
        firsts.append(np.where(unsure, first, positions[at]))
        lasts.append(np.where(unsure, (meets * every).max(-1, keepdims=True), positions[at]))
    nan = np.isnan(high)
    values = Range.of(low, np.where(nan & ~np.isnan(low), np.inf, high) if operand.is_float else high, nan)
    return [values, Range.of(np.concatenate(firsts, -1), np.concatenate(lasts, -1))]


def _below(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a < b) | (np.isnan(b) & ~np.isnan(a))
