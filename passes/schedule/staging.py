"""Which of a GEMM's loads and stores go through shared memory, and how deep each pipeline is."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...backends.prologue import stage_bytes
from ...backends.schedule import SHARED_BYTES, Schedule, SharedMemory
from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE
from ...dialects.core.types import type_of
from .tiling import Needs
from .views import EPILOGUE_WIDTHS, Rows, box_of, movable_rows, tile_view, transposed_view

MOST_STAGES = 16
_MOST_VECTORS = 8
_GOOD_STAGES = 4

CopyKinds = dict[tile.AccessOp, str]


def shared_memory(schedule: Schedule, needs: Needs, copy_kinds: CopyKinds) -> SharedMemory:
    boxes = [box_of(op) for op, copy_kind in copy_kinds.items() if copy_kind in ("tma", "plain")]
    vectors = sum(len(op.values) for op, copy_kind in copy_kinds.items() if copy_kind == "shared")
    return needs.shared_memory(schedule, boxes, vectors)


def row_run(op: tile.AccessOp) -> Dim | None:
    """How many consecutive rows share each element, if the index has `m` and that is more than one."""
    steps = [factor.step for axis in op.index for factor in axis if factor.source == "m"]
    finest = (step for step in steps if all(op.kernel.facts.quotient(other, step) for other in steps))
    return next((step for step in finest if step != ONE), None)


def is_vector(op: tile.AccessOp) -> bool:
    """Whether a tile can stage a load: it depends on the column alone, at least within runs of rows."""
    along, bits = set(factors.sources(op.index)) - {"b"}, type_of(op.tensor).element.bits
    if along == {"m", "n"} and row_run(op) and not op.kernel.grouped_rows and bits != 4:
        along = {factor.source for axis in op.index for factor in axis if factor.step == ONE} & along
    return isinstance(op, tile.LoadOp) and along == {"n"} and bits <= 32


class Staging:
    """Divides shared memory between the mainloop's stages and the epilogue's pipelines."""

    def __init__(self, gemm: tile.GemmOp, needs: Needs, pinned: Mapping[str, Any]) -> None:
        self.gemm, self.needs, self.pinned = gemm, needs, pinned
        accesses = sorted(gemm.all(tile.AccessOp), key=lambda op: isinstance(op, tile.LoadOp))
        self.vectors = [op for op in accesses if is_vector(op) and len(op.values) <= 2][:_MOST_VECTORS]
        self.rows: Rows = movable_rows(gemm)
        self.boxed = {
            width: [op for op in accesses if tile_view(op, width, gemm.facts, self.rows)]
            for width in EPILOGUE_WIDTHS
        }
        self.transposed = [op for op in accesses if transposed_view(op)]
        self.narrowest = min((box_of(op).bits for ops in self.boxed.values() for op in ops), default=16)

    def _room(self, schedule: Schedule, copy_kinds: CopyKinds) -> int:
        """How many stages fit beside the epilogue."""
        spare = SHARED_BYTES - shared_memory(schedule, self.needs, copy_kinds).size
        stage = stage_bytes(schedule, self.needs.prologue)
        return schedule.stages + spare // (stage + schedule.stage_scale_bytes + 16)

    def widths(self, schedule: Schedule, mover: str) -> list[int]:
        """Sub-tile widths that box the most, best first: rows of about 64 bytes for TMA, else of 128."""
        width = schedule.tile_n // self.needs.accumulators // schedule.warps_across
        options = [self.pinned["epilogue_n"]] if "epilogue_n" in self.pinned else EPILOGUE_WIDTHS
        widths = [each for each in options if width % each == 0]
        ideal = max((512 if mover == "tma" else 1024) // self.narrowest, 32)
        most = max(len(self.boxed[each]) for each in widths)
        best = next(self.boxed[each] for each in widths if len(self.boxed[each]) == most)
        return sorted((w for w in widths if self.boxed[w] == best), key=lambda w: abs(math.log2(w / ideal)))

    def copy_kinds(self, width: int, mover: str) -> CopyKinds:
        """Each access that shared memory can stage, the least valuable last. `mover` is "tma" or "plain"."""
        by_warp = (
            op
            for op in self.boxed[width]
            if self.rows == "wrapping" and not tile_view(op, width, self.gemm.facts)
        )
        movers = dict.fromkeys(self.boxed[width], mover) | dict.fromkeys(by_warp, "plain")
        transposed = dict.fromkeys(self.transposed if mover == "tma" else (), "tma")
        return dict.fromkeys(self.vectors, "shared") | transposed | movers

    def plan(self, tiling: Schedule, mover: str) -> tuple[Schedule, CopyKinds]:
        """The pipelines of a tiling for the SM90 mainloop."""
        widths = self.widths(tiling, mover)
        depths = {name: value for name, value in self.pinned.items() if name.endswith("_stages")}
        options = [
            replace(
                tiling, **{"epilogue_n": width, "input_stages": inputs, "output_stages": outputs, **depths}
            )
            for inputs, outputs in ((2, 2), (2, 1), (1, 1))
            for width in widths
            if mover == "tma" or outputs == 1  # a warp has stored a stage by the time that it needs the next
        ]
        copy_kinds = self.copy_kinds(widths[0], mover)
        if (
            tiling.pingpong
        ):  # it can wait for its epilogue, and gains more from rows that fill memory's bursts
            options.sort(key=lambda each: each.epilogue_n * self.narrowest < 512)
        elif not any(isinstance(op, tile.LoadOp) for op in self.boxed[widths[0]]):
            # The tensor cores wait for this epilogue, and whole lines take it half as many TMA stores.
            options.sort(key=lambda each: each.epilogue_n * self.narrowest != 1024)
        if any(box_of(op).bits == 8 for op in self.transposed if op in copy_kinds):
            options.sort(key=lambda each: -each.epilogue_n)  # a warpgroup meets twice for each sub-tile
        least = self.pinned.get("stages", 3)
        while copy_kinds and max(self._room(each, copy_kinds) for each in options) < least:
            copy_kinds.popitem()
        rooms = [self._room(each, copy_kinds) for each in options]
        wanted = min(self.pinned.get("stages", _GOOD_STAGES), max(rooms))
        schedule, room = next(each for each in zip(options, rooms, strict=True) if each[1] >= wanted)
        loads = any(
            isinstance(op, tile.LoadOp) and copy_kind != "shared" for op, copy_kind in copy_kinds.items()
        )
        # Waiting for inputs costs more than a mainloop stage beyond the first few gains.
        while loads and "input_stages" not in depths and schedule.input_stages < 4:
            deeper = replace(schedule, input_stages=schedule.input_stages + 1)
            if self._room(deeper, copy_kinds) < wanted:
                break
            schedule, room = deeper, self._room(deeper, copy_kinds)
        return replace(schedule, stages=self.pinned.get("stages", min(room, MOST_STAGES))), copy_kinds
