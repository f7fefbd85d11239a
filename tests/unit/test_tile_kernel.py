"""The tile kernel, in the emulator."""

import pytest
from emulator import Emulated
from emulator.tracing import warp_function
from fgc.backends.cutedsl.core import ptx
from fgc.compiler import parse
from fgc.compiler.inputs import random_inputs
from tile_kernels import CASES


@pytest.mark.parametrize(
    "name", ["block casts", "scaled casts, ragged", "both reductions", "both reductions, ragged"]
)
def test_cases(name):
    text, sizes = CASES[name]
    emulated = Emulated(module := parse(text), multiprocessors=1)
    emulated.checked(random_inputs(module, sizes))
    assert "TileKernel" in emulated.plan.launches[0].source


def test_the_next_tiles_prefetch_stays_inside_the_input(
    monkeypatch: pytest.MonkeyPatch, request: pytest.FixtureRequest
) -> None:
    """The emulator ignores a prefetch, but checks a load. Two CTAs take three ragged tiles."""
    loads = []
    warp_function.cache_clear()
    request.addfinalizer(warp_function.cache_clear)
    monkeypatch.setattr(
        ptx, "prefetch_to_l2", lambda at, inside: loads.append(ptx.load_global(at, 1, inside))
    )
    module = parse(CASES["both reductions"][0])
    Emulated(module, multiprocessors=1).checked(random_inputs(module, {"M": 264, "N": 24}))
    assert loads
