"""Sums of matmuls, which may share one accumulator. Each term then errs in proportion to all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.types import Element, type_of
from ...dialects.epi.gemm import can_be_summed
from ...dialects.reference.matmul import contract
from ...dialects.reference.types import Array
from .ranges import ANY_FLOAT, HUGE, TINY, ULP, Range
from .sums import F32_BITS, quantum_of, truncations


class _Terms(NamedTuple):
    """A sum of `length` multiples of `quantum`, whose magnitudes add up to `mass`."""

    mass: Array
    quantum: float  # 0 if that is not known
    length: int = 1
    matmuls: int = 0

    @staticmethod
    def of(x: Range) -> "_Terms":
        x = x.converted(Element.f32)
        known = x.certain.all() and x.finite.all()
        return _Terms(
            np.where(x.finite, x.magnitude, 0), quantum_of(x.low).min(initial=np.inf) if known else 0
        )


class SharedAccumulators:
    """Follows the additions that come after matmuls, for a function with more than one."""

    def __init__(self, function: epi.FuncOp) -> None:
        self._applies = sum(map(can_be_summed, function.matmuls)) > 1
        self._terms: dict[SSAValue, _Terms] = {}

    def widened(self, op: epi.EpiOp, operands: Sequence[Range], result: Range) -> Range:
        """`result` is the op's range if it is computed alone."""
        if not self._applies or (terms := self._terms_of(op, operands)) is None:
            return result
        self._terms[op.results[0]] = terms
        if terms.matmuls < 2 or op.mnemonic == "mul":
            return result
        exact = (terms.mass < terms.quantum * 2.0**F32_BITS) & (terms.quantum >= TINY)
        padded = result.padded(0, np.where(exact, 0, truncations(terms.length) * ULP * terms.mass))
        return padded.replaced(terms.mass > HUGE, ANY_FLOAT)

    def _terms_of(self, op: epi.EpiOp, operands: Sequence[Range]) -> _Terms | None:
        if isinstance(op, epi.MatmulLikeOp):
            if len(op.results) > 1 or not can_be_summed(matmul := op.matmuls[0]):
                return None
            a, b = map(_Terms.of, operands[:2])
            mass = contract(matmul, a.mass, b.mass, [each.low for each in operands])
            return _Terms(mass, a.quantum * b.quantum, a.mass.shape[-1], 1)
        is_scaling = op.mnemonic == "mul" and not all(type_of(each).shape for each in op.operands)
        if not (is_scaling or op.mnemonic in ("add", "sub")) or not self._terms.keys() & set(op.operands):
            return None
        a, b = (
            self._terms.get(value) or _Terms.of(x) for value, x in zip(op.operands, operands, strict=True)
        )
        mass, quantum = (
            (a.mass * b.mass, a.quantum * b.quantum)
            if is_scaling
            else (a.mass + b.mass, min(a.quantum, b.quantum))
        )
        return _Terms(mass, quantum, a.length + b.length, a.matmuls + b.matmuls)
