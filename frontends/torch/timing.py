"""Timing calls on a GPU."""

import statistics
from collections.abc import Callable, Sequence

import torch

from . import private

_ROUNDS = 15
_HEAD_START = 1_000_000
"""Cycles for which the GPU spins while the host queues a call, so that the host's time is not counted."""


def gpu_name(device: torch.device, in_interpreter: bool) -> str | None:
    """None where there is no GPU to time on."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" and not in_interpreter else None


def is_capturing(device: torch.device) -> bool:
    """Whether this thread is capturing a CUDA graph, which an allocation or a wait would ruin."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The median time of each call's kernels. The calls take turns, and find none of their data in L2."""
    for call in calls:
        call()
    filler = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)

    def queued(call: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        private.spin(_HEAD_START)
        filler.sum()  # a write would leave lines that the call has to write back
        start.record()
        call()
        end.record()
        return start, end

    rounds = [[queued(call) for call in calls] for _ in range(_ROUNDS)]
    rounds[-1][-1][1].synchronize()
    return [
        1000 * statistics.median(start.elapsed_time(end) for start, end in turns)
        for turns in zip(*rounds, strict=True)
    ]
