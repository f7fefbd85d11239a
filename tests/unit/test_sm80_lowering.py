"""The SM80 mainloop, as far as it can be checked with no GPU."""

import itertools
from pathlib import Path

import microscaled
import pytest
from fgc.backends.cutedsl.build import COPY_SOURCE, build_cubins
from fgc.backends.cutedsl.mainloop.sm80_operands import Segment
from fgc.backends.layout import mma_sync
from fgc.backends.targets import TARGETS
from fgc.compiler import CompileError, interpret, parse, print_ir
from fgc.compiler.check import check
from fgc.compiler.driver.cubins import local_bytes
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.variants import Variants
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from geometries import CASES
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import FEATURES, MAINLOOPS, random_program

EXAMPLES = Path(__file__).parents[2] / "examples"


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sets(st.sampled_from(FEATURES), min_size=1),
    st.sampled_from([None, *MAINLOOPS]),
    st.sampled_from(["sm_80", "sm_86", "sm_120"]),
)
def test_random_programs_keep_their_meaning(seed, features, mainloop, arch):
    text, sizes, _ = random_program(seed, features, max_size=200, mainloop=mainloop)
    source = parse(text)
    lowered, args = lower(source, arch=arch), random_inputs(source, sizes, seed, dyadic=seed % 2 == 0)
    check(source, args, interpret(parse(print_ir(lowered.module)), *args))
    for launch in lowered.plan.launches:
        assert (launch.views, launch.cluster) == ((), 1)
        assert launch.shared_bytes <= TARGETS[arch].shared_bytes


@pytest.mark.parametrize("name", CASES)
def test_every_geometry_fits_the_least_shared_memory(name):
    text, _, launches = CASES[name]
    plan = lower(parse(text), arch="sm_86").plan
    assert len(plan.launches) == launches or "bounds" in text
    assert max(launch.shared_bytes for launch in plan.launches) <= 99 * 1024


@pytest.mark.parametrize(
    ("width", "warps", "depth", "size", "k_major"),
    [(w, n, d // s, s, True) for w, n in ((16, 1), (192, 2)) for d in (64, 128) for s in (1, 2, 4)]
    + [(w, n, d, 2, False) for w, n in ((16, 1), (64, 2), (96, 2), (256, 4)) for d in (32, 64)],
)
def test_a_segment_holds_each_element_once_and_ldmatrix_meets_no_conflict(width, warps, depth, size, k_major):
    segment = Segment(0, width, depth, size, k_major, warps)
    offsets = [segment.offset(*each) for each in itertools.product(range(width), range(depth))]
    assert sorted(offsets) == list(range(0, width * depth * size, size))
    for warp, rows_first, matrix in itertools.product(range(warps), (True, False), range(4)):
        lanes = [segment.lane_offset(warp, 8 * matrix + line, rows_first) for line in range(8)]
        assert sorted(offset % 128 for offset in lanes) == list(range(0, 128, 16))


def test_a_warp_has_the_same_columns_of_each_segment():
    layout = mma_sync(32, 128, 2, 2, segments=2)
    for warp in range(4):
        columns = {layout.position(warp, lane, register)[1] for lane in range(32) for register in range(32)}
        assert columns == {64 * segment + 32 * (warp // 2) + i for segment in range(2) for i in range(32)}


@pytest.mark.parametrize(
    ("name", "sizes", "mainloop", "route"),
    [
        ("bias_gelu", (4096, 50256, 768), "wgmma", "tma"),
        ("bias_gelu", (4096, 50257, 768), "wgmma", "plain"),
        ("bias_gelu", (4096, 4096, 1953), "wgmma", "tma"),
        ("bias_gelu", (16, 14336, 1953), "mma_sync", "plain"),
        ("layernorm", (16, 2048, 1953), "wgmma", "tma"),
    ],
)
def test_hopper_weighs_a_copy_against_the_other_ways(name, sizes, mainloop, route):
    program, shape = Program(parse(EXAMPLES / f"{name}.mlir")), dict(zip("MNK", sizes, strict=True))
    (gemm,) = program.lower(Variants(program, [], None).for_contiguous(shape)).gemms
    assert (gemm.attr("schedule")["mainloop"], gemm.all(tile.StoreOp)[0].attr("via")) == (mainloop, route)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_80", "schedule": {"pingpong": True}}, "the SM80 mainloop has only pingpong=false"),
        ({"arch": "sm_89", "schedule": {"mainloop": "wgmma"}}, "mainloop=wgmma needs sm_90a"),
        ({"arch": "sm_80", "schedule": {"row_reduce": "cluster"}}, "no clusters to share a row"),
        ({"arch": "sm_86", "schedule": {"stages": 16, "tile_m": 256}}, "need more than 101376 bytes"),
        ({"schedule": {"warps_m": 3, "tile_m": 128}}, r"tile_m must be a multiple of 16 \* warps_m"),
    ],
)
def test_impossible_pins_are_explained(options, message):
    with pytest.raises(CompileError, match=message):
        lower(parse(EXAMPLES / "layernorm.mlir"), **options)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("swiglu_quant", "sm_80"),
        ("fp8_block", "sm_86"),
        ("fp8_rowwise", "sm_89"),
        ("int8_zero_point", "sm_80"),
        ("moe_wgrad", "sm_120"),
        ("dgelu_dbias", "sm_100"),
        ("nvfp4_linear", "sm_90"),
        ("mxfp8_linear", "sm_80"),
    ],
)
def test_builds_and_spills_few_registers(name, arch):
    launch = lower(parse(EXAMPLES / f"{name}.mlir"), arch=arch).plan.launches[0]
    cubins = build_cubins([COPY_SOURCE, launch.source], arch)
    assert "Sm80Gemm" in launch.source
    assert local_bytes(b"".join(cubins)) <= 160


def test_a_microscaled_product_feeds_whole_rows_back_through_a_second_kernel():
    epilogue = '%sum = epi.reduce %acc {kind = "sum", axes = [1]}\n%y = epi.div %acc, %sum'
    text = microscaled.linear("mxfp8", "plain", epilogue=epilogue)
    assert (
        len(lower(parse(text.replace(") {\n", ") attributes {bounds = {N = 1024}} {\n"))).plan.launches) == 2
    )
