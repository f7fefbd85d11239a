"""The `analyze-broadcast` pass."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects import epi, factors
from ..dialects.attributes import set_attr
from ..dialects.dims import Dim
from ..dialects.factors import ONE, Index
from ..dialects.types import type_of
from .notes import analysed


def broadcast_kind(index: Index, domain: Mapping[str, Dim]) -> str:
    """What an index depends on, in words. A "row" has a value for each column, and so on."""
    names = {str(name).removeprefix("t") for name in factors.sources(index)} - {factors.PART}
    if any(name.startswith("%") for name in names):
        return "gathered"
    along = names - {"b", "m"}
    kind = ("scalar", "row", "column", "tile")[2 * ("m" in names) + bool(along)]
    if any(factors.granularity(index, name, domain[name]) != ONE for name in (names - {"b"}) & domain.keys()):
        kind = f"grouped {kind}"
    if "b" in names and kind != "tile":
        return "batch" if kind == "scalar" else f"batch {kind}"
    return kind


@dataclass(frozen=True)
class AnalyzeBroadcast(ModulePass):
    """Note each value's axes as factors of its kernel's domain, and how each operand broadcasts."""

    name = "analyze-broadcast"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for _, fusion in analysed(op, "factors", "broadcast"):
            for value, placement in fusion.placements.items():
                owner, domain = value.owner, placement.kernel.domain
                assert isinstance(owner, epi.EpiOp)
                set_attr(owner, "factors", factors.encode(placement.index, domain))
                if isinstance(owner, epi.PointwiseOp):
                    shapes = (type_of(operand).shape for operand in owner.operands)
                    indices = (factors.broadcast_from(placement.index, shape) for shape in shapes)
                    set_attr(owner, "broadcast", [broadcast_kind(index, domain) for index in indices])
