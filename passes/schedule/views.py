"""An index as TMA sees it: the dimensions of a tensor map, and the coordinate along each."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from ...backends.plan import Piece
from ...backends.schedule import BOX_ROWS, POOLED_ROWS, SECTOR_BYTES, Box, Schedule
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.factors import ONE, Axis, Factor, Index
from ...dialects.core.ops import function_of
from ...dialects.core.types import Element, type_of
from ..graph import reachable

EPILOGUE_WIDTHS = (16, 32, 64)
_MOST_DIMS = 5
_MOST_INTERLEAVED = 8
_Run = list[tuple[Factor, Piece]]
Rows = Literal["boxed", "wrapping", "any"]
"""What a mover needs of a load's rows in a sub-tile.

TMA needs a box. A warp can also go on from the tensor's last row to its first, or scatter a store's rows.
EVT addresses each row.
"""


@dataclass(frozen=True)
class TensorView:
    """`dims` and `origin` are those of a `View`. `coordinates` has an axis for each dimension."""

    origin: tuple[Dim, ...]
    dims: tuple[tuple[Piece, ...], ...]
    coordinates: tuple[Axis, ...]

    @staticmethod
    def of(origin: list[Dim], runs: list[_Run]) -> "TensorView":
        dims = tuple(tuple(piece for _, piece in run) for run in runs)
        return TensorView(tuple(origin), dims, tuple(factors.axis(*(f for f, _ in run)) for run in runs))

    def halved(self) -> "TensorView":
        """The view of a 4-bit tensor's bytes. The first coordinate is still in elements."""
        last, fastest = len(self.origin) - 1, self.dims[0][-1]

        def in_bytes(piece: Piece) -> Piece:
            if piece == fastest:
                return replace(piece, size=piece.size / 2)
            return replace(piece, step=piece.step / 2) if piece.axis == last else piece

        dims = tuple(tuple(map(in_bytes, run)) for run in self.dims)
        return TensorView((*self.origin[:-1], self.origin[-1] / 2), dims, self.coordinates)


def merged(run: tuple[Piece, ...]) -> list[Piece]:
    """The same dimension, with the pieces that follow each other along one axis as one."""
    pieces: list[Piece] = []
    for piece in run:
        if pieces and (pieces[-1].axis, pieces[-1].step) == (piece.axis, piece.step * piece.size):
            piece = replace(piece, size=pieces.pop().size * piece.size)
        pieces.append(piece)
    return pieces


def _pieces(index: Index, keep_last: bool = False) -> tuple[list[Dim], _Run]:
    """The origin, which absorbs each axis's first constant, and the other factors, slowest first."""
    origin, rest = [], []
    for position, axis in enumerate(index):
        start = None
        for i, (factor, weight) in enumerate(factors.weighted(axis)):
            kept = keep_last and position == len(index) - 1 and i == len(axis) - 1
            if isinstance(factor.source, int) and start is None and not kept:
                start = weight * factor.source
            else:
                rest.append((factor, Piece(position, weight, factor.size)))
        origin.append(start or Dim.of(0))
    return origin, rest


def is_k_major(index: Index) -> bool:
    """Whether K is the contiguous axis of an operand that is stored row-major."""
    fastest = next((f.source for f in reversed(factors.flat(index)) if not isinstance(f.source, int)), "k")
    return fastest not in ("m", "j")


def _stacked(index: Index, parts: int, extent: Dim, facts: Facts) -> Index | None:
    """B's index with the slowest `parts` of its columns as a coordinate of their own, `p`, if it divides so.

    A box must start on a multiple of 16 bytes. As a dimension of the view, the parts are checked for that.
    """
    run = extent / parts

    def divided(factor: Factor) -> Axis | None:
        if factor.source != "j" or facts.quotient(run, factor.span):
            return (factor,)
        if step := facts.quotient(factor.step, run):
            return (Factor("p", step, factor.size),)
        high, low = facts.quotient(factor.span, run), facts.quotient(run, factor.step)
        return (Factor.of("p", high), replace(factor, size=low)) if high and low else None

    axes = [[divided(factor) for factor in axis] for axis in index]
    if any(None in axis for axis in axes):
        return None
    return tuple(factors.flat(filter(None, axis)) for axis in axes)


def b_index(op: tile.TermOp) -> Index | None:
    """The index through which B is viewed, or None if only a K-major B can be loaded."""
    index, kernel = op.indices[1], op.kernel
    if not op.columns or op.columns[0].source != factors.PART:
        return index
    return _stacked(index, op.columns[0].count, factors.size_of(op.columns), kernel.facts)


def only_k_major(gemm: tile.GemmOp) -> tuple[bool, bool]:
    """Whether A and B must be K-major.

    `wgmma` transposes only 16-bit types, and none from registers. A group starts at any row, and a box on a
    multiple of 16 bytes.
    """
    matmuls = gemm.all(tile.TermOp)
    wide = type_of(matmuls[0].operands[0]).element.bits != 16
    a, b = (wide or bool(matmuls[0].prologue(side)) for side in range(2))
    return a or gemm.grouped_rows, b or any(b_index(op) is None for op in matmuls)


def operand_view(op: tile.TermOp, side: int, k_major: bool) -> TensorView:
    """The view of A or B. Its coordinates start with K and the rows, in that order."""
    constants, rest = _pieces((side and b_index(op)) or op.indices[side])
    origin, rows = [a + b for a, b in zip(constants, op.origin(side), strict=True)], "mj"[side]

    def whole(source: str) -> _Run:
        own = [each for each in rest if each[0].source == source]
        run: _Run = []
        while own:
            span = run[0][0].span if run else ONE
            run.insert(0, next((each for each in own if each[0].step == span), own[-1]))
            own.remove(run[0])
        return run

    others = [each for each in rest if each[0].source not in ("k", rows)]
    merged = max(len(others) - (_MOST_DIMS - 3), 0)
    outer = [[each] for each in reversed(others[merged:])] + ([others[:merged]] if merged else [])
    view = TensorView.of(origin, [whole("k"), whole(rows), *outer])
    return view if k_major else replace(view, dims=(view.dims[1], view.dims[0], *view.dims[2:]))


def matrix_view(op: tile.LoadOp, along: str, down: str) -> TensorView | None:
    """The view of a prologue's input, if each of these coordinates moves one of its first two dimensions."""
    constants, rest = _pieces(op.index)
    origin = [a + b for a, b in zip(constants, op.origin or [0] * len(constants), strict=True)]
    runs = [[each for each in rest if each[0].source == source] for source in (along, down)]
    others = [[each] for each in reversed(rest) if each[0].source not in (along, down)]
    pairs = (pair for run in runs for pair in itertools.pairwise(factor for factor, _ in run))
    if not all(runs) or len(others) > _MOST_DIMS - 2 or any(slow.step != fast.span for slow, fast in pairs):
        return None
    view = TensorView.of(origin, [*runs, *others])
    if not type_of(op.tensor).element.is_packed:
        return view
    return view.halved() if op.kernel.facts.quotient(view.origin[-1], 2) is not None else None


def box_of(op: tile.AccessOp) -> Box:
    element = type_of(op.tensor).element
    return Box((8 if element is Element.i1 else element.bits) * len(op.values), isinstance(op, tile.StoreOp))


def is_clipped(op: tile.AccessOp) -> bool:
    """Whether a store must stop at the end of a group of rows. A load may read on into the next."""
    return op.kernel.grouped_rows and isinstance(op, tile.StoreOp)


def is_transposed(op: tile.AccessOp) -> bool:
    """Whether the tensor is contiguous along the tile's rows."""
    return [factor.source for factor in factors.flat(op.index)][-1:] == ["m"]


def _is_evt(kernel: tile.KernelOp) -> bool:
    function = function_of(kernel)
    return function is not None and function.attr("backend") == "evt"


def movable_rows(kernel: tile.KernelOp) -> Rows:
    """The most that the kernel's backend can move."""
    return "any" if _is_evt(kernel) else "wrapping"


def needs_a_warp(op: tile.AccessOp) -> bool:
    """Whether it may go via "plain" in a kernel whose other tensors move by TMA."""
    return repeats_rows(op) or scatters_rows(op)


def repeats_rows(op: tile.AccessOp) -> bool:
    """Whether several rows read the same elements."""
    own = (factor for axis in op.index for factor in axis if factor.source == "m")
    return isinstance(op, tile.LoadOp) and factors.size_of(own) != op.kernel.domain["m"]


def scatters_rows(op: tile.AccessOp) -> bool:
    """Whether a store sends each of the tile's rows, whole, to a position that it has computed."""
    if not (isinstance(op, tile.StoreOp) and op.attr("guarded") and len(op.computed) == 1):
        return False
    owners = reachable([op.computed[0].owner], lambda each: (v.owner for v in getattr(each, "operands", ())))
    indexed = (each for each in owners if isinstance(each, tile.IndexedOp))
    return (
        not any(isinstance(each, tile.MatmulOp | tile.ReduceOp) for each in owners)
        and not any("n" in factors.sources(each.index) for each in indexed)
        and all(factors.granularity(op.per, name, op.kernel.domain[name]) == ONE for name in tile.AXES)
        and "m" not in factors.sources(op.index)
    )


def _take(op: tile.AccessOp, rest: _Run, source: str, last: int, length: int) -> _Run | None:
    """Removes the neighbouring factors up to `last` that hold any aligned run of `length` positions."""
    run: _Run = []
    for factor, piece in reversed(rest[: last + 1]):
        if factor.source != source or factor.step != (run[0][0].span if run else ONE):
            return None
        if run and piece.axis == run[0][1].axis and piece.step != run[0][1].step * run[0][1].size:
            return None
        run.insert(0, (factor, piece))
        aligned = (factor.span.literal or 1) % length == 0 and not (op.kernel.grouped_rows and source == "m")
        if factor.span == op.kernel.domain[source] or aligned:
            del rest[last + 1 - len(run) : last + 1]
            return run
    return None


def tile_view(op: tile.AccessOp, width: int, facts: Facts, needs: Rows = "boxed") -> TensorView | None:
    """The view in which each sub-tile `width` columns wide is a box, or what the mover `needs`, if any is."""
    count, domain = len(op.values), op.kernel.domain
    packed = type_of(op.tensor).element.is_packed
    grouped = op.kernel.grouped_rows
    if is_clipped(op) and _is_evt(op.kernel):
        return None  # its nodes clip a box only at the tensor's edge
    scatters = needs == "wrapping" and scatters_rows(op)
    if (op.computed and not scatters) or count > _MOST_INTERLEAVED or box_of(op).bits * width % 128:
        return None
    origin, rest = _pieces(op.index, keep_last=count > 1)
    interleaved = [rest.pop()] if count > 1 else []
    if not rest or (not interleaved and rest[-1][1] != Piece(len(origin) - 1, ONE, rest[-1][0].size)):
        return None

    columns = _take(op, rest, "n", len(rest) - 1, width)
    first_row = next((i for i, (f, _) in enumerate(rest) if f.source == "m" and f.step == ONE), None)
    rows = None if first_row is None else _take(op, rest, "m", first_row, BOX_ROWS)
    if rows is None and needs != "boxed" and repeats_rows(op) and not grouped:
        own = [i for i, (factor, _) in enumerate(rest) if factor.source == "m"]
        if own and (needs == "any" or own == [first_row]):
            rows = [rest.pop(own[-1])]
    if scatters and (computed := [each for each in rest if isinstance(each[0].source, factors.Computed)]):
        rest.remove(computed[0])
        rows = [(replace(computed[0][0], source=0), computed[0][1])]  # the warp adds each row's position
    if not columns or not rows or len(rest) > _MOST_DIMS - 2 - is_clipped(op):
        return None
    if any(not isinstance(factor.source, str) or factor.source not in domain for factor, _ in rest):
        return None
    if packed and facts.quotient((columns + interleaved)[-1][1].size, 2) is None:
        return None
    view = TensorView.of(origin, [columns + interleaved, rows, *([each] for each in reversed(rest))])
    return view.halved() if packed else view


def transposed_view(op: tile.AccessOp) -> TensorView | None:
    """For a store that is contiguous along M: the view, rows first, in which every sub-tile is a box.

    M must be known to divide into sub-tiles. Otherwise its lines would seldom be aligned for TMA.
    """
    kernel = op.kernel
    if not isinstance(op, tile.StoreOp) or op.computed or box_of(op).bits not in (8, 16, 32):
        return None
    if len(op.values) > 1 or kernel.grouped_rows or _is_evt(kernel):
        return None
    origin, rest = _pieces(op.index)
    if not rest or rest[-1][1] != Piece(len(origin) - 1, ONE, rest[-1][0].size):
        return None
    rows = _take(op, rest, "m", len(rest) - 1, BOX_ROWS)
    first_column = next((i for i, (f, _) in enumerate(rest) if f.source == "n" and f.step == ONE), None)
    if not rows or first_column is None or kernel.facts.quotient(rows[0][0].span, BOX_ROWS) is None:
        return None
    columns = _take(op, rest, "n", first_column, max(EPILOGUE_WIDTHS))
    if not columns or len(rest) > _MOST_DIMS - 2 or any(f.source not in kernel.domain for f, _ in rest):
        return None
    return TensorView.of(origin, [rows, columns, *([each] for each in reversed(rest))])


def is_pooled(op: tile.AccessOp, schedule: Schedule) -> bool:
    """Whether a transposed store's box has a warpgroup's rows, as a warp's would not fill a sector.

    Those rows must lie in one run of the view's first dimension, as TMA drops whatever passes its end.
    """
    view, is_short = transposed_view(op), BOX_ROWS * box_of(op).bits < 8 * SECTOR_BYTES
    if not view or not is_short or schedule.mainloop != "wgmma" or schedule.swap:
        return False
    run = view.coordinates[0][0].span
    return run == op.kernel.domain["m"] or op.kernel.facts.quotient(run, POOLED_ROWS) is not None
