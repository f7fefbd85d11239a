"""FSDP2 trains an MLP in fp8, on two CPU ranks or one GPU: fp8_ranks.py DIRECTORY [compiled] [gpu]."""

import os
import sys

import torch
import torch.distributed as distributed
from fgc.frontends.torch import convert_to_fp8, private, report
from fp8_checks import TOLERANCE, Mlp, converted
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_checks import error, run_as_it_is

DEVICE, BACKEND, RANKS = ("cuda", "nccl", 1) if "gpu" in sys.argv[2:] else ("cpu", "gloo", 2)


def train(rank, directory, is_compiled):
    os.environ[f"{BACKEND.upper()}_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group(BACKEND, f"file://{directory}/ranks", rank=rank, world_size=RANKS)
    if DEVICE == "cpu":
        private.generate = run_as_it_is
    torch.manual_seed(0)
    mesh, policy = init_device_mesh(DEVICE, (RANKS,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, exact = converted(Mlp(), DEVICE, torch.float32)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    batches = torch.randn(RANKS, 128, 128, device=DEVICE)
    exact(batches).square().mean().backward()
    options = {"any_size": True, "interpreter": DEVICE == "cpu"}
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
    given = sys.argv[1], "compiled" in sys.argv[2:]
    if RANKS == 1:
        train(0, *given)
    else:
        torch.multiprocessing.start_processes(train, given, RANKS, start_method="fork")
