import pytest
from geometries import CASES
from harness import BACKEND, Program


@pytest.mark.parametrize("name", CASES)
def test_geometry(name):
    text, sizes, launches = CASES[name]
    program = Program(text)
    program.run(sizes, twice=True)
    program.run(sizes, dyadic=True, inputs="window", outputs="window")
    assert program.kernel.launches == launches or (BACKEND == "evt" and "bounds" in text)
