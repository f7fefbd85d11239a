"""Sums of matmuls, which may share one accumulator. Each term then errs in proportion to all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.types import Element, type_of
from ...dialects.epi.gemm import can_be_summed
from ...dialects.epi.matmul import FP8
from ...dialects.reference.matmul import contract
from ...dialects.reference.types import Array
from .ranges import ANY_FLOAT, HUGE, TINY, ULP, Range
from .sums import F32_BITS, quantum_of, scaled_operands, truncations


class _Terms(NamedTuple):
    """A sum of `length` multiples of `quantum`, whose magnitudes add up to `mass`."""

    mass: Array
    quantum: float  # 0 if that is not known
    length: int = 1
    matmuls: int = 0
    is_promoted: bool = False  # then any factor may be applied to each partial sum

    @staticmethod
    def of(x: Range) -> "_Terms":
        x = x.converted(Element.f32)
        known = x.certain.all() and x.finite.all()
        return _Terms(
            np.where(x.finite, x.magnitude, 0), quantum_of(x.low).min(initial=np.inf) if known else 0
        )


def _is_promoted(matmul: epi.Matmul) -> bool:
    is_fp8 = type_of(matmul.operands[0]).element in FP8
    return is_fp8 and isinstance(matmul.op, epi.MatmulOp) and not matmul.attr("fast_accum")


def _may_share(matmul: epi.Matmul) -> bool:
    return can_be_summed(matmul) or _is_promoted(matmul)


class SharedAccumulators:
    """Follows the additions that come after matmuls, for a function with more than one."""

    def __init__(self, function: epi.FuncOp) -> None:
        self._applies = sum(map(_may_share, function.matmuls)) > 1
        self._terms: dict[SSAValue, _Terms] = {}

    def widened(self, op: epi.EpiOp, operands: Sequence[Range], result: Range) -> Range:
        """`result` is the op's range if it is computed alone."""
        if not self._applies or (terms := self._terms_of(op, operands, result.low.shape)) is None:
            return result
        self._terms[op.results[0]] = terms
        if terms.matmuls < 2 or op.mnemonic in ("mul", "reshape"):
            return result
        exact = (terms.mass < terms.quantum * 2.0**F32_BITS) & (terms.quantum >= TINY)
        padded = result.padded(0, np.where(exact, 0, truncations(terms.length) * ULP * terms.mass))
        return padded.replaced(terms.mass > HUGE, ANY_FLOAT)

    def _terms_of(self, op: epi.EpiOp, operands: Sequence[Range], shape: Sequence[int]) -> _Terms | None:
        if isinstance(op, epi.MatmulLikeOp):
            if len(op.results) > 1 or not _may_share(matmul := op.matmuls[0]):
                return None
            a, b = map(_Terms.of, scaled_operands(matmul, operands) if matmul.scales else operands[:2])
            mass = contract(matmul, a.mass, b.mass, [each.low for each in operands])
            return _Terms(mass, a.quantum * b.quantum, a.mass.shape[-1], 1, _is_promoted(matmul))
        known = [self._terms[each] for each in op.operands if each in self._terms]
        if known and isinstance(op, epi.ReshapeOp):
            return known[0]._replace(
                mass=np.broadcast_to(known[0].mass, operands[0].low.shape).reshape(shape)
            )
        is_promoted = any(each.is_promoted for each in known)
        is_scaling = op.mnemonic == "mul" and (is_promoted or not all(type_of(x).shape for x in op.operands))
        if not (is_scaling or op.mnemonic in ("add", "sub")) or not known:
            return None
        a, b = (
            self._terms.get(value) or _Terms.of(x) for value, x in zip(op.operands, operands, strict=True)
        )
        mass, quantum = (
            (a.mass * b.mass, a.quantum * b.quantum)
            if is_scaling
            else (a.mass + b.mass, min(a.quantum, b.quantum))
        )
        return _Terms(mass, quantum, a.length + b.length, a.matmuls + b.matmuls, is_promoted and is_scaling)
