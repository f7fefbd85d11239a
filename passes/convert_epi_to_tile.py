"""The `convert-epi-to-tile` pass."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import epi, factors, tile
from ..dialects.attributes import set_attr
from ..dialects.diagnostics import position_of
from ..dialects.dims import Dim
from ..dialects.factors import ONE, Factor
from ..dialects.types import Element, TensorType, ValueType, type_of
from .block_scales import block_scales
from .decompose import Decompose
from .fusion import Kernel, Write, element_count, has_blocked_scales, matmul_operands
from .kernel_body import KernelBody, Memory
from .propagation import analyse
from .rewriting import epi_functions

_PITCH = 16
"""Temporaries' rows are padded to this many elements, so that TMA can take them at any size."""


@dataclass(frozen=True)
class ConvertEpiToTile(ModulePass):
    """Write each function as buffers and kernels, whose bodies compute one point of their domain."""

    name = "convert-epi-to-tile"

    mainloop: Literal["tcgen05"] | None = None
    """Keeps each GEMM to what Blackwell's tensor cores and CUTLASS's epilogue for them can do."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Decompose().apply(ctx, op)
        for function in list(epi_functions(op)):
            op.body.block.insert_op_before(_Conversion(function, bool(self.mainloop)).run(), function)
            op.body.block.erase_op(function)


class _Conversion:
    def __init__(self, source: epi.FuncOp, tcgen05: bool) -> None:
        self.source, self.facts, self.fusion = source, source.facts, analyse(source, tcgen05)
        self.tcgen05 = tcgen05
        arguments = zip(source.arg_names, map(type_of, source.body.args), strict=True)
        self.target = tile.FuncOp.build(source.sym_name, arguments, location=source.location)
        self.target.facts = self.facts
        for old, new in zip(source.body.args, self.target.body.args, strict=True):
            new.name_hint = old.name_hint
        taken = {name for each in source.body.args for dim in type_of(each).shape for name in dim.names}
        sizes = (Dim.of(name) for i in itertools.count() if (name := f"P{i}") not in taken)
        values = dict[SSAValue, SSAValue](zip(source.body.args, self.target.body.args, strict=True))
        self.memory = Memory(self._buffer, lambda: next(sizes), values)
        self.buffers: list[tile.BufferOp] = []

    def _buffer(self, held: TensorType, hint: str | None, written: Dim | None = None) -> SSAValue:
        op = tile.BufferOp.build(
            [], {"written": written}, [held], location=self.source.location, facts=self.facts
        )
        op.result.name_hint = hint
        self.buffers.append(op)
        return op.result

    def _destination(self, write: Write) -> SSAValue:
        held = type_of(write.blocked or write.value)
        written = element_count(write.value) if write.blocked else None
        if write.result is None:
            return self._buffer(TensorType.of(held.element, _padded(held)), "spill", written)
        return self._buffer(TensorType.of(held.element, held.shape), "out", written)

    def run(self) -> tile.FuncOp:
        destinations = [(write, self._destination(write)) for write in self.fusion.writes]
        kernels = []
        for kernel in self.fusion.kernels:
            own = [(write, buffer) for write, buffer in destinations if write.placement.kernel is kernel]
            kernels.append(self._kernel(kernel, own, f"kernel{len(kernels)}"))
            for write, buffer in own:
                if not write.blocked or write.result is None:
                    self.memory.values.setdefault(write.blocked or write.value, buffer)
        results = [buffer for write, buffer in destinations if write.result is not None]
        returned = tile.ReturnOp.build(results, location=self.source.location, facts=self.facts)
        used = [op for op in self.buffers if op.result.uses]
        self.target.body.add_ops([*used, *kernels, returned])
        if self.tcgen05:
            block_scales(self.target)
        set_attr(self.target, "in_place", list(_in_place(self.target)) or None)
        return self.target

    def _kernel(self, kernel: Kernel, writes: list[tuple[Write, SSAValue]], name: str) -> tile.KernelOp:
        reductions = {
            op: each.group
            for op, each in self.fusion.reductions.items()
            if each.group and each.operand.kernel is kernel
        }
        weights = (list(matmul_operands(op, self.facts))[1][1] for op in kernel.matmuls)
        fold = (
            kernel.domain.get("b", ONE) != ONE
            and not any("b" in factors.sources(index) for index in weights)
            and not any(op.cut or (op.scales and op.attr("block_a")[0] > 1) for op in kernel.matmuls)
            and not any(map(has_blocked_scales, kernel.matmuls))
            and all(self._keeps_rows(op, kernel) for op in reductions)
        )
        while True:
            body = KernelBody(self.fusion, kernel, self.memory, self.facts, name, fold)
            for write, buffer in writes:
                body.write(write, buffer)
            partials = {op: body.write_partials(op) for op, group in reductions.items() if group.partial}
            if not fold or _treats_rows_alike(body.op):
                break
            body.op.erase()
            fold = False
        self.memory.partials |= partials
        set_attr(body.op, "domain", body.domain)
        set_attr(body.op, "partials", body.spans or None)
        set_attr(body.op, "cut", self._reason(kernel))
        return body.op

    def _keeps_rows(self, op: epi.ReduceOp, kernel: Kernel) -> bool:
        index = self.fusion.reductions[op].operand.index
        return not {"b", "m"}.intersection(factors.sources(index[axis] for axis in op.axes))

    def _reason(self, kernel: Kernel) -> str | None:
        for op, (ended, reason) in self.fusion.cuts.items():
            if ended in kernel.after:
                position = position_of(op.location)
                return f"{op.name}{f' on line {position.line}' if position else ''}: {reason}"
        return None


def _padded(held: ValueType) -> tuple[Dim, ...]:
    """The shape of a temporary. Quantised blocks and their scales stay dense, as they are read as rows."""
    shape, pitch = held.shape, _PITCH * (2 if held.element is Element.f4E2M1FN else 1)
    quantised = len(shape) > 2 and held.element.bits <= 8 and shape[-1].literal in (1, _PITCH)
    return shape if len(shape) < 2 or quantised else (*shape[:-1], shape[-1].ceildiv(pitch) * pitch)


def _treats_rows_alike(kernel: tile.KernelOp) -> bool:
    """Whether every access runs through a folded batch and its rows as one axis."""
    whole = Factor.of("m", kernel.domain["m"])
    indices = (factors.flat(op.index) for op in kernel.all(tile.AccessOp))
    return all(factor == whole for index in indices for factor in index if factor.source == "m")


def _in_place(function: tile.FuncOp) -> Iterator[tuple[int, int]]:
    """The results that may overwrite an argument: each thread reads only what it then writes."""
    arguments = function.body.args
    for i, result in enumerate(function.returned):
        users = [use.operation for use in result.uses]
        stores = [op for op in users if isinstance(op, tile.StoreOp)]
        for j, argument in enumerate(arguments):
            if argument.type == result.type and argument.uses and _only_overwritten(argument, stores):
                yield i, j


def _only_overwritten(argument: SSAValue, stores: list[tile.StoreOp]) -> bool:
    kernel, by_index = stores[0].kernel, {store.index: store for store in stores}
    if any(store.computed for store in stores):
        return False
    # A row kernel reads again in each loop, and its blocks repeat whatever precedes their stores.
    if isinstance(kernel, tile.RowsOp) and (kernel.all(tile.ReduceOp) or len(kernel.domain) > 2):
        return False
    for use in argument.uses:
        load = use.operation
        if not isinstance(load, tile.LoadOp) or load.kernel is not kernel or load.index not in by_index:
            return False
        shared = any(
            factors.granularity(load.index, name, extent) != ONE
            for name, extent in kernel.domain.items()
            if name != "k"
        )
        if shared or not _feeds(load, by_index[load.index]):
            return False
    return True


def _feeds(load: tile.LoadOp, store: tile.StoreOp) -> bool:
    reached: set[Operation] = {load}
    for op in load.kernel.body.ops:
        if any(operand.owner in reached for operand in op.operands):
            reached.add(op)
    return store in reached
