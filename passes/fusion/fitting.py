"""Asks a GEMM's mainloop whether some tile holds more accumulators or one more reduction, and if not, why."""

from collections.abc import Container, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from ...backends.prologue import Prologue
from ...backends.targets import Target
from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.factors import Axis
from ...dialects.core.types import Element
from ...dialects.epi.reduce import WITH_POSITIONS
from ..indexing import prologue_side
from ..schedule.mainloop import Mainloop
from ..schedule.tiling import Group, Needs, contraction_needs
from .placement import Kernel


class Misfit(Exception):
    """Why an op cannot run in the kernel of its operand. For a size, it gives the value and the limit."""


class TileFit:
    """`fed_back` holds the values that a later op broadcasts."""

    def __init__(self, function: epi.FuncOp, target: Target, fed_back: Container[SSAValue] = ()) -> None:
        self._facts, self._row_reduce = function.facts, function.attr("row_reduce")
        self._target, self._fed_back = target, fed_back

    def accumulators(self, mainloop: Mainloop, matmuls: Sequence[epi.Matmul], columns: Axis) -> Needs:
        """The needs of matmuls whose columns are split like this. Raises Misfit."""
        splits = " and ".join(f"{count} parts in runs of {run}" for count, run in factors.splits(columns))
        if (needs := contraction_needs(len(matmuls), columns)) is None:
            raise Misfit(f"a split into {splits} needs runs of a literal length")
        if (side := prologue_side(matmuls[0])) is not None:
            if matmuls[0].op.addends and needs.accumulators > 1:
                raise Misfit(
                    f"a sum of matmuls with a prologue has one accumulator, not {needs.accumulators}"
                )
            needs = replace(needs, prologue=Prologue(side, addends=bool(matmuls[0].op.addends)))
        if not mainloop.fits(needs, self._target):
            what = f"a GEMM with {needs.accumulators} accumulators{splits and f' ({splits})'}"
            raise Misfit(f"{what} {mainloop.misfit(needs, self._target)}")
        return needs

    def has_room_for_a_matmul(self, kernel: Kernel) -> bool:
        needs = replace(
            kernel.needs, accumulators=kernel.needs.accumulators + factors.part_count(kernel.columns)
        )
        return kernel.mainloop is not None and kernel.mainloop.fits(needs, self._target)

    def with_reduction(self, op: epi.ReductionOp, kernel: Kernel, group: Group) -> Needs:
        """A GEMM's needs once its tiles hold a reduction's groups too. Raises Misfit."""
        assert kernel.mainloop is not None
        whole_rows = group.reduces(1) and group.size[1] == kernel.domain["n"] and not group.partial
        if not whole_rows:
            return self._needs(op, kernel, group)
        if op.result not in self._fed_back:
            # A cluster pays only where it saves a trip through memory.
            return self._needs(op, kernel, group, one_cta=kernel.needs.axes[1].covers is None)
        if self._row_reduce == "split":
            raise Misfit('it feeds a whole row back under row_reduce = "split"')
        if self._row_reduce is None and kernel.mainloop.row_ctas == 1:
            raise Misfit("it feeds a whole row back, and this mainloop has no clusters to hold one")
        try:
            return self._needs(op, kernel, group)
        except Misfit as misfit:
            if self._row_reduce == "cluster":
                lacking = (
                    ", as this mainloop has no clusters to share a row (the cutedsl backend's for sm_90a has)"
                )
                cause = f"{misfit}{lacking * (kernel.mainloop.row_ctas == 1)}"
                raise error(op, f'row_reduce = "cluster" cannot be met: {cause}') from None
            raise

    def _needs(self, op: epi.ReductionOp, kernel: Kernel, group: Group, one_cta: bool = False) -> Needs:
        mainloop, extents = kernel.mainloop, (kernel.domain["m"], kernel.domain["n"])
        assert mainloop is not None
        what = _describe(group, kernel.needs)
        needs = kernel.needs.with_group(group, extents, self._facts, _exchanged_bytes(op))
        if needs is None:
            rows, columns = max(mainloop.widest), max(mainloop.widest.values()) // kernel.needs.accumulators
            # A cluster shares only whole rows, each of which is reduced on its own.
            in_one_cta = one_cta or group.reduces(0) or group.size[1] != extents[1]
            limits = f"{rows} rows", f"{columns * (1 if in_one_cta else mainloop.row_ctas)} columns"
            limit = " and ".join(each for axis, each in enumerate(limits) if group.reduces(axis))
            raise Misfit(f"{what} has no literal size or bound; the limit is {limit}")
        if not mainloop.fits(asked := replace(needs, one_cta=needs.one_cta or one_cta), self._target):
            raise Misfit(f"{what} {mainloop.misfit(asked, self._target)}")
        return needs


def _exchanged_bytes(op: epi.ReductionOp) -> int:
    """What threads pass each other for one group, over all the primitive reductions that `op` takes."""
    if op.kind in WITH_POSITIONS:
        return 16
    return 8 if op.compute_element is Element.i64 or op.kind == "logsumexp" else 4


def _describe(group: Group, needs: Needs) -> str:
    (rows, columns), reduces = group.size, (group.reduces(0), group.reduces(1))
    extent = (
        f"{rows} x {columns} elements"
        if all(reduces)
        else f"{rows} rows"
        if reduces[0]
        else f"{columns} columns"
    )
    others = [*[f"{needs.accumulators} accumulators"] * (needs.accumulators > 1)]
    others += ["the earlier reductions"] * bool(needs.reductions)
    return f"a reduction of {extent}" + f" beside {' and '.join(others)}" * bool(others)
