"""Two FSDP2 ranks train an MLP in fp8 on the CPU: python fp8_ranks.py DIRECTORY [compiled]."""

import os
import sys

import torch
import torch.distributed as distributed
from fgc.frontends.torch import convert_to_fp8, private, report
from fp8_checks import TOLERANCE, Mlp, converted
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_checks import error, run_as_it_is

RANKS = 2


def train(rank, directory, is_compiled):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{directory}/ranks", rank=rank, world_size=RANKS)
    private.generate = run_as_it_is
    torch.manual_seed(0)
    mesh, policy = init_device_mesh("cpu", (RANKS,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, exact = converted(Mlp(), dtype=torch.float32)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    batches = torch.randn(RANKS, 128, 128)
    exact(batches).square().mean().backward()
    options = {"any_size": True, "interpreter": True}
    call = torch.compile(model, backend="fgc", options=options) if is_compiled else model
    call(batches[rank]).float().square().mean().backward()
    for got, wanted in zip(model.parameters(), exact.parameters(), strict=True):
        assert error(got.grad.full_tensor(), wanted.grad) < TOLERANCE
    if is_compiled:
        assert {each.graph for each in report() if each.fused} == {"forward", "backward"}, report()
    assert "convert before fully_shard" in convert_to_fp8(fully_shard(Mlp(), mesh=mesh)).left["up"]
    print("gradients agree\n", end="", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        train, (sys.argv[1], "compiled" in sys.argv[2:]), RANKS, start_method="fork"
    )
