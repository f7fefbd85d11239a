"""Every op on the values where its meaning has corners: NaN, infinities, ties, limits and zeros."""

import pytest
from corners import PROGRAMS
from harness import Program


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_corners(name, fast_math):
    text, args = PROGRAMS[name]
    program = Program(text, fast_math=fast_math)
    program.check(args, program.kernel(*program.tensors(args)))
