"""The NumPy meaning of `softmax`, `topk` and `random`."""

import math
from collections.abc import Sequence

import numpy as np

from ..epi.composite import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, UNIFORM_BITS
from .types import Array

_WORD, _LOW = np.uint64(32), np.uint64(0xFFFFFFFF)


def softmax(values: Array, axis: int) -> Array:
    wide = values.astype(np.float64)
    with np.errstate(all="ignore"):
        weights = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
        return weights / weights.sum(axis, keepdims=True)


def top_positions(values: Array, k: int) -> Array:
    """NumPy sorts NaN last, and the reversal puts the first of equal values there too."""
    ascending = np.argsort(values[..., ::-1], kind="stable")
    return values.shape[-1] - 1 - ascending[..., ::-1][..., :k].astype(np.int64)


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Each uint64 holds a word of 32 bits."""
    (a, b, c, d), multipliers = counter, list(map(np.uint64, PHILOX_MULTIPLIERS))
    for _ in range(PHILOX_ROUNDS):
        first, second = a * multipliers[0], c * multipliers[1]
        a, b, c, d = second >> _WORD ^ b ^ key[0], second & _LOW, first >> _WORD ^ d ^ key[1], first & _LOW
        key = [each + np.uint64(step) & _LOW for each, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


def uniform(shape: Sequence[int], seed: Array, offset: Array) -> Array:
    def words(number: Array) -> list[Array]:
        bits = np.asarray(number).astype(np.int64).astype(np.uint64)
        return [bits & _LOW, bits >> _WORD]

    count = math.prod(shape)
    blocks = philox([*words(np.arange(-(-count // 4))), *words(offset)], words(seed))
    bits = np.stack(blocks, axis=-1).ravel()[:count] >> np.uint64(32 - UNIFORM_BITS)
    return ((bits + 0.5) * 2.0**-UNIFORM_BITS).astype(np.float32).reshape(shape)
