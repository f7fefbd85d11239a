"""How much local memory a library's kernels use, as their cubins record it."""

import re

_STACK_SIZE = re.compile(
    rb"(?s)\x04\x11\x08\x00..\0\0...\0\x04\x12\x08\x00..\0\0((?:....\x04\x12\x08\x00..\0\0)*....)"
)
"""Records of a cubin's `.nv.info` section: the last frame size, and then each kernel's stack size.

Each is a format byte, an attribute byte, a length of 8, a symbol's number and a value.
"""
_RECORD_BYTES = 12


def local_bytes(image: bytes) -> int | None:
    """The most that a thread of any kernel keeps on its stack, where spilled registers go.

    None if no cubin shows but that of the strided copy, which every library holds.
    """
    runs = _STACK_SIZE.findall(image)
    sizes = [
        int.from_bytes(run[i : i + 4], "little") for run in runs for i in range(0, len(run), _RECORD_BYTES)
    ]
    return max(sizes) if len(sizes) > 1 else None


def spill_report(count: int | None) -> str:
    if count is None:
        return "spills unknown"
    return f"spills {count} bytes a thread" if count else "no spills"
