"""The kernels of `tile.copy` and `tile.scatter_add`.

Their programs give each tensor as a matrix with any strides. A scatter-add takes two kernels and no atomics:
one links the rows that have the same index, in their order, and the other follows each list and adds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from ...whole_tensors import LIST_OWNERS, STRIP, THREADS, WARPS
from ..core import formats, ptx
from ..core.dsl import State, Value, as_value, loop, repeat, when, wide
from ..core.graph import KernelGraph
from ..core.parameters import Tensor
from ..core.ptx import WARP_THREADS
from ..core.views import StridedView
from .shell import Kernel

_END = -1
"""Follows the last row of a list."""
_CHUNKS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Matrix:
    """A view whose first dimension has the columns, and whose second has the rows."""

    view: StridedView

    @property
    def tensor(self) -> Tensor:
        return self.view.tensor

    @property
    def columns(self) -> Value:
        return self.view.room(0, 0)

    @property
    def rows(self) -> Value:
        return self.view.room(1, 0)

    def read(self, row: Value, column: Value | int, condition: Value) -> Value:
        return self.tensor.read(self.view.index([column, row]), condition)

    def write(self, row: Value, column: Value | int, value: Value, condition: Value) -> None:
        self.tensor.write(self.view.index([column, row]), [value], condition)


@dataclass
class MatrixGraph(KernelGraph):
    matrices: list[Matrix] = field(default_factory=list)

    def matrix(self, view: StridedView) -> None:
        self.matrices.append(Matrix(view))


@dataclass(frozen=True)
class _WarpKernel(Kernel):
    """Its warps work apart."""

    graph_class: ClassVar = MatrixGraph
    threads: ClassVar = THREADS

    def run(self, graph: KernelGraph) -> None:
        assert isinstance(graph, MatrixGraph)
        ptx.follow_previous_kernel()
        self.run_on(graph.matrices)

    def run_on(self, matrices: Sequence[Matrix]) -> None:
        raise NotImplementedError


def _for_each_item(count: Value, visit: Callable[[Value], None]) -> None:
    """The grid's warps take the items in rotation."""
    warp = ptx.special("ctaid.x") * WARPS + ptx.warp_index(ptx.special("tid.x"))
    loop(warp, count, ptx.special("nctaid.x") * WARPS, visit)


def _for_each_strip(matrix: Matrix, visit: Callable[[Value, list[tuple[Value, Value]]], None]) -> None:
    """`visit` gets a row, and each of this lane's columns in a strip with whether it lies inside."""
    strips, lane = (matrix.columns + (STRIP - 1)) // STRIP, ptx.special("laneid")

    def visit_item(item: Value) -> None:
        row = item // strips
        first = (item - row * strips).to("i32") * STRIP + lane
        columns = (first + offset for offset in range(0, STRIP, WARP_THREADS))
        visit(row.to("i32"), [(column, column < matrix.columns) for column in columns])

    _for_each_item(wide(matrix.rows) * strips, visit_item)


def _are_apart(result: Matrix, source: Matrix) -> Value:
    """The host has checked that they are otherwise the same tensor."""
    return result.tensor.base.compare("ne", source.tensor.base)


class CopyRows(_WarpKernel):
    def run_on(self, matrices: Sequence[Matrix]) -> None:
        result, source = matrices

        def copy(row: Value, columns: list[tuple[Value, Value]]) -> None:
            values = [source.read(row, column, inside) for column, inside in columns]
            for (column, inside), value in zip(columns, values, strict=True):
                result.write(row, column, value, inside)

        _for_each_strip(result, copy)


class LinkRows(_WarpKernel):
    """Writes the `first` position that names each row of the destination, and each one's `following`.

    A warp owns the rows with one remainder modulo `LIST_OWNERS`. It reads the whole index from the end, and
    puts each position that names one of its rows at the head of that row's list.
    """

    def run_on(self, matrices: Sequence[Matrix]) -> None:
        first, following, index = matrices
        lane, span = ptx.special("laneid"), _CHUNKS_IN_FLIGHT * WARP_THREADS

        def prepend(position: Value, row: Value, own: Value) -> None:
            """The warp holds adjacent positions. Lanes with the same row link up among themselves."""
            same = ptx.matching_lanes(own.select(row, _END))
            later = same >> lane >> 1
            head = first.read(row, 0, own)
            ptx.sync_warp()  # every lane has read its list's head
            nearest = position + 1 + ptx.trailing_zeros(later)
            following.write(position, 0, later.equals(0).select(head, nearest), own)
            first.write(row, 0, position, own & ptx.trailing_zeros(same).equals(lane))
            ptx.sync_warp()  # the new heads are written

        def link(owner: Value) -> None:
            def clear(row: Value) -> None:
                first.write(row, 0, as_value(_END), as_value(1, "i1"))

            def scan(done: Value) -> None:
                start = index.rows - done - span + lane
                positions = [start + offset for offset in reversed(range(0, span, WARP_THREADS))]
                rows = [formats.cast(index.read(each, 0, each > -1), "i64") for each in positions]
                for position, row in zip(positions, rows, strict=True):
                    own = (position > -1) & row.compare("ult", first.rows) & (row % LIST_OWNERS).equals(owner)
                    with when(ptx.count_lanes(own) > 0):
                        prepend(position, row.to("i32"), own)

            loop(owner + lane * LIST_OWNERS, first.rows, WARP_THREADS * LIST_OWNERS, clear)
            ptx.sync_warp()  # every list is empty
            loop(0, index.rows, span, scan)

        _for_each_item(first.rows.binary("minsi", LIST_OWNERS), link)


class AddLinkedRows(_WarpKernel):
    def run_on(self, matrices: Sequence[Matrix]) -> None:
        result, source, first, following, rows = matrices
        element = result.tensor.element
        wide_element = element if element in ("i32", "i64") else "f32"

        def add_list(row: Value, columns: list[tuple[Value, Value]]) -> None:
            def read(matrix: Matrix, number: Value) -> list[Value]:
                return [formats.cast(matrix.read(number, *each), wide_element) for each in columns]

            def add_row(position: Value, totals: list[Value]) -> State:
                after = following.read(position, 0, as_value(1, "i1"))
                return [after, [a + b for a, b in zip(totals, read(rows, position), strict=True)]]

            head = first.read(row, 0, as_value(1, "i1"))
            with when(_are_apart(result, source) | (head > _END)):
                _, totals = repeat(
                    lambda *state: (state[0] > _END, state), [head, read(source, row)], add_row
                )
                for (column, inside), total in zip(columns, totals, strict=True):
                    result.write(row, column, formats.cast(total, element), inside)

        _for_each_strip(result, add_list)
