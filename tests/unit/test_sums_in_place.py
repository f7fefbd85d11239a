"""An f32 result that only adds to its input is added by TMA where the two are one tensor."""

from pathlib import Path

import numpy as np
import pytest
from emulator import Emulated, on_device
from fgc.compiler import parse
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs

WGRAD = (Path(__file__).parents[2] / "examples" / "wgrad.mlir").read_text()


@pytest.mark.parametrize(
    ("schedule", "padding"),
    [({"pingpong": True}, 0), ({"stream_k": True}, 0), ({"split_k": 2}, 0), ({}, 1)],
    ids=["ping-pong", "stream-K", "split-K", "copied"],
)
def test_in_place_or_not_the_bits_are_the_same(schedule, padding):
    module, sizes = parse(WGRAD), {"M": 136, "N": 72, "K": 200}
    pins = {"tile_m": 64, "tile_n": 64} | schedule
    emulated = Emulated(module, fast_math=True, schedule=pins, shapes=[sizes])
    assert "adds_in_place" in emulated.sources[0]
    *operands, total = args = random_inputs(module, sizes)
    tensors = [*map(on_device, operands), on_device(total, padding)]
    (apart,) = emulated(*tensors, out=[on_device(np.full_like(total, np.nan), padding)])
    check(module, args, [np.asarray(apart)], fast_math=True)
    emulated(*tensors, out=tensors[-1:])
    assert np.array_equal(tensors[-1], apart)


@pytest.mark.parametrize(
    ("text", "fast_math"),
    [
        (WGRAD, False),
        (WGRAD.replace("epi.add", "epi.sub"), True),
        (WGRAD.replace("epi.return %sum", "%twice = epi.mul %sum, 2.0\n  epi.return %sum, %twice"), True),
    ],
    ids=["subnormals kept", "a difference", "used again"],
)
def test_other_inputs_are_loaded(text, fast_math):
    assert "adds_in_place" not in lower(parse(text), fast_math=fast_math).plan.launches[0].source
