"""The tuner with its real worker process, on a mock driver whose kernels behave as each test says."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fgc.backends.variant import Variant, parse_layouts
from fgc.compiler import CompileError, compile, parse
from fgc.compiler.driver.cubins import local_bytes
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.roofline import Gpu, Work
from fgc.compiler.driver.shapes import shrunk
from fgc.compiler.driver.variants import Variants
from fgc.compiler.tuning import trials
from fgc.compiler.tuning.agreement import disagreements
from fgc.compiler.tuning.search import Request, Tuner
from fgc.compiler.tuning.space import Space, resolved
from fgc.dialects.core.types import Element
from fgc.dialects.reference.types import DTYPES
from fgc.runtime import device
from fgc.tools.cli import main
from mock_cuda import builds_named, driver, empty, timing
from mock_cuda.timing import cubin

if device.device_count():
    pytest.skip("the real driver may be found before the mock", allow_module_level=True)

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = EXAMPLES / "plain.mlir"
SIZES = {"M": 512, "K": 64, "N": 256}
SHAPE = ["--shape", "M=512,N=256,K=64"]
CHAIN = """
epi.func @chain(%x: tensor<M x K x bf16>, %u: tensor<H x K x bf16>, %v: tensor<N x H x bf16>) {
  %ut = epi.transpose %u
  %wide = epi.matmul %x, %ut
  %h = epi.cast %wide {to = bf16}
  %vt = epi.transpose %v
  %acc = epi.matmul %h, %vt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}"""


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "PATIENCE", 2.0)
    return lambda kernel_for: timing.install(monkeypatch, tmp_path / "cache", kernel_for)


def search(kernels, by_swizzle, sizes=SIZES):
    """The untuned schedule is the key None. Each other candidate differs from it in `raster_swizzle`."""
    kernels(lambda schedule: by_swizzle.get(schedule["raster_swizzle"], by_swizzle[None])())
    program = Program(parse(PLAIN))
    (untuned,) = resolved(program, Variants(program, [], None).for_contiguous(sizes))
    also = [[{**untuned, "raster_swizzle": swizzle}] for swizzle in by_swizzle if swizzle]
    with contextlib.closing(Tuner(program)) as tuner:
        outcome = tuner.tune(Request(frozenset(), [sizes]), 1, refine=False, also=also)
    return outcome, dict(zip(by_swizzle, outcome.trials, strict=True))


def meant_for(sizes, layouts=frozenset()):
    return Request(layouts, [sizes]).variant


def unbuildable():
    raise RuntimeError("CuTeDSL could not build a kernel:\nptxas gave up")


def test_every_kind_of_failure_is_survived(kernels):
    behaviours = ("wrong", "faults", "crashes", "hangs", "stops", "racy")
    bad = {101 + i: (lambda name=name: cubin(name, 10)) for i, name in enumerate(behaviours)}
    outcome, found = search(kernels, {None: cubin, **bad, 107: unbuildable, 108: lambda: cubin("works", 80)})
    assert found[101].fault.startswith("is wrong: result 0 at [0, 0]")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in found[102].fault
    assert found[103].fault == "failed: its process died"
    assert "it hung" in found[104].fault
    assert found[105].fault == "is wrong: 256 of the 131072 elements of result 0 differ from the others'"
    assert "it hung" in found[106].fault
    assert found[107].fault == "was not built: ptxas gave up"
    assert outcome.finalists == [found[108], found[None]]
    assert [trial.seconds for trial in outcome.finalists] == [pytest.approx([80e-6]), pytest.approx([100e-6])]


def test_an_untuned_kernel_that_is_wrong_only_at_full_size_is_outvoted(kernels):
    outcome, found = search(kernels, {None: lambda: cubin("stops", 10), 101: cubin, 102: cubin})
    assert [bool(trial.fault) for trial in found.values()] == [True, False, False]
    assert outcome.winner is found[101]


@pytest.mark.parametrize(("microseconds", "winner"), [(95, None), (50, 101)])
def test_a_candidate_that_spills_loses_unless_it_is_far_faster(kernels, microseconds, winner):
    outcome, found = search(kernels, {None: cubin, 101: lambda: cubin("works", microseconds, stack=48)})
    assert [trial.local_bytes for trial in found.values()] == [0, 48]
    assert outcome.winner is found[winner]


def test_nothing_is_kept_if_nothing_works(kernels, tmp_path, capsys):
    kernels(lambda schedule: cubin("wrong"))
    assert main(["tune", str(PLAIN), *SHAPE, "--candidates", "2", "-o", str(tmp_path / "t.json")]) == 1
    assert "error: no candidate of 2 works; the first is wrong" in capsys.readouterr().err
    assert not (tmp_path / "t.json").exists()


def test_tune_then_bench(kernels, tmp_path, capsys):
    kernels(lambda schedule: cubin("works", 100 + schedule["raster_swizzle"], stack=16))
    program = tmp_path / "plain.mlir"
    program.write_text(PLAIN.read_text())
    pins = ["--schedule", "tile_m=128,cluster_m=1,stages=3,epilogue_n=32"]
    assert (
        main(["tune", str(program), *SHAPE, "--shape", "M=256,N=256,K=64", *pins, "--candidates", "14"]) == 0
    )
    printed = capsys.readouterr()
    assert "21 candidates" in printed.out
    assert "building" in printed.err
    entry, other = json.loads((tmp_path / "plain.tuning.json").read_text())["entries"]
    (schedule,) = entry["schedules"]
    assert (schedule["tile_m"], schedule["stages"], entry["gpu"]) == (128, 3, "Mock 0")
    assert [sizes["M"] for sizes in entry["shapes"] + other["shapes"]] == [512, 256]
    time = 100 + schedule["panel"]
    assert entry["microseconds"] == [time]
    assert time < entry["untuned_microseconds"][0]

    assert main(["bench", str(program), *SHAPE, "--tuning", str(tmp_path / "plain.tuning.json")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [
        "@plain at M = 512, K = 64, N = 256 on Mock 0",
        f"  time       {time}.0 us a call, in 1 kernel",
    ]
    assert lines[2:4] == ["  compute    0.2 TFLOP/s", "  bandwidth  3 GB/s"]
    assert lines[4].endswith("memory would allow 0.1 us")
    assert lines[5].endswith("(tuned)")
    assert lines[6] == "  registers  spills 16 bytes a thread"


def test_each_gemm_gets_a_schedule_of_its_own(kernels):
    kernels(lambda schedule: cubin("works", 400 - schedule["tile_n"] - schedule["tile_m"] // 2))
    program, sizes = Program(parse(CHAIN)), {"M": 128, "K": 64, "H": 64, "N": 64}
    with contextlib.closing(Tuner(program)) as tuner:
        outcome = tuner.tune(Request(frozenset(), [sizes]), 3, refine=False)
    first, second = outcome.screenings
    assert len({json.dumps(trial.gemms[0]) for trial in first}) == 3
    assert all(trial.gemms[1] == outcome.untuned.gemms[1] for trial in first)
    assert all(trial.gemms[1] != outcome.untuned.gemms[1] for trial in second[3:])
    assert not any(trial.fault for trial in outcome.trials)
    assert outcome.winner.seconds[0] == pytest.approx(min(trial.seconds[0] for trial in second))


CALLS = """
import json, pathlib, sys, warnings, ml_dtypes, numpy as np, pytest
from fgc.compiler import compile
from fgc.compiler.tuning import search
from fgc.runtime import DeviceArray
from mock_cuda import timing

folder, warned = pathlib.Path(sys.argv[2]), []
warnings.showwarning = lambda message, *_: warned.append(str(message))
broken = lambda schedule: "wrong" if sys.argv[3] == "broken" else "works"
timing.install(pytest.MonkeyPatch(), folder, lambda schedule: timing.cubin(broken(schedule)))
search.CANDIDATES["cutedsl"] = 1
kernel = compile(pathlib.Path(sys.argv[1]), tune=True, schedule={"stages": 3})
for m in map(int, sys.argv[4:]):
    x, w = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((m, 8), (1920, 8)))
    tensors = DeviceArray.from_numpy(x), DeviceArray.from_numpy(w)
    assert (kernel(*tensors).numpy()[1:] == 8).all() and (tensors[0].numpy() == 1).all()
file = folder / "tuning.json"
entries = json.loads(file.read_text())["entries"] if file.exists() else []
print(json.dumps([[entry["shapes"][0]["M"] for entry in entries], warned]))
"""


def test_a_call_tunes_unless_the_file_has_sizes_near_its_own(kernels, tmp_path):
    def calls(*arguments):
        command = [sys.executable, "-c", CALLS, PLAIN, *map(str, arguments)]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    kernels(None)
    assert calls(tmp_path / "a", "sound", 1280, 1536, 16, 1280) == [[1280, 16], []]
    assert calls(tmp_path / "a", "sound", 1536) == [[1280, 16], []]
    entries, (warning,) = calls(tmp_path / "b", "broken", 16, 16)
    assert entries == []
    assert "@plain runs untuned at {'M': 16, 'K': 8, 'N': 1920}: no candidate of 1 works" in warning


def test_a_call_gives_its_sizes_and_layout_to_the_tuner(kernels, monkeypatch):
    def stop(program, requests, path, device, factor):
        raise LookupError(requests, device)

    kernels(lambda schedule: cubin())
    monkeypatch.setattr("fgc.compiler.tuning.on_call.tune_missing", stop)
    kernel = compile(EXAMPLES / "swiglu.mlir", tune=True)
    x, w = empty((16, 64), "bfloat16"), empty((64, 512), "bfloat16").T
    x.gpu = w.gpu = 1
    with pytest.raises(LookupError) as stopped:
        kernel(x, w)
    sizes = {"M": 16, "K": 64, "N": 512}
    assert stopped.value.args == (
        [Request(parse_layouts("b_transposed"), [sizes], frozenset({1}))],
        1,
    )


def test_compile_tunes_given_shapes_once(kernels, tmp_path, capsys, monkeypatch):
    kernels(lambda schedule: cubin())
    monkeypatch.setattr("fgc.compiler.tuning.search.CANDIDATES", {"cutedsl": 1})
    options = {"shapes": [SIZES, SIZES | {"M": 16}], "tune": True, "batch_invariant": True}
    compile(PLAIN, **options, tuning=tmp_path / "new" / "t.json")
    (entry,) = json.loads((tmp_path / "new" / "t.json").read_text())["entries"]
    assert (len(entry["shapes"]), entry["batch_invariant"]) == (2, True)
    assert "timing" in capsys.readouterr().err
    compile(PLAIN, **options, tuning=tmp_path / "new" / "t.json")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": True, "jit": False}, "tune needs shapes"),
        ({"tune": True, "batch_invariant": True}, "needs shapes"),
        ({"tune": "kept.json"}, "name a tuning file with tuning="),
    ],
)
def test_what_compile_refuses(options, message):
    with pytest.raises(CompileError, match=message):
        compile(PLAIN, **options)


@pytest.mark.parametrize(
    ("arguments", "mocked", "message"),
    [
        (["tune"], False, "tune needs --shape, with sizes for M, K, N"),
        (["tune", *SHAPE], False, "needs a CUDA GPU"),
        (["bench"], False, "needs a CUDA GPU"),
        (["tune", *SHAPE, "--schedule", "colour=red"], False, "no field 'colour'"),
        (["tune", *SHAPE, "-o", "plain.mlir"], False, "plain.mlir is damaged, or is something else"),
        (["bench", "--arch", "sm_80"], True, "the kernel needs sm_80, and Mock 0 is sm_90: name no"),
        (["tune", "--shape", "M=0"], True, "sizes of at least 1"),
        (["bench", "--shape", "M=1000000000,N=8,K=8"], True, "cannot make tensors of these sizes"),
    ],
)
def test_mistakes_give_one_error(kernels, monkeypatch, tmp_path, capsys, arguments, mocked, message):
    if mocked:
        kernels(lambda schedule: cubin())
    monkeypatch.chdir(tmp_path)
    Path("plain.mlir").write_text(PLAIN.read_text())
    assert main([arguments[0], "plain.mlir", *arguments[1:]]) == 1
    error = capsys.readouterr().err
    assert error.count("error: ") == 1
    assert message in error
    assert Path("plain.mlir").read_text() == PLAIN.read_text()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cutedsl") for name in ("swiglu_quant", "moe_swiglu", "fp8_block", "softmax")),
        ("rope", "evt"),
    ],
)
def test_candidates_are_whole_distinct_and_diverse(name, backend):
    program = Program(parse(EXAMPLES / f"{name}.mlir"), backend=backend)
    sizes = {"M": 8192, "N": 2048, "K": 2048} | ({"G": 8} if name == "moe_swiglu" else {})
    untuned = resolved(program, Variant())
    space = Space(program, meant_for(sizes), untuned, 0)
    found = [gemms for _, gemms in zip(range(8), space.tilings(), strict=False)]
    assert len({json.dumps(gemms) for gemms in found}) == len(found) > 3
    assert len({(each["tile_m"], each["tile_n"]) for (each,) in found}) > 1
    assert space.cycles(found[0]) == min(map(space.cycles, found))
    assert resolved(program, meant_for(sizes | {"M": 16}), found[-1]) == found[-1]
    assert ("stages" in untuned[0]) == (backend != "evt")


@pytest.mark.parametrize(
    ("arch", "k", "mainloops"),
    [("sm_86", 2048, {"mma_sync"}), ("sm_90a", 2048, {"wgmma"}), ("sm_90a", 1953, {"wgmma", "mma_sync"})],
)
def test_candidates_have_the_mainloops_that_suit_the_target_and_the_layout(arch, k, mainloops):
    program, sizes = Program(parse(PLAIN), arch=arch), {"M": 512, "N": 512, "K": k}
    variant = meant_for(sizes, program.layouts_for(sizes))
    space = Space(program, variant, resolved(program, variant), 0)
    assert {dict(tiling)["mainloop"] for tiling in space._cycles} == mainloops
    best = next(space.tilings())
    for gemms in (best, next(space.neighbours(best))):
        assert ("warps_m" in gemms[0]) == (gemms[0]["mainloop"] == "mma_sync")
        assert resolved(program, variant, gemms) == gemms
    assert space.cycles(best)


def test_candidates_for_tcgen05_are_whole_and_distinct():
    program, sizes = Program(parse(PLAIN), backend="evt", arch="sm_100a"), dict.fromkeys("MNK", 4096)
    untuned = resolved(program, meant_for(sizes))
    space = Space(program, meant_for(sizes), untuned, 0)
    found = [gemms for _, gemms in zip(range(5), space.tilings(), strict=False)]
    assert len({json.dumps(gemms) for gemms in found}) == 5
    assert all(
        resolved(program, meant_for(sizes | {"M": 16}), gemms) == gemms and space.cycles(gemms)
        for gemms in found
    )


def test_each_gpu_s_first_call_tunes_for_its_own_architecture(kernels, monkeypatch):
    tuned = []

    def tune_missing(program, requests, path, device, factor):
        tuned.append((program.arch, requests[0].shapes[0]["M"], device))
        path.write_text("")

    kernels(None)
    builds_named(monkeypatch)
    monkeypatch.setattr("fgc.compiler.tuning.on_call.tune_missing", tune_missing)
    kernel = compile(PLAIN, tune=True)
    driver().take()
    for gpu in (2, 0, 2, 1):
        kernel(empty((16, 64), "bfloat16", gpu), empty((64, 64), "bfloat16", gpu))
    assert tuned == [("sm_80", 16, 2), ("sm_90a", 16, 0)]
    assert [each.name.split()[0] for each in driver().take()] == [b"sm_80", b"sm_90a"] * 2


@pytest.mark.parametrize("name", ["dswiglu", "residual_rms", "moe_swiglu", "layernorm"])
@pytest.mark.parametrize("m", [16, 300, 16384])
def test_a_whole_schedule_gives_the_kernel_that_it_came_from(name, m):
    program = Program(parse(EXAMPLES / f"{name}.mlir"))
    variant = meant_for({"M": m, "N": 2048, "K": 4096, "G": 8})
    pinned = program.lower(Variant(), resolved(program, variant))
    assert pinned.plan.launches == program.lower(variant).plan.launches


def test_the_ranking_follows_the_sizes():
    program = Program(parse(PLAIN))
    base = resolved(program, Variant())
    few, many = (
        next(Space(program, meant_for({"M": m, "N": 8192, "K": 4096}), base, 0).tilings())[0]
        for m in (16, 8192)
    )
    assert few["tile_m"] < many["tile_m"]


def test_small_sizes_fit_the_program():
    function = Program(parse(EXAMPLES / "swiglu_quant.mlir")).function
    assert shrunk(function, {"M": 16, "K": 4096, "N": 8192}, 400, 2**20) == {"M": 16, "K": 400, "N": 256}
    literal = Program(parse(PLAIN.read_text().replace("N x K", "8192 x K").replace("M x K", "8192 x K")))
    assert shrunk(literal.function, {"K": 4096}, 400, 2**20) is None


@pytest.mark.parametrize("element", ["f32", "bf16", "f8E4M3FN", "f4E2M1FN", "i8", "i1"])
def test_agreement_allows_a_last_bit_and_no_more(element):
    element = Element(element)
    dtype = np.dtype(np.uint8) if element is Element.f4E2M1FN else DTYPES[element]
    reference = np.full(2**20 + 64, 2 if element is not Element.i1 else 0).astype(dtype)
    result = reference.copy()
    bits = result.view(f"u{dtype.itemsize}")
    bits[-1] += 1
    assert disagreements(result, reference, element) == 0
    bits[5] = np.iinfo(bits.dtype).max
    assert disagreements(result, reference, element) == 1 + (element is Element.f4E2M1FN)


def test_work_counts_products_and_bytes():
    sizes = {"M": 100, "N": 20, "K": 30, "G": 4}
    for name, bits in (("plain", 16), ("moe_swiglu", 16), ("moe_wgrad", 16), ("fp8_fast", 8)):
        work = Work.of(Program(parse(EXAMPLES / f"{name}.mlir")).function, sizes)
        assert work.operations == 120_000
        assert work.least_seconds(Gpu("H100", 90, 1, 1e30))[0] == 120_000 * bits / 16 / 4096
    assert Work.of(Program(parse(PLAIN)).function, sizes).bytes == 2 * (3000 + 600 + 2000)


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "gigahertz", "teraflops"),
    [
        (80, 108, 1.41, {"bf16": 312, "f32": 156, "f8E4M3FN": 312, "i8": 624}),
        (89, 142, 2.52, {"bf16": 366, "f8E4M3FN": 733, "f4E2M1FN": 733}),
        (100, 148, 1.856, {"bf16": 2250, "f8E4M3FN": 4500, "f4E2M1FN": 9000}),
    ],
    ids=["A100", "L40S", "B200"],
)
def test_the_peak_follows_the_gpu_and_the_type(capability, multiprocessors, gigahertz, teraflops):
    gpu = Gpu("", capability, multiprocessors * gigahertz * 1e9, 1)
    found = {name: gpu.operations_a_second(Element(name)) / 1e12 for name in teraflops}
    assert found == pytest.approx(teraflops, rel=0.01)


def test_a_real_cubin_shows_its_spills():
    crowded = {"tile_m": 192, "tile_n": 192, "pingpong": False}
    assert local_bytes(Program(parse(EXAMPLES / "bias_gelu.mlir")).image(Variant())) == 0
    assert local_bytes(Program(parse(EXAMPLES / "fp8_block.mlir"), schedule=crowded).image(Variant())) > 0
    assert local_bytes(cubin("copy")) is None
