"""Decides, from a build's cubins, whether its GEMMs should be scheduled again."""

from collections.abc import Mapping
from typing import Any

from ...dialects import tile
from ...passes.schedule.built_tiles import BuiltTiles, Footprint
from ...passes.schedule.mainloops import scheduled_mainloop
from .lowering import Built, Lowered

_RANGE_REDUCTION_BYTES = 32
"""The array on the stack through which CUDA's `sinf` and `cosf`, which EVT calls, reduce a large angle."""


def _avoidable(kernel: tile.KernelOp, footprint: Footprint, backend: str) -> Footprint:
    if backend == "evt" and any(op.name in ("epi.sin", "epi.cos") for op in kernel.body.ops):
        return footprint._replace(stack_bytes=max(footprint.stack_bytes - _RANGE_REDUCTION_BYTES, 0))
    # An SM runs only one of the GEMMs that share a launch, and the cubin does not say which of them spills.
    count = len(kernel.group) if isinstance(kernel, tile.GemmOp) else 1
    return Footprint(footprint.stack_bytes // count, footprint.code_bytes // count, footprint.serialised)


def with_builds(built: Built, lowered: Lowered, pinned: Mapping[str, Any]) -> Built | None:
    """`built` and what building `lowered` adds. None if that shows nothing new that would slow a GEMM."""
    unknown = {}
    for gemm in lowered.gemms:
        mainloop, schedule = scheduled_mainloop(gemm, "compile")
        has_choice = not pinned.keys() >= set(mainloop.register_fields)
        if (
            has_choice
            and not gemm.attr("joined")
            and not built.get(gemm.sym_name, BuiltTiles()).footprint(schedule)
        ):
            unknown[gemm.sym_name] = schedule
    if not unknown:
        return None
    from .build import launch_footprints

    kernels = (op for each in lowered.module.ops if isinstance(each, tile.FuncOp) for op in each.launched)
    new = {
        kernel.sym_name: _avoidable(kernel, footprint, lowered.plan.backend)
        for kernel, footprint in zip(kernels, launch_footprints(lowered.plan), strict=True)
        if footprint and isinstance(kernel, tile.GemmOp) and kernel.sym_name in unknown
    }
    if all(footprint.slowdown == 1 for footprint in new.values()):
        return None
    return {**built, **{n: built.get(n, BuiltTiles()).adding(unknown[n], each) for n, each in new.items()}}
