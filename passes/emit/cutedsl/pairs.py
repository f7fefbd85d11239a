"""What is known of a prologue's values that lets it compute two elements at once, in 16-bit arithmetic.

A product of two numbers that the operand's type holds exactly is exact in f32, so rounding it once gives what
the packed multiplication gives. A small integer needs no conversion, as it can be made a float's mantissa.
"""

from xdsl.ir import SSAValue

from ....backends.prologue import INTEGER_BASES
from ....dialects import epi, tile
from ....dialects.core.types import Element, integer_range, type_of

Bounds = tuple[int, int]
MINIFLOATS = (Element.f8E4M3FN, Element.f8E5M2, Element.f4E2M1FN)
_WHOLE_NUMBERS = {Element.f32: 1 << 24, Element.bf16: 1 << 8, Element.f16: 1 << 11}
"""The size up to which each type holds every integer."""
_POWERS_OF_TWO = {(1 << i, 1 << i) for i in range(9)}
_DEEPEST = 12


def mnemonic(value: SSAValue) -> str | None:
    return value.owner.mnemonic if isinstance(value.owner, epi.PointwiseOp) else None


def operands(value: SSAValue) -> list[SSAValue]:
    return list(value.owner.operands) if isinstance(value.owner, epi.PointwiseOp | tile.PickOp) else []


def _limits(element: Element) -> Bounds:
    if element.is_float:
        return -_WHOLE_NUMBERS.get(element, 0), _WHOLE_NUMBERS.get(element, 0)
    return integer_range(element)


def _number(op: epi.ConstantOp, element: Element | None = None) -> float:
    """A constant's value, rounded to `element` if that is given."""
    # These need NumPy, which a cached compile and most of `fgc-opt` do without.
    from ....dialects.reference.pointwise import constant
    from ....dialects.reference.types import convert

    return float(convert(constant(op), element) if element else constant(op))


def integer_bounds(value: SSAValue, depth: int = 0) -> Bounds | None:
    """The least and the greatest that a value can be, if it is always a whole number."""
    element = type_of(value).element
    (least, most), found = _limits(element), _derived_bounds(value, depth) if depth < _DEEPEST else None
    if found and least <= found[0] and found[1] <= most:
        return found
    return None if element.is_float else (least, most)


def _derived_bounds(value: SSAValue, depth: int) -> Bounds | None:
    """As if the value's own type held any integer."""
    if isinstance(value.owner, epi.ConstantOp):
        number = _number(value.owner)
        return (int(number), int(number)) if number.is_integer() else None
    name = "select" if isinstance(value.owner, tile.PickOp) else mnemonic(value)
    given = [integer_bounds(each, depth + 1) for each in operands(value)[name == "select" :]]
    known = [each for each in given if each]
    if len(known) < len(given):
        return None
    match name, known:
        case "cast", [own]:
            return own
        case "select", _:
            ends = [end for each in known for end in each] + [0] * (len(known) == 1)
            return min(ends), max(ends)
        case "add", [a, b]:
            return a[0] + b[0], a[1] + b[1]
        case "sub", [a, b]:
            return a[0] - b[1], a[1] - b[0]
        case "and", _ if masks := [most for least, most in known if least >= 0]:
            return 0, min(masks)
        case "or" | "xor", [a, b] if min(a[0], b[0]) >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case "shl", [a, count] if a[0] >= 0 and 0 <= count[0] <= count[1] < 32:
            return 0, a[1] << count[1]
        case "shr", [a, count]:
            shift = max(count[0], 0)
            return min(a[0] >> shift, 0), max(a[1] >> shift, 0)
        case _:
            return None


def unconverted(value: SSAValue) -> SSAValue:
    """The same number, before any casts that cannot have changed it."""
    while mnemonic(value) == "cast" and is_exact(operands(value)[0], type_of(value).element):
        (value,) = operands(value)
    return value


def is_exact(value: SSAValue, element: Element) -> bool:
    """Whether that type holds every number that the value can be."""
    own, bounds, (least, most) = type_of(value).element, integer_bounds(value), _limits(element)
    if own is element or (bounds and least <= bounds[0] and bounds[1] <= most):
        return True
    if element not in _WHOLE_NUMBERS or not own.is_float:
        return False
    if isinstance(value.owner, epi.ConstantOp):
        return _number(value.owner, element) == _number(value.owner)
    if (source := unconverted(value)) is not value:
        return is_exact(source, element)
    if mnemonic(value) == "mul" and element is Element.bf16:  # which has the range for it
        x, factor = map(unconverted, operands(value))
        return type_of(x).element in MINIFLOATS and integer_bounds(factor) in _POWERS_OF_TWO
    return element is Element.f32 or own in MINIFLOATS or (own, element) == (Element.f8E8M0FNU, Element.bf16)


def narrow_bounds(value: SSAValue, element: Element) -> Bounds | None:
    """Those of an integer whose values are few enough to fit that type's mantissa."""
    bounds = None if type_of(value).element.is_float else integer_bounds(value)
    base = INTEGER_BASES[str(element)]
    is_narrow = bounds and bounds[1] - bounds[0] < base and max(map(abs, bounds)) <= base
    return bounds if is_narrow else None
