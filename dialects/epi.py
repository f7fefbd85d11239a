"""The `epi` dialect: plain maths on whole tensors with symbolic sizes."""

from collections.abc import Iterable, Iterator, Sequence

from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from .base import MANY, Function, PlainOp, Signature
from .diagnostics import CompileError, error
from .dims import Dim, bindings
from .epi_base import ANALYSIS_NOTES, EpiOp
from .epi_matmul import GroupedMatmulOp, GroupIndexOp, MatmulOp, ProductOp, ScaledMatmulOp
from .epi_pointwise import POINTWISE, ConstantOp, PointwiseOp
from .epi_shape import ConcatOp, GatherOp, IotaOp, ReduceOp, ReshapeOp, SplitOp, ToBlockedOp, TransposeOp
from .types import Element, ScalarType, ValueType, type_of

__all__ = [
    "EPI",
    "POINTWISE",
    "ConcatOp",
    "ConstantOp",
    "EpiOp",
    "FuncOp",
    "GatherOp",
    "GroupIndexOp",
    "GroupedMatmulOp",
    "IotaOp",
    "MatmulOp",
    "PointwiseOp",
    "ProductOp",
    "ReduceOp",
    "ReshapeOp",
    "ReturnOp",
    "ScaledMatmulOp",
    "SplitOp",
    "ToBlockedOp",
    "TransposeOp",
]

MAX_RANK = 8
_HOST_SCALARS = (Element.f32, Element.i32, Element.i64, Element.i1)


class ReturnOp(PlainOp):
    """The results of a function. A scalar comes back as a tensor of rank 0."""

    name = "epi.return"
    arity = range(1, MANY)
    notes = ANALYSIS_NOTES
    traits = traits_def(IsTerminator())

    @classmethod
    def infer(cls, given: Signature) -> Sequence[ValueType]:
        return ()

    def check(self) -> None:
        if not isinstance(self.parent_op(), FuncOp) or self.next_op is not None:
            raise CompileError("epi.return must be the last op of an epi.func")


class FuncOp(Function):
    name = "epi.func"
    notes = ANALYSIS_NOTES | {"kernels", "row_reduce"}

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        last = self.body.last_op
        return tuple(last.operands) if isinstance(last, ReturnOp) else ()

    def quotients(self) -> Iterator[Dim]:
        """`f4E2M1FN` is stored in pairs, so the last axis of such an argument or result is even."""
        for holder, values in ((self, self.body.args), (self.body.last_op or self, self.returned)):
            for stored in map(type_of, values):
                if stored.element is Element.f4E2M1FN:
                    if not stored.shape or (stored.shape[-1].literal or 0) % 2:
                        raise error(holder, f"{stored} is stored in pairs, so its last axis must be even")
                    yield stored.shape[-1] / 2

    def check(self) -> None:
        arguments = [type_of(argument) for argument in self.body.args]
        for name, argument in zip(self.arg_names, arguments, strict=True):
            if isinstance(argument, ScalarType) and argument.element not in _HOST_SCALARS:
                raise CompileError(f"the host scalar %{name} must be f32, i32, i64 or i1, not {argument}")
        known = set(bindings([argument.shape for argument in arguments]))
        self._check_types(self, arguments, known)
        for op in self.body.ops:
            if not isinstance(op, EpiOp | ReturnOp):
                raise error(op, f"{op.name} cannot be inside an epi.func")
            self._check_types(op, map(type_of, op.results), known)
        facts = self.facts
        _check_bound(self, frozenset(facts.bounds).union(*(dim.names for dim in facts.exact)), known)
        if not any(isinstance(op, ReturnOp) for op in reversed(self.body.ops)):
            raise CompileError(f"@{self.sym_name} must end with epi.return")

    def _check_types(self, holder: Operation, types: Iterable[ValueType], known: set[str]) -> None:
        for each in types:
            if len(each.shape) > MAX_RANK:
                raise error(holder, f"a tensor has at most {MAX_RANK} axes, not {len(each.shape)}")
            for dim in each.shape:
                _check_bound(holder, dim.names, known)
                if not self.facts.is_whole(dim):
                    raise error(holder, f"{dim} is not among the function's exact quotients")


def _check_bound(holder: Operation, names: frozenset[str], known: set[str]) -> None:
    if unbound := names - known:
        raise error(holder, f"size {min(unbound)} must appear in an argument, alone or scaled by a literal")


EPI = Dialect(
    "epi",
    [
        *(FuncOp, ReturnOp, ConstantOp, *POINTWISE.values()),
        *(MatmulOp, ScaledMatmulOp, GroupedMatmulOp, GroupIndexOp),
        *(TransposeOp, ReshapeOp, SplitOp, ConcatOp, IotaOp, GatherOp, ToBlockedOp, ReduceOp),
    ],
)
