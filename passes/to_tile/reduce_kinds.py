"""Every kind of reduction in terms of sum, prod, max and min.

A reduction turns terms into a state. States are terms again, so partial results combine the same way.
"""

import functools
import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ...dialects import epi
from ...dialects.core.dims import Dim
from ...dialects.core.types import Element, type_of
from .point_builder import PointBuilder

State = tuple[SSAValue, ...]
_PRIMITIVE = {"mean": "sum", "any": "max", "all": "min", "argmax": "max", "argmin": "min", "logsumexp": "max"}
_POINTWISE = {"sum": "add", "prod": "mul"}


def term(b: PointBuilder, op: epi.ReductionOp, value: SSAValue, position: Callable[[], SSAValue]) -> State:
    if op.kind in ("any", "all"):
        return (b.cast(b("cmp", value, 0, pred="ne"), Element.i32),)
    value = b.cast(value, op.compute_element)
    return (value, position()) if op.kind in ("argmax", "argmin") else (value,)


def _nowhere(b: PointBuilder, position: SSAValue) -> SSAValue:
    element = type_of(position).element
    return b.constant((1 << element.bits - 1) - 1, element)


def combine(
    b: PointBuilder, kind: str, terms: Sequence[State], across: Callable[[str, SSAValue], SSAValue]
) -> State:
    """Reduces the terms that one point holds, and then `across` the points of its group."""

    def reduce(primitive: str, values: Sequence[SSAValue]) -> SSAValue:
        return across(
            primitive, functools.reduce(functools.partial(b, _POINTWISE.get(primitive, primitive)), values)
        )

    first = reduce(_PRIMITIVE.get(kind, kind), [each[0] for each in terms])
    if kind == "logsumexp":
        shift = b("select", b("cmp", b("abs", first), math.inf, pred="lt"), first, 0.0)
        total = reduce("sum", [b("exp", b("sub", value, shift)) for (value,) in terms])
        return (b("add", b("log", total), shift),)
    if kind in ("argmax", "argmin"):
        found = [b("or", b("cmp", x, first, pred="eq"), b("cmp", x, x, pred="ne")) for x, _ in terms]
        places = [b("select", hit, at, _nowhere(b, at)) for hit, (_, at) in zip(found, terms, strict=True)]
        return first, reduce("min", places)
    return (first,)


def result(b: PointBuilder, kind: str, state: State, count: Dim) -> SSAValue:
    if kind == "mean":
        return b("div", state[0], b.size(count))
    if kind in ("any", "all"):
        return b("cmp", state[0], 0, pred="gt")
    if kind in ("argmax", "argmin"):
        return b.cast(
            b("select", b("cmp", state[1], _nowhere(b, state[1]), pred="eq"), -1, state[1]), Element.i64
        )
    return state[0]
