"""The tile kernel, in the emulator."""

import pytest
from emulator import Emulated
from fgc.compiler import parse
from fgc.compiler.inputs import random_inputs
from tile_kernels import CASES


@pytest.mark.parametrize(
    "name", ["block casts", "scaled casts, ragged", "both reductions", "both reductions, ragged"]
)
def test_cases(name):
    text, sizes = CASES[name]
    emulated = Emulated(module := parse(text), multiprocessors=1)
    emulated.checked(random_inputs(module, sizes))
    assert "TileKernel" in emulated.plan.launches[0].source
