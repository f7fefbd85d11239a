"""Timing doubtful fusions and starting warm, on the CPU with a made-up timer."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fgc.frontends.torch import dynamo, fusing, ops, private, profit, report, timing, tokens, verdicts
from fgc.frontends.torch.verdicts import Verdict
from torch._dynamo.utils import counters
from torch_checks import assert_close, error, normal, run_as_it_is

INDUCTOR = private.generate


@pytest.fixture(autouse=True)
def timer(monkeypatch, tmp_path):
    """Each fusion is doubtful. `trials` has the calls of each, and `times` gives what they are to take."""
    state = SimpleNamespace(trials=[], times=lambda calls: [1.0, 2.0])

    def microseconds(calls, device):
        state.trials.append(calls)
        return state.times(calls)

    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(private, "generate", run_as_it_is)
    monkeypatch.setattr(private, "standalone", lambda graph, inputs: graph)
    monkeypatch.setattr(timing, "gpu_name", lambda device, in_interpreter: "a GPU")
    monkeypatch.setattr(timing, "microseconds", microseconds)
    for name, value in {"_SHORTEST_MATMUL": 0, "_THIN_ROWS": 0}.items():
        monkeypatch.setattr(profit, name, value)
    torch.manual_seed(0)
    report(clear=True)
    return state


def run(fn, *args, **options):
    torch.compiler.reset()
    result = torch.compile(fn, backend="fgc", options={"interpreter": True, **options}, fullgraph=True)(*args)
    return result, report(clear=True)


def layers(x, w):
    return ((x @ w).tanh() @ w).tanh()


def operators(call):
    return [
        each.target.__name__.partition(".")[0] for each in call.func.graph.nodes if each.op == "call_function"
    ]


def test_a_verdict_is_timed_once_for_all_layers_and_later_compilations(timer, tmp_path):
    args = normal(16, 32), normal(32, 32, scale=0.2)
    got, decisions = run(layers, *args)
    assert_close(got, layers(*(each.float() for each in args)), 2**-5)
    assert [each.reason for each in decisions] == ["tanh; it took 1.0 us, and Inductor's kernels 2.0"] * 2
    timer.times = lambda calls: [3.0, 2.0]
    assert run(layers, *args)[1] == decisions and len(timer.trials) == 1

    (stored,) = (tmp_path / "verdicts").iterdir()
    fields = {"format": "fgc-verdict", "version": 1, "gpu": "a GPU", "fused": [1.0], "unfused": [2.0]}
    assert json.loads(stored.read_text()) == fields
    stored.write_text(json.dumps(fields | {"unfused": [0]}))
    assert not any(each.fused for each in run(layers, *args)[1]) and len(timer.trials) == 2
    assert json.loads(stored.read_text())["fused"] == [3.0]


@pytest.mark.parametrize("how", ["option", "torch", "capture", "memory"])
def test_without_a_timing_a_doubtful_fusion_is_left(how, timer, monkeypatch, tmp_path):
    def fail(calls):
        raise torch.OutOfMemoryError

    timer.times = fail
    monkeypatch.setattr(timing, "is_capturing", lambda device: how == "capture")
    args = normal(16, 32), normal(32, 32)
    torch.use_deterministic_algorithms(how == "torch")
    try:
        (decision,) = run(lambda x, w: (x @ w).tanh(), *args, timing=how != "option")[1]
    finally:
        torch.use_deterministic_algorithms(False)
    reasons = {"option": "timing is off", "torch": "deterministic", "capture": "captured", "memory": "memory"}
    assert not decision.fused and reasons[how] in decision.reason
    assert len(timer.trials) == (how == "memory") and not (tmp_path / "verdicts").exists()


def test_both_forms_have_the_neighbours_that_inductor_would_fuse(timer, monkeypatch):
    def fn(x, w, rest):
        total = (x @ w).tanh() + rest.exp()
        return total.atan().cumsum(0)

    monkeypatch.setattr(profit, "_LEAST_SAVING", -1)
    monkeypatch.setattr(profit, "_LEAST_SHARE", -1)
    monkeypatch.setattr(profit, "beats_cublas", lambda matmul: False)
    run(fn, normal(16, 32), normal(32, 32), normal(16, 32))
    ((fused, unfused),) = timer.trials
    assert {"run", "atan"} <= set(operators(fused)) and "mm" not in operators(fused)
    assert {"mm", "tanh", "exp", "add", "atan"} <= set(operators(unfused)) and "cumsum" not in operators(
        unfused
    )
    assert_close(fused()[0], unfused()[0], 2**-5)


def test_a_timing_has_valid_offsets_and_indices_and_disturbs_nothing(timer):
    def fn(x, experts, ends, table, rows):
        return F.grouped_mm(x, experts, offs=ends).tanh() * table[rows]

    args = (
        normal(48, 16),
        normal(3, 16, 32),
        torch.tensor([8, 8, 48]).int(),
        normal(5, 32),
        torch.arange(48) % 5,
    )
    copies, state = [each.clone() for each in args], torch.get_rng_state()
    (decision,) = run(fn, *args)[1]
    assert torch.equal(torch.get_rng_state(), state) and all(map(torch.equal, args, copies))
    ((fused, unfused),) = timer.trials
    integers = {each.dtype: each for each in unfused.args if not each.is_floating_point()}
    assert decision.fused and integers[torch.int32].tolist() == [16, 32, 48]
    assert set(integers[torch.int64].tolist()) == set(range(5))
    assert_close(fused()[0], unfused()[0], 2**-5)


def test_a_dynamic_size_is_timed_at_several_values(timer, monkeypatch):
    monkeypatch.setattr(tokens, "_COUNTS", (64, 8))
    timer.times = lambda calls: [1.0, 2.0] if len(calls[0].args[0]) == 64 else [4.0, 2.0]
    x, rest = normal(24, 32), normal(24, 32)
    for each in (x, rest):
        torch._dynamo.mark_dynamic(each, 0)
    (decision,) = run(lambda x, w, rest: (x @ w).tanh() / len(x) + rest, x, normal(32, 32), rest)[1]
    assert not decision.fused and "took 1.0, 4.0 us, and Inductor's kernels 2.0, 2.0" in decision.reason
    for (fused, unfused), rows in zip(timer.trials, (64, 8), strict=True):
        assert fused()[0].shape == (rows, 32)
        assert_close(fused()[0], unfused()[0], 2**-5)


@pytest.mark.parametrize("drawing_gains", [True, False])
def test_dropout_is_drawn_in_the_kernel_if_that_gains(drawing_gains, timer):
    timer.times = lambda calls: [
        3.0 if "epi.random" in calls[0].func.code and not drawing_gains else 1.0,
        2.0,
    ]
    x, w = normal(64, 32), normal(32, 64, scale=0.2).requires_grad_()
    torch.compiler.reset()
    call = torch.compile(lambda: F.dropout((x @ w).exp(), 0.25), backend="fgc", options={"interpreter": True})
    got, again = call(), call()
    assert report()[0].fused and ("epi.random" in report()[0].program) == drawing_gains
    kept = got != 0
    wanted = (x.float() @ w.float()).exp() * kept / 0.75
    assert 0.7 < kept.float().mean() < 0.8 and 0.55 < (kept == (again != 0)).float().mean() < 0.7
    assert_close(got, wanted)
    assert error(*(torch.autograd.grad(each.sum(), w)[0] for each in (got, wanted))) < 2**-6


def test_a_mask_that_the_backward_pass_draws_again_stays_with_inductor():
    def fn(x, w):
        return torch.utils.checkpoint.checkpoint(lambda: F.dropout((x @ w).exp(), 0.25), use_reentrant=False)

    x, w = normal(64, 32), normal(32, 64, scale=0.2).requires_grad_()
    (decision,) = run(fn, x, w)[1]
    assert "i1" in decision.program and "epi.random" not in decision.program


def test_the_first_of_several_writers_decides(tmp_path):
    held, start = [], threading.Barrier(8)

    def write(time):
        start.wait()
        held.append(verdicts.publish("key", Verdict((time,), (4.5,)), "a GPU"))

    threads = [threading.Thread(target=write, args=(1.0 + i,)) for i in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for each in threads:
            action(each)
    assert held == [verdicts.read("key")] * 8 and len(list((tmp_path / "verdicts").iterdir())) == 1


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path):
    (tmp_path / "verdicts").touch()
    with pytest.warns(UserWarning, match="cannot cache timings"):
        assert verdicts.publish("key", Verdict((1.0,), (2.0,)), "a GPU").gains


def test_a_warm_start_fills_the_report_and_builds(monkeypatch, tmp_path):
    """The whole graph is fused, so Inductor has no C++ to build."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr(private, "generate", INDUCTOR)
    built, x, w = [], normal(16, 32), normal(32, 32)
    monkeypatch.setattr(ops, "build_all", lambda wanted: built.append(list(wanted)))
    torch._dynamo.mark_dynamic(x, 0)

    def start(**options):
        """Whether the pass ran, and what was decided."""
        labels = []
        monkeypatch.setattr(dynamo, "fuse", lambda *args: labels.append(args[1]) or fusing.fuse(*args))
        got, decisions = run(lambda x, w: (x @ w).relu(), x, w, any_size=True, **options)
        assert_close(got, (x @ w).relu())
        return bool(labels), decisions

    counters.clear()
    (cold, decisions), warm = start(), start()
    assert cold and decisions[0].fused and warm == (False, decisions)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert built[0] == built[1] and isinstance(built[1][0][1]["M"], range)
    for each in (tmp_path / "decisions").iterdir():
        each.unlink()
    assert start() == (True, decisions) and start() == (False, decisions)
    assert start(fast_math=True)[0]
