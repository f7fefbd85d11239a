import itertools

import pytest
from fgc.backends.layout import AccumulatorLayout, Axis, Digit, mma_sync, wgmma

LAYOUTS = {
    "ping-pong": wgmma(192, 48, 1),
    "cooperative": wgmma(256, 32, 2),
    "three warpgroups": wgmma(192, 16, 3),
    "swapped": wgmma(128, 48, 2).swapped(),
    "multi-warp": mma_sync(96, 96, 2, 4),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def holders(layout):
    counts = (range(layout.count(owner)) for owner in ("warp", "lane", "register"))
    return {layout.position(*holder): holder for holder in itertools.product(*counts)}


def test_wgmma_is_the_fragment_of_the_instruction_set():
    layout = wgmma(64, 16, 1)
    for warp, lane, register in itertools.product(range(4), range(32), range(8)):
        row = 16 * warp + lane // 4 + 8 * (register // 2 % 2)
        column = 8 * (register // 4) + 2 * (lane % 4) + register % 2
        assert layout.position(warp, lane, register) == (row, column)
        assert layout.swapped().position(warp, lane, register) == (column, row)
    assert layout.position(2, 5, 7) == (41, 11)


def test_blocks_of_rows_go_to_registers_and_then_to_warpgroups():
    layout = wgmma(256, 32, 2)
    assert [layout.position(0, 0, 16), layout.position(4, 0, 0)] == [(64, 0), (128, 0)]


def test_warps_of_mma_sync_cover_rectangles():
    layout = mma_sync(64, 32, 2, 2)
    assert [layout.position(warp, 0, 0) for warp in range(4)] == [(0, 0), (32, 0), (0, 16), (32, 16)]
    assert [layout.position(0, 0, register) for register in (4, 8)] == [(0, 8), (16, 0)]


@every_layout
def test_every_element_has_one_holder(layout):
    assert set(holders(layout)) == set(itertools.product(*(range(axis.extent) for axis in layout.axes)))
    for row, column in itertools.product(layout.rows.registers, layout.columns.registers):
        assert layout.position(0, 0, layout.register(row, column)) == (row, column)


@pytest.mark.parametrize(
    ("name", "group", "level"),
    [
        ("ping-pong", (1, 2), "thread"),
        ("ping-pong", (1, 48), "warp"),
        ("ping-pong", (16, 8), "warp"),
        ("ping-pong", (24, 1), "block"),
        ("ping-pong", (1, 12), "block"),
        ("swapped", (2, 1), "thread"),
        ("swapped", (48, 1), "warp"),
        ("swapped", (1, 32), "block"),
        ("multi-warp", (48, 24), "warp"),
        ("multi-warp", (1, 48), "block"),
    ],
)
def test_levels(name, group, level):
    assert LAYOUTS[name].level(group) == level


@every_layout
@pytest.mark.parametrize("side", [0, 1])
def test_shuffles_and_cells_gather_exactly_each_group(layout, side):
    """Follows the device's steps with sets of positions in place of numbers."""
    axis = layout.axes[side]
    line = {at[side]: holder for at, holder in holders(layout).items() if at[1 - side] == 0}
    for group in (size for size in range(1, axis.extent + 1) if axis.extent % size == 0):
        grouping, partial = axis.grouping(group), {}
        for position, (warp, lane, register) in line.items():
            leader = axis.leaders(grouping.span)[axis.offset("register", register)]
            partial.setdefault((warp, lane, leader), set()).add(position)
        for distance in grouping.shuffles:
            partial = {
                (w, lane, r): own | partial[w, lane ^ distance, r] for (w, lane, r), own in partial.items()
            }
        table = {}
        for (warp, lane, leader), gathered in partial.items():
            cell = grouping.cell(axis.offset("warp", warp) + axis.offset("lane", lane) + leader, warp)
            assert table.setdefault(cell, gathered) == gathered
        for i in range(axis.extent // group):
            cells = [table[i * grouping.cells + j] for j in range(grouping.cells)]
            assert sorted(itertools.chain(*cells)) == list(range(i * group, (i + 1) * group))


def test_where_a_column_lies():
    assert [wgmma(64, 32, 1).columns.holder(column) for column in (1, 5, 26)] == [(1, 0), (1, 4), (24, 2)]


def test_layouts_validate_themselves():
    with pytest.raises(ValueError, match="exactly once"):
        AccumulatorLayout(Axis((Digit("lane", 8, 1),)), Axis((Digit("lane", 4, 1),)))
    with pytest.raises(ValueError, match="32 lanes"):
        AccumulatorLayout(Axis((Digit("lane", 4, 1),)), Axis((Digit("lane", 4, 4),)))
    with pytest.raises(ValueError, match="multiple of 128"):
        wgmma(192, 16, 2)
    with pytest.raises(ValueError, match="do not fit"):
        wgmma(64, 16, 1).level((3, 1))
