"""Which variant a call's layouts ask for. The native entry decides that from a plan's layout checks."""

import math
from collections.abc import Mapping

from .plan import Launch, Plan, View
from .variant import Layouts

_ALIGNMENT = 16


def contiguous_layouts(plan: Plan, sizes: Mapping[str, int]) -> Layouts:
    """The flags that say which contiguous tensors of these sizes TMA cannot take."""
    known, checks = with_derived(plan, sizes), plan.layout_checks
    return frozenset(
        each.unaligned for each in checks if each.unaligned and _is_unaligned(plan, each.view, known)
    )


def copied_buffers(plan: Plan, launch: Launch, sizes: Mapping[str, int]) -> list[int]:
    """The arguments and results that the host copies for a launch, if they are contiguous."""
    known = with_derived(plan, sizes)
    views = (view for view in launch.views if plan.buffers[view.buffer].role != "workspace")
    return sorted({view.buffer for view in views if _is_unaligned(plan, view, known)})


def with_derived(plan: Plan, sizes: Mapping[str, int]) -> dict[str, int]:
    known = dict(sizes)
    for name, dim in plan.derived:
        known[name] = dim.evaluate(known)
    return known


def _is_unaligned(plan: Plan, view: View, sizes: Mapping[str, int]) -> bool:
    buffer = plan.buffers[view.buffer]
    shape = [dim.evaluate(sizes) for dim in buffer.shape or ()]
    if buffer.element.bits == 4:
        shape[-1] //= 2
    size = max(buffer.element.bits // 8, 1)
    strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    runs = [
        [(each.size.evaluate(sizes), each.step.evaluate(sizes) * strides[each.axis]) for each in run]
        for run in view.dims
    ]
    inner, *outer = ([stride for count, stride in run if count > 1] for run in runs)
    if 0 in shape or inner[-1:] not in ([], [size]):
        return False  # an operand that must be K-major is expected as a transposed view
    origin = sum(start.evaluate(sizes) * stride for start, stride in zip(view.origin, strides, strict=True))
    row = size * math.prod(count for count, _ in runs[0]) * view.written
    return any(each % _ALIGNMENT for each in (origin, row, *(run[-1] for run in outer if run)))
