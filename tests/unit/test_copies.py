"""Copies and pickles of kernels, on the mock driver."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import mock_cuda
import pytest
from fgc.compiler import compile
from fgc.compiler.driver.program import Program
from fgc.compiler.tuning import file, on_call
from fgc.runtime import Kernel, load
from mock_cuda import driver, empty, gemm, library
from test_targets import AMPERE, BLACKWELL, HOPPER, PLAIN, machine, ran  # noqa: F401


def pickled(value):
    return pickle.loads(pickle.dumps(value))


each_way = pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, pickled])


@each_way
def test_a_copy_has_the_variants_so_far_and_builds_others(copied):
    kernel = compile(PLAIN)
    assert ran(kernel, HOPPER, m=16) == "sm_90a 64x32"
    other = copied(copied(kernel))
    assert (repr(other), other.targets, other.launches) == (repr(kernel), kernel.targets, kernel.launches)
    assert other._libraries == kernel._libraries
    assert [ran(other, HOPPER, m=16), ran(other, AMPERE, m=16)] == ["sm_90a 64x32", "sm_80 thin"]
    assert (list(kernel.targets), list(other.targets)) == (["sm_90a"], ["sm_80", "sm_90a"])


@each_way
def test_a_copy_of_a_kernel_that_builds_nothing_builds_nothing(copied, tmp_path):
    kernel = compile(PLAIN, arch=["sm_80", "sm_90a"], jit=False)
    kernel.save(tmp_path / "saved")
    for other in (copied(kernel), copied(load(tmp_path / "saved"))):
        assert [ran(other, gpu, m=16) for gpu in (HOPPER, AMPERE)] == ["sm_90a tall", "sm_80 tall"]
        with pytest.raises(RuntimeError, match="needs an sm_80 or sm_90a GPU"):
            ran(other, BLACKWELL)


@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_a_pickle_builds_what_the_original_would_with_no_tuning_file(tmp_path, monkeypatch):
    shapes, tuning = [{"M": 16, "N": 1024, "K": 64}], tmp_path / "tuning.json"
    text = compile(PLAIN)._build.targets()[0].program.text
    schedules = [{"tile_m": 64, "tile_n": 128, "stages": 3}]
    options = "plain", "cutedsl", "sm_90a", True, False, {"stages": 3}, 0, "Mock"
    file.add(tuning, file.Entry(*options, shapes, schedules, text), {})
    kernel = compile(
        PLAIN, arch="sm_90a", fast_math=True, schedule={"stages": 3}, shapes=shapes, tuning=tuning
    )
    tuning.unlink()
    other, asked, image = pickled(kernel), [], Program.image

    def logged(program, *arguments):
        asked.append((program.text, program.arch, program.fast_math, program.schedule, *arguments))
        return image(program, *arguments)

    monkeypatch.setattr(Program, "image", logged)
    for each in (kernel, other):
        each(empty((16, 63), "bfloat16"), empty((1024, 63), "bfloat16"))
    driver().take()
    assert asked[0] == asked[1] and asked[0][4].gemms[0]["tile_n"] == 128
    with pytest.raises(RuntimeError, match="needs an sm_90a GPU"):
        ran(other, AMPERE)


@each_way
def test_a_copy_tunes_only_what_the_original_has_not(copied, tmp_path, monkeypatch):
    tuned = []

    def tune_missing(program, requests, path, *_):
        tuned.append((requests[0].shapes[0]["M"], path.name))
        raise RuntimeError("no GPU")

    monkeypatch.setattr(on_call, "tune_missing", tune_missing)
    kernel = compile(PLAIN, tune=True, tuning=tmp_path / "mine.json")
    with pytest.warns(UserWarning, match="runs untuned"):
        ran(kernel, HOPPER, m=16)
        other = copied(kernel)
        assert [ran(other, HOPPER, m=m) for m in (16, 1000, 1000)] == ["sm_90a 64x32", *["sm_90a tall"] * 2]
    assert tuned == [(16, "mine.json"), (1000, "mine.json")]


def test_a_module_that_holds_a_kernel():
    torch = pytest.importorskip("torch")
    module, stored = torch.nn.Linear(2, 2), io.BytesIO()
    module.kernel = module.same = compile(PLAIN)
    torch.save(module, stored)
    for other in (copy.deepcopy(module), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
        assert other.kernel is other.same is not module.kernel
        assert ran(other.kernel, HOPPER, m=16) == "sm_90a 64x32"


ELSEWHERE = """
import pickle, sys
fixed = pickle.load(sys.stdin.buffer)
assert not {"xdsl", "fgc.compiler"} & set(sys.modules)
building = pickle.load(sys.stdin.buffer)
import mock_cuda, pytest
mock_cuda.builds_named(pytest.MonkeyPatch())
building(mock_cuda.empty((16, 64), "bfloat16"), mock_cuda.empty((1024, 64), "bfloat16"))
print(fixed.launches, mock_cuda.driver().take()[0].name.decode())
"""


def test_another_process_needs_the_compiler_only_for_a_kernel_that_builds():
    pickles = b"".join(pickle.dumps(compile(PLAIN, jit=jit)) for jit in (False, True))
    command, folder = [sys.executable, "-c", ELSEWHERE], Path(mock_cuda.__file__).parents[1]
    assert subprocess.check_output(command, input=pickles, cwd=folder) == b"1 sm_90a 64x16\n"
    assert not driver().take()


def test_a_pickle_of_a_later_version_is_refused(monkeypatch):
    kernels = {"fgc.runtime.kernel._PICKLE_VERSION": Kernel([library(gemm())])}
    for name, kernel in (kernels | {"fgc.compiler.driver.recipe._VERSION": compile(PLAIN)}).items():
        with monkeypatch.context() as later:
            later.setattr(name, 2)
            stored = pickle.dumps(kernel)
        with pytest.raises(ValueError, match="format version 2, and this fgc reads 1: upgrade fgc"):
            pickle.loads(stored)
