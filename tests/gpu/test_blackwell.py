"""The EVT backend on Blackwell's tensor cores. It skips on any other GPU."""

import microscaled
import pytest
from blackwell import DENSE, EVERY_NODE, MANY_TENSORS
from fgc.backends.targets import TARGETS
from harness import ALIGNED, FUSED, Program, arch_for, mnk

SIZES = [ALIGNED, mnk(131, 78, 46), mnk(1, 2, 2), mnk(136, 136, 0), mnk(0, 8, 8), mnk(3000, 2000, 520)]
TILINGS = [(128, 128, 1, 1), (128, 192, 1, 2), (128, 192, 2, 1), (128, 256, 2, 1), (256, 256, 2, 2)]


@pytest.fixture(autouse=True)
def arch():
    if not TARGETS[name := arch_for("evt")].tcgen05:
        pytest.skip("needs sm_100a, sm_103a or sm_110a")
    return name


def run(text, tiling=(), batch=None):
    fields = zip(("tile_m", "tile_n", "cluster_m", "cluster_n"), tiling, strict=False)
    program, batches = Program(text, backend="evt", schedule=dict(fields)), {"B": batch} if batch else {}
    for sizes in SIZES:
        program.run(sizes | batches, dyadic=True, twice=True)
    for layout in ("contiguous", "window", "off by one", "transposed"):
        program.run(ALIGNED | batches, inputs=layout, outputs=layout)


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_node(tiling):
    run(EVERY_NODE, tiling, batch=3)


def test_more_tensors_than_shared_memory_holds():
    run(MANY_TENSORS)


def test_splits_and_reductions_follow_in_row_kernels():
    run(FUSED.text)


@pytest.mark.parametrize("name", DENSE)
def test_dense_operands(name, arch):
    if name == "bytes" and arch == "sm_103a":
        pytest.skip("tcgen05 has no integer product on sm_103a")
    run(DENSE[name])


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("form", ["mxfp8", "nvfp4"])
def test_scaled_tiles(form, tiling):
    run(microscaled.linear(form, "blocked"), tiling)


@pytest.mark.parametrize("name", [name for name in microscaled.PROGRAMS if "groups" not in name])
def test_scaled_operands(name):
    if (text := microscaled.PROGRAMS[name]) == microscaled.PACKED_ALONG_N:
        pytest.skip("the evt backend needs fp4 operands whose pairs lie along K")
    Program(text, backend="evt").run(microscaled.sizes(text), dyadic=True, twice=True)
