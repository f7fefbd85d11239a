"""The part of the fusion analysis that decides which values go to memory, and from which kernel."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, Facts, product
from ...dialects.core.factors import FREE, Factor, Index
from ...dialects.core.types import type_of
from ...dialects.epi.kernels import holds_pairs
from .placement import Fusion, Kernel, Placement, Run, Write, closure, data_operands

_MOST_RECOMPUTED_KERNELS = 4
"""How many kernels' pointwise work a kernel may repeat. Without a limit, a long chain's code is quadratic."""


def _by_rows(kernel: Kernel, shape: Sequence[Dim]) -> Placement:
    """A row kernel holds a value with its loop along the last axis."""
    along = (factors.axis(Factor.of(FREE, size)) for size in shape[-1:])
    return Placement(kernel, (*factors.row_major("m", shape[:-1]), *along))


class Materializer:
    def __init__(self, fusion: Fusion, facts: Facts) -> None:
        self.fusion, self.facts, self.placed = fusion, facts, fusion.placements
        self._reads: dict[SSAValue, set[Kernel]] = {}
        self._operands: dict[SSAValue, Write] = {}
        self._scatter_adds: set[Kernel] = set()

    def sources(self, values: Iterable[SSAValue]) -> set[Kernel]:
        """The kernels that must end before another can have these values."""
        return set[Kernel]().union(
            *({self.placed[v].kernel} if v in self.placed else self._reads.get(v, ()) for v in values)
        )

    def leave(self, op: Operation, before: Iterable[Kernel] = ()) -> None:
        """Notes that an op is in no kernel."""
        self._reads.update(dict.fromkeys(op.results, self.sources(data_operands(op)).union(before)))

    def row_kernel(self, anchor: Operation, rows: Dim, before: set[Kernel]) -> Kernel:
        """A kernel over this many rows that runs after `before`: an existing one if possible."""
        earlier = closure(before)
        for kernel in self.fusion.kernels:
            is_open = not kernel.matmuls and kernel not in self._scatter_adds
            if is_open and kernel.domain["m"] == rows and kernel not in earlier:
                break
        else:
            self.fusion.kernels.append(kernel := Kernel(anchor, {"m": rows}))
        kernel.after |= before
        return kernel

    def materialise(self, value: SSAValue, user: Operation) -> Kernel:
        """Puts a matmul's operand in memory, and gives the kernel that writes it."""
        if value not in self._operands:
            self._require_pairs(value, user)
            source = self._unblocked(value)
            kept = source in self.placed and self._can_store(source, self.placed[source], source is value)
            placement = self.placed[source] if kept else self._own_rows(source, user)
            self._operands[value] = Write(source, placement, form=None if source is value else value)
        return self._operands[value].placement.kernel

    def scatter(self, op: epi.ScatterOp, before: set[Kernel], in_gemms: bool) -> Kernel:
        """Decides the kernel that writes a scatter. It runs after `before`. Others read the result."""
        value = op.result if op.adds else op.operands[2]
        self._require_pairs(op.result, op)
        placement = self.placed.get(value)
        if op.adds:
            shape = type_of(value).shape
            self.fusion.kernels.append(kernel := Kernel(op, {"m": product(shape[:-1])}))
            self._scatter_adds.add(kernel)
            placement = _by_rows(kernel, shape)
        elif (
            placement is None
            or placement.kernel in closure(before)
            or (placement.kernel.matmuls and not in_gemms)
            or not self._can_store(value, placement, False)
        ):
            placement = self._own_rows(value, op, before)
        placement.kernel.after |= before
        self._operands[op.result] = Write(value, placement, form=op.result)
        self._reads[op.result] = {placement.kernel}
        return placement.kernel

    def _unblocked(self, value: SSAValue) -> SSAValue:
        """What to compute for a value that goes to memory. A store does the work of a `to_blocked`."""
        op = value.owner
        if not isinstance(op, epi.ToBlockedOp) or type_of(value).element.is_packed:
            return value
        if len(list(value.uses)) == 1:
            self.fusion.boundaries.pop(op, None)
        return op.operands[0]

    def _own_rows(self, value: SSAValue, user: Operation, before: Iterable[Kernel] = ()) -> Placement:
        shape = type_of(value).shape
        anchor = value.owner if isinstance(value.owner, Operation) else user
        return _by_rows(
            self.row_kernel(anchor, product(shape[:-1]), self.sources([value]).union(before)), shape
        )

    def _can_store(self, value: SSAValue, placement: Placement, own: bool) -> bool:
        """`own` is whether the kernel computes the value anyway, and it is to be stored as it is."""
        if placement.kernel.pointwise_only:
            return own
        packed = type_of(value).element.is_packed
        return not packed or holds_pairs(placement.index, bool(placement.kernel.matmuls), self.facts)

    def _require_pairs(self, value: SSAValue, user: Operation) -> None:
        held = type_of(value)
        even = bool(held.shape) and self.facts.quotient(held.shape[-1], 2) is not None
        if held.element.is_packed and not even:
            raise error(user, f"{held} goes to memory in pairs, so its last axis must be known to be even")

    def _home(self, value: SSAValue, user: Operation, blocked: bool) -> Placement:
        """Where to compute an output. One that needs no kernel's registers joins any of its size."""
        if value in self.placed and self._can_store(value, self.placed[value], not blocked):
            return self.placed[value]
        before, shape = self.sources([value]), type_of(value).shape
        earlier = closure(before)
        for kernel in self.fusion.kernels:
            known = [
                *kernel.placements.get(shape, ()),
                *(i for each in kernel.placements.values() for i in each),
            ]
            for each in known if kernel not in earlier else ():
                index: Index | None = factors.reshaped(each, shape, self.facts)
                if index is not None and self._can_store(value, placement := Placement(kernel, index), False):
                    kernel.after |= before
                    return placement
        return self._own_rows(value, user)

    def finish(self, run: Run, ops: Sequence[epi.EpiOp]) -> None:
        """Decides every write, and puts the kernels in order."""
        writes = self.fusion.writes
        for i, value in enumerate(run.outputs):
            self._require_pairs(value, run.end)
            if isinstance(value.owner, epi.ScatterOp) and self._operands[value].output is None:
                self._operands[value] = replace(self._operands[value], output=i)
                continue
            source = self._unblocked(value)
            blocked = None if source is value else value
            writes.append(Write(source, self._home(source, run.end, bool(blocked)), i, blocked))
        stored = self._stored()
        writes += [write for value, write in self._operands.items() if value not in stored]
        writes += [Write(value, self.placed[value]) for value in self._fewest(ops, self._stored())]
        position = {kernel: i for i, kernel in enumerate(self.fusion.kernels)}
        graph = {kernel: sorted(kernel.after, key=position.__getitem__) for kernel in position}
        self.fusion.kernels = list(graphlib.TopologicalSorter(graph).static_order())

    def _stored(self) -> set[SSAValue]:
        """The values that the kernels which compute them also write."""
        return {w.value for w in self.fusion.writes if not w.form and w.placement == self.placed.get(w.value)}

    def _fewest(self, ops: Sequence[epi.EpiOp], stored: set[SSAValue]) -> list[SSAValue]:
        """The values to materialise. What follows from those, or from reduced values, is recomputed."""
        wanted = self._wanted(ops)
        values = [value for op in ops for value in op.results if value in self.placed]

        def inputs(value: SSAValue) -> list[SSAValue]:
            assert isinstance(value.owner, Operation)
            kernel = self.placed[value].kernel
            return [
                v for v in data_operands(value.owner) if v in self.placed and self.placed[v].kernel is kernel
            ]

        def is_full(value: SSAValue) -> bool:
            return self.placed[value].kernel.is_full(self.placed[value].index)

        def follows_from_memory(value: SSAValue) -> bool:
            return all(
                each in wanted or each in stored or each in derived or (is_full(value) and not is_full(each))
                for each in inputs(value)
            )

        derived: set[SSAValue] = set()
        repeated: dict[
            SSAValue, frozenset[Kernel]
        ] = {}  # the kernels whose work computing a value again repeats
        for op in ops:
            if isinstance(
                op, epi.MatmulLikeOp | epi.PrologueOp | epi.ReductionOp | epi.CombineOp | epi.ScatterOp
            ):
                continue
            earlier = frozenset[Kernel]().union(*(repeated.get(each, ()) for each in data_operands(op)))
            for value in op.results:
                if value not in self.placed:
                    repeated[value] = earlier
                elif len(
                    kernels := earlier | {self.placed[value].kernel}
                ) <= _MOST_RECOMPUTED_KERNELS and follows_from_memory(value):
                    derived.add(value)
                    repeated[value] = frozenset() if value in stored else kernels
        materialised = []
        for value in reversed(values):
            if value in wanted and value not in stored:
                is_view = isinstance(value.owner, epi.TransposeOp | epi.ReshapeOp)
                if value in derived or is_view or type_of(value).element.is_packed:
                    wanted.update(inputs(value))
                else:
                    materialised.append(value)
        return materialised[::-1]

    def _wanted(self, ops: Sequence[epi.EpiOp]) -> set[SSAValue]:
        """The values that some write needs from another kernel."""
        wanted: set[SSAValue] = set()
        users: dict[SSAValue, set[Kernel]] = {}

        def use(value: SSAValue, kernels: set[Kernel]) -> None:
            if value not in self.placed:
                users.setdefault(value, set()).update(kernels)
            elif kernels - {self.placed[value].kernel}:
                wanted.add(value)

        for write in self.fusion.writes:
            for value in filter(None, (write.value, write.index)):
                use(value, {write.placement.kernel})
        for op in reversed(ops):
            if isinstance(op, epi.ReductionOp):
                kernels = {self.fusion.reductions[op].operand.kernel}
            elif op.results[0] in self.placed:
                kernels = {self.placed[op.results[0]].kernel}
            else:
                kernels = set[Kernel]().union(*(users.get(value, ()) for value in op.results))
            for operand in (
                ()
                if isinstance(op, epi.MatmulLikeOp | epi.GroupIndexOp | epi.CombineOp | epi.ScatterOp)
                else data_operands(op)
            ):
                use(operand, kernels)
        return wanted
