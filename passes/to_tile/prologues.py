"""Builds a `tile.prologue`, whose body computes one element of an operand."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.factors import Index
from .elements import ElementBuilder
from .point_builder import PointBuilder


def built_prologue(
    values: Sequence[SSAValue],
    index: Index,
    extents: Mapping[str, Dim],
    memory: Mapping[SSAValue, SSAValue],
    facts: Facts,
    origin: Operation,
) -> tile.PrologueOp:
    """A detached op for an operand and the terms of its sums, all at `index`.

    `extents` has "k", either "m" or "j", and any coordinates that pick a matrix.
    """
    used = {*factors.sources(index), *"mjk"}
    domain = {name: extent for name, extent in extents.items() if name in used}
    name = "b" if "j" in domain else "a"
    op = tile.PrologueOp.build(name, attrs={"domain": domain}, location=origin.location)
    builder = ElementBuilder(PointBuilder(op, domain, facts), memory)
    builder.b.op(tile.YieldOp, [builder.element(each, index) for each in values])
    return op.finished()
