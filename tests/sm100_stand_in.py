"""Device code that stands in for `tcgen05` on an H100.

`sm100_programs.for_hopper` puts this file's text in a printed kernel. The barriers, the tile scheduler, the
layouts and the epilogue stay as they are. A further warpgroup plays the tensor cores:

- The MMA warp posts each instruction to a queue, and goes on. The warpgroup decodes the descriptors, and
  carries the instructions out in order, with a thread for each lane of tensor memory.
- Tensor memory and the queue are in global memory.
- Hopper's TMA counts bytes only in the CTA that receives them, so a pair's second CTA passes its count on.
"""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

from fgc.backends.cutedsl.core import formats, ptx, tcgen05
from fgc.backends.cutedsl.core.dsl import as_value, asm, constant, either, loop, repeat, when
from fgc.backends.cutedsl.kernels import sm100_gemm
from fgc.backends.cutedsl.kernels.shell import shared_base
from fgc.backends.cutedsl.mainloop.sm100_producer import leader_of
from fgc.backends.cutedsl.mainloop.terms import term_tiles

MOST_CTAS = 16
_LANES, _COLUMNS = 128, 512
_SLOTS, _SLOT_BYTES = 32, 64
_QUEUE = 4 * _LANES * _COLUMNS
_POSTED, _DONE = (_QUEUE + _SLOTS * _SLOT_BYTES + 4 * i for i in range(2))
CTA_BYTES = _POSTED + 128
_STOP, _MMA, _COPY, _COMMIT = range(4)
_ALL_THREADS, _OWN_THREADS = 14, 15  # named barriers
_ELEMENTS = {  # by the instruction's kind, and then by the lowest bit of the descriptor's format
    "f16": ("f16", "bf16"),
    "tf32": ("f32", "f32"),
    "i8": ("ui8", "i8"),
    "f8f6f4": ("f8E4M3FN", "f8E5M2"),
    "mxf8f6f4": ("f8E4M3FN", "f8E5M2"),
    "mxf4": ("f4E2M1FN", "f4E2M1FN"),
    "mxf4nvf4": ("f4E2M1FN", "f4E2M1FN"),
}


def _field(word, first, bits):
    return word >> first & (1 << bits) - 1


def _fence():
    asm("fence.acq_rel.gpu;")


def _read(address):
    return asm("ld.relaxed.gpu.global.u32 $0, [$1];", [address], ["i32"])[0]


def _read_shared(address, rank, size):
    return asm(f"ld.shared::cluster.u{8 * size} $0, [$1];", [ptx.in_cta(address, rank)], ["i32"])[0]


def _trap_unless(condition):
    with when(condition ^ 1):
        ptx.trap()


class _TensorCores:
    def __init__(self, gemm, scratch):
        self.ctas, cta = gemm.schedule.b_splits, ptx.special("ctaid.x")
        if scratch is None:
            declared = f".global .align 128 .b8 scratch[{MOST_CTAS * CTA_BYTES}];"
            (scratch,) = asm(f"{{ {declared} mov.u64 $0, scratch; }}", [], ["i64"])
        self.memory = as_value(scratch, "i64") + cta.to("i64") * CTA_BYTES
        self.rank, self.shared = cta % gemm.schedule.cluster, shared_base()
        self.thread = ptx.special("tid.x") % _LANES

    def word(self, lane, column, cta=0):
        """Its address in the tensor memory of this CTA, or of the next."""
        return self.memory + ((column * _LANES + lane) * 4 + cta * CTA_BYTES).to("i64")

    # What the kernel calls

    def replacements(self):
        own = {name: getattr(self, name) for name in ("allocate", "free", "copy_scales", "commit", "load")}
        fences = dict.fromkeys(("fence_before_sync", "fence_after_sync"), _fence)
        tma_load = functools.partial(self.tma_load, ptx.tma_load)
        yield mock.patch.multiple(tcgen05, **own, **fences, wait_loads=list)
        yield mock.patch.object(tcgen05.Mma, "issue", lambda *args: self.issue(*args))
        yield mock.patch.multiple(ptx, tma_load=tma_load, set_registers=lambda *_: None)

    def _post(self, *words):
        count = _read(self.memory + _POSTED)
        ptx.await_at_least(self.memory + _DONE, (count + 1 - _SLOTS).binary("maxsi", 0))
        slot = self.memory + (count % _SLOTS * _SLOT_BYTES + _QUEUE).to("i64")
        for i, word in enumerate(words):
            ptx.store_global(slot + 4 * i, 4, [as_value(word)])
        ptx.atomic_add_ordered(self.memory + _POSTED, as_value(1))

    def allocate(self, result, columns, ctas):
        assert (columns, ctas) == (_COLUMNS, self.ctas)
        ptx.store_shared(result, 4, [as_value(0)])

    def free(self, *_):
        with when(ptx.elect()):
            self._post(_STOP)

    def issue(self, mma, accumulator, a, b, adds, scales=(), first_scale=0):
        descriptors = mma.descriptor(first_scale), *ptx.halves(a), *ptx.halves(b)
        self._post(_MMA, accumulator, as_value(adds, "i1").to("i32"), *descriptors, *scales)

    def copy_scales(self, address, descriptor, _):
        self._post(_COPY, address, *ptx.halves(descriptor))

    def commit(self, barrier, _, mask):
        self._post(_COMMIT, barrier, as_value(1) << self.rank if mask is None else mask)

    def load(self, address, columns, element):
        first, own = address >> 16, self.thread % 32
        _trap_unless((first // 32).equals(self.thread // 32))
        lane, column = first + own // 4, (address & 0xFFFF) + own % 4 * 2
        places = ((lane + i // 2 % 2 * 8, column + (i // 4 * 8 + i % 2)) for i in range(columns // 2))
        return [_read(self.word(*each)).view(element) for each in places]

    def tma_load(self, load, tensor_map, at, target, barrier, mask=None, paired=False):
        if paired:
            barrier = barrier - ptx.in_cta(self.shared, self.rank // 2 * 2) + self.shared
        load(tensor_map, at, target, barrier, mask)

    # What the further warpgroup does

    def reset(self):
        for counter in (_POSTED, _DONE):
            ptx.store_global(self.memory + counter, 4, [as_value(0)], ptx.special("tid.x").equals(0))
        _fence()

    def run(self, cta):
        if cta.schedule.cluster > 1:  # the kernel has two cluster barriers, and needs this warpgroup between
            ptx.sync_cluster()
            asm("barrier.cluster.arrive.relaxed.aligned;")
        if self.ctas > 1:
            with when(cta.grid.rank.m.equals(1) & (self.thread < 32)):
                self._pass_counts_on(cta)

        def carry_out(count):
            ptx.await_at_least(self.memory + _POSTED, count + 1)
            slot = self.memory + (count % _SLOTS * _SLOT_BYTES + _QUEUE).to("i64")
            op, *words = (_read(slot + 4 * i) for i in range(10))
            with when(op.equals(_MMA)):
                loop(0, as_value(self.ctas), 1, lambda which: self._multiply(cta.mma, which, *words))
            with when(op.equals(_COPY)):
                loop(0, as_value(self.ctas), 1, lambda which: self._copy(which, *words[:3]))
            with when(op.equals(_COMMIT) & (self.thread < 16) & (words[1] >> self.thread % 16 & 1).equals(1)):
                _fence()
                ptx.arrive(ptx.in_cta(words[0], self.thread), "cluster", as_value(1, "i1"))
            _fence()
            ptx.sync(_OWN_THREADS, _LANES)
            with when(self.thread.equals(0)):
                ptx.atomic_add_ordered(self.memory + _DONE, as_value(1))
            return op > _STOP, [count + 1]

        repeat(carry_out, [as_value(0)])
        if cta.schedule.cluster > 1:
            asm("barrier.cluster.wait.aligned;")

    def _pass_counts_on(self, cta):
        """The second CTA's own full barriers are otherwise unused, so this warp makes all their arrivals."""
        pipeline, terms = cta.stages.pipeline, cta.graph.terms

        def next_tile(work, state):
            for term, share in zip(terms, term_tiles(work, terms, cta.stages.tile_k), strict=True):
                size = as_value(cta.stages.loaded_bytes(cta.grid.extents["m"], term.gathers))
                (state,) = loop(0, share.k_tiles, 1, functools.partial(next_k_tile, size), [state])
            return [state]

        def next_k_tile(size, _, state):
            with when(self.thread.equals(0)):
                barrier = pipeline.producer_expect(state, size)
                for _ in range(2 * cta.copying_warps):
                    ptx.arrive(barrier, "cta", as_value(1, "i1"))
                pipeline.consumer_wait(state)
                _fence()
                leader = pipeline.full_barrier(state, leader_of(cta.grid))
                asm("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [$0], $1;", [leader, size])
            ptx.sync_warp()
            return [pipeline.advance(state)]

        ptx.follow_previous_kernel()
        cta.scheduler.begin()
        cta.scheduler.for_each(next_tile, [pipeline.state_at(as_value(0))])

    def _copy(self, which, column, low, high):
        _trap_unless((high >> 14).equals(1))  # the version, and no swizzle
        row = self.thread % 32
        line = (_field(low, 0, 14) + row // 8 * _field(high, 0, 14) + row % 8) * 16
        for i in range(4):
            word = _read_shared(line + 4 * i, self.rank + which, 4)
            ptx.store_global(self.word(self.thread, column + i, which), 4, [word])

    def _row(self, kind, word, side, descriptor, rank, row):
        """One row's elements, from the canonical layouts of the PTX manual."""
        elements, (low, high) = _ELEMENTS[kind], descriptor
        bits = formats.BITS[elements[0]]
        size, layout = max(bits // 8, 1), high >> 29
        _trap_unless(_field(high, 14, 15).equals(1) & (layout % 2).equals(0) & (layout > 0))
        start, leading, stride = (
            each * 16 for each in (_field(low, 0, 14), _field(low, 16, 14), _field(high, 0, 14))
        )
        line, is_transposed = as_value(256) >> layout // 2, _field(word, 15 + side, 1).equals(1)
        strip, is_second = line // size, _field(word, 7 + 3 * side, 1).equals(1)
        for k in range(32 // size):
            k_major = row // 8 * stride + row % 8 * line + k * size
            transposed = row // strip * leading + row % strip * size + stride * (k // 8) + line * (k % 8)
            address = start + is_transposed.select(transposed, k_major)
            found = _read_shared(address ^ (address >> 7 & line // 16 - 1) << 4, rank, size)
            for part in [found & 15, found >> 4] if bits == 4 else [found & -0x2000 if bits == 32 else found]:
                wide = "i32" if kind == "i8" else "f32"
                first, second = (formats.cast(formats.from_bits(part, each), wide) for each in elements)
                yield is_second.select(second, first)

    def _scaled(self, mma, word, side, table, which, row, values):
        if mma.block is None:
            return list(values)
        scales = _read(self.word(row % 32, table + row // 32, which)) >> _field(word, (29, 4)[side], 2) * 8

        @functools.cache
        def scale(number):
            byte = _field(scales, 8 * number, 8)
            e8m0, e4m3 = formats.from_bits(byte, "f8E8M0FNU"), formats.from_bits(byte & 127, "f8E4M3FN")
            return _field(word, 23, 1).equals(1).select(*(formats.cast(each, "f32") for each in (e8m0, e4m3)))

        return [value * scale(k // mma.block) for k, value in enumerate(values)]

    def _multiply(self, mma, which, first, adds, word, *rest):
        """`mma` gives only what the instruction's name would: its kind, and its block."""
        kind, descriptors, tables = mma.kind.partition(".")[0], (rest[:2], rest[2:4]), rest[4:]
        columns = _field(word, 17, 6) * 8
        _trap_unless((_field(word, 24, 5) * 16).equals(_LANES * self.ctas) & (first + columns < _COLUMNS + 1))
        a = self._row(kind, word, 0, descriptors[0], self.rank + which, self.thread)
        a = self._scaled(mma, word, 0, tables[0], which, self.thread, a)

        def add_column(n):
            share, address = columns // self.ctas, self.word(self.thread, first + n, which)
            b = self._row(kind, word, 1, descriptors[1], self.rank + n // share, n % share)
            total = adds.equals(1).select(_read(address), constant(0, "i32")).view(mma.accumulator)
            for x, y in zip(a, self._scaled(mma, word, 1, tables[1], which, n, b), strict=True):
                total += x * y
            ptx.store_global(address, 4, [total.view("i32")])

        loop(0, columns, 1, add_column)


@dataclass(frozen=True)
class StandIn(sm100_gemm.Sm100Gemm):
    scratch: int | None = None  # the address of the global memory, in place of a variable of the kernel's

    @property
    def threads(self):
        return self.schedule.threads + _LANES

    def run(self, graph):
        cores = _TensorCores(self, self.scratch)
        cores.reset()
        ptx.sync(_ALL_THREADS, self.threads)

        def real():
            with contextlib.ExitStack() as patches:
                for each in cores.replacements():
                    patches.enter_context(each)
                sm100_gemm.Sm100Gemm.run(self, graph)

        is_real = ptx.warp_index(ptx.special("tid.x")) < self.schedule.threads // ptx.WARP_THREADS
        either(is_real, real, lambda: cores.run(sm100_gemm._Cta(self, graph)))
