"""Scatters, and the passes for gathered operands, ranges, sums and norms, in the interpreter."""

import os
import re

import numpy as np
import pytest
from end_cases import (
    GATHERED_WGRAD,
    LORA,
    MOE_COMBINE,
    MOE_GATHER,
    NORM_LINEAR,
    QKV,
    RANGES,
    SCATTER_CORNERS,
    THREE_TERMS,
)
from fgc.compiler import CompileError, compile, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import Mismatch, check
from fgc.compiler.driver.build import launch_footprints
from fgc.compiler.driver.explain import explain
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fused_ends import awkward_inputs, fused, random_ends
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_cuda import builds_named, driver, empty
from test_sums_of_sizes import function

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 20))
SIZES = {"M": 20, "N": 32, "K": 24, "D": 8, "R": 8, "G": 2, "S": 30, "T": 10}
SCATTERED = "%d: tensor<S x N x f32>, %i: tensor<M x i32>, %r: tensor<M x N x f32>"


def scatter(attributes="", arguments=SCATTERED):
    return function(f"%y = epi.scatter %d, %i, %r {attributes}; epi.return %y", arguments)


def checked(text, module, sizes=SIZES, **options):
    """The lowered module, whose results must be right for the text."""
    lowered, args = lower(module, **options), awkward_inputs(program := parse(text), sizes, 0)
    check(program, args, interpret(lowered.module, *args), fast_math=options.get("fast_math", False))
    return lowered


@settings(max_examples=COUNT, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from(["sm_90a", "sm_80"]))
def test_random_programs(seed, arch):
    text, sizes, fast_math = random_ends(seed, most=40)
    module = parse(print_ir(fused(text, arch, fast_math=fast_math)))
    checked(text, module, sizes, arch=arch, fast_math=fast_math)


def test_random_programs_have_every_feature():
    texts = "".join(print_ir(fused(random_ends(seed).text)) for seed in range(36))
    assert all(
        each in texts for each in ("addend", "gather_a", "origin_b", "joined", "guarded", "scatter_add")
    )


@pytest.mark.parametrize(
    ("text", "launches", "workspace"),
    [(LORA, 2, ["bf16"]), (MOE_GATHER, 1, []), (GATHERED_WGRAD, 1, []), (THREE_TERMS, 1, []), (QKV, 3, [])],
    ids=["LoRA", "gather", "gather along K", "three terms", "QKV and two copies"],
)
def test_nothing_large_is_materialised(text, launches, workspace):
    plan = checked(text, fused(text)).plan
    assert len(plan.launches) == launches
    assert [str(each.element) for each in plan.buffers if each.role == "workspace"] == workspace


def test_equal_parts_that_are_joined_again_are_ranges():
    text = function(
        "%z = epi.matmul %x, %w; %a, %b, %c = epi.split %z {axis = 1}; %ab = epi.concat %a, %b {axis = 1}; "
        '%q = epi.reduce %ab {kind = "max", axes = [0]}; %v = epi.relu %c; epi.return %q, %v',
        "%x: tensor<64 x K x bf16>, %w: tensor<K x 3*N x bf16>",
    )
    gemms = checked(text, fused(text)).gemms
    assert [(str(each.domain["n"]), each.accumulators) for each in gemms] == [("2*N", 1), ("N", 1)]


@pytest.mark.parametrize(
    "body",
    [
        "%p = epi.slice %z {axis = 1, start = 0, stop = 5}; "
        "%q = epi.slice %z {axis = 1, start = 4, stop = 8}",
        "%p = epi.slice %z {axis = 1, start = 0, stop = 5}; %q = epi.neg %z",
    ],
    ids=["overlapping", "also used whole"],
)
def test_slices_are_not_hoisted_where_work_would_repeat(body):
    arguments = "%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>"
    run_pipeline(
        module := parse(function(f"%z = epi.matmul %x, %w; {body}; epi.return %p, %q", arguments)),
        "hoist-slices",
    )
    assert print_ir(module).count("epi.matmul") == 1


@pytest.mark.parametrize(
    "text", [LORA, MOE_GATHER, RANGES, MOE_COMBINE], ids=["sum", "gather", "ranges", "add"]
)
def test_evt_takes_further_kernels_for_what_was_fused_for_the_default_backend(text):
    run_pipeline(module := parse(text), "hoist-slices,sum-matmuls,fuse-operands,contract-outputs")
    checked(text, module, backend="evt")


@pytest.mark.parametrize("text", [LORA, MOE_GATHER, RANGES], ids=["sum", "gather", "ranges"])
def test_evt_refuses_such_tile_ir(text):
    with pytest.raises(CompileError, match="the evt backend cannot"):
        lower(fused(text), backend="evt")


def test_a_moved_norm_is_right_only_under_fast_math():
    module = checked(NORM_LINEAR, fused(NORM_LINEAR, fast_math=True), fast_math=True).module
    args = random_inputs(program := parse(NORM_LINEAR), SIZES)
    with pytest.raises(Mismatch):
        check(program, args, interpret(module, *args))
    with pytest.raises(Mismatch):
        check(program, args, (interpret(module, *args) * 1.1).astype("bfloat16"), fast_math=True)


def test_between_two_gemms_a_moved_norm_takes_no_pass_over_memory():
    first = "%h: tensor<M x D x bf16>, %v: tensor<D x K x bf16>"
    text = NORM_LINEAR.replace("%x: tensor<M x K x bf16>", first).replace(
        "  %square =", "%x = epi.matmul %h, %v\n%square ="
    )
    lowered = checked(text, fused(text, fast_math=True), fast_math=True)
    (rows,) = (each for each in lowered.module.ops.first.kernels if not each.is_gemm)
    assert "K" not in map(str, rows.domain.values())


def test_an_f16_norm_stays_where_it_is():
    run_pipeline(module := parse(text := NORM_LINEAR.replace("bf16", "f16")), "move-row-scales")
    assert print_ir(module) == print_ir(parse(text))


def test_the_checker_lets_a_small_term_err_with_a_large_one_but_keeps_exact_sums_exact():
    arguments = ", ".join(f"%{name}: tensor<8 x 8 x bf16>" for name in "abcd")
    module = parse(
        function(
            "%p = epi.matmul %a, %b; %q = epi.matmul %c, %d; %y = epi.add %p, %q; epi.return %y", arguments
        )
    )
    ones = np.ones((8, 8), "bfloat16")
    small = ones * np.array(2.0**-24, "bfloat16")
    check(module, [ones, ones, ones, small], np.full((8, 8), 8 - 2.0**-20, np.float32))
    for args, wrong in (([ones, ones, ones, small], 8.001), ([ones] * 4, 16 - 2.0**-20)):
        with pytest.raises(Mismatch):
            check(module, args, np.full((8, 8), wrong, np.float32))


@pytest.mark.parametrize(
    ("attributes", "wanted"), [("", [20, 2, 50]), ('{combine = "add"}', [21, 2, 63])], ids=["replace", "add"]
)
def test_indices_that_are_out_of_range_or_repeat(attributes, wanted):
    module = parse(scatter(attributes))
    args = np.float32([[1], [2], [3]]), np.int32([2, 0, -1, 3, 2]), np.float32([[10], [20], [30], [40], [50]])
    for each in (module, lower(module).module):
        assert interpret(each, *args).ravel().tolist() == wanted


def test_the_checker_allows_any_of_the_rows_with_one_index():
    module, args = parse(scatter()), [np.float32([[1]]), np.int32([0, 0]), np.float32([[10], [20]])]
    for right in (10, 20):
        check(module, args, np.float32([[right]]))
    with pytest.raises(Mismatch):
        check(module, args, args[0])


def test_one_index_is_out_of_range_for_each_table_by_itself():
    text = function(
        "%a = epi.gather %long, %i; %b = epi.gather %short, %i; %c = epi.gather %one, %i; "
        "%s = epi.add %a, %b; %y = epi.add %s, %c; epi.return %y",
        "%long: tensor<S x f32>, %short: tensor<T x f32>, %one: tensor<1 x f32>, %i: tensor<M x i64>",
    )
    args = np.float32([1, 2, 3, 4]), np.float32([10, 20]), np.float32([100]), np.int64([0, 1, 2, 3, 4, -1])
    assert interpret(lower(parse(text)).module, *args).tolist() == [111, 22, 3, 4, 0, 0]


def test_a_destination_that_is_read_again_cannot_be_overwritten(monkeypatch, tmp_path):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    builds_named(monkeypatch)
    tensors = empty((4, 8), "float32"), empty((2,), "int32"), empty((2, 8), "float32")
    compile(scatter(), arch="sm_90a")(*tensors, out=tensors[0])
    assert len(driver().take()) == 1
    compile(scatter(), arch="sm_90a")(*tensors)
    assert len(driver().take()) == 2  # the copy too
    again = function("%y = epi.scatter %d, %i, %r; %z = epi.sub %y, %d; epi.return %y, %z", SCATTERED)
    with pytest.raises(ValueError, match="result 0 needs memory of its own"):
        compile(again, arch="sm_90a")(*tensors, out=[tensors[0], None])


@pytest.mark.parametrize(
    ("attributes", "old", "new", "message"),
    [
        ("", "M x N x f32", "M x N x bf16", r"must be tensor<M x N x f32>, not tensor<M x N x bf16>"),
        ("", "M x N x f32", "N x M x f32", r"must be tensor<M x N x f32>"),
        ("", "M x i32", "M x f32", "must hold integers"),
        ("", "S x N x f32", "f32", "needs at least one axis"),
        ('{combine = "max"}', "", "", 'one of "replace", "add"'),
        ('{combine = "add"}', "S x N x f32", "S x N x i32", "cannot add f32 to i32"),
        ('{combine = "add"}', "S x N x f32", "S x N x f8E4M3FN", "adds to f32, f16, bf16, i32 or i64"),
    ],
)
def test_mistakes_are_located(attributes, old, new, message):
    with pytest.raises(CompileError, match=rf"<input>:2:\d+: error: .*{message}"):
        parse(scatter(attributes, SCATTERED.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (LORA, "depth = R", "depth = K", "'a' runs over K elements"),
        (THREE_TERMS, "depth = D", "depth = D, factor = 3.0", "first tile.addend can be scaled"),
        (MOE_GATHER, 'gather_a = "m"', 'gather_a = "k"', "needs a vector of K integers"),
        (RANGES, "origin_b = [0, N - R]", "origin_b = [0, N]", r"runs to N \+ R along an axis of N"),
        (RANGES, "shape = [S, R]", "shape = [S, N]", "tile.copy needs tensor<S x N x f32>"),
        (LORA, "k = K}, boundary", "k = K}, joined = true, boundary", "on which it does not depend"),
    ],
    ids=range(6),
)
def test_the_verifier_refuses_edits_that_cannot_work(text, old, new, message):
    printed = print_ir(fused(text))
    assert old in printed
    with pytest.raises(CompileError, match=message):
        parse(printed.replace(old, new))


def test_joined_gemms_compile_and_are_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    builds_named(monkeypatch)
    sizes = {"M": 64, "N": 6144, "K": 4096, "R": 1024, "S": 4096}
    assert compile(RANGES, shapes=[sizes]).launches == 1
    headings = re.findall(r"^kernel .*", explain(parse(RANGES), sizes=sizes), re.M)
    assert headings == [
        "kernel 0: copies %cache to result 1, unless they are one tensor (line 8)",
        "kernel 1: GEMM over m = M, n = N - R, k = K",
        "kernel 1, also: GEMM over m = M, n = R, k = K",
    ]


@pytest.mark.parametrize(
    ("text", "arch"),
    [(THREE_TERMS, "sm_90a"), (GATHERED_WGRAD, "sm_90a"), (RANGES, "sm_90a"), (MOE_GATHER, "sm_80")],
    ids=["sum", "gather along K", "ranges", "gather on SM80"],
)
def test_ptxas_neither_spills_nor_serialises(text, arch):
    plan = lower(fused(text, arch), arch=arch, schedule={"tile_m": 128, "tile_n": 128}).plan
    assert {(each.stack_bytes, each.serialised) for each in launch_footprints(plan)} == {(0, False)}


def test_slices_are_hoisted_past_a_batch_s_reshape_and_a_value_that_is_used_twice():
    text = function(
        "%z = epi.matmul %x, %w; %s = epi.silu %z; %r = epi.reshape %s : tensor<4 x M/4 x N x f32>; "
        "%p, %q = epi.split %r {axis = 2, sizes = [5, N - 5]}; epi.return %p, %q",
        "%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>",
    )
    assert [str(each.domain["n"]) for each in checked(text, fused(text)).gemms] == ["5", "N - 5"]


@pytest.mark.parametrize("name", SCATTER_CORNERS)
@pytest.mark.parametrize("backend", ["cutedsl", "evt"])
def test_scatters_among_other_ops(name, backend):
    checked(SCATTER_CORNERS[name], fused(SCATTER_CORNERS[name], backend=backend), backend=backend)
