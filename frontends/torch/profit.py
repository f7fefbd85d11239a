"""Estimates of what fusing a region gains over Inductor, in microseconds of an H100.

The constants are rounded from the rows of docs/benchmarks.md, towards leaving a matmul alone.
"""

import math

from torch.fx import Node

from ...passes.schedule.instructions import usual_slots
from .aten_matmuls import operands
from .call import Kind, kind_of
from .graphs import arguments, count, examples, is_aligned, is_tensor, name_of, nbytes, val
from .regions import Region, is_light, is_stored, readers, viewed

LEAST_GAIN = 10.0

_FLOPS = 1400e6  # for operands of one byte
_INDUCTOR_BYTES, _EPILOGUE_BYTES = 2.6e6, 3.0e6
_SLOT_RATE = 29e6
_EXPOSED = 0.5  # the share of an epilogue's traffic that the mainloop does not hide
_MAINLOOP_DOUBT = 0.03
_SECOND_KERNEL = 3.0
_ROW_PENALTIES = ((1024, 0.22), (256, 0.10))  # a cluster's cost, for rows longer than this that feed back
_SHORTEST_MATMUL, _FEWEST_ROWS, _FEWEST_TILES, _TILE = 25.0, 512, 132, 128
_FREE = ("convert_element_type", "clone", "cat", "full")
_COSTS_AS = {
    "reciprocal": "recip",
    "silu": "sigmoid",
    "gelu": "erf",
    "tan": "sin",
    "fmod": "rem",
    "remainder": "rem",
}
"""The `epi` op that takes most of an operator's time, where the names differ."""


def problem(matmul: Node) -> tuple[int, int, int, int]:
    """The batch, M, N and K."""
    a, b = (examples(val(each).shape) for each in operands(matmul))
    return math.prod(a[:-2]), a[-2], b[-1], a[-1]


def _tensor_core_time(matmul: Node) -> float:
    return 2 * math.prod(problem(matmul)) * val(operands(matmul)[0]).element_size() / _FLOPS


def is_too_small(matmul: Node) -> bool:
    """Such a matmul leaves SMs idle or waits for the host, and cuBLAS has kernels made for it."""
    _, m, n, _ = problem(matmul)
    time = max(_tensor_core_time(matmul), nbytes(matmul) / _EPILOGUE_BYTES)
    matrices = count(matmul) // max(m * n, 1)  # a GEMM grouped along K has a result for each group
    tiles = matrices * math.ceil(m / _TILE) * math.ceil(n / _TILE)
    return matrices * m < _FEWEST_ROWS or tiles < _FEWEST_TILES or time < _SHORTEST_MATMUL


def has_copied_operand(matmul: Node) -> bool:
    a, b = map(val, operands(matmul))
    needs_k_major = [a] * ("grouped" in name_of(matmul) and b.dim() > a.dim()) + [a, b.mT] * (
        a.element_size() != 2
    )
    return any(examples(each.stride())[-1] != 1 for each in needs_k_major) or not all(
        is_aligned(each, False) for each in (a, b)
    )


def has_copied_tensor(region: Region) -> bool:
    size = count(region.matmuls[0])
    return any(
        count(node) * 8 >= size and not is_aligned(val(node), node in region.chain)
        for node in (*region.inputs, *region.outputs)
    )


def _slots(node: Node) -> float:
    if kind_of(node) is Kind.REDUCTION:
        return 3 * count(node.all_input_nodes[0]) * (2 if name_of(node).startswith("var") else 1)
    name = name_of(node)
    if name in _FREE:
        return 0
    if name in ("div", "pow") and not is_tensor(node.args[1]):  # mostly a multiplication or two
        name = "mul"
    return count(node) * usual_slots(_COSTS_AS.get(name, name))


def _reduces_rows(node: Node) -> bool:
    """Inductor reads the operand of such a reduction in a kernel of its own."""
    source, axes = val(node.all_input_nodes[0]), arguments(node).get("dim")
    listed = [axes] if isinstance(axes, int) else axes
    return bool(listed) and all(axis % source.dim() != source.dim() - 1 for axis in listed)


def _feeds_back(node: Node, region: Region) -> bool:
    reached, size = {node}, count(node)
    for each in region.nodes:
        if each in region.chain and not reached.isdisjoint(each.all_input_nodes):
            if count(each) > size:
                return True
            reached.add(each)
    return False


def _is_still_read(node: Node, region: Region) -> bool:
    """Whether Inductor's kernel for what remains after the matmul would read an input too."""
    return any(
        _is_still_read(each, region) if each in region.sides else is_light(each) and region.matmuls[0] < each
        for each in readers(node)
        if each not in region.chain
    )


def gain(region: Region, with_fixed_costs: bool = True) -> float:
    """The time of Inductor's kernels that would go, less what the GEMM and the others would take on."""
    matmuls = sum(map(nbytes, region.matmuls))
    spared, added, moved = matmuls, 0, -matmuls
    for node in region.inputs:
        moved += nbytes(node)
        if not is_stored(viewed(node)):
            added += nbytes(node)
        elif not _is_still_read(node, region):
            spared += nbytes(node)
    for node in region.outputs:
        lights = [is_light(each) for each in region.outside_readers(node)]
        moved += nbytes(node)
        spared += nbytes(node) * (not all(lights) and node not in region.matmuls)
        added += nbytes(node) * any(lights)

    mainloop = sum(map(_tensor_core_time, region.matmuls))
    fixed, penalty = _MAINLOOP_DOUBT * mainloop, 0.0
    for node in (each for each in region.epilogue if kind_of(each) is Kind.REDUCTION):
        source = node.all_input_nodes[0]
        group = count(source) // max(count(node), 1)
        if _feeds_back(node, region):
            penalty += mainloop * next((share for length, share in _ROW_PENALTIES if group > length), 0)
        else:
            spared += nbytes(viewed(source)) * (viewed(source) in region.outputs and _reduces_rows(node))
            fixed += _SECOND_KERNEL

    arithmetic = sum(map(_slots, region.epilogue)) / _SLOT_RATE
    traffic = max(moved, 0) / _EPILOGUE_BYTES
    # The CTAs of a cluster wait for each other, so little of such an epilogue is hidden.
    epilogue = traffic + arithmetic if penalty else max(_EXPOSED * traffic, 0.8 * arithmetic)
    if with_fixed_costs:
        epilogue = max(epilogue, max(traffic, 2 * arithmetic) - 0.5 * mainloop) + fixed
    return max(spared / _INDUCTOR_BYTES, arithmetic) - added / _INDUCTOR_BYTES - epilogue - penalty
