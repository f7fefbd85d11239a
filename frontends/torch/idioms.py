"""Formulas that PyTorch's decompositions spell out, and that one `epi` op computes better.

Each form here is no dearer than its parts, and does not cancel where they do.
"""

from typing import Any

from torch.fx import Node
from xdsl.ir import SSAValue

from .call import Call
from .graphs import arguments, is_tensor, name_of, val
from .private import is_written_cast


def _operand_of(c: Call, node: Any, name: str, *others: Any) -> Node | None:
    """The float `x` of a node that is `name(x, *others)`, perhaps behind casts that do not round.

    `...` stands for `x` again.
    """
    while isinstance(node, Node) and c.may_skip(node):
        first, *rest = arguments(node).values() if name_of(node) != "getitem" else [None]
        if not (isinstance(first, Node) and is_tensor(first) and val(first).is_floating_point()):
            return None
        if name_of(node) == name:
            return first if rest == [first if each is ... else each for each in others] else None
        if name_of(node) not in ("_to_copy", "convert_element_type") or not val(node).is_floating_point():
            return None
        if val(node).element_size() < 4 and (is_written_cast(node) or val(node).element_size() < 2):
            return None
        node = first
    return None


def reciprocal(c: Call, divisor: Any) -> SSAValue | None:
    """That of `1 + exp(-x)`, as in Inductor's SiLU and its gradient."""
    x = _operand_of(c, _operand_of(c, _operand_of(c, divisor, "add", 1, 1), "exp"), "neg")
    return c.w("sigmoid", c.value(x)) if x else None


def one_plus(c: Call, term: Any, sign: int) -> SSAValue | None:
    """`1 + sign * term`, where the term is that of either GELU or of its gradient."""
    w = c.w
    if x := _operand_of(c, term, "erf"):
        return w("erfc", w("mul", c.value(x), -1.0 * sign))
    if x := _operand_of(c, term, "tanh"):
        return w("mul", w("sigmoid", w("mul", c.value(x), 2.0 * sign)), 2.0)
    if sign < 0 and (x := _operand_of(c, _operand_of(c, term, "mul", ...), "tanh")):
        step = w("sigmoid", w("mul", c.value(x), 2.0))  # the one that `1 + tanh(x)` needs too
        return w("mul", w("mul", step, 4.0), w("sub", 1.0, step))
    return None
