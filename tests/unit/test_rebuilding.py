"""A tile whose cubin spills, or outgrows the instruction cache, is turned down on every path."""

import json
import re
from pathlib import Path

import pytest
from fgc.backends.variant import Variant
from fgc.compiler import compile, parse
from fgc.compiler.driver.cubins import footprints, local_bytes
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.variants import Variants
from fgc.tools.cli import main
from mock_cuda import timing

PLAIN = Path(__file__).parents[2] / "examples" / "plain.mlir"
SIZES = {"M": 8192, "N": 8192, "K": 1024}
SIGMOID_LOSS = """
epi.func @sigmoid_loss(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %z = epi.matmul %x, %wt
  %each = epi.softplus %z
  %loss = epi.reduce %each {kind = "sum", axes = [0, 1]}
  %s = epi.sigmoid %z
  %dz = epi.cast %s {to = bf16}
  epi.return %loss, %dz
}"""


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The tiles built so far. A kernel is named after its tile, and spills unless far under the first."""
    tiles = []

    def kernel_for(schedule):
        tiles.append(area := schedule["tile_m"] * schedule["tile_n"])
        return timing.cubin("area", area, stack=1200 * (area > 0.7 * tiles[0]))

    timing.install(monkeypatch, tmp_path / "cache", kernel_for)
    return tiles


@pytest.mark.parametrize("options", [{}, {"shapes": [SIZES]}, {"batch_invariant": True}, {"arch": "sm_80"}])
def test_compile_keeps_no_tile_that_spills(builds, options, tmp_path):
    compile(PLAIN, jit=False, **options).save(tmp_path / "kernel")
    assert len(builds) > 1
    assert {local_bytes(each.read_bytes()) for each in (tmp_path / "kernel").glob("*.so")} == {0}


def test_the_command_line_builds_and_explains_the_same_tile(builds, tmp_path, capsys):
    shape = ["--shape", ",".join(f"{name}={size}" for name, size in SIZES.items())]
    assert main(["build", str(PLAIN), "-o", str(tmp_path / "kernel"), *shape]) == 0
    assert main(["explain", str(PLAIN), *shape]) == 0
    rows, columns = map(int, re.search(r"schedule  (\d+)x(\d+)", capsys.readouterr().out).groups())
    kernels = footprints((tmp_path / "kernel" / "libfgc_plain.so").read_bytes())
    assert kernels[f"kernel_area_{rows * columns}"].stack_bytes == 0


def test_a_pinned_tile_is_kept(builds):
    program = Program(parse(PLAIN), schedule={"tile_m": 128, "tile_n": 192, "pingpong": True})
    assert local_bytes(program.image(Variant())) == 1200
    assert builds == [128 * 192]


def test_where_every_tile_spills_the_first_choice_returns_after_a_few_builds(monkeypatch, tmp_path):
    tried = []

    def kernel_for(schedule):
        tried.append(json.dumps(schedule))
        return timing.cubin("attempt", len(tried), stack=600)

    timing.install(monkeypatch, tmp_path / "cache", kernel_for)
    assert "kernel_attempt_1" in footprints(Program(parse(PLAIN)).image(Variant()))
    assert 1 < len(tried) <= 4


def test_a_heavy_epilogue_really_gets_a_tile_that_fits():
    program = Program(parse(SIGMOID_LOSS))
    kernels = footprints(program.image(Variants(program, [], None).for_contiguous(SIZES)))
    stack_bytes, code_bytes, _ = kernels["fgc_sigmoid_loss_kernel0_gemm_0"]
    assert stack_bytes <= 16
    assert code_bytes < 140 * 1024
