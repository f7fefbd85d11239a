"""Prints a GEMM for Blackwell's tensor cores, as a part of the `emit-evt` pass."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ....backends.schedule import Schedule
from ....backends.targets import Target
from ....dialects import epi, evt, tile
from ....dialects.core.diagnostics import error
from ....dialects.core.factors import ONE
from ....dialects.core.types import Element, type_of
from ...graph import reachable
from ...schedule.sm100.views import access_view, kind_of, operand_view, scales_view
from ...schedule.views import TensorView
from ..launching import replace_kernel, view_attr
from .limits import OTHER_BACKEND
from .printer import NodePrinter
from .text import CUTLASS_TYPES, extent_member, using

_SCALE_TYPES = {Element.f8E8M0FNU: "cutlass::float_ue8m0_t", Element.f8E4M3FN: "cutlass::float_ue4m3_t"}
_STOCK_LOADS = (("Matrix", "tma"), ("RowVector", "shared"), ("ColumnVector", "direct"))
_THREADS = 256
_MOST_VISITORS = 64
_PARAMETER_BYTES = 32764 - 4096
"""What CUDA allows a kernel, less what the mainloop and D take."""


def _computes(op: object) -> bool:
    return isinstance(op, epi.EpiOp | tile.PickOp)


def _inputs(op: object) -> Sequence[SSAValue]:
    """The operands of a pointwise op, and none of any other."""
    return op.operands if isinstance(op, Operation) and _computes(op) else ()


class Sm100GemmPrinter:
    def __init__(
        self, kernel: evt.GemmOp, schedule: Schedule, sms: int, target: Target, fast_math: bool
    ) -> None:
        self.kernel, self.schedule, self.sms, self.target = kernel, schedule, sms, target
        self.matmul = kernel.matmul
        self.printer = NodePrinter(kernel, fast_math, {"m": self.schedule.tile_m, "n": self.schedule.tile_n})
        self.viewed: list[SSAValue] = []
        self.views: list[tile.ViewAttr] = []
        self.visitors: list[str] = []
        self.functions: dict[SSAValue, str] = {}
        self.at_points = 0

    def _view(self, tensor: SSAValue, view: TensorView, written: bool = False) -> str:
        """Has the host align a view, and gives its member. CUTLASS chooses the box and the swizzle."""
        self.views.append(view_attr(view, (), 16, written=written))
        self.viewed.append(tensor)
        return self.printer.view(len(self.views) - 1, tensor)

    def _operand(self, side: int) -> str:
        op, k_major = self.matmul, self.kernel.k_major[side]
        view = self._view(op.operands[side], operand_view(op, side, k_major))
        parts = [CUTLASS_TYPES[op.elements[side]], view, k_major]
        if op.scales:
            scales = op.scales[side]
            parts += [_SCALE_TYPES[type_of(scales).element], self._view(scales, scales_view(op, side))]
        return using("AB"[side], "sm100::Operand", parts)

    def _stock_access(self, op: tile.AccessOp, node: str, *rest: str) -> None:
        kind, written = kind_of(op), isinstance(op, tile.StoreOp)
        assert kind is not None
        parts = type_of(op.tensor).element, self._view(op.tensor, access_view(op, kind), written), *rest
        text = f"sm100::{node}<{', '.join(map(str, parts))}>"
        self.printer.node(op, None if written else op.results[0], text, op.values if written else ())

    def _function(self, value: SSAValue) -> str:
        """A visitor for all the pointwise ops that lead to a value from other visitors.

        With one for each op, nvcc would keep a long epilogue's values in local memory.
        """
        if value not in self.functions:
            printer, body = self.printer, self.kernel.body.ops
            needed = reachable([value], lambda each: _inputs(each.owner))
            steps = [printer.names[op.results[0]] for op in body if _computes(op) and op.results[0] in needed]
            leaves = [v for op in body if not _computes(op) for v in op.results if v in needed]
            name, work = printer.fresh(value.name_hint), printer.fresh("pass")
            edges = [printer.names[each] for each in leaves or [self.matmul.result]]
            function = f"sm100::Function<{printer.names[value]}, {work}, {', '.join(edges)}>"
            printer.lines += [
                using(work, "Pass", steps),
                using(name, "sm100::Call", [printer.count, function]),
            ]
            printer.count += 1
            self.functions[value] = name
            self.visitors.append(name)
        return self.functions[value]

    def _visitor(self, op: Operation, first: bool = False) -> None:
        """Prints an op that is not pointwise. `first` is for the store that becomes D."""
        printer = self.printer
        inner = {v: printer.names[v] for v in op.operands if _computes(v.owner)}
        printer.names |= {value: self._function(value) for value in inner}
        if isinstance(op, tile.MatmulOp):
            printer.node(op, op.result, f"sm100::Accumulator<{type_of(op.result).element}>")
        elif isinstance(op, tile.StoreOp):
            self._stock_access(
                op, *(["Result"] if first else ["StoreMatrix", str(op.attr("via") == "tma").lower()])
            )
        elif isinstance(op, tile.LoadOp) and (kind_of(op), op.attr("via")) in _STOCK_LOADS:
            self._stock_access(op, str(kind_of(op)))
        else:
            printer.op(op)
            self.at_points += 0 if isinstance(op, evt.ScalarOp) else len(printer.nodes.get(op, ()))
        printer.names |= inner
        self.visitors += printer.nodes.get(op, ())

    def _nodes(self) -> None:
        result = self.kernel.all(tile.StoreOp)[0]
        self._visitor(self.matmul)
        for op in self.kernel.body.ops:
            if _computes(op):
                self.printer.op(op)
            elif op is not result and op is not self.matmul:
                self._visitor(op)
        self._visitor(result, first=True)

    def _check_limits(self) -> None:
        printer = self.printer
        if self.target.machine == "sm_103a" and not self.matmul.elements[0].is_float:
            raise error(self.matmul, f"tcgen05 has no integer GEMM on sm_103a; {OTHER_BACKEND}")
        if not self.matmul.elements[0].is_float and len(set(self.matmul.elements)) > 1:
            raise error(self.matmul, f"on Blackwell the evt backend cannot mix i8 and ui8; {OTHER_BACKEND}")
        if len(self.visitors) > _MOST_VISITORS:
            what = f"at most {_MOST_VISITORS} visitors in an epilogue"
            raise error(self.kernel, f"on Blackwell the evt backend takes {what}; {OTHER_BACKEND}")
        # Each node that is not stock has a copy of all the arguments, and a view may have a tensor map.
        words = len(printer.sizes) + sum(1 + len(type_of(each).shape) for each in printer.buffers) + 1
        copies = self.at_points * (128 * len(self.views) + 8 * words)
        if copies + 256 * len(self.views) + 32 * len(self.visitors) > _PARAMETER_BYTES:
            raise error(
                self.kernel, f"the evt backend cannot pass a kernel this many inputs; {OTHER_BACKEND}"
            )

    def emit(self, number: int) -> None:
        printer, s, domain = self.printer, self.schedule, self.kernel.domain
        operands = [self._operand(side) for side in range(2)]
        self._nodes()
        tiling = s.tile_m, s.tile_n, self.sms, s.cluster_m, s.cluster_n, s.stages
        printer.lines += [
            "",
            *operands,
            using("Tree", "sm100::Graph", ["Arguments", *self.visitors]),
            using("Shape", "sm100::Tiling", tiling),
            using("Kernel", "sm100::Gemm", ["Tree", "Shape", "A", "B"]),
        ]
        source = printer.source(number, "sm100_gemm", extent_member(printer), "sms")
        self._check_limits()
        problem = [domain.get(name, ONE) for name in "bmnk"]
        work = problem[0] * domain["m"].ceildiv(s.tile_m) * domain["n"].ceildiv(s.tile_n)
        replace_kernel(
            printer,
            self.viewed,
            source,
            threads=_THREADS,
            cluster=s.cluster,
            shared_bytes=0,
            work=work,
            spread=ONE,
            views=self.views,
            limited=list(dict.fromkeys([*problem[1:], work])),
            problem=problem,
        )
