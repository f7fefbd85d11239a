"""Stream-K: every way to share the last wave, under every kind of epilogue, and with kernels side by side."""

import pytest
from harness import DEVICE, FUSED, POINTWISE, Program, default_backend_only, hopper_only, mnk, torch
from test_schedules import addmm, check_many_tiles, describe

pytestmark = [
    default_backend_only,
    hopper_only,
    pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning"),
]


@pytest.mark.parametrize(
    ("majors", "schedule"),
    [
        ("KK", {"tile_m": 128, "tile_n": 256, "pingpong": False, "cluster_m": 2}),
        ("KN", {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster_m": 1, "cluster_n": 1}),
        ("MN", {"tile_m": 64, "tile_n": 128, "pingpong": True, "cluster_n": 2}),
        ("KK", {"tile_m": 16, "tile_n": 64, "pingpong": False, "swap": True}),
        ("KN", {"tile_m": 160, "tile_n": 192, "swap": True, "cluster_m": 2}),
    ],
    ids=describe,
)
def test_every_size_of_the_last_wave(majors, schedule):
    program, rows = addmm(majors, {"stream_k": True, **schedule}), 2 * schedule["tile_m"]
    for sizes in [(8, 8, 8), (136, 136, 0), (129, 520, 1), (264, 392, 1608)]:
        program.run(mnk(*sizes), dyadic=True)
    for pairs in range(1, 150, 4):  # of tiles: up to two full waves come before the last
        check_many_tiles(
            program, majors, torch.bfloat16, rows - 8, pairs * schedule["tile_n"], 64 * (12 + pairs % 41) - 8
        )


@pytest.mark.parametrize(
    ("program", "schedule"),
    [
        (POINTWISE, {"pingpong": False}),
        (FUSED, {"pingpong": True}),
        (Program.example("layernorm"), {}),
        (Program.example("fp8_block"), {}),
        (Program.example("int8_zero_point"), {}),
    ],
    ids=["pointwise", "fused", "cluster", "scaled", "int8"],
)
def test_the_epilogue_runs_once_and_the_bits_repeat(program, schedule):
    program = program.variant(schedule={"stream_k": True, **schedule})
    for sizes in [(1, 1, 1), (300, 520, 6200), (131, 77, 1645), (17, 72, 0), (4500, 1024, 1552)]:
        program.run(mnk(*sizes), twice=True)


def test_kernels_that_compete_for_the_gpu_all_end_and_a_graph_replays(m=1100, n=2304, k=4096):
    kernel = addmm("KK", {"stream_k": True, "tile_m": 128, "tile_n": 256, "pingpong": False}).kernel
    a, b, r = (torch.randint(-2, 3, shape, device=DEVICE).bfloat16() for shape in [(m, k), (n, k), (m, n)])
    wanted, results = (a.float() @ b.float().T + r).bfloat16(), []
    streams = [torch.cuda.Stream(priority=-(i % 2)) for i in range(4)]
    torch.cuda.synchronize()
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            r.float().sin_()  # short CTAs, between which the GEMMs' start unevenly
            results.append(kernel(a, b, r))
    torch.cuda.synchronize()
    assert all(torch.equal(each, wanted) for each in results)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(a, b, r)
    for _ in range(3):
        a.copy_(a.roll(1, 1))
        result.fill_(torch.nan)
        graph.replay()
        assert torch.equal(result, (a.float() @ b.float().T + r).bfloat16())
