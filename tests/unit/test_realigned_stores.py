"""Rows that start anywhere are stored in shifted vectors, in the emulator."""

import pytest
from emulator import Emulated
from fgc.backends.cutedsl.epilogue.realigning import RealigningOutputPipeline
from fgc.compiler import parse
from fgc.compiler.driver.program import Program
from fgc.compiler.inputs import random_inputs
from realigned_stores import CASES


@pytest.mark.parametrize("name", CASES)
def test_every_misalignment(name, monkeypatch):
    text, schedule = CASES[name]
    module, sizes = parse(text), {"M": 69, "N": 197, "K": 16}
    options = {"shapes": [sizes], "layouts": Program(module).layouts_for(sizes), "schedule": schedule}
    realign, used = RealigningOutputPipeline._realign, []
    monkeypatch.setattr(RealigningOutputPipeline, "_realign", lambda *args: used.append(realign(*args)))
    Emulated(module, **options).checked(random_inputs(module, sizes))
    assert used
