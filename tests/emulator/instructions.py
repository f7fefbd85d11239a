"""The table of PTX instructions, and those by which threads meet. Their meanings are the PTX manual's."""

import re
from dataclasses import dataclass

import numpy as np

from .machine import LANES, RANK_SHIFT, Mbarrier, Rendezvous, Warp, require

LANE = np.arange(LANES, dtype=np.uint32)
_TABLE = []


def instruction(pattern):
    """The function takes `Operands`. If it can wait, it is a generator."""
    return lambda function: _TABLE.append((re.compile(pattern), function)) or function


def find(opcode):
    return next(function for pattern, function in _TABLE if pattern.match(opcode))


@dataclass
class Operands:
    warp: Warp
    active: np.ndarray
    guarded: bool
    opcode: str
    names: list
    registers: dict

    def __getitem__(self, position):
        return self.value(self.names[position])

    def value(self, name):
        if isinstance(name, list):
            return [self.value(each) for each in name]
        if name in self.registers:
            return self.registers[name]
        if name.startswith("%"):
            return np.broadcast_to(self._special(name[1:]), LANES).astype(np.uint32)
        return (
            np.full(LANES, float(name), np.float32)
            if "." in name
            else np.full(LANES, int(name, 0) % 2**32, "u4")
        )

    def _special(self, name):
        warp = self.warp
        if name == "clock":
            warp.gpu.progress += 10_000
        return {
            "tid.x": LANE + LANES * warp.number,
            "laneid": LANE,
            "ctaid.x": warp.cta.number,
            "nctaid.x": warp.gpu.launched.grid,
            "clock": warp.gpu.progress % 2**32,
        }[name]

    def set(self, value, name=None):
        name = name or self.names[0]
        if self.guarded and name in self.registers:
            value = np.where(self.active, value, self.registers[name].view(value.dtype))
        self.registers[name] = value

    def uniform(self, value):
        own = value[self.active]
        require(own == own[0], f"the lanes disagree on an operand of {self.opcode}")
        return int(own[0])

    def require_whole_warp(self):
        require(self.active, f"only part of a warp runs {self.opcode}")


@instruction(r"bra|nanosleep|fence|prefetch|cp\.async\.bulk\.prefetch|griddepcontrol|setmaxnreg|wgmma\.fence")
def _nothing(o):
    pass


@instruction(r"trap")
def _trap(o):
    require(False, "trap")


@instruction(r"elect")
def _elect(o):
    o.require_whole_warp()
    o.set(LANE == 0)


@instruction(r"shfl")
def _shuffle(o):
    o.require_whole_warp()
    o.set(o[1][(LANE ^ o[2] if "bfly" in o.opcode else o[2]) % LANES])


@instruction(r"vote\.sync\.ballot")
def _ballot(o):
    o.require_whole_warp()
    o.set(np.full(LANES, np.bitwise_or.reduce(o[1].astype(np.uint32) << LANE)))


@instruction(r"match\.any")
def _match(o):
    o.require_whole_warp()
    o.set(np.bitwise_or.reduce((o[1][:, None] == o[1]).astype(np.uint32) << LANE, axis=1))


@instruction(r"bar\.warp")
def _sync_warp(o):
    o.require_whole_warp()


@instruction(r"bar\.(sync|arrive)")
def _named_barrier(o):
    o.require_whole_warp()
    barrier = o.warp.cta.named_barriers.setdefault(o.uniform(o[0]), Rendezvous())
    phase = barrier.arrive(o.uniform(o[1]))
    o.warp.gpu.progress += 1
    while o.opcode == "bar.sync" and barrier.phase == phase:
        yield


@instruction(r"barrier\.cluster")
def _cluster_barrier(o):
    warp, launched = o.warp, o.warp.gpu.launched
    if "arrive" in o.opcode:
        warp.cluster_phase = warp.cta.cluster_barrier.arrive(launched.block * launched.cluster)
        warp.gpu.progress += 1
    while "wait" in o.opcode and warp.cta.cluster_barrier.phase == warp.cluster_phase:
        yield


@instruction(r"mapa")
def _address_in_cta(o):
    o.set(o[1] | (o[2] + 1) << RANK_SHIFT)


@instruction(r"mbarrier\.init")
def _initialise(o):
    o.warp.cta.shared.read(addresses := o[0][0][o.active], 8)
    for address in addresses.tolist():
        o.warp.cta.mbarriers[address] = Mbarrier(*[o.uniform(o[1])] * 2)


@instruction(r"mbarrier\.arrive")
def _arrive(o):
    expected = o[2] if "expect_tx" in o.opcode else LANE * 0
    for address, count in zip(o[1][0][o.active], expected[o.active].tolist(), strict=True):
        o.warp.cta.mbarrier(address).update(1, count)
    o.warp.gpu.progress += 1
    yield  # so that other warps can get ahead


@instruction(r"mbarrier\.complete_tx")
def _complete(o):
    o.warp.cta.mbarrier(o.uniform(o[0][0])).update(bytes_=-o.uniform(o[1]))


@instruction(r"mbarrier\.(try|test)_wait")
def _try_wait(o):
    o.set(np.full(LANES, o.warp.cta.mbarrier(o.uniform(o[1][0])).phase % 2 != o.uniform(o[2])))
