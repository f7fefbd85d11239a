"""The `sum-matmuls` pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.attributes import get_attrs
from ...dialects.core.dims import Facts
from ...dialects.core.types import Element, type_of
from ...dialects.epi.gemm import MOST_ADDENDS, can_be_summed
from ..indexing import prologue_side
from ..operands import matmul_operands
from ..rewriting import Builder, epi_functions
from ..schedule.mainloops import Destination
from ..schedule.views import is_k_major
from ..simplify.dead_ops import erase_dead_ops
from .factored_terms import Factored, block_scaled, factored


@dataclass(frozen=True)
class SumMatmuls(ModulePass):
    """Make a sum of matmuls one `epi.gemm`, whose terms share an accumulator."""

    name = "sum-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            if Destination.of(function).backend == "cutedsl":
                for root in [each for each in function.body.ops if _is_sum(each) and not _is_inner(each)]:
                    _rewrite(root, function.facts)
                erase_dead_ops(function)


class _Term(NamedTuple):
    """A leaf of a tree of additions. It may be a `matmul`, times a `scale` or, in fp8, with `factors`."""

    value: SSAValue
    sign: int
    matmul: epi.Matmul | None
    scale: SSAValue | None
    factors: Factored | None = None

    @property
    def is_plain(self) -> bool:
        return self.sign > 0 and self.scale is None

    @property
    def has_prologue(self) -> bool:
        return self.matmul is not None and prologue_side(self.matmul) is not None


def _is_sum(op: object) -> bool:
    return (
        isinstance(op, epi.PointwiseOp)
        and op.mnemonic in ("add", "sub")
        and op.compute_element is Element.f32
    )


def _is_inner(op: Operation) -> bool:
    """Whether a sum is only a part of a larger one."""
    user = op.results[0].get_user_of_unique_use()
    return user is not None and _is_sum(user) and user.results[0].type == op.results[0].type


def _terms(root: Operation) -> Iterator[_Term]:
    work = [(root.results[0], 1)]
    while work:
        value, sign = work.pop()
        op = value.owner
        if isinstance(op, epi.PointwiseOp) and _is_sum(op) and (op is root or _is_inner(op)):
            work += [(op.operands[1], -sign if op.mnemonic == "sub" else sign), (op.operands[0], sign)]
        else:
            yield _term(value, sign, whole=value.type == root.results[0].type)


def _term(value: SSAValue, sign: int, whole: bool) -> _Term:
    if whole and isinstance(view := value.owner, epi.ReshapeOp) and value.has_one_use():
        return _term(view.operands[0], sign, whole)._replace(value=value)
    if whole and sign > 0 and (found := factored(value)):
        return _Term(value, sign, found.matmul, None, found)
    op, product, scale = value.owner, value, None
    if isinstance(op, epi.PointwiseOp) and op.mnemonic == "mul":
        scale, product = sorted(op.operands, key=lambda each: len(type_of(each).shape))
    source, used_once = product.owner, value.has_one_use() and product.has_one_use()
    if isinstance(source, epi.MatmulOp | epi.GroupedMatmulOp | epi.ScaledMatmulOp) and whole and used_once:
        (matmul,) = source.matmuls
        takes_factor = not (type_of(scale).shape or matmul.scales) if scale else sign > 0 or not matmul.scales
        side = prologue_side(matmul)
        if can_be_summed(matmul) and (side is None or (side and sign > 0 and not scale)) and takes_factor:
            return _Term(value, sign, matmul, scale)
    return _Term(value, sign, None, None)


def _mainloop_of(matmul: epi.Matmul, facts: Facts) -> tuple[object, ...]:
    """What the terms must share. Operands that lie another way would have to be copied."""
    majors = [bool(each.prologue) or is_k_major(each.index) for each in matmul_operands(matmul, facts)][:2]
    elements = [type_of(each).element for each in matmul.operands[:2]]
    blocks = [matmul.attr(name) for name in ("block_a", "block_b") if matmul.scales]
    return matmul.type, elements, matmul.ends, majors, blocks


def _summed(terms: Sequence[_Term], facts: Facts) -> list[_Term]:
    """The first plain matmul, and those that can join it.

    Only one can be scaled, as the scale applies to all that the accumulator holds so far. Matmuls of one A
    are left for `contract-outputs`, which loads it once. Only the first can have a prologue.
    """
    plain = [each for each in terms if each.matmul and each.is_plain]
    chosen = ([each for each in plain if each.has_prologue] or plain)[:1]
    for term in terms:
        matmuls = [each.matmul for each in chosen if each.matmul]
        if (
            term.matmul
            and not term.has_prologue
            and 0 < len(chosen) <= MOST_ADDENDS
            and (term.is_plain or all(each.is_plain for each in chosen))
            and all(each.operands[0] is not term.matmul.operands[0] for each in matmuls)
            and _mainloop_of(term.matmul, facts) == _mainloop_of(matmuls[0], facts)
        ):
            chosen.append(term)
    return chosen


def _rewrite(root: Operation, facts: Facts) -> None:
    terms = list(_terms(root))
    if len(summed := _summed(terms, facts)) < 2:
        return
    main, *addends = summed
    assert main.matmul is not None
    is_scaled = main.factors or main.matmul.scales
    if is_scaled and not Destination.of(root).mainloops(main.matmul.op, widens=False)[0].sums_scaled:
        return
    addends.sort(key=lambda each: each.is_plain)
    factor, scale = float(addends[0].sign), addends[0].scale
    if scale and isinstance(scale.owner, epi.ConstantOp):
        factor, scale = factor * scale.owner.attr("value"), None
    b = Builder(root)
    first, *others = [each.matmul for each in (main, *addends) if each.matmul]
    if main.factors:
        first, *others = block_scaled([each.factors for each in (main, *addends) if each.factors], b, facts)
    operands = [*first.operands, *(x for each in others for x in (*each.operands[:2], *each.scales))]
    attrs = get_attrs(first.op) | {
        "grouped": first.ends is not None or None,
        "addends": len(addends),
        "factor": None if factor == 1 else factor,
        "scaled": scale is not None or None,
    }
    gemm = b.op(epi.GemmOp, [*operands, *([scale] if scale else [])], **attrs)
    total = b.reshape(gemm, type_of(root.results[0]).shape)
    for term in terms:
        if term not in summed:
            total = b("add" if term.sign > 0 else "sub", total, term.value)
    b.replace(root, [total])
