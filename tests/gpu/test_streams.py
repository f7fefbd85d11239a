"""Streams, threads and CUDA graphs give the results of serial calls."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ALIGNED, FUSED, POINTWISE, Program, default_backend_only, mnk, torch

EXPERTS = Program("""
epi.func @experts(%x: tensor<M x K x f8E4M3FN>, %w: tensor<3 x N x K x f8E4M3FN>, %r: tensor<M x N x bf16>,
                  %ends: tensor<3 x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>,
                  %sw: tensor<3 x ceildiv(K, 128) x ceildiv(N, 128) x f32>, %alpha: f32) {
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %x, %wt, %ends, %sx, %sw {block_a = [1, 128], block_b = [128, 128]}
  %scaled = epi.mul %acc, %alpha
  %sum = epi.add %scaled, %r
  %y = epi.cast %sum {to = bf16}
  epi.return %y, %scaled
}""")
PROGRAMS = [
    pytest.param(POINTWISE, id="pointwise"),
    pytest.param(FUSED, id="fused"),
    pytest.param(EXPERTS, id="experts"),
    pytest.param(
        FUSED.variant(schedule={"swap": True, "split_k": 2}), id="split", marks=default_backend_only
    ),
    pytest.param(POINTWISE.variant(schedule={"dynamic": True}), id="dynamic", marks=default_backend_only),
]
pytestmark = [
    pytest.mark.parametrize("program", PROGRAMS),
    pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning"),
]
RAGGED = mnk(517, 301, 77)
DELAY_CYCLES = 500_000_000


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_a_side_stream_orders_the_call_and_the_host_does_not_wait(program, how):
    x, *rest = program.tensors(args := program.inputs(RAGGED))
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    with torch.cuda.stream(side):
        program.kernel(late, *rest)  # loads the kernels and fills the stream's memory pool
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(x)
        if how == "current":
            results = program.kernel(late, *rest)
    if how != "current":
        results = program.kernel(late, *rest, stream=side if how == "object" else side.cuda_stream)
    assert not side.query()
    side.synchronize()
    program.check(args, results)


def calls_on_own_stream(program, tensors):
    stream = torch.cuda.Stream()
    return [program.kernel(*tensors, stream=stream) for _ in range(30)]


@pytest.mark.parametrize("threads", [1, 4])
def test_streams_and_threads_share_nothing(program, threads):
    problems = [program.inputs(RAGGED, seed) for seed in range(4)]
    tensors = [program.tensors(args) for args in problems]
    assert program.kernel.launches
    torch.cuda.synchronize()
    with ThreadPoolExecutor(threads) as pool:
        outcomes = list(pool.map(lambda each: calls_on_own_stream(program, each), tensors))
    torch.cuda.synchronize()
    for args, (first, *others) in zip(problems, outcomes, strict=True):
        program.check(args, first)
        assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_a_chain_of_calls_sees_each_earlier_result(program):
    x, w, r, *rest = program.tensors(program.inputs(ALIGNED))

    def chain(wait):
        state = r
        for _ in range(20):
            state = program.kernel(x, w, state, *rest)[0]
            wait()
        return state

    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


@pytest.mark.parametrize("sizes", [ALIGNED, RAGGED], ids=["aligned", "copied"])
def test_a_graph_may_hold_the_first_call_and_replays_with_new_values(program, sizes):
    fresh = Program(program.text.replace("epi.func @", f"epi.func @f{uuid.uuid4().hex}"), **program.options)
    *tensors, alpha = fresh.tensors(fresh.inputs(sizes))
    kernel, graph = fresh.kernel, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = kernel(*tensors, alpha)
    for seed in (1, 2):
        *arrays, _ = fresh.inputs(sizes, seed)
        for tensor, new in zip(tensors, fresh.tensors(arrays), strict=True):
            tensor.copy_(new)
        graph.replay()
        fresh.check([*arrays, alpha], results)
