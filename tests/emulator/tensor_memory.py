"""`tcgen05`: tensor memory, and MMAs that decode their descriptors and finish in order at a later time."""

import re

import ml_dtypes
import numpy as np

from .instructions import LANE, instruction
from .machine import require
from .tensor_cores import addresses_of, numbers_of

_LANES, _COLUMNS, _K_BYTES = 128, 512, 32
_FORMATS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": {0: "e4m3", 1: "e5m2"},
    "mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "i8": {0: "u8", 1: "s8"},
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)


class TensorMemory:
    def __init__(self):
        self.words = np.full((_LANES, _COLUMNS), 0xFFFFFFFF, np.uint32)
        self.writers = np.zeros(_COLUMNS, int)  # the MMAs that have yet to finish, for each column


def _memory(cta):
    require(cta.tensor_memory is not None, "use of tensor memory that is not allocated")
    return cta.tensor_memory


def _field(word, first, bits):
    return word >> first & (1 << bits) - 1


def _ctas(o):
    """Those whose tensor cores take part."""
    cta = o.warp.cta
    if "cta_group::1" in o.opcode:
        return [cta]
    return [cta.peer(cta.rank & ~1), cta.peer(cta.rank | 1)]


def _later(o, end):
    """Ends an operation after those that this thread has issued before."""
    require(o.active.sum() == 1, f"several lanes issue {o.opcode}")
    require(o.warp.cta is _ctas(o)[0], "the second CTA of a pair issues an instruction for both")
    queue = o.warp.tensor_core_queue
    queue.append(end)
    o.warp.gpu.in_flight.append(lambda: queue.pop(0)())


def _watched(cta, addresses, size):
    """Shared memory's bytes now, and a function that checks that they have stayed."""
    read = cta.shared.read(addresses, size)
    return read, lambda: require(
        cta.shared.read(addresses, size) == read, "shared memory changed under tcgen05"
    )


@instruction(r"tcgen05\.(fence|wait::ld|relinquish)")
def _nothing(o):
    pass


@instruction(r"tcgen05\.alloc")
def _allocate(o):
    o.require_whole_warp()
    cta = o.warp.cta
    require(cta.tensor_memory is None and o.uniform(o[1]) == _COLUMNS, "tensor memory is allocated in part")
    cta.tensor_memory = TensorMemory()
    cta.shared.write(o.uniform(o[0][0]), 4, 0)
    o.warp.gpu.progress += 1
    while any(each.tensor_memory is None for each in _ctas(o)):
        yield


@instruction(r"tcgen05\.dealloc")
def _free(o):
    o.require_whole_warp()
    require(_memory(o.warp.cta).writers == 0, "tensor memory is freed under an MMA")
    o.warp.cta.tensor_memory = None


@instruction(r"tcgen05\.commit")
def _commit(o):
    cta, barrier = o.warp.cta, o.uniform(o[0][0])
    ranks = [i for i in range(16) if o.uniform(o[1]) >> i & 1] if "multicast" in o.opcode else [cta.rank]
    _later(o, lambda: [cta.peer(rank).mbarrier(barrier).update(1) for rank in ranks])


def loaded_places(columns):
    """The lane and the column, from the address on, of each register in each thread, for `16x256b`."""
    register = np.arange(columns // 2)[:, None]
    return LANE // 4 + register // 2 % 2 * 8, register // 4 * 8 + LANE % 4 * 2 + register % 2


@instruction(r"tcgen05\.ld\.sync\.aligned\.16x256b")
def _load(o):
    o.require_whole_warp()
    memory, (lane, column) = _memory(o.warp.cta), divmod(o.uniform(o[1][0]), 1 << 16)
    lanes, columns = loaded_places(8 * int(re.search(r"\.x(\d+)", o.opcode)[1]))
    require((lane + lanes) // 32 == o.warp.number % 4, "a warp reads another's lanes of tensor memory")
    require(memory.writers[column + columns] == 0, "tensor memory is read under an MMA")
    o.registers.update(zip(o.names[0], memory.words[lane + lanes, column + columns], strict=True))


def _checked(descriptor):
    require(_field(descriptor, 46, 15) == 1, "a matrix descriptor lacks its version, or has an offset")
    return descriptor


@instruction(r"tcgen05\.cp\.cta_group::\d\.32x128b\.warpx4")
def _copy(o):
    column, descriptor, rows = o.uniform(o[0][0]), _checked(o.uniform(o[1])), np.arange(32)
    require(descriptor >> 61 == 0, "the scales are swizzled")
    addresses = (_field(descriptor, 0, 14) + rows // 8 * _field(descriptor, 32, 14) + rows % 8) * 16
    sources = [(cta, *_watched(cta, addresses, 16)) for cta in _ctas(o)]

    def end():
        for cta, lines, check in sources:
            check()
            _memory(cta).words[:, column : column + 4] = np.tile(lines.view(np.uint32), (4, 1))

    _later(o, end)


def scale_place(row):
    """The lane, within each quarter, and the column of the word that has a row's scales."""
    return row % 32, row // 32


def _scales(cta, column, rows, first, count, is_e8m0):
    lanes, columns = scale_place(np.arange(rows))
    require(first % count == 0, "an MMA's scales are misaligned")
    bytes_ = (
        _memory(cta).words[lanes, column + columns].view(np.uint8).reshape(rows, 4)[:, first : first + count]
    )
    return (
        bytes_.view(ml_dtypes.float8_e8m0fnu) if is_e8m0 else (bytes_ & 127).view(ml_dtypes.float8_e4m3fn)
    ).astype(float)


def _operand(cta, descriptor, rows, element, transposed):
    size = {"tf32": 4, "f16": 2, "bf16": 2}.get(element, 1)
    require(_field(descriptor, 61, 1) == 0 and (size == 2 or not transposed), "this layout is not modelled")
    read, check = _watched(cta, addresses_of(_checked(descriptor), np.arange(rows), size, transposed), size)
    bytes_ = read.reshape(rows, _K_BYTES)
    if element == "e2m1":
        return _E2M1[np.stack([bytes_ & 15, bytes_ >> 4], -1).reshape(rows, -1)], check
    return numbers_of(bytes_, element), check


@instruction(r"tcgen05\.mma")
def _mma(o):
    ctas, kind, scaled = _ctas(o), re.search(r"kind::(\w+)", o.opcode)[1], "block_scale" in o.opcode
    column, word, adds = o.uniform(o[0][0]), o.uniform(o[3]), o.uniform(o[len(o.names) - 1])
    rows, width, unit = _field(word, 24, 5) * 16, _field(word, 17, 6) * 8, 16 * len(ctas)
    require(rows == _LANES * len(ctas) and 0 < width <= 256 and width % unit == 0, "an MMA has no such shape")
    require(column + width <= _COLUMNS and _field(word, 0, 4) == _field(word, 13, 2) == 0, "a bad MMA")
    require(scaled or _field(word, 4, 3) == 1 + (kind == "i8"), "an MMA's accumulator has the wrong type")
    elements = [_FORMATS[kind].get(_field(word, first, 3)) for first in (7, 10)]
    require(None not in elements, f"kind::{kind} has no such operands")
    a, b = (
        [_operand(cta, o.uniform(o[1 + i]), count, elements[i], _field(word, 15 + i, 1)) for cta in ctas]
        for i, count in enumerate((_LANES, width // len(ctas)))
    )
    tables = [o.uniform(o[i][0]) for i in (4, 5) if scaled]
    for cta in ctas:
        _memory(cta).writers[column : column + width] += 1

    def end():
        for _, check in a + b:
            check()
        for cta, (left, _) in zip(ctas, a, strict=True):
            operands = [left, np.concatenate([half for half, _ in b])]
            for i, table in enumerate(tables):
                block = 16 if "block16" in o.opcode else 32
                first, (lines, depth) = _field(word, (29, 4)[i], 2), operands[i].shape
                scales = _scales(cta, table, lines, first, depth // block, _field(word, 23, 1))
                operands[i] = operands[i] * scales.repeat(block, axis=1)
            held = _memory(cta).words[:, column : column + width].view("i4" if kind == "i8" else "f4")
            total = operands[0] @ operands[1].T + (held if adds else 0)
            held[...] = total.astype(np.int64) if kind == "i8" else total
            _memory(cta).writers[column : column + width] -= 1

    _later(o, end)
