"""Times calls in CUDA graphs, in turns. Only ratios within one such timing mean anything."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

CALLS, ROUNDS = 5, 21


def rotated(args: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """The arguments for each call of a graph. Weights that fit in L2 get a copy for each."""
    if args[1].nbytes > torch.cuda.get_device_properties(0).L2_cache_size:
        return [args]
    return [[args[0], args[1].clone(), *args[2:]] for _ in range(CALLS)]


def capture(calls: Sequence[Callable[[], object]], count: int = CALLS) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(count):
            calls[index % len(calls)]()
    return graph


def microseconds(graphs: Mapping[str, torch.cuda.CUDAGraph], count: int = CALLS) -> dict[str, float]:
    """The median time of a call in each graph, which holds `count` calls."""
    names = list(graphs)
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in names}
    for graph in graphs.values():
        graph.replay()
    for turn in range(ROUNDS):
        for index in range(len(names)):
            name = names[(turn + index) % len(names)]
            start, end = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            start.record()
            graphs[name].replay()
            end.record()
            events[name].append(pair)
    torch.cuda.synchronize()
    return {
        name: statistics.median(a.elapsed_time(b) for a, b in events[name]) * 1e3 / count for name in names
    }
