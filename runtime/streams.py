"""The driver's handle for whatever a caller passes as `stream`."""

import numbers
import sys
from typing import Any


def stream_handle(stream: Any) -> int:
    """For a stream object of any framework, or for a handle."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return getattr(stream, name)
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**fields).cuda_stream
    if not _is_handle(stream):
        raise TypeError(f"stream needs a CUDA stream or its handle, got {stream!r}")
    return int(stream)


def _is_handle(value: Any) -> bool:
    """An integer, or a wrapper such as cuda-python's. Other numbers and tensors convert to `int` too."""
    if isinstance(value, numbers.Integral):
        converts = not isinstance(value, bool)
    else:
        converts = hasattr(value, "__int__") and not hasattr(value, "__float__")
    return converts and 0 <= int(value) < 1 << 64
