"""The classes of problem size that get a variant each. The native entry is generated from `RULES`."""

import math
from typing import NamedTuple

SIZE_CLASSES = ("general", "thin", "small", "deep", "vast", "tiny", "short")
"""Saved kernels hold these by number, so a new class goes at the end."""


class Rule(NamedTuple):
    """Holds if a count of blocks is in a range. `block` is a batch, M, N and K; None leaves one out."""

    size_class: str
    block: tuple[int | None, int | None, int | None, int | None]
    least: int = 0
    most: int = 2**63 - 1


RULES = (
    Rule("thin", (None, 1, None, None), most=32),
    Rule("tiny", (1, 128, 192, None), most=28),
    Rule("short", (None, 1, None, None), most=128),
    Rule("small", (1, 128, 192, None), most=99),
    Rule("vast", (1, 128, 192, 2048), least=4000),
    Rule("deep", (None, None, None, 1), least=2048),
)
"""As M alone grows, a GEMM meets at most five classes: it skips tiny or short, and deep or general."""


def size_class(batch: int, m: int, n: int, k: int) -> str:
    """The class of the first rule that holds, else "general"."""
    for rule in RULES:
        sizes = zip((batch, m, n, k), rule.block, strict=True)
        if rule.least <= math.prod(-(-size // block) for size, block in sizes if block) <= rule.most:
            return rule.size_class
    return "general"
