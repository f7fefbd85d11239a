"""The `emit-cutedsl` pass."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..backends.schedule import BOX_ROWS, K_BYTES, SHARED_BYTES
from ..dialects import epi, factors, tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import error
from ..dialects.dims import Dim, product
from ..dialects.factors import ONE, PART, Axis, Factor, Index
from ..dialects.types import Element, type_of
from .cutedsl_printer import BodyPrinter
from .place_reductions import levels
from .row_shape import THREADS, row_shape
from .select_schedule import is_vector, schedule_of, shared_memory
from .tiling import needs_of
from .views import TensorView, b_index, box_of, only_k_major, operand_view, tile_view

_FLIP_BITS = 30
_DECOMPOSED = ("relu", "silu", "gelu", "clamp")


@dataclass(frozen=True)
class EmitCuteDSL(ModulePass):
    """Replace each kernel with a `tile.launch` that holds its CuTeDSL source."""

    name = "emit-cutedsl"

    fast_math: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if not isinstance(function, tile.FuncOp):
                raise error(function, f"{self.name} takes tile.func; run convert-epi-to-tile first")
            gemms = 0
            for kernel in function.kernels:
                _prepare(kernel)
                if isinstance(kernel, tile.GemmOp):
                    launch = _Gemm(kernel, self.fast_math, 2 * gemms).launch()
                    gemms += 1
                else:
                    assert isinstance(kernel, tile.RowsOp)
                    launch = _rows(kernel, self.fast_math)
                function.body.insert_op_before(launch, kernel)
                function.body.erase_op(kernel)


def _prepare(kernel: tile.KernelOp) -> None:
    for op in kernel.all(epi.PointwiseOp):
        if op.mnemonic in _DECOMPOSED:
            raise error(op, f"{op.name} cannot be printed; write it with primitive ops, as decompose does")
    for op, level in levels(kernel, EmitCuteDSL.name).items():
        set_attr(op, "level", level)


def _launch(printer: BodyPrinter, viewed: list[SSAValue], source: str, **launch: Any) -> tile.LaunchOp:
    """The operands are the buffers that the kernel takes, and then the buffer of each view."""
    attrs = {"launch": {**launch, "sizes": list(printer.sizes)}, "source": source}
    kernel = printer.kernel
    return tile.LaunchOp.build(
        [*printer.buffers, *viewed], attrs, location=kernel.location, facts=kernel.facts
    )


def _rows(kernel: tile.RowsOp, fast_math: bool) -> tile.LaunchOp:
    shape, printer, domain = row_shape(kernel), BodyPrinter(kernel, fast_math, {}), kernel.domain
    for op in kernel.body.ops:
        printer.op(op)
    made = f"RowKernel({{}}\n    threads={THREADS},\n    lanes={shape.lanes},\n    down={shape.down},\n)"
    stored = (name for op in kernel.all(tile.StoreOp) for name in factors.sources(op.per) if name != "m")
    extent = next((domain[name] for name in stored if isinstance(name, str) and name in domain), ONE)
    # Blocks that share a row each repeat its reductions, which pays only when the rows are few.
    few_rows = (kernel.facts.upper_bound(domain["m"]) or THREADS) < THREADS
    shared = few_rows or not kernel.all(tile.ReduceOp)
    return _launch(
        printer,
        [],
        printer.source("from fgc.backends.cutedsl.rows import RowKernel", 0, made),
        threads=THREADS,
        cluster=1,
        shared_bytes=8 * THREADS,
        work=domain["m"].ceildiv(THREADS // shape.lanes),
        spread=extent.ceildiv(16 * shape.lanes) if shared else ONE,
        views=[],
        limited=[],
    )


def _at_part(factor: Factor, part: int) -> Factor:
    """The factor's value in this one of B's stacked parts."""
    if factor.source != "p":
        return factor
    return Factor.of(part // (factor.step.literal or 1) % factor.count, factor.size)


class _Gemm:
    def __init__(self, kernel: tile.GemmOp, fast_math: bool, first_flip: int) -> None:
        self.kernel, self.first_flip = kernel, first_flip
        self.schedule = schedule_of(kernel, EmitCuteDSL.name)
        self.width = self.schedule.tile_n // kernel.accumulators
        self.printer = BodyPrinter(kernel, fast_math, {"m": self.schedule.tile_m, "n": self.width})
        self.matmuls = kernel.all(tile.MatmulOp)
        self.element = type_of(self.matmuls[0].operands[0]).element
        self.k_major: tuple[bool, ...] = kernel.attr("k_major")
        self.viewed: list[SSAValue] = []
        self.views: list[dict[str, Any]] = []

    def _view(
        self, tensor: SSAValue, view: TensorView, box: tuple[int, int], swizzle: int, **rest: Any
    ) -> int:
        dims = [[(piece.axis, piece.step, piece.size) for piece in run] for run in view.dims]
        padded = (*box, *[1] * (len(dims) - 2))
        self.views.append({"origin": view.origin, "dims": dims, "box": padded, "swizzle": swizzle, **rest})
        self.viewed.append(tensor)
        return len(self.views) - 1

    def _operand(
        self, tensor: SSAValue, index: Index, side: int, rows: int, step: int
    ) -> tuple[int, TensorView]:
        """The view for loading `rows` rows of A or columns of B, `step` apart."""
        k_major, sharers = self.k_major[side], (self.schedule.cluster_n, self.schedule.cluster_m)[side]
        view = operand_view(index, "mj"[side], k_major)
        depth, strip = K_BYTES * 8 // self.element.bits, math.gcd(rows, 64)
        box = (depth, rows * step // sharers) if k_major else (strip, depth // sharers)
        rest: dict[str, Any] = {"row_step": step, "tf32": self.element is Element.f32}
        if not only_k_major(self.kernel)[side] and self.first_flip < _FLIP_BITS:
            rest["flip"] = self.first_flip + side
        return self._view(tensor, view, box, K_BYTES if k_major else 2 * strip, **rest), view

    def _segment(self, side: str, number: int, axes: Sequence[Axis], step: int = 1) -> None:
        at = ", ".join(["at['k']", *(self.printer.position(axis, wide=False) for axis in axes)])
        self.printer.lines.append(f"t.operand({side!r}, views[{number}], lambda at: [{at}], {step})")

    def _product(self, op: tile.MatmulOp) -> None:
        """TMA lays parts side by side where it can. Parts in shorter runs are picked from the registers."""
        splits, index = factors.splits(op.columns), b_index(op)
        stacked = bool(splits) and op.columns[0].source == PART
        strided = len(splits) > stacked and splits[-1][1] == ONE and self.k_major[1] and splits[-1][0] <= 8
        step = splits[-1][0] if strided else 1
        mixed = [
            i for i in range(stacked, len(splits) - strided) if (splits[i][1].literal or 0) <= self.width
        ]
        rows = self.width * math.prod(splits[i][0] for i in mixed)
        number, view = self._operand(op.operands[1], index or op.indices[1], 1, rows, step)
        firsts: dict[tuple[int, ...], int] = {}
        choices = itertools.product(*(range(count) for count, _ in splits))
        for value, choice, (column,) in zip(
            op.results, choices, factors.unrolled((op.columns,)), strict=True
        ):
            segment = tuple(0 if i in mixed else part for i, part in enumerate(choice))
            if segment not in firsts:
                firsts[segment] = self.matmuls.index(op) * len(op.results) * self.width + len(firsts) * rows
                outer = view.coordinates[2:]
                if stacked and index is not None:
                    column = column[1:]
                    outer = tuple(tuple(_at_part(factor, choice[0]) for factor in axis) for axis in outer)
                self._segment("b", number, [column, *outer], step)
            picks = "".join(f", ({splits[i][0]}, {splits[i][1]}, {choice[i]})" for i in mixed)
            self.printer.define(value, f"t.accumulator({firsts[segment]}{picks})")

    def _transfer(self, op: tile.AccessOp) -> None:
        view = tile_view(op, self.schedule.epilogue_n, self.kernel.facts)
        if view is None:
            raise error(op, f"TMA cannot move this {op.name} in sub-tiles {self.schedule.epilogue_n} wide")
        swizzle, unit = box_of(op).swizzle(self.schedule), max(type_of(op.tensor).element.bits // 8, 1)
        number = self._view(op.tensor, view, (swizzle // unit, BOX_ROWS), swizzle, written=box_of(op).written)
        self.printer.transfer(op, view, number)

    def launch(self) -> tile.LaunchOp:
        kernel, s, domain = self.kernel, self.schedule, self.kernel.domain
        routes = {op: op.attr("via") for op in kernel.all(tile.AccessOp)}
        number, view = self._operand(self.matmuls[0].operands[0], self.matmuls[0].indices[0], 0, s.tile_m, 1)
        self._segment("a", number, view.coordinates[1:])
        for op in kernel.body.ops:
            if isinstance(op, tile.MatmulOp):
                self._product(op)
            elif isinstance(op, tile.AccessOp) and routes[op] == "tma":
                self._transfer(op)
            elif isinstance(op, tile.AccessOp) and routes[op] == "shared" and not is_vector(op):
                raise error(op, 'only a load that depends on the column alone can go via "shared"')
            else:
                self.printer.op(op)
        needs = needs_of(kernel)
        if (shared_bytes := shared_memory(s, needs, routes).size) > SHARED_BYTES:
            raise error(
                kernel, f"the schedule needs {shared_bytes} bytes of shared memory, of {SHARED_BYTES}"
            )
        covered = tuple(
            name for name, each in zip(tile.AXES, needs.axes, strict=True) if each.covers is not None
        )
        spans = {"m": s.tile_m * s.cluster_m, "n": self.width * s.cluster_n}
        work = product(domain[name].ceildiv(span) for name, span in spans.items() if name not in covered)
        work *= domain.get("b", ONE)
        arguments = {
            "schedule": s,
            "element": "tf32" if self.element is Element.f32 else str(self.element),
            "k_major": self.k_major,
            "accumulators": kernel.accumulators,
            "covered": covered,
        }
        made = (
            "HopperGemm({}\n" + "".join(f"    {name}={value!r},\n" for name, value in arguments.items()) + ")"
        )
        imports = (
            "from fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule"
        )
        columns = domain["n"] * kernel.accumulators
        return _launch(
            self.printer,
            self.viewed,
            self.printer.source(imports, len(self.views), made),
            threads=s.threads,
            cluster=s.cluster,
            shared_bytes=shared_bytes,
            work=work,
            spread=ONE,
            views=self.views,
            limited=list(dict.fromkeys([domain["m"], columns, domain["k"], work])),
            problem=[domain.get("b", Dim.of(1)), domain["m"], columns, domain["k"]],
        )
