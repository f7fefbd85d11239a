"""Values for a function's size names: checking a user's, and choosing the rest."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping

from ...dialects import epi, tile
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.dims import bindings
from ...dialects.core.ops import Function
from ...dialects.core.types import type_of

LAYER_SIZE = 4096
_DEFAULT_SIZE = 512
_DEFAULT_GROUPS = 8
_DEFAULT_ELEMENTS = 2**22
"""What the largest tensor may hold before the chosen sizes shrink."""


def size_names(function: Function) -> list[str]:
    return list(bindings([type_of(argument).shape for argument in function.body.args]))


def largest_tensor(function: Function, sizes: Mapping[str, int]) -> int:
    """The number of elements in the function's largest argument or intermediate value."""
    values = [*function.body.args, *(result for op in function.walk() for result in op.results)]
    shapes = {type_of(value).shape for value in values}
    sizes = defaultdict(lambda: 1, sizes)  # for counts of tiles
    return max((math.prod(dim.evaluate(sizes) for dim in shape) for shape in shapes), default=0)


def checked_sizes(function: Function, given: Mapping[str, int], usual: int | None = None) -> dict[str, int]:
    """`given`, with a value near `usual`, or else a moderate one, for each name that it leaves out.

    Raises CompileError.
    """
    names = size_names(function)
    for name, size in given.items():
        if name not in names:
            known = ", ".join(names) or "none"
            raise CompileError(f"@{function.sym_name} has no size named {name}; it has {known}")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 0 <= size < 2**63:
            raise CompileError(f"the size {name} needs an integer from 0 to 2^63 - 1, got {size!r}")
    given = {name: int(size) for name, size in given.items()}
    from ...dialects.reference.arguments import check_facts  # brings in NumPy, which `fgc-opt` does without

    try:
        check_facts(function.facts, given)
        target = usual or _DEFAULT_SIZE
        smallest = target if given or usual else 1
        while True:
            sizes = _completed(function, given, target)
            check_facts(function.facts, sizes)
            if target == smallest or largest_tensor(function, sizes) <= _DEFAULT_ELEMENTS:
                return sizes
            target //= 2
    except ValueError as fault:
        raise CompileError(f"the sizes do not fit @{function.sym_name}: {fault}") from None


def single_sizes(user: str, given: Mapping[str, int | range]) -> dict[str, int]:
    """Raises CompileError if a size is a range."""
    for name, size in given.items():
        if isinstance(size, range):
            raise CompileError(f"{user} needs one value for {name}, and not a range")
    return {name: size for name, size in given.items() if not isinstance(size, range)}


def shrunk(function: Function, sizes: Mapping[str, int], side: int, elements: int) -> dict[str, int] | None:
    """Sizes of about `side` at most, at which no tensor has over `elements`. None if there are none."""
    from ...dialects.reference.arguments import check_facts

    while side:
        smaller = _completed(function, {name: size for name, size in sizes.items() if size <= side}, side)
        try:
            check_facts(function.facts, smaller)
        except ValueError:
            return None
        if largest_tensor(function, smaller) <= elements:
            return smaller
        side //= 2
    return None


def _completed(function: Function, given: Mapping[str, int], target: int) -> dict[str, int]:
    """Each missing name gets the multiple of its divisors that is nearest below `target`, or the first."""
    facts = function.facts
    steps = {name: 1 for name in size_names(function) if name not in given}
    for quotient in facts.exact:
        coefficient, atoms = quotient.factored()
        inner = math.prod(atom[1] for atom in atoms if isinstance(atom, tuple))
        if free := sorted(quotient.names & steps.keys()):
            steps[free[-1]] = math.lcm(steps[free[-1]], coefficient.denominator * inner)
    sizes = dict(given)
    multiplies = (op for op in function.walk() if isinstance(op, epi.MatmulLikeOp | tile.MatmulOp))
    ends = filter(
        None, (op.ends if isinstance(op, tile.MatmulOp) else op.matmuls[0].ends for op in multiplies)
    )
    groups = {name for value in ends for name in type_of(value).shape[0].names}
    for name, step in steps.items():
        wanted = max(min(target, _DEFAULT_GROUPS) if name in groups else target, step)
        sizes[name] = min(wanted, facts.bounds.get(name, wanted)) // step * step
    return {name: sizes[name] for name in size_names(function)}
