"""Rewrite patterns for `epi`, which keep each op's location and the names of its results."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint

from ..dialects.core.dims import Dim
from ..dialects.core.ops import PlainOp
from ..dialects.core.types import Element, TensorType, ValueType, type_of
from ..dialects.epi import POINTWISE, ConstantOp, EpiOp, FuncOp, ReduceOp, ReshapeOp

_Op = TypeVar("_Op", bound=PlainOp)
Replacement = SSAValue | Sequence[SSAValue] | None


class Builder:
    """Inserts ops before another, at its location."""

    def __init__(self, before: Operation, rewriter: PatternRewriter | None = None) -> None:
        self._before, self._rewriter = before, rewriter or PatternRewriter(before)
        self.built: list[Operation] = []

    def insert(self, op: _Op) -> _Op:
        self._rewriter.insert(op, InsertPoint.before(self._before))
        self.built.append(op)
        return op

    def op(
        self,
        cls: type[PlainOp],
        operands: Sequence[SSAValue | int | float],
        result: ValueType | None = None,
        **attrs: Any,
    ) -> OpResult:
        """A one-result op. Numbers among the operands become constants."""
        values = [
            each if isinstance(each, SSAValue) else self.op(ConstantOp, [], value=each) for each in operands
        ]
        types = None if result is None else [result]
        return self.insert(cls.build(values, attrs, types, location=self._before.location)).result

    def __call__(self, mnemonic: str, *operands: SSAValue | int | float, **attrs: Any) -> OpResult:
        """A pointwise op."""
        return self.op(POINTWISE[mnemonic], operands, **attrs)

    def cast(self, value: SSAValue, to: Element) -> SSAValue:
        return value if type_of(value).element is to else self("cast", value, to=to)

    def reduce(self, kind: str, value: SSAValue, axis: int) -> OpResult:
        return self.op(ReduceOp, [value], kind=kind, axes=[axis])

    def reshape(self, value: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        held = type_of(value)
        return (
            value
            if held.shape == tuple(shape)
            else self.op(ReshapeOp, [value], TensorType.of(held.element, shape))
        )

    def replace(self, op: Operation, values: Sequence[SSAValue]) -> None:
        """Erases an op. Values that this builder made take the names of its results."""
        for old, new in zip(op.results, values, strict=True):
            if new.owner in self.built:
                new.name_hint = old.name_hint
            self._rewriter.replace_all_uses_with(old, new)
        self._rewriter.erase(op)


class EpiPattern(RewritePattern):
    """Replaces an op's results with other values."""

    @abstractmethod
    def replacement(self, op: EpiOp, b: Builder) -> Replacement:
        """The new values, or None to leave the op as it is."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, EpiOp) and (values := self.replacement(op, b := Builder(op, rewriter))) is not None:
            b.replace(op, [values] if isinstance(values, SSAValue) else values)


def epi_functions(module: ModuleOp) -> Iterator[FuncOp]:
    return (op for op in module.ops if isinstance(op, FuncOp))


def apply_pattern(function: FuncOp, pattern: RewritePattern) -> None:
    """To each op, those in kernels too, until it changes nothing."""
    PatternRewriteWalker(pattern).rewrite_region(function.regions[0])
