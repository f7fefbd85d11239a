"""Which nvcc the EVT backend takes, and what its cache key covers."""

import os
from pathlib import Path

import pytest
from fgc.backends.evt import build, toolkit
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
    ("arch", "release", "needed"),
    [("sm_100a", "12.6", "12.8"), ("sm_103a", "12.8", "12.9"), ("sm_110a", "12.9", "13.0")],
)
def test_a_build_refuses_an_nvcc_that_is_too_old(installed, arch, release, needed):
    installed(release)
    with pytest.raises(
        RuntimeError, match=f"needs nvcc {needed} or later for {arch}, and .*nvcc is {release}"
    ):
        build.build_object("", arch)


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
