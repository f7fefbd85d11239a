"""IR that was edited between passes builds, and gives the program's results."""

import pytest
from edits import PAIRS, alternating_reductions, edited
from geometries import CASES
from harness import ARCH, BACKEND, TARGET, Program, compile, mnk


@pytest.mark.skipif(TARGET.tcgen05 and BACKEND == "evt", reason="that epilogue has no reductions or sweeps")
@pytest.mark.parametrize(("edit", "case"), PAIRS)
def test_an_edit_keeps_the_results(edit, case):
    text, sizes, _ = CASES[case]
    program = Program(text)
    program.kernel = compile(edited(text, edit, ARCH, BACKEND), jit=False)
    program.run(sizes, twice=True)


def test_a_long_chain_of_kernels():
    Program(alternating_reductions(11)).run(mnk(131, 200, 40), twice=True)
