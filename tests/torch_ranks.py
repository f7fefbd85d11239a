"""Two DistributedDataParallel ranks train one layer: python torch_ranks.py DEVICE DIRECTORY."""

import copy
import os
import sys

import torch
import torch.distributed as distributed
from fgc.compiler import compile
from fgc.frontends.torch import private, report
from functorch.compile import make_boxed_func
from torch.nn.parallel import DistributedDataParallel

RANKS = 2


class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def train(rank, device, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{directory}/ranks", rank=rank, world_size=RANKS)
    if device == "cpu":  # Inductor is slow to build for it
        private.generate = lambda graph, inputs, **options: make_boxed_func(graph.forward)
    torch.manual_seed(0)
    model = Layer(64, 128).to(device, torch.bfloat16)
    exact, batches = copy.deepcopy(model).float(), torch.randn(RANKS, 256, 64).to(device, torch.bfloat16)
    options = {"any_size": True, "interpreter": device == "cpu"}
    compiled = torch.compile(DistributedDataParallel(model), backend="fgc", options=options)
    compiled(batches[rank]).float().square().mean().backward()
    exact(batches.float()).square().mean().backward()

    (fused,) = (each for each in report() if each.fused)
    assert compile(fused.program).launches == 1
    wanted = exact.weight.grad
    torch.testing.assert_close(model.weight.grad.float(), wanted, rtol=2**-5, atol=2**-6 * wanted.abs().max())
    print("gradients agree")
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, tuple(sys.argv[1:]), RANKS)
