"""The XOR swizzle of shared memory that TMA, `wgmma` and the SM80 mainloop all use."""

from typing import Any

from .ptx import VECTOR_BYTES


def swizzle_bits(offset: Any, line_bytes: int) -> Any:
    """What to XOR into a byte offset, which may be a device value, in lines of up to 128 bytes.

    It permutes the 16-byte vectors of a line, so that a column of vectors in 8 lines covers all the banks.
    """
    bank_row = offset >> 7  # the 32 banks span 128 bytes
    return (bank_row & (line_bytes // VECTOR_BYTES - 1)) << 4


def swizzled(offset: Any, line_bytes: int) -> Any:
    return offset ^ swizzle_bits(offset, line_bytes)
