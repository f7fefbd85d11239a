"""The Hopper mainloop: persistent, warp-specialised, with TMA loads and `wgmma`.

One thread of the first warpgroup loads. The other warpgroups form one team that shares each tile
(cooperative), or two teams that take turns on the tensor cores, so that one team's epilogue runs
under the other's mainloop (ping-pong).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..schedule import K_BYTES, Schedule
from . import ptx
from .dsl import ParameterBlock, Value, as_value, constant, either, loop, shared_memory, when
from .epilogue import Epilogue
from .parameters import Parameters, Signature
from .program import Coordinates, Program
from .tile import Team

_TURN_BARRIER = 1  # and the next; the teams' own barriers follow
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class HopperGemm:
    """A GEMM kernel. `k_major` says, for A and B, whether K is the contiguous axis."""

    program: Callable[[Program], None]
    signature: Signature
    schedule: Schedule
    element: str
    k_major: tuple[bool, bool]
    accumulators: int = 1
    covered: tuple[str, ...] = ()  # the axes that one cluster spans whole, even when they are empty

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def parameter_bytes(self) -> int:
        return self.signature.size

    def __call__(self, block: ParameterBlock) -> None:
        program = Program(Parameters(self.signature, block))
        self.program(program)
        _Mainloop(self, program).run()


@dataclass(frozen=True)
class _Operand:
    """One side's share of a pipeline stage: `segments` runs of `width` rows of A or columns of B.

    K-major, it is one swizzled 128-byte line for each row. Otherwise it is a series of strips, each
    `strip` rows wide with one line for each k. The blocks that share it each load a slice for all.
    """

    width: int
    segments: int
    k_major: bool
    sharers: int
    depth: int

    @property
    def strip(self) -> int:
        return self.width if self.k_major else math.gcd(self.width, 64)

    @property
    def line_bytes(self) -> int:
        return K_BYTES if self.k_major else 2 * self.strip

    def boxes(self, share: Value | int) -> list[tuple[Value | int, Value | int, Value | int]]:
        """For each box of a segment that this block loads: its offset along k, along rows, and in bytes."""
        line = share * ((self.width if self.k_major else self.depth) // self.sharers)
        if self.k_major:
            return [(0, line, line * K_BYTES)]
        starts = range(0, self.width, self.strip)
        return [(line, row, row * K_BYTES + line * self.line_bytes) for row in starts]

    def descriptor(self, address: Value, row: int, step: int) -> Value:
        """The `wgmma` descriptor of the 32 bytes of K numbered `step`. `address` counts 16 bytes."""
        offset = row * K_BYTES + step * (32 if self.k_major else 16 * self.line_bytes)
        between_strips = 16 if self.k_major else self.strip * K_BYTES
        high = 8 * self.line_bytes >> 4 | _SWIZZLE_MODES[self.line_bytes] << 30
        return ptx.join(address + (offset >> 4 | between_strips >> 4 << 16), constant(high, "i32"))


class _Mainloop:
    def __init__(self, gemm: HopperGemm, program: Program) -> None:
        self.gemm, self.program = gemm, program
        self.schedule = s = gemm.schedule
        self.width = s.tile_n // gemm.accumulators
        self.depth = K_BYTES // (4 if gemm.element == "tf32" else 2)
        segments = len(program.operands["b"])
        self.a = _Operand(s.tile_m, 1, gemm.k_major[0], s.cluster_n, self.depth)
        self.b = _Operand(s.tile_n // segments, segments, gemm.k_major[1], s.cluster_m, self.depth)

        extents = {name: extent.to("i32") for name, extent in program.extents.items()}
        # With K = 0 the one step loads from past the end of the operands, where TMA gives zeros.
        self.k_steps = ((extents["k"] + (self.depth - 1)) // self.depth).binary("maxui", 1)
        self.k_start = extents["k"].equals(0).select(self.depth, 0)
        self.tiles_m, self.tiles_n = (
            constant(1, "i32") if name in gemm.covered else (extents[name] + (span - 1)) // span
            for name, span in (("m", s.tile_m * s.cluster_m), ("n", self.width * s.cluster_n))
        )
        swizzle = program.parameters.swizzle
        self.panel = (swizzle > 0).select(swizzle, s.panel).binary("minui", self.tiles_m).to("i32")
        self.batched = "b" in extents
        self.work = self.tiles_m * self.tiles_n * extents.get("b", 1)
        block = ptx.special("ctaid.x")
        self.first, self.clusters = block // s.cluster, ptx.special("nctaid.x") // s.cluster
        self.rank_m, self.rank_n = block % s.cluster_m, block // s.cluster_m % s.cluster_n

        thread = ptx.special("tid.x")
        self.warp = ptx.shuffle(thread // 32, "idx", 0)
        self.team_warps = 4 * s.team_warpgroups
        self.team_index = (self.warp - 4) // self.team_warps if s.pingpong else 0
        self.team = Team(
            schedule=s,
            layout=s.layout(gemm.accumulators),
            accumulator_layout=s.layout(),
            shared=ptx.shuffle(shared_memory(), "idx", 0),  # or it is derived again in every loop
            index=self.team_index,
            warp=(self.warp - 4) % self.team_warps,
            lane=thread % 32,
            barrier=_TURN_BARRIER + 2 + self.team_index,
            rank_n=self.rank_n,
        )
        self.epilogue = Epilogue(program, self.team)
        memory = self.epilogue.memory
        self.stages, self.full, self.empty = (
            self.team.shared + offset for offset in (memory.stages, memory.full, memory.empty)
        )

    def run(self) -> None:
        s = self.schedule
        with when(self.warp.equals(0)), when(ptx.elect()):
            for view in self.program.parameters.views:
                ptx.prefetch_map(view)
            for stage in range(s.stages):
                ptx.init_barrier(self.full + 8 * stage, 1)
                ptx.init_barrier(self.empty + 8 * stage, self.team_warps * (s.cluster_m + s.cluster_n - 1))
        with when(self.warp > 3):
            self.epilogue.initialise()
        ptx.publish_barriers()
        if s.cluster > 1:
            ptx.sync_cluster()
        else:
            ptx.sync(0, s.threads)
        ptx.follow_previous_kernel()
        either(self.warp < 4, self._produce, self._consume)

    def _origin(self, work: Value) -> Coordinates:
        """This block's tile. Clusters sweep panels of rows back and forth, so that operands stay in L2."""
        s = self.schedule
        batch = work // (self.tiles_m * self.tiles_n) if self.batched else constant(0, "i32")
        work -= batch * self.tiles_m * self.tiles_n
        panel = work // (self.tiles_n * self.panel)
        within = work - panel * self.tiles_n * self.panel
        height = (self.tiles_m - panel * self.panel).binary("minui", self.panel)
        across = within // height
        row = (panel * self.panel + within - across * height) * s.cluster_m + self.rank_m
        column = (panel & 1).equals(0).select(across, self.tiles_n - 1 - across) * s.cluster_n + self.rank_n
        return {"b": batch, "m": row * s.tile_m, "n": column * self.width, "tm": row, "tn": column}

    def _advance(self, stage: Value, phase: Value) -> list[Value]:
        wraps = stage.equals(self.schedule.stages - 1)
        return [wraps.select(0, stage + 1), wraps.select(phase ^ 1, phase)]

    def _produce(self) -> None:
        s = self.schedule
        if s.warps > 4:
            ptx.set_registers("dec", s.registers[0])
        same_row = sum(1 << s.cluster_m * j for j in range(s.cluster_n))
        sides = (
            ("a", self.a, 0, self.rank_n, as_value(same_row) << self.rank_m),
            ("b", self.b, s.tile_m, self.rank_m, as_value(2**s.cluster_m - 1) << self.rank_n * s.cluster_m),
        )

        def load_tile(work: Value, stage: Value, phase: Value) -> list[Value]:
            origin = self._origin(work)

            def load_stage(step: Value, stage: Value, phase: Value) -> list[Value]:
                ptx.wait(self.empty + stage * 8, phase)
                full = self.full + stage * 8
                ptx.expect_bytes(full, s.stage_bytes)
                for side, operand, first_row, share, blocks in sides:
                    for i, (view, locate, row_step) in enumerate(self.program.operands[side]):
                        k, row, *outer = locate({**origin, "k": self.k_start + step * self.depth})
                        start = (
                            self.stages + stage * s.stage_bytes + (first_row + i * operand.width) * K_BYTES
                        )
                        for along_k, along_rows, offset in operand.boxes(share):
                            inner = [k + along_k, row + along_rows * row_step][
                                :: 1 if operand.k_major else -1
                            ]
                            multicast = blocks if operand.sharers > 1 else None
                            ptx.tma_load(view, inner + outer, start + offset, full, multicast)
                return self._advance(stage, phase)

            return loop(0, self.k_steps, 1, load_stage, [stage, phase])

        def drain(_: Value, stage: Value, phase: Value) -> list[Value]:
            ptx.wait(self.empty + stage * 8, phase)
            return self._advance(stage, phase)

        with when(self.warp.equals(0)), when(ptx.elect()):
            state = loop(self.first, self.work, self.clusters, load_tile, [as_value(0), as_value(1)])
            if s.cluster > 1:  # other blocks arrive on this one's barriers, so it must outlive their reads
                loop(0, as_value(s.stages), 1, drain, state)

    def _consume(self) -> None:
        s = self.schedule
        if s.warps > 4:
            ptx.set_registers("inc", s.registers[1])

        def compute_tile(work: Value, count: Value) -> list[Value]:
            tile = self.epilogue.begin(self._origin(work), count)
            self.epilogue.finish(tile, self._multiply(work, count * s.teams + self.team_index))
            return [count + 1]

        first = self.first + self.clusters * self.team_index
        loop(first, self.work, self.clusters * s.teams, compute_tile, [as_value(0)])
        self.epilogue.drain()

    def _release(self, stage: Value) -> None:
        """Tells each block that loaded part of this stage that this warp has read it, one block a lane."""
        s, lane = self.schedule, self.team.lane
        barrier = self.empty + stage * 8
        if s.cluster == 1:
            ptx.arrive(barrier, "cta", lane.equals(0))
            return
        if 1 in (s.cluster_m, s.cluster_n):
            rank, loaded = lane % s.cluster, lane < s.cluster
        else:
            rank = lane % s.cluster
            in_line = (rank % s.cluster_m).equals(self.rank_m) | (rank // s.cluster_m).equals(self.rank_n)
            loaded = (lane < s.cluster) & in_line
        ptx.arrive(ptx.in_block(barrier, rank), "cluster", loaded)

    def _multiply(self, work: Value, turn: Value) -> Sequence[Value]:
        """The accumulator of the block's tile number `turn`."""
        s = self.schedule
        rows, per_block = s.tile_m // s.team_warpgroups, s.tile_n // 2
        transposed = (not self.a.k_major, not self.b.k_major)
        base = (self.stages & 0x3FFFF) >> 4
        own_rows = self.team.warp // 4 * (rows * K_BYTES >> 4)

        def multiply(stage: Value, phase: Value, sums: Sequence[Value]) -> list[Value]:
            ptx.wait(self.full + stage * 8, phase)
            start = base + stage * (s.stage_bytes >> 4)
            blocks = [sums[i * per_block : (i + 1) * per_block] for i in range(rows // 64)]
            ptx.wgmma_fence()
            for k in range(K_BYTES // 32):
                b = self.b.descriptor(start + (s.tile_m * K_BYTES >> 4), 0, k)
                for i, block in enumerate(blocks):
                    a = self.a.descriptor(start + own_rows, 64 * i, k)
                    blocks[i] = ptx.wgmma(block, s.tile_n, a, b, self.gemm.element, transposed)
            ptx.wgmma_commit()
            return [value for block in blocks for value in block]

        def multiply_next(_: Value, last: Value, phase: Value, *sums: Value) -> list[Value]:
            stage, phase = self._advance(last, phase)
            added = multiply(stage, phase, sums)
            ptx.wgmma_wait(1)
            self._release(last)
            return [stage, phase, *added]

        lap = 2 * s.stages
        done = turn % lap * (self.k_steps % lap) % lap
        first = done % s.stages, done // s.stages
        if s.pingpong:
            with when(turn > 0):
                ptx.sync(_TURN_BARRIER + self.team_index, 256)
        last, _, *sums = loop(1, self.k_steps, 1, multiply_next, [*first, *multiply(*first, ())])
        if s.pingpong:
            with when(work + self.clusters < self.work):
                ptx.signal(_TURN_BARRIER + 1 - self.team_index, 256)
        sums = ptx.wgmma_wait(0, sums)
        self._release(last)
        return sums
