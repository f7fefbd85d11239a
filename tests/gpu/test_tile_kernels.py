"""The tile kernel, in vectors and element by element."""

import pytest
from harness import Program, default_backend_only
from tile_kernels import CASES


@default_backend_only
@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    text, sizes = CASES[name]
    program = Program(text)
    program.run(sizes, twice=True)
    program.run(sizes | {"M": 13 * sizes["M"], "N": 19 * sizes["N"]}, twice=True)
    program.run(sizes, inputs="odd window", outputs="odd window")
