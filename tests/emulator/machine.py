"""The memory, barriers and warps of an emulated GPU, which runs all of a launch's CTAs at once."""

import ctypes
import random
from dataclasses import dataclass, field

import numpy as np

LANES = 32
SHARED_START = 1024
RANK_SHIFT = 24
"""An address in another CTA's shared memory has that CTA's rank, plus 1, from this bit on."""
POISON = 0xFF
"""A byte that makes NaN. It fills fresh shared memory, and whatever a copy has yet to land in."""
_FIRST_PAGE, _ADDRESSES = 4096, 1 << 47
_HOST = np.frombuffer((ctypes.c_char * _ADDRESSES).from_address(_FIRST_PAGE), np.uint8)


class Fault(AssertionError):
    """What would be an error, a hang or a race on a GPU."""


def require(condition, fault):
    if not np.all(condition):
        raise Fault(fault)


def signed(values):
    return values.view(f"i{values.itemsize}")


class Memory:
    """Bytes at the addresses from `first` on, of which only the `spans` may be touched."""

    def __init__(self, name, bytes_, first, spans):
        self.name, self.bytes, self.first = name, bytes_, first
        self.starts, ends = np.array(sorted([(-1, -1), *spans]), np.int64).T
        self.ends = np.maximum.accumulate(ends)

    @staticmethod
    def of_host(arrays):
        return Memory("global", _HOST, _FIRST_PAGE, [np.lib.array_utils.byte_bounds(x) for x in arrays])

    def _places(self, addresses, size, used):
        addresses = np.asarray(addresses).astype(np.int64)
        span = np.searchsorted(self.starts, addresses, "right") - 1
        require((addresses >= 0) & (addresses + used <= self.ends[span]), f"{self.name} access out of bounds")
        require(addresses % size == 0, f"misaligned {self.name} access of {size} bytes")
        return (addresses - self.first)[..., None] + np.arange(used)

    def read(self, addresses, size, used=None):
        """The first `used` of `size` bytes at each address."""
        return self.bytes[self._places(addresses, size, used or size)]

    def write(self, addresses, size, values):
        self.bytes[self._places(addresses, size, size)] = values


@dataclass
class Mbarrier:
    arrivals: int
    pending: int
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, bytes_=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + bytes_
        require(self.pending >= 0, "too many arrivals on an mbarrier")
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.arrivals, self.phase + 1


@dataclass
class Rendezvous:
    """A named barrier, or a cluster's."""

    arrived: int = 0
    phase: int = 0

    def arrive(self, threads):
        """A warp arrives. Returns the phase that it has to see pass."""
        phase, self.arrived = self.phase, self.arrived + LANES
        if self.arrived == threads:
            self.arrived, self.phase = 0, phase + 1
        return phase


@dataclass
class Cta:
    number: int
    shared: Memory
    cluster: list
    cluster_barrier: Rendezvous
    running: int  # warps
    mbarriers: dict = field(default_factory=dict)
    named_barriers: dict = field(default_factory=dict)
    tensor_memory: object = None

    @property
    def rank(self):
        return self.number % len(self.cluster)

    def peer(self, rank):
        require(self.cluster[rank].running, "access to a CTA that has exited")
        return self.cluster[rank]

    def owner(self, address):
        """The CTA that has a shared-memory address, and the address there."""
        rank, own = divmod(int(address), 1 << RANK_SHIFT)
        return self.peer(rank - 1) if rank else self, own

    def mbarrier(self, address):
        cta, own = self.owner(address)
        require(own in cta.mbarriers, "use of an mbarrier that was not initialised")
        return cta.mbarriers[own]


class Groups:
    """A warp's asynchronous operations of one kind. Each is a function that ends it."""

    def __init__(self):
        self.open, self.committed = [], []

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, pending):
        while len(self.committed) > pending:
            for end in self.committed.pop(0):
                end()

    def take_all(self):
        self.commit()
        ends, self.committed = [end for group in self.committed for end in group], []
        return ends


@dataclass
class Warp:
    gpu: "Gpu"
    cta: Cta
    number: int
    cluster_phase: int = 0
    copies: Groups = field(default_factory=Groups)
    stores: Groups = field(default_factory=Groups)
    mmas: Groups = field(default_factory=Groups)
    queued: list = field(default_factory=list)  # copies that will arrive on an mbarrier, in order
    tensor_core_queue: list = field(default_factory=list)  # the same for `tcgen05`


class Gpu:
    """One launch. Warps take turns in a random order, and each transfer lands at a random later time."""

    def __init__(self, launched, memory, seed):
        self.launched, self.memory, self.random = launched, memory, random.Random(seed)
        self.parameter = Memory("parameter", np.array(launched.words).view(np.uint8), 0, [(0, 4096)])
        self.in_flight, self.progress = [], 0

    def _ctas(self):
        launched = self.launched
        for first in range(0, launched.grid, launched.cluster):
            cluster, barrier = [], Rendezvous()
            for number in range(first, first + launched.cluster):
                span = SHARED_START, SHARED_START + launched.shared
                shared = Memory("shared", np.full(launched.shared, POISON, np.uint8), SHARED_START, [span])
                cluster.append(Cta(number, shared, cluster, barrier, launched.block // LANES))
            yield from cluster

    def run(self, function):
        warps = [Warp(self, cta, number) for cta in self._ctas() for number in range(cta.running)]
        running = [(warp, function(warp, np.ones(LANES, bool))) for warp in warps]
        eager = False
        while running:
            before = self.progress
            for warp, steps in self.random.sample(running, len(running)):
                if (eager or self.random.random() < 0.5) and next(steps, "done") == "done":
                    running = [each for each in running if each[0] is not warp]
                    warp.cta.running -= 1
                    self.progress += 1
                    require(not any(warp.stores.take_all()), "a warp exits before its TMA stores have read")
            for end in self.random.sample(self.in_flight, len(self.in_flight)):
                if eager or self.random.random() < 0.2:
                    self.in_flight.remove(end)
                    end()
                    self.progress += 1
            stuck = self.progress == before
            require(not (stuck and eager), f"deadlock of {[(w.cta.number, w.number) for w, _ in running]}")
            eager = stuck
        require(not self.in_flight, "a kernel ends with transfers in flight")
        require(all(each.cta.tensor_memory is None for each in warps), "a kernel keeps its tensor memory")
