"""Which schedules the EVT backend can print."""

import math

from ..backends.schedule import SHARED_BYTES, Exchange, Schedule
from ..dialects import tile
from ..dialects.diagnostics import error
from .tiling import Needs

OTHER_BACKEND = 'the "cutedsl" backend can'
CUTLASS_DECIDES = ("stages", "epilogue_n", "input_stages", "output_stages", "panel", "order")
WIDTHS = (16, 32, 64, 96, 128, 192, 256)
"""The tile widths that CUTLASS covers with one instruction. It runs others more slowly."""
_EPILOGUE_BYTES = 36 * 1024
"""The most that CUTLASS's epilogue and pipelines take for themselves."""


def check_ops(kernel: tile.KernelOp) -> None:
    for op in kernel.all(tile.MatmulOp):
        if op.attr("cut") == "k":
            raise error(op, f"the evt backend cannot run a product grouped along K; {OTHER_BACKEND}")


def table_bytes(exchange: Exchange, schedule: Schedule, width: int) -> int:
    """The shared memory in which the cells of a `Reduce` node meet."""
    rows, columns = exchange.group
    cell = math.gcd(rows, 16), math.gcd(columns, 8) if columns % 8 else columns
    count = schedule.tile_m // cell[0] * (width // cell[1])
    return 0 if cell == exchange.group else -(-count * exchange.value_bytes // 8) * 8


def objection(schedule: Schedule, needs: Needs, b_k_major: bool) -> str | None:
    if schedule.mainloop == "mma_sync":
        return f"the evt backend has no mainloop on mma.sync; {OTHER_BACKEND}"
    width, exchanges = schedule.tile_n // needs.accumulators, needs.exchanges_for(schedule)
    if any(exchange.cluster for exchange in exchanges):
        return f"the evt backend cannot reduce rows across a cluster; {OTHER_BACKEND}"
    if schedule.swap:
        return f"the evt backend cannot swap the operands; {OTHER_BACKEND}"
    if schedule.dynamic:
        return f"the evt backend cannot hand out tiles dynamically; {OTHER_BACKEND}"
    if schedule.split_k > 1:
        return f"the evt backend cannot split K; {OTHER_BACKEND}"
    if not schedule.pingpong and schedule.tile_m not in (128, 256):
        return f"the evt backend has no cooperative tile of {schedule.tile_m} rows; {OTHER_BACKEND}"
    if not b_k_major and math.gcd(width, 64) != math.gcd(schedule.tile_n, 64):
        return f"the evt backend cannot load an N-major B in parts of {width} columns; {OTHER_BACKEND}"
    tables = sum(table_bytes(exchange, schedule, width) for exchange in exchanges)
    if tables + 2 * schedule.stage_bytes + _EPILOGUE_BYTES > SHARED_BYTES:
        return f"the evt backend cannot fit these reductions in shared memory; {OTHER_BACKEND}"
    return None
