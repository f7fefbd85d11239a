"""`fgc selftest` on the mock driver and in the emulator, and the warning that names it."""

import getpass
import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import mock_cuda
import numpy as np
import pytest
from emulator import Emulated
from fgc.backends.targets import TARGETS
from fgc.compiler import compile, parse
from fgc.compiler.check import Mismatch, check
from fgc.compiler.driver.roofline import Gpu
from fgc.compiler.driver.shapes import checked_sizes
from fgc.compiler.inputs import random_inputs
from fgc.compiler.syntax.parser import epi_function
from fgc.runtime import gpus, load, untested
from fgc.tools.cli import main
from fgc.tools.selftest import command, guards, report
from fgc.tools.selftest.cases import CASES
from fgc.tools.selftest.job import Outcome
from mock_cuda import planted, timing

ROOT = Path(__file__).parents[2]
PLAIN = parse(ROOT / "examples" / "plain.mlir")
SIZES = {"M": 9, "N": 40, "K": 32}


@pytest.fixture
def on_gpu(monkeypatch):
    def has(capability):
        monkeypatch.setattr(command, "_first_gpu", lambda: Gpu("Mock", capability, 1e9, 1e9))
        monkeypatch.setattr(report, "header", lambda gpu, arch: f"{arch}\n")

    return has


@pytest.fixture
def mock_driver(monkeypatch, tmp_path_factory):
    """For the processes that a test starts."""
    monkeypatch.setenv("LD_LIBRARY_PATH", timing._driver().name)
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "selftest"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)


def test_each_fault_is_reported_and_the_rest_go_on(mock_driver, on_gpu, monkeypatch, capsys):
    on_gpu(90)
    monkeypatch.setattr(command, "CASES", planted.PLANTED)
    assert main(["selftest", "hangs", "crashes", "wrong", "works", "--timeout=5"]) == 1
    printed, errors = capsys.readouterr()
    _, body, summary = printed.split("\n\n")
    hangs, crashes, wrong, works = re.split(r"\n(?=\S)", body)
    assert hangs.startswith("FAILED") and hangs.endswith("in the launch: it hung, and was ended after 5 s")
    assert "sm_90a by cutedsl: wgmma 64x64" in hangs
    assert crashes.startswith("FAILED") and crashes.endswith("in the launch: its process died")
    assert re.match(r"(?s)FAILED.*in the check: result 0 at \[0, 0\] .* 1 of 8192 elements are wrong", wrong)
    assert re.match(r"ok +works .* 100\.0 us +0% of roofline\n", works)
    assert summary.startswith("1 passed, 3 failed, 0 skipped")
    assert errors.startswith("error: the selftest failed")


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process.name] * (bytes(folder) in (process / "cmdline").read_bytes())
        except OSError:
            continue
    return found


def test_ctrl_c_leaves_no_process_and_no_folder(mock_driver, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", planted.__name__, "selftest", "hangs", "--timeout=100"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    deadline = time.monotonic() + 100
    while not list(tmp_path.glob("*/gpu.lock")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    assert processes_in(tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    header, errors = process.communicate(timeout=30)
    assert (process.returncode, errors) == (130, "")
    assert "Mock 0, sm_90, 132 SMs" in header and "for CUDA 13.0" in header and "never" not in header
    assert not processes_in(tmp_path) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("outcomes", "status", "summary"),
    [
        ([Outcome(seconds=1.0), Outcome(refusal="no")], 0, "1 passed, 0 failed, 1 skipped"),
        ([Outcome(seconds=1.0), Outcome()], 1, "1 passed, 1 failed, 0 skipped"),
        ([Outcome(refusal="no"), Outcome(refusal="no")], 1, "0 passed, 0 failed, 2 skipped"),
    ],
)
def test_success_needs_a_pass_and_no_failure(on_gpu, monkeypatch, capsys, outcomes, status, summary):
    on_gpu(90)
    monkeypatch.setattr(command, "_outcome", lambda job: outcomes[job.path.name == "gate"])
    assert main(["selftest", "dense", "gate"]) == status
    assert summary in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capability", "arguments", "message"),
    [
        (None, [], "no usable GPU: NVIDIA's driver, libcuda.so.1, was not found"),
        (75, [], "no usable GPU: Mock is sm_75, which fgc has no kernels for"),
        (90, ["--arch=sm_80"], "Mock is sm_90, so --arch needs sm_90 or sm_90a, got 'sm_80'"),
        (90, ["denser"], "there is no case 'denser'; use any of dense, ragged"),
    ],
)
def test_what_prevents_a_run_is_one_error(on_gpu, monkeypatch, capsys, capability, arguments, message):
    on_gpu(capability) if capability else monkeypatch.setattr(gpus, "driver", lambda: None)
    assert main(["selftest", *arguments]) == 1
    printed, errors = capsys.readouterr()
    assert not printed and message in errors and errors.count("\n") == 1


def test_the_report_names_no_user_and_no_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada L")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    fault = (
        "File \"/home/Ada L/env/a.py\", '/mnt/lab/b.cu' of ada in /home/Ada L: K/2 at 3 GB/s" + "\nmore" * 99
    )
    text = report.entry("dense", CASES["dense"], Outcome("the build", fault=fault))
    assert "in the build: File \".../a.py\", '.../b.cu' of USER in ~: K/2 at 3 GB/s" in text
    assert text.count("\n") < 20


class HostArray:
    """Stands in for DeviceArray."""

    def __init__(self, array):
        self.memory = mock_cuda.framework.allocate(array.shape, "uint8", 0, 0)
        self.memory[...], self.address = array, self.memory.address

    def numpy(self):
        return np.array(self.memory)


@pytest.fixture
def guarded_call(monkeypatch):
    monkeypatch.setattr(mock_cuda.framework, "allocated", [])
    monkeypatch.setattr(guards.DeviceArray, "from_numpy", HostArray)
    args = random_inputs(PLAIN, SIZES)
    return lambda kernel: check(
        PLAIN, args, guards.guarded_call(kernel, epi_function(PLAIN, None), SIZES, args)
    )


def test_a_real_kernel_passes_between_guard_bands(guarded_call):
    emulated = Emulated(PLAIN, schedule={"tile_m": 64, "tile_n": 64})
    guarded_call(lambda *inputs, out: emulated(*inputs, out=out, allowed=mock_cuda.framework.allocated))
    assert len(emulated.launched) == 1


@pytest.mark.parametrize(
    ("tensor", "offset", "message"),
    [
        ("result", 720, "guard bands of result 0 .* in 1 of their bytes, first at offset 720 of its 720"),
        ("result", -1, "guard bands of result 0 .* offset -1 "),
        ("argument", 5, "argument 1 was overwritten in 1 of its bytes"),
        ("argument", 2560, "guard bands of argument 1"),
        ("workspace", 100, "guard bands of the workspace"),
        ("workspace", 99, "is nan, .* 360 of 360 elements are wrong"),
    ],
)
def test_stray_and_missing_writes_are_found(guarded_call, tensor, offset, message):
    def kernel(x, w, out):
        workspace, _ = guards.FRAMEWORKS[type(x)].workspace(100, 0, 0)
        written = {"result": out[0], "argument": w, "workspace": workspace}[tensor]
        written._memory.memory[written.address - written._memory.address + offset] ^= 1

    with pytest.raises(Mismatch, match=message):
        guarded_call(kernel)


_BY_PROGRAM = {case.entry: case for case in CASES.values()}


@pytest.mark.parametrize(("entry", "arch"), list(zip(_BY_PROGRAM, itertools.cycle(TARGETS))))
def test_each_program_takes_its_sizes_and_lowers(entry, arch):
    """The targets take turns, because every pair would take minutes."""
    program = _BY_PROGRAM[entry].variants(arch, None).program
    for case in CASES.values():
        assert case.entry != entry or checked_sizes(program.function, case.sizes) == case.sizes
    assert program.general.gemms and program.general.plan.arch == arch


@pytest.fixture
def warned(monkeypatch, tmp_path):
    """Gives the targets that have been warned of so far, on a machine with an H100 and an A100."""
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpus, "capabilities", lambda ask_another=True: [90, 90, 80])
    mock_cuda.builds_named(monkeypatch)
    untested.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: re.findall(r"(sm_\w+) .*`fgc selftest`", "\n".join(str(w.message) for w in caught))
    mock_cuda.driver().take()


@pytest.mark.parametrize("origin", ["compiled", "saved", "pickled"])
def test_the_first_launch_on_an_untested_target_warns_once(warned, origin, tmp_path):
    def call(gpu, rows):
        kernel(mock_cuda.empty((rows, 64), "bfloat16", gpu), mock_cuda.empty((4096, 64), "bfloat16", gpu))

    kernel = compile(PLAIN, arch=["sm_90a", "sm_80"], jit=origin == "compiled")
    if origin == "saved":
        kernel.save(tmp_path / "saved")
        kernel = load(tmp_path / "saved")
    elif origin == "pickled":
        kernel = pickle.loads(pickle.dumps(kernel))
    call(0, 16)
    assert warned() == []
    for rows in (16, 16, 4096):
        call(2, rows)
        assert warned() == ["sm_80"]


def test_the_docs_say_which_targets_have_run():
    rows = re.findall(r"^\| (`sm_.*?) \|.*\| (.*) \|$", (ROOT / "docs" / "targets.md").read_text(), re.M)
    has_run = {arch: "Run on" in status for archs, status in rows for arch in re.findall(r"sm_\w+", archs)}
    assert has_run == {arch: untested.has_run_on_hardware(arch) for arch in TARGETS}
