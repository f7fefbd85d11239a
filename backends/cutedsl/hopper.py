"""The Hopper mainloop: persistent, warp-specialised, with TMA loads and `wgmma`.

One thread of the first warpgroup loads. The other warpgroups form one team that shares each tile
(cooperative), or two teams that take turns on the tensor cores, so that one team's epilogue runs
under the other's mainloop (ping-pong).
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..schedule import K_BYTES, Schedule
from . import ptx
from .accumulators import InRegisters, InSharedMemory
from .dsl import ParameterBlock, Value, as_value, choose, constant, either, loop, shared_memory, when
from .epilogue import Epilogue
from .operands import Operand
from .parameters import Parameters, Signature
from .program import Program
from .promotion import Promotion
from .relay import Relay
from .tile import Team
from .turns import DynamicTurns, Turn, Turns
from .walks import WALKS, DepthGroups, Job

_TURN_BARRIER = 1  # and the next; the teams' own barriers follow
_LOOKAHEAD = 8  # stages
_PACED_SHARE = 0.85


@dataclass(frozen=True)
class HopperGemm:
    """A GEMM kernel. `elements` and `k_major` give the PTX types of A and B, and whether K is contiguous."""

    program: Callable[[Program], None]
    signature: Signature
    name: str
    schedule: Schedule
    elements: tuple[str, str]
    k_major: tuple[bool, bool]
    accumulators: int = 1
    covered: tuple[str, ...] = ()  # the axes that one cluster spans whole, even when they are empty
    promotes: bool = False
    cut: str | None = None  # the axis that groups cut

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


class _Mainloop:
    def __init__(self, gemm: HopperGemm, program: Program) -> None:
        self.gemm, self.program = gemm, program
        self.schedule = s = gemm.schedule
        self.depth = K_BYTES // ptx.operand_bytes(gemm.elements[0])
        segments = len(program.operands["b"])
        self.a = Operand(s.tile_m, 1, gemm.k_major[0], s.cluster_n, self.depth)
        self.b = Operand(s.tile_n // segments, segments, gemm.k_major[1], s.cluster_m, self.depth)
        self.walk = walk = WALKS[gemm.cut](
            program, s, s.tile_n // gemm.accumulators, self.depth, gemm.covered
        )
        if isinstance(walk, DepthGroups) and any(gemm.k_major):
            # A box starts on a multiple of 16 bytes, and a stage has one scale.
            walk.alignment = self.depth if program.scales else self.depth // 8

        thread = ptx.special("tid.x")
        self.warp = ptx.shuffle(thread // 32, "idx", 0)
        self.team_warps = 4 * s.team_warpgroups
        self.team_index = (self.warp - 4) // self.team_warps if s.pingpong else 0
        self.team = Team(
            schedule=s,
            layout=s.layout(gemm.accumulators),
            product=s.product_layout,
            shared=ptx.shuffle(shared_memory(), "idx", 0),  # or it is derived again in every loop
            index=self.team_index,
            warp=(self.warp - 4) % self.team_warps,
            lane=thread % 32,
            barrier=_TURN_BARRIER + 2 + self.team_index,
            rank_n=walk.rank_n,
        )
        self.epilogue = Epilogue(program, self.team)
        memory = self.epilogue.memory
        self.stages, self.full, self.empty = (
            self.team.shared + offset for offset in (memory.stages, memory.full, memory.empty)
        )
        self.relay = Relay(self.team, memory, walk.rank_k) if s.split_k > 1 else None
        self.turns = DynamicTurns(walk, self.team, memory.turns) if s.dynamic else Turns(walk)
        self.registers = s.budget(grouped=not walk.uniform)

    def run(self) -> None:
        s = self.schedule
        with when(self.warp.equals(0)), when(ptx.elect()):
            for view in self.program.parameters.views:
                ptx.prefetch_map(view)
            for stage in range(s.stages):
                ptx.init_barrier(self.full + 8 * stage, 1)
                ptx.init_barrier(self.empty + 8 * stage, self.team_warps * (s.cluster_m + s.cluster_n - 1))
            self.turns.initialise()
        with when(self.warp > 3):
            self.epilogue.initialise()
            if self.relay:
                self.relay.initialise()
        ptx.publish_barriers()
        if s.cluster > 1:
            ptx.sync_cluster()
        else:
            ptx.sync(0, s.threads)
        ptx.follow_previous_kernel()
        self.walk.begin()
        either(self.warp < 4, self._produce, self._consume)

    def _advance(self, stage: Value, phase: Value) -> list[Value]:
        wraps = stage.equals(self.schedule.stages - 1)
        return [wraps.select(0, stage + 1), wraps.select(phase ^ 1, phase)]

    def _retreat(self, job: Job) -> tuple[Value | int, Value | int]:
        """By how many rows a ragged tile's A is loaded early, and where in the stage its own rows then start.

        TMA takes longer to fill rows with zeros than to load them. So the box ends with the tensor, and the
        tensor cores run on into B, for rows that do not count. The offset slows a block-scaled mainloop.
        """
        s, first = self.schedule, job.origin["m"]
        if self.program.scales or not (self.a.k_major and self.walk.uniform):
            return 0, 0
        over = (first + s.tile_m - self.walk.extents["m"]).binary("maxsi", 0)
        outside = over > s.tile_m - 1
        early = outside.select(over, over.binary("minsi", s.tile_n)).binary("minsi", first) // 8 * 8
        return early, outside.select(0, early)

    def _boxes(
        self, side: str, job: Job, step: Value
    ) -> Iterator[tuple[Value, list[Value | int], Value | int]]:
        """The view, the coordinates and the offset in a stage of each box that this block loads."""
        s, walk = self.schedule, self.walk
        operand, first_row, share = (
            (self.a, 0, walk.rank_n) if side == "a" else (self.b, s.tile_m, walk.rank_m)
        )
        at = {**job.origin, "m": job.origin["m"] - self._retreat(job)[0], "k": job.k + step * self.depth}
        for i, (view, locate, row_step) in enumerate(self.program.operands[side]):
            assert isinstance(view, Value)
            k, row, *outer = locate(at)
            for along_k, along_rows, offset in operand.boxes(share):
                inner = [k + along_k, row + along_rows * row_step][:: 1 if operand.k_major else -1]
                yield view, inner + outer, offset + (first_row + i * operand.width) * K_BYTES

    def _produce(self) -> None:
        s, walk = self.schedule, self.walk
        if s.warps > 4:
            ptx.set_registers("dec", self.registers[0])
        same_row = sum(1 << s.cluster_m * j for j in range(s.cluster_n))
        sharers = {
            "a": as_value(same_row) << walk.rank_m if s.cluster_n > 1 else None,
            "b": as_value(2**s.cluster_m - 1) << walk.rank_n * s.cluster_m if s.cluster_m > 1 else None,
        }

        def load_stage(job: Job, step: Value, stage: Value) -> None:
            full, start = self.full + stage * 8, self.stages + stage * s.stage_bytes
            ptx.expect_bytes(full, s.stage_bytes)
            for side, blocks in sharers.items():
                for view, at, offset in self._boxes(side, job, step):
                    ptx.tma_load(view, at, start + offset, full, blocks)
            if s.pingpong and s.tile_m > 64:
                # The blocks that share these columns take turns to bring them into L2 early.
                own = (step + job.origin["tm"] // s.cluster_m) % _LOOKAHEAD
                with when(own.equals(0) & (step + _LOOKAHEAD < job.steps)):
                    for view, at, _ in self._boxes("b", job, step + _LOOKAHEAD):
                        ptx.tma_prefetch(view, at)

        def load_tile(turn: Turn, stage: Value, phase: Value) -> list[Value]:
            job = walk.job(turn.work)

            def load_next(step: Value, stage: Value, phase: Value) -> list[Value]:
                ptx.wait(self.empty + stage * 8, phase)
                with when(walk.uniform or ptx.elect()):
                    load_stage(job, step, stage)
                return self._advance(stage, phase)

            turn.done()
            return loop(0, job.steps, 1, load_next, [stage, phase])

        def drain(_: Value, stage: Value, phase: Value) -> list[Value]:
            ptx.wait(self.empty + stage * 8, phase)
            return self._advance(stage, phase)

        self.turns.hand_out(self.warp)
        with when(self.warp.equals(0)), when(not walk.uniform or ptx.elect()):
            state, _ = self.turns.each(0, 1, load_tile, [as_value(0), as_value(1)], alone=walk.uniform)
            if s.sharers > 1:  # other blocks arrive on this one's barriers, so it must outlive their reads
                loop(0, as_value(s.stages), 1, drain, state)

    def _consume(self) -> None:
        if self.schedule.warps > 4:
            ptx.set_registers("inc", self.registers[1])
        if relay := self.relay:
            either(self.walk.rank_k.equals(0), self._finish_tiles, lambda: self._pass_tiles_on(relay))
        else:
            self._finish_tiles()

    def _finish_tiles(self) -> None:
        def finish(turn: Turn, job: Job, count: Value, multiply: Callable[[], Sequence[Value]]) -> None:
            tile = self.epilogue.begin(job.origin, job.extents, count)
            sums = self.relay.receive(job, count, multiply()) if self.relay else multiply()
            if self.schedule.swap:
                held = InSharedMemory(self.team, sums, self.epilogue.memory.transposed)
            else:
                held = InRegisters(self.team, sums)
            self.epilogue.finish(tile, held, self._leisure(job, turn))
            if self.relay:
                self.relay.release()

        self._each_tile(finish)
        self.epilogue.drain()

    def _leisure(self, job: Job, turn: Turn) -> Value | None:
        """The cycles that an epilogue may take at no cost: most of the other team's next tile, if any."""
        s, walk = self.schedule, self.walk
        if not (s.pingpong and self.epilogue.inputs):
            return None
        step = int(s.tile_m * s.tile_n / 32 * _PACED_SHARE)  # the tensor cores take 1/32 cycle an element
        followed = turn.work + walk.clusters < walk.work
        return followed.select(job.steps.binary("minui", 256) * step, 0)

    def _pass_tiles_on(self, relay: Relay) -> None:
        def pass_on(_: Turn, job: Job, count: Value, multiply: Callable[[], Sequence[Value]]) -> None:
            relay.send(job, count, relay.receive(job, count, multiply()))
            relay.release()

        relay.await_reader(self._each_tile(pass_on))

    def _each_tile(self, use: Callable[[Turn, Job, Value, Callable[[], Sequence[Value]]], None]) -> Value:
        """Calls `use` with each turn of the team, its job, its number and a way to sum it. Counts them."""
        s, walk = self.schedule, self.walk
        lap = 2 * s.stages

        def visit(turn: Turn, count: Value, *done: Value) -> list[Value]:
            """Unless the jobs are uniform, `done` counts the block's steps up to the team's last tile."""
            job = walk.job(turn.work)
            if done and s.pingpong:
                follows = turn.previous > -1
                done = (done[0] + follows.select(walk.steps(follows.select(turn.previous, turn.work)), 0),)

            def multiply() -> Sequence[Value]:
                number = count * s.teams + self.team_index
                position = (done[0] if done else number % lap * (job.steps % lap)) % lap
                if s.pingpong:
                    with when(number > 0):
                        ptx.sync(_TURN_BARRIER + self.team_index, 256)
                sums = self._multiply(job, turn, [position % s.stages, position // s.stages])
                turn.done()
                return sums

            use(turn, job, count, multiply)
            return [count + 1, *((each + job.steps) % lap for each in done)]

        state = [as_value(0) for _ in range(1 if walk.uniform else 2)]
        (count, *_), expected = self.turns.each(self.team_index, s.teams, visit, state)
        if s.pingpong and expected is not None:
            with when(expected):
                ptx.sync(_TURN_BARRIER + self.team_index, 256)
        return count

    def _release(self, stage: Value) -> None:
        """Tells each block that loaded part of this stage that this warp has read it, one block a lane."""
        s, lane, walk = self.schedule, self.team.lane, self.walk
        barrier = self.empty + stage * 8
        if s.sharers == 1:
            ptx.arrive(barrier, "cta", lane.equals(0))
            return
        if 1 in (s.cluster_m, s.cluster_n):
            rank, loaded = lane % s.cluster, lane < s.cluster
        else:
            rank = lane % s.cluster
            in_line = (rank % s.cluster_m).equals(walk.rank_m) | (rank // s.cluster_m).equals(walk.rank_n)
            loaded = (lane < s.cluster) & in_line
        ptx.arrive(ptx.in_block(barrier, rank), "cluster", loaded)

    def _await(self, job: Job, step: Value | int, stage: Value, phase: Value) -> None:
        """Waits for a stage, and clears whatever in it belongs to another group of K."""
        ptx.wait(self.full + stage * 8, phase)
        if job.k_start is not None:
            k = job.k + step * self.depth
            low = (job.k_start - k).binary("maxsi", 0)
            high = (job.extents["k"] - k).binary("maxsi", 0).binary("minsi", self.depth)
            with when((low > 0) | (high < self.depth)):
                start = self.stages + stage * self.schedule.stage_bytes
                self.a.keep(start, low, high, self.team)
                self.b.keep(start + self.schedule.tile_m * K_BYTES, low, high, self.team)
                ptx.fence_for_tma()
                self.team.sync()

    def _multiply(self, job: Job, turn: Turn, first: list[Value]) -> Sequence[Value]:
        """The accumulator of a tile that starts at this stage and phase."""
        s, way = self.schedule, -1 if self.schedule.swap else 1
        base = (self.stages & 0x3FFFF) >> 4
        own_rows = self.team.warp // 4 * (s.product[0] // s.team_warpgroups * K_BYTES >> 4)
        rows = self._retreat(job)[1], s.tile_m
        (a, b), (a_start, b_start) = (self.a, self.b)[::way], [each * (K_BYTES >> 4) for each in rows[::way]]
        elements = self.gemm.elements[::way]

        def start(stage: Value, blocks: dict[int, Sequence[Value]], left: int, width: int) -> list[Value]:
            """Starts adding a stage to these blocks of 64 rows, in `width` columns from `left`."""
            address = base + stage * (s.stage_bytes >> 4)
            ptx.wgmma_fence()
            for k in range(K_BYTES // 32):
                across = b.descriptor(address + b_start, left, k)
                for top, block in blocks.items():
                    down = a.descriptor(address + a_start + own_rows, top, k)
                    blocks[top] = ptx.wgmma(
                        block, width, down, across, elements, (not a.k_major, not b.k_major)
                    )
            ptx.wgmma_commit()
            return [value for block in blocks.values() for value in block]

        def pass_turn() -> None:
            if s.pingpong:
                with when(self.turns.expects_next(turn)):
                    ptx.signal(_TURN_BARRIER + 1 - self.team_index, 256)

        if not self.gemm.promotes:
            return self._sum_in_tensor_cores(job, first, start, pass_turn)
        promotion = Promotion(self.program, self.team, job)
        run = functools.partial(self._sum_in_registers, job, first, start, promotion)
        if (aligned := promotion.aligned()) is True:
            sums = run(True)
        else:
            sums = choose(aligned, lambda: run(True), lambda: run(False), ["f32"] * s.accumulator_registers)
        pass_turn()
        return sums

    def _sum_in_tensor_cores(
        self, job: Job, first: list[Value], start: Callable[..., list[Value]], pass_turn: Callable[[], None]
    ) -> Sequence[Value]:
        """Keeps one stage's instructions queued behind those of the last."""
        s = self.schedule
        rows, columns = s.product
        tops, per_block = range(0, rows // s.team_warpgroups, 64), columns // 2

        def add(step: Value | int, stage: Value, phase: Value, sums: Sequence[Value]) -> list[Value]:
            self._await(job, step, stage, phase)
            blocks = {top: sums[i * per_block : (i + 1) * per_block] for i, top in enumerate(tops)}
            return start(stage, blocks, 0, columns)

        def add_next(step: Value, last: Value, phase: Value, *sums: Value) -> list[Value]:
            stage, phase = self._advance(last, phase)
            added = add(step, stage, phase, sums)
            ptx.wgmma_wait(1)
            self._release(last)
            return [stage, phase, *added]

        last, _, *sums = loop(1, job.steps, 1, add_next, [*first, *add(0, first[0], first[1], ())])
        pass_turn()
        sums = ptx.wgmma_wait(0, sums)
        self._release(last)
        return sums

    def _sum_in_registers(
        self,
        job: Job,
        first: list[Value],
        start: Callable[..., list[Value]],
        promotion: Promotion,
        aligned: bool,
    ) -> Sequence[Value]:
        """Multiplies each stage afresh, in pieces. While one is added, another warpgroup's runs."""
        s = self.schedule
        count, width = s.accumulator_registers, s.promoted_columns
        tops = range(0, s.product[0] // s.team_warpgroups, 64)
        pieces = [(top, left) for top in tops for left in range(0, s.product[1], width)]

        def add(step: Value, stage: Value, phase: Value, *state: Value) -> list[Value]:
            sums, k = list(state[:count]), job.k + step * self.depth
            following = promotion.fetch(k + self.depth, aligned)
            self._await(job, step, stage, phase)
            scale = promotion.scales(k, state[count:], aligned)
            for top, left in pieces:
                if top or left:  # this ends at once, but keeps the compiler from holding two pieces
                    ptx.wait(self.full + stage * 8, phase)
                piece = ptx.wgmma_wait(0, start(stage, {top: ()}, left, width))
                if (top, left) == pieces[-1]:
                    self._release(stage)
                promotion.add(sums, piece, (left, top) if s.swap else (top, left), scale)
            return [*self._advance(stage, phase), *sums, *following]

        state = [*first, *[constant(0, "f32")] * count, *promotion.fetch(job.k, aligned)]
        return loop(0, job.steps, 1, add, state)[2 : 2 + count]
