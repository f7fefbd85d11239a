"""Which mainloop and backend a GEMM gets on the `tcgen05` targets, and what `fgc explain` says of it."""

import dataclasses
import pickle
import re
from pathlib import Path

import microscaled
import mock_cuda
import pytest
from fgc.compiler import CompileError, compile, parse, print_ir, run_pipeline
from fgc.compiler.driver.explain import explain
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.recipe import Recipe
from fgc.compiler.driver.variants import variants_of
from fgc.compiler.tuning import file
from fgc.compiler.tuning.space import resolved
from fgc.runtime import gpus
from sm100_programs import PINNED

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"M": 4096, "N": 1024, "K": 1024}


@pytest.fixture(autouse=True)
def _b200(monkeypatch, tmp_path):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(gpus, "capabilities", lambda ask_another=True: [100])
    monkeypatch.setattr(Program, "lower_checked", Program.lower)
    mock_cuda.builds_named(monkeypatch)


def example(name):
    return (EXAMPLES / f"{name}.mlir").read_text()


def mainloops(lowered):
    return [gemm.attr("schedule").given["mainloop"] for gemm in lowered.gemms]


def fallbacks(module, sizes=None, **options):
    sizes = {name: (sizes or SIZES).get(name, 256) for name in Program(module).size_names}
    report = explain(module, sizes=sizes, **options)
    reasons = re.findall(r"^  fallback  (.*)", report, re.M)
    assert len(reasons) == report.count("on mma.sync")
    return reasons


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.mlir")))
def test_no_example_takes_more_kernels_than_on_hopper(name):
    module = parse(example(name))
    hopper, blackwell = (Program(module, arch=arch).unscheduled.launched for arch in ("sm_90a", "sm_100a"))
    assert len(blackwell) <= len(hopper)


@pytest.mark.parametrize(
    ("text", "arch", "lacking"),
    [
        (example("int8_zero_point"), "sm_103a", "integers on sm_103a"),
        (microscaled.PACKED_ALONG_N, "sm_100a", "an fp4 operand whose last axis is not K"),
        (
            microscaled.PROGRAMS["groups of K plain"],
            "sm_110a",
            "fp4 or microscaled operands in groups along K",
        ),
    ],
    ids=["integers", "fp4", "groups"],
)
def test_operands_that_it_lacks_fall_to_sm80_unless_it_is_pinned(text, arch, lacking):
    assert fallbacks(parse(text), arch=arch) == [f"tcgen05 cannot take {lacking}"]
    with pytest.raises(CompileError, match=f"cannot take {lacking}; mainloop=mma_sync can"):
        compile(text, arch=arch, schedule=PINNED)


def test_a_prologue_falls_to_sm80_and_stays_unfused_if_it_is_pinned():
    (reason,) = fallbacks(parse(example("w8a16")))
    assert reason == "tcgen05 cannot take an operand that a prologue computes"
    run_pipeline(marked := parse(example("w8a16")), "fuse-prologues")
    assert mainloops(lower(marked, arch="sm_100a", schedule=PINNED)) == ["tcgen05"]


def test_fusion_counts_on_clusters_only_where_the_gemm_will_have_them():
    text = """
    epi.func @f(%x: tensor<M x K x i8>, %w: tensor<K x 1024 x i8>) {
      %acc = epi.matmul %x, %w
      %top = epi.reduce %acc {kind = "max", axes = [-1]}
      %y = epi.sub %acc, %top
      epi.return %y
    }"""
    b200, b300 = (lower(parse(text), arch=arch) for arch in ("sm_100a", "sm_103a"))
    assert (mainloops(b200), len(b200.plan.launches)) == (["tcgen05"], 1)
    assert (mainloops(b300), len(b300.plan.launches)) == (["mma_sync"], 2)


@pytest.mark.parametrize(
    ("name", "pins", "reason"),
    [
        ("plain", {"tile_m": 64}, "on tcgen05, no schedule has tile_m=64: .* only tile_m=128"),
        ("softmax", {"tile_m": 64}, "on tcgen05, no schedule has tile_m=64"),
        ("plain", {"warps_m": 2}, "mainloop=mma_sync is pinned"),
    ],
)
def test_pins_that_it_lacks_fall_to_sm80(name, pins, reason):
    (given,) = fallbacks(parse(example(name)), schedule=pins)
    assert re.match(reason, given)


def test_pins_that_only_cutlass_has_get_it_unless_a_backend_is_named():
    module, pins = parse(example("plain")), {"tile_m": 256, "cluster_m": 2}
    assert variants_of(module, [], schedule=pins).program.backend == "evt"
    assert variants_of(module, [], schedule=pins | PINNED).program.backend == "evt"
    assert variants_of(module, [], schedule=PINNED).program.backend == "cutedsl"
    with pytest.raises(CompileError, match="only tile_m=128"):
        compile(module, backend="cutedsl", schedule=pins)


def test_an_unaligned_operand_is_copied_only_where_that_pays():
    module = parse(example("plain"))
    small, large = ({"M": size, "N": size, "K": size + 1} for size in (64, 8192))
    assert fallbacks(module, small) == ["tcgen05 would need a copy of an unaligned operand"]
    assert fallbacks(module, large) == []


@pytest.mark.parametrize(("backend", "kernel_class"), [("cutedsl", "Sm100Gemm"), ("evt", "cutlass::")])
def test_a_tcgen05_schedule_is_cutlass_s_unless_its_function_names_the_default_backend(backend, kernel_class):
    passes = f"convert-epi-to-tile,select-schedule{{target=sm_100a{', backend=evt' * (backend == 'evt')}}}"
    run_pipeline(module := parse(example("plain")), passes)
    text = re.sub(r', backend = "evt"|backend = "evt", ', "", print_ir(module))
    assert ("backend" in text) == (backend == "cutedsl")
    assert kernel_class in variants_of(parse(text), []).program.general.plan.launches[0].source


@pytest.mark.parametrize(
    ("arch", "backend", "pins"),
    [("sm_100a", "evt", {}), ("sm_100", "cutedsl", {}), ("sm_100a", "cutedsl", {"mainloop": "mma_sync"})],
)
@pytest.mark.filterwarnings("error")
def test_a_tuning_file_gets_the_kernels_that_it_was_made_for(arch, backend, pins, tmp_path):
    module, path = parse(example("softmax")), tmp_path / "tuning.json"
    made = variants_of(module, [], arch=arch, backend=backend, schedule=pins | {"tile_n": 64})
    schedules = list(resolved(made.program, made.general))
    entry = file.Entry(
        "softmax", backend, arch, False, False, {}, 0, "B200", [SIZES], schedules, made.program.text
    )
    path.write_text(file.text_of([dataclasses.asdict(entry)]))
    variants = variants_of(module, [], tuning=path)
    assert (variants.program.arch, variants.program.backend) == (arch, backend)
    assert resolved(variants.program, variants.for_contiguous(SIZES)) == schedules


def test_a_pickle_keeps_the_choice_and_an_older_one_loads():
    recipe = compile(example("softmax"), schedule={"tile_m": 64})._build
    (variants,) = pickle.loads(pickle.dumps(recipe)).targets()
    assert mainloops(variants.program.general) == ["mma_sync"]
    targets = [{"arch": "sm_100", "backend": "cutedsl", "why_not_evt": "there is no nvcc"}]
    (older := Recipe.__new__(Recipe)).__setstate__(recipe.__getstate__() | {"targets": targets})
    assert older.targets()[0].program.arch == "sm_100"
