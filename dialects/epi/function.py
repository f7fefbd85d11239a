"""Functions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from ..core.attributes import get_attrs
from ..core.diagnostics import CompileError, error
from ..core.dims import Dim, Facts, bindings
from ..core.kinds import list_of, one_of
from ..core.ops import MANY, Function, OpInputs, PlainOp
from ..core.records import dims_in
from ..core.types import Element, ScalarType, ValueType, type_of
from .base import OLD_NOTES, EpiOp
from .kernels import KernelOp, YieldOp
from .matmul import Matmul, MatmulLikeOp
from .reduce import CombineOp, PartialReduceOp, TileReductionOp

MAX_RANK = 8
_HOST_SCALARS = (Element.f32, Element.i32, Element.i64, Element.i1)


class ReturnOp(PlainOp):
    """The results of a function. A scalar comes back as a tensor of rank 0."""

    name = "epi.return"
    arity = range(1, MANY)
    notes = OLD_NOTES
    traits = traits_def(IsTerminator())

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    def check(self) -> None:
        if not isinstance(self.parent_op(), FuncOp) or self.next_op is not None:
            raise CompileError("epi.return must be the last op of an epi.func")


class FuncOp(Function):
    name = "epi.func"
    attrs: ClassVar = {**Function.attrs, "row_reduce": one_of("cluster", "split").optional()}
    notes: ClassVar = {**OLD_NOTES, "kernels": list_of(one_of("gemm", "rows")).optional()}

    @property
    def kernels(self) -> list[KernelOp]:
        return [op for op in self.body.ops if isinstance(op, KernelOp)]

    @property
    def matmuls(self) -> list[Matmul]:
        return [matmul for op in self.walk() if isinstance(op, MatmulLikeOp) for matmul in op.terms]

    @property
    def tile_counts(self) -> list[str]:
        """The sizes that no argument binds, because a schedule decides them."""
        return [name for kernel in self.kernels for name in kernel.attr("partials")]

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        last = self.body.last_op
        return tuple(last.operands) if isinstance(last, ReturnOp) else ()

    def quotients(self) -> Iterator[Dim]:
        """A 4-bit type is stored in pairs, so the last axis of such an argument or result is even."""
        for holder, values in ((self, self.body.args), (self.body.last_op or self, self.returned)):
            for stored in map(type_of, values):
                if stored.element.is_packed:
                    if not stored.shape or (stored.shape[-1].literal or 0) % 2:
                        raise error(holder, f"{stored} is stored in pairs, so its last axis must be even")
                    yield stored.shape[-1] / 2

    def check(self) -> None:
        arguments = [type_of(argument) for argument in self.body.args]
        for name, argument in zip(self.arg_names, arguments, strict=True):
            if isinstance(argument, ScalarType) and argument.element not in _HOST_SCALARS:
                raise CompileError(f"the host scalar %{name} must be f32, i32, i64 or i1, not {argument}")
        given = set(bindings([argument.shape for argument in arguments]))
        self._check_types(self, arguments, given)
        for op in self.body.ops:
            if not isinstance(op, EpiOp | KernelOp | ReturnOp):
                raise error(op, f"{op.name} cannot be inside an epi.func")
            if isinstance(op, PartialReduceOp):
                raise error(op, f"{op.name} must be inside an epi.kernel")
        known = given.union(self._checked_tile_counts(given))
        for op in self.walk():
            self._check_types(op, map(type_of, op.results), known)
            if isinstance(op, KernelOp | YieldOp | TileReductionOp | CombineOp):
                _check_bound(op, _names_in(get_attrs(op)), known)
            for margin in op.margins() if isinstance(op, EpiOp) else ():
                _check_bound(op, margin.names, given)
                _check_whole(op, margin, self.facts)
                if unlisted := set(margin.differences()) - set(self.facts.nonnegative):
                    raise error(op, f"{unlisted.pop()} is not among the function's 'nonnegative' dimensions")
        facts = self.facts
        _check_bound(self, _names_in((facts.exact, facts.nonnegative)).union(facts.bounds), given)
        if counts := _names_in(tuple(type_of(value).shape for value in self.returned)) - given:
            raise error(
                self.body.last_op or self,
                f"a result cannot have the size {min(counts)}, which a schedule decides; use epi.combine",
            )
        for quotient in self.quotients():
            _check_whole(self, quotient, facts)
        if not any(isinstance(op, ReturnOp) for op in reversed(self.body.ops)):
            raise CompileError(f"@{self.sym_name} must end with epi.return")

    def _checked_tile_counts(self, given: set[str]) -> set[str]:
        """`given` has the sizes that the arguments bind."""
        counts: set[str] = set()
        for kernel in self.kernels:
            partials = kernel.attr("partials")
            if again := partials.keys() & (given | counts):
                raise error(kernel, f"the size {min(again)} is already bound")
            _check_bound(kernel, _names_in(partials), given)
            counts.update(partials)
        return counts

    def _check_types(self, holder: Operation, types: Iterable[ValueType], known: set[str]) -> None:
        for each in types:
            if len(each.shape) > MAX_RANK:
                raise error(holder, f"a tensor has at most {MAX_RANK} axes, not {len(each.shape)}")
            for dim in each.shape:
                _check_bound(holder, dim.names, known)
                _check_whole(holder, dim, self.facts)


def _names_in(value: object) -> frozenset[str]:
    return frozenset(name for dim in dims_in(value) for name in dim.names)


def _check_whole(holder: Operation, dim: Dim, facts: Facts) -> None:
    if not facts.is_whole(dim):
        raise error(holder, f"{dim} is not among the function's exact quotients")


def _check_bound(holder: Operation, names: frozenset[str], known: set[str]) -> None:
    if unbound := names - known:
        raise error(holder, f"size {min(unbound)} must appear in an argument, alone or scaled by a literal")
