"""`compile`'s and `parse`'s arguments in the types that callers give them."""

import enum
import os
from pathlib import Path

import numpy as np
import pytest
from fgc.compiler import CompileError, compile, parse, print_ir
from fgc.compiler.driver import options
from test_targets import PLAIN, machine  # noqa: F401


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shapes": [(1, 2, 3)]}, r"shapes needs a list of sizes by name, .* got \(1, 2, 3\)"),
        ({"shapes": (1, 2, 3)}, "shapes needs a list"),
        ({"shapes": np.ones((2, 3), int)}, "shapes needs a list"),
        ({"shapes": "M=16"}, "shapes needs a list"),
        ({"shapes": ["M=16"]}, "shapes needs a list"),
        ({"shapes": [None]}, "shapes needs a list"),
        ({"shapes": 16}, "shapes needs a list"),
        ({"shapes": [{"M": [16, 32]}]}, "M needs a Python or NumPy scalar"),
        ({"shapes": [{"M": True}]}, "the size M needs an integer"),
        ({"shapes": [{"M": 16.0}]}, "the size M needs an integer"),
        ({"schedule": "tile_n=128"}, "schedule needs a dictionary of fields, .* got 'tile_n=128'"),
        ({"schedule": ["tile_n=128"]}, "schedule needs a dictionary"),
        ({"schedule": [{"tile_m": 128, "tile_n": 128}]}, "schedule needs a dictionary"),
        ({"schedule": {1: 2, "tile_n": 128}}, "schedule needs a dictionary"),
        ({"schedule": [("tile_n", 64), ("tile_n", 128)]}, "tile_n is given twice"),
        ({"schedule": {"tile_n": np.array([64, 128])}}, "tile_n needs a Python or NumPy scalar"),
        ({"schedule": {"tile_n": "128"}}, "tile_n must be one of .* not '128'"),
        ({"fast_math": "false"}, "fast_math needs True or False, got 'false'"),
        ({"jit": "no"}, "jit needs True or False"),
        ({"batch_invariant": [False]}, "batch_invariant needs True or False"),
        ({"tune": Path("a.json")}, "name a tuning file with tuning="),
        ({"tuning": True}, "tuning needs the path of a file, got True"),
        ({"entry": 0}, "entry needs a name, got 0"),
        ({"backend": ["evt"]}, "backend needs a name"),
    ],
)
def test_an_option_of_the_wrong_kind_is_named(given, message):
    with pytest.raises(CompileError, match=message):
        compile(PLAIN, **given)


def test_numpy_s_scalars_and_enums_build_what_python_s_do():
    width = enum.IntEnum("Width", {"WIDE": 128}).WIDE
    plain = {"tile_m": 128, "tile_n": 128, "pingpong": True, "row_reduce": "split"}
    given = {"tile_m": np.int64(128), "tile_n": width, "pingpong": np.True_, "row_reduce": np.str_("split")}
    assert repr(options.pins(given)) == repr(options.pins(plain.items())) == repr(plain)
    ours = compile(
        PLAIN, schedule=given, shapes=iter([{"M": np.int32(16)}]), arch=np.array(["sm_90a"]), jit=np.False_
    )
    assert ours._libraries == compile(PLAIN, schedule=plain, shapes=[{"M": 16}])._libraries
    assert ours._build is None


@pytest.mark.parametrize("function", [compile, parse])
@pytest.mark.parametrize("path", [str(PLAIN), "plain.mlir", "my kernels/plain", "./a b.mlir", "plain.txt"])
def test_a_path_in_a_string_is_recognised(function, path):
    with pytest.raises(CompileError, match=r"a string is taken as a program's text; .* pass Path\('"):
        function(path)


def test_parse_takes_any_path_and_text_that_mentions_one():
    (entry,) = (each for each in os.scandir(PLAIN.parent) if each.name == PLAIN.name)
    assert print_ir(parse(entry)) == print_ir(parse(PLAIN))
    assert not list(parse("// from examples/plain.mlir").ops)
    with pytest.raises(TypeError, match="parse needs a program's text or a Path, got bytes"):
        parse(PLAIN.read_bytes())


def test_a_key_that_a_tuning_file_repeats_is_refused(tmp_path):
    (tmp_path / "t.json").write_text('{"format": "fgc-tuning", "version": 1, "entries": [1], "entries": []}')
    with pytest.raises(CompileError, match="'entries' is given twice"):
        compile(PLAIN, tuning=os.fsencode(tmp_path / "t.json"))
