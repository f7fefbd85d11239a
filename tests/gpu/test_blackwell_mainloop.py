"""fgc's own SM100 mainloop. It skips on any GPU without `tcgen05`."""

import microscaled
import pytest
from end_cases import CASES
from fgc.backends.targets import TARGETS
from harness import ALIGNED, Program, arch_for, mnk
from sm100_programs import ENDS, JOINED, PINNED, REFUSED, random_case

SIZES = [ALIGNED, mnk(131, 78, 46), mnk(1, 2, 2), mnk(136, 136, 0), mnk(3000, 2000, 520)]
TILINGS = [(128, 1, 1), (192, 1, 2), (192, 2, 1), (256, 2, 2)]


@pytest.fixture(autouse=True)
def options():
    if not TARGETS[arch := arch_for("evt")].tcgen05:
        pytest.skip("needs sm_100a, sm_103a or sm_110a")
    return {"arch": arch, "backend": "cutedsl"}


def pinned(tiling):
    return PINNED | dict(zip(("tile_n", "cluster_m", "cluster_n"), tiling, strict=True))


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("name", ["plain", "swiglu", "wgrad", "logsumexp"])
def test_tiles(name, tiling, options):
    program = Program.example(name, schedule=pinned(tiling), **options)
    for sizes in SIZES:
        program.run(sizes, dyadic=True, twice=True)


@pytest.mark.parametrize("name", [name for name in microscaled.PROGRAMS if name not in REFUSED])
def test_scaled_operands(name, options):
    text = microscaled.PROGRAMS[name]
    Program(text, schedule=PINNED, **options).run(microscaled.sizes(text), dyadic=True, twice=True)


@pytest.mark.parametrize("name", ENDS)
def test_sums_and_gathers(name, options):
    program = Program(CASES[name].text, schedule=PINNED | ENDS[name], **options)
    program.run(CASES[name].all_sizes, twice=True)


@pytest.mark.parametrize("cluster_m", [1, 2])
def test_joined_gemms(cluster_m, options):
    program = Program(JOINED, schedule=PINNED | {"cluster_m": cluster_m}, **options)
    for sizes in SIZES:
        program.run(sizes | {"V": 72}, dyadic=True, twice=True)
    assert program.kernel.launches == 1


@pytest.mark.parametrize("layout", ["odd window", "off by one", "transposed"])
def test_layouts(layout, options):
    program = Program.example("residual", schedule=PINNED, **options)
    program.run(mnk(392, 520, 136), inputs=layout, outputs=layout)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed, options):
    (text, sizes, fast_math), schedule = random_case(seed, max_size=600)
    if options["arch"] == "sm_103a" and "i8>" in text:
        pytest.skip("tcgen05 has no integer product on sm_103a")
    Program(text, schedule=schedule, fast_math=fast_math, **options).run(sizes)
