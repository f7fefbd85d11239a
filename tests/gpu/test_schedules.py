"""Pinned schedules and operand layouts, also with many tiles to a block."""

import itertools
import warnings

import pytest
from harness import (
    DEVICE,
    FUSED,
    TARGET,
    Guarded,
    Program,
    default_backend_only,
    listed,
    mnk,
    to_torch,
    torch,
)

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2)]
MAJORS = ["KK", "KN", "MK", "MN"]
SCHEDULES = [
    {"pingpong": pingpong, "cluster_m": m, "cluster_n": n}
    for pingpong, (m, n) in itertools.product((True, False), CLUSTERS)
]
if not TARGET.wgmma:
    SCHEDULES = [{"tile_m": m, "tile_n": n} for m in (64, 128) for n in (32, 64, 128, 256)]


def describe(value):
    if isinstance(value, dict):
        return "-".join(f"{name}={each}" for name, each in value.items())
    return None


def addmm(majors, schedule, element="bf16"):
    """a b + r, with each operand stored as `majors` says."""
    a, left = ("M x K", "%a") if majors[0] == "K" else ("K x M", "%at")
    b, right = ("N x K", "%bt") if majors[1] == "K" else ("K x N", "%b")
    precision = '{precision = "tf32"}' if element == "f32" else ""
    text = f"""
    epi.func @addmm(%a: tensor<{a} x {element}>, %b: tensor<{b} x {element}>, %r: tensor<M x N x bf16>) {{
      %at = epi.transpose %a
      %bt = epi.transpose %b
      %acc = epi.matmul {left}, {right} {precision}
      %sum = epi.add %acc, %r
      %y = epi.cast %sum {{to = bf16}}
      epi.return %y
    }}"""
    return Program(text, schedule=schedule)


def check_many_tiles(program, majors, dtype, m=8200, n=4104, k=328):
    """Dyadic operands make the product exact, so PyTorch's is the same."""
    a, b, r = (torch.randint(-4, 5, shape, device=DEVICE) / 4 for shape in [(m, k), (k, n), (m, n)])
    stored = (a if majors[0] == "K" else a.T, b.T if majors[1] == "K" else b)
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    with program.reporting(mnk(m, n, k)):
        program.kernel(*(each.to(dtype).contiguous() for each in stored), r.bfloat16(), out=out)
        wrong = (out != (a @ b + r).bfloat16()).nonzero()
        assert not len(wrong), f"{len(wrong)} elements are wrong, first {wrong[:4].tolist()}"


@pytest.mark.parametrize(
    ("schedule", "majors"),
    [(schedule, MAJORS[(index + turn) % 4]) for index, schedule in enumerate(SCHEDULES) for turn in (0, 1)],
    ids=describe,
)
def test_schedules_and_operand_majors(schedule, majors):
    program = addmm(majors, schedule)
    for sizes in [(8, 8, 8), (264, 392, 136), (129, 520, 1), (136, 136, 0)]:
        program.run(mnk(*sizes), dyadic=True)
    check_many_tiles(program, majors, torch.bfloat16)


@default_backend_only
@pytest.mark.parametrize(
    "schedule",
    [
        {"dynamic": True, "pingpong": True, "cluster_m": 2},
        {"dynamic": True, "pingpong": True, "cluster_m": 1, "cluster_n": 1},
        {"dynamic": True, "pingpong": False, "cluster_n": 2, "order": "columns"},
        {"dynamic": True, "pingpong": False, "split_k": 2},
        {"order": "columns", "panel": 3},
    ],
    ids=describe,
)
def test_each_tile_is_taken_once_in_any_order(schedule):
    program = addmm("KK", schedule)
    for sizes in [(8, 8, 8), (264, 392, 136), (136, 136, 0)]:
        program.run(mnk(*sizes), dyadic=True, twice=True)
    check_many_tiles(program, "KK", torch.bfloat16)


@default_backend_only
@pytest.mark.parametrize(("rows", "columns", "k"), [(192, 96, 1536), (16, 128, 144)])
def test_a_share_of_k_is_read_before_the_next_arrives(rows, columns, k):
    """The other team's multiplications hold up the reads, while the sender is a tile ahead."""
    program = addmm("KK", {"tile_m": rows, "tile_n": columns, "pingpong": True, "split_k": 2})
    for _ in range(20):
        check_many_tiles(program, "KK", torch.bfloat16, k=k)


@default_backend_only
@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
@pytest.mark.parametrize(
    ("name", "sizes"), [("moe_swiglu", (9000, 1056, 72)), ("moe_wgrad", (1160, 1032, 2000))]
)
def test_dynamic_turns_over_uneven_groups(name, sizes):
    schedule = {"dynamic": True, "pingpong": True, "tile_m": 64, "tile_n": 64}
    Program.example(name, schedule=schedule).run(mnk(*sizes) | {"G": 5}, twice=True)


@pytest.mark.parametrize("majors", ["KK", "MN"])
@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_tf32(majors):
    program = addmm(majors, None, "f32")
    program.run(mnk(264, 392, 100))
    check_many_tiles(program, majors, torch.float32)


@pytest.mark.parametrize("schedule", SCHEDULES[::2] + SCHEDULES[3::4], ids=describe)
def test_reductions_and_contraction_under_each_schedule(schedule):
    program = FUSED.variant(schedule=schedule)
    for sizes in [(131, 77, 45), (392, 520, 136), (20000, 72, 8)]:
        program.run(mnk(*sizes), twice=True)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("swiglu_quant", None),
        ("head_rmsnorm", None),
        ("logsumexp", None),
        ("softmax", {"row_reduce": "cluster"}),
        ("layernorm", {"row_reduce": "cluster"}),
        ("layernorm", {"row_reduce": "split"}),
    ],
    ids=describe,
)
def test_repeated_rows_give_repeated_results_over_many_tiles(name, schedule, copies=100):
    program = Program.example(name, schedule=schedule)
    args, expected = program.run(mnk(384, 1024, 136))
    x, *rest = program.tensors(args)
    for result, block in zip(listed(program.kernel(x.repeat(copies, 1), *rest)), expected, strict=True):
        wanted = to_torch(block).view(torch.uint8).reshape(1, -1)
        assert (result.view(torch.uint8).reshape(copies, -1) == wanted).all()


@default_backend_only
@pytest.mark.parametrize(
    ("schedule", "majors"),
    [
        ({"cluster_m": 1, "cluster_n": 4, "pingpong": True}, "MN"),
        ({"cluster_m": 2, "cluster_n": 4, "pingpong": False}, "KK"),
        ({"cluster_m": 2, "cluster_n": 4, "swap": True, "tile_m": 160}, "KN"),
    ],
    ids=describe,
)
def test_clusters_of_four_and_eight(schedule, majors):
    program = addmm(majors, schedule)
    for sizes in [(8, 8, 8), (264, 392, 136), (129, 1160, 200)]:
        program.run(mnk(*sizes), dyadic=True)
    check_many_tiles(program, majors, torch.bfloat16)


@pytest.mark.parametrize("layout", ["contiguous", "odd window"])
@pytest.mark.parametrize("schedule", [{}, {"stream_k": True}, {"split_k": 2}], ids=describe)
def test_a_sum_in_place_has_the_bits_of_one_that_is_not(schedule, layout):
    program = Program.example("wgrad", fast_math=True, schedule=schedule)
    args, (apart,) = program.run(mnk(1160, 520, 200))
    total = Guarded(apart.shape, apart.dtype, layout, args[-1])
    with warnings.catch_warnings(action="ignore"):
        program.kernel(*program.tensors(args[:-1]), total.tensor, out=total.tensor)
    assert total.read().tobytes() == apart.tobytes()
