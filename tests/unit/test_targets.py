"""Choosing architectures and backends, and kernels that hold several, on the mock driver.

Its devices are sm_90, sm_90, sm_80, sm_120 and sm_75.
"""

import ctypes
import json
import shutil
from dataclasses import replace
from pathlib import Path

import mock_cuda
import numpy as np
import pytest
from c_callers import DRIVER_ERROR, WORKSPACE_TOO_SMALL, CLibrary, succeed
from fgc.backends.host import tables
from fgc.backends.host.build import link_library
from fgc.backends.targets import TARGETS, own_arch
from fgc.backends.variant import Variant, unpack_layouts
from fgc.compiler import CompileError, compile, parse
from fgc.compiler.driver.choice import programs_for
from fgc.compiler.driver.export import c_files
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.shapes import checked_sizes
from fgc.compiler.driver.variants import Variants
from fgc.compiler.inputs import random_inputs
from fgc.runtime import Kernel, device, gpus, load
from fgc.runtime.native import load_library
from fgc.tools.cli import main
from mock_cuda import counting, driver, empty, gemm, library
from test_c_api import SIZES, described, driver_has

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = EXAMPLES / "plain.mlir"
if device.device_count():
    pytest.skip("these tests describe the machine themselves", allow_module_level=True)

HOPPER, AMPERE, BLACKWELL, TURING = 1, 2, 3, 4


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Sets the GPUs that fgc finds. Whatever it builds goes to the mock driver."""

    def has(*capabilities, current=0):
        monkeypatch.setattr(gpus, "capabilities", lambda ask_another=True: list(capabilities))
        monkeypatch.setattr(gpus, "current", lambda: current)

    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "cache"))
    mock_cuda.builds_named(monkeypatch)
    driver().take()
    return has


def chosen(arch=None, backend=None, name="plain", **options):
    programs = programs_for(Program(parse(EXAMPLES / f"{name}.mlir"), **options), arch, backend)
    return [(each.arch, each.backend) for each in programs]


def ran(kernel, gpu, m=4096, k=1024):
    """The architecture of the kernel that a call launches, and its tile: thin, tall, or else its shape."""
    kernel(empty((m, k), "bfloat16", gpu), empty((4096, k), "bfloat16", gpu))
    (launched,) = driver().take()
    assert launched.context == 100 + gpu
    arch, tile = launched.name.decode().split()
    rows = int(tile.partition("x")[0])
    return f"{arch} {'thin' if rows <= 32 else 'tall' if rows > 64 else tile}"


def test_the_gpus_are_found_without_starting_the_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "DRIVER", str(tmp_path / "libcuda.so"))
    assert (gpus.capabilities(), gpus.current()) == ([], 0)
    fresh = ctypes.CDLL(shutil.copy(driver().path, gpus.DRIVER))
    gpus._from_another_process.cache_clear()
    assert (gpus.capabilities(), gpus.capabilities(ask_another=False)) == ([90, 90, 80, 120, 75], [])
    gpus._from_another_process.cache_clear()
    assert not ctypes.c_int.in_dll(fresh, "started").value
    fresh.cuInit(0)
    fresh.cuCtxPushCurrent_v2(ctypes.c_int64(102))
    assert (gpus.capabilities(ask_another=False), gpus.current()) == ([90, 90, 80, 120, 75], 2)


@pytest.mark.parametrize(
    ("capabilities", "current", "arch"),
    [
        ((), 0, "sm_90a"),
        ((90,), 0, "sm_90a"),
        ((86, 90), 0, "sm_86"),
        ((86, 90), 1, "sm_90a"),
        ((75, 89), 0, "sm_89"),
        ((87,), 0, "sm_87"),
        ((121,), 0, "sm_121"),
    ],
)
def test_the_architecture_is_the_current_gpu_s(machine, capabilities, current, arch):
    machine(*capabilities, current=current)
    assert chosen() == [(arch, "cutedsl")]


def test_a_machine_with_no_supported_gpu_builds_only_what_is_named(machine):
    machine(75)
    with pytest.raises(CompileError, match=r"no kernels for an sm_75 GPU; .* name one of sm_80,"):
        chosen()
    assert chosen("sm_80") == [("sm_80", "cutedsl")]


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ("sm_75", "'sm_75' is not supported; use one of sm_80,"),
        ("sm_80,sm_89", "give a list or repeat --arch"),
        (90, "90 is not supported"),
        (["sm_80", ["sm_89"]], "is not supported"),
        ([], "needs at least one name"),
        (["sm_90", "sm_90a"], "sm_90 and sm_90a are for the same GPUs"),
    ],
)
def test_wrong_architectures(arch, message):
    with pytest.raises(CompileError, match=message):
        compile(PLAIN, arch=arch)


@pytest.mark.parametrize("capability", [100, 103, 110])
def test_blackwell_gets_its_own_tensor_cores_from_the_default_backend(machine, capability):
    machine(capability)
    own = [(f"sm_{capability}a", "cutedsl")]
    assert chosen() == chosen(name="moe_wgrad") == chosen(schedule={"warps_m": 2}) == own
    assert chosen(backend="evt") == [(f"sm_{capability}a", "evt")]
    assert chosen(f"sm_{capability}") == [(f"sm_{capability}", "cutedsl")]


def test_a_backend_that_is_named_is_never_replaced(machine):
    machine(100)
    with pytest.raises(CompileError, match="the evt backend cannot"):
        compile(EXAMPLES / "moe_wgrad.mlir", backend="evt")
    with pytest.raises(CompileError, match="evt"):
        compile(PLAIN, backend="evt", arch="sm_80")


def test_only_the_evt_backend_is_shown_and_needs_cutlass(machine, monkeypatch, capsys):
    machine(100)
    assert main(["explain", str(PLAIN), "--backend=evt"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == "backend: evt"
    monkeypatch.setenv("FGC_CUTLASS", "/nowhere")
    assert main(["explain", str(PLAIN)]) == 0
    assert "backend" not in capsys.readouterr().out
    assert compile(PLAIN).targets == {"sm_100a": "cutedsl"}


def test_explain_reports_on_each_architecture(capsys):
    archs = [own_arch(capability) for capability in {each.runs_on for each in TARGETS.values()}]
    assert main(["explain", str(PLAIN), *(f"--arch={arch}" for arch in archs)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[4] for line in lines if line.startswith("@")] == archs
    described = [line for line in lines if line.startswith("  schedule")]
    for arch, line in zip(archs, described, strict=True):
        assert ("tcgen05" in line) == TARGETS[arch].tcgen05
        assert ("mma.sync" in line) != arch.endswith("a")


def test_a_call_takes_its_device_s_architecture_and_builds_for_that_alone():
    kernel = compile(PLAIN, arch=["sm_80", "sm_90a", "sm_80"])
    assert kernel.targets == {"sm_80": "cutedsl", "sm_90a": "cutedsl"}
    for _ in range(2):
        assert [ran(kernel, HOPPER), ran(kernel, AMPERE)] == ["sm_90a tall", "sm_80 tall"]
        assert [ran(kernel, AMPERE, 16), ran(kernel, 0)] == ["sm_80 thin", "sm_90a tall"]
    held = list(kernel._libraries)
    with pytest.raises(
        RuntimeError, match=r"an sm_80 or sm_90a GPU, got device 3, which is sm_120: build it"
    ):
        ran(kernel, BLACKWELL, 16)
    assert list(kernel._libraries) == held
    assert ran(kernel, HOPPER, 16) == "sm_90a 64x32"


def test_calls_on_one_gpu_enter_the_library_once(monkeypatch):
    kernel = Kernel([library(gemm()), ampere := library(on_ampere())])
    x, w, r = (empty(shape, gpu=AMPERE) for shape in ((256, 64), (128, 64), (256, 128)))
    kernel(x, w, r, out=r)
    monkeypatch.setattr(kernel, "_continue", None)
    kernel(x, w, r, out=r)
    assert kernel._last[0] is ampere
    assert [(each.name, each.pdl) for each in driver().take()] == [(b"ampere", 0)] * 2


def test_with_no_architecture_named_a_call_builds_for_its_gpu(machine):
    machine(90, 90, 80, 120, 75)
    kernel = compile(PLAIN)
    assert list(kernel.targets) == ["sm_90a"]
    assert [ran(kernel, BLACKWELL, 16), ran(kernel, HOPPER)] == ["sm_120 thin", "sm_90a tall"]
    with pytest.raises(RuntimeError, match="got device 4, which is sm_75"):
        ran(kernel, TURING)
    with pytest.raises(RuntimeError, match="needs an sm_90a GPU, got device 2, which is sm_80"):
        ran(compile(PLAIN, jit=False), AMPERE)


def on_ampere(arch="sm_80"):
    """It needs no workspace in any layout."""
    plan = gemm(arch=arch)
    return replace(plan, launches=(mock_cuda.launch("ampere", buffers=(0, 1, 2, 3)),))


def test_an_older_gpu_s_code_runs_where_its_machine_says(monkeypatch):
    monkeypatch.setitem(TARGETS, "hosted_80", replace(TARGETS["sm_80"], machine="sm_90"))
    Kernel([library(on_ampere("hosted_80"))])(*mock_cuda.operands())
    assert [each.context for each in driver().take()] == [100]


@pytest.fixture
def saved(tmp_path):
    Kernel([library(gemm()), library(gemm("thin")), library(on_ampere())]).save(tmp_path / "kernel")
    return tmp_path / "kernel"


def test_a_saved_kernel_holds_several_architectures(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    assert (manifest["version"], manifest["arch"]) == (3, ["sm_80", "sm_90a"])
    names = {"manifest.json", "variant-0-sm_80.so", "variant-1-sm_90a.so", "variant-2-sm_90a.so"}
    assert {path.name for path in saved.iterdir()} == names
    kernel = load(saved)
    for gpu in (AMPERE, HOPPER):
        kernel(*(empty(shape, gpu=gpu) for shape in ((16, 64), (128, 64), (16, 128))))
    assert [each.name for each in driver().take()] == [b"ampere", b"thin0"]
    Kernel([library(gemm())]).save(saved)
    assert {path.name for path in saved.iterdir()} == {"manifest.json", "variant-0-sm_90a.so"}


@pytest.mark.parametrize("arch", ["../sm_80", None, 80])
def test_an_architecture_in_a_manifest_is_only_a_name(saved, arch):
    manifest = json.loads((saved / "manifest.json").read_text())
    manifest["variants"][0]["arch"] = arch
    (saved / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="no valid variants"):
        load(saved)


def test_loading_on_the_wrong_gpu_says_what_to_do(saved, machine):
    machine(89, 89, 120)
    with pytest.raises(
        RuntimeError, match=r"sm_80 or sm_90a GPU, got a machine with sm_89 and sm_120: build it"
    ):
        load(saved)
    machine(89, 80)
    assert list(load(saved).targets) == ["sm_80", "sm_90a"]


def test_a_library_of_the_first_release_still_runs(tmp_path):
    """It cannot tell a device's capability, and its description has neither that nor its backend."""
    source = tables.generate_tables(gemm(), [tables.KernelCode(name, b"") for name in ("copy", "general0")])
    for key in ("capability", "backend"):
        assert f"\\042{key}\\042" in source
        source = source.replace(f"\\042{key}\\042", f"\\042no {key}\\042")
    source = source.replace(tables.DRIVER, driver().path) + '__asm__(".hidden fgc_capability");'
    image = link_library(mock_cuda.objects(gemm(), {"tables.c": source.encode()}))
    Kernel([load_library(image)]).save(tmp_path / "old")
    kernel = load(tmp_path / "old")
    kernel(*mock_cuda.operands())
    assert ([each.name for each in driver().take()], kernel.targets) == ([b"general0"], {"sm_90a": None})
    with pytest.raises(RuntimeError, match="needs an sm_90a GPU, got device 2"):
        kernel(*(empty(each.shape, gpu=AMPERE) for each in mock_cuda.operands()))


def test_a_c_library_holds_several_architectures(tmp_path):
    for name, contents in c_files([replace(each, name="several") for each in (on_ampere(), gemm())]).items():
        (tmp_path / name).write_bytes(contents)
    built = CLibrary(tmp_path)
    tensors = [counting((256, 67))[:, 1:65], counting((128, 64)), counting((256, 128)), empty((256, 128))]
    arguments = built.arguments(SIZES, map(described, tensors))
    size = built.workspace_size(arguments)
    assert size == 256 * 64 * 2
    memory = empty((size,), "uint8")
    for gpu, names in [(HOPPER, [b"copy", b"sm_90a rows"]), (AMPERE, [b"sm_80 rows"])] * 2:
        with driver_has(pointer_device=gpu):
            succeed(built.launch(arguments, memory.address, size, None))
        assert [each.name for each in driver().take()] == names
    assert built.launch(arguments, memory.address, 9, None).code == WORKSPACE_TOO_SMALL
    with driver_has(pointer_device=BLACKWELL):
        status = built.launch(arguments, memory.address, size, None)
    assert status.code == DRIVER_ERROR
    assert status.message.startswith(
        b"@several: the kernel needs an sm_80 or sm_90a GPU, got device 3, which"
    )
    assert b"got a null pointer" in built.query(arguments, None).message
    assert not driver().take()


def test_building_again_replaces_the_parts(tmp_path):
    build = ["build", str(PLAIN), "-o", str(tmp_path / "kernel")]
    assert main([*build, "--arch", "sm_89", "--arch", "sm_90a"]) == 0
    parts = {path.name for path in (tmp_path / "kernel").glob("lib*")}
    assert parts == {"libfgc_plain.so", "libfgc_plain.sm_89.so", "libfgc_plain.sm_90a.so"}
    assert list(load(tmp_path / "kernel").targets) == ["sm_89", "sm_90a"]
    assert main([*build, "--arch", "sm_89"]) == 0
    assert [path.name for path in (tmp_path / "kernel").glob("lib*")] == ["libfgc_plain.so"]


def test_run_takes_the_architecture_that_this_gpu_has(machine, capsys):
    machine(89)
    assert main(["run", str(PLAIN), "--arch", "sm_80", "--arch", "sm_89", "--shape", "M=8,N=8,K=8"]) == 0
    assert capsys.readouterr().out.startswith("@plain: built for sm_89 by cutedsl")


@pytest.mark.parametrize("name", ["bias_gelu", "wgrad", "dswiglu", "swiglu", "baddbmm", "fp8_rowwise"])
@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_contiguous_tensors_want_the_variant_that_their_sizes_predict(name):
    program = Program(parse(EXAMPLES / f"{name}.mlir"))
    general, asked = load_library(program.image(Variant())), []
    kernel = Kernel([general], lambda _, call: asked.append(call) or general)
    for m, n, k in [(64, 64, 64), (65, 64, 64), (64, 66, 64), (64, 64, 65), (63, 72, 24), (2, 2, 8)]:
        sizes = checked_sizes(program.function, {"M": m, "N": n, "K": k})
        arrays = random_inputs(program.module, sizes)
        kernel(
            *(empty(each.shape, each.dtype.name) if isinstance(each, np.ndarray) else each for each in arrays)
        )
        assert (asked[-1].sizes, unpack_layouts(asked[-1].layouts)) == (sizes, program.layouts_for(sizes))
    assert len({call.layouts for call in asked}) > 2


@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_an_odd_shape_builds_a_variant_for_aligned_calls_too():
    kernel = compile(PLAIN, shapes=[{"M": 16, "N": 4096, "K": 1953}], jit=False)
    serving = []
    for m, k in [(16, 1953), (16, 1952), (4096, 1952)]:
        kernel(empty((m, k), "bfloat16"), empty((4096, k), "bfloat16"))
        serving.append(kernel._last[0])
    assert len(set(serving)) == len(kernel._libraries) == 3


def test_alignment_changes_no_batch_invariant_kernel():
    program = Program(parse(PLAIN), batch_invariant=True)
    variant = Variants(program, [], None).for_contiguous({"M": 16, "N": 50257, "K": 1953})
    assert variant.layouts
    assert program.lower(variant).plan.launches == program.general.plan.launches
