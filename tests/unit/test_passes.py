"""Each pass rewrites the IR, and the next reads only that."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from edits import FUSION, PAIRS, alternating_reductions, edited
from fgc.compiler import CompileError, compile, emitted_source, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.variants import variants_of
from fgc.compiler.inputs import random_inputs
from fgc.compiler.syntax.generic import print_generic
from fgc.dialects import epi
from fgc.dialects.registry import context
from geometries import CASES, case, grouped
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_cuda import builds_named
from programs import FEATURES, random_program
from xdsl.parser import Parser
from xdsl.passes import ModulePass
from xdsl.printer import Printer

EXAMPLES = Path(__file__).parents[2] / "examples"
STAGES = ["set-target", "decompose, canonicalize, cse", *FUSION, "convert-epi-to-tile", "assign-sweeps"]
STAGES += ["select-schedule", "place-reductions"]


def sources(lowered):
    return "\n\n".join(launch.source for launch in lowered.plan.launches)


@pytest.mark.parametrize(("edit", "name"), PAIRS)
@pytest.mark.parametrize("backend", ["cutedsl", "evt"])
def test_an_edit_changes_the_kernels_and_keeps_the_results(edit, name, backend):
    text, sizes, _ = CASES[name]
    source, lowered = parse(text), lower(edited(text, edit, backend=backend), backend=backend)
    assert sources(lowered) != sources(lower(source, backend=backend))
    args = random_inputs(source, sizes, 0)
    check(source, args, interpret(lowered.module, *args))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sets(st.sampled_from(FEATURES), min_size=1),
    st.sets(st.sampled_from(FUSION[:3])),
)
def test_any_fusion_passes_may_be_left_out(seed, features, skipped):
    text, sizes, _ = random_program(seed, features, max_size=200)
    source, module = parse(text), parse(text)
    run_pipeline(module, [each for each in FUSION if each not in skipped])
    args = random_inputs(source, sizes, seed)
    check(source, args, interpret(lower(module).module, *args))
    check(module, args, interpret(source, *args))


@pytest.mark.parametrize("name", ["swiglu_quant", "cross_entropy", "gated_mlp", "moe_fp8_bias", "mxfp8"])
def test_ir_of_any_stage_compiles_to_the_same_source(name):
    module = parse(EXAMPLES / f"{name}.mlir")
    wanted = lower(module).plan
    for stage in STAGES:
        run_pipeline(module, stage)
        plan = lower(parse(print_ir(module))).plan
        assert [len(each.source.splitlines()) for each in plan.launches] == [
            len(each.source.splitlines()) for each in wanted.launches
        ]
        assert [each.views for each in plan.launches] == [each.views for each in wanted.launches]


@pytest.mark.parametrize("name", ["swiglu_quant", "cross_entropy", "moe_fp8_bias", "rope_gather", "mxfp8"])
@pytest.mark.parametrize(
    "last", [["emit-cutedsl"], ["convert-tile-to-evt", "emit-evt"]], ids=["cutedsl", "evt"]
)
def test_xdsl_s_generic_form_carries_every_stage(name, last):
    module = parse(EXAMPLES / f"{name}.mlir")
    for stage in [f"set-target{{backend={last[-1].removeprefix('emit-')}}}", *STAGES, *last]:
        run_pipeline(module, stage)
        Printer(text := io.StringIO(), print_generic_format=True).print_op(module)
        assert Parser(context(), text.getvalue()).parse_module().is_structurally_equivalent(module)
        assert print_generic(parse(text.getvalue())) == print_generic(module)


def test_special_numbers_survive_the_generic_form():
    module = parse(
        case("%a = max %acc, -inf; %b = add %a, nan; %c = mul %b, 1e-45; %y = sub %c, -0.0; return %y").text
    )
    assert print_ir(parse(print_generic(module))) == print_ir(module)


@dataclass(frozen=True)
class Halve(ModulePass):
    """Halves each sigmoid, wherever it stands."""

    name = "halve"

    def apply(self, ctx, op):
        for each in [each for each in op.walk() if each.name == "epi.sigmoid"]:
            half = epi.ConstantOp.build([], {"value": 0.5}, location=each.location)
            product = epi.POINTWISE["mul"].build([each.result, half.result], location=each.location)
            each.result.replace_uses_with_if(
                product.result, lambda use, new=product: use.operation is not new
            )
            each.parent.insert_ops_after([half, product], each)


@pytest.mark.parametrize("position", range(2, len(STAGES) + 1), ids=STAGES[1:])
def test_a_user_s_pass_is_honoured_after_any_stage(position):
    source, module = (parse(EXAMPLES / "swiglu.mlir") for _ in range(2))
    run_pipeline(module, [*STAGES[:position], Halve()])
    args = random_inputs(source, {"M": 40, "N": 64, "K": 24}, 0)
    got, plain = interpret(lower(module).module, *args), interpret(source, *args)
    np.testing.assert_array_equal(got.astype(np.float32), plain.astype(np.float32) / 2)


def test_ops_added_between_kernels_get_kernels_of_their_own():
    module = parse(CASES["a second matmul"].text)
    run_pipeline(module, FUSION)
    first, second = module.ops.first.kernels
    negated = epi.POINTWISE["neg"].build([first.results[0]])
    narrowed = epi.POINTWISE["cast"].build([negated.result], {"to": first.results[0].type.element})
    first.results[0].replace_uses_with_if(narrowed.result, lambda use: use.operation is not negated)
    second.parent.insert_ops_before([negated, narrowed], second)
    source, lowered = parse(CASES["a second matmul"].text), lower(module)
    args = random_inputs(source, CASES["a second matmul"].sizes, 0, dyadic=True)
    assert len(lowered.plan.launches) == 3
    np.testing.assert_array_equal(interpret(lowered.module, *args), -interpret(source, *args))


@pytest.mark.parametrize("name", [name for name in CASES if "parts in runs" in name or "halves" in name])
def test_a_gemm_that_the_target_cannot_hold_is_unfolded(name):
    text, sizes, _ = CASES[name]
    source, module = parse(text), parse(text)
    run_pipeline(module, FUSION[:3])
    assert "epi.gemm" in print_ir(module)
    args = random_inputs(source, sizes, 0)
    check(source, args, interpret(lower(module, arch="sm_100a", backend="evt").module, *args))


TARGETS = [
    ("sm_90a", "cutedsl"),
    ("sm_90a", "evt"),
    ("sm_80", "cutedsl"),
    ("sm_86", "cutedsl"),
    ("sm_120", "cutedsl"),
    ("sm_100", "cutedsl"),
    ("sm_100a", "evt"),
]


@pytest.mark.parametrize(("arch", "backend"), TARGETS)
@pytest.mark.parametrize("name", ["layernorm", "swiglu_quant", "192 x 192 blocks"])
def test_the_compile_pass_prints_what_compile_builds(name, arch, backend, monkeypatch, tmp_path):
    built = []

    def record(plan):
        """Empties the cache, or two variants with the same kernels would be built once."""
        built.append(plan)
        monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / str(len(built))))

    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fgc.compiler.driver.libraries.job_count", lambda: 1)  # `built` keeps their order
    builds_named(monkeypatch, record=record)
    text = grouped(192, 192).text if " " in name else (EXAMPLES / f"{name}.mlir").read_text()
    compile(text, arch=arch, backend=backend, fast_math=True, shapes=[{"M": 192, "N": 1536, "K": 512}])
    for plan, shape in zip(built, ["", "M=192, N=1536, K=512"], strict=True):
        run_pipeline(
            module := parse(text),
            f'compile{{target={arch}, backend={backend}, fast_math=true, shape="{shape}"}}',
        )
        assert emitted_source(module) == "\n\n".join(launch.source for launch in plan.launches)


def test_the_compile_pass_takes_each_function_alone(monkeypatch):
    builds_named(monkeypatch)
    texts = [(EXAMPLES / f"{name}.mlir").read_text() for name in ("plain", "softmax")]
    run_pipeline(module := parse("\n".join(texts)), "compile")
    alone = (sources(variants_of(parse(text), []).program.general) for text in texts)
    assert emitted_source(module) == "\n\n".join(alone)


@pytest.mark.parametrize("options", ["target=sm_80", "backend=evt", "mainloop=mma_sync", "warps_n=2"])
def test_a_target_named_at_select_schedule_reaches_fusion(options):
    module = parse(EXAMPLES / "layernorm.mlir")
    run_pipeline(module, [*FUSION, "convert-epi-to-tile", f"select-schedule{{{options}}}"])
    assert len(module.ops.first.kernels) == 2


def test_a_block_that_only_one_backend_holds_is_a_second_kernel_on_the_other():
    text, sizes, _ = grouped(192, 192)
    source = parse(text)
    assert len(lower(source).plan.launches) == 1
    lowered, args = lower(source, backend="evt"), random_inputs(source, sizes, 0)
    assert "needs tile_n = 192; the limit is 128 with tile_m = 192" in lowered.module.ops.first.kernels[
        1
    ].attr("boundary")
    check(source, args, interpret(lowered.module, *args))


def test_printed_code_grows_linearly_with_a_chain_of_kernels():
    short, long = (len(sources(lower(parse(alternating_reductions(count))))) for count in (20, 100))
    assert long < 5.5 * short
    source = parse(alternating_reductions(11))
    args = random_inputs(source, {"M": 9, "N": 12, "K": 8}, 0)
    check(source, args, interpret(lower(source).module, *args))


def test_a_printed_kernel_cannot_be_compiled():
    run_pipeline(
        module := parse(EXAMPLES / "plain.mlir"), "convert-epi-to-tile, select-schedule, emit-cutedsl"
    )
    with pytest.raises(CompileError, match="stop before the emit- pass"):
        compile(module)


@pytest.mark.parametrize(
    "function", [interpret, print_ir, emitted_source, lambda text: run_pipeline(text, "cse")]
)
def test_text_in_place_of_a_module_is_named(function):
    with pytest.raises(TypeError, match="needs a module, as parse gives, got str"):
        function("epi.func @f")


def test_a_pin_cannot_contradict_a_schedule_in_the_ir():
    module = lower(parse(EXAMPLES / "plain.mlir"), schedule={"tile_m": 128}).module
    assert len(lower(module, schedule={"tile_m": 128}).plan.launches) == 1
    with pytest.raises(CompileError, match="has a schedule already, so tile_m cannot be pinned"):
        lower(module, schedule={"tile_m": 64})
