"""The `analyze-broadcast` pass."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from ...dialects import epi
from ...dialects.core.types import ValueType, type_of
from ..rewriting import Builder, apply_pattern, epi_functions
from ..simplify.composites import expand_composites


@dataclass(frozen=True)
class AnalyzeBroadcast(ModulePass):
    """Insert an `epi.broadcast` wherever a pointwise op's operand has fewer elements than its result."""

    name = "analyze-broadcast"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            analyze_broadcast(function)


def analyze_broadcast(function: epi.FuncOp) -> None:
    expand_composites(function)
    apply_pattern(function, _BroadcastOperands())


@dataclass
class _BroadcastOperands(RewritePattern):
    """Ops that broadcast one value to one shape share the `epi.broadcast`."""

    _made: dict[tuple[Block | None, SSAValue, ValueType], SSAValue] = field(default_factory=dict)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, epi.PointwiseOp):
            return
        result = type_of(op.result)
        for i, operand in enumerate(op.operands):
            if (given := type_of(operand)).shape == result.shape:
                continue
            key = op.parent, operand, (wanted := result.with_element(given.element))
            if key not in self._made:
                attrs = epi.BroadcastOp.attrs_for(given, wanted)
                self._made[key] = Builder(op, rewriter).op(epi.BroadcastOp, [operand], wanted, **attrs)
            op.operands[i] = self._made[key]
