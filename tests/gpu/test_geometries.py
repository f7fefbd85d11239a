import pytest
from geometries import CASES
from harness import BACKEND, TARGET, Program


@pytest.mark.parametrize("name", CASES)
def test_geometry(name):
    text, sizes, launches = CASES[name]
    program = Program(text)
    program.run(sizes, twice=True)
    program.run(sizes, dyadic=True, inputs="window", outputs="window")
    has_clusters = TARGET.wgmma and BACKEND == "cutedsl"
    assert program.kernel.launches == launches or (not has_clusters and "bounds" in text)
