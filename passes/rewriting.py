"""Replacing `epi` ops in one forward sweep, with their locations kept."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from ..dialects.base import PlainOp
from ..dialects.epi import POINTWISE, ConstantOp, EpiOp, FuncOp
from ..dialects.types import ValueType


class Builder:
    """Inserts ops before the one being replaced, at its location."""

    def __init__(self, before: Operation) -> None:
        self._before = before
        self.built: list[Operation] = []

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
        op = cls.build(values, attrs, None if result is None else [result], location=self._before.location)
        assert self._before.parent is not None
        self._before.parent.insert_op_before(op, self._before)
        self.built.append(op)
        return op.result

    def __call__(self, mnemonic: str, *operands: SSAValue | int | float) -> OpResult:
        """A pointwise op."""
        return self.op(POINTWISE[mnemonic], operands)


Rule = Callable[[EpiOp, Builder], SSAValue | Sequence[SSAValue] | None]
"""Gives the values that replace an op's results, or None to leave the op."""


def epi_functions(module: ModuleOp) -> Iterator[FuncOp]:
    return (op for op in module.ops if isinstance(op, FuncOp))


def rewrite(function: FuncOp, rule: Rule) -> None:
    """Applies `rule` to each op in order, and then to the ops that it builds."""
    pending = list(reversed(function.body.ops))
    while pending:
        op = pending.pop()
        builder = Builder(op)
        values = rule(op, builder) if isinstance(op, EpiOp) else None
        if values is None:
            continue
        for old, new in zip(op.results, [values] if isinstance(values, SSAValue) else values, strict=True):
            old.replace_all_uses_with(new)
            if new.owner in builder.built:
                new.name_hint = old.name_hint
        function.body.erase_op(op)
        pending += reversed(builder.built)
