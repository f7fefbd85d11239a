"""Every op on the values where its meaning has corners: NaN, infinities, ties, limits and zeros."""

import numpy as np
import pytest
from corners import PROGRAMS, TAILS, across_the_range
from fgc.compiler import interpret
from harness import Program, to_numpy


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_corners(name, fast_math):
    text, args = PROGRAMS[name]
    program = Program(text, fast_math=fast_math)
    program.check(args, program.kernel(*program.tensors(args)))


def test_default_functions_keep_their_tails():
    """Relative to the true value, each is well within f16's rounding, down to bf16's least subnormal."""
    text, args = across_the_range()
    program = Program(text)
    results = program.kernel(*program.tensors(args))
    program.check(args, results)
    for name, got, true in zip(TAILS, results, interpret(program.module, *args), strict=True):
        np.testing.assert_allclose(to_numpy(got), true, rtol=2**-13, atol=2**-142, err_msg=name)
