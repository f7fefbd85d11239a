"""Sums such as `1 + tanh(x)`, where a constant hides a small absolute error of `tanh` or `erf` near zero."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ...dialects import epi
from ...dialects.core.types import Element
from ...dialects.reference.functions import propagate
from .ranges import ULP, Range, absolute

_ULPS = 4
_LARGEST_SHARE = 0.7
"""Of the constant. A term that is no larger cannot cancel it."""


class _Origin(IntEnum):
    CONSTANT = 0
    OTHER = 1
    SATURATING = 2  # a `tanh` or an `erf`, then only views and pointwise ops


def offset_sums(function: epi.FuncOp) -> dict[epi.EpiOp, int]:
    """Each sum that passes could simplify to one of these, and which of its operands is the constant."""
    sums: dict[epi.EpiOp, int] = {}

    def step(op: epi.EpiOp, origins: list[_Origin]) -> list[_Origin]:
        origin = max(origins, default=_Origin.CONSTANT)
        if isinstance(op, epi.MatmulLikeOp | epi.ReductionOp | epi.CompositeOp | epi.IotaOp | epi.DimOp):
            origin = _Origin.OTHER
        elif isinstance(op, epi.PointwiseOp) and op.compute_element is Element.f32:
            if op.mnemonic in ("tanh", "erf"):
                origin = _Origin.SATURATING
            elif op.mnemonic in ("add", "sub") and set(origins) == {_Origin.CONSTANT, _Origin.SATURATING}:
                sums[op] = origins.index(_Origin.CONSTANT)
        return [origin] * len(op.results)

    propagate(function, [_Origin.OTHER] * len(function.body.args), step)
    return sums


def offset_range(total: Range, operands: Sequence[Range], constant: int) -> Range:
    """`total` is the sum's range without this error."""
    size, term = (absolute(operands[i].converted(Element.f32)) for i in (constant, 1 - constant))
    hidden = (term.low <= _LARGEST_SHARE * size.high) & size.finite
    return total.padded(0, np.where(hidden, _ULPS * ULP * size.high, 0))
