"""`mma.sync` and `wgmma`. Each sums exactly, and rounds once."""

import re

import numpy as np

from .arithmetic import FLOATS
from .instructions import instruction
from .machine import require, signed
from .transfers import swizzled

_DTYPES = {**FLOATS, "tf32": np.float32, "s8": np.int8, "u8": np.uint8}
_K_BYTES = 32


def numbers_of(bytes_, element):
    bytes_ = np.ascontiguousarray(bytes_)
    kept = bytes_.view(np.uint32) & 0xFFFFE000 if element == "tf32" else bytes_
    return kept.view(_DTYPES[element]).astype(np.float64)


def _accumulate(o, product, registers):
    """A lane holds 2 adjacent columns of every 8, in two rows that are 8 apart."""
    held = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    is_float = ".f32." in o.opcode
    if registers:
        held = held + (np.stack(registers) if is_float else signed(np.stack(registers)))
    totals = held.astype(np.float32) if is_float else held.astype(np.int64).astype(np.uint32)
    o.registers.update(zip(o.names[0], totals, strict=True))


def _fragments(registers):
    """A register has 4 bytes of K for one row. A's go down 16 rows first, and then along K."""
    return np.stack(registers).view(np.uint8).reshape(2, -1, 16).swapaxes(0, 1).reshape(-1, _K_BYTES)


@instruction(r"mma\.sync")
def _mma(o):
    o.require_whole_warp()
    a, b = _fragments(o[1]), _fragments(o[2])
    left, right = o.opcode.split(".")[-3:-1]
    _accumulate(o, numbers_of(a, left) @ numbers_of(b, right).T, o[3])


def addresses_of(descriptor, rows, size, transposed):
    """Those of each row's elements, in the canonical layouts of the PTX manual."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    line = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
    rows, k = rows[:, None], np.arange(_K_BYTES // size)
    if transposed:
        strip = line // size
        offsets = rows // strip * leading + rows % strip * size + k // 8 * stride + k % 8 * line
    else:
        offsets = rows // 8 * stride + rows % 8 * line + k * size
    return swizzled(start + offsets, line)


@instruction(r"wgmma\.mma_async")
def _wgmma(o):
    """The operands must stay as they are until the MMA has been waited for."""
    o.require_whole_warp()
    shared, elements = o.warp.cta.shared, o.opcode.split(".")[-2:]
    size, columns = np.dtype(_DTYPES[elements[0]]).itemsize, int(re.search(r"m64n(\d+)", o.opcode)[1])
    transposed = [each == "1" for each in o.names[-2:]] if size == 2 else [False, False]
    rows = o.warp.number % 4 * 16 + np.arange(16), np.arange(columns)
    in_registers = isinstance(o.names[1], list)
    places = [addresses_of(o.uniform(o[1 + i]), rows[i], size, transposed[i]) for i in range(in_registers, 2)]
    read = [shared.read(each, size) for each in places]

    def end():
        for addresses, bytes_ in zip(places, read, strict=True):
            require(shared.read(addresses, size) == bytes_, "shared memory changed under a wgmma")

    o.warp.mmas.open.append(end)
    operands = [_fragments(o[1]), *read] if in_registers else read
    a, b = (
        numbers_of(each.reshape(-1, _K_BYTES), kind) for each, kind in zip(operands, elements, strict=True)
    )
    _accumulate(o, a @ b.T, o[0] if o.names[3] == "1" else None)
