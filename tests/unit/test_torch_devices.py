"""What the PyTorch frontend does on each kind of GPU, with fake tensors."""

import contextlib

import pytest
import torch
from fgc.compiler import CompileError
from fgc.frontends.torch import fusing, ops, report, timing, trials, verdicts
from fgc.frontends.torch.differentiate import Fused
from fgc.frontends.torch.graphs import Unsupported
from fgc.frontends.torch.tracing import functional, inputs_of
from torch._subclasses.fake_tensor import FakeTensorMode

SECOND = torch.device("cuda", 1)


@pytest.fixture
def builds(monkeypatch):
    """For each kernel that is compiled, the GPU that was current."""
    current, seen = [None], []

    @contextlib.contextmanager
    def made_current(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(ops, "made_current", made_current)
    monkeypatch.setattr(ops, "compile", lambda module, **options: seen.append(current[-1]))
    report(clear=True)
    yield seen
    ops.program.cache_clear()


def layer_on(capability, monkeypatch):
    """A graph on the second GPU of a machine whose first is an H100."""
    found = {torch.device("cuda", 0): (9, 0), SECOND: divmod(capability, 10)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", found.__getitem__)
    with FakeTensorMode():
        fakes = [torch.empty(s, dtype=torch.bfloat16, device=SECOND) for s in ((16384, 768), (768, 3072))]
    graph = functional(lambda x, w: (torch.mm(x, w).tanh(),), fakes)
    for node in inputs_of(graph):
        node.meta["example_value"] = node.meta["val"]
    return graph


def decided(capability, monkeypatch, times, **settings):
    monkeypatch.setattr(timing, "gpu_name", lambda device, in_interpreter: f"sm_{capability}")
    monkeypatch.setattr(trials.Trial, "verdict", lambda self, gpu: verdicts.Verdict(times[:1], times[1:]))
    fusing.fuse(layer_on(capability, monkeypatch), "inference", fusing.Settings(**settings))
    (decision,) = report(clear=True)
    return decision


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_where_the_estimates_do_not_hold_every_fusion_is_timed(capability, builds, monkeypatch):
    slower = decided(capability, monkeypatch, (30.0, 20.0))
    assert not slower.fused and slower.reason == "fusing tanh took 30.0 us, and Inductor's kernels 20.0"
    untimed = decided(capability, monkeypatch, (10.0, 20.0), timing=False)
    assert not untimed.fused and f"cuda:1 is sm_{capability}, and the option timing is off" in untimed.reason
    assert not builds
    assert decided(capability, monkeypatch, (10.0, 20.0)).fused and builds == [SECOND]


def test_a_sure_gain_is_not_timed_and_an_old_gpu_gets_nothing(builds, monkeypatch):
    assert "should save" in decided(90, monkeypatch, (30.0, 20.0)).reason and builds == [SECOND]
    assert "no kernels for cuda:1, which is sm_75" in decided(75, monkeypatch, (10.0, 20.0)).reason


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_flex_gemm_builds_for_the_gpu_of_its_tensors(capability, builds, monkeypatch):
    Fused(layer_on(capability, monkeypatch), (), ops.Options())
    assert builds == [SECOND]


def test_flex_gemm_names_what_a_gpu_lacks(builds, monkeypatch):
    with pytest.raises(Unsupported, match="no kernels for cuda:1, which is sm_75"):
        Fused(layer_on(75, monkeypatch), (), ops.Options())
    with pytest.raises(CompileError, match="pingpong"):
        Fused(layer_on(80, monkeypatch), (), ops.Options(schedule={"pingpong": True}))
    assert not builds
