"""Weight gradients with scales for 1 x 128 blocks of both operands, in groups along K, in the emulator."""

from pathlib import Path

import numpy as np
from emulator import Emulated
from fgc.compiler import parse
from fgc.compiler.inputs import random_inputs

EXAMPLE = Path(__file__).parents[2] / "examples" / "moe_fp8_wgrad.mlir"


def test_groups_may_be_empty_and_may_end_inside_a_block():
    module = parse(EXAMPLE.read_text())
    args = random_inputs(module, {"M": 40, "N": 72, "K": 400, "G": 4})
    args[2][:] = [37, 37, 256, 390]
    (dw,) = Emulated(module, schedule={"tile_m": 64, "tile_n": 48}).checked(args)
    assert [bool(each.astype(np.float32).any()) for each in dw] == [True, False, True, True]
