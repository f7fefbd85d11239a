"""Per-batch and per-position inputs of a GEMM whose batch is folded into M."""

import pytest
from folded_batches import FOLDED, SIZES
from harness import Program

GATE, HALVES = FOLDED
BUILDS = {
    "ping-pong": (GATE, {"schedule": {"tile_m": 128, "tile_n": 192, "pingpong": True, "cluster_m": 2}}),
    "cooperative": (HALVES, {"schedule": {"tile_m": 128, "pingpong": False}}),
    "swapped": (GATE, {"schedule": {"swap": True, "tile_m": 32, "split_k": 2}}),
    "mma_sync": (GATE, {"schedule": {"mainloop": "mma_sync"}}),
    "evt": (GATE, {"backend": "evt"}),
}


@pytest.mark.parametrize("name", BUILDS)
def test_any_batch_size_and_layout(name):
    text, options = BUILDS[name]
    program = Program(FOLDED[text], **options)
    for sizes, layout in zip(SIZES, ["odd window", "every other", "transposed"] * 2, strict=True):
        program.run(sizes, twice=True)
        program.run(sizes, dyadic=True, inputs=layout, outputs="window")
