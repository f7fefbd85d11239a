"""`register_experts`, over several tiles for each expert."""

import pytest
from harness import DEVICE, extra_bytes, torch

checks = pytest.importorskip("experts_checks")
from fgc.frontends.torch import register_experts  # noqa: E402

SIZES = {"hidden": 256, "inner": 320, "count": 12}


@pytest.fixture(autouse=True)
def registered():
    torch.compiler.reset()
    register_experts()


@pytest.mark.parametrize("kind", checks.KINDS)
def test_results_and_gradients(kind):
    module = checks.experts(kind, DEVICE, **SIZES)
    x, index, s = checks.routed(module, 1500, top_k=4)
    index[::5, 1], index[7] = module.num_experts, module.num_experts
    first = checks.check_experts(module, x, index, s)
    assert all(map(torch.equal, first, checks.results(module, x, index, s)))


@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_f16_with_odd_widths():
    module = checks.experts("interleaved", DEVICE, torch.float16, hidden=77, inner=45)
    checks.check_experts(module, *checks.routed(module, 301, top_k=3))


def test_no_tokens_and_one_token():
    module = checks.experts("interleaved", DEVICE, **SIZES)
    assert not any(each.any() for each in checks.results(module, *checks.routed(module, 0, top_k=4)))
    module.limit = 7.0
    checks.check_experts(module, *checks.routed(module, 1, top_k=4))


def test_a_cuda_graph_replays_with_new_routing():
    module = checks.experts("stacked", DEVICE, **SIZES)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        given, later = (checks.routed(module, 1500, top_k=4) for _ in range(2))
        wanted = [each.detach() for each in checks.results(module, *later)]
        with torch.cuda.graph(graph, stream=stream):
            got = checks.results(module, *given)
        for old, new in zip(given, later, strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        assert all(map(torch.equal, got, wanted))


@pytest.mark.parametrize("backend", ["inductor", "fgc"])
@pytest.mark.parametrize("name", checks.MODELS)
def test_compiled_models(name, backend):
    model, ids = checks.moe_model(name, DEVICE, width=128, tokens=512)
    call = torch.compile(model, backend=backend, fullgraph=True)
    for length in (256, 100):
        checks.check_moe_model(model, ids[:, :length].contiguous(), call)


def test_the_backward_pass_holds_no_copy_of_the_tokens_for_long():
    """At most H, dH, s * A and one matrix of gathered rows are alive at once."""
    module = checks.experts("stacked", DEVICE, **SIZES)
    tokens, top_k = 16384, 4
    given = checks.routed(module, tokens, top_k)
    leaves = given[0], given[2], *module.parameters()
    used = extra_bytes(lambda: torch.autograd.grad(module(*given), leaves, given[0].detach()))
    assert used < 1.1 * 2 * tokens * top_k * (5 * SIZES["inner"] + SIZES["hidden"])
