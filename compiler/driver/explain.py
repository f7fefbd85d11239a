"""A report, in words, of what the compiler makes of a function."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...backends.evt import build as evt
from ...backends.layout_checks import copied_buffers
from ...backends.plan import Plan
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import position_of
from ...dialects.core.dims import Dim
from ...dialects.core.factors import Index
from ...dialects.core.ops import counted
from ...dialects.core.types import Element, type_of
from ...passes.schedule.mainloops import scheduled_mainloop
from ...passes.schedule.row_shape import shape_for_backend
from ...passes.schedule.select_schedule import passed_over
from ...passes.schedule.views import box_of
from ..syntax.parser import entry_function
from .program import Program
from .variants import Variants, each_variants_of

_COPY_KINDS = {
    "tma": "by TMA",
    "plain": "through shared memory, with no TMA",
    "shared": "staged in shared memory",
}


def explain(module: ModuleOp, *, sizes: Mapping[str, int], **options: Any) -> str:
    """A report for each architecture. `options` are those of `each_variants_of`."""
    return "\n".join(_explained(variants, sizes) for variants in each_variants_of(module, [], **options))


def _explained(variants: Variants, sizes: Mapping[str, int]) -> str:
    program = variants.program
    variant = variants.for_contiguous(sizes)
    unchecked = _lacking_tool(program)
    lowered = program.lower(variant) if unchecked else program.lower_checked(variant)
    function = entry_function(lowered.module, None)
    assert isinstance(function, tile.FuncOp)
    kernels = counted(len(function.launched), "kernel")
    heading = f"@{function.sym_name}: {kernels} for {program.arch}"
    heading += f" ({sizes_text(sizes)})" * bool(sizes) + ", tuned" * variant.tuned
    chosen = [f"backend: {program.backend}"] * (program.backend != "cutedsl")
    chosen += [f"not checked for spills, because {unchecked}"] * bool(unchecked)
    select = program.selection(variant)
    fallbacks = {
        gemm: program.why_not_tcgen05 or passed_over(select.request(gemm, number))
        for number, gemm in enumerate(function.gemms)
    }
    return "\n".join([heading, *chosen, *_Report(function, sizes, fallbacks).lines(lowered.plan)]) + "\n"


def _lacking_tool(program: Program) -> str | None:
    """Why the kernels cannot be built here, if they cannot."""
    try:
        if program.backend == "evt":
            evt.fingerprint()
    except RuntimeError as fault:
        return str(fault)
    return None


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def _bytes(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1000)), 4)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _line(op: Operation) -> str:
    position = position_of(op.location)
    return f" (line {position.line})" if position else ""


def _access_kind(index: Index, domain: Mapping[str, Dim]) -> str:
    """What an index depends on, in words. A "row" has a value for each column, and so on."""
    if any(map(factors.is_computed, index)):
        return "gathered"
    names = {str(factors.coordinate_of(source)) for source in factors.sources(index)}
    kind = ("scalar", "row", "column", "tile")[2 * ("m" in names) + bool(names - {"b", "m"})]
    if any(factors.granularity(index, name, domain[name]) != factors.ONE for name in names - {"b"}):
        kind = f"grouped {kind}"
    if "b" in names and kind != "tile":
        return "batch" if kind == "scalar" else f"batch {kind}"
    return kind


class _Report:
    def __init__(
        self, function: tile.FuncOp, sizes: Mapping[str, int], fallbacks: Mapping[Any, str | None]
    ) -> None:
        """`fallbacks` has, for some GEMMs, why they lack the target's first mainloop."""
        self.function, self.fallbacks = function, fallbacks
        derived = function.attr("derived").items()
        self.sizes = {**sizes, **{name: Dim.of(size).evaluate(sizes) for name, size in derived}}
        self.names: dict[SSAValue, str] = {
            value: f"%{name}" for value, name in zip(function.body.args, function.arg_names, strict=True)
        }
        self.names |= {value: f"result {i}" for i, value in enumerate(function.returned)}
        made = (op.result for op in function.body.ops if isinstance(op, tile.BufferOp))
        self.temporaries = [value for value in made if value not in self.names]
        self.names |= {value: f"workspace {i}" for i, value in enumerate(self.temporaries)}

    def _size(self, value: SSAValue) -> float:
        return self._bytes_of(type_of(value).element, type_of(value).shape)

    def _bytes_of(self, element: Element, shape: Sequence[Dim]) -> float:
        bits = 8 if element.bits == 1 else element.bits
        return math.prod(dim.evaluate(self.sizes) for dim in shape) * bits / 8

    def lines(self, plan: Plan) -> Iterator[str]:
        tensors = [*self.function.body.args, *self.function.returned]
        for i, (kernel, launch) in enumerate(zip(self.function.launched, plan.launches, strict=True)):
            if isinstance(kernel, tile.WholeTensorOp):
                yield f"\nkernel {i}: {self._purpose(kernel, self.function.launched.index(kernel) == i)}"
                continue
            for each in kernel.group if isinstance(kernel, tile.GemmOp) else [kernel]:
                extents = ", ".join(f"{name} = {extent}" for name, extent in each.domain.items())
                kind = "GEMM" if isinstance(each, tile.GemmOp) else "rows"
                yield f"\nkernel {i}{', also' * (each is not kernel)}: {kind} over {extents}"
                yield from (f"  {label:<10}{text}" for label, text in dict.fromkeys(self._facts(each)))
            for copied in (tensors[each] for each in copied_buffers(plan, launch, self.sizes)):
                size = _bytes(self._size(copied))
                yield f"  {'copy':<10}{self.names[copied]}: {size} more of workspace, to align it for TMA"
        held = (each for each in plan.buffers if each.role == "workspace")
        size = sum(self._bytes_of(each.element, each.shape or ()) for each in held)
        yield f"\nworkspace: {_bytes(size)}"

    def _purpose(self, op: tile.WholeTensorOp, is_first: bool) -> str:
        buffer, source, *others = (self.names[each] for each in op.operands)
        if not others:
            return f"copies {source} to {buffer}, unless they are one tensor{_line(op)}"
        if is_first:
            return f"links the positions in {others[0]} that name the same row{_line(op)}"
        return f"adds the rows of {others[1]} to those of {source}, as {buffer}{_line(op)}"

    def _product(self, op: tile.TermOp) -> str:
        def operand(side: int) -> str:
            if op.prologue(side):
                return "a prologue's result"
            text = self.names[op.operands[side]]
            text += f" from [{', '.join(map(str, op.origin(side)))}]" * bool(op.attr(f"origin_{'ab'[side]}"))
            return text + f" gathered along {op.gathered[side]}" * bool(op.gathered[side])

        return f"{operand(0)} by {operand(1)}"

    def _facts(self, kernel: tile.KernelOp) -> Iterator[tuple[str, str]]:
        if kernel.attr("boundary"):
            yield "boundary", kernel.attr("boundary")
        yield "schedule", self._schedule(kernel)
        if reason := self.fallbacks.get(kernel):
            yield "fallback", reason
        read: set[SSAValue] = set()
        written: set[SSAValue] = set()
        for op in kernel.body.ops:
            if isinstance(op, tile.AddendOp):
                read.update(op.operands)
                yield "addend", f"{self._product(op)}, over k = {op.attr('depth')}"
            elif isinstance(op, tile.PrologueOp):
                read.update(inputs := dict.fromkeys(each.tensor for each in op.all(tile.LoadOp)))
                sums = f", with {counted(len(op.results) - 1, 'sum')} along k" * (len(op.results) > 1)
                yield (
                    "prologue",
                    f"{'AB'[op.side]} from {', '.join(map(self.names.__getitem__, inputs))}{sums}",
                )
            elif isinstance(op, tile.MatmulOp):
                read.update(each for each in op.operands if each in self.names)
                parts = "".join(f", {n} parts in runs of {run}" for n, run in factors.splits(op.columns))
                if op.scales:
                    blocks = (" x ".join(map(str, op.attr(name))) for name in ("block_a", "block_b"))
                    parts += f", scaled in blocks of {' and '.join(blocks)}"
                if op.ends:
                    parts += f", in groups along {op.attr('grouped_axis')}"
                yield "matmul", f"{self._product(op)}{parts}{_line(op)}"
            elif isinstance(op, tile.AccessOp):
                stores = box_of(op).written
                (written if stores else read).add(op.tensor)
                kind = _access_kind(op.per if isinstance(op, tile.StoreOp) else op.index, kernel.domain)
                kind = "scattered" if isinstance(op, tile.StoreOp) and op.attr("guarded") else kind
                copy_kind = _COPY_KINDS.get(op.attr("via"), "element by element")
                yield "output" if stores else "input", f"{self.names[op.tensor]}: {kind}, {copy_kind}"
            elif isinstance(op, tile.ReduceOp):
                over = op.attr("over") or " x ".join(map(str, op.pair("group")))
                yield "reduce", f"{op.attr('kind')} over {over}: {op.attr('level')}{_line(op)}"
            for value in op.operands:
                if value in self.names and not type_of(value).shape and not isinstance(op, tile.AccessOp):
                    yield "input", f"{self.names[value]}: scalar, from the host"
        yield (
            "moves",
            f"{_bytes(sum(map(self._size, read)))} read, {_bytes(sum(map(self._size, written)))} written",
        )

    @staticmethod
    def _schedule(kernel: tile.KernelOp) -> str:
        if isinstance(kernel, tile.RowsOp):
            return shape_for_backend(kernel).describe()
        assert isinstance(kernel, tile.GemmOp)
        mainloop, schedule = scheduled_mainloop(kernel, "explain")
        return mainloop.describe(kernel, schedule)
