"""The instructions that a pointwise op takes at each point, as counted in the default backend's sm_90a SASS.

MUFU counts as one, though a warp can issue it only every eighth cycle.
"""

from xdsl.ir import Operation, SSAValue

from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.types import Element
from ..simplify.forms import cheaper_form

_SIMPLE = 0.8
"""Any other op. Some fuse into their users, and casts go in pairs."""
_ACCURATE = {
    **{"exp": 3, "exp2": 5, "expm1": 12, "log": 18, "log2": 17, "log1p": 14, "pow": 68, "sin": 43, "cos": 42},
    **{"sigmoid": 5, "softplus": 12, "tanh": 13, "offset_tanh": 6, "erf": 18, "offset_erf": 11, "erfc": 16},
    **{"recip": 9, "sqrt": 11, "rsqrt": 5, "rem": 71},
}
_FAST = {
    **dict.fromkeys(("recip", "sqrt", "rsqrt", "exp2", "log2", "tanh"), 1),
    **dict.fromkeys(("exp", "log", "sin", "cos"), 2),
    "sigmoid": 3,
}
_DIVISIONS = {"div": (10, 14), "fraction_div": (6, 11), "narrow_div": (5, 11), "power_div": (1, 9)}
"""The instructions for each quotient, and those for each divisor."""
_FAST_DIVISION = (1, 1)
_INTEGER_DIVISIONS = {Element.i32: 30, Element.i64: 39}
"""The mean of `div` and `rem`, with a divisor that is not constant."""
_ROWS_IN_A_THREAD = 2


def usual_slots(name: str) -> float:
    """For the accurate form of a float op, where nothing is known of its operands and users."""
    return _DIVISIONS["div"][0] if name == "div" else _ACCURATE.get(name, _SIMPLE)


def issue_slots(op: epi.PointwiseOp, fast_math: bool) -> float:
    """For an op in a GEMM's body whose result differs from point to point."""
    name = op.mnemonic
    if name in ("div", "rem") and op.compute_element in _INTEGER_DIVISIONS:
        return _INTEGER_DIVISIONS[op.compute_element]
    if name == "div":
        quotient, divisor = _FAST_DIVISION if fast_math else _DIVISIONS[cheaper_form(op) or name]
        return quotient + divisor * _values_per_point(op.operands[1])
    if fast_math and name in _FAST:
        return _FAST[name]
    return usual_slots(cheaper_form(op) or name)


def _values_per_point(value: SSAValue) -> float:
    """Roughly. Those of a row or of a reduction's group are too few to count."""
    work, seen, axes = [value.owner], set[Operation](), set[object]()
    while work:
        op = work.pop()
        if not isinstance(op, Operation) or isinstance(op, tile.ReduceOp) or op in seen:
            continue
        seen.add(op)
        if isinstance(op, tile.MatmulOp):
            return 1
        if isinstance(op, tile.IndexedOp):
            axes.update(factors.sources(op.index))
        work += (operand.owner for operand in op.operands)
    return 0 if "n" not in axes else 1 if "m" in axes else 1 / _ROWS_IN_A_THREAD
