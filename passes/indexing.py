"""Index arithmetic on `epi` ops, which both fusion and the conversion to `tile` use."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import OpResult, SSAValue

from ..dialects import epi, tile
from ..dialects.core import factors
from ..dialects.core.diagnostics import error
from ..dialects.core.dims import Dim, Facts, product
from ..dialects.core.factors import PART, Axis, Factor, Index, TileNumber
from ..dialects.core.types import Element, type_of
from .schedule.tiling import Group


def element_count(value: SSAValue) -> Dim:
    return product(type_of(value).shape)


def through_view(value: SSAValue, index: Index, facts: Facts) -> Index | None:
    """The same element in the operand of a transpose, reshape or split, if factors can say which."""
    match op := value.owner:
        case epi.TransposeOp():
            return factors.transposed(index)
        case epi.ReshapeOp():
            return factors.reshaped(index, type_of(op.operands[0]).shape, facts)
        case epi.SplitOp():
            assert isinstance(value, OpResult)
            part = Factor.of(value.index, len(op.results))
            return factors.replaced(index, op.axis, factors.axis(part, *index[op.axis]))
        case _:
            return None


def accumulator_index(matmul: epi.Matmul, columns: Axis) -> Index:
    """The element of a matmul's result that the point (b, m, n) holds, given its column."""
    *batch, rows, _ = matmul.type.shape
    return (*factors.row_major("b", batch), factors.axis(Factor.of("m", rows)), columns)


def prologue_side(matmul: epi.Matmul) -> int | None:
    """0 if A has a prologue, and 1 if B has."""
    return next((side for side in range(2) if isinstance(matmul.operands[side].owner, epi.PrologueOp)), None)


def has_blocked_scales(matmul: epi.Matmul) -> bool:
    return bool(matmul.scales) and matmul.attr("scale_layout") == "blocked"


def _is_microscaled(matmul: epi.Matmul) -> bool:
    blocks = (matmul.attr(name) for name in ("block_a", "block_b"))
    return bool(matmul.scales) and tile.is_microscaled(matmul.operands[0], matmul.scales, *blocks)


def widens(matmul: epi.Matmul) -> bool:
    """As `tile.MatmulOp.widens`."""
    return _is_microscaled(matmul) or type_of(matmul.operands[0]).element is Element.f4E2M1FN


def check_scales(matmul: epi.Matmul) -> None:
    """Raises CompileError for scales that only the interpreter can apply."""
    if not matmul.scales or _is_microscaled(matmul):
        return
    element = type_of(matmul.operands[0]).element
    if reason := tile.scaling_objection(element, matmul.attr("block_a"), matmul.attr("block_b")):
        raise error(matmul.op, reason)
    if has_blocked_scales(matmul):
        raise error(
            matmul.op, "blocked scales are not supported on the GPU, except for MXFP8, MXFP4 and NVFP4"
        )


def scale_extents(matmul: epi.Matmul, facts: Facts) -> dict[str, Dim]:
    """How many blocks a scaled matmul has along each axis. `sk` is A's."""
    (rows, depth), columns = type_of(matmul.operands[0]).shape[-2:], matmul.type.shape[-1]
    sizes = (*matmul.attr("block_a"), matmul.attr("block_b")[1])
    blocks = zip(("sm", "sk", "sj"), (rows, depth, columns), sizes, strict=True)
    return {name: facts.simplify(extent.ceildiv(size)) for name, extent, size in blocks}


def without_axes(index: Index, axes: Sequence[int]) -> Index:
    """The index of a reduction's result, given its operand's."""
    return tuple(() if i in axes else axis for i, axis in enumerate(index))


def reduced_group(index: Index, axes: Sequence[int], domain: Mapping[str, Dim]) -> Group | None:
    """The rows and columns of a GEMM that reducing these axes combines, unless they are not adjacent."""
    before, after = (
        [factors.granularity(each, name, domain[name]) for name in tile.AXES]
        for each in (index, without_axes(index, axes))
    )
    if not (after[0] and after[1] and before[0] and before[1]):
        return None
    return Group((after[0], after[1]), (before[0], before[1]))


def crosses_batches(index: Index, axes: Sequence[int]) -> bool:
    return "b" in factors.sources(index[axis] for axis in axes)


def has_narrow_positions(index: Index, axes: Sequence[int]) -> bool:
    """Whether a position in a GEMM's group fits 32 bits, as one coordinate does. Those compare faster."""
    return len(set(factors.sources(index[axis] for axis in axes)) - {PART}) < 2


def partial_shares(
    index: Index,
    axes: Sequence[int],
    group: Group,
    domain: Mapping[str, Dim],
    tiles: Callable[[str, Dim], Dim],
) -> Axis:
    """What tells a group's partial results apart: the batches that it reduces, and the tiles that it spans.

    `tiles` gives the size that counts the tiles in so many positions of an axis.
    """
    shares = [factor for axis in axes for factor in index[axis] if factor.source == "b"]
    for i, name in enumerate(tile.AXES):
        if group.reduces(i) and group.fills_tile(i, domain[name]):
            shares.append(Factor.of(TileNumber(name), tiles(name, group.size[i])))
    return tuple(shares)
