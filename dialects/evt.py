"""The `evt` dialect: a kernel as the nodes of a CUTLASS epilogue visitor graph.

Each op in a body is one node, with no implicit conversions, and means what its `tile` namesake does.
A GEMM's nodes are in sweeps over the accumulator, and a reduction's result comes a sweep after its operand.
"""

from collections.abc import Sequence

from xdsl.ir import Dialect, Operation

from . import tile
from .core import factors
from .core.diagnostics import CompileError, error
from .core.ops import OpInputs
from .core.types import Element, ScalarType, ValueType, type_of
from .epi import PointwiseOp


def operand_elements(op: PointwiseOp) -> list[Element]:
    """The type that each operand must have for the op to convert nothing."""
    given = [type_of(operand).element for operand in op.operands]
    kept = {"cast": 1, "select": 1}.get(op.mnemonic, 0)
    return given[:kept] + [op.compute_element] * (len(given) - kept)


def _check_nodes(kernel: tile.KernelOp) -> None:
    for op in kernel.body.ops:
        if type(op) in NODES:
            raise error(op, f"{op.name} cannot be inside {kernel.name}; use {NODES[type(op)].name}")
        if "sweep" in op.attributes:
            raise error(op, f"inside {kernel.name}, evt.next_sweep separates the sweeps; remove 'sweep'")
        if isinstance(op, PointwiseOp) and operand_elements(op) != [type_of(v).element for v in op.operands]:
            raise error(op, f"the operands of {op.name} must be cast to {op.compute_element} first")
        if not isinstance(op, ScalarOp):
            for value in op.operands:
                if isinstance(value.type, ScalarType) and not isinstance(value.owner, Operation):
                    raise error(op, "a host scalar enters a graph through evt.scalar")


class GemmOp(tile.GemmOp):
    name = "evt.gemm"

    @property
    def sweeps(self) -> list[list[Operation]]:
        sweeps: list[list[Operation]] = [[]]
        for op in self.body.ops:
            if isinstance(op, NextSweepOp):
                sweeps.append([])
            else:
                sweeps[-1].append(op)
        return sweeps

    def check(self) -> None:
        super().check()
        _check_nodes(self)
        for ops in self.sweeps:
            for op in ops:
                if isinstance(op, ReduceOp) and op.operands[0].owner in ops:
                    raise error(op, "evt.reduce needs an evt.next_sweep after its operand")
        if len(self.all(OutputOp)) > 1:
            raise CompileError("evt.gemm has at most one evt.output")


class RowsOp(tile.RowsOp):
    name = "evt.rows"

    def check(self) -> None:
        super().check()
        _check_nodes(self)


class AccumulatorOp(tile.MatmulOp):
    name = "evt.accumulator"


class LoadOp(tile.LoadOp):
    name = "evt.load"


class StoreOp(tile.StoreOp):
    name = "evt.store"


class ReduceOp(tile.ReduceOp):
    name = "evt.reduce"


def fits_output(op: tile.StoreOp) -> bool:
    """Whether a store is like a plain GEMM's result, in a kernel that needs only one fragment at a time."""
    kernel = op.kernel
    whole = tuple(factors.Factor.of(name, kernel.domain[name]) for name in "bmn" if name in kernel.domain)
    return (
        isinstance(kernel, tile.GemmOp)
        and kernel.accumulators == 1
        and not kernel.all(tile.ReduceOp)
        and not kernel.all(NextSweepOp)
        and not any(store.attr("sweep") for store in kernel.all(tile.StoreOp))
        and op.attr("via") == "tma"
        and factors.flat(op.index) == whole
        and type_of(op.tensor).element in (Element.f32, Element.f16, Element.bf16)
    )


def reads_table(op: tile.AccessOp) -> bool:
    """Whether a load's columns repeat along the row, as where every head takes the same values."""
    columns = [factor for factor in factors.flat(op.index) if factor.source == "n"]
    repeats = bool(columns) and all(factor.span != op.kernel.domain["n"] for factor in columns)
    return isinstance(op, tile.LoadOp) and not op.computed and repeats


class OutputOp(StoreOp):
    """The store that CUTLASS's own epilogue does, as its D."""

    name = "evt.output"

    def check(self) -> None:
        super().check()
        if not fits_output(self):
            raise CompileError(
                'evt.output stores f32, f16 or bf16 at [b, m, n] via "tma", '
                "with one sweep and one accumulator"
            )


class ScalarOp(tile.PointOp):
    """A host scalar."""

    name = "evt.scalar"
    arity = 1

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return given.operands

    def check(self) -> None:
        if isinstance(self.operands[0].owner, Operation) or not isinstance(self.result.type, ScalarType):
            raise CompileError("evt.scalar takes a host scalar")


class NextSweepOp(tile.PointOp):
    name = "evt.next_sweep"

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    def check(self) -> None:
        if not self.kernel.is_gemm:
            raise CompileError("only an evt.gemm has sweeps")


NODES: dict[type[Operation], type[tile.PointOp]] = {
    tile.MatmulOp: AccumulatorOp,
    tile.LoadOp: LoadOp,
    tile.StoreOp: StoreOp,
    tile.ReduceOp: ReduceOp,
}
"""The node for each `tile` op that has one of its own."""

EVT = Dialect("evt", [GemmOp, RowsOp, *NODES.values(), OutputOp, ScalarOp, NextSweepOp])
