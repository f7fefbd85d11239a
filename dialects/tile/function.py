"""Functions, and the launches that replace their kernels."""

from collections.abc import Iterator
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from ..core.attributes import get_attrs
from ..core.diagnostics import CompileError, error
from ..core.dims import Dim, bindings
from ..core.index import IndexAttr
from ..core.kinds import DIM, SIZE, STRING, dict_of, instance_of, list_of
from ..core.ops import MANY, Function, PlainOp
from ..core.records import RecordAttr
from ..core.types import type_of
from .attributes import LaunchAttr
from .base import KernelOp
from .kernels import GemmOp
from .points import BufferOp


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
        "in_place": list_of(list_of(SIZE)).optional(()),
        "derived": dict_of(DIM).optional({}),
    }

    @property
    def kernels(self) -> list[KernelOp]:
        return [op for op in self.body.ops if isinstance(op, KernelOp)]

    @property
    def gemms(self) -> list[GemmOp]:
        return [op for op in self.body.ops if isinstance(op, GemmOp)]

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        last = self.body.last_op
        return tuple(last.operands) if isinstance(last, ReturnOp) else ()

    def _dims(self) -> Iterator[Dim]:
        work: list[object] = [
            each for op in self.walk() for each in (get_attrs(op), *(type_of(v).shape for v in op.results))
        ]
        while work:
            item = work.pop()
            if isinstance(item, Dim):
                yield item
            elif isinstance(item, IndexAttr | RecordAttr):
                work.append(item.data)
            elif isinstance(item, tuple | dict):
                work += item.values() if isinstance(item, dict) else item

    def check(self) -> None:
        for op in self.body.ops:
            if not isinstance(op, ReturnOp if op.next_op is None else BufferOp | KernelOp | LaunchOp):
                raise error(op, "a tile.func holds buffers and kernels, and ends with tile.return")
        if not self.returned:
            raise CompileError(f"@{self.sym_name} must end with tile.return")
        known = {*bindings([type_of(each).shape for each in self.body.args]), *self.attr("derived")}
        known.update(*(op.attr("partials") for op in self.kernels if isinstance(op, GemmOp)))
        if unbound := frozenset().union(*(dim.names for dim in self._dims())) - known:
            raise CompileError(f"nothing binds the size {min(unbound)}")
