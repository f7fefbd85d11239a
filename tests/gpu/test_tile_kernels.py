"""The tile kernel, in vectors and element by element."""

import pytest
from harness import Program, default_backend_only
from tile_kernels import CASES, random_in_tiles


@default_backend_only
@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    text, sizes = CASES[name]
    program = Program(text)
    program.run(sizes, twice=True)
    program.run(sizes | {"M": 13 * sizes["M"], "N": 19 * sizes["N"]}, twice=True)
    program.run(sizes, inputs="odd window", outputs="odd window")


@default_backend_only
@pytest.mark.parametrize("seed", range(60))
def test_random_epilogues(seed):
    if (case := random_in_tiles(seed, most=600)) is None:
        pytest.skip("its matmul has a batch")
    text, sizes, fast_math = case
    Program(text, fast_math=fast_math).run(sizes, twice=True)
