"""Replaying a function's calls: in the interpreter, and as far as the mock driver."""

import functools
from types import SimpleNamespace

import loss_spellings as spellings
import mock_cuda
import pytest
import torch
from fgc.frontends.torch import linear_cross_entropy, loss_chunks, private, replay
from fgc.runtime import Kernel, graphs
from fgc.runtime.prepared import Placed, PreparedCalls
from loss_checks import OPTIONS, check_replays, problem
from mock_cuda import M, driver, gemm, launch, library, plan, tensor


@pytest.mark.parametrize("most", [16, 40], ids=["chunks", "one chunk"])
@pytest.mark.parametrize("name", ["plain", "label_smoothing", "softcap and z_loss", "all"])
def test_the_loss_is_replayed(name, most, monkeypatch):
    monkeypatch.setattr(loss_chunks, "chunk_size", lambda classes: 16)
    monkeypatch.setattr(loss_chunks, "most_in_one_chunk", lambda classes, width: most)
    call = functools.partial(linear_cross_entropy, kernel_options={"interpreter": True}, **OPTIONS[name])
    check_replays(call, *problem("cpu"), monkeypatch)


def test_the_backend_s_loss_is_replayed_from_held_exponentials(monkeypatch):
    options = {"interpreter": True, "any_size": True}
    compiled = torch.compile(spellings.both_losses, backend="fgc", options=options)
    check_replays(lambda x, w, target, b: compiled(x, w, b, target)[0], *problem("cpu"), monkeypatch)


def counted(function):
    runs = []
    return replay.replayed(lambda *args: runs.append(0) or function(*args)), runs


def test_other_layouts_and_constants_have_recordings_of_their_own():
    call, runs = counted(lambda x, factor: [(x[1:] * factor).add_(x[:-1])])
    x = torch.arange(600.0)
    for given, factor in [(x[:8], 2), (x[:8], 3), (x[:16:2], 2), (x[:9], 2), (x[:8].int(), 2)] * 3:
        assert torch.equal(call(given, factor)[0], given[1:] * factor + given[:-1])
    assert torch.equal(call(x[64:72], 2)[0], x[65:72] * 2 + x[64:71]) and len(runs) == 10


CAPTURED = torch.ones(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: [x * y.sum().item()],
        lambda x, y: [x + CAPTURED],
        lambda x, y: [x.view(torch.int32) + 1],
        lambda x, y: [*x.sort()],
    ],
    ids=["the host reads a value", "a tensor from elsewhere", "another type", "two results"],
)
def test_what_cannot_be_recorded_runs_each_time(function):
    call, runs = counted(function)
    for _ in range(4):
        x, y = torch.rand(4), torch.rand(4)
        torch.testing.assert_close(call(x, y), function(x, y))
    assert len(runs) == 4


def test_arguments_that_share_memory_are_not_taken_for_each_other():
    call, _ = counted(lambda x, y: [x - y])
    x, y = torch.rand(4), torch.rand(4)
    assert not call(x, x)[0].any() and not call(x, x)[0].any()
    assert torch.equal(call(x, y)[0], x - y)


def test_prepared_calls_take_new_addresses_and_share_a_workspace():
    def matrices(rows, offset):
        shapes = (rows, 64), (128, 64), (rows, 128), (rows, 128)
        return [Placed(i, offset * (i == 0), "float16", each, (each[1], 1)) for i, each in enumerate(shapes)]

    memory = [mock_cuda.counting((300, 128)) for _ in range(9)]
    first, second = ([each.address for each in part] for part in (memory[:4], memory[4:8]))
    kernel = Kernel([library(gemm())])
    driver().take()
    calls = PreparedCalls([(kernel, matrices(*each)) for each in [(8, 256), (0, 0), (16, 2)]], first, 0)
    assert not driver().take() and calls.workspace_bytes >= 16 * 64 * 2
    calls(second, memory[8].address, 5)
    aligned, copy, unaligned = launches = driver().take()
    assert {each.stream for each in launches} == {5} and copy.name == b"copy"
    assert (aligned.map(0).address, aligned.map(3).address) == (second[0] + 256, second[3])
    assert (unaligned.map(0).address, unaligned.map(0).shape) == (memory[8].address, (64, 16))
    with pytest.raises(ValueError, match="overlap"):
        calls([second[0]] * 4, memory[8].address, 5)


def test_addresses_that_recur_get_a_cuda_graph(monkeypatch):
    made, launched, capturing = [], [], []

    def graph(work, device, stream):
        work(77)
        made.append(captured := driver().take())
        return SimpleNamespace(launch=lambda: launched.append((captured[0].map(0).address, stream)))

    monkeypatch.setattr(graphs, "Graph", graph)
    monkeypatch.setattr(graphs, "is_capturing", lambda device, stream: bool(capturing))
    memory = [mock_cuda.counting((128, 128)) for _ in range(14)]
    w, r, y, *xs = (each.address for each in memory)
    shapes = (8, 64), (128, 64), (8, 128), (8, 128)
    values = [Placed(i, 0, "float16", each, (each[1], 1)) for i, each in enumerate(shapes)]
    calls = PreparedCalls([(Kernel([library(gemm())]), values)] * 4, [xs[0], w, r, y], 0)

    def plain_launches(x, times, stream=5):
        driver().take()
        return [calls([x, w, r, y], 0, stream) or len(driver().take()) for _ in range(times)]

    assert plain_launches(xs[0], 4) == plain_launches(xs[1], 4) == [4, 4, 0, 0]
    assert plain_launches(xs[0], 1) == [0] and plain_launches(xs[0], 3, stream=6) == [4, 4, 0]
    assert launched == [(xs[0], 5)] * 2 + [(xs[1], 5)] * 2 + [(xs[0], 5), (xs[0], 6)]
    assert [len(each) for each in made] == [4] * 3
    assert [plain_launches(x, 3)[-1] for x in xs[2:]] == [0] * 5 + [4] * 4, "the graphs are bounded"
    capturing.append(True)
    assert plain_launches(xs[0], 2) == [4, 4], "the caller's own capture gets the kernels"


def test_what_only_kernels_use_lies_apart_in_one_allocation(monkeypatch):
    buffers = [tensor("x", "argument", "f32", M), tensor("y", "result", "f32", M)]
    kernel = Kernel([library(plan(buffers, launch(work=M, buffers=(0, 1))))])

    class Program:
        options = SimpleNamespace(interpreter=False)
        build, __call__ = (lambda *_: kernel), (lambda _, tensors, numbers, out: out or [tensors[0] + 1])

    def chain(x):
        (a,) = replay.call(Program(), [x[4:]], [], None)
        (b,) = replay.call(Program(), [a], [], [x.new_empty(200)[100:196]])
        return replay.call(Program(), [b], [], None)

    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    made = []
    monkeypatch.setattr(private, "current_stream", lambda device: 0)
    monkeypatch.setattr(
        private, "empty_on_current_gpu", lambda *args: made.append(aligned_empty(*args)) or made[-1]
    )
    call, x = replay.replayed(chain), aligned_empty((100,), None, torch.float32)
    call(x), call(x), driver().take()
    (y,), (own, shared) = call(x), made
    start = shared.data_ptr()
    places = [x.data_ptr() + 16, start, start + 512 + 400, own.data_ptr()]
    words = [each.words for each in driver().take()]
    assert all(
        pair[0] in own and pair[1] in own for own, *pair in zip(words, places, places[1:], strict=False)
    )
    assert len(words) == 3 and (y.data_ptr(), shared.numel()) == (own.data_ptr(), 512 + 1024)


def aligned_empty(shape, strides, dtype):
    whole = torch.empty(shape[0] + 256, dtype=dtype)
    return whole[-whole.data_ptr() % 256 // dtype.itemsize :][: shape[0]]
