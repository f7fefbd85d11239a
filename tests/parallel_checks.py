"""Four ranks check DDP, FSDP2 and tensor parallelism against one rank in float32.

python parallel_checks.py DEVICE DIRECTORY. Each rank prints the name of each check that it passes.
"""

import datetime
import os
import sys

import pytest
import torch
import torch._inductor.compile_fx  # once for all the ranks
import torch.distributed as distributed
import torch.nn.functional as F
from fgc.frontends.torch import flex_gemm, linear_cross_entropy, loss_chunks, private, report
from loss_checks import OPTIONS, problem, reference
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch_checks import error, run_as_it_is

RANKS = 4
DEVICE = sys.argv[1]
KERNELS = {"interpreter": DEVICE == "cpu"}
WHOLE = Replicate()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compiled(fn, **keywords):
    torch.compiler.reset()
    report(clear=True)
    return torch.compile(fn, backend="fgc", options={"any_size": True, **KERNELS}, **keywords)


def check_shards(mesh, of_input, of_weight, options, call=linear_cross_entropy, of_target=None, **sizes):
    """A placement of None stands for a plain tensor."""

    def spread(tensor, placements):
        return tensor.clone() if placements is None else distribute_tensor(tensor, mesh, placements)

    x, weight, target, bias = problem(
        DEVICE, **{"tokens": (3, 7), **sizes}, ignore_index=options.get("ignore_index", -100)
    )
    exact = [each.double().requires_grad_() for each in (x, weight, bias)]
    leaves = [
        spread(*each).requires_grad_() for each in ((x, of_input), (weight, of_weight), (bias, of_weight))
    ]
    found = call(*leaves[:2], spread(target, of_target), leaves[2], kernel_options=KERNELS, **options)
    wanted = reference(*exact[:2], target, exact[2], **options)
    assert isinstance(found, DTensor)
    torch.testing.assert_close(whole(found), wanted.float(), rtol=2e-5, atol=2e-5)
    given = torch.linspace(0.3, 1.7, wanted.numel(), device=DEVICE).view(wanted.shape)
    for loss in (whole(found), wanted):
        (loss * given).sum().backward()
    for got, right in zip(leaves, exact, strict=True):
        assert error(whole(got.grad), right.grad) < 2**-7


def tokens_and_vocabulary(mesh):
    for options in OPTIONS.values():
        check_shards(mesh, [Shard(0), WHOLE], [WHOLE, Shard(0)], options, of_target=[Shard(0), WHOLE])
    check_shards(mesh, [Shard(1), WHOLE], [WHOLE, Shard(0)], {}, dtype=torch.float16)


def other_placements(mesh):
    check_shards(mesh, [Shard(0), Shard(1)], [WHOLE, Shard(0)], {})  # sequence parallelism
    check_shards(mesh, [Shard(0), Shard(1)], None, {})
    check_shards(mesh, None, [Shard(0), Shard(0)], {"label_smoothing": 0.1})
    for options in ({}, {"reduction": "none"}):  # the last rank has no class, and two have no token
        check_shards(mesh, None, [Shard(0), Shard(0)], options, vocabulary=3)
        check_shards(mesh, [Shard(0), Shard(0)], None, options, tokens=(2, 5))


def any_logits(mesh):
    placements = [Shard(0), WHOLE], [WHOLE, Shard(0)]
    check_shards(mesh, *placements, {}, scale=500)
    check_shards(mesh, *placements, {}, scale=30)


def nothing_is_gathered(mesh):
    x, weight, target, _ = problem(DEVICE)
    x = distribute_tensor(x, mesh, [Shard(0), WHOLE]).requires_grad_()
    weight = distribute_tensor(weight, mesh, [WHOLE, Shard(0)]).requires_grad_()
    with CommDebugMode() as mode:
        (loss := linear_cross_entropy(x, weight, target, kernel_options=KERNELS)).backward()
    with torch.inference_mode():
        inferred = linear_cross_entropy(x, weight, target, kernel_options=KERNELS)
    assert error(inferred.to_local(), loss.to_local()) < 1e-6
    assert {str(each).rpartition(".")[2] for each in mode.get_comm_counts()} == {"all_reduce"}
    with pytest.raises(ValueError, match=r"weight needs the placements Shard\(0\) or Replicate"):
        linear_cross_entropy(x, weight.redistribute(mesh, [WHOLE, Shard(1)]), target, kernel_options=KERNELS)


class Block(nn.Module):
    def __init__(self, is_flex):
        super().__init__()
        self.up, self.down, self.is_flex = (
            nn.Linear(16, 32, bias=False),
            nn.Linear(32, 16, bias=False),
            is_flex,
        )

    def activated(self, x, weight):
        return flex_gemm(F.linear, (x, weight), F.silu, kernel_options=KERNELS)

    def forward(self, x):
        return self.down(self.activated(x, self.up.weight) if self.is_flex else F.silu(self.up(x)))


class Model(nn.Module):
    """It calls `flex_gemm` and `linear_cross_entropy`, or else leaves it to the backend to find them."""

    def __init__(self, is_explicit):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.block = nn.Embedding(37, 16), Block(is_explicit)
        self.head, self.is_explicit = nn.Linear(16, 37, bias=False), is_explicit
        self.to(DEVICE, torch.bfloat16)

    def forward(self, ids):
        x, target = self.block(self.embedding(ids)), ids.flip(1)
        if self.is_explicit:
            return (linear_cross_entropy(x, self.head.weight, target, kernel_options=KERNELS),)
        logits = self.head(x)
        return F.cross_entropy(logits.float().flatten(0, 1), target.flatten()), logits


def check_training(model, call, mesh, divides_batch, is_tied=False, uses_logits=False):
    exact = Model(False).float()
    if is_tied:
        exact.head.weight = exact.embedding.weight
    ids = torch.randint(37, (4, 6), device=DEVICE)
    own = ids.chunk(2)[mesh.get_local_rank()] if divides_batch else ids
    for _ in range(2):
        for module, run, batch in ((model, call, own), (exact, exact, ids)):
            module.zero_grad()
            results = run(batch)
            (results[0] + (results[1].float().square().mean() if uses_logits else 0)).backward()
        for got, right in zip(model.parameters(), exact.parameters(), strict=True):
            assert error(whole(got.grad), right.grad) < 2**-6


def fuses(*parts):
    return all(any(each.fused and part in f"{each}" for each in report()) for part in parts)


def ddp(mesh):
    model = Model(True)
    check_training(model, DistributedDataParallel(model, process_group=mesh.get_group()), mesh, True)
    model = Model(False)
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # Dynamo cuts its graph at each bucket
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=1)
    check_training(model, compiled(wrapped), mesh, True, uses_logits=True)
    assert fuses("cross-entropy", "block.up"), report()


def fsdp(mesh):
    for is_explicit in (True, False):
        model = Model(is_explicit).float()
        model.head.weight = model.embedding.weight
        for each in (model.block, model):
            fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        call = model if is_explicit else compiled(model)
        check_training(model, call, mesh, True, is_tied=True, uses_logits=not is_explicit)
    assert fuses("cross-entropy"), report()


def tensor_parallel_backend(mesh):
    model = Model(False)
    plan = {
        "block.up": ColwiseParallel(),
        "block.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=WHOLE),
    }
    parallelize_module(model, mesh, plan)
    check_training(model, compiled(model, fullgraph=True), mesh, False, uses_logits=True)
    assert fuses("block.up") and "the logits leave their DTensor" in str(report()), report()


def loss_parallel_backend(mesh):
    def loss(x, weight, target, bias, kernel_options):
        return F.cross_entropy(F.linear(x, weight, bias).float().flatten(0, 1), target.flatten())

    with loss_parallel():
        check_shards(mesh, [WHOLE], [Shard(0)], {}, compiled(loss, fullgraph=True))
    assert fuses("cross-entropy"), report()


def traced_shards(mesh):
    call = compiled(linear_cross_entropy, fullgraph=True)
    counters.clear()
    check_shards(mesh, [Shard(1)], [Shard(0)], {"z_loss": 0.01}, call, tokens=(3, 8))
    assert set(counters["aot_autograd"]) == {"total", "ok"}  # its cache would confuse the ranks' graphs


def tensor_parallel_calls(mesh):
    """`flex_gemm` takes this rank's columns, and the loss takes what an all-reduce has yet to finish."""
    model = Model(True)
    plan = {"block.up": ColwiseParallel(), "block.down": RowwiseParallel(), "head": ColwiseParallel()}
    parallelize_module(model, mesh, plan)
    model.block.activated = local_map(
        model.block.activated,
        out_placements=[Shard(2)],
        in_placements=([WHOLE], [Shard(0)]),
        in_grad_placements=([Partial()], [Shard(0)]),
    )
    model.block.register_forward_pre_hook(lambda _, given: DTensor.from_local(given[0], mesh, [WHOLE]))
    check_training(model, model, mesh, False)
    with pytest.raises(TypeError, match="takes no DTensor"):
        flex_gemm(torch.mm, (model.head.weight, model.head.weight.T), torch.relu)


def run(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if DEVICE == "cpu":  # Inductor is slow to build for it
        private.generate = run_as_it_is
    else:
        torch.cuda.set_device(rank)
    loss_chunks.chunk_size = lambda classes: 8
    loss_chunks.most_in_one_chunk = lambda classes, width: 12
    backend, patience = "gloo" if DEVICE == "cpu" else "nccl", datetime.timedelta(minutes=5)
    distributed.init_process_group(backend, f"file://{directory}/ranks", patience, RANKS, rank)
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "model"))
    checks = [
        (each, mesh) for each in (tokens_and_vocabulary, other_placements, any_logits, nothing_is_gathered)
    ]
    # Compiling is slow, so each pair of ranks takes a half of these.
    halves = (
        (ddp, fsdp),
        (tensor_parallel_backend, traced_shards, loss_parallel_backend, tensor_parallel_calls),
    )
    for check, ranks in checks + [(each, mesh["model"]) for each in halves[mesh.get_local_rank("data")]]:
        check(ranks)
        print(f"passed {check.__name__}\n", end="", flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        run, (sys.argv[2],), RANKS, start_method="fork" if DEVICE == "cpu" else "spawn"
    )
