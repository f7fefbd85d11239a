"""Reductions down the columns that feed back, in the emulator."""

import pytest
from column_reductions import CASES
from emulator import Emulated
from fgc.compiler import parse
from fgc.compiler.inputs import random_inputs


@pytest.mark.parametrize("name", CASES)
def test_cases(name: str) -> None:
    text, sizes, schedule = CASES[name]
    emulated = Emulated(module := parse(text), multiprocessors=2, schedule=schedule)
    assert len(emulated.sources) == 1
    emulated.checked(random_inputs(module, sizes))
