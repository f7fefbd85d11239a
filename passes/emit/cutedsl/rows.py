"""Prints a row kernel for CuTeDSL, in the vocabulary of `fgc.backends.cutedsl.rows.graph`."""

from xdsl.ir import Operation, SSAValue

from ....backends.row_schedule import MOST_SHARED_BANDS
from ....dialects import tile
from ....dialects.core import factors
from ....dialects.core.dims import Dim
from ....dialects.core.factors import ONE, Axis, Computed
from ....dialects.core.types import Element, type_of
from ...schedule.row_shape import RowShape, contiguous_axis, row_shape
from ..launching import add_workspace, replace_rows
from .printer import BodyPrinter

_LONGEST_STATIC_SPAN = 16
"""A coordinate this short may lie in one block, where its digits are constants if they have a size."""


def emit_rows(kernel: tile.RowsOp, fast_math: bool) -> None:
    shape, printer = row_shape(kernel), RowPrinter(kernel, fast_math, {})
    for op in kernel.body.ops:
        printer.op(op)
    for loop in sorted(shape.segmented):
        printer.segments(shape, loop)
    source = printer.source(0, "RowKernel", {"schedule": shape.schedule})
    replace_rows(printer, source, *shape.grid(kernel), shape.schedule.shared_bytes)


class RowPrinter(BodyPrinter):
    def _digits(self, axis: Axis, computed: list[SSAValue]) -> str:
        digits = []
        for factor, weight in factors.weighted(axis):
            source, fields = factor.source, dict[str, Dim]()
            if isinstance(source, str):
                slowest = factor.span == self.coordinates[source]
                short = (
                    factor.span.literal or 0
                ).bit_count() == 1 and factor.span.literal <= _LONGEST_STATIC_SPAN  # pyright: ignore
                fields = {"step": factor.step} | ({"size": factor.size} if short or not slowest else {})
            named = "".join(
                f", {name}={self.dim(size)}"
                for name, size in (fields | {"weight": weight}).items()
                if size != ONE or name == "size"
            )
            text = self.value(computed[source.number]) if isinstance(source, Computed) else repr(source)
            digits.append(f"digit({text}{named})")
        return f"[{', '.join(digits)}]"

    def _access(self, op: tile.AccessOp) -> str:
        index = ", ".join(self._digits(axis, list(op.computed)) for axis in op.index)
        return f"{self.buffer(op.tensor)}, [{index}]"

    def op(self, op: Operation) -> None:
        match op:
            case tile.IndexOp():
                self.define(op.result, f"t.offset({self._digits(op.index[0], [])})")
            case tile.LoadOp():
                rest = f", count={len(op.results)}" * (len(op.results) > 1)
                rest += "".join(f", {each}" for each in self._limits(op))
                self.define_all(
                    op.results, f"t.read({self._access(op)}, contiguous={contiguous_axis(op)}{rest})"
                )
            case tile.StoreOp():
                values = ", ".join(map(self.value, op.values))
                loop = [f"loop={name!r}" for name in self.steps(op.per) if name != "m"]
                rest = "".join(f", {each}" for each in (*loop, *self._limits(op)))
                self.lines.append(
                    f"t.write({self._access(op)}, [{values}], contiguous={contiguous_axis(op)}{rest})"
                )
            case _:
                super().op(op)

    def _geometry(self, op: tile.ReduceOp) -> str:
        return f"over={ {op.attr('over'): 1} }, steps={ {'m': 1} }"

    def segments(self, shape: RowShape, loop: str) -> None:
        """Gives the reductions along a loop their workspace, which a row of one segment does not touch."""
        kernel, segment = self.kernel, shape.schedule.segment
        rows, length = kernel.domain["m"], kernel.domain[loop]
        reduces = [op for op in kernel.all(tile.ReduceOp) if op.attr("over") == loop]
        for op in reduces:
            # A row of several segments has fewer of them than of halves of one.
            table = add_workspace(
                kernel, "totals", type_of(op.result).element, (rows * length).ceildiv(segment // 2)
            )
            self.lines.append(f"t.tables[{self.value(op.result)}] = {self.buffer(table)}")
        # The host zeroes a buffer that is larger than its `written`, as this one is from two segments on.
        half = len(reduces) * MOST_SHARED_BANDS // 2
        counters = add_workspace(
            kernel, "counters", Element.i32, length.ceildiv(segment) * half, written=half
        )
        self.lines.append(f"t.counters[{loop!r}] = {self.buffer(counters)}")
