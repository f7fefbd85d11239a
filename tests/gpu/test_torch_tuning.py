"""The PyTorch frontend's tuning options on a GPU, with few candidates."""

import json

import pytest
from harness import DEVICE, hopper_only, torch

pytest.importorskip("transformers")

from fgc.compiler.tuning import search
from fgc.frontends.torch import ops, report
from torch_checks import check_flex, check_gated, flex_cases, fused, gated, gated_weights

pytestmark = pytest.mark.filterwarnings("error:.*runs untuned")


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Gives what has been tuned into a cache that began empty."""
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    for backend in search.CANDIDATES:
        monkeypatch.setitem(search.CANDIDATES, backend, 2)
    ops.program.cache_clear()
    torch.compiler.reset()
    report(clear=True)
    with torch._inductor.config.patch(compile_threads=1):
        yield lambda: json.loads((tmp_path / "tuning.json").read_text())["entries"]
    ops.program.cache_clear()


def test_flex_gemm_tunes_once_around_its_pins(entries):
    case, pins = flex_cases(DEVICE, m=208, n=320, k=136)["captures"], {"config": {"tile_m": 128}}
    check_flex(case, {"tuned": True, **pins})
    (entry,) = entries()
    assert (entry["gpu"], entry["pinned"]) == (torch.cuda.get_device_name(), pins["config"])
    assert entry["schedules"][0]["tile_m"] == 128 and entry["microseconds"][0] > 0

    ops.program.cache_clear()  # as in a new process
    check_flex(case, {"autotune": True, **pins})
    assert entries() == [entry]


@hopper_only
def test_the_backend_tunes_each_kernel_before_cuda_graphs_capture_it(entries):
    options = {"any_size": True, "tune": True, "triton.cudagraphs": True}
    call, matrices = torch.compile(gated, backend="fgc", options=options), gated_weights(DEVICE, 256, 512)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        check_gated(call, (2, 100, 256), matrices)
    assert fused("forward") and fused("backward"), report()
    assert len(entries()) == len({each.program for each in report() if each.fused})
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
