"""The emulator agrees with kernels that have run on a GPU, and catches faults that are planted in them."""

from pathlib import Path

import pytest
from emulator import Emulated, Fault
from emulator.tracing import warp_function
from fgc.backends.cutedsl.core import ptx
from fgc.backends.cutedsl.core.pipeline import Pipeline
from fgc.backends.cutedsl.core.tile import Tile
from fgc.compiler import parse
from fgc.compiler.check import Mismatch
from fgc.compiler.inputs import random_inputs

SIZES = {"M": 136, "N": 128, "K": 256, "G": 3}
SMALL = {"tile_m": 64, "tile_n": 64}


def run(name, sizes=SIZES, **options):
    module = parse(Path(__file__).parents[2] / "examples" / f"{name}.mlir")
    Emulated(module, shapes=[sizes], **options).checked(random_inputs(module, sizes))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("residual", SMALL | {"pingpong": True, "cluster_m": 2}),
        ("wgrad", {"tile_m": 128, "tile_n": 128, "pingpong": False, "cluster_n": 2}),
        ("swiglu", SMALL | {"dynamic": True}),
        ("logsumexp", {"swap": True, "tile_m": 16, "tile_n": 64, "split_k": 2}),
        ("plain", {"swap": True, "tile_m": 80, "tile_n": 128}),
        ("plain", SMALL | {"stream_k": True}),
        ("moe_swiglu", SMALL),
        ("fp8_block", SMALL),
        ("bias_gelu", SMALL | {"mainloop": "mma_sync"}),
    ],
)
def test_examples_are_right(name, schedule):
    run(name, schedule=schedule)


@pytest.mark.parametrize(
    ("holder", "name", "planted", "symptom"),
    [
        (Pipeline, "consumer_wait", lambda *_: None, "changed under a wgmma|must be in|too many arrivals"),
        (Pipeline, "producer_acquire", lambda *_: None, "changed under a wgmma|deadlock|too many arrivals"),
        (Pipeline, "consumer_release", lambda *_: None, "deadlock"),
        (ptx, "wait_stores", lambda *_: None, "exits before its TMA stores"),
        (Tile, "inside", lambda *_: True, "out of bounds"),
    ],
)
def test_planted_faults_show(monkeypatch, request, holder, name, planted, symptom):
    warp_function.cache_clear()
    request.addfinalizer(warp_function.cache_clear)
    monkeypatch.setattr(holder, name, planted)
    with pytest.raises((Fault, Mismatch), match=symptom):
        schedule = SMALL | {"stages": 2, "split_k": 1, "cluster_m": 1, "cluster_n": 1, "stream_k": False}
        run("fp8_rowwise", {"M": 70, "N": 64, "K": 1024}, schedule=schedule)
