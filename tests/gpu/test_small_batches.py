"""Swapped operands and split K, which serve a small M, under every kind of epilogue and product."""

import re

import numpy as np
import pytest
from corners import ENDS
from fgc.compiler import CompileError
from fgc.compiler.driver.lowering import lower
from geometries import CASES
from harness import (
    DEVICE,
    EXAMPLES,
    FUSED,
    POINTWISE,
    Program,
    compile,
    default_backend_only,
    hopper_only,
    mnk,
    torch,
)
from programs import MAINLOOPS, random_program
from test_schedules import addmm, check_many_tiles, describe

pytestmark = [default_backend_only, pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")]
SIZES = [(1, 1, 1), (16, 520, 2056), (131, 77, 45), (17, 72, 0), (5, 30000, 144), (9000, 40, 144)]
TOO_LARGE_TO_SWAP = r"groups do not fit the tile's (rows|columns)$|tile_n must be a multiple of \d+ where"
"""The only reasons for which a program may have no swapped schedule."""


def swapped(text, seed, **options):
    """With the fewest rows that the program's reductions allow, from a count that the seed picks."""
    for rows in (16, 32, 64)[seed % 3 :]:
        program = Program(text, schedule={"swap": True, "tile_m": rows}, **options)
        try:
            lower(program.module, schedule=program.options["schedule"])
        except CompileError as fault:
            if not re.search(TOO_LARGE_TO_SWAP, fault.message):
                raise
            continue
        return program
    pytest.skip("no swapped tile holds this program's groups")


@pytest.mark.parametrize(
    ("majors", "schedule"),
    [
        ("KK", {"tile_m": 16, "tile_n": 64, "pingpong": False, "split_k": 4}),
        ("KN", {"tile_m": 32, "tile_n": 192, "pingpong": True, "split_k": 2}),
        ("MK", {"tile_m": 16, "tile_n": 256, "pingpong": True, "cluster_n": 2}),
        ("MN", {"tile_m": 64, "tile_n": 128, "pingpong": False, "cluster_m": 2}),
        ("KK", {"tile_m": 160, "tile_n": 192, "cluster_m": 2}),
        ("MN", {"tile_m": 208, "tile_n": 128, "cluster_n": 2}),
        ("KN", {"tile_m": 80, "tile_n": 128, "split_k": 2}),
    ],
    ids=describe,
)
def test_operand_majors(majors, schedule):
    program = addmm(majors, {"swap": True, **schedule})
    for sizes in [(8, 8, 8), (24, 392, 1096), (129, 520, 1), (136, 136, 0)]:
        program.run(mnk(*sizes), dyadic=True)
    check_many_tiles(program, majors, torch.bfloat16)


@pytest.mark.parametrize(
    ("program", "schedule"),
    [
        (POINTWISE, {"tile_m": 16, "split_k": 8}),
        (FUSED, {"tile_m": 16, "split_k": 2}),
        (FUSED, {"tile_m": 32, "tile_n": 64, "pingpong": True}),
        (Program.example("fp8_block"), {"tile_m": 16, "tile_n": 128, "split_k": 4}),
        (Program.example("fp8_rowwise"), {"tile_m": 32, "split_k": 2}),
        (Program.example("int8_zero_point"), {"tile_m": 32, "split_k": 2}),
        (POINTWISE, {"tile_m": 144}),
        (Program.example("cross_entropy"), {"tile_m": 96}),
        (Program.example("dgelu_dbias"), {"tile_m": 112}),
        (Program.example("fp8_rowwise"), {"tile_m": 176}),
    ],
    ids=["pointwise", "fused", "ping-pong", "scaled", "fp8", "int8", "tall", "rows", "columns", "tall fp8"],
)
def test_any_size(program, schedule):
    program = program.variant(schedule={"swap": True, **schedule})
    for sizes in SIZES:
        program.run(mnk(*sizes), twice=True)


@pytest.mark.parametrize("name", ["moe_swiglu", "moe_fp8_bias", "moe_wgrad"])
def test_any_group_ends(name):
    program = Program.example(name, schedule={"swap": True, "tile_m": 16})
    for ends in ENDS:
        sizes = mnk(136, 72, 300) if name == "moe_wgrad" else mnk(300, 256 + 32 * (len(ends) % 2), 144)
        program.run(sizes | {"G": len(ends)}, given={2: np.array(ends, np.int32)})


@hopper_only
@pytest.mark.parametrize("number", range(0, len(CASES), 3), ids=list(CASES)[::3])
def test_geometry(number):
    text, sizes, _ = list(CASES.values())[number]
    swapped(text, number // 3).run(sizes, twice=True)


@hopper_only
@pytest.mark.parametrize("seed", range(32))
def test_random_programs(seed):
    features = [("pointwise",), ("reduce",), ("contract",), ("pointwise", "reduce", "contract")][seed % 4]
    mainloop = MAINLOOPS[seed // 2 % len(MAINLOOPS)] if seed >= 16 else None
    text, sizes, fast_math = random_program(4000 + seed, features, mainloop=mainloop)
    swapped(text, seed, fast_math=fast_math).run(sizes, seed=seed, twice=True)


def test_every_batch_size_is_right_with_few_variants(n=4096, k=14336):
    """Dyadic operands make the product exact, so PyTorch's is the same."""
    kernel = compile(EXAMPLES / "residual.mlir")
    x, w, r = (torch.randint(-2, 3, shape, device=DEVICE) / 2 for shape in [(4096, k), (n, k), (4096, n)])
    wanted, (x, w, r) = (x @ w.T + r).bfloat16(), (each.bfloat16() for each in (x, w, r))
    out = torch.empty_like(r)
    for m in range(1, 4097):
        kernel(x[:m], w, r[:m], out=out[:m].fill_(torch.nan))
        assert torch.equal(out[:m], wanted[:m]), m
    assert len(kernel._libraries) <= 10
