"""Which devices the frontend uses fgc's kernels on."""

import torch

from ...backends.targets import own_arch

HOPPER = 90


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_no_kernels(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"fgc's kernels need a GPU, and the tensors are on {device}"
    if not own_arch(found := capability_of(device)):
        return f"fgc has no kernels for {device}, which is sm_{found}"
    return None


def why_no_estimates(device: torch.device) -> str | None:
    if device.type == "cuda" and (found := capability_of(device)) != HOPPER:
        return f"fgc can estimate the gain only on an sm_{HOPPER} GPU, and {device} is sm_{found}"
    return why_no_kernels(device)


def is_on_current_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()


def made_current(device: torch.device) -> torch.cuda.device:
    """`compile` builds for the thread's current GPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
