"""`linear_cross_entropy` and the backend's loss, over more than one chunk of tokens."""

import functools
import gc

import pytest
from fgc.runtime import graphs
from harness import DEVICE, extra_bytes, hopper_only, torch

loss_checks = pytest.importorskip("loss_checks")
spellings = pytest.importorskip("loss_spellings")
replay = pytest.importorskip("fgc.frontends.torch.replay")
SIZES = {"tokens": (2, 2500), "vocabulary": 20011, "hidden": 256}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    spellings.report(clear=True)
    with torch._inductor.config.patch(compile_threads=1):  # xdist's workers already fill the cores
        yield


def inputs(**changed):
    x, weight, target, bias = loss_checks.problem(DEVICE, **SIZES | changed)
    return x, weight, bias, target


@pytest.mark.parametrize("name", loss_checks.OPTIONS)
def test_options(name):
    options = loss_checks.OPTIONS[name]
    given = loss_checks.problem(DEVICE, **SIZES, ignore_index=options.get("ignore_index", -100))
    loss_checks.check_loss(*given, {}, **options)


@pytest.mark.parametrize("name", ["plain", "label_smoothing", "softcap and z_loss"])
def test_one_chunk(name):
    given = loss_checks.problem(DEVICE, **SIZES | {"tokens": (2, 2250)})
    loss_checks.check_loss(*given, {}, **loss_checks.OPTIONS[name])


@pytest.mark.parametrize("changed", [{"scale": 300}, {"dtype": torch.float16}], ids=["large logits", "f16"])
def test_with_another_offset(changed):
    loss_checks.check_loss(*loss_checks.problem(DEVICE, **SIZES, **changed), {})


@pytest.mark.parametrize("scale", [2, 300])
def test_nothing_waits_for_the_gpu(scale):
    x, weight, target, _ = loss_checks.problem(DEVICE, **SIZES, scale=scale)
    leaves = x.requires_grad_(), weight.requires_grad_()
    for _ in range(2):  # the first builds the kernels
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        slept = torch.cuda.current_stream().record_event()
        torch.autograd.grad(loss_checks.linear_cross_entropy(x, weight, target), leaves)
    assert not slept.query()


def test_memory_does_not_follow_the_logits():
    x, weight, target, _ = loss_checks.problem(DEVICE, (32768,), vocabulary=32768, hidden=128)
    leaves = x.requires_grad_(), weight.requires_grad_()
    used = extra_bytes(
        lambda: torch.autograd.grad(loss_checks.linear_cross_entropy(x, weight, target), leaves)
    )
    assert used < 0.2 * 2 * 32768**2


def test_a_cuda_graph_serves_small_and_large_logits():
    x, weight, _, target = inputs()
    leaves = x.requires_grad_(), weight.requires_grad_()

    def step(fn, *given):
        loss = fn(*given, target)
        return loss.detach(), *torch.autograd.grad(loss, given)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(loss_checks.linear_cross_entropy, *leaves)
    for factor in (1, 8, 32):
        weight.detach().mul_(factor)
        graph.replay()
        wanted = step(loss_checks.reference, *(each.double() for each in leaves))
        assert max(map(loss_checks.error, found, wanted)) < 2**-7.5


@hopper_only
@pytest.mark.parametrize("fn", spellings.FUSED, ids=lambda fn: fn.__name__)
def test_the_backend_finds_it(fn):
    call = torch.compile(fn, backend="fgc", options={"any_size": True}, fullgraph=True)
    spellings.check_spelling(fn, call, inputs(), every_result=True)
    spellings.check_spelling(fn, call, inputs(scale=300))
    assert {each.fused for each in spellings.losses_in_report()} == {True}


@hopper_only
@pytest.mark.parametrize("fn", [spellings.causal, spellings.both_losses], ids=lambda fn: fn.__name__)
def test_reduce_overhead(fn):
    torch._dynamo.utils.counters.clear()
    call = torch.compile(fn, backend="fgc", mode="reduce-overhead")
    for scale in (2, 2, 2, 300, 2):
        torch.compiler.cudagraph_mark_step_begin()
        spellings.check_spelling(fn, call, inputs(tokens=(2, 4096), vocabulary=50257, scale=scale))
    assert [each.fused for each in spellings.losses_in_report()] == [True]
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@hopper_only
def test_the_backends_memory_does_not_follow_the_logits():
    x, weight, bias, target = inputs(tokens=(8, 4096), vocabulary=32768, hidden=128)
    leaves, call = (
        (x.requires_grad_(), weight.requires_grad_()),
        torch.compile(spellings.masked, backend="fgc"),
    )

    def step():
        return torch.autograd.grad(call(x, weight, bias, target), leaves)

    step()
    assert extra_bytes(step) < 0.2 * 2 * 32768**2


@hopper_only
@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
def test_data_and_tensor_parallelism_on_four_gpus(tmp_path):
    loss_checks.check_ranks(DEVICE, tmp_path)


@pytest.mark.parametrize("tokens", [2250, 2500], ids=["one chunk", "chunks"])
@pytest.mark.parametrize("name", ["plain", "label_smoothing", "softcap and z_loss", "all"])
def test_a_replay_gives_the_same_bits(name, tokens, monkeypatch):
    call = functools.partial(loss_checks.linear_cross_entropy, **loss_checks.OPTIONS[name])
    loss_checks.check_replays(
        call, *loss_checks.problem(DEVICE, **SIZES | {"tokens": (2, tokens)}), monkeypatch
    )


@pytest.mark.parametrize("on_own_stream", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loop_s_calls_become_cuda_graphs_with_the_same_bits(reduction, on_own_stream, monkeypatch):
    launches, launch = [], graphs.Graph.launch
    monkeypatch.setattr(graphs.Graph, "launch", lambda graph: launches.append(launch(graph)))
    monkeypatch.setattr(replay, "_history", functools.cache(replay._history.__wrapped__))
    x, weight, _, target = inputs()
    given = x.clone(), weight.clone(), target.clone()
    leaves = [each.requires_grad_() for each in given[:2]]

    def step(turn):
        for each, values in zip(given, (x * (1 + 31 * turn), weight, target.roll(turn, -1)), strict=True):
            each.detach().copy_(values)
        loss = loss_checks.linear_cross_entropy(*given, reduction=reduction)
        return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)

    def on_host(results):
        return [each.cpu() for each in results]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_own_stream else None):
        wanted = [on_host(step(turn)) for turn in (0, 1)]  # the second has rows that overflow
        for turn in [0, 1] * 6:
            torch.testing.assert_close(on_host(step(turn)), wanted[turn], rtol=0, atol=0)
    assert launches
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(0)
        replay._history.cache_clear()  # which destroys the graphs
        gc.collect()
    graph.replay()
    torch.testing.assert_close(on_host(found), wanted[0], rtol=0, atol=0)
