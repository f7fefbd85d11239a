"""The EVT backend with no GPU: its IR in the interpreter, its limits, and real builds with nvcc."""

import re
from importlib import metadata
from pathlib import Path

import pytest
from fgc.backends.evt import build
from fgc.compiler import CompileError, compile, emitted_source, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from geometries import CASES, case
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import FEATURES, MAINLOOPS, random_program

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAMS = {
    "fragments": case(
        """%i = iota %acc {axis = 1}; %s = mul %i, %alpha; %z = add %acc, %s;
        %t = add %z, %b; %h = reshape %t : tensor<M x N/128 x 128 x f32>; %u = max %h, %floor;
        %v = min %u, 6.0; %y = cast %v {to = bf16}; return %z, %y""",
        arguments=", %alpha: f32, %b: tensor<N x bf16>, %floor: tensor<M x 1 x 128 x f32>",
    ).text,
    "contraction and expansion": case(
        """%g = reshape %acc : tensor<M x N/2 x 2 x f32>; %a, %b = split %g {axis = 2};
        %c, %d = split %z {axis = 2}; %p = mul %a, %c; %q = mul %b, %d;
        %y = concat %q, %p {axis = 2}; return %y""",
        arguments=", %z: tensor<M x N/2 x 2 x bf16>",
        w="K x N",
    ).text,
    "reductions": case(
        """%g = reshape %acc : tensor<M/32 x 32 x N x f32>; %top = reduce %g {kind = "max", axes = [1]};
        %d = sub %g, %top; %all = reduce %d {kind = "sum", axes = [2]}; %y = mul %d, %all; return %y, %top"""
    ).text,
    "scales": (EXAMPLES / "fp8_block.mlir").read_text(),
    "groups": """epi.func @f(%x: tensor<M x K x f16>, %w: tensor<G x K x N x f16>, %ends: tensor<G x i32>,
                             %others: tensor<H x i32>) {
      %acc = epi.grouped_matmul %x, %w, %ends
      %own = epi.group_index %ends : tensor<M x i32>
      %other = epi.group_index %others : tensor<M x i32>
      %both = epi.add %own, %other
      %column = epi.reshape %both : tensor<M x 1 x i32>
      %y = epi.mul %acc, %column
      epi.return %y
    }""",
}


def source(text, **options):
    return "".join(launch.source for launch in lower(parse(text), backend="evt", **options).plan.launches)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sets(st.sampled_from(FEATURES), min_size=1),
    st.none() | st.sampled_from([each for each in MAINLOOPS if "depth" not in each]),
)
def test_graphs_keep_the_meaning_of_random_programs(seed, features, mainloop):
    text, sizes, _ = random_program(seed, features, max_size=200, mainloop=mainloop)
    original = parse(text)
    module, args = lower(original, backend="evt").module, random_inputs(original, sizes, seed)
    run_pipeline(module, "convert-tile-to-evt")
    module = parse(print_ir(module))
    check(original, args, interpret(module, *args))
    run_pipeline(module, "emit-evt")
    assert emitted_source(module).count("fgc_start_") == print_ir(module).count("#tile.launch")


def test_the_built_programs_use_every_node():
    used = set(re.findall(r"\w+", "".join(map(source, PROGRAMS.values()))))
    headers = ("nodes", "tile_nodes", "rows", "groups")
    text = "".join((build.INCLUDE / f"fgc/{name}.hpp").read_text() for name in headers)
    helpers = {"Values", "Edge", "Vertex", "RowSite", "Prefetch", "RowGroup"}
    nodes = set(re.findall(r"struct (\w+) \{", text)) - helpers
    assert nodes - used == set()


def test_tables_leave_room_for_a_larger_tile():
    text = (EXAMPLES / "rope.mlir").read_text()
    assert "Tile<192, 128," in source(text)
    assert "Tile<128, 128," in source(text.replace("M x 1 x 64", "M x N/128 x 64"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_builds(name):
    try:
        build.fingerprint()
    except RuntimeError as missing:
        pytest.skip(str(missing))
    kernel = compile(PROGRAMS[name], backend="evt", schedule={"tile_m": 64, "tile_n": 128, "pingpong": True})
    assert kernel.launches == 1 + (name == "reductions")


@pytest.mark.parametrize(
    ("name", "schedule", "message"),
    [
        ("bounded rows, then their sum", {"row_reduce": "cluster"}, "no clusters to share a row"),
        ("8 columns", {"tile_m": 192, "pingpong": False}, "no cooperative tile of 192 rows"),
        ("8 columns", {"split_k": 2}, "cannot split K"),
        ("8 columns", {"stages": 3}, "cannot pin stages"),
    ],
)
def test_what_it_cannot_do_is_located_and_names_the_other_backend(name, schedule, message):
    with pytest.raises(CompileError, match=rf"(?s):\d+:\d+: error: .*{message}.*cutedsl"):
        source(CASES[name].text, schedule=schedule)


def test_groups_of_k_are_a_located_error():
    with pytest.raises(CompileError, match=r"\.mlir:\d+:\d+: error: .* grouped along K; the .cutedsl"):
        compile(EXAMPLES / "moe_wgrad.mlir", backend="evt")


def test_missing_tools_are_named(monkeypatch, tmp_path):
    text = PROGRAMS["fragments"]
    monkeypatch.setenv("FGC_CUTLASS", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"has no include/cutlass/version\.h"):
        compile(text, backend="evt")
    (tmp_path / "include/cutlass").mkdir(parents=True)
    (tmp_path / "include/cutlass/version.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    with pytest.raises(RuntimeError, match="needs nvcc"):
        compile(text, backend="evt")
    monkeypatch.delenv("FGC_CUTLASS")
    with pytest.raises(RuntimeError, match="needs CUTLASS's headers"):
        compile(text, backend="evt")
