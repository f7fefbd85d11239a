"""`fgc` and `compile`, with real builds."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fgc.compiler import CompileError, compile, interpret, parse
from fgc.compiler.driver.shapes import checked_sizes, largest_tensor
from fgc.compiler.storage import from_storage, to_storage
from fgc.compiler.syntax.parser import entry_function
from fgc.dialects.core.types import Element
from fgc.dialects.reference.types import DTYPES
from fgc.runtime import device, load
from fgc.tools import opt
from fgc.tools.cli import main, parse_schedule

EXAMPLES = Path(__file__).parents[2] / "examples"
BIAS_GELU = str(EXAMPLES / "bias_gelu.mlir")


def test_run_without_a_gpu_says_so(capsys, monkeypatch):
    monkeypatch.setattr(device, "device_count", lambda: 0)
    assert main(["run", BIAS_GELU, "--shape", "M=70,K=9"]) == 0
    built, launched, checked = capsys.readouterr().out.splitlines()
    assert built.startswith("@bias_gelu: built for sm_90a")
    assert launched == "the kernel was NOT launched: this machine has no CUDA GPU"
    assert checked.startswith("checked the lowered IR in the interpreter at M = 70, K = 9, N = 512")


def test_run_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(device, "device_count", lambda: 0)
    monkeypatch.setattr("fgc.tools.run.interpret", lambda *args, **options: -interpret(*args, **options))
    assert main(["run", BIAS_GELU, "--shape", "M=70,N=8,K=9"]) == 1
    assert "is wrong at M = 70" in capsys.readouterr().err


def test_build_saves_a_variant_once_for_the_shapes_that_share_it(tmp_path):
    shapes = ["--shape", "M=7,N=8,K=8", "--shape", "M=8,N=8,K=8"]
    assert main(["build", BIAS_GELU, "-o", str(tmp_path / "kernel"), *shapes]) == 0
    assert len(json.loads((tmp_path / "kernel" / "manifest.json").read_text())["variants"]) == 2
    assert load(tmp_path / "kernel").launches == 1


def test_explain(capsys):
    assert main(["explain", BIAS_GELU, "--shape", "M=4096", "--schedule", "tile_n=128"]) == 0
    assert "bias_gelu" in capsys.readouterr().out


def test_repeated_schedules_add_up(capsys):
    assert main(["explain", BIAS_GELU, "--schedule", "tile_n=64,stages=3"]) == 0
    together = capsys.readouterr().out
    assert main(["explain", BIAS_GELU, "--schedule", "tile_n=64", "--schedule", "stages=3"]) == 0
    assert capsys.readouterr().out == together


@pytest.mark.parametrize("command", ["explain", "run"])
def test_each_repeated_shape_is_taken(capsys, monkeypatch, command):
    monkeypatch.setattr(device, "device_count", lambda: 0)
    assert main([command, BIAS_GELU, "--shape", "M=7,N=8,K=8", "--shape", "M=8,N=8,K=8"]) == 0
    assert re.findall(r"M = (\d+)", capsys.readouterr().out) == ["7", "8"]


@pytest.mark.parametrize(
    "flags",
    [
        "run --schedule tile_n=64 --schedule tile_n=128",
        "run --entry a --entry b",
        "run --backend evt --backend cutedsl",
        "bench --tuning a --tuning b",
        "build -o a -o b",
        "tune -o a --tuning b",
        "tune --candidates 1 --candidates 2",
    ],
)
def test_a_flag_with_one_value_refuses_a_second(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main([*flags.split(), BIAS_GELU])
    assert ": needs one " in capsys.readouterr().err


def test_fgc_opt_runs_each_repeated_pipeline(capsys):
    assert opt.main([BIAS_GELU, "-p", "decompose", "-p", "builtin.module(cse)", "--print-ir-after-all"]) == 0
    assert re.findall(r"IR after (\w+)", capsys.readouterr().err) == ["decompose", "cse"]
    with pytest.raises(SystemExit, match="2"):
        opt.main([BIAS_GELU, "-o", "a", "-o", "b"])


def test_fgc_opt_runs_without_numpy():
    script = "import sys, fgc.tools.opt as opt; sys.modules['numpy'] = None; sys.exit(opt.main())"
    assert b"epi.matmul" in subprocess.check_output([sys.executable, "-c", script, BIAS_GELU, "-p", "cse"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.mlir"], "cannot read missing.mlir"),
        (["run", BIAS_GELU, "--entry", "other"], "other"),
        (["run", BIAS_GELU, "--shape", "Q=1"], "has no size named Q; it has M, K, N"),
        (["run", BIAS_GELU, "--shape", "M=-1"], "the size M needs an integer from 0"),
        (["run", BIAS_GELU, "--shape", "M=99999999999"], "too large to check"),
        (["run", BIAS_GELU, "--shape", "M=99999999999,N=0,K=0"], "too large to check"),
        (["run", BIAS_GELU, "--schedule", "colour=red"], "colour"),
        (["run", BIAS_GELU, "--arch", "sm_1"], "sm_1"),
        (["run", str(EXAMPLES / "rope.mlir"), "--shape", "N=100"], "must be a whole number, but N = 100"),
        (["explain", str(EXAMPLES / "softmax.mlir"), "--shape", "N=4096"], "bounded by 2048"),
        (["build", BIAS_GELU, "-o", "."], "something other than a saved kernel"),
    ],
)
def test_mistakes_give_one_error(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").touch()
    assert main(arguments) == 1
    error = capsys.readouterr().err
    assert error.count("error: ") == 1
    assert message in error


@pytest.mark.parametrize("shape", ["M", "M=", "M=1,M=2", "M=1.5", "M=1,"])
def test_malformed_shapes(capsys, shape):
    with pytest.raises(SystemExit, match="2"):
        main(["run", BIAS_GELU, "--shape", shape])
    assert "argument --shape: needs" in capsys.readouterr().err


def test_schedule_values():
    schedule = parse_schedule("tile_m=128, pingpong=false,row_reduce=split")
    assert schedule == {"tile_m": 128, "pingpong": False, "row_reduce": "split"}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_default_sizes_are_moderate_and_fit(path):
    function = entry_function(parse(path))
    sizes = checked_sizes(function, {})
    assert min(sizes.values()) > 0
    assert largest_tensor(function, sizes) <= 2**22


def test_compile_refuses_what_is_not_a_program():
    with pytest.raises(TypeError, match="got bytes"):
        compile(b"epi.func")
    with pytest.raises(CompileError, match="shapes needs a list"):
        compile(Path(BIAS_GELU), shapes={"M": 1})


def test_f4_is_stored_with_the_even_element_low():
    values = np.array([[0.5, -6, 1, 0]], DTYPES[Element.f4E2M1FN])
    assert to_storage(values).tolist() == [[0xF1, 0x02]]
    assert np.array_equal(from_storage(to_storage(values), Element.f4E2M1FN), values)


def test_a_number_of_groups_that_is_left_out_is_small():
    function = entry_function(parse(EXAMPLES / "moe_swiglu.mlir"), None)
    assert checked_sizes(function, {"N": 1024}) == {"M": 512, "K": 512, "G": 8, "N": 1024}
