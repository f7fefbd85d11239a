"""The rules for ATen's reductions."""

import math

from xdsl.ir import SSAValue

from ...dialects import epi
from .call import Call, Kind, rule
from .conversions import conformed
from .graphs import Unsupported, val

_KINDS = {"amax": "max", "amin": "min"}
_MOST_RANKS = 32


def _axes(c: Call) -> list[int]:
    source, given = c.args[0], c["dim"]
    listed = [given] if isinstance(given, int) else given
    return sorted({c.axis(each, source) for each in listed}) if listed else list(range(val(source).dim()))


def _operand(c: Call) -> tuple[SSAValue, list[int]]:
    """A scalar is reduced as a vector."""
    value = c.whole(c.args[0])
    return (value, _axes(c)) if c.shape(c.args[0]) else (c.w.ranked(value, 1), [0])


def _reduced(c: Call, value: SSAValue, kind: str, axes: list[int]) -> SSAValue:
    return c.w.reshape(c.w.reduce(value, kind, axes), c.shape())


@rule(Kind.REDUCTION, "sum mean prod amax amin logsumexp argmax argmin any all")
def _reduce(c: Call) -> SSAValue:
    value, axes = _operand(c)
    if c.name in ("sum", "prod"):
        value = conformed(c.w, value, c.element)
    return _reduced(c, value, _KINDS.get(c.name, c.name), axes)


@rule(Kind.REDUCTION, "max min")
def _extreme(c: Call) -> SSAValue | list[SSAValue]:
    if c["other"] is not None:
        return c.w(c.name, *map(c.promoted, c.args))
    value, axes = _operand(c)
    best = _reduced(c, value, c.name, axes)
    return best if c["dim"] is None else [best, _reduced(c, value, f"arg{c.name}", axes)]


@rule(Kind.REDUCTION, "var var_mean")
def _variance(c: Call) -> SSAValue | list[SSAValue]:
    w, (value, axes) = c.w, _operand(c)
    mean = w.reduce(value, "mean", axes)
    deviation = w("sub", value, mean)
    variance = _reduced(c, w("mul", deviation, deviation), "mean", axes)
    correction = next((c[name] for name in ("correction", "unbiased") if c[name] is not None), 1)
    if correction:
        count = w("mul", c.value(math.prod(val(c.args[0]).shape[axis] for axis in _axes(c))), 1.0)
        variance = w("mul", variance, w("div", count, w("max", w("sub", count, c.promoted(correction)), 0)))
    return variance if c.name == "var" else [variance, w.reshape(mean, c.shape())]


@rule(Kind.REDUCTION, "topk")
def _top_k(c: Call) -> list[SSAValue]:
    w, source, k = c.w, c.args[0], val(c["k"])
    if not isinstance(k, int):
        c.sizes.fix([k], "fgc's topk needs a k that does not change")
    if c["largest"] is False or not 0 < k <= _MOST_RANKS or not c.shape(source):
        raise Unsupported(f"fgc's topk takes the 1 to {_MOST_RANKS} largest along an axis")
    order = list(range(val(source).dim()))
    axis = c.axis(-1 if c["dim"] is None else c["dim"], source)
    order[axis], order[-1] = order[-1], order[axis]
    return [w.permute(each, order) for each in w.many(epi.TopKOp, [w.permute(c.whole(source), order)], k=k)]
