"""Green contexts, contexts of the caller's own, resets, and tensors with no memory.

Each case in context_cases.py runs in a process of its own, because a mistake there ruins the context.
"""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ALIGNED, FUSED, POINTWISE, Program, default_backend_only, hopper_only, torch

CASES = Path(__file__).with_name("context_cases.py")
TEXT = """
epi.func @linear(%x: tensor<M x K x f16>, %w: tensor<N x K x f16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %columns = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %acc, %columns
}"""
LINEAR = Program(TEXT)
"""It takes two kernels and a workspace."""
CLUSTERS = [{"cluster_m": 2}, {"cluster_m": 2, "cluster_n": 4}, {"dynamic": True}]
green = pytest.mark.skipif(not torch.cuda.green_contexts.SUPPORTED, reason="PyTorch has no green contexts")


def run(case, program=LINEAR, *arguments):
    command = [sys.executable, "-u", "-X", "faulthandler", CASES, case, *arguments]
    try:
        done = subprocess.run(command, input=pickle.dumps(program.kernel), capture_output=True, timeout=120)
    except subprocess.TimeoutExpired as hung:
        pytest.fail(f"it hung after:\n{(hung.stdout or b'').decode()}{(hung.stderr or b'').decode()}")
    print(done.stdout.decode())
    assert done.returncode == 0, done.stderr.decode()


@green
@pytest.mark.parametrize("case", ["green_contexts", "green_graph", "green_other_frameworks", "older_entry"])
def test_green_contexts(case):
    run(case)


@green
@hopper_only
@default_backend_only
@pytest.mark.parametrize("schedule", CLUSTERS, ids=lambda pins: "-".join(pins))
def test_clusters_in_a_small_green_context(schedule):
    run("small_green_contexts", LINEAR.variant(schedule=schedule))


@green
def test_the_evt_backend_in_a_green_context_and_after_a_reset():
    program = LINEAR.variant(backend="evt")
    run("small_green_contexts", program)
    run("reset", program)


def test_a_context_of_the_caller_s_own():
    run("own_context")


@pytest.mark.parametrize("entry", ["current", "older"])
def test_a_call_after_a_reset(entry):
    run("reset", LINEAR, entry)


def test_tensors_from_before_a_reset():
    run("stale_tensors")


def test_tensors_with_no_memory():
    run("no_memory")


def test_a_torch_stream_of_the_generic_class():
    x, *rest = FUSED.tensors(args := FUSED.inputs(ALIGNED))
    late, side = torch.zeros_like(x), torch.Stream("cuda")
    FUSED.kernel(late, *rest, stream=side)
    torch.cuda.synchronize()
    with side:
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
    results = FUSED.kernel(late, *rest, stream=side)
    side.synchronize()
    FUSED.check(args, results)


def test_copies_of_a_kernel_build_variants_and_give_the_same_bits():
    kernel = POINTWISE.variant(jit=True).kernel
    tensors = POINTWISE.tensors(args := POINTWISE.inputs(ALIGNED))
    copies = [copy.copy(kernel), copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))]
    *others, results = (each(*tensors) for each in (*copies, kernel))
    POINTWISE.check(args, results)
    assert all(torch.equal(a, b) for other in others for a, b in zip(other, results, strict=True))
    assert all(each._libraries == kernel._libraries for each in copies)
