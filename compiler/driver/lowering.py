"""The list of passes that takes a function to printed kernels."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...backends.formula import COPIED_BYTES, COPIES, FORMULAS, NUMBERS, Formula, Ops
from ...backends.plan import Plan
from ...backends.targets import DEFAULT_ARCH, TARGETS
from ...backends.variant import Layouts
from ...dialects import tile
from ...dialects.core.diagnostics import CompileError, error
from ...dialects.tile.attributes import canonical_fields, check_fields
from ...passes.emit.cutedsl.emit_cutedsl import EmitCuteDSL
from ...passes.emit.evt.convert_tile_to_evt import ConvertTileToEvt
from ...passes.emit.evt.emit_evt import EmitEvt
from ...passes.fusion.analyze_broadcast import AnalyzeBroadcast
from ...passes.fusion.contract_outputs import ContractOutputs
from ...passes.fusion.fuse_operands import FuseOperands
from ...passes.fusion.fuse_prologues import FusePrologues
from ...passes.fusion.group_local_reduce import GroupLocalReduce
from ...passes.fusion.hoist_slices import HoistSlices
from ...passes.fusion.move_row_scales import MoveRowScales
from ...passes.fusion.partition_kernels import PartitionKernels
from ...passes.fusion.sum_matmuls import SumMatmuls
from ...passes.schedule.assign_sweeps import AssignSweeps
from ...passes.schedule.built_tiles import BuiltTiles
from ...passes.schedule.estimate import Estimate, copy_cycles
from ...passes.schedule.join_gemms import JoinGemms
from ...passes.schedule.layout_checks import checked_views
from ...passes.schedule.mainloop import Request
from ...passes.schedule.mainloops import schedule_of, scheduled_mainloop
from ...passes.schedule.place_reductions import PlaceReductions
from ...passes.schedule.problem import Extents
from ...passes.schedule.select_schedule import SelectSchedule
from ...passes.simplify.canonicalize import Canonicalize
from ...passes.simplify.cse import CommonSubexpressions
from ...passes.simplify.decompose import Decompose
from ...passes.to_tile.convert_epi_to_tile import ConvertEpiToTile
from ...passes.verify import verify
from ..syntax.parser import entry_function, require_module
from .pipeline import run_passes
from .planning import plan_of

Schedules = Sequence[Mapping[str, Any]]
"""Fields to pin for each GEMM of a function, in launch order."""
Shapes = Sequence[Mapping[str, int]]
Built = Mapping[str, BuiltTiles]
"""What builds have shown of each GEMM of a function, by the kernel's name."""
Operands = Literal["copied", "fused", "few_rows"]
"""Whether mainloops gather, slice, sum and compute their operands. With few rows, more of that pays."""
FEW_ROWS = 64
"""Up to here one row of tiles has all of M, so no prologue of B is repeated."""
_DECISIVE_FACTOR = 4


@dataclass(frozen=True)
class Lowered:
    """`module` is the scheduled `tile` IR from which the plan's kernels are printed. `passes` do all that."""

    module: ModuleOp
    plan: Plan
    passes: Sequence[ModulePass]
    estimates: Sequence[tuple[Extents, Estimate]]  # of each launch of GEMMs

    @property
    def gemms(self) -> list[tile.GemmOp]:
        return gemms_of(self.module)

    def cycles(self, sizes: Mapping[str, int]) -> float:
        return _total(self.estimates, sizes.__getitem__, NUMBERS)


def _total(estimates: Sequence[tuple[Extents, Estimate]], size_of: Callable[[str], Any], ops: Ops) -> Any:
    return sum(each.model(each.rates, extents.at(size_of, ops), ops) for extents, each in estimates)


def most_rows(gemms: Iterable[Extents], size_of: Callable[[str], Any], ops: Ops) -> Any:
    shapes = (extents.at(size_of, ops) for extents in gemms)
    return functools.reduce(ops.maximum, (shape.batch * shape.m for shape in shapes))


@dataclass(frozen=True)
class SelectForVariant(SelectSchedule):
    """`select-schedule` with what no option can say. It keeps a schedule that a GEMM has already."""

    variant_layouts: Layouts = frozenset()
    gemms: Schedules = ()
    shapes: Shapes = ()
    built: Built = field(default_factory=dict)

    @property
    def layout_flags(self) -> Layouts:
        return self.variant_layouts

    def schedules(self, gemm: tile.GemmOp) -> bool:
        given = gemm.attr("schedule")
        for name, value in self.pinned.items() if given else ():
            if getattr(schedule_of(gemm, self.name), name, None) != value:
                raise error(
                    gemm, f"this kernel has a schedule already, so {name} cannot be pinned to another value"
                )
        return given is None

    def request(self, gemm: tile.GemmOp, number: int) -> Request:
        pinned = {**self.pinned, **(self.gemms[number] if number < len(self.gemms) else {})}
        built = self.built.get(gemm.sym_name, BuiltTiles())
        return replace(super().request(gemm, number), pinned=pinned, sizes=self.shapes, built=built)


def gemms_of(module: ModuleOp) -> list[tile.GemmOp]:
    return [op for op in module.walk() if isinstance(op, tile.GemmOp)]


def selection(
    arch: str,
    backend: str,
    layouts: Layouts,
    schedule: Mapping[str, Any] | None,
    gemms: Schedules = (),
    shapes: Shapes = (),
    built: Built | None = None,
    fast_math: bool = False,
) -> SelectForVariant:
    """The `select-schedule` pass for a variant, with pins for all GEMMs and for each, at likely sizes."""
    if backend not in ("cutedsl", "evt"):
        raise CompileError(f"there is no backend {backend!r}; use 'cutedsl' or 'evt'")
    if arch not in TARGETS:
        raise CompileError(f"the architecture {arch!r} is not supported; use one of {', '.join(TARGETS)}")
    pinned = {name: value for name, value in canonical_fields(schedule or {}).items() if name != "row_reduce"}
    try:
        for each in (pinned, *gemms):
            check_fields(each)
    except ValueError as fault:
        raise CompileError(str(fault)) from None
    options: dict[str, Any] = {"target": arch, "backend": backend, "fast_math": fast_math, **pinned}
    return SelectForVariant(**options, variant_layouts=layouts, gemms=gemms, shapes=shapes, built=built or {})


def scheduling_passes(
    select: SelectSchedule, row_reduce: Literal["cluster", "split"] | None, operands: Operands = "fused"
) -> list[ModulePass]:
    """Each leaves alone what is past its stage, so the list takes IR from any stage before printing."""
    if row_reduce not in (None, "cluster", "split"):
        raise CompileError(f'row_reduce must be "cluster" or "split", not {row_reduce!r}')
    fuses = operands != "copied"
    joins = fuses and select.backend != "evt"
    return [
        select.set_target,
        *(Decompose(), Canonicalize(), CommonSubexpressions()),
        *[MoveRowScales()] * (fuses and select.fast_math),
        *[FusePrologues(operands == "few_rows"), HoistSlices(), SumMatmuls(), FuseOperands()] * fuses,
        *(AnalyzeBroadcast(), GroupLocalReduce(row_reduce), ContractOutputs(joins), PartitionKernels()),
        ConvertEpiToTile(),
        *[JoinGemms()] * joins,
        *(AssignSweeps(), select, PlaceReductions()),
    ]


def _private_copy(module: ModuleOp, entry: str | None) -> ModuleOp:
    function = entry_function(module, entry)
    for launch in (op for op in function.body.ops if isinstance(op, tile.LaunchOp)):
        raise error(launch, "a printed kernel cannot be compiled; stop before the emit- pass")
    verify(copy := ModuleOp([function.clone()]))
    return copy


def scheduled(module: ModuleOp, arch: str = DEFAULT_ARCH) -> tile.FuncOp:
    """A copy of a module's one function, taken as far as `place-reductions`."""
    run_passes(
        copy := _private_copy(module, None),
        scheduling_passes(selection(arch, "cutedsl", frozenset(), None), None),
    )
    assert isinstance(copy.ops.first, tile.FuncOp)
    return copy.ops.first


def unscheduled(module: ModuleOp, entry: str | None, passes: Sequence[ModulePass]) -> tile.FuncOp:
    """A copy of a function, as `select-schedule` among these passes would get it."""
    earlier = itertools.takewhile(lambda each: not isinstance(each, SelectSchedule), passes)
    run_passes(copy := _private_copy(module, entry), earlier)
    assert isinstance(copy.ops.first, tile.FuncOp)
    return copy.ops.first


def lower(
    module: ModuleOp,
    *,
    entry: str | None = None,
    backend: str = "cutedsl",
    arch: str = DEFAULT_ARCH,
    fast_math: bool = False,
    layouts: Layouts = frozenset(),
    schedule: Mapping[str, Any] | None = None,
    gemms: Schedules = (),
    shapes: Shapes = (),
    built: Built | None = None,
    operands: Operands = "fused",
) -> Lowered:
    select = selection(arch, backend, layouts, schedule, gemms, shapes, built, fast_math)
    scheduling = scheduling_passes(select, (schedule or {}).get("row_reduce"), operands)
    printing = [ConvertTileToEvt(), EmitEvt(fast_math)] if backend == "evt" else [EmitCuteDSL(fast_math)]
    run_passes(tiled := _private_copy(module, entry), scheduling)
    function = (emitted := tiled.clone()).ops.first
    assert isinstance(function, tile.FuncOp)
    checks = list(
        checked_views(
            function,
            any_major=backend == "cutedsl",
            by_alignment=backend == "cutedsl" and (TARGETS[arch].wgmma or TARGETS[arch].tcgen05),
        )
    )
    run_passes(emitted, printing)
    launched = ((i, gemm) for i, gemm in enumerate(gemms_of(tiled)) if not gemm.attr("joined"))
    estimates = [(Extents.of(gemm), _estimate(select, gemm, i)) for i, gemm in launched]
    cycles = _total(estimates, Formula.size, FORMULAS) + copy_cycles(COPIES, COPIED_BYTES)
    if operands == "few_rows":  # so that a saved kernel takes this variant for the calls that `jit` would
        rows = most_rows((extents for extents, _ in estimates), Formula.size, FORMULAS)
        cycles = cycles * FORMULAS.where(rows > FEW_ROWS, _DECISIVE_FACTOR, 1 / _DECISIVE_FACTOR)
    plan = plan_of(function, checks, backend, arch, layouts, cycles)
    return Lowered(tiled, plan, [*scheduling, *printing], estimates)


def _estimate(select: SelectSchedule, gemm: tile.GemmOp, number: int) -> Estimate:
    mainloop, schedule = scheduled_mainloop(gemm, "compile")
    return mainloop.estimate(select.request(gemm, number), schedule)


def emitted_source(module: ModuleOp) -> str:
    """The source of every kernel, once an `emit-` pass has run."""
    require_module("emitted_source", module)
    sources = [op.attr("source") for op in module.walk() if isinstance(op, tile.LaunchOp)]
    if not sources:
        raise error(
            next(iter(module.ops), module), "there is no printed kernel; run emit-cutedsl or emit-evt first"
        )
    return "\n\n".join(sources)
