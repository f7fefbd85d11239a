"""What the EVT backend's mainloops and its printers must agree on."""

import math

from ....backends.schedule import Exchange, Schedule

OTHER_BACKEND = 'the "cutedsl" backend can'


def table_bytes(exchange: Exchange, schedule: Schedule, width: int) -> int:
    """The shared memory in which the cells of a `Reduce` node meet."""
    rows, columns = exchange.group
    cell = math.gcd(rows, 16), math.gcd(columns, 8) if columns % 8 else columns
    count = schedule.tile_m // cell[0] * (width // cell[1])
    return 0 if cell == exchange.group and not exchange.shared else -(-count * exchange.value_bytes // 8) * 8
