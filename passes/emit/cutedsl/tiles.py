"""Prints a tile kernel for CuTeDSL: a GEMM's reductions, with the row kernel's accesses."""

from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from ....backends.schedule import Schedule
from ....dialects import epi, tile
from ....dialects.core.dims import Dim, product
from ....dialects.core.factors import ONE, Axis, Factor, TileNumber
from ....dialects.core.types import Element, type_of
from ...schedule.row_shape import contiguous_axis
from ...schedule.tiling import needs_of
from ..launching import replace_kernel
from .printer import BodyPrinter
from .rows import RowPrinter


def emit_tiles(kernel: tile.GemmOp, schedule: Schedule, resident: int, fast_math: bool) -> None:
    shape, needs = {"m": schedule.tile_m, "n": schedule.tile_n}, needs_of(kernel)
    printer = _TilePrinter(kernel, fast_math, shape)
    for op in kernel.body.ops:
        printer.op(op)
    covered = tuple(name for name, axis in zip(shape, needs.axes, strict=True) if axis.covers is not None)
    work = product(kernel.domain[name].ceildiv(span) for name, span in shape.items() if name not in covered)
    replace_kernel(
        printer,
        [],
        printer.source(0, "TileKernel", {"schedule": schedule, "covered": covered, "resident": resident}),
        threads=schedule.threads,
        cluster=1,
        shared_bytes=needs.shared_memory(schedule).size,
        work=work,
        spread=ONE,
        views=[],
        limited=list(dict.fromkeys([kernel.domain["m"], kernel.domain["n"], work])),
    )


class _TilePrinter(RowPrinter):
    _geometry = BodyPrinter._geometry

    def _digits(self, axis: Axis, computed: list[SSAValue]) -> str:
        return super()._digits(tuple(map(self._of_points, axis)), computed)

    def _of_points(self, factor: Factor) -> Factor:
        """A tile's number is a digit of its points' coordinate."""
        for name, span in self.tile.items():
            if factor.source == TileNumber(name):
                return replace(factor, source=name, step=factor.step * Dim.of(span))
        return factor

    def op(self, op: Operation) -> None:
        match op:
            case tile.MatmulOp():
                self.define(op.result, f't.constant(0, "{type_of(op.result).element}")')
            case epi.PointwiseOp() if self._subtracts_zero(op):
                self.define(op.result, self.value(op.operands[0], Element.f32))
            case tile.StoreOp():
                values = ", ".join(map(self.value, op.values))
                rest = [f"contiguous={contiguous_axis(op)}", f"steps={self.steps(op.per)}", *self._limits(op)]
                self.lines.append(
                    f"t.write_tile({self._access(op)}, [{values}], {', '.join(rest)}{self._sweep(op)})"
                )
            case _:
                super().op(op)

    @staticmethod
    def _subtracts_zero(op: epi.PointwiseOp) -> bool:
        is_float = op.mnemonic == "sub" and op.compute_element is Element.f32
        return is_float and isinstance(op.operands[1].owner, tile.MatmulOp)
