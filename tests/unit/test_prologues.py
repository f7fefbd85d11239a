"""Operands that a mainloop computes: the pass, the schedules, the emulated kernels, and real builds."""

import os

import microscaled
import numpy as np
import pytest
from emulator import Emulated
from end_cases import EXAMPLES, LORA, NORM_LINEAR
from fgc.backends.cutedsl.build import build_cubins
from fgc.compiler import CompileError, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.cubins import footprints
from fgc.compiler.driver.explain import explain
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.program import Program
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from fused_ends import awkward_inputs, fused
from hypothesis import given, settings
from hypothesis import strategies as st
from prologues import CASES, FORMATS, LARGE_TABLE, QLORA, SIGNED, TEXTS, in_parts, random_prologue
from test_sums_of_sizes import function

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 15))
SIZES = {"M": 20, "N": 128, "K": 128, "G": 2, "S": 11, "R": 8}
W8 = "%x: tensor<M x K x bf16>, %w: tensor<K x N x i8>"


def checked(text, module, sizes=SIZES, **options):
    lowered, args = lower(module, **options), awkward_inputs(program := parse(text), sizes, 0)
    check(program, args, interpret(lowered.module, *args), fast_math=options.get("fast_math", False))
    return lowered


def emulated(text, sizes, **options):
    norm = text == NORM_LINEAR
    return Emulated(fused(text, fast_math=norm, few_rows=norm), fast_math=norm, shapes=[sizes], **options)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_one_launch_with_no_workspace(name):
    plan = checked(TEXTS[name], fused(TEXTS[name])).plan
    assert len(plan.launches) == 1 and not [each for each in plan.buffers if each.role == "workspace"]


@pytest.mark.parametrize(("rows", "tile_m", "mapped"), [(1, 16, True), (4096, 160, True), (4096, 256, False)])
@pytest.mark.parametrize("name", ["w4a16", "nf4", "moe_mxfp4"])
def test_tma_loads_the_weights_where_a_stage_has_long_lines_of_them(name, rows, tile_m, mapped):
    sizes = {"M": rows, "N": 4096, "K": 4096} | ({"G": 2} if name == "moe_mxfp4" else {})
    (launch,) = lower(fused(TEXTS[name]), shapes=[sizes], schedule={"tile_m": tile_m}).plan.launches
    assert {view.buffer for view in launch.views if view.optional} == ({1} if mapped else set())


def test_threads_copy_the_few_rows_of_a_norm():
    sizes = {"M": 16, "N": 6144, "K": 4096}
    (launch,) = lower(fused(NORM_LINEAR, fast_math=True, few_rows=True), shapes=[sizes]).plan.launches
    assert "t.prologue(" in launch.source and not any(view.optional for view in launch.views)


def test_a_norm_is_one_launch_only_for_few_rows():
    for few_rows, launches in ((True, 1), (False, 2)):
        module = fused(NORM_LINEAR, fast_math=True, few_rows=few_rows)
        assert len(checked(NORM_LINEAR, module, fast_math=True).plan.launches) == launches


def test_a_norm_s_sum_that_is_also_a_result_keeps_a_kernel_that_runs_with_no_columns():
    text = NORM_LINEAR.replace("epi.return %y", "epi.return %y, %inverse")
    module = fused(text, fast_math=True, few_rows=True)
    assert len(checked(text, module, SIZES | {"N": 0}, fast_math=True).plan.launches) == 2


@pytest.mark.parametrize(
    "text",
    [
        function(
            "%b = epi.cast %w {to = bf16}; %y = epi.matmul %x, %b; epi.return %y", W8.replace("i8", "f32")
        ),
        function("%s = epi.sin %w; %b = epi.cast %s {to = bf16}; %y = epi.matmul %x, %b; epi.return %y", W8),
        LARGE_TABLE,
        LORA,
    ],
    ids=["wider than the operand", "dear", "a large table", "from a GEMM"],
)
def test_what_would_not_gain_is_left(text):
    assert "prologue" not in print_ir(fused(text))


@pytest.mark.parametrize("name", microscaled.PROGRAMS)
def test_microscaled_products_move_to_wgmma(name):
    text = microscaled.PROGRAMS[name]
    sizes = {each: min(size, 40) if each in "MN" else size for each, size in microscaled.sizes(text).items()}
    lowered = checked(text, fused(text), sizes, shapes=[sizes])
    assert lowered.gemms[-1].attr("schedule")["mainloop"] == (
        "mma_sync" if "groups of K" in name else "wgmma"
    )


@pytest.mark.parametrize("name", ["nvfp4 blocked", "groups of rows plain", "gated blocked"])
def test_microscaled_products_in_the_emulator(name):
    program, sizes = parse(text := microscaled.PROGRAMS[name]), {"G": 2, "M": 9, "N": 140, "K": 104}
    emulated(text, sizes, multiprocessors=8).checked(random_inputs(program, sizes), program)


def test_evt_computes_the_operand_first():
    run_pipeline(module := parse(text := TEXTS["w4a16"]), "fuse-prologues")
    assert "epi.prologue" in print_ir(module)
    check(module, args := random_inputs(module, SIZES), interpret(module, *args))
    assert len(checked(text, module, backend="evt").plan.launches) == 2


def test_explain_names_the_inputs():
    assert "B from %w, %scale" in explain(fused(TEXTS["w4a16"]), sizes={"M": 1, "N": 256, "K": 256})


@pytest.mark.parametrize(
    ("text", "schedule", "message"),
    [
        (TEXTS["w4a16"], {"swap": False}, "a prologue needs swap for B"),
        (TEXTS["w4a16"], {"swap": True, "dynamic": True}, "leaves no producer warp"),
        (NORM_LINEAR, {"swap": False, "split_k": 2}, "sums need all of K"),
    ],
    ids=["swap", "dynamic", "split-K"],
)
def test_schedules_that_cannot_have_a_prologue_say_why(text, schedule, message):
    with pytest.raises(CompileError, match=message):
        lower(fused(text, fast_math=True, few_rows=True), schedule={"tile_m": 64, "tile_n": 64} | schedule)


@settings(max_examples=COUNT, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from(["sm_90a", "sm_80"]))
def test_random_programs(seed, arch):
    text, sizes, fast_math = random_prologue(seed, most=30)
    module = parse(print_ir(fused(text, arch, fast_math=fast_math, few_rows=True)))
    checked(text, module, sizes, arch=arch, fast_math=fast_math)


def test_gemms_of_one_a_stay_apart_if_only_one_gathers_b():
    arguments = f"{W8.replace('i8', 'bf16')}, %table: tensor<S x N x bf16>, %at: tensor<K x i32>"
    body = "%b = epi.gather %table, %at; %p = epi.matmul %x, %b; %q = epi.matmul %x, %w; %y = epi.mul %p, %q"
    text = function(f"{body}; epi.return %y", arguments)
    assert len(checked(text, fused(text)).gemms) == 2


@pytest.mark.parametrize("name", CASES)
def test_cases_in_the_emulator(name):
    case = CASES[name]
    program, sizes = parse(case.text), case.all_sizes
    kernel = emulated(case.text, sizes, schedule=case.schedule)
    assert len(kernel.sources) == 1
    kernel.checked(awkward_inputs(program, sizes, seed=1), program, padding=case.padding)


@pytest.mark.parametrize("element", ["bf16", "f16"])
@pytest.mark.parametrize("stored", ["f8E4M3FN", "f8E5M2", "i8"])
def test_packed_arithmetic_gives_the_bits_of_f32(stored, element):
    """A is one 1, so the result is a row of the operand. It has every code, NaN and infinity too."""
    arguments = f"%x: tensor<M x K x {element}>, %w: tensor<N x K x {stored}>, %s: tensor<N x 1 x {element}>"
    codes = "%c = epi.shr %w, 2; %q = epi.sub %c, 3" if stored == "i8" else "%q = epi.cast %w {to = f32}"
    body = f"{codes}; %p = epi.mul %q, %s; %b = epi.cast %p {{to = {element}}}; %bt = epi.transpose %b"
    text = function(f"{body}; %y = epi.matmul %x, %bt; epi.return %y", arguments)
    x, w, s = random_inputs(program := parse(text), sizes := {"M": 1, "N": 256, "K": 2})
    x[...], w.view(np.uint8)[...] = [[0, 1]], np.arange(256)[:, None] * [0, 1]
    kernel = emulated(text, sizes, schedule={"tile_m": 16, "tile_n": 64, "split_k": 1})
    assert "pairs.mul" in kernel.sources[0]
    np.testing.assert_array_equal(kernel.checked([x, w, s], program)[0], interpret(program, x, w, s))


@pytest.mark.parametrize(("stored", "tile_m"), [("f4E2M1FN", 32), ("f4E2M1FN", 48), ("i4", 32)])
def test_nibbles_give_the_bits_of_f32_under_every_power_of_two(stored, tile_m):
    """Each row of A is one 1, at another nibble of a lane's vector. K is shuffled in the shorter tile."""
    text = SIGNED.replace("i4>", f"{stored}>").replace("1 x bf16", "1 x f8E8M0FNU")
    x, w, s = random_inputs(program := parse(text), sizes := {"M": 32, "N": 256, "K": 256})
    x[...], s.view(np.uint8)[...] = np.eye(256)[np.arange(32) * 33 % 256], np.arange(256)[:, None, None]
    schedule = {"tile_m": tile_m, "tile_n": 128, "pingpong": False, "split_k": 1, "stream_k": False}
    kernel = emulated(text, sizes, schedule=schedule)
    assert "t.nibbles" in kernel.sources[0] and "pairs.power_of_two" in kernel.sources[0]
    np.testing.assert_array_equal(kernel.checked([x, w, s], program)[0], interpret(program, x, w, s))


def test_a_hand_written_prologue_may_read_a_large_table():
    text = LARGE_TABLE.replace("%acc = epi.matmul %x, %wt", "%b = epi.prologue %wt\n%acc = epi.matmul %x, %b")
    kernel = Emulated(module := parse(text), schedule={"tile_m": 16, "tile_n": 64, "split_k": 1})
    assert len(kernel.sources) == 1
    kernel.checked(random_inputs(module, {"M": 3, "N": 20, "K": 64, "S": 11}))


def test_ptxas_neither_spills_nor_serialises():
    shapes = {"w4a16": 1, "w4a16_swiglu": 4096}
    lowered = (
        lower(fused(TEXTS[name]), shapes=[{"M": m, "N": 28672, "K": 4096}]) for name, m in shapes.items()
    )
    for cubin in build_cubins([each.plan.launches[0].source for each in lowered], "sm_90a"):
        ((stack_bytes, _, serialised),) = footprints(cubin).values()
        assert (stack_bytes, serialised) == (0, False)


@pytest.mark.parametrize(
    ("name", "first", "launches"),
    [("nf4", 30, 1), ("gptq", 248, 1), ("gptq", 250, 2), ("w8a16_block", 128, 1), ("w8a16_block", 64, 2)],
)
def test_unequal_parts_share_a_launch_unless_they_cut_a_word_or_a_block(name, first, launches):
    lowered = checked(text := in_parts(name, first, 384 - first), parse(text))
    assert len(lowered.plan.launches) == launches and all(gemm.prologues for gemm in lowered.gemms)


def test_an_adapter_shares_the_accumulator_of_a_quantised_gemm():
    down, summed = checked(QLORA, parse(QLORA)).gemms
    assert not down.prologues and summed.prologues and summed.all(tile.AddendOp)


def test_a_gate_after_such_a_sum_gets_a_kernel_of_its_own():
    gated = "%gate, %up = epi.split %y {axis = 1}\n%h = epi.mul %gate, %up\nepi.return %h"
    lowered = checked(text := QLORA.replace("epi.return %y", gated), parse(text))
    assert len(lowered.plan.launches) == 3 and lowered.gemms[1].prologues


def test_qkv_with_packed_weights_is_one_launch():
    dequantise = "%scaled = epi.mul %q4, %s\n%w = epi.cast %scaled {to = bf16}\n%wt ="
    text = (EXAMPLES / "qkv.mlir").read_text().replace("%wt =", dequantise)
    packed = "%q4: tensor<6144 x K x i4>, %s: tensor<6144 x 1 x bf16>"
    text = text.replace("%w: tensor<6144 x K x bf16>", packed)
    gemms = lower(parse(text), shapes=[{"M": 8, "K": 4096, "S": 64}]).gemms
    assert [bool(gemm.attr("joined")) for gemm in gemms if gemm.prologues] == [False, True, True]


@pytest.mark.parametrize(
    ("origin", "message"),
    [("[76, 0]", "'index' runs to 96 along an axis of 95"), ("[75]", "one entry for each axis")],
)
def test_a_load_s_origin_is_verified(origin, message):
    text = print_ir(fused(in_parts("w4a16", 75, 20)))
    with pytest.raises(CompileError, match=message):
        parse(text.replace("origin = [75, 0]", f"origin = {origin}"))


@pytest.mark.parametrize("seed", [24, 48])
def test_a_split_that_may_cut_blocks_of_scales_is_a_kernel_of_its_own(seed):
    text, sizes, _ = random_prologue(seed, most=400)
    assert "epi.split" in text and "N/24" in text
    lowered = Program(parse(text)).general
    assert len(lowered.gemms[0].prologues) == 1 and len(lowered.plan.launches) == 2
    assert "may cut the words or the blocks" in explain(fused(text), sizes=sizes)
