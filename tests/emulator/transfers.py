"""The PTX instructions that move data. An asynchronous one poisons its target until it lands."""

import math
import re

import numpy as np

from .arithmetic import as_type
from .instructions import LANE, instruction
from .machine import LANES, POISON, RANK_SHIFT, require, signed

_FLOAT32, _TFLOAT32 = 7, 11
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 4: 8, _FLOAT32: 4, _TFLOAT32: 4}


def swizzled(addresses, line_bytes):
    return addresses ^ (addresses >> 7 & line_bytes // 16 - 1) << 4


def _space(o):
    gpu = o.warp.gpu
    return gpu.parameter if "param" in o.opcode else o.warp.cta.shared if "shared" in o.opcode else gpu.memory


def _listed(names):
    return names if isinstance(names, list) else [names]


def _element_bytes(o):
    return int(re.search(r"\d+$", o.opcode)[0]) // 8


def _bytes_of(o, position):
    """Of the active lanes' registers."""
    words = [as_type(o.value(name), f"u{_element_bytes(o)}") for name in _listed(o.names[position])]
    return np.stack(words, axis=1)[o.active].view(np.uint8)


@instruction(r"ld\.shared::cluster")
def _load_in_cluster(o):
    """All lanes read from one CTA."""
    ranks, addresses = divmod(o[1][0], 1 << RANK_SHIFT)
    size, owner = _element_bytes(o), o.warp.cta.peer(o.uniform(ranks) - 1)
    o.require_whole_warp()
    o.set(owner.shared.read(addresses, size).view(f"u{size}").ravel().astype(np.uint32))


@instruction(r"ld\.")
def _load(o):
    names, size = _listed(o.names[0]), _element_bytes(o)
    values = np.zeros((LANES, len(names)), f"u{max(size, 4)}")
    values[o.active] = _space(o).read(o[1][0][o.active], size * len(names)).view(f"u{size}")
    for name, value in zip(names, values.T, strict=True):
        o.set(value.copy(), name)


@instruction(r"st\.async")
def _send(o):
    def land(address, barrier, data):
        owner, own = o.warp.cta.owner(address)
        owner.shared.write(own, len(data), data)
        o.warp.cta.mbarrier(barrier).update(bytes_=-len(data))

    sent = list(zip(o[0][0][o.active], o[2][0][o.active], _bytes_of(o, 1), strict=True))
    o.warp.gpu.in_flight.append(lambda: [land(*each) for each in sent])


@instruction(r"st\.")
def _store(o):
    data = _bytes_of(o, 1)
    _space(o).write(o[0][0][o.active], data.shape[1], data)


@instruction(r"atom")
def _atomic_add(o):
    memory, before = o.warp.gpu.memory, np.zeros(LANES, np.uint32)
    for lane in np.flatnonzero(o.active):
        (before[lane],) = word = memory.read(o[1][0][lane], 4).view(np.uint32)
        memory.write(o[1][0][lane], 4, (word + o[2][lane]).view(np.uint8))
    o.set(before)


@instruction(r"ldmatrix")
def _load_matrices(o):
    o.require_whole_warp()
    matrices = o.warp.cta.shared.read(o[1][0], 16).view(np.uint16).reshape(4, 8, 8)
    for name, matrix in zip(o.names[0], matrices, strict=True):
        o.set((matrix.T if "trans" in o.opcode else matrix).ravel().view(np.uint32), name)


@instruction(r"stmatrix")
def _store_matrices(o):
    o.require_whole_warp()
    o.warp.cta.shared.write(o[0][0], 16, np.stack(o[1]).view(np.uint8).reshape(LANES, 16))


@instruction(r"movmatrix")
def _transpose_matrix(o):
    o.set(np.ascontiguousarray(o[1]).view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32))


@instruction(r"cp\.async\.c[ag]")
def _copy(o):
    shared, size = o.warp.cta.shared, o.uniform(o[2])
    targets, sources, counts = o[0][0][o.active], o[1][0][o.active], LANE * 0 + size
    if len(o.names) > 3:
        counts = np.where(o[3], 0, size) if o[3].dtype == bool else o[3]
    counts, data = counts[o.active], np.zeros((len(targets), size), np.uint8)
    for count in set(counts.tolist()) - {0}:
        data[counts == count, :count] = o.warp.gpu.memory.read(sources[counts == count], size, count)
    shared.write(targets, size, POISON)
    o.warp.copies.open.append(lambda: shared.write(targets, size, data))


@instruction(r"cp\.async\.mbarrier\.arrive\.noinc")
def _arrive_after_copies(o):
    warp, barrier = o.warp, o.warp.cta.mbarrier(o.uniform(o[0][0]))
    warp.queued.append((warp.copies.take_all(), barrier, int(o.active.sum())))
    warp.gpu.in_flight.append(lambda: _land_oldest(warp))


def _land_oldest(warp):
    ends, barrier, lanes = warp.queued.pop(0)
    for end in ends:
        end()
    barrier.update(lanes)


@instruction(r"(cp\.async(\.bulk)?|wgmma)\.(commit_group|wait_group|wait_all)")
def _groups(o):
    warp = o.warp
    groups = warp.mmas if "wgmma" in o.opcode else warp.stores if "bulk" in o.opcode else warp.copies
    if "wait_group" not in o.opcode:
        groups.commit()
    if "wait" in o.opcode:
        groups.wait(o.uniform(o[0]) if o.names else 0)
    while "wait_all" in o.opcode and warp.queued:
        yield


class _Box:
    """The elements that one TMA instruction moves, in the order that they have in shared memory."""

    def __init__(self, o, source, shared):
        require(o.active.sum() == 1, "several lanes issue one TMA instruction")
        tensor_map, coordinates = source
        self.map = tensor_map = o.warp.gpu.launched.map(o.uniform(tensor_map) // 128)
        self.size = size = _ELEMENT_BYTES[tensor_map.type]
        first, start = [o.uniform(signed(each)) for each in coordinates], o.uniform(shared)
        require(len(first) == len(tensor_map.box), "the coordinates do not match the tensor map's rank")
        require(first[0] * size % 16 == 0 and start % 128 == 0, "a TMA box is misaligned")
        steps = (1, tensor_map.row_step, 1, 1, 1)
        along = (at + step * np.arange(n) for at, step, n in zip(first, steps, tensor_map.box, strict=False))
        at = np.stack([each.ravel() for each in np.meshgrid(*list(along)[::-1], indexing="ij")][::-1], axis=1)
        self.inside = ((at >= 0) & (at < tensor_map.shape)).all(axis=1)
        self.addresses = tensor_map.address + at[self.inside] @ np.array([size, *tensor_map.strides])
        vectors = start + 16 * np.arange(math.prod(tensor_map.box) * size // 16)
        self.vectors = swizzled(vectors, 16 << tensor_map.swizzle)


@instruction(r"cp\.async\.bulk\.tensor\.\dd\.(cta_group::2\.)?shared")
def _tma_load(o):
    box, cta, barrier = _Box(o, o[1], o[0][0]), o.warp.cta, o.uniform(o[2][0])
    data = np.zeros((len(box.inside), box.size), np.uint8)
    data[box.inside] = o.warp.gpu.memory.read(box.addresses, box.size)
    if box.map.type == _TFLOAT32:
        data = (data.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.uint8)

    def land(receiver):
        receiver.shared.write(box.vectors, 16, data.reshape(-1, 16))
        counter, own = receiver, barrier
        if "cta_group::2" in o.opcode:  # the CTA of the receiver's pair that has the barrier's parity counts
            named, own = cta.owner(barrier)
            require(named.rank // 2 == cta.rank // 2, "TMA names a barrier outside its CTA's pair")
            counter = cta.peer(receiver.rank & ~1 | named.rank & 1)
        counter.mbarrier(own).update(bytes_=-data.size)

    ranks = [i for i in range(16) if o.uniform(o[3]) >> i & 1] if "multicast" in o.opcode else None
    for receiver in [cta] if ranks is None else map(cta.peer, ranks):
        receiver.shared.write(box.vectors, 16, POISON)
        o.warp.gpu.in_flight.append(lambda receiver=receiver: land(receiver))


@instruction(r"cp\.(reduce\.)?async\.bulk\.tensor\.\dd\.global")
def _tma_store(o):
    """It reads shared memory as late as it may."""
    box, warp, adds = _Box(o, o[0], o[1][0]), o.warp, ".add" in o.opcode
    require(not adds or box.map.type == _FLOAT32, "TMA adds in the tensor map's type")

    def end():
        data = warp.cta.shared.read(box.vectors, 16).reshape(-1, box.size)[box.inside]
        if adds:
            there = warp.gpu.memory.read(box.addresses, box.size)
            data = (data.view(np.float32) + there.view(np.float32)).view(np.uint8)
        warp.gpu.memory.write(box.addresses, box.size, data)

    warp.stores.open.append(end)
