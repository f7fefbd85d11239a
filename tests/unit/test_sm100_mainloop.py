"""fgc's own SM100 mainloop: in the emulator, with faults planted in it, and through the assembler."""

from pathlib import Path

import microscaled
import numpy as np
import pytest
from emulator import Emulated, Fault
from emulator.tracing import warp_function
from end_cases import CASES
from fgc.backends.cutedsl.core import tcgen05
from fgc.backends.cutedsl.core.dsl import as_value
from fgc.backends.cutedsl.core.pipeline import Pipeline, PipelineState
from fgc.backends.cutedsl.kernels import sm100_gemm
from fgc.backends.cutedsl.mainloop import sm100_accumulators
from fgc.backends.variant import parse_layouts
from fgc.compiler import parse
from fgc.compiler.check import Mismatch
from fgc.compiler.driver.build import launch_footprints
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fused_ends import awkward_inputs
from sm100_programs import ENDS, JOINED, ONE_SM, PINNED, TWO_SMS, for_hopper, random_case
from sm100_stand_in import CTA_BYTES, MOST_CTAS

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"M": 300, "N": 128, "K": 384, "G": 3}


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


@pytest.mark.parametrize("name", ENDS)
def test_sums_and_gathers(name):
    case = CASES[name]
    program, sizes, schedule = parse(case.text), case.all_sizes, PINNED | ENDS[name]
    emulated = Emulated(program, 4, arch="sm_100a", schedule=schedule, shapes=[sizes])
    assert any("t.addend(" in source or "t.gather(" in source for source in emulated.sources)
    emulated.checked(awkward_inputs(program, sizes, seed=1), program, padding=case.padding)


def test_joined_gemms_each_have_their_own_clusters():
    module, sizes = parse(JOINED), {"M": 300, "N": 72, "V": 40, "K": 128}
    emulated = Emulated(module, 4, arch="sm_100a", schedule=TWO_SMS)
    (source,) = emulated.sources
    assert source.count("Sm100Gemm(") == 2
    emulated.checked(random_inputs(module, sizes), module)


def test_the_epilogue_takes_unaligned_tensors_in_place():
    module, layouts = parse(example("residual")), parse_layouts("epilogue_unaligned")
    emulated = Emulated(module, arch="sm_100a", schedule=TWO_SMS, layouts=layouts)
    emulated.checked(random_inputs(module, {"M": 300, "N": 75, "K": 64}))
    assert len(emulated.launched) == 1 and "Sm100Gemm" in emulated.sources[0]


@pytest.mark.parametrize("seed", [1, 2])
def test_random_programs(seed):
    (text, sizes, fast_math), schedule = random_case(seed, max_size=64)
    run(text, schedule, sizes, multiprocessors=8, fast_math=fast_math)


def test_the_stand_in_for_an_h100_is_right_and_assembles():
    module, sizes = parse(microscaled.PROGRAMS["nvfp4 plain"]), {"M": 130, "N": 40, "K": 64}
    options = {"arch": "sm_100a", "schedule": PINNED | TWO_SMS, "shapes": [sizes]}
    plan = for_hopper(lower(module, **options).plan)
    assert all(launch_footprints(plan)) and all(each.is_cutedsl for each in plan.launches)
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
    (footprint,) = launch_footprints(lower(parse(example(name)), arch=arch).plan)
    assert footprint.stack_bytes == 0
