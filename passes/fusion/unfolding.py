"""Undoes `contract-outputs`, `sum-matmuls` and the `fuse-` passes where the target cannot follow them."""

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
from .fuse_operands import unmark_unsupported
from .fuse_prologues import dissolve_unsupported


def unfold_misfits(function: epi.FuncOp, destination: Destination) -> None:
    """An `epi.gemm` may have been made for another target, or by hand."""
    fit = TileFit(function, destination.target)
    unmark_unsupported(function, destination)
    dissolve_unsupported(function, destination)
    for op in [op for op in function.body.ops if isinstance(op, epi.GemmOp)]:
        try:
            mainloop = destination.mainloops(op, widens(op.matmuls[0]))[0]
            fit.accumulators(mainloop, op.matmuls, op.columns)
            refused = bool(op.matmuls[0].scales) and not mainloop.sums_scaled
            fits = not op.addends or (destination.backend == "cutedsl" and not refused)
        except Misfit:
            fits = False
        if not fits:
            unfold(op)


def unfold(gemm: epi.GemmOp) -> None:
    """Each B gets a matmul of its own, which additions and splits follow."""
    b, columns = Builder(gemm), gemm.columns
    plain = plain_matmul_class(gemm.attr("grouped"), bool(gemm.matmuls[0].scales))
    attrs = {name: value for name, value in get_attrs(gemm).items() if name in plain.attrs}
    parts: list[SSAValue] = []
    for matmul in gemm.matmuls:
        whole = b.op(plain, matmul.operands, **attrs)
        for number, addend in enumerate(gemm.addends):
            term = b.op(plain, addend.operands, **attrs)
            for factor in filter(None, (gemm.scale, _factor(gemm, b)) if number == 0 else ()):
                term = b("mul", term, factor)
            whole = b("add", whole, term)
        for user in {use.operation for use in matmul.results[0].uses}:
            if isinstance(user, epi.JoinColumnsOp) and (tuple(user.operands), user.columns) == (
                matmul.results,
                columns,
            ):
                b.replace(user, [whole])
        parts += _split_columns(whole, columns, b)
    b.replace(gemm, parts)


def _factor(gemm: epi.GemmOp, b: Builder) -> SSAValue | None:
    return None if gemm.attr("factor") == 1 else b.op(epi.ConstantOp, [], value=float(gemm.attr("factor")))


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
