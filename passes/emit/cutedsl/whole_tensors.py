"""Prints the kernels of `tile.copy` and `tile.scatter_add`, which every backend builds with CuTeDSL."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ....backends.plan import Piece
from ....backends.whole_tensors import LIST_OWNERS, STRIP, THREADS, WARPS
from ....dialects import tile
from ....dialects.core.dims import Dim, product
from ....dialects.core.factors import ONE
from ....dialects.core.types import Element, stored_shape, type_of
from ...schedule.views import TensorView
from ..launching import Strided, add_workspace, replace_kernel
from .printer import BodyPrinter


class _Matrix(NamedTuple):
    """The first `row_axes` of the shape make the rows, and the others the columns."""

    tensor: SSAValue
    shape: Sequence[Dim]
    row_axes: int = 1

    @property
    def extents(self) -> tuple[Dim, Dim]:
        return product(self.shape[: self.row_axes]), product(self.shape[self.row_axes :])

    @property
    def view(self) -> Strided:
        element = type_of(self.tensor).element
        pieces = tuple(Piece(i, ONE, size) for i, size in enumerate(stored_shape(element, tuple(self.shape))))
        view = TensorView((Dim.of(0),) * len(pieces), (pieces[self.row_axes :], pieces[: self.row_axes]), ())
        return Strided(self.tensor, view, as_bytes=element.is_packed)


def emit_whole_tensor_ops(module: ModuleOp) -> None:
    for op in [op for op in module.walk() if isinstance(op, tile.WholeTensorOp)]:
        result, source = (_Matrix(each, op.shapes[0]) for each in (op.buffer, op.source))
        height, width = result.extents
        strips = (height * width.ceildiv(STRIP)).ceildiv(WARPS)
        if isinstance(op, tile.ScatterAddOp):
            index, rows = (_Matrix(op.operands[i], op.shapes[i], len(op.shapes[2])) for i in (2, 3))
            first, following = (
                _Matrix(add_workspace(op, name, Element.i32, size), [size])
                for name, size in (("first", height), ("following", index.extents[0]))
            )
            _launch(op, "LinkRows", [first, following, index], height.ceildiv(WARPS), LIST_OWNERS // WARPS)
            _launch(op, "AddLinkedRows", [result, source, first, following, rows], strips)
        else:
            _launch(op, "CopyRows", [result, source], strips)
        op.detach()
        op.erase()


def _launch(
    op: tile.WholeTensorOp, kind: str, matrices: Sequence[_Matrix], ctas: Dim, most_ctas: int | None = None
) -> None:
    assert op.parent is not None
    kernel = tile.RowsOp.build(kind, attrs={"domain": {"m": ctas}}, location=op.location)
    op.parent.insert_op_before(kernel, op)
    printer = BodyPrinter(kernel, False, {})
    printer.lines += [f"t.matrix({printer.view(each.view)})" for each in matrices]
    replace_kernel(
        printer,
        [],
        printer.source(0, kind, {}),
        threads=THREADS,
        cluster=1,
        shared_bytes=0,
        work=ctas,
        spread=ONE,
        most_clusters=most_ctas,
        only_copies=isinstance(op, tile.CopyOp) or None,
        views=[],
        limited=list(dict.fromkeys(extent for each in matrices for extent in each.extents)),
    )
