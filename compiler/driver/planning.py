"""From a function of printed kernels to the plan that the host follows."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from xdsl.ir import SSAValue

from ...backends.formula import Formula
from ...backends.plan import Buffer, Launch, LayoutCheck, Padding, Piece, Plan, Role, View
from ...backends.variant import Layouts
from ...dialects import tile
from ...dialects.core.dims import Dim
from ...dialects.core.types import ScalarType, type_of
from ...passes.schedule.layout_checks import CheckedView


def _dims(values: Any) -> tuple[Dim, ...]:
    return tuple(map(Dim.of, values))


def _launch(op: tile.LaunchOp, numbers: Mapping[SSAValue, int]) -> Launch:
    fields = op.attr("launch")
    direct = len(op.operands) - len(fields["views"])
    views = []
    for tensor, view in zip(op.operands[direct:], fields["views"], strict=True):
        dims = tuple(tuple(Piece(axis, *_dims(rest)) for axis, *rest in run) for run in view["dims"])
        views.append(View(numbers[tensor], **{**view.given, "origin": _dims(view["origin"]), "dims": dims}))
    return Launch(
        op.attr("source"),
        *(fields[name] for name in ("threads", "cluster", "shared_bytes")),
        work=Dim.of(fields["work"]),
        spread=Dim.of(fields["spread"]),
        views=tuple(views),
        sizes=fields["sizes"],
        buffers=tuple(numbers[value] for value in op.operands[:direct]),
        limited=_dims(fields["limited"]),
        most_clusters=fields["most_clusters"],
        only_copies=bool(fields["only_copies"]),
    )


def _layout_check(checked: CheckedView, numbers: Mapping[SSAValue, int]) -> LayoutCheck:
    view = View(numbers[checked.tensor], checked.view.origin, checked.view.dims, (0,), 16, checked.written)
    return LayoutCheck(view, checked.transposed, checked.transposes, checked.unaligned)


def plan_of(
    function: tile.FuncOp,
    checks: Sequence[CheckedView],
    backend: str,
    arch: str,
    layouts: Layouts,
    cycles: Formula,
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
    padded = [op for op in made if op.attr("written") is not None]
    return Plan(
        name=function.sym_name,
        backend=backend,
        arch=arch,
        layouts=layouts,
        facts=function.facts,
        derived=tuple((name, Dim.of(size)) for name, size in function.attr("derived").items()),
        cycles=cycles,
        buffers=tuple(buffers),
        in_place=frozenset((len(arguments) + i, j) for i, j in function.attr("in_place")),
        paddings=tuple(Padding(numbers[op.result], Dim.of(op.attr("written"))) for op in padded),
        launches=tuple(_launch(op, numbers) for op in launches),
        layout_checks=tuple(_layout_check(each, numbers) for each in checks),
    )
