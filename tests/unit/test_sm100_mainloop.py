"""fgc's own SM100 mainloop: in the emulator, with faults planted in it, and through the assembler."""

from pathlib import Path

import microscaled
import numpy as np
import pytest
from emulator import Emulated, Fault
from emulator.tracing import warp_function
from fgc.backends.cutedsl.core import tcgen05
from fgc.backends.cutedsl.core.dsl import as_value
from fgc.backends.cutedsl.core.pipeline import Pipeline, PipelineState
from fgc.backends.cutedsl.kernels import sm100_gemm
from fgc.backends.cutedsl.mainloop import sm100_accumulators
from fgc.compiler import CompileError, parse, print_ir, run_pipeline
from fgc.compiler.check import Mismatch
from fgc.compiler.driver.build import launch_footprints
from fgc.compiler.driver.choice import program_on
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.program import Program
from fgc.compiler.inputs import random_inputs
from fused_ends import fused
from sm100_programs import PINNED, for_hopper, random_case
from sm100_stand_in import CTA_BYTES, MOST_CTAS

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"M": 300, "N": 128, "K": 384, "G": 3}
ONE_SM, TWO_SMS = ({"tile_n": 64, "cluster_m": ctas, "cluster_n": 1} for ctas in (1, 2))


def example(name):
    return (EXAMPLES / f"{name}.mlir").read_text()


def run(text, schedule, sizes=SIZES, multiprocessors=4, **options):
    module, given = parse(text), {"schedule": PINNED | schedule, "shapes": [sizes], **options}
    emulated = Emulated(module, multiprocessors, arch="sm_100a", **given)
    assert any("Sm100Gemm" in source for source in emulated.sources)
    emulated.checked(random_inputs(module, sizes))


@pytest.mark.parametrize(
    ("text", "schedule"),
    [
        (example("swiglu"), TWO_SMS | {"cluster_n": 2}),
        (example("wgrad"), TWO_SMS),
        (example("logsumexp"), ONE_SM | {"cluster_n": 2}),
        (example("fp8_block"), TWO_SMS),
        (example("moe_wgrad"), ONE_SM),
        (microscaled.PROGRAMS["nvfp4 blocked"], TWO_SMS | {"tile_n": 256}),
        (microscaled.PROGRAMS["gated plain"], TWO_SMS | {"tile_n": 128, "stages": 2}),
    ],
    ids=["gate", "MN-major", "reduction", "f32 scales", "groups of K", "NVFP4", "gated MXFP4"],
)
def test_kernels_are_right(text, schedule):
    run(text, schedule)


def test_scales_past_the_end_of_k_or_in_misaligned_rows():
    run(microscaled.PROGRAMS["mxfp8 plain"], ONE_SM, {"M": 70, "N": 40, "K": 224})


@pytest.mark.parametrize("seed", [1, 2])
def test_random_programs(seed):
    (text, sizes, fast_math), schedule = random_case(seed, max_size=64)
    run(text, schedule, sizes, multiprocessors=8, fast_math=fast_math)


def test_the_stand_in_for_an_h100_is_right_and_assembles():
    module, sizes = parse(microscaled.PROGRAMS["nvfp4 plain"]), {"M": 130, "N": 40, "K": 64}
    options = {"arch": "sm_100a", "schedule": PINNED | TWO_SMS, "shapes": [sizes]}
    assert all(launch_footprints(for_hopper(lower(module, **options).plan)))
    module, scratch = parse(example("wgrad")), np.full(MOST_CTAS * CTA_BYTES // 4, -1, np.int32)
    options["schedule"] |= {"tile_n": 32}
    emulated = Emulated(module, 4, lambda plan: for_hopper(plan, scratch.ctypes.data), [scratch], **options)
    emulated.checked(random_inputs(module, sizes))


_descriptor = tcgen05.Mma.descriptor


@pytest.mark.parametrize(
    ("holder", "name", "planted", "symptom"),
    [
        (
            Pipeline,
            "state_at",
            lambda _, at: PipelineState(at, as_value(1)),
            "under|deadlock|must be in|too many",
        ),
        (tcgen05.Mma, "descriptor", lambda *args: _descriptor(*args) ^ 1 << 7, "must be in"),
        (tcgen05, "DESCRIPTOR_VERSION", 0, "lacks its version"),
        (tcgen05, "free", lambda *_: None, "keeps its tensor memory"),
        (sm100_gemm, "epilogue_warp", lambda warp: warp, "another's lanes"),
        (sm100_accumulators, "leader_of", lambda _: None, "deadlock"),
    ],
    ids=["phase", "operand type", "version", "leak", "lanes", "release to the wrong CTA"],
)
def test_planted_faults_show(monkeypatch, request, holder, name, planted, symptom):
    warp_function.cache_clear()
    request.addfinalizer(warp_function.cache_clear)
    monkeypatch.setattr(holder, name, planted)
    with pytest.raises((Fault, Mismatch), match=symptom):
        run(example("plain"), TWO_SMS, {"M": 256, "N": 64, "K": 128})


@pytest.mark.parametrize(
    ("arch", "name"), [("sm_100a", "swiglu"), ("sm_103a", "nvfp4_linear"), ("sm_110a", "int8_zero_point")]
)
def test_each_target_assembles_with_no_spills(arch, name):
    (footprint,) = launch_footprints(lower(parse(example(name)), arch=arch, schedule=PINNED).plan)
    assert footprint.stack_bytes == 0


@pytest.mark.parametrize("name", ["swiglu", "layernorm", "logsumexp", "swiglu_quant", "moe_swiglu"])
def test_it_takes_no_more_kernels_than_hopper(name):
    launches = lower(module := parse(example(name)), arch="sm_100a", schedule=PINNED).plan.launches
    assert len(launches) <= len(lower(module).plan.launches)


def test_it_serves_only_where_it_is_pinned():
    module = parse(example("swiglu"))
    assert "Sm80Gemm" in lower(module, arch="sm_100a").plan.launches[0].source
    assert program_on(100, Program(module), "cutedsl").arch == "sm_100"
    assert program_on(100, Program(module, schedule=PINNED), "cutedsl").arch == "sm_100a"


def test_its_schedule_names_the_backend_as_released_ones_with_none_are_cutlass_s():
    passes = "convert-epi-to-tile,select-schedule{target=sm_100a, mainloop=tcgen05, tile_n=96}"
    run_pipeline(module := parse(example("swiglu")), passes)
    assert 'backend = "cutedsl"' in print_ir(module)
    run_pipeline(module := parse(print_ir(module)), "place-reductions,emit-cutedsl")
    assert "Sm100Gemm" in print_ir(module)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda: parse(example("plain")), {"arch": "sm_120"}, "needs sm_100a, sm_103a or sm_110a"),
        (lambda: parse(example("int8_zero_point")), {"arch": "sm_103a"}, "cannot take integers on sm_103a"),
        (lambda: parse(microscaled.PACKED_ALONG_N), {}, "whose last axis is not K; mainloop=mma_sync can"),
        (lambda: parse(microscaled.PROGRAMS["groups of K plain"]), {}, "in groups along K"),
        (lambda: fused(example("w4a16"), "sm_100a"), {}, "a gathered or computed operand"),
        (lambda: parse(example("plain")), {"schedule": PINNED | {"tile_m": 64}}, "only tile_m=128"),
    ],
)
def test_what_it_lacks_is_an_error(module, options, message):
    with pytest.raises(CompileError, match=message):
        lower(module(), **{"arch": "sm_100a", "schedule": PINNED} | options)
