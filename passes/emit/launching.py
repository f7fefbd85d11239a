"""What a printed kernel asks of the host, for any backend: its views, its grid and its limits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...backends.row_schedule import THREADS
from ...backends.schedule import BOX_ROWS, K_BYTES, POOLED_ROWS, Schedule
from ...backends.stream_k import MOST_PARTS
from ...dialects import evt, tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, product
from ...dialects.core.factors import ONE, PART, Axis, Factor
from ...dialects.core.ops import Op
from ...dialects.core.types import Element, TensorType, type_of
from ..schedule.tiling import needs_of
from ..schedule.views import (
    Rows,
    TensorView,
    b_index,
    box_of,
    is_clipped,
    is_pooled,
    operand_view,
    tile_view,
    transposed_view,
)
from .index_text import IndexText

_THIN_TILE, _NO_SWIZZLE = 32, 16


def kernels_of(module: ModuleOp, user: str) -> Iterator[tile.KernelOp]:
    for function in module.ops:
        if not isinstance(function, tile.FuncOp):
            raise error(function, f"{user} takes tile.func; run convert-epi-to-tile first")
        function.derive_partial_counts()  # a schedule may have been edited
        yield from function.kernels


def replace_kernel(text: IndexText, viewed: list[SSAValue], source: str, **launch: Any) -> None:
    """The launch's operands are the buffers that the kernel takes, and then the buffer of each view."""
    kernel, attrs = (
        text.kernel,
        {"launch": tile.LaunchAttr.of(**launch, sizes=list(text.sizes)), "source": source},
    )
    op = tile.LaunchOp.build([*text.buffers, *viewed], attrs, location=kernel.location, facts=kernel.facts)
    assert kernel.parent is not None
    kernel.parent.insert_op_before(op, kernel)
    kernel.parent.erase_op(kernel)


def view_attr(view: TensorView, box: Sequence[int], swizzle: int, **rest: Any) -> tile.ViewAttr:
    """`box` has the box's first dimensions. The others are 1."""
    dims = [[(piece.axis, piece.step, piece.size) for piece in run] for run in view.dims]
    padded = (*box, *[1] * (len(dims) - len(box)))
    return tile.ViewAttr.of(origin=view.origin, dims=dims, box=padded, swizzle=swizzle, **rest)


def add_workspace(kernel: Op, name: str, element: Element, size: Dim, written: int | None = None) -> SSAValue:
    """A vector that only this kernel uses. `written` is as for `tile.buffer`."""
    held = TensorType.of(element, (size,))
    op = tile.BufferOp.build([], {"written": written}, [held], location=kernel.location, facts=kernel.facts)
    assert kernel.parent is not None
    kernel.parent.insert_op_before(op, kernel)
    op.result.name_hint = name
    return op.result


def replace_rows(text: IndexText, source: str, work: Dim, spread: Dim, shared_bytes: int) -> None:
    launch = {"threads": THREADS, "cluster": 1, "shared_bytes": shared_bytes, "work": work, "spread": spread}
    replace_kernel(text, [], source, **launch, views=[], limited=[])


@dataclass(frozen=True)
class Strided:
    """A view that the kernel addresses itself, so that the host need not know of it."""

    tensor: SSAValue
    view: TensorView
    as_bytes: bool = False
    wraps: bool = False  # whether a sub-tile may go on from its last row to its first


@dataclass(frozen=True)
class Segment:
    """`rows` rows of A or columns of B, `step` apart, in each stage. `start` lacks the K coordinate."""

    view: int | Strided
    start: tuple[Axis, ...]
    rows: int
    step: int = 1
    column: Axis = ()  # the first one, among all of B's
    stacked: bool = False


@dataclass(frozen=True)
class Columns:
    """Where a part of a matmul lies in the accumulator. Each split is (parts, run, part)."""

    first: int
    splits: tuple[tuple[int, int, int], ...]


def _at_part(factor: Factor, part: int) -> Factor:
    """The factor's value in this one of B's stacked parts."""
    if factor.source != "p":
        return factor
    return Factor.of(part // (factor.step.literal or 1) % factor.count, factor.size)


class GemmLaunch:
    """Collects a GEMM's views as a printer walks its body. Unless it loads `by_tma`, operands need none."""

    def __init__(self, kernel: tile.GemmOp, schedule: Schedule, by_tma: bool) -> None:
        self.kernel, self.schedule, self.needs, self.by_tma = kernel, schedule, needs_of(kernel), by_tma
        self.width = self.schedule.tile_n // kernel.accumulators
        self.tile = {"m": self.schedule.tile_m, "n": self.width}
        self.covered = tuple(
            n for n, a in zip(tile.AXES, self.needs.axes, strict=True) if a.covers is not None
        )
        self.matmuls = kernel.all(tile.MatmulOp)
        self.element = self.matmuls[0].elements[0]
        self.k_major = kernel.k_major
        self.viewed: list[SSAValue] = []
        self._views: list[tile.ViewAttr] = []

    def _view(
        self, tensor: SSAValue, view: TensorView, box: tuple[int, int], swizzle: int, **rest: Any
    ) -> int:
        self._views.append(view_attr(view, box, swizzle, **rest))
        self.viewed.append(tensor)
        return len(self._views) - 1

    def optional_view(self, tensor: SSAValue, view: TensorView, box: tuple[int, int]) -> int:
        """One that the kernel can do without. `box` counts words along its first dimension."""
        return self._view(tensor, view, box, _NO_SWIZZLE, optional=True)

    def _operand(self, op: tile.TermOp, side: int, rows: int, step: int) -> tuple[int | Strided, TensorView]:
        tensor = op.operands[side]
        if not self.by_tma or op.gathered[side]:
            view = operand_view(op, side, True)
            return Strided(tensor, view), view
        k_major, sharers = self.k_major[side], (self.schedule.cluster_n, self.schedule.cluster_m)[side]
        if side and self.schedule.b_splits > 1:
            rows, sharers = rows // self.schedule.b_splits, 1
        view = operand_view(op, side, k_major)
        view = view.halved() if self.element.is_packed else view
        depth, strip = K_BYTES * 8 // max(self.element.bits, 8), math.gcd(rows, 64)
        box = (depth, rows * step // sharers) if k_major else (strip, depth // sharers)
        rest: dict[str, Any] = {"row_step": step, "tf32": self.element is Element.f32}
        grouped, is_evt = self.kernel.matmul.ends is not None, isinstance(self.kernel, evt.GemmOp)
        if (
            side == 0
            and not is_evt
            and not self.kernel.gathers[0]
            and self.schedule.shortens_a(k_major, grouped, any(each["optional"] for each in self._views))
        ):
            rest["shortened"] = True
        if side and k_major and self.schedule.swap and self.schedule.tile_m <= _THIN_TILE:
            rest["l2_promotion"] = 2 * K_BYTES  # memory bounds such a GEMM, and gives longer bursts sooner
        return self._view(tensor, view, box, K_BYTES if k_major else 2 * strip, **rest), view

    def left(self, addend: tile.AddendOp | None = None) -> Segment:
        rows = self.schedule.tile_m
        number, view = self._operand(addend or self.matmuls[0], 0, rows, 1)
        return Segment(number, view.coordinates[1:], rows)

    def accumulators(self, op: tile.TermOp) -> Iterator[tuple[SSAValue, Columns, Segment | None]]:
        """Each part of the accumulators that a term adds to, with the segment of B that it is first to need.

        TMA lays parts side by side where it can. Parts in shorter runs are picked from the registers.
        """
        if isinstance(op, tile.MatmulOp) and op.prologue(1):
            yield op.result, Columns(self.matmuls.index(op) * self.width, ()), None
            return
        splits, index = factors.splits(op.columns), b_index(op)
        stacked = bool(splits) and op.columns[0].source == PART
        strided = len(splits) > stacked and splits[-1][1] == ONE and self.k_major[1] and splits[-1][0] <= 8
        step = splits[-1][0] if strided else 1
        runs = {i: splits[i][1].literal or 0 for i in range(stacked, len(splits) - strided)}
        mixed = [i for i, run in runs.items() if run <= self.width]
        rows = self.width * math.prod(splits[i][0] for i in mixed)
        number, view = self._operand(op, 1, rows, step)
        matmul = op if isinstance(op, tile.MatmulOp) else self.matmuls[0]
        firsts: dict[tuple[int, ...], int] = {}
        choices = itertools.product(*(range(count) for count, _ in splits))
        for value, choice, (column,) in zip(
            matmul.results, choices, factors.unrolled((op.columns,)), strict=True
        ):
            key, segment = tuple(0 if i in mixed else part for i, part in enumerate(choice)), None
            if key not in firsts:
                firsts[key] = (
                    self.matmuls.index(matmul) * len(matmul.results) * self.width + len(firsts) * rows
                )
                start, outer = column, view.coordinates[2:]
                if stacked and index is not None:
                    start = column[1:]
                    outer = tuple(tuple(_at_part(factor, choice[0]) for factor in axis) for axis in outer)
                segment = Segment(number, (start, *outer), rows, step, column, stacked)
            yield (
                value,
                Columns(firsts[key], tuple((splits[i][0], runs[i], choice[i]) for i in mixed)),
                segment,
            )

    def _tile_view(self, op: tile.AccessOp, mover: str, rows: Rows) -> TensorView:
        view = tile_view(op, self.schedule.epilogue_n, self.kernel.facts, rows)
        if view is None:
            raise error(
                op, f"{mover} cannot move this {op.name} in sub-tiles {self.schedule.epilogue_n} wide"
            )
        return view

    def plain_transfer(self, op: tile.AccessOp) -> tuple[Strided, TensorView]:
        view = self._tile_view(op, "a warp", "wrapping")
        wraps = not op.computed and view != tile_view(op, self.schedule.epilogue_n, self.kernel.facts)
        return Strided(op.tensor, view, type_of(op.tensor).element.is_packed, wraps), view

    def transfer(
        self, op: tile.AccessOp, rows: Rows = "boxed", added: bool = False
    ) -> tuple[int, TensorView]:
        """The view of a full-size input or output, and its number."""
        if self.by_tma and (view := transposed_view(op)):
            line = POOLED_ROWS if is_pooled(op, self.schedule) else BOX_ROWS
            box, line_bytes = (line, self.schedule.epilogue_n), line * box_of(op).bits // 8
            return self._view(op.tensor, view, box, line_bytes, written=True), view
        view = self._tile_view(op, "TMA", rows)
        swizzle, unit = box_of(op).swizzle(self.schedule), max(type_of(op.tensor).element.bits // 8, 1)
        rest = {"written": box_of(op).written} | ({"clipped": True} if is_clipped(op) else {})
        rest |= {"added": True} if added else {}
        return self._view(op.tensor, view, (swizzle // unit, BOX_ROWS), swizzle, **rest), view

    def replace(
        self, text: IndexText, source: str, shared_bytes: int, most_clusters: int | None = None
    ) -> None:
        s, domain = self.schedule, self.kernel.domain
        spans = {"m": s.tile_m * s.cluster_m, "n": self.width * s.cluster_n}
        work = product(domain[name].ceildiv(span) for name, span in spans.items() if name not in self.covered)
        work *= domain.get("b", ONE)
        columns = domain["n"] * self.kernel.accumulators
        replace_kernel(
            text,
            self.viewed,
            source,
            threads=s.threads,
            cluster=s.cluster,
            shared_bytes=shared_bytes,
            work=work,
            spread=Dim.of(MOST_PARTS) if s.stream_k else self.matmuls[0].outer.get("g", ONE),
            **({"most_clusters": most_clusters} if most_clusters else {}),
            views=self._views,
            limited=list(dict.fromkeys([domain["m"], columns, self._counted_depth, work, *self._tables()])),
        )

    @property
    def _counted_depth(self) -> Dim:
        """Beside a prologue, an addend's k-tiles count as if they filled that one's deeper stages."""
        depths, prologue = self.schedule.prologue_depths, self.needs.prologue
        return self.kernel.depth * (-(-max(depths) // K_BYTES) if prologue and prologue.addends else 1)

    def _tables(self) -> Iterator[Dim]:
        """The rows of each table that is gathered, or that a warp scatters to."""
        for store in (op for op in self.kernel.all(tile.StoreOp) if op.attr("via") == "plain"):
            yield from (axis[0].size for axis in store.index if factors.is_computed(axis))
        for op in self.kernel.all(tile.TermOp):
            yield from (op.table_rows(side) for side, along in enumerate(op.gathered) if along)
