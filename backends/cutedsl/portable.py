"""The portable mainloop: `cp.async`, `ldmatrix` and `mma.sync`, which every GPU since Ampere has.

All warps both load and multiply. They run a few stages ahead, and meet at one barrier in each.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..portable_schedule import PortableSchedule
from . import ptx
from .accumulators import InRegisters
from .dsl import ParameterBlock, Value, as_value, choose, constant, loop, shared_memory
from .epilogue import Epilogue
from .loaders import Loader, Source, WideningLoader
from .panels import Panel
from .parameters import Parameters, Signature
from .program import Program
from .promotion import Promotion, Scale
from .tile import Team
from .views import StridedView
from .walks import WALKS, DepthGroups, Job


@dataclass(frozen=True)
class PortableGemm:
    """A GEMM kernel. `elements` are the PTX types that the tensor cores take, and `k_major` says along
    which axis A and B are expected to be contiguous. If it `widens`, it makes them bf16 as they load."""

    program: Callable[[Program], None]
    signature: Signature
    name: str
    schedule: PortableSchedule
    elements: tuple[str, str]
    k_major: tuple[bool, bool]
    accumulators: int = 1
    covered: tuple[str, ...] = ()  # the axes that one tile spans whole, even when they are empty
    promotes: bool = False
    cut: str | None = None  # the axis that groups cut
    widens: bool = False

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def parameter_bytes(self) -> int:
        return self.signature.size

    def __call__(self, block: ParameterBlock) -> None:
        program = Program(Parameters(self.signature, block))
        self.program(program)
        _Block(self, program).run()


class _Block:
    def __init__(self, gemm: PortableGemm, program: Program) -> None:
        self.gemm, self.program = gemm, program
        self.schedule = s = gemm.schedule
        size = ptx.operand_bytes(gemm.elements[0])
        self.depth = s.stage_depth // size
        self.walk = WALKS[gemm.cut](program, s, s.tile_n // gemm.accumulators, self.depth, gemm.covered)
        if isinstance(self.walk, DepthGroups) and program.scales:
            self.walk.alignment = self.depth  # so that a stage starts where a block of scales may

        self.sources: list[Source] = []
        self.panels: list[Panel] = []
        start = 0
        for side, k_major, rows, warps in zip(
            "ab", gemm.k_major, (s.tile_m, s.tile_n), (s.warps_m, s.warps_n), strict=True
        ):
            width = rows // len(program.operands[side])
            transposes = size == 2 and not gemm.widens  # as `ldmatrix` can
            for i, (view, locate, step) in enumerate(program.operands[side]):
                assert isinstance(view, StridedView)
                scales = program.scales[side][i] if program.scales and not gemm.promotes else None
                self.sources.append(Source(side, view, locate, step, k_major, scales))
                self.panels.append(Panel(start, width, self.depth, size, k_major or not transposes, warps))
                start += width * s.stage_depth

        thread = ptx.special("tid.x")
        self.team = Team(
            schedule=s,
            layout=s.layout(gemm.accumulators),
            product=s.segmented_layout(len(program.operands["b"])),
            shared=ptx.shuffle(shared_memory(), "idx", 0),  # or it is derived again in every loop
            index=0,
            warp=ptx.shuffle(thread // 32, "idx", 0),
            lane=thread % 32,
            barrier=0,
            rank_n=as_value(0),
        )
        self.epilogue = Epilogue(program, self.team)

    def run(self) -> None:
        walk = self.walk

        def compute_tile(work: Value) -> None:
            job = walk.job(work)
            tile = self.epilogue.begin(job.origin, job.extents, as_value(0))
            sums = _Sum(self, job).run()
            self.epilogue.finish(tile, InRegisters(self.team, sums), None)

        ptx.follow_previous_kernel()
        walk.begin()
        loop(walk.first, walk.work, walk.clusters, compute_tile)


class _Sum:
    """The mainloop of one tile."""

    def __init__(self, block: _Block, job: Job) -> None:
        self.gemm, self.team, self.job, self.depth = block.gemm, block.team, job, block.depth
        self.schedule = s = block.schedule
        self.panels, self.first_stage = block.panels, block.team.shared + block.epilogue.memory.stages
        self.substeps = s.stage_depth // 32
        # Nothing that is derived from these stays in registers through the epilogue.
        warp, lane = ptx.opaque(self.team.warp), ptx.opaque(self.team.lane)
        kind = WideningLoader if self.gemm.widens else Loader
        self.loaders = [
            kind(source, panel, job, warp * 32 + lane, s.threads)
            for source, panel in zip(block.sources, self.panels, strict=True)
        ]
        a, *segments = self.panels
        self.lane_offsets = [a.lane_offset(warp % s.warps_m, lane, True)]
        self.lane_offsets += [segments[0].lane_offset(warp // s.warps_m, lane, False)] * len(segments)
        self.promotion = Promotion(block.program, self.team, job) if self.gemm.promotes else None
        self.element = "i32" if self.gemm.elements[0] in ("s8", "u8") else "f32"

    def run(self) -> Sequence[Value]:
        regular = functools.reduce(Value.__and__, (each.in_whole_vectors() for each in self.loaders))
        regular &= self.promotion.aligned() if self.promotion else True
        sums = choose(regular, self._pipelined, self._stage_by_stage, [self.element] * len(self._zeros()))
        ptx.wait_copies(0)
        self.team.sync()  # the stages are free for the next tile
        return sums

    def _zeros(self) -> list[Value]:
        return [constant(0, self.element)] * self.schedule.accumulator_registers

    def _after(self, stage: Value) -> Value:
        s = self.schedule
        last = self.first_stage + (s.stages - 1) * s.stage_bytes
        return stage.equals(last).select(self.first_stage, stage + s.stage_bytes)

    def _load(self, step: Value, stage: Value, whole: bool) -> list[Value]:
        for loader in self.loaders:
            loader.load(step, stage, whole)
        ptx.commit_copies()
        return [self._after(stage)]

    def _await_stage(self) -> None:
        """After this the oldest stage may be read, and the one before it filled again."""
        ptx.wait_copies(self.schedule.stages - 2)
        self.team.sync()

    def _fragments(self, stage: Value, substep: int) -> list[Value]:
        places = zip(self.panels, self.lane_offsets, strict=True)
        return [word for panel, offset in places for word in panel.fragments(stage, offset, substep)]

    def _fetch_scales(self, step: Value | int, aligned: bool) -> list[Value]:
        return self.promotion.fetch(self.job.k + step * self.depth, aligned) if self.promotion else []

    def _scales(self, step: Value, fetched: Sequence[Value], aligned: bool) -> Scale | None:
        k = self.job.k + step * self.depth
        return self.promotion.scales(k, fetched, aligned) if self.promotion else None

    def _multiply(self, sums: list[Value], fragments: Sequence[Value], scale: Scale | None) -> None:
        """Adds 32 bytes of K, back and forth, so that each instruction shares an operand with the last."""
        layout, elements = self.team.product, self.gemm.elements
        if elements[0] == "tf32":
            fragments = [ptx.round_to_tf32(word) for word in fragments]
        tops = [row for row in layout.rows.registers if row % 16 == 0]
        lefts = [column for column in layout.columns.registers if column % 8 == 0]
        for j, left in enumerate(lefts):
            b = fragments[4 * len(tops) + 2 * j :][:2]
            for i, top in list(enumerate(tops))[:: -1 if j % 2 else 1]:
                a, first = fragments[4 * i : 4 * i + 4], layout.register(top, left)
                if self.promotion:
                    self.promotion.add(sums, ptx.mma(self._zeros()[:4], a, b, elements), (top, left), scale)
                else:
                    sums[first : first + 4] = ptx.mma(sums[first : first + 4], a, b, elements)

    def _pipelined(self) -> Sequence[Value]:
        """Reads fragments one substep early, and spreads a stage's loads among the multiplications."""
        s, count, last = self.schedule, self.schedule.accumulator_registers, self.substeps - 1
        fill = functools.partial(self._load, whole=True)
        (free,) = loop(0, as_value(s.stages - 1), 1, fill, [self.first_stage])
        fetched = self._fetch_scales(0, True)
        self._await_stage()
        fragments = self._fragments(self.first_stage, 0)

        def add(step: Value, stage: Value, free: Value, *state: Value) -> list[Value]:
            sums, held = list(state[:count]), list(state[count : count + len(fragments)])
            following = self._fetch_scales(step + 1, True)
            scale = self._scales(step, state[count + len(fragments) :], True)
            moves = [move for each in self.loaders for move in each.moves(step + (s.stages - 1), free, True)]
            share = len(moves) if self.gemm.widens else -(-len(moves) // last)
            ends = []
            for substep in range(last):
                coming = self._fragments(stage, substep + 1)
                ends += [move() for move in moves[substep * share :][:share]]
                self._multiply(sums, held, scale)
                held = coming
            for end in filter(None, ends):
                end()
            ptx.commit_copies()
            self._await_stage()
            coming = self._fragments(after := self._after(stage), 0)
            self._multiply(sums, held, scale)
            return [after, stage, *sums, *coming, *following]

        state = [self.first_stage, free, *self._zeros(), *fragments, *fetched]
        return loop(0, self.job.steps, 1, add, state)[2 : 2 + count]

    def _stage_by_stage(self) -> Sequence[Value]:
        """Leaves the registers to the operands that must be gathered."""
        s, count = self.schedule, self.schedule.accumulator_registers
        lead = s.stages - 1

        def add(turn: Value, free: Value, *sums: Value) -> list[Value]:
            """Each turn loads one step, and multiplies the step that was loaded `lead` turns before."""
            self._await_stage()
            step, (stage,) = turn - lead, self._load(turn, free, False)

            def multiply() -> list[Value]:
                added, scale = list(sums), self._scales(step, self._fetch_scales(step, False), False)
                for substep in range(self.substeps):
                    self._multiply(added, self._fragments(stage, substep), scale)
                return added

            return [stage, *choose(step > -1, multiply, lambda: sums, [self.element] * count)]

        return loop(0, self.job.steps + lead, 1, add, [self.first_stage, *self._zeros()])[1:]
