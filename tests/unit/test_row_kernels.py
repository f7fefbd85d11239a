"""A row kernel's schedule, grid and workspace."""

import pytest
from edits import edited
from fgc.compiler import interpret, parse
from fgc.compiler.check import check
from fgc.compiler.driver.build import launch_footprints
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from fgc.passes.schedule.row_shape import row_shape
from geometries import CASES
from row_programs import ROW_PROGRAMS


def _lowered(name, **options):
    return lower(parse(ROW_PROGRAMS[name].text), **options)


def _shapes(module):
    return [row_shape(op) for op in module.walk() if isinstance(op, tile.RowsOp)]


@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_lowering_keeps_the_meaning(name):
    source, lowered = parse(ROW_PROGRAMS[name].text), _lowered(name)
    for sizes in ROW_PROGRAMS[name].sizes[:3]:
        args = random_inputs(source, sizes, 0)
        check(source, args, interpret(lowered.module, *args))


@pytest.mark.parametrize(
    ("name", "down", "rows", "width", "level"),
    [
        ("along rows", False, 1, 8, "grid"),
        ("down columns", True, 8, 1, "grid"),
        ("gathered rows, summed", True, 8, 1, "thread"),
        ("nibbles, widened and gathered", False, 1, 8, "block"),
        ("a transpose", True, 8, 8, "block"),
        ("tiny rows, and interleaved pairs", False, 4, 4, "thread"),
    ],
)
def test_a_block_follows_the_contiguous_axes(name, down, rows, width, level):
    shape = _shapes(_lowered(name).module)[0]
    schedule = shape.schedule
    assert (schedule.down, schedule.rows, schedule.loops["n"].width, shape.level) == (
        down,
        rows,
        width,
        level,
    )


@pytest.mark.parametrize(
    ("edit", "lanes"), [("a thread to a row", 1), ("a warp to a row", 32), ("a CTA to a row", 256)]
)
def test_a_level_limits_the_threads_of_a_row(edit, lanes):
    lowered = lower(edited(ROW_PROGRAMS["along rows"].text, edit))
    (shape,) = _shapes(lowered.module)
    assert shape.schedule.most_lanes == lanes and not lowered.plan.paddings


def test_a_level_above_the_best_adds_threads():
    (shape,) = _shapes(lower(edited(CASES["17 columns"].text, "a CTA to a row")).module)
    assert shape.schedule.least_lanes == 256


@pytest.mark.parametrize(
    ("m", "n", "ctas", "zeroed"),
    [
        (0, 8, 0, False),
        (5, 0, 1, False),
        (4096, 128, 128, False),
        (8, 16384, 32, False),
        (1, 2**20, 256, True),
    ],
)
def test_the_grid_and_the_counters_follow_the_sizes(m, n, ctas, zeroed):
    plan, sizes = _lowered("along rows").plan, {"M": m, "N": n}
    (launch,), (padding,) = plan.launches, plan.paddings
    assert launch.work.evaluate(sizes) * max(launch.spread.evaluate(sizes), 1) == ctas
    (words,) = plan.buffers[padding.buffer].shape
    assert (padding.written.evaluate(sizes) < words.evaluate(sizes)) == zeroed


@pytest.mark.parametrize(("name", "arch"), [("along rows", "sm_90a"), ("gathered rows, summed", "sm_80")])
def test_builds_and_spills_few_registers(name, arch):
    (footprint,) = launch_footprints(_lowered(name, arch=arch).plan)
    assert footprint.stack_bytes <= 32
