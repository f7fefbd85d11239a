"""The `partition-kernels` pass."""

import itertools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from ...dialects import epi
from ...dialects.core.types import type_of
from ..rewriting import epi_functions
from ..schedule.mainloops import Destination
from ..simplify.composites import expand_composites
from .contract_outputs import contract_outputs
from .group_local_reduce import group_local_reduce
from .old_notes import take_old_notes
from .outlining import Outliner
from .placement import loose_runs, results_to_write
from .propagation import analyse
from .unfolding import unfold_misfits


@dataclass(frozen=True)
class PartitionKernels(ModulePass):
    """Outline each kernel as an `epi.kernel`, and demote what the target's tiles cannot hold."""

    name = "partition-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in epi_functions(op):
            notes, destination = take_old_notes(function), Destination.of(function)
            if "group" in notes:
                group_local_reduce(function)
            if "parts" in notes:
                contract_outputs(function, destination)
            partition_kernels(function, destination)


def partition_kernels(function: epi.FuncOp, destination: Destination) -> None:
    """Kernels that the function has already stay as they are, and the ops between them get their own."""
    expand_composites(function)
    unfold_misfits(function, destination)
    taken = {name for each in function.body.args for size in type_of(each).shape for name in size.names}
    taken.update(function.tile_counts)
    tile_counts = (name for i in itertools.count() if (name := f"P{i}") not in taken)
    for run in loose_runs(function):
        kernels, outputs = Outliner(
            run, analyse(function, run, destination), function.facts, tile_counts
        ).outline()
        function.body.insert_ops_before(kernels, run.end)
        if isinstance(run.end, epi.ReturnOp):
            for position, output in zip(results_to_write(run.end), outputs, strict=True):
                run.end.operands[position] = output
        else:
            for old, new in zip(run.outputs, outputs, strict=True):
                old.replace_all_uses_with(new)
        for op in reversed(run.ops):
            function.body.erase_op(op)
    for number, kernel in enumerate(function.kernels):
        kernel.properties["sym_name"] = StringAttr(f"kernel{number}")


def first_boundary(function: epi.FuncOp) -> tuple[Operation, str] | None:
    """The first op that would need a kernel of its own, and why. Combining partial results does not count."""
    group_local_reduce(copy := function.clone())
    for run in loose_runs(copy):
        fusion = analyse(copy, run, Destination.of(copy), contracting=True)
        partial = {op for op, each in fusion.reductions.items() if each.group and each.group.partial}
        for op, boundary in fusion.boundaries.items():
            if op not in partial:
                return op, boundary.reason
    return None
