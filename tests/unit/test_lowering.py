"""Each stage from `epi` to scheduled `tile` IR keeps a program's meaning, and prints as it parses."""

from pathlib import Path

import numpy as np
import pytest
from corners import ENDS, PROGRAMS
from fgc.compiler import CompileError, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import gemms_of, lower
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from folded_batches import FOLDED
from folded_batches import SIZES as FOLDED_SIZES
from geometries import CASES, case
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import FEATURES, MAINLOOPS, random_program

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZE_CLASSES = ("general", "thin", "small", "deep", "vast", "tiny", "short")
STAGES = [
    "decompose",
    "canonicalize",
    "cse",
    "analyze-broadcast",
    "group-local-reduce",
    "contract-outputs",
    "partition-kernels",
    "convert-epi-to-tile",
    "select-schedule{size_class=CLASS}",
    "place-reductions",
]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sets(st.sampled_from(FEATURES), min_size=1), st.sampled_from(SIZE_CLASSES))
def test_random_programs_keep_their_meaning_through_every_pass(seed, features, size_class):
    text, sizes, _ = random_program(seed, features, max_size=200)
    source, module = parse(text), parse(text)
    args = random_inputs(source, sizes, seed, dyadic=seed % 2 == 0)
    for stage in STAGES:
        run_pipeline(module, stage.replace("CLASS", size_class))
        module = parse(printed := print_ir(module))
        assert print_ir(module) == printed
        check(source, args, interpret(module, *args))
    run_pipeline(module, "emit-cutedsl")
    assert print_ir(parse(printed := print_ir(module))) == printed


@pytest.mark.parametrize("mainloop", MAINLOOPS)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sets(st.sampled_from(FEATURES), min_size=1))
def test_every_mainloop_takes_random_epilogues(mainloop, seed, features):
    text, sizes, _ = random_program(seed, features, max_size=300, mainloop=mainloop)
    source = parse(text)
    args = random_inputs(source, sizes, seed, dyadic=seed % 2 == 0)
    check(source, args, interpret(parse(print_ir(lower(source).module)), *args))


@pytest.mark.parametrize("ends", ENDS, ids=str)
@pytest.mark.parametrize("name", ["moe_fp8_bias", "moe_wgrad"])
def test_any_group_ends(name, ends):
    module = parse(EXAMPLES / f"{name}.mlir")
    args = random_inputs(module, {"M": 300, "N": 32, "K": 300, "G": len(ends)}, 0)
    args[2] = np.array(ends, np.int32)
    check(module, args, interpret(lower(module).module, *args))


@pytest.mark.parametrize("name", CASES)
def test_geometry(name):
    text, sizes, launches = CASES[name]
    module = parse(text)
    lowered, args = lower(module), random_inputs(module, sizes, 0)
    assert len(lowered.plan.launches) == launches
    check(module, args, interpret(lowered.module, *args))


@pytest.mark.parametrize("name", PROGRAMS)
def test_corners(name):
    text, args = PROGRAMS[name]
    module = parse(text)
    check(module, args, interpret(lower(module).module, *args))


@pytest.mark.parametrize("name", ["rows and columns", "bounded rows, then their sum", "bounded columns"])
@pytest.mark.parametrize("empty", "MNK")
def test_empty_sizes(name, empty):
    module = parse(CASES[name].text)
    args = random_inputs(module, CASES[name].sizes | {empty: 0}, 0)
    check(module, args, interpret(lower(module).module, *args))


def _gemm(text, **options):
    return next(op for op in lower(parse(text), **options).module.walk() if isinstance(op, tile.GemmOp))


_LEADING = """epi.func @f(%x: tensor<B x S x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<BIAS x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}"""


@pytest.mark.parametrize(
    ("bias", "via"), [("N", "shared"), ("B x S x N", "tma"), ("B x 1 x N", "shared"), ("S x N", "plain")]
)
def test_leading_dimensions_become_rows(bias, via):
    gemm = _gemm(_LEADING.replace("BIAS", bias))
    assert (str(gemm.domain["m"]), gemm.all(tile.LoadOp)[0].attr("via")) == ("B*S", via)


@pytest.mark.parametrize(
    ("edits", "rows"),
    [
        ({"x S x": "x 512 x"}, "512"),
        ({"x S x": "x 16 x"}, "16*B"),
        ({"epi.return %y": "%t = epi.transpose %y\nepi.return %t"}, "S"),
        ({"epi.return %y": '%t = epi.reduce %y {kind = "sum", axes = [1]}\nepi.return %t'}, "S"),
        ({"S x K": "K x S", "%acc = epi.matmul %x": "%t = epi.transpose %x\n%acc = epi.matmul %t"}, "S"),
    ],
)
def test_a_batch_with_a_gate_stays_where_folding_it_gains_nothing(edits, rows):
    text = _LEADING.replace("BIAS", "B x 1 x N")
    for old, new in edits.items():
        text = text.replace(old, new)
    assert str(_gemm(text).domain["m"]) == rows


@pytest.mark.parametrize(
    ("arch", "backend"), [("sm_90a", "cutedsl"), ("sm_80", "cutedsl"), ("sm_90a", "evt"), ("sm_100a", "evt")]
)
@pytest.mark.parametrize("name", FOLDED)
def test_a_folded_batch_keeps_its_inputs_apart(name, arch, backend):
    module = parse(FOLDED[name])
    lowered = lower(module, arch=arch, backend=backend).module
    assert ("b" in gemms_of(lowered)[0].domain) == (arch == "sm_100a")  # its stock nodes take plain axes
    for sizes in FOLDED_SIZES[2:5]:
        args = random_inputs(module, sizes, 0)
        check(module, args, interpret(lowered, *args))


@pytest.mark.parametrize(
    ("body", "pairs"),
    [
        ("%y = add %acc, %r; return %y", {(3, 2)}),
        ("%y = add %acc, %r; return %acc, %y", {(4, 2)}),
        ("%t = transpose %r; %y = add %acc, %t; return %y", set()),
        ('%s = reduce %r {kind = "sum", axes = [1]}; %y = add %acc, %s; %z = add %y, %r; return %z', set()),
    ],
)
def test_a_result_may_overwrite_only_what_its_own_thread_has_read(body, pairs):
    text = case(body, arguments=", %r: tensor<M x M x f32>", w="M x K").text
    assert lower(parse(text)).plan.in_place == pairs


def test_more_inputs_than_shared_memory_holds_are_read_directly():
    count = 30
    arguments = "".join(f", %r{i}: tensor<M x N x f32>, %b{i}: tensor<N x f32>" for i in range(count))
    body = "".join(f"%s{i} = add %y{i}, %r{i}; %y{i + 1} = mul %s{i}, %b{i};" for i in range(count))
    text = case(f"%y0 = neg %acc; {body} return %y{count}", arguments=arguments).text
    assert {op.attr("via") for op in _gemm(text).all(tile.LoadOp)} == {"tma", "shared", "direct"}


def test_a_long_chain_needs_no_recursion():
    body = "".join(f"%y{i + 1} = add %y{i}, 1.0;" for i in range(3000))
    module = parse(case(f"%y0 = neg %acc; {body} return %y3000").text)
    args = random_inputs(module, {"M": 2, "N": 2, "K": 0}, 0)
    assert np.all(interpret(lower(module).module, *args) == 3000)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"tile": 128}, "no field 'tile'"),
        ({"cluster_m": True}, "cluster_m must be one of 1, 2, not True"),
        ({"pingpong": 1}, "pingpong must be true or false"),
        ({"tile_m": 256, "pingpong": True}, "does not fit the registers"),
        ({"tile_m": 128, "tile_n": 256, "pingpong": False, "stages": 5}, "5 stages"),
        ({"row_reduce": "cluster"}, "no literal size or bound; the limit is 2048 columns"),
        ({"split_k": 2, "cluster_m": 2}, "the cluster that splits K has one CTA"),
        ({"swap": 1}, "swap must be true or false"),
        ({"order": "hilbert"}, "raster_order must be one of .rows., .columns., not 'hilbert'"),
        ({"swap": True, "tile_m": 128, "pingpong": True}, "at most 64 where the operands are swapped"),
        ({"swap": True, "tile_n": 96}, "multiple of 64 where the operands are swapped"),
        ({"swap": False, "tile_m": 32}, "a multiple of 64 unless the operands are swapped"),
        ({"row_reduce": "fast"}, '"cluster" or "split"'),
    ],
)
def test_impossible_schedules_say_why(schedule, message):
    with pytest.raises(CompileError, match=message):
        lower(parse(CASES["unbounded rows, then a gate"].text), schedule=schedule)


def test_the_schedule_follows_the_sizes():
    module = parse(EXAMPLES / "residual.mlir")

    def chosen(m, n, k):
        (gemm,) = gemms_of(lower(module, shapes=[{"M": m, "N": n, "K": k}]).module)
        return gemm.attr("schedule")

    decoding, training = chosen(8, 2048, 8192), chosen(8192, 8192, 8192)
    assert decoding["swap"] and decoding["tile_m"] == 16 and decoding["split_k"] > 1
    assert not training["swap"] and training["tile_m"] >= 128 and training["split_k"] == 1


def test_a_dynamic_schedule_has_a_counter_that_each_call_clears():
    plan = lower(parse(EXAMPLES / "plain.mlir"), schedule={"dynamic": True}).plan
    (padding,) = plan.paddings
    assert padding.buffer in plan.launches[0].buffers and padding.written.literal == 0
    assert plan.buffers[padding.buffer].role == "workspace"


def test_names_stay_out_of_the_printed_code():
    text = """epi.func @class(%import: tensor<M x T x bf16>, %t: tensor<T x N x bf16>, %views: f32) {
      %scalar = epi.matmul %import, %t
      %cast = epi.mul %scalar, %views
      %0 = epi.add %cast, 1.0
      epi.return %0
    }"""
    code = compile(lower(parse(text)).plan.launches[0].source, "kernel", "exec")
    (program,) = (each for each in code.co_consts if getattr(each, "co_name", "") == "program")
    assert not {"scalar", "cast", "import"} & {*program.co_varnames, *program.co_cellvars}


@pytest.mark.parametrize("narrow", [None, "a", "gate", "up"])
def test_scales_are_staged_only_if_all_are_f32(narrow):
    a, gate, up = ("bf16" if name == narrow else "f32" for name in ("a", "gate", "up"))
    text = f"""
    epi.func @f(%x: tensor<M x 128 x f8E4M3FN>, %g: tensor<128 x 128 x f8E4M3FN>,
                %u: tensor<128 x 128 x f8E4M3FN>,
                %sx: tensor<M x 1 x {a}>, %sg: tensor<1 x 1 x {gate}>, %su: tensor<1 x 1 x {up}>) {{
      %gate = epi.scaled_matmul %x, %g, %sx, %sg {{block_a = [1, 128], block_b = [128, 128]}}
      %up = epi.scaled_matmul %x, %u, %sx, %su {{block_a = [1, 128], block_b = [128, 128]}}
      %y = epi.mul %gate, %up
      epi.return %y
    }}"""
    assert _gemm(text).attr("schedule")["staged_scales"] == (narrow is None)


def test_a_temporary_of_reduced_groups_is_not_padded():
    text = """
    epi.func @f(%x: tensor<M x N x 5 x f32>) {
      %sums = epi.reduce %x {kind = "sum", axes = [2]}
      %most = epi.reduce %sums {kind = "max", axes = [1]}
      epi.return %most
    }"""
    shapes = [" x ".join(map(str, each.shape)) for each in lower(parse(text)).plan.buffers]
    assert "M x N x 1" in shapes
