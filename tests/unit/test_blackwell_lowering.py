"""Lowering for Blackwell's tensor cores: the kernels keep a program's meaning, and the limits are located."""

import re
from pathlib import Path

import microscaled
import numpy as np
import pytest
from blackwell import DENSE, EVERY_NODE, MANY_TENSORS, product
from fgc.backends.variant import unpack_layouts
from fgc.compiler import CompileError, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.explain import explain
from fgc.compiler.driver.lowering import gemms_of, lower
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from fgc.dialects.core.types import type_of
from geometries import case
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import FEATURES, MAINLOOPS, layer_variant, random_program

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = DENSE["f16, transposed"]
REFUSED = ("groups of", "packed along N")


def lowered(text, arch="sm_100a", **options):
    return lower(parse(text), backend="evt", arch=arch, **options)


def tiling(text, **options):
    schedule = gemms_of(lowered(text, **options).module)[0].attr("schedule")
    return tuple(schedule[name] for name in ("tile_m", "tile_n", "cluster_m", "cluster_n"))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sets(st.sampled_from(FEATURES), min_size=1),
    st.none() | st.sampled_from(MAINLOOPS),
)
def test_random_programs_keep_their_meaning(seed, features, mainloop):
    text, sizes, _ = random_program(seed, features, max_size=200, mainloop=mainloop)
    matmuls = (op for op in parse(text).walk() if op.name == "epi.matmul")
    mixes_bytes = any({str(type_of(each).element) for each in op.operands} == {"i8", "ui8"} for op in matmuls)
    if "grouped_matmul" in text or "scaled_matmul" in text or mixes_bytes:
        with pytest.raises(CompileError, match=r'on Blackwell.*the "cutedsl" backend can'):
            lowered(text)
        return
    original, module = (
        parse(text),
        lowered(text, layouts=unpack_layouts(seed % 4), shapes=layer_variant(seed, sizes).sizes).module,
    )
    run_pipeline(module, "convert-tile-to-evt")
    args = random_inputs(original, sizes, seed, dyadic=seed % 2 == 0)
    check(original, args, interpret(parse(print_ir(module)), *args))


@pytest.mark.parametrize("name", [name for name in microscaled.PROGRAMS if not name.startswith(REFUSED)])
def test_scales_reach_the_tensor_cores_blocked(name):
    text = microscaled.PROGRAMS[name]
    source, module = parse(text), parse(print_ir(lowered(text).module))
    args = random_inputs(source, microscaled.sizes(text), 0, dyadic=True)
    assert np.array_equal(interpret(module, *args), interpret(source, *args))
    blocking = [op for op in module.walk() if isinstance(op, tile.RowsOp) and "_scales_" in op.sym_name]
    assert len(blocking) == (0 if name.endswith("blocked") else 2)


@pytest.mark.parametrize(
    ("m", "n", "expected"),
    [
        (1536, 1536, (128, 256, 2, 1)),
        (512, 8192, (128, 256, 2, 1)),
        (1024, 2048, (128, 256, 2, 1)),
        (1025, 8192, (128, 256, 2, 1)),
        (511, 8192, (128, 192, 2, 1)),
        (1024, 1024, (128, 192, 2, 1)),
        (1024, 4096, (256, 256, 2, 1)),
        (2048, 2048, (256, 256, 2, 2)),
        (768, 4096, (256, 256, 2, 2)),
        (767, 4096, (128, 256, 2, 1)),
        (1023, 4095, (128, 256, 2, 1)),
    ],
)
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a", "sm_110a"])
def test_the_default_follows_the_given_sizes(arch, m, n, expected):
    for rows, columns in ((m, n), (n, m)):
        assert tiling(PLAIN, arch=arch, shapes=[{"M": rows, "N": columns, "K": 512}]) == expected


def test_a_batch_that_broadcasts_in_part_is_a_view_that_the_host_copies():
    text = """epi.func @f(%x: tensor<A x 1 x M x K x f16>, %w: tensor<A x B x K x N x f16>) {
      %y = epi.matmul %x, %w
      epi.return %y
    }"""
    batch = lowered(text).plan.launches[0].views[0].dims[2]
    assert [(piece.axis, str(piece.step), str(piece.size)) for piece in batch] == [
        (0, "1", "A"),
        (0, "0", "B"),
    ]


def test_tensors_that_shared_memory_cannot_hold_move_through_registers():
    (gemm,) = gemms_of(lowered(MANY_TENSORS).module)
    assert {op.attr("via") for op in gemm.all(tile.StoreOp)} == {"tma", "direct"}
    assert gemm.attr("schedule")["stages"] >= 3


def summing(count):
    body = "".join(f"%y{i + 1} = add %y{i}, %r{i};" for i in range(count))
    arguments = "".join(f", %r{i}: tensor<M x N x f32>" for i in range(count))
    return case(f"%y0 = neg %acc; {body} return %y{count}", arguments=arguments).text


def test_a_long_chain_of_ops_is_one_visitor():
    body = "".join(f"%y{i + 1} = exp %y{i};" for i in range(200))
    source = lowered(case(f"%y0 = neg %acc; {body} return %y200").text).plan.launches[0].source
    assert re.search(r"sm100::Graph<Arguments, acc_\d+, y200_\d+, store_\d+>", source)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (EXAMPLES / "moe_swiglu.mlir", {}, "a grouped GEMM on Blackwell"),
        (EXAMPLES / "fp8_block.mlir", {}, "only MX and NVFP4 scales"),
        (microscaled.PACKED_ALONG_N, {}, "pairs lie along K"),
        (product("ui8", "i8"), {}, "cannot mix i8 and ui8"),
        (DENSE["bytes"], {"arch": "sm_103a"}, "no integer GEMM on sm_103a"),
        (PLAIN, {"arch": "sm_120"}, "cannot build for sm_120"),
        (PLAIN, {"schedule": {"panel": 4}}, "cannot pin raster_swizzle"),
        (summing(70), {}, "64 visitors in an epilogue"),
        (summing(60), {}, "this many inputs"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 40 else "",
)
def test_what_it_cannot_do_is_located_and_names_the_other_backend(text, options, message):
    with pytest.raises(CompileError, match=rf':\d+:\d+: error: .*{message}; the "cutedsl" backend can'):
        lowered(text, **options)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"tile_m": 256, "cluster_m": 1}, "takes two SMs"),
        ({"tile_n": 96}, "tile_n must be one of 64, 128, 192, 256"),
        ({"pingpong": True}, "pingpong must be false"),
        ({"mainloop": "wgmma"}, "mainloop=wgmma needs sm_90a"),
        ({"tile_m": 256, "tile_n": 256, "stages": 9}, "9 stages need more"),
    ],
)
def test_impossible_schedules_say_why(schedule, message):
    with pytest.raises(CompileError, match=message):
        lowered(PLAIN, schedule=schedule)


def test_explain_shows_the_routes_and_the_cuts():
    sizes = {"B": 2, "M": 4096, "N": 4096, "K": 512}
    report = explain(parse(EVERY_NODE), sizes=sizes, backend="evt", arch="sm_100a")
    assert "1 kernel for sm_100a" in report and "256x256" in report and "cluster 2x2" in report
    del sizes["B"]
    report = explain(
        parse(EXAMPLES / "softmax.mlir"), sizes=sizes | {"N": 512}, backend="evt", arch="sm_100a"
    )
    assert "this target's epilogue has only pointwise ops" in report
