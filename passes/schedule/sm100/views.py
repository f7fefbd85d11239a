"""Tensors as CUTLASS's stock kernels take them: one stride for each of a GEMM's coordinates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ....backends.plan import Piece
from ....dialects import tile
from ....dialects.core import factors
from ....dialects.core.diagnostics import error
from ....dialects.core.dims import Dim, Facts
from ....dialects.core.factors import ONE, Factor, Index
from ....dialects.core.types import Element, type_of
from ...emit.evt.limits import OTHER_BACKEND
from ..views import TensorView

_ZERO = Dim.of(0)
_Run = list[tuple[Factor, Piece]]
Kind = Literal["Matrix", "RowVector", "ColumnVector"]
_DIMS: dict[Kind, str] = {"Matrix": "nm", "RowVector": "n", "ColumnVector": "m"}


def _pieces(index: Index) -> tuple[list[Dim], _Run] | None:
    """The origin and the other factors, unless an axis has two constants whose sum is no `Dim`."""
    origin, rest = [], []
    for position, axis in enumerate(index):
        starts = [w * f.source for f, w in factors.weighted(axis) if isinstance(f.source, int) and f.source]
        if len(starts) > 1 and any(each.literal is None for each in starts):
            return None
        origin.append(starts[0] if len(starts) == 1 else Dim.of(sum(each.literal or 0 for each in starts)))
        varying = (each for each in factors.weighted(axis) if not isinstance(each[0].source, int))
        rest += [(factor, Piece(position, weight, factor.size)) for factor, weight in varying]
    return origin, rest


def _run(pieces: _Run, name: str, extent: Dim, facts: Facts) -> _Run:
    """A coordinate's pieces, slowest first. Digits that the index lacks get pieces that do not move."""
    own = [each for each in pieces if each[0].source == name]
    run: _Run = []
    span = ONE
    while own or span != extent:
        fastest = (each for each in own if all(facts.quotient(f.step, each[0].step) for f, _ in own))
        following = next(fastest, None)
        reach = following[0].step if following else extent
        if reach != span:
            run.insert(0, (Factor(name, span, reach / span), Piece(0, _ZERO, reach / span)))
        if following:
            own.remove(following)
            run.insert(0, following)
        span = run[0][0].span
    return run


def _batch(pieces: _Run, kernel: tile.KernelOp) -> list[_Run]:
    """The dimension of the batch, unless all batches share the tensor."""
    shared = all(factor.source != "b" for factor, _ in pieces)
    return [] if shared else [_run(pieces, "b", kernel.domain["b"], kernel.facts)]


def _operand_pieces(op: tile.MatmulOp, index: Index) -> tuple[list[Dim], _Run]:
    if (found := _pieces(index)) is None:
        raise error(op, f"the evt backend cannot take a part of a part of an operand here; {OTHER_BACKEND}")
    return found


def operand_view(op: tile.MatmulOp, side: int, k_major: bool) -> TensorView:
    kernel, (origin, pieces) = op.kernel, _operand_pieces(op, op.indices[side])
    extents = {"k": kernel.domain["k"], "mj"[side]: kernel.domain["mn"[side]]}
    runs = [_run(pieces, name, extent, kernel.facts) for name, extent in extents.items()]
    view = TensorView.of(origin, [*runs[:: 1 if k_major else -1], *_batch(pieces, kernel)])
    if op.elements[side] is not Element.f4E2M1FN:
        return view
    pairs = replace(view.dims[0][-1], size=ONE) if view.dims[0] else None
    if pairs != Piece(len(origin) - 1, ONE, ONE) or not kernel.facts.quotient(view.dims[0][-1].size, 2):
        raise error(op, f"the evt backend needs fp4 operands whose pairs lie along K; {OTHER_BACKEND}")
    return view.halved()


def is_blocked(op: tile.MatmulOp, side: int) -> bool:
    """Whether an operand's scales are in the `to_blocked` form."""
    index, extents = op.scale_index(side)
    across, along = (Factor.of(name, extents[name]) for name in (("sm", "sj")[side], "sk"))
    own = (factor for factor in factors.flat(index) if factor.source in (across.source, along.source))
    return factors.axis(*own) == tile.blocked_axis(across, along, op.kernel.facts)


def scales_view(op: tile.MatmulOp, side: int) -> TensorView:
    """Blocked scales, as one run for each batch."""
    origin, pieces = _operand_pieces(op, op.scale_index(side)[0])
    run = [each for each in pieces if each[0].source != "b"]
    return TensorView.of(origin, [run, *_batch(pieces, op.kernel)])


def _whole(kernel: tile.KernelOp, names: Sequence[str]) -> factors.Axis:
    return factors.axis(*(Factor.of(name, kernel.domain[name]) for name in names if name in kernel.domain))


def kind_of(op: tile.AccessOp) -> Kind | None:
    """The stock node that can make an access, if the tensor's contiguous axis suits one."""
    kernel, flat = op.kernel, factors.flat(op.index)
    if len(op.values) > 1 or type_of(op.tensor).element.bits in (4, 64) or _pieces(op.index) is None:
        return None
    varying = tuple(factor for factor in flat if not isinstance(factor.source, int))
    if isinstance(op, tile.StoreOp):
        return "Matrix" if flat == _whole(kernel, "bmn") else None
    if not flat or flat[-1:] != varying[-1:]:
        return None
    for kind, names in _DIMS.items():
        whole = _whole(kernel, names[::-1])
        if len(whole) == len(names) and varying in (whole, _whole(kernel, "b") + whole):
            # The rows of a temporary are padded, so a column of one is not contiguous.
            return None if kind != "Matrix" and isinstance(op.tensor.owner, tile.BufferOp) else kind
    return None


def access_view(op: tile.AccessOp, kind: Kind) -> TensorView:
    kernel, found = op.kernel, _pieces(op.index)
    assert found is not None
    origin, pieces = found
    runs = [_run(pieces, name, kernel.domain[name], kernel.facts) for name in _DIMS[kind]]
    return TensorView.of(origin, [*runs, *_batch(pieces, kernel)])
