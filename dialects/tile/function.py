"""Functions, and the launches that replace their kernels."""

from typing import ClassVar

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from ..core.attributes import get_attrs, set_attr
from ..core.diagnostics import CompileError, error
from ..core.dims import bindings
from ..core.kinds import DIM, SIZE, STRING, dict_of, instance_of, list_of, tuple_of
from ..core.ops import MANY, Function, PlainOp
from ..core.records import dims_in
from ..core.types import type_of
from .attributes import LaunchAttr
from .base import KernelOp
from .kernels import GemmOp
from .points import BufferOp
from .whole_tensors import ScatterAddOp, WholeTensorOp


class LaunchOp(PlainOp):
    """A printed kernel. Its operands are the buffers that it uses, and `launch` says how to start it."""

    name = "tile.launch"
    arity = range(MANY)
    attrs: ClassVar = {"launch": instance_of(LaunchAttr), "source": STRING}


class ReturnOp(PlainOp):
    name = "tile.return"
    arity = range(1, MANY)
    traits = traits_def(IsTerminator())

    def check(self) -> None:
        if len(set(self.operands)) < len(self.operands) or not all(
            isinstance(value.owner, BufferOp) for value in self.operands
        ):
            raise CompileError("tile.return takes distinct tile.buffer values")


class FuncOp(Function):
    """Buffers and kernels. `in_place` lists the [result, argument] pairs that may be one tensor."""

    name = "tile.func"
    attrs: ClassVar = {
        **Function.attrs,
        "in_place": list_of(tuple_of("[result, argument]", SIZE, SIZE)).optional(()),
        "derived": dict_of(DIM).optional({}),
    }

    @property
    def kernels(self) -> list[KernelOp]:
        return [op for op in self.body.ops if isinstance(op, KernelOp)]

    @property
    def launched(self) -> list[KernelOp | WholeTensorOp]:
        """The op behind each launch, in order. A scatter-add takes two, and joined GEMMs share one."""
        ops = (op for op in self.body.ops if isinstance(op, KernelOp | WholeTensorOp))
        own = (op for op in ops if not (isinstance(op, GemmOp) and op.attr("joined")))
        return [op for op in own for _ in range(2 if isinstance(op, ScatterAddOp) else 1)]

    @property
    def gemms(self) -> list[GemmOp]:
        return [op for op in self.body.ops if isinstance(op, GemmOp)]

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        last = self.body.last_op
        return tuple(last.operands) if isinstance(last, ReturnOp) else ()

    def derive_partial_counts(self) -> None:
        """Makes `derived` say how many partial results each GEMM writes, under its present schedule."""
        derived = dict(self.attr("derived"))
        for gemm in self.gemms:
            if s := gemm.attr("schedule"):
                derived |= gemm.partial_counts((s["tile_m"], max(s["tile_n"] // gemm.accumulators, 1)))
        set_attr(self, "derived", derived or None)

    def check(self) -> None:
        inner = BufferOp | KernelOp | WholeTensorOp | LaunchOp
        for op in self.body.ops:
            if not isinstance(op, ReturnOp if op.next_op is None else inner):
                raise error(op, "a tile.func holds buffers and kernels, and ends with tile.return")
        if not self.returned:
            raise CompileError(f"@{self.sym_name} must end with tile.return")
        self._check_sizes()
        self._check_in_place()

    def _check_sizes(self) -> None:
        given, derived = set(bindings([type_of(each).shape for each in self.body.args])), self.attr("derived")
        made = [(self, derived), *((gemm, gemm.attr("partials")) for gemm in self.gemms)]
        for op, sizes in made:
            if again := sizes.keys() & given:
                raise error(op, f"the size {min(again)} is already bound")
            _check_bound(op, sizes, given)
        known = given.union(*(sizes for _, sizes in made))
        for op in self.walk():
            _check_bound(op, (get_attrs(op), *(type_of(value).shape for value in op.results)), known)

    def _check_in_place(self) -> None:
        results, arguments = self.returned, self.body.args
        for i, j in self.attr("in_place"):
            if i >= len(results) or j >= len(arguments) or results[i].type != arguments[j].type:
                raise CompileError(f"[{i}, {j}] in 'in_place' is not a result and an argument of one type")


def _check_bound(op: Operation, sizes: object, known: set[str]) -> None:
    if unbound := {name for dim in dims_in(sizes) for name in dim.names} - known:
        raise error(op, f"nothing binds the size {min(unbound)}")
