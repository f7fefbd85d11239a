"""The `join-gemms` pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...backends.variant import OperandLayouts
from ...dialects import tile
from ...dialects.core.attributes import set_attr
from .built_tiles import BuiltTiles
from .joining import MOST_JOINED, shared_tilings
from .mainloop import Request
from .mainloops import Destination
from .tiling import needs_of

_PARAMETER_BYTES = 4096
_TENSOR_BYTES, _SIZES_BYTES = 128, 256
"""The most that a tensor, and all of a GEMM's sizes, take of a kernel's parameter."""


@dataclass(frozen=True)
class JoinGemms(ModulePass):
    """Give one launch to consecutive GEMMs that multiply the same A, and do not depend on each other."""

    name = "join-gemms"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp) and Destination.of(function).backend == "cutedsl":
                _join(function)


def _join(function: tile.FuncOp) -> None:
    group: list[tile.GemmOp] = []
    copies: list[tile.CopyOp] = []  # since the group's last GEMM
    for op in list(function.body.ops):
        if isinstance(op, tile.CopyOp):
            copies.append(op)
        elif isinstance(op, tile.GemmOp) and group and _can_join(group, copies, op):
            function.body.insert_ops_before([function.body.detach_op(each) for each in copies], group[0])
            set_attr(op, "joined", True)
            group, copies = [*group, op], []
        elif not isinstance(op, tile.BufferOp):
            group, copies = [op] if isinstance(op, tile.GemmOp) else [], []


def _left_side(gemm: tile.GemmOp) -> tuple[object, ...]:
    """With these the same, the GEMMs' tiles take about equally long."""
    matmul = gemm.matmul
    return (
        matmul.operands[0],
        matmul.ends,
        matmul.promotes,
        gemm.depth,
        gemm.domain["m"],
        gemm.domain.get("b"),
    )


def _can_join(group: Sequence[tile.GemmOp], copies: Sequence[tile.CopyOp], gemm: tile.GemmOp) -> bool:
    members = [*group, gemm]
    touched = set[SSAValue]().union(*(each.tensors for each in group))
    tensors = sum(2 * len(each.all(tile.TermOp)) + len(each.all(tile.AccessOp)) for each in members)
    return (
        len(members) <= MOST_JOINED
        and _left_side(gemm) == _left_side(group[0])
        and not any(each.attr("schedule") or each.depends_on(gemm) for each in group)
        and not gemm.attr("schedule")
        and not any(touched.intersection(each.operands) for each in copies)
        and tensors * _TENSOR_BYTES + len(members) * _SIZES_BYTES <= _PARAMETER_BYTES
        and all(axis.covers is None for each in members for axis in needs_of(each).axes)
        and _share_a_tiling(members)
    )


def _share_a_tiling(members: Sequence[tile.GemmOp]) -> bool:
    destination = Destination.of(first := members[0])
    mainloop, *others = {destination.mainloops(each, each.matmul.widens)[0] for each in members}
    if others:  # one launch is not worth a slower mainloop
        return False
    where = destination.arch, destination.target, destination.backend
    request = Request(first, *where, {}, "general", (), OperandLayouts(), BuiltTiles(), False)
    return bool(shared_tilings(mainloop, request, mainloop.tilings(request).legal, members[1:]))
