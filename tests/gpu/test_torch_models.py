"""`torch.compile(backend="fgc")` on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICE, hopper_only, torch

pytest.importorskip("transformers")

from fgc.frontends.torch import ops, report
from torch_checks import check_gated, check_model, fused, gated, gated_weights

pytestmark = [hopper_only, pytest.mark.filterwarnings("error::fgc.runtime.SlowPathWarning")]
OPTIONS = {"any_size": True}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)
    with torch._inductor.config.patch(compile_threads=1):  # xdist's workers already fill the cores
        yield


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit"])
def test_models(name):
    check_model(name, DEVICE, {}, steps=12, layers=2, width=1024, tokens=8192)


def test_a_model_with_its_norms_fused_too():
    check_model("gpt2", DEVICE, OPTIONS, steps=4, width=256, tokens=512)
    assert all(
        any("epi.reduce" in each.program for each in fused(graph)) for graph in ("forward", "backward")
    )


def test_reduce_overhead_at_a_size_that_is_worth_fusing():
    torch._dynamo.utils.counters.clear()
    call, matrices = (
        torch.compile(gated, backend="fgc", mode="reduce-overhead"),
        gated_weights(DEVICE, 1024, 4096),
    )
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check_gated(call, (4, 2048, 1024), matrices)
    assert [each.products for each in fused("forward")] == [2] and fused("backward"), report()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_new_lengths_need_no_new_graph():
    call, matrices = (
        torch.compile(gated, backend="fgc", options=OPTIONS, dynamic=True),
        gated_weights(DEVICE, 256, 512),
    )
    check_gated(call, (2, 100, 256), matrices)
    programs = ops.program.cache_info().currsize
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in ((3, 77), (2, 129), (5, 300)):
            check_gated(call, (batch, length, 256), matrices)
    assert fused("forward") and fused("backward") and ops.program.cache_info().currsize == programs


def test_autocast():
    call = torch.compile(gated, backend="fgc", options=OPTIONS)
    check_gated(
        torch.autocast(DEVICE, torch.bfloat16)(call),
        (2, 100, 256),
        gated_weights(DEVICE, 256, 512, torch.float32),
    )
    assert [each.products for each in fused("forward")] == [2] and fused("backward"), report()


def test_ranks_that_share_a_cold_cache(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "torch_ranks.py", DEVICE, tmp_path]
    settings = {"FGC_CACHE_DIR": str(tmp_path / "fgc"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("gradients agree") == 2
