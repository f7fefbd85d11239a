"""Prints a GEMM on CUTLASS's SM90 mainloop, as a part of the `emit-evt` pass."""

from xdsl.ir import Operation

from ....dialects import evt, tile
from ....dialects.core.types import type_of
from ...schedule.tiling import group_of
from ..launching import GemmLaunch, Segment
from .limits import table_bytes
from .printer import COMBINE, NodePrinter
from .text import CUTLASS_TYPES, extent_member, using


class Sm90GemmPrinter:
    def __init__(self, kernel: evt.GemmOp, launch: GemmLaunch, fast_math: bool) -> None:
        self.kernel, self.launch = kernel, launch
        self.printer = NodePrinter(kernel, fast_math, launch.tile)
        exchanges = launch.needs.exchanges_for(launch.schedule)
        self.exchanges = dict(zip(kernel.all(tile.ReduceOp), exchanges, strict=True))
        self.segments: list[str] = []
        self.table_bytes = 0
        self.output: tuple[str, str] = "void", "nullptr"

    def _segment(self, op: tile.MatmulOp, side: int, segment: Segment) -> None:
        printer = self.printer
        assert isinstance(segment.view, int)
        member = printer.view(segment.view, self.launch.viewed[segment.view])
        where = printer.where(["at.k", *(printer.position(axis, wide=False) for axis in segment.start)])
        scales = [self._scales(op, side, segment)] if op.scales else []
        self.segments.append(name := printer.fresh("segment"))
        printer.lines.append(using(name, "Segment", [member, where, segment.rows, segment.step, *scales]))

    def _scales(self, op: tile.MatmulOp, side: int, segment: Segment) -> str:
        printer, domain, tensor = self.printer, self.kernel.domain, op.scales[side]
        index, extents = op.scale_index(side)
        printer.coordinates |= extents
        where = printer.where([printer.position(axis) for axis in index])
        first = printer.position(segment.column, wide=False) if side else "at.m"
        span = printer.where([first, printer.dim(domain["n"] * len(op.results) if side else domain["m"])])
        block = op.attr("block_b")[::-1] if side else op.attr("block_a")
        head = type_of(tensor).element, f"&Arguments::{printer.buffer(tensor)}"
        name = printer.fresh("scales")
        printer.lines.append(using(name, "Scales", [*head, where, *block, span, segment.stacked]))
        return name

    def _reduce(self, op: tile.ReduceOp) -> None:
        group, exchange, axes = group_of(op), self.exchanges[op], []
        for i, name in enumerate(tile.AXES):
            masked = str(group.size[i] == self.kernel.domain[name]).lower()
            axes.append(
                f"Group<{exchange.group[i]}, {group.step[i]}, {masked}>" if group.reduces(i) else "Group<1>"
            )
        parts = type_of(op.result).element, COMBINE[op.attr("kind")], *axes, self.table_bytes
        parts += ("true",) * exchange.shared
        self.printer.node(op, op.result, f"Reduce<{', '.join(map(str, parts))}>")
        self.table_bytes += table_bytes(exchange, self.launch.schedule, self.launch.width)

    def _node(self, op: Operation) -> None:
        printer = self.printer
        if isinstance(op, tile.MatmulOp):
            for value, columns, segment in self.launch.accumulators(op):
                if segment:
                    self._segment(op, 1, segment)
                splits = "".join(f", Split<{parts}, {run}, {part}>" for parts, run, part in columns.splits)
                printer.node(op, value, f"Accumulator<{type_of(value).element}, {columns.first}{splits}>")
        elif isinstance(op, tile.ReduceOp):
            self._reduce(op)
        elif isinstance(op, tile.AccessOp) and op.attr("via") == "tma":
            printer.transfer(op, *self.launch.transfer(op, "any"))
            if isinstance(op, evt.OutputOp):
                self.output = CUTLASS_TYPES[type_of(op.tensor).element], f"&a.{printer.views[-1]}"
        else:
            printer.op(op)

    def _steps(self) -> list[str]:
        """The sweeps, each followed by the closing of the reductions that it feeds."""
        printer, sweeps, steps = self.printer, self.kernel.sweeps, []
        for ops, following in zip(sweeps, [*sweeps[1:], []], strict=True):
            reduces = [op for op in following if isinstance(op, tile.ReduceOp)]
            feeds = [f"Feed<{printer.names[op.result]}, {printer.names[op.operands[0]]}>" for op in reduces]
            nodes = [name for op in ops for name in printer.nodes.get(op, ())]
            for template, listed in (("Pass", nodes + feeds), ("Closing", feeds)):
                if listed:
                    steps.append(name := printer.fresh(template.lower()))
                    printer.lines.append(using(name, template, listed))
        return steps

    def emit(self, number: int) -> None:
        launch, printer, s = self.launch, self.printer, self.launch.schedule
        first = launch.matmuls[0]
        printer.coordinates |= first.outer
        ends = [printer.ends(first.ends)] if first.ends else []
        self._segment(first, 0, launch.left())
        for ops in self.kernel.sweeps:
            for op in ops:
                self._node(op)
        printer.lines.append("")
        graph = ["Shape", "Arguments", self.output[0], printer.count, self.table_bytes, *self._steps()]
        types = [*(CUTLASS_TYPES[each] for each in first.elements), first.attr("fast_accum")]
        walks = bool(first.ends or first.scales)
        gemm = ["Tree", "Types", *launch.k_major, s.pingpong, s.cluster_m, s.cluster_n]
        printer.lines += [
            using("Shape", "Tile", [s.tile_m, s.tile_n, launch.width, s.tile_warpgroups]),
            using("Types", "Operands", types),
            using("Tree", "Graph", graph),
            using("Collectives" if walks else "Kernel", "Gemm", gemm + self.segments),
            *[using("Kernel", "Walking", ["Collectives", *ends])] * walks,
        ]
        members = [f"static constexpr int width = {launch.width};", *extent_member(printer)]
        header, start = ("walking", "ctas, sms") if walks else ("gemm", "sms")
        launch.replace(printer, printer.source(number, header, members, f"{self.output[1]}, {start}"), 0)
