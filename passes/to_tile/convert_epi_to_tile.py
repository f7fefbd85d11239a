"""The `convert-epi-to-tile` pass."""

import math
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.attributes import get_attrs, set_attr
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE, Factor, Index
from ...dialects.core.types import TensorType, ValueType, type_of
from ..fusion.analyze_broadcast import analyze_broadcast
from ..fusion.contract_outputs import contract_outputs
from ..fusion.group_local_reduce import group_local_reduce
from ..fusion.old_notes import take_old_notes
from ..fusion.partition_kernels import partition_kernels
from ..indexing import element_count, has_blocked_scales
from ..operands import matmul_operands
from ..rewriting import epi_functions
from ..schedule.mainloops import Destination
from ..schedule.views import repeats_rows
from ..simplify.decompose import Decompose
from .block_scales import block_scales
from .elements import stored
from .in_place import in_place_pairs
from .kernel_body import KernelBody

_PITCH = 16
"""Temporaries' rows are padded to this many elements, so that TMA can take them at any size."""
_TALLEST_TILE = 256


@dataclass(frozen=True)
class ConvertEpiToTile(ModulePass):
    """Write each `epi.kernel` as a kernel whose body computes one point, and its results as buffers."""

    name = "convert-epi-to-tile"

    mainloop: Literal["tcgen05"] | None = None
    """Converts as for Blackwell's tensor cores, whatever the function's target."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Decompose().apply(ctx, op)
        for function in list(epi_functions(op)):
            destination = (
                Destination("sm_100a", "evt", self.mainloop) if self.mainloop else Destination.of(function)
            )
            take_old_notes(function)
            if not function.kernels:
                analyze_broadcast(function)
                group_local_reduce(function)
                contract_outputs(function, destination)
            partition_kernels(function, destination)  # whatever is in no kernel yet
            converted = _Conversion(function, destination).run()
            for gemm in converted.gemms:
                if destination.mainloops(gemm, gemm.matmul.widens)[0].blocked_scales:
                    block_scales(gemm)
            set_attr(converted, "in_place", list(in_place_pairs(converted)) or None)
            op.body.block.insert_op_before(converted, function)
            op.body.block.erase_op(function)


class _Conversion:
    def __init__(self, source: epi.FuncOp, destination: Destination) -> None:
        # CUTLASS's SM100 nodes take only tensors whose rows are one axis.
        self._stock_nodes = destination.backend == "evt" and destination.target.tcgen05
        self.source, self.facts, self.returned = source, source.facts, set(source.returned)
        arguments = zip(source.arg_names, map(type_of, source.body.args), strict=True)
        attrs = {name: value for name, value in get_attrs(source).items() if name in tile.FuncOp.attrs}
        self.target = tile.FuncOp.build(source.sym_name, arguments, attrs, location=source.location)
        self.memory = dict[SSAValue, SSAValue](zip(source.body.args, self.target.body.args, strict=True))
        for old, new in self.memory.items():
            new.name_hint = old.name_hint

    def run(self) -> tile.FuncOp:
        kernels = [op for kernel in self.source.kernels for op in self._kernel(kernel)]
        results = [self.memory[value] for value in self.source.returned]
        returned = tile.ReturnOp.build(results, location=self.source.location, facts=self.facts)
        self.target.body.add_ops([*kernels, returned])
        return self.target

    def _buffer(self, value: SSAValue, padded: bool, written: Dim | None = None) -> SSAValue:
        """Makes the tensor for a kernel's result."""
        held, is_result = type_of(value), value in self.returned
        tensor = TensorType.of(held.element, _padded(held) if padded and not is_result else held.shape)
        op = tile.BufferOp.build(
            [], {"written": written}, [tensor], location=self.source.location, facts=self.facts
        )
        op.result.name_hint = "out" if is_result else "temporary" if padded else "partials"
        self.target.body.add_op(op)
        return self.memory.setdefault(value, op.result)

    def _kernel(self, kernel: epi.KernelOp) -> list[tile.KernelOp | tile.WholeTensorOp]:
        stores = kernel.stores
        buffers = [
            self._buffer(s.result, True, element_count(s.value) if s.blocked else None) for s in stores
        ]
        if not kernel.gemm and all(self._is_empty_temporary(each) for each in kernel.results):
            return []
        pairs = zip(stores, buffers, strict=True)
        scatters = [self._whole_tensor_op(store.scatter, buffer) for store, buffer in pairs if store.scatter]
        if any(isinstance(op, tile.ScatterAddOp) for op in scatters):
            return [*scatters]
        shares = zip(kernel.yielded[len(stores) :], kernel.results[len(stores) :], strict=True)
        partials = {value: self._buffer(result, padded=False) for value, result in shares}

        def built(fold: bool) -> KernelBody:
            body = KernelBody(kernel, self.memory, fold)
            for store, buffer in zip(stores, buffers, strict=True):
                body.write(store, buffer)
            for op in kernel.body.ops:
                if isinstance(op, epi.PartialReduceOp):
                    body.write_partials(op, [partials[value] for value in op.results])
            return body

        body = built(fold := self._may_fold_batch(kernel))
        if fold and not _pays_to_fold(body.op, kernel.domain["m"], self._stock_nodes):
            body.op.erase()
            body = built(fold=False)
        set_attr(body.op, "domain", body.domain)
        set_attr(body.op, "partials", kernel.attr("partials") or None)
        set_attr(body.op, "boundary", kernel.attr("boundary"))
        if kernel.gemm and not body.op.all(tile.MatmulOp):
            raise error(kernel, "nothing that this kernel yields uses its matmul")
        return [*scatters, body.op]

    def _is_empty_temporary(self, value: SSAValue) -> bool:
        """As an operand of a matmul whose K is 0 is."""
        return element_count(value).literal == 0 and value not in self.returned

    def _whole_tensor_op(self, op: epi.ScatterOp, buffer: SSAValue) -> tile.WholeTensorOp:
        """All of a scatter that adds. Any other copies its destination, and then a kernel stores the rows."""
        attrs = {"shape": type_of(op.result).shape}
        if op.adds:
            attrs["index_shape"] = type_of(op.operands[1]).shape
        operands = [stored(self.memory, each, op) for each in op.operands[: 3 if op.adds else 1]]
        kind = tile.ScatterAddOp if op.adds else tile.CopyOp
        return kind.build([buffer, *operands], attrs, location=op.location, facts=self.facts)

    def _may_fold_batch(self, kernel: epi.KernelOp) -> bool:
        """Whether all batches share B, and nothing combines rows, so that the batch may become more rows."""
        if kernel.gemm is None or kernel.domain["b"] == ONE:
            return False
        matmuls = kernel.gemm.terms
        weights = (list(matmul_operands(each, self.facts))[1].index for each in matmuls)
        scales_rows = matmuls[0].scales and (
            matmuls[0].attr("block_a")[0] > 1 or has_blocked_scales(matmuls[0])
        )
        if matmuls[0].ends or scales_rows or any("b" in factors.sources(index) for index in weights):
            return False
        unfolded = KernelBody(kernel, self.memory, fold=False)
        return all(unfolded.keeps_rows(op) for op in kernel.body.ops if isinstance(op, epi.ReductionOp))


def _padded(held: ValueType) -> tuple[Dim, ...]:
    """The shape of a temporary. Short groups, quantised blocks and what is reduced from either stay dense.

    They are read as rows, and padding a last axis of 1 would multiply their bytes by 16.
    """
    shape, pitch = held.shape, _PITCH * (2 if held.element.is_packed else 1)
    is_dense = len(shape) > 2 and (shape[-1].literal or math.inf) <= _PITCH
    return shape if len(shape) < 2 or is_dense else (*shape[:-1], shape[-1].ceildiv(pitch) * pitch)


def _pays_to_fold(kernel: tile.KernelOp, rows: Dim, stock_nodes: bool) -> bool:
    """Whether a GEMM moves its tensors as well with the batch in `m` as with so many `rows` to each."""
    whole = Factor.of("m", kernel.domain["m"])

    def is_one_axis(index: Index) -> bool:
        return all(factor == whole for factor in factors.flat(index) if factor.source == "m")

    others = [op for op in kernel.all(tile.AccessOp) if not is_one_axis(op.index)]
    if not others or stock_nodes:
        return not others
    # Batches that fill their tiles gain nothing, and an A whose batches lie apart would be copied.
    if kernel.facts.quotient(rows, _TALLEST_TILE) or not all(
        is_one_axis(op.indices[0]) for op in kernel.all(tile.TermOp)
    ):
        return False
    return all(
        isinstance(op, tile.LoadOp) and (repeats_rows(op) or "n" not in factors.sources(op.index))
        for op in others
    )
