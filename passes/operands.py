"""How a mainloop reaches a matmul's operands in memory, through the views that lie between."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from xdsl.ir import BlockArgument, Operation, SSAValue

from ..dialects import epi, tile
from ..dialects.core import factors
from ..dialects.core.dims import Dim, Facts
from ..dialects.core.factors import Factor, Index
from ..dialects.core.types import Element, TensorType, type_of
from .graph import reachable
from .indexing import has_blocked_scales, scale_extents, through_view, widens


@dataclass(frozen=True)
class Operand:
    """A, B or their scales: the `value` that must be in memory, and its index as `tile.matmul` has it."""

    value: SSAValue
    index: Index
    views: tuple[SSAValue, ...] = ()  # from the matmul's own operand down to `value`, which is not among them
    origin: tuple[Dim, ...] | None = None  # where a slice starts along each axis
    gathered: str | None = None  # the coordinate that `positions` maps to a row of `value`
    positions: SSAValue | None = None

    @property
    def prologue(self) -> epi.PrologueOp | None:
        """With one, the mainloop computes `value`, from the function's arguments and earlier kernels."""
        return self.value.owner if isinstance(self.value.owner, epi.PrologueOp) else None

    @property
    def in_memory(self) -> list[SSAValue]:
        return [] if self.prologue else [self.value, *([self.positions] if self.positions else [])]


def sources_of(values: Iterable[SSAValue]) -> set[SSAValue]:
    """These values, and all whose elements go into them, as far back as arguments and kernels' results."""

    def operands(value: SSAValue) -> Iterable[SSAValue]:
        op = value.owner
        return op.operands if isinstance(op, epi.EpiOp) and not isinstance(op, epi.IotaOp) else ()

    return reachable(values, operands)


def matmul_operands(matmul: epi.Matmul, facts: Facts, fold: bool = False) -> Iterator[Operand]:
    """A, B and any scales. With `fold`, the batch is part of `m`."""
    grouped = matmul.ends is not None
    batch = () if grouped else matmul.type.shape[:-2]
    values = (*matmul.operands[:2], *matmul.scales)
    for value, names in zip(values, (("m", "k"), ("k", "j"), ("sm", "sk"), ("sk", "sj")), strict=False):
        shape = type_of(value).shape
        if "sk" in names and has_blocked_scales(matmul):
            extents = scale_extents(matmul, facts)
            across, along = (Factor.of(name, extents[name]) for name in sorted(names, key="sk".__eq__))
            matrix = [tile.blocked_axis(across, along, facts)]
        else:
            matrix = [factors.axis(Factor.of(*each)) for each in zip(names, shape[-2:], strict=True)]
        if matmul.grouped_axis:
            leading = factors.row_major("g", shape[: -len(matrix)])
        else:
            leading = factors.row_major("b", batch)
        if fold and names[0] in ("m", "sm"):
            *leading, matrix[0] = factors.row_major(names[0], (*batch, shape[-2]))
        operand = Operand(value, factors.broadcast_from((*leading, *matrix), shape))
        extents = {} if "sk" in names or widens(matmul) else dict(zip(names, shape[-2:], strict=True))
        is_scale = "sk" in names and not widens(matmul)
        while (inner := _inner(operand, extents, is_scale, facts)) is not None:
            operand = inner
        yield operand


def read_from_memory(op: epi.MatmulLikeOp, facts: Facts) -> list[SSAValue]:
    operands = (each for matmul in op.terms for each in matmul_operands(matmul, facts))
    others = filter(None, (op.matmuls[0].ends, op.scale))
    return [*(value for operand in operands for value in operand.in_memory), *others]


def _inner(operand: Operand, extents: dict[str, Dim], is_scale: bool, facts: Facts) -> Operand | None:
    """One view further on. `extents` has those of the two coordinates, unless it must be a plain view.

    Scales that threads read one by one may be broadcast.
    """
    op, index = operand.value.owner, operand.index
    if not isinstance(op, Operation) or not op.operands:
        return None
    moved = replace(operand, value=op.operands[0], views=(*operand.views, operand.value))
    match op:
        case epi.TransposeOp() if origin := operand.origin:
            return replace(moved, index=factors.transposed(index), origin=(*origin[:-2], *origin[:-3:-1]))
        case epi.SliceOp() if extents and op.attr("in_operand") and _is_argument(moved.value):
            start = Dim.of(op.attr("start"))
            return replace(
                moved, origin=tuple(start if i == op.axis else Dim.of(0) for i in range(len(index)))
            )
        case epi.GatherOp() if op.attr("in_operand") and not operand.gathered:
            (table, positions), name = op.operands, _gathered_coordinate(op, index, extents)
            if name is None:
                return None
            rows = factors.axis(Factor.of(name, type_of(table).shape[0]))
            return replace(moved, index=(rows, index[1]), gathered=name, positions=positions)
        case epi.BroadcastOp() if is_scale and isinstance(moved.value.type, TensorType):
            return replace(moved, index=tuple(() if at is None else index[at] for at in op.axes))
        case _:
            inner = through_view(operand.value, index, facts)
            return None if inner is None else replace(moved, index=inner)


def _is_argument(value: SSAValue) -> bool:
    """Transposed or not. A slice of a temporary could not be shown to lie inside its padded shape."""
    while isinstance(value.owner, epi.TransposeOp):
        value = value.owner.operands[0]
    return isinstance(value, BlockArgument)


def _gathered_coordinate(op: epi.GatherOp, index: Index, extents: dict[str, Dim]) -> str | None:
    """The rows of A, or K. The tensor cores transpose only 16-bit types."""
    table, positions = map(type_of, op.operands)
    if (len(table.shape), len(positions.shape)) != (2, 1):
        return None
    names = ("m", "k") if table.element in (Element.bf16, Element.f16) else ("m",)
    return next((n for n in names if n in extents and index[0] == (Factor.of(n, extents[n]),)), None)
