"""Results that are contiguous along M go through shared memory and TMA."""

import pytest
from emulator import Emulated
from fgc.backends.cutedsl.build import build_cubins
from fgc.compiler import parse
from fgc.compiler.driver.cubins import footprints
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from transposed_stores import CASES, TWO_CASTS, transposing

STAGED = "transposed=True"


@pytest.mark.parametrize("name", CASES)
def test_in_the_emulator(name):
    text, sizes, schedule = CASES[name]
    emulated = Emulated(module := parse(text), multiprocessors=2, schedule=schedule)
    assert STAGED in emulated.sources[0]
    assert ("pooled=True" in emulated.sources[0]) == (name in ("two casts", "fp8", "fp8, ping-pong"))
    emulated.checked(random_inputs(module, sizes))


def test_both_casts_build_with_no_spills():
    (launch,) = lower(parse(TWO_CASTS), shapes=[{"M": 16384, "N": 28672, "K": 4096}]).plan.launches
    assert "Sm90Gemm" in launch.source and launch.source.count("store_tile") == 2
    (footprint,) = footprints(build_cubins([launch.source], "sm_90a")[0]).values()
    assert not footprint.stack_bytes and not footprint.serialised


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (transposing("bf16").replace("16*R", "M"), {}),
        (transposing("bf16"), {"schedule": {"mainloop": "mma_sync"}}),
        (transposing("bf16"), {"backend": "evt"}),
    ],
    ids=["any M", "mma_sync", "evt"],
)
def test_other_kernels_store_elements(text, options):
    (launch,) = lower(parse(text), **options).plan.launches
    assert not any(view.written for view in launch.views) and "store_tile" not in launch.source
