"""Which nvcc the EVT backend takes, and what its cache key covers."""

import os
from pathlib import Path

import pytest
from fgc.backends.evt import build, toolkit
from fgc.compiler import parse
from fgc.compiler.driver.choice import program_on
from fgc.compiler.driver.program import Program
from fgc.runtime import gpus

PLAIN = Path(__file__).parents[2] / "examples" / "plain.mlir"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Sets the releases of the PATH's nvcc, of the wheel's and of the driver."""

    def script(name, release):
        (path := tmp_path / f"{name}{release}" / "nvcc").parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        path.chmod(0o755)
        return path

    def has(on_path, wheel=None, driver=None):
        monkeypatch.setenv("PATH", f"{script('path', on_path).parent}:{os.defpath}")
        monkeypatch.setattr(toolkit, "_in_wheel", lambda *_: wheel and script("wheel", wheel))
        monkeypatch.setattr(gpus, "cuda_major", lambda: driver)

    (tmp_path / "include" / "cutlass").mkdir(parents=True)
    (tmp_path / "include" / "cutlass" / "version.h").touch()
    monkeypatch.setenv("FGC_CUTLASS", str(tmp_path))
    return has


@pytest.mark.parametrize(
    ("on_path", "wheel", "driver", "taken"),
    [
        ("12.6", "13.2", 13, "wheel13.2"),
        ("12.8", "13.2", None, "wheel13.2"),
        ("12.8", "13.2", 12, "path12.8"),
        ("13.0", "13.2", 13, "path13.0"),
        ("unknown", "13.2", 13, "wheel13.2"),
    ],
)
def test_the_wheel_s_nvcc_is_taken_only_if_it_can_do_more(installed, on_path, wheel, driver, taken):
    installed(on_path, wheel, driver)
    assert toolkit.nvcc().path.parent.name == taken


@pytest.mark.parametrize(
    ("capability", "release", "driver", "why_not"),
    [
        (100, "12.6", 13, "needs nvcc 12.8 or later for sm_100a"),
        (103, "12.8", 13, "needs nvcc 12.9 or later for sm_103a"),
        (110, "12.9", 13, "needs nvcc 13.0 or later for sm_110a"),
        (100, "13.0", 12, "is 13.0, and the driver runs only CUDA 12"),
        (100, "12.8", 12, None),
    ],
)
def test_blackwell_s_default_passes_over_an_unfit_nvcc(installed, capability, release, driver, why_not):
    installed(release, driver=driver)
    program = program_on(capability, Program(parse(PLAIN)), None)
    assert program.backend == ("cutedsl" if why_not else "evt")
    assert why_not in program.why_not_evt if why_not else program.why_not_evt is None


def test_a_build_refuses_an_nvcc_that_is_too_old(installed):
    installed("12.6")
    with pytest.raises(RuntimeError, match=r"needs nvcc 12.8 or later for sm_100a, and .*nvcc is 12.6"):
        build.build_object("", "sm_100a")


def test_the_key_has_nvcc_its_settings_and_every_header(installed, monkeypatch, tmp_path):
    keys = []
    for change in (
        lambda: installed("12.8"),
        lambda: installed("13.0"),
        lambda: monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo"),
        lambda: (tmp_path / "include" / "cutlass" / "gemm.h").touch(),
        lambda: os.utime(tmp_path / "include" / "cutlass" / "gemm.h", (0, 0)),
        lambda: monkeypatch.setattr("platform.machine", lambda: "another"),
    ):
        change()
        keys += [build.fingerprint(), build.fingerprint()]
    assert len(set(keys)) == len(keys) / 2
