"""Undoes `contract-outputs` for a GEMM whose accumulators no tile of the target holds."""

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.attributes import get_attrs
from ...dialects.core.factors import ONE, PART, Axis
from ...dialects.core.types import type_of
from ...dialects.epi.matmul import plain_matmul_class
from ..indexing import widens
from ..rewriting import Builder
from ..schedule.mainloops import Destination
from .fitting import Misfit, TileFit


def unfold_misfits(function: epi.FuncOp, destination: Destination) -> None:
    """An `epi.gemm` may have been made for another target, or by hand."""
    fit = TileFit(function, destination.target)
    for op in [op for op in function.body.ops if isinstance(op, epi.GemmOp)]:
        try:
            fit.accumulators(destination.mainloops(op, widens(op.matmuls[0]))[0], len(op.matmuls), op.columns)
        except Misfit:
            _unfold(op)


def _unfold(gemm: epi.GemmOp) -> None:
    """Each B gets a matmul of its own, which splits follow."""
    b, columns = Builder(gemm), gemm.columns
    plain = plain_matmul_class(gemm.attr("grouped"), bool(gemm.matmuls[0].scales))
    attrs = {name: value for name, value in get_attrs(gemm).items() if name in plain.attrs}
    parts: list[SSAValue] = []
    for matmul in gemm.matmuls:
        whole = b.op(plain, matmul.operands, **attrs)
        for user in {use.operation for use in matmul.results[0].uses}:
            if isinstance(user, epi.JoinColumnsOp) and (tuple(user.operands), user.columns) == (
                matmul.results,
                columns,
            ):
                b.replace(user, [whole])
        parts += _split_columns(whole, columns, b)
    b.replace(gemm, parts)


def _split_columns(value: SSAValue, columns: Axis, b: Builder) -> list[SSAValue]:
    at = next((i for i, factor in enumerate(columns) if factor.source == PART), None)
    if at is None:
        return [value]
    *leading, _ = type_of(value).shape
    outer, inner, rest = (
        factors.size_of(columns[:at]),
        factors.size_of(columns[at:]),
        (*columns[:at], *columns[at + 1 :]),
    )
    grouped = value if outer == ONE else b.reshape(value, (*leading, outer, inner))
    location = b.built[-1].location
    split = b.insert(epi.SplitOp.build([grouped], {"axis": -1}, location=location, count=columns[at].count))
    parts = [b.reshape(each, (*leading, factors.size_of(rest))) for each in split.results]
    return [each for part in parts for each in _split_columns(part, rest, b)]
