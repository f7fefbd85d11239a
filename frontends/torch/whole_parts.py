"""The conditions on symbolic sizes under which a split cuts none of a prologue's words or blocks of scales.

With eight columns to a word, N is `8*D`, and each half of a gate has whole words only if `D/2` is exact.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp

from ...backends.targets import DEFAULT_ARCH
from ...compiler.driver import lowering
from ...compiler.syntax.parser import epi_function
from ...dialects import epi
from ...dialects.core.diagnostics import CompileError
from ...dialects.core.dims import Dim, product
from ...dialects.core.types import type_of


def _widths(split: epi.SplitOp) -> set[Dim]:
    """Those of its operand and of a part, both along its axis and with the axes that follow."""
    shapes = (type_of(each).shape[split.axis :] for each in (split.operands[0], split.results[0]))
    return {width for shape in shapes for width in (shape[0], product(shape))}


def _shares(function: epi.FuncOp) -> list[Dim]:
    """What a part has of each argument's axis that grows with it, where that is not known to be whole."""
    widths = {width for op in function.body.ops if isinstance(op, epi.SplitOp) for width in _widths(op)}
    sizes = {size for each in function.body.args for size in type_of(each).shape if size.literal is None}
    shares = set[Dim]()
    for size in sizes:
        alike = sorted(each.factored()[0] for each in widths if each.factored()[1] == size.factored()[1])
        fractions = (part / whole for part, whole in itertools.combinations(alike, 2))
        shares.update(size * each.numerator / each.denominator for each in fractions)
    unknown = (each for each in shares if not function.facts.is_whole(each))
    return sorted(unknown, key=lambda each: (-each.factored()[0].denominator, str(each)))


def _launches(module: ModuleOp, conditions: Sequence[Dim]) -> float:
    """Infinite unless some GEMM has a prologue."""
    function = epi_function(copy := module.clone(), None)
    function.facts = function.facts.with_exact(conditions)
    passes = lowering.scheduling_passes(lowering.selection(DEFAULT_ARCH, "cutedsl", frozenset(), None), None)
    with contextlib.suppress(CompileError):  # `compile` reports it, for the target that it is given
        tiled = lowering.unscheduled(copy, None, passes)
        if any(each.prologues for each in tiled.gemms):
            return len(tiled.kernels) - sum(bool(each.attr("joined")) for each in tiled.gemms)
    return math.inf


def needed_quotients(module: ModuleOp, holds: Callable[[Dim], bool]) -> list[Dim]:
    """Of the quotients that `holds` allows, only those that save a launch."""
    needed = list(filter(holds, _shares(epi_function(module, None))))
    if not needed or (fewest := _launches(module, needed)) == math.inf:
        return []
    for quotient in list(needed):
        others = [each for each in needed if each != quotient]
        if (launches := _launches(module, others)) <= fewest:
            needed, fewest = others, launches
    return needed
