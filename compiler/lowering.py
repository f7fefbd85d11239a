"""From an `epi` function to the plan of its launches."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, replace
from typing import Any, get_args

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ..backends.plan import Buffer, Launch, Padding, Piece, Plan, Probe, Role, Variant, View
from ..backends.schedule import Schedule
from ..backends.targets import TARGETS
from ..dialects import epi, tile
from ..dialects.diagnostics import CompileError, error
from ..dialects.dims import Dim
from ..dialects.types import Element, ScalarType, type_of
from ..dialects.verify import verify
from ..passes.built_tiles import BuiltTiles
from ..passes.convert_epi_to_tile import ConvertEpiToTile
from ..passes.convert_tile_to_evt import ConvertTileToEvt
from ..passes.emit_cutedsl import EmitCuteDSL
from ..passes.emit_evt import EmitEvt
from ..passes.evt_limits import CUTLASS_DECIDES
from ..passes.group_local_reduce import GroupLocalReduce
from ..passes.probes import ProbedView, probed_views
from ..passes.select_schedule import SelectSchedule, check_fields
from .parser import entry_function, epi_function
from .pipeline import run_pipeline

Schedules = Sequence[Mapping[str, Any]]
"""Fields to pin for each GEMM of a function, in launch order."""
Shapes = Sequence[Mapping[str, int]]
Built = Mapping[str, BuiltTiles]
"""What builds have shown of each GEMM of a function, by the kernel's name."""


@dataclass(frozen=True)
class Lowered:
    """`module` is the scheduled `tile` IR from which the plan's kernels are printed."""

    module: ModuleOp
    plan: Plan


@dataclass(frozen=True)
class _SelectEach(SelectSchedule):
    gemms: Schedules = ()
    shapes: Shapes = ()
    built: Built | None = None

    def built_tiles(self, gemm: tile.GemmOp) -> BuiltTiles:
        return (self.built or {}).get(gemm.sym_name, BuiltTiles())

    def likely_sizes(self) -> Shapes:
        return self.shapes

    def for_gemm(self, number: int) -> SelectSchedule:
        return replace(self, **self.gemms[number]) if number < len(self.gemms) else self


def pinnable(backend: str) -> list[Field[Any]]:
    """The fields of a schedule that a backend leaves to fgc."""
    decided = (*CUTLASS_DECIDES, "mainloop") if backend == "evt" else ()
    return [each for each in dataclasses.fields(Schedule) if each.name not in decided]


def gemms_of(module: ModuleOp) -> list[tile.GemmOp]:
    return [op for op in module.walk() if isinstance(op, tile.GemmOp)]


def selection(
    arch: str,
    backend: str,
    variant: Variant,
    schedule: Mapping[str, Any] | None,
    gemms: Schedules = (),
    shapes: Shapes = (),
    built: Built | None = None,
) -> SelectSchedule:
    """The `select-schedule` pass for a variant, with pins for all GEMMs and for each, at likely sizes."""
    pinned = {name: value for name, value in (schedule or {}).items() if name != "row_reduce"}
    try:
        for each in (pinned, *gemms):
            check_fields(dict(each))
    except ValueError as fault:
        raise CompileError(str(fault)) from None
    options: tuple[Any, ...] = arch, backend, variant.size_class, variant.flipped
    return _SelectEach(*options, **pinned, gemms=gemms, shapes=shapes, built=built)


def _widens(op: Operation) -> bool:
    """Whether it is a product that only the portable mainloop takes."""
    if not isinstance(op, epi.ProductOp):
        return False
    blocks = [op.attr(name) for name in ("block_a", "block_b")] if op.scales else None
    is_fp4 = type_of(op.operands[0]).element is Element.f4E2M1FN
    return is_fp4 or bool(blocks and tile.is_microscaled(op.operands[0], op.scales, *blocks))


def scheduled(
    module: ModuleOp,
    entry: str | None,
    arch: str,
    variant: Variant,
    schedule: Mapping[str, Any] | None,
    backend: str = "cutedsl",
    gemms: Schedules = (),
    shapes: Shapes = (),
    built: Built | None = None,
) -> ModuleOp:
    """A copy of one function, taken as far as `place-reductions`."""
    if backend not in ("cutedsl", "evt"):
        raise CompileError(f"there is no backend {backend!r}; use 'cutedsl' or 'evt'")
    if arch not in TARGETS:
        raise CompileError(f"the architecture {arch!r} is not supported; use one of {', '.join(TARGETS)}")
    select = selection(arch, backend, variant, schedule, gemms, shapes, built)
    function = epi_function(module, entry)
    clusters = backend == "cutedsl" and not select.only_portable and not any(map(_widens, function.walk()))
    form = (schedule or {}).get("row_reduce", None if clusters else "split")
    if form not in (None, "cluster", "split"):
        raise CompileError(f'row_reduce must be "cluster" or "split", not {form!r}')
    copy = ModuleOp([function.clone()])
    verify(copy)
    pipeline = [
        "decompose, canonicalize, cse, analyze-broadcast",
        GroupLocalReduce(form),
        "contract-outputs, partition-kernels",
        ConvertEpiToTile("tcgen05" if select.tcgen05 else None),
        select,
        "place-reductions",
    ]
    run_pipeline(copy, pipeline)
    return copy


def lower(
    module: ModuleOp,
    *,
    entry: str | None = None,
    backend: str = "cutedsl",
    arch: str = "sm_90a",
    fast_math: bool = False,
    variant: Variant | None = None,
    schedule: Mapping[str, Any] | None = None,
    gemms: Schedules = (),
    shapes: Shapes = (),
    built: Built | None = None,
) -> Lowered:
    variant = variant or Variant()
    tiled = scheduled(module, entry, arch, variant, schedule, backend, gemms, shapes, built)
    emitted = tiled.clone()
    function, gathers = entry_function(emitted, None), backend == "cutedsl"
    assert isinstance(function, tile.FuncOp)
    chooses = gathers and TARGETS[arch].wgmma
    probed = list(probed_views(function, gathers, chooses))
    run_pipeline(
        emitted, [ConvertTileToEvt(), EmitEvt(fast_math)] if backend == "evt" else EmitCuteDSL(fast_math)
    )
    return Lowered(tiled, _plan(function, probed, backend, arch, variant))


def emitted_source(module: ModuleOp) -> str:
    """The source of every kernel, once an `emit-` pass has run."""
    sources = [op.attr("source") for op in module.walk() if isinstance(op, tile.LaunchOp)]
    if not sources:
        raise error(
            next(iter(module.ops), module), "there is no printed kernel; run emit-cutedsl or emit-evt first"
        )
    return "\n\n".join(sources)


def _dims(values: Any) -> tuple[Dim, ...]:
    return tuple(map(Dim.of, values))


def _launch(op: tile.LaunchOp, numbers: Mapping[SSAValue, int]) -> Launch:
    fields = op.attr("launch")
    direct = len(op.operands) - len(fields["views"])
    views = []
    for tensor, view in zip(op.operands[direct:], fields["views"], strict=True):
        dims = tuple(tuple(Piece(axis, *_dims(rest)) for axis, *rest in run) for run in view["dims"])
        views.append(View(numbers[tensor], **{**view, "origin": _dims(view["origin"]), "dims": dims}))
    return Launch(
        op.attr("source"),
        *(fields[name] for name in ("threads", "cluster", "shared_bytes")),
        work=Dim.of(fields["work"]),
        spread=Dim.of(fields["spread"]),
        views=tuple(views),
        sizes=fields["sizes"],
        buffers=tuple(numbers[value] for value in op.operands[:direct]),
        limited=_dims(fields["limited"]),
    )


def _probe(probed: ProbedView, numbers: Mapping[SSAValue, int]) -> Probe:
    view = View(numbers[probed.tensor], probed.view.origin, probed.view.dims, (0,), 16, probed.written)
    return Probe(view, probed.flip, probed.turns, probed.unaligned)


def _plan(
    function: tile.FuncOp, probed: Sequence[ProbedView], backend: str, arch: str, variant: Variant
) -> Plan:
    arguments, results = function.body.args, function.returned
    made = [op for op in function.body.ops if isinstance(op, tile.BufferOp)]
    temporaries = [op.result for op in made if op.result not in results]
    numbers = {value: i for i, value in enumerate([*arguments, *results, *temporaries])}
    buffers = []
    for role, values in zip(get_args(Role), (arguments, results, temporaries), strict=True):
        for i, value in enumerate(values):
            held = type_of(value)
            name = function.arg_names[i] if role == "argument" else f"{role} {i}"
            buffers.append(
                Buffer(name, role, held.element, None if isinstance(held, ScalarType) else held.shape)
            )
    launches = [op for op in function.body.ops if isinstance(op, tile.LaunchOp)]
    problem = next((op.attr("launch")["problem"] for op in launches if "problem" in op.attr("launch")), None)
    padded = [op for op in made if op.attr("written") is not None]
    return Plan(
        name=function.sym_name,
        backend=backend,
        arch=arch,
        variant=variant,
        facts=function.facts,
        derived=tuple((name, Dim.of(size)) for name, size in function.attr("derived").items()),
        problem=problem and (*_dims(problem),),  # pyright: ignore[reportArgumentType]
        buffers=tuple(buffers),
        in_place=frozenset((len(arguments) + i, j) for i, j in function.attr("in_place")),
        paddings=tuple(Padding(numbers[op.result], Dim.of(op.attr("written"))) for op in padded),
        launches=tuple(_launch(op, numbers) for op in launches),
        probes=tuple(_probe(each, numbers) for each in probed),
    )
