"""Block scales that go through the operands' stages, in the emulator."""

from pathlib import Path

import numpy as np
import pytest
from emulator import Emulated, on_device
from fgc.compiler import parse
from fgc.compiler.check import check
from fgc.compiler.inputs import random_inputs

WGRAD = Path(__file__).parents[2] / "examples" / "fp8_wgrad.mlir"
GATED = """
epi.func @gated(
    %x: tensor<M x K x f8E4M3FN>,
    %g: tensor<N x K x f8E4M3FN>,
    %u: tensor<N x K x f8E4M3FN>,
    %sx: tensor<M x ceildiv(K, 128) x f32>,
    %sg: tensor<ceildiv(K, 128) x N x f32>,
    %su: tensor<ceildiv(K, 128) x N x f32>
) {
  %gt = epi.transpose %g
  %ut = epi.transpose %u
  %gate = epi.scaled_matmul %x, %gt, %sx, %sg {block_a = [1, 128], block_b = [128, 1]}
  %up = epi.scaled_matmul %x, %ut, %sx, %su {block_a = [1, 128], block_b = [128, 1]}
  %y = epi.mul %gate, %up
  epi.return %y
}"""
ONE_CTA = {"tile_m": 64, "stages": 2, "staged_scales": True, "split_k": 1, "swap": False, "stream_k": False}


def run(text: str, sizes: dict[str, int], layouts: dict[int, dict[str, int]], **schedule: int) -> None:
    """`layouts` has the arguments of `on_device` for some of the program's, by position."""
    module = parse(text)
    emulated, args = (
        Emulated(module, multiprocessors=1, schedule=ONE_CTA | schedule),
        random_inputs(module, sizes),
    )
    assert len(emulated.sources) == 1
    results = emulated(*(on_device(arg, **layouts.get(i, {})) for i, arg in enumerate(args)))
    check(module, args, [np.asarray(each) for each in results])


@pytest.mark.parametrize("padding", [0, 2])
def test_whole_and_aligned_tiles_take_vectors_and_others_words(padding: int) -> None:
    """With padding, every other k-tile's scales are unaligned. The k-tiles also go round the stages."""
    layouts = {2: {"transposed": True, "padding": padding}, 3: {"padding": padding}}
    run(WGRAD.read_text(), {"M": 68, "N": 52, "K": 272}, layouts, tile_n=48, pingpong=True)


def test_each_weights_scales_have_their_own_strides() -> None:
    run(GATED, {"M": 8, "N": 52, "K": 272}, {5: {"padding": 2}}, tile_n=96)
