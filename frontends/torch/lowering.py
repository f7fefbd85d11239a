"""A region's program, and whether the compiler's passes make fast kernels of it.

It asks the passes that `compile` runs, so the backend takes whatever they come to fuse.
"""

import functools
import itertools

from torch.fx import Node

from ...backends.targets import DEFAULT_ARCH
from ...compiler import CompileError, parse, print_ir
from ...compiler.driver import lowering
from ...compiler.driver.pipeline import run_passes
from ...compiler.syntax.parser import epi_function
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import Position, position_of
from ...dialects.core.dims import Dim, product
from ...dialects.core.types import type_of
from ...passes.fusion.analyze_broadcast import AnalyzeBroadcast
from ...passes.fusion.partition_kernels import first_boundary
from . import ops, private, profit
from .graphs import Unsupported, count, examples
from .regions import Region
from .tokens import Values
from .translate import Translation, as_region


def refuse_boundary(translation: Translation, nodes: list[Node]) -> None:
    passes = lowering.scheduling_passes(lowering.selection(DEFAULT_ARCH, "cutedsl", frozenset(), None), None)
    module = translation.module.clone()
    try:
        run_passes(module, itertools.takewhile(lambda each: not isinstance(each, AnalyzeBroadcast), passes))
        boundary = first_boundary(epi_function(module, None))
    except CompileError as fault:
        raise Unsupported(fault.message) from None
    if boundary:
        op, reason = boundary
        position = position_of(op.location)
        raise Unsupported(f"it would need a second kernel, as {reason}", position and nodes[position.line])


@functools.lru_cache(256)
def objection(
    text: str, sizes: tuple[tuple[str, int], ...], size: int, matmuls: int, any_copy_kind: bool
) -> str | None:
    """Why the kernels of a program would be slow, when it has so many matmuls of about `size` elements."""
    try:
        function = lowering.scheduled(parse(text))
    except CompileError as fault:
        return fault.message
    launches = sum(not each.attr("joined") for each in function.gemms)
    if min(matmuls, launches) > 1:
        return f"the {matmuls} matmuls would take {launches} launches"
    known = dict(sizes)
    known |= {name: Dim.of(each).evaluate(known) for name, each in function.attr("derived").items()}
    for kernel in function.kernels:
        for access in kernel.all(tile.AccessOp):
            held = type_of(access.tensor)
            large = product(held.shape).evaluate(known) * 4 >= size
            if large and isinstance(kernel, tile.RowsOp):
                return "a second kernel would have to read the matmul's whole result"
            reads_tile = isinstance(access, tile.LoadOp) and {"m", "n"} <= set(factors.sources(access.index))
            slow = access.attr("via") == "direct" and isinstance(kernel, tile.GemmOp)
            if slow and (large or reads_tile) and not any_copy_kind:
                return f"a {held} would move element by element, and not through shared memory"
    return None


def translated(region: Region, values: Values, any_size: bool) -> Translation:
    """Raises Unsupported, with no node if none in particular is at fault."""
    nodes = region.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    translation = as_region(nodes, region.outputs, lambda node: Position("", numbers[node], 1))
    refuse_boundary(translation, nodes)
    text, symbolic = print_ir(translation.module), ops.sizes_of(translation)
    with private.assuming(values):
        sizes = tuple(zip(symbolic, examples(symbolic.values()), strict=True))
        size, is_thin = max(map(count, region.matmuls)), profit.is_thin(region.matmuls[0])
    if reason := objection(text, sizes, size, len(region.matmuls), any_size or is_thin):
        raise Unsupported(reason)
    return translation
