"""Results whose rows start at any byte, in the variant that is built for them."""

import pytest
from harness import Program, hopper_only
from realigned_stores import CASES


@hopper_only
@pytest.mark.parametrize("name", CASES)
def test_every_misalignment(name):
    text, schedule = CASES[name]
    program = Program(text, schedule=schedule, jit=True)
    program.run({"M": 1037, "N": 1333, "K": 64}, twice=True)
    for layout in ("window", "odd window"):
        program.run({"M": 1037, "N": 1333, "K": 64}, outputs=layout)
