"""The backend and the architecture that the GPU tests build for. It needs neither pytest nor PyTorch.

FGC_TEST_BACKEND and FGC_TEST_ARCH name them. The defaults are cutedsl, and the first GPU's own.
"""

import os
from dataclasses import replace

from fgc.backends.targets import TARGETS, own_arch
from fgc.runtime import device

GPU = device.device_capability(0) if device.device_count() else None
"""The compute capability."""
BACKEND = os.environ.get("FGC_TEST_BACKEND") or "cutedsl"
_NAMED = os.environ.get("FGC_TEST_ARCH")


def runnable(name, capability):
    """The name of a target that runs `name`'s code on a GPU. One for an older GPU's code is registered."""
    if name not in TARGETS:
        raise ValueError(f"FGC_TEST_ARCH is {name!r}, and needs to be one of {', '.join(TARGETS)}")
    target = TARGETS[name]
    if capability is None or target.runs_on == capability:
        return name
    host = TARGETS.get(f"sm_{capability}")
    if host is None or not target.capability < min(capability, 90):
        raise ValueError(f"FGC_TEST_ARCH is {name}, whose code cannot run on this sm_{capability} GPU")
    hosted, room = f"{name}_on_{host.machine}", min(target.shared_bytes, host.shared_bytes)
    TARGETS[hosted] = replace(target, machine=host.machine, shared_bytes=room)
    return hosted


def arch_of(backend):
    """None if the backend has no kernels for the architecture under test."""
    own = own_arch(GPU or 0) or "sm_90a"
    arch = runnable(_NAMED, GPU) if _NAMED else own
    target = TARGETS[arch]
    return arch if backend != "evt" or target.wgmma or target.tcgen05 else None


ARCH = arch_of(BACKEND)
if ARCH is None:
    raise ValueError(f"the {BACKEND} backend has no kernels for {arch_of('cutedsl')}")
TARGET = TARGETS[ARCH]


def needs_hopper(schedule):
    """Whether pins ask for something that only Hopper's mainloop has."""
    pins = schedule or {}
    return (
        any(pins.get(name) for name in ("pingpong", "swap", "dynamic"))
        or any(pins.get(name, 1) > 1 for name in ("cluster_m", "cluster_n", "split_k"))
        or pins.get("row_reduce") == "cluster"
    )
