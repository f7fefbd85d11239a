"""Cheaper forms of the ops in a kernel's body, for where their operands or users leave a case out.

A form of `div` gives its users the same bits as `div` does. A form of `tanh` or `erf` is less accurate only
near zero, where a larger constant hides that. Row kernels take neither of those two, as each of their loops
has its own copy of an op, with its own users, and the copies must agree.
"""

import math

from xdsl.ir import Operation, SSAValue

from ...dialects import epi, tile
from ...dialects.core.types import Element, type_of

_WIDE_RANGE = (Element.f32, Element.bf16, Element.f8E8M0FNU)
"""The types that tell f32's subnormals apart, and its numbers over 2^103."""
_SIZE_KEEPING = ("neg", "abs", "min", "max", "select", "round", "trunc")
"""Ops that leave a huge operand huge and a subnormal one no larger, unless they ignore it."""
_NEVER_NEGATIVE = ("abs", "exp", "exp2", "sigmoid", "softplus", "erfc")


def cheaper_form(op: epi.PointwiseOp) -> str | None:
    """The name of a function in `fgc.backends.cutedsl.core.scalar` that can stand for the op."""
    match op.mnemonic, tuple(op.operands):
        case "tanh" | "erf", _ if isinstance(op.parent_op(), tile.GemmOp) and _is_only_offset(op.result):
            return f"offset_{op.mnemonic}"
        case "div", (a, b) if op.compute_element is Element.f32:
            if _is_power_of_two(b):
                return "power_div"
            if _is_only_narrowed(op.result):
                return "narrow_div"
            return "fraction_div" if _bounds(b, a) else None
        case _:
            return None


def _mnemonic(op: object) -> str | None:
    return op.mnemonic if isinstance(op, epi.PointwiseOp) else None


def _constant(value: SSAValue) -> float | None:
    return value.owner.attr("value") if isinstance(value.owner, epi.ConstantOp) else None


def _is_only_offset(result: SSAValue) -> bool:
    """Whether a value in [-1, 1], or its square, is only scaled and added to constants at least as large."""
    work = [(result, 1.0, False)]
    while work:
        value, bound, squared = work.pop()
        for use in value.uses:
            user, name = use.operation, _mnemonic(use.operation)
            if name not in ("add", "sub", "mul", "neg"):
                return False
            other = user.operands[-1 - use.index]
            number = 1.0 if name == "neg" else _constant(other)
            if name == "mul" and other is value and not squared:
                work.append((user.results[0], bound * bound, True))
            elif name in ("mul", "neg") and number is not None:
                work.append((user.results[0], bound * abs(number), squared))
            elif number is None or not bound <= abs(number):
                return False
    return True


def _is_power_of_two(value: SSAValue) -> bool:
    """One that has a finite reciprocal, or else NaN."""
    if _mnemonic(owner := value.owner) == "cast" and type_of(value).element is Element.f32:
        assert isinstance(owner, Operation)
        value = owner.operands[0]
    fraction, exponent = math.frexp(_constant(value) or 0)
    return type_of(value).element is Element.f8E8M0FNU or (abs(fraction) == 0.5 and exponent > -127)


def _is_only_narrowed(result: SSAValue) -> bool:
    """Whether a value reaches nothing but casts to types of less range."""
    work, seen = [result], {result}
    while work:
        for user in (use.operation for use in work.pop().uses):
            if _mnemonic(user) in _SIZE_KEEPING or isinstance(user, tile.PickOp):
                work += set(user.results) - seen
                seen.update(user.results)
            elif _mnemonic(user) != "cast" or type_of(user.results[0]).element in _WIDE_RANGE:
                return False
    return True


def _terms(value: SSAValue) -> set[SSAValue]:
    """The values that sums and maxima combine into this one. A group holds each of its own points."""
    work, seen, terms = [value], {value}, set[SSAValue]()
    while work:
        owner = (value := work.pop()).owner
        if _mnemonic(owner) in ("add", "max") or _reduces_every_point(owner):
            assert isinstance(owner, Operation)
            work += set(owner.operands) - seen
            seen.update(owner.operands)
        else:
            terms.add(value)
    return terms


def _reduces_every_point(op: object) -> bool:
    if not isinstance(op, tile.ReduceOp) or op.attr("kind") not in ("sum", "max"):
        return False
    return all(step.literal == 1 for step in op.pair("step"))


def _bounds(total: SSAValue, part: SSAValue) -> bool:
    """Whether `total` is a sum or maximum of terms that are never negative, `|part|` among them."""
    found = False
    for term in _terms(total):
        owner, number = term.owner, _constant(term)
        if isinstance(owner, epi.PointwiseOp) and owner.mnemonic in _NEVER_NEGATIVE:
            if type_of(term).element is not Element.f32:  # integers wrap
                return False
            found |= term is part or (owner.mnemonic == "abs" and owner.operands[0] is part)
        elif number is None or number < 0:
            return False
    return found
