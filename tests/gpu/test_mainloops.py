"""fp8, block-scaled, grouped and split-K products at a call."""

import numpy as np
import pytest
from corners import ENDS
from harness import (
    DEVICE,
    EXAMPLES,
    FUSED,
    GPU,
    POINTWISE,
    TARGET,
    Program,
    compile,
    default_backend_only,
    hopper_only,
    mnk,
    to_torch,
    torch,
)
from test_schedules import describe

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
FP8 = torch.float8_e4m3fn
TEAMS = {
    "ping-pong": {"pingpong": True, "cluster_m": 1, "cluster_n": 2},
    "cooperative": {"pingpong": False, "cluster_m": 2, "cluster_n": 1},
}
TILES = {"short": {"tile_m": 64}, "tall": {"tile_m": 128}}
SCHEDULES = TEAMS if TARGET.wgmma else TILES
both_schedules = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=list(SCHEDULES))
MOE_WGRAD = pytest.param("moe_wgrad", marks=default_backend_only)
MOE_FP8_WGRAD = pytest.param("moe_fp8_wgrad", marks=default_backend_only)


def dyadic(*shape):
    return torch.randint(-2, 3, shape, device=DEVICE) / 2


@pytest.mark.skipif(GPU < 89, reason="PyTorch has no fp8 product on this GPU")
def test_a_long_fp8_sum_is_as_accurate_as_pytorch_s(size=256, k=16384):
    kernel = compile(
        """epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>) {
          %acc = epi.matmul %x, %w
          epi.return %acc
        }""",
        jit=False,
    )
    x, w = (torch.rand(size, k, device=DEVICE).to(FP8) for _ in range(2))
    one, exact = torch.ones((), device=DEVICE), x.double() @ w.double().T
    ours, theirs = kernel(x, w.T), torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32)
    assert (ours - exact).abs().max() <= 1.05 * (theirs - exact).abs().max()


@both_schedules
def test_block_scales_at_any_size_and_in_any_layout(schedule):
    program = Program.example("fp8_block", schedule=schedule)
    for sizes in [(1, 1, 1), (129, 576, 272), (64, 130, 1953), (72, 72, 0), (0, 8, 16), (4500, 1160, 144)]:
        program.run(mnk(*sizes), dyadic=sizes[0] > 1000)
    for layout in ("transposed", "off by one", "repeated rows"):
        program.run(mnk(136, 576, 400), inputs=layout)


@hopper_only
@default_backend_only
@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("fp8_block", {"tile_m": 256, "tile_n": 128, "cluster_n": 2}),
        ("fp8_block", {"tile_m": 192, "tile_n": 96, "pingpong": False, "dynamic": True}),
        ("fp8_block", {"tile_m": 16, "tile_n": 128, "swap": True, "split_k": 2}),
        ("fp8_block", {"staged_scales": False}),
        ("fp8_wgrad", {"pingpong": True, "stream_k": True}),
        ("fp8_wgrad", {"pingpong": False, "cluster_m": 2}),
        ("moe_fp8_bias", {}),
    ],
    ids=describe,
)
def test_scales_that_go_through_shared_memory(name, schedule):
    program = Program.example(name, schedule={"staged_scales": True, **schedule})
    groups = {"G": 5} if name == "moe_fp8_bias" else {}
    for sizes in [(1, 2, 1), (129, 576, 2064), (72, 72, 0), (4500, 1160, 400), (300, 512, 256)]:
        program.run(mnk(*sizes) | groups, dyadic=sizes[0] > 1000)
    for layout in ("transposed", "repeated rows"):
        program.run(mnk(136, 576, 400) | groups, inputs=layout)


def test_quantised_activations_feed_a_scaled_product():
    first, second = Program.example("swiglu_quant"), Program.example("fp8_block")
    _, (values, scales) = first.run(mnk(200, 768, 64))
    second.run(mnk(200, 576, 384), given={0: values, 2: scales})


@both_schedules
@pytest.mark.parametrize("name", ["moe_swiglu", "moe_fp8_bias", MOE_WGRAD, MOE_FP8_WGRAD])
def test_any_group_ends(name, schedule):
    program = Program.example(name, schedule=schedule)
    for ends in ENDS:
        sizes = mnk(136, 72, 300) if "wgrad" in name else mnk(300, 256 + 32 * (len(ends) % 2), 144)
        program.run(sizes | {"G": len(ends)}, given={2: np.array(ends, np.int32)})
    for sizes in [(0, 16, 16), (16, 0, 16), (16, 16, 0)]:
        program.run(mnk(*sizes) | {"G": 3})
    for layout in ("window", "odd window", "every other", "transposed"):
        program.run(mnk(150, 80, 144) | {"G": 3}, outputs=layout)


@pytest.mark.parametrize("name", ["moe_swiglu", MOE_WGRAD])
def test_nan_stays_in_its_group(name):
    program, ends = Program.example(name, jit=True), np.array([37, 90, 200], np.int32)
    x, w, _ = program.inputs(sizes := mnk(200, 64, 200) | {"G": 3})
    x[37:90] = w[1 if name == "moe_swiglu" else slice(37, 90)] = np.nan
    for layout in ("contiguous", "transposed"):
        program.run(sizes, inputs=layout, given={0: x, 1: w, 2: ends})


@both_schedules
@pytest.mark.parametrize("cut", ["rows", pytest.param("depth", marks=default_backend_only)])
def test_a_graph_replays_many_tiles_with_new_routing(cut, schedule, tokens=9000, groups=40, n=520, k=264):
    weights, left = ("G x N x K", "%x, %wt") if cut == "rows" else ("T x N", "%xt, %w")
    text = f"""epi.func @f(%x: tensor<T x K x bf16>, %w: tensor<{weights} x bf16>, %ends: tensor<G x i32>) {{
      %xt = epi.transpose %x
      %wt = epi.transpose %w
      %acc = epi.grouped_matmul {left}, %ends
      epi.return %acc
    }}"""
    kernel, graph = Program(text, schedule=schedule).kernel, torch.cuda.CUDAGraph()
    x, w = dyadic(tokens, k), dyadic(groups, n, k) if cut == "rows" else dyadic(tokens, n)
    args = x.bfloat16(), w.bfloat16(), to_torch(np.zeros(groups, np.int32))
    with torch.cuda.graph(graph):
        result = kernel(*args)
    for used in (tokens, tokens // 2):
        args[2].copy_(torch.randint(used, (groups,)).sort().values)
        result.fill_(torch.nan)
        graph.replay()
        *shares, rest = x.tensor_split(ends := args[2].tolist())
        if cut == "rows":
            wanted = torch.cat(
                [*(a @ b.T for a, b in zip(shares, w, strict=True)), rest.new_zeros(len(rest), n)]
            )
        else:
            wanted = torch.stack([a.T @ b for a, b in zip(shares, w.tensor_split(ends), strict=False)])
        assert torch.equal(result, wanted)


@default_backend_only
@pytest.mark.parametrize(
    ("program", "schedule"),
    [
        (POINTWISE, {"split_k": 4, "pingpong": False}),
        (FUSED, {"split_k": 2, "pingpong": True}),
        (FUSED, {"split_k": 8, "tile_m": 64}),
        (Program.example("fp8_block"), {"split_k": 2}),
    ],
    ids=["pointwise", "ping-pong", "eight", "scaled"],
)
def test_the_epilogue_runs_once_after_a_split_sum(program, schedule):
    program = program.variant(schedule=schedule)
    for sizes in [(1, 1, 1), (16, 520, 2056), (131, 77, 45), (17, 72, 0), (5, 30000, 144), (20000, 40, 144)]:
        program.run(mnk(*sizes), twice=True)


@default_backend_only
def test_a_batch_invariant_kernel_gives_each_row_the_same_bits():
    kernel = compile(EXAMPLES / "logsumexp.mlir", batch_invariant=True)
    x, w = (torch.randn(rows, 1024, device=DEVICE).bfloat16() for rows in (4096, 2048))
    whole = kernel(x, w)
    for rows in (1, 16, 65, 300):
        assert torch.equal(kernel(x[-rows:], w), whole[-rows:])
