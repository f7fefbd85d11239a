"""Estimates of what fusing a region gains over Inductor, in microseconds of an H100.

The constants are rounded from the rows of docs/benchmarks.md, towards leaving a matmul alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from ...passes.schedule.instructions import usual_slots
from . import private
from .aten_matmuls import operands
from .call import Kind, kind_of
from .graphs import (
    ancestors,
    arguments,
    count,
    examples,
    is_aligned,
    is_tensor,
    memory_order,
    name_of,
    nbytes,
    val,
)
from .padding import can_be_padded
from .regions import Region, is_light, is_stored, light_followers, readers, viewed
from .tokens import Values


class _Trust(NamedTuple):
    """How far a saving may be out, as shares of the matmul's time, and in microseconds on top."""

    usually: float
    at_worst: float
    floor: float


_LARGE = _Trust(0.03, 0.12, 10.0)
_THIN = _Trust(0.06, math.inf, 1.0)
_BETWEEN = _Trust(0.25, math.inf, 10.0)  # a wave or less of tiles, where cuBLAS is often faster
_LEAST_SHARE, _LEAST_SAVING = 0.01, 0.5  # no timing could show a smaller saving

_FLOPS = 1400e6  # for operands of one byte
_INDUCTOR_BYTES, _EPILOGUE_BYTES = 2.6e6, 3.0e6
_SLOT_RATE = 29e6
_EXPOSED = 0.5  # the share of an epilogue's traffic that the mainloop does not hide
_LAUNCH = 1.8  # what a small kernel takes in a CUDA graph
_SECOND_KERNEL = 3.0
_THIN_LEAD = 0.8  # over cuBLAS, with few rows
_UNALIGNED_LEAD = 2.0  # in matmuls' times; cuBLAS takes four to eight where a tensor is not aligned
_ROW_PENALTIES = ((1024, 0.22), (256, 0.10))  # a cluster's cost, for rows longer than this that feed back
_THIN_ROWS, _FEWEST_ROWS, _SMS, _TILE = 128, 512, 132, 128
_SHORTEST_THIN_MATMUL, _SHORTEST_MATMUL = 0.4, 3.0
_RANDOM_SLOTS = 70  # ten rounds of Philox
_PROLOGUE_SLOTS = 5  # for each weight, as counted in the inner loop for int4
_PROLOGUE_PENALTY = 0.15  # a share of the mainloop; it has not been measured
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


def time_to_move(size: float) -> float:
    """What so many bytes take Inductor's kernels."""
    return size / _INDUCTOR_BYTES


def _tensor_core_time(matmul: Node) -> float:
    return 2 * math.prod(problem(matmul)) * val(operands(matmul)[0]).element_size() / _FLOPS


def _time(matmul: Node) -> float:
    return max(_tensor_core_time(matmul), sum(map(nbytes, (matmul, *operands(matmul)))) / _EPILOGUE_BYTES)


def _rows_and_tiles(matmul: Node) -> tuple[int, int]:
    _, m, n, _ = problem(matmul)
    matrices = count(matmul) // max(m * n, 1)  # a GEMM grouped along K has a result for each group
    return matrices * m, matrices * math.ceil(m / _TILE) * math.ceil(n / _TILE)


def is_thin(matmul: Node) -> bool:
    """Whether it has a few tokens, as in decoding, so that reading the weights takes its time."""
    return _rows_and_tiles(matmul)[0] <= _THIN_ROWS and examples(val(operands(matmul)[0]).stride())[-1] == 1


def is_too_small(matmul: Node) -> bool:
    """Such a matmul takes little more than its launch."""
    return _time(matmul) < (_SHORTEST_THIN_MATMUL if is_thin(matmul) else _SHORTEST_MATMUL)


def _trust(matmuls: Sequence[Node]) -> _Trust:
    rows, tiles = _rows_and_tiles(matmuls[0])
    return _THIN if is_thin(matmuls[0]) else _LARGE if rows >= _FEWEST_ROWS and tiles >= _SMS else _BETWEEN


def _is_unaligned(matmul: Node) -> bool:
    with private.assuming({}):
        return not all(is_aligned(val(each), each is matmul) for each in (matmul, *operands(matmul)))


def _lead(matmul: Node) -> float:
    """What fgc's GEMM gains over cuBLAS's with no epilogue."""
    if is_thin(matmul):
        return _THIN_LEAD
    return _UNALIGNED_LEAD * _tensor_core_time(matmul) * _is_unaligned(matmul)


def beats_cublas(matmul: Node) -> bool:
    return _lead(matmul) > max(_LEAST_SAVING, _LEAST_SHARE * _time(matmul))


def why_copied(matmul: Node) -> str | None:
    """Why the kernel would have to copy an operand at each call."""
    a, b = map(val, operands(matmul))
    needs_k_major = [a] * ("grouped" in name_of(matmul) and b.dim() > a.dim()) + [a, b.mT] * (
        a.element_size() != 2
    )
    if any(examples(each.stride())[-1] != 1 for each in needs_k_major):
        return "an operand would be copied, as the tensor cores need its K contiguous"
    if not all(is_aligned(each) or can_be_padded(each) for each in (a, b)):
        return "an operand is not laid out for TMA, and would be copied"
    return None


def _has_copied_tensor(region: Region) -> bool:
    """Where the matmul's own result is unaligned, the variant has plain loads and stores instead."""
    size = count(region.matmuls[0])
    large = [each for each in (*region.inputs, *region.outputs) if count(each) * 8 >= size]
    with private.assuming({}):
        return is_aligned(val(region.matmuls[0]), True) and not all(
            is_aligned(val(each), each in region.chain) for each in large
        )


def _slots(node: Node) -> float:
    if kind_of(node) is Kind.REDUCTION:
        return 3 * count(node.all_input_nodes[0]) * (2 if name_of(node).startswith("var") else 1)
    if kind_of(node) is Kind.RANDOM:
        return count(node) * _RANDOM_SLOTS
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
    return bool(listed) and all(axis % source.dim() != memory_order(source)[-1] for axis in listed)


def _feeds_back(node: Node, region: Region) -> bool:
    reached, size = {node}, count(node)
    for each in region.nodes:
        if each in region.chain and not reached.isdisjoint(each.all_input_nodes):
            if count(each) > size:
                return True
            reached.add(each)
    return False


def _takes_a_pass(node: Node, region: Region) -> bool:
    """Whether Inductor reads the operand twice: to reduce it, and again to apply the result.

    It does both in one kernel along a row, unless a reduction across rows leaves the second to a tile kernel.
    """

    def is_applied(reduction: Node) -> bool:
        following = light_followers(reduction)
        return any(count(each) >= count(reduction.all_input_nodes[0]) for each in following - region.chain)

    reductions = (each for each in region.epilogue if kind_of(each) is Kind.REDUCTION)
    across = (each for each in reductions if count(each) == 1 or _reduces_rows(each))
    return is_applied(node) and any(map(is_applied, across))


def _is_still_read(node: Node, region: Region) -> bool:
    """Whether Inductor's kernel for what remains after the matmul would read an input too."""
    return any(
        _is_still_read(each, region) if each in region.sides else is_light(each) and region.matmuls[0] < each
        for each in readers(node)
        if each not in region.chain
    )


def _bytes(region: Region) -> tuple[int, int, int]:
    """Those that Inductor's kernels are spared, those that they take on, and those that the GEMM takes on."""
    read = [each for each in region.matmuls if not region.chain.isdisjoint(readers(each))]
    spared, added, moved = sum(map(nbytes, read)), 0, -sum(map(nbytes, region.matmuls))
    for node in region.inputs:
        moved += nbytes(node)
        if not is_stored(viewed(node)):
            added += nbytes(node)
        elif not _is_still_read(node, region):
            spared += nbytes(node)
    for node in region.outputs:
        lights = [is_light(each) for each in region.outside_readers(node)]
        moved += nbytes(node)
        spared += nbytes(node) * (not all(lights) and viewed(node) not in region.matmuls)
        added += nbytes(node) * (any(lights) and (node in read or viewed(node) not in region.matmuls))
    copied = (each for each in map(viewed, region.padded) if not is_light(each))
    return spared, added + 2 * sum(map(nbytes, copied)), moved


def _launches_saved(region: Region) -> int:
    """Inductor's kernel for an epilogue goes only if it is left with nothing to do."""
    computed = (each for each in region.outputs if viewed(each) not in region.matmuls)
    remains = any(
        is_light(each) or kind_of(each) is Kind.SCATTER
        for node in computed
        for each in region.outside_readers(node)
    )
    return len(region.matmuls) - 1 + len(region.draws) + (bool(region.epilogue) and not remains)


def _row_penalty(group: int, matmul: Node) -> float:
    """A share of the mainloop. Whole rows need a cluster, and with few rows there are few of those."""
    share = next((share for length, share in _ROW_PENALTIES if group > length), 0)
    ctas = math.ceil(_rows_and_tiles(matmul)[1] / 2)
    return share and share + max(_SMS / max(ctas, 1) - 1, 0)


def _time_shared(matmul: Node, longest: Node, region: Region) -> float:
    """What a matmul that waits for memory gains beside another: it need not read A, or write a result."""
    a = operands(matmul)[0]
    unmoved = nbytes(a) * (a is operands(longest)[0]) + nbytes(matmul) * (matmul not in region.outputs)
    return min(unmoved / _EPILOGUE_BYTES, _time(matmul) - _tensor_core_time(matmul))


def _dequantising_saved(region: Region) -> float:
    """Inductor's kernel that writes the operands goes, and the mainloop reads fewer bytes but works more."""
    computed = {each for matmul in region.matmuls for each in operands(matmul) if each in region.prologue}
    wide, packed = (sum(map(nbytes, each)) for each in (computed, region.packed))
    touched = {each for matmul in region.matmuls for each in (matmul, *operands(matmul))} - computed
    mainloop = max(
        sum(map(_tensor_core_time, region.matmuls)) * (1 + _PROLOGUE_PENALTY),
        (packed + sum(map(nbytes, touched))) / _EPILOGUE_BYTES,
        sum(map(count, computed)) * _PROLOGUE_SLOTS / _SLOT_RATE,
    )
    return (wide + packed) / _INDUCTOR_BYTES + _LAUNCH + sum(map(_time, region.matmuls)) - mainloop


def _saving(region: Region, with_fixed_costs: bool) -> float:
    """The time of Inductor's kernels that would go, less what the GEMM and the others would take on."""
    spared, added, moved = _bytes(region)
    first, *others = sorted(region.matmuls, key=_time, reverse=True)
    mainloop = sum(map(_tensor_core_time, region.matmuls))
    fixed = penalty = 0.0
    for node in (each for each in region.epilogue if kind_of(each) is Kind.REDUCTION):
        source = node.all_input_nodes[0]
        if _feeds_back(node, region):
            share = _row_penalty(count(source) // max(count(node), 1), first)
            penalty += share * (sum(map(_time, region.matmuls)) if with_fixed_costs else 0)
        else:
            if _takes_a_pass(node, region):
                spared += 2 * count(source) * min(val(source).element_size(), 2)  # or it is written and read
            elif viewed(source) in region.outputs and _reduces_rows(node):
                spared += nbytes(viewed(source))
            fixed += _SECOND_KERNEL

    arithmetic = sum(map(_slots, region.epilogue)) / _SLOT_RATE
    draws = sum(map(_slots, region.draws)) / _SLOT_RATE
    traffic = max(moved, 0) / _EPILOGUE_BYTES
    # The CTAs of a cluster wait for each other, so little of such an epilogue is hidden.
    epilogue = traffic + arithmetic if penalty else max(_EXPOSED * traffic, 0.8 * arithmetic)
    gone = max(spared / _INDUCTOR_BYTES, arithmetic - draws) + draws - added / _INDUCTOR_BYTES
    if with_fixed_costs:
        epilogue = max(epilogue, max(traffic, 2 * arithmetic) - 0.5 * mainloop) + fixed
        gone += _LAUNCH * _launches_saved(region) + sum(map(_lead, region.matmuls))
        gone += sum(_time_shared(each, first, region) for each in others)
    return gone - epilogue - penalty + (_dequantising_saved(region) if region.prologue else 0)


@dataclass(frozen=True)
class Estimate:
    """A `saving` of over `least` is worth timing, and one of over `doubt` is worth taking untimed."""

    saving: float
    least: float = 0.0
    doubt: float = 0.0
    is_sure: bool = False
    """Whether it gains even at a shape where fgc's GEMM is far behind cuBLAS's."""

    @property
    def is_copied(self) -> bool:
        return self.saving == -math.inf

    def __str__(self) -> str:
        return f"{self.saving:.{int(self.saving < 10)}f} us"


def traffic_saved(region: Region) -> Estimate:
    """As if launches were free, and GEMMs of any size and layout as fast as cuBLAS's."""
    return Estimate(_saving(region, with_fixed_costs=False))


def _is_modelled(region: Region) -> bool:
    """Inductor may pad an unaligned tensor itself. Drawing a mask and prologues have not been measured."""
    masks = (each for each in region.inputs if val(each).dtype == torch.bool)
    behind = ancestors(masks, lambda each: kind_of(each) not in (Kind.VIEW, Kind.POINTWISE))
    draws = region.draws or any(kind_of(each) is Kind.RANDOM for each in behind)
    return not draws and not region.prologue and not any(map(_is_unaligned, region.matmuls))


def estimate(region: Region, spread: Sequence[Values]) -> Estimate:
    """At the first of these sizes. A loss at another counts too, as the same share of the matmuls' time."""
    savings, times = [], []
    for values in spread:
        with private.assuming(values):
            savings.append(_saving(region, with_fixed_costs=True))
            times.append(max(sum(map(_time, region.matmuls)), _LAUNCH))
    with private.assuming(spread[0]):
        if _has_copied_tensor(region):
            return Estimate(-math.inf)
        trust, time = _trust(region.matmuls), times[0]
    saving = savings[0] + sum(
        min(own, 0) * time / its for own, its in zip(savings[1:], times[1:], strict=True)
    )
    found = Estimate(saving, max(_LEAST_SAVING, _LEAST_SHARE * time), trust.usually * time + trust.floor)
    return replace(found, is_sure=_is_modelled(region) and saving > trust.at_worst * time + trust.floor)
