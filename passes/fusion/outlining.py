"""Writes the kernels that the fusion analysis found as `epi.kernel` regions."""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import epi
from ...dialects.core import factors
from ...dialects.core.attributes import get_attrs, set_attr
from ...dialects.core.diagnostics import position_of
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.factors import Index, TileNumber
from ...dialects.core.index import IndexAttr
from ...dialects.core.ops import PlainOp
from ...dialects.core.types import Element, TensorType, ValueType, type_of
from ...dialects.epi.function import MAX_RANK
from ..indexing import has_narrow_positions, partial_shares
from ..operands import matmul_operands, sources_of
from .placement import Fusion, Kernel, Run, Write


class Outliner:
    """A value that several kernels compute is copied into each. `tile_counts` gives unused size names."""

    def __init__(self, run: Run, fusion: Fusion, facts: Facts, tile_counts: Iterator[str]) -> None:
        self.run, self.fusion, self.facts, self.tile_counts = run, fusion, facts, tile_counts
        self.order = {op: i for i, op in enumerate(run.ops)}
        self.in_memory: dict[SSAValue, SSAValue] = {}  # the result of the kernel that wrote each value
        self.partials: dict[Operation, tuple[Sequence[SSAValue], int]] = {}  # with their axis of shares

    def outline(self) -> tuple[list[epi.KernelOp], list[SSAValue]]:
        """The kernels in order, and their results that stand for the run's outputs."""
        writes: dict[Kernel, list[Write]] = {kernel: [] for kernel in self.fusion.kernels}
        for write in self.fusion.writes:
            writes[write.placement.kernel].append(write)
        kernels, outputs = [], dict[int, SSAValue]()
        for kernel, own in writes.items():
            kernels.append(op := _Region(self, kernel, own).build())
            for write, result in zip(own, op.results, strict=False):
                if write.output is not None:
                    outputs[write.output] = result
                blocked = write.form and isinstance(write.form.owner, epi.ToBlockedOp)
                if not blocked or write.output is None:
                    self.in_memory.setdefault(write.form or write.value, result)
        return kernels, [outputs[i] for i in range(len(self.run.outputs))]


class _Region:
    """Builds one kernel."""

    def __init__(self, outliner: Outliner, kernel: Kernel, writes: Sequence[Write]) -> None:
        self.outliner, self.fusion, self.facts = outliner, outliner.fusion, outliner.facts
        self.kernel, self.writes = kernel, writes
        attrs = {"rows": None if kernel.matmuls else kernel.domain["m"]}
        self.op = epi.KernelOp.build("kernel", attrs=attrs, location=kernel.anchor.location)
        self.copies: dict[SSAValue, SSAValue] = {}
        self.spans: dict[tuple[str, Dim], str] = {}
        reductions = self.fusion.reductions.items() if kernel.matmuls else ()
        self.partial = [
            op for op, r in reductions if r.operand.kernel is kernel and r.group and r.group.partial
        ]

    def build(self) -> epi.KernelOp:
        needed = self._needed()
        owners = sorted({value.owner for value in needed}, key=self.outliner.order.__getitem__)  # pyright: ignore[reportArgumentType, reportCallIssue]
        for op in owners:
            for old, new in zip(op.results, self._copy(op), strict=True):
                new.name_hint = old.name_hint
                if old in needed:
                    self.copies[old] = new
        written = [self._written(write) for write in self.writes]
        shares = {op: self._partial_reduce(op) for op in self.partial}
        indices = [IndexAttr.of(write.placement.index, self.kernel.domain) for write in self.writes]
        values = [*written, *(value for each in shares.values() for value in each.results)]
        self._add(epi.YieldOp, values, self.kernel.anchor, indices=indices or None)
        set_attr(self.op, "partials", {name: span for span, name in self.spans.items()} or None)
        scatters = (w.form.owner for w in self.writes if w.form and isinstance(w.form.owner, epi.ScatterOp))
        set_attr(self.op, "boundary", self._boundary([*owners, *scatters]))
        finished = self.op.finished()
        result_of = dict(zip(values, finished.results, strict=True))
        for value, result in zip(values, finished.results, strict=True):
            result.name_hint = value.name_hint
        for op, each in shares.items():
            self.outliner.partials[op] = [result_of[value] for value in each.results], each.attr("share_axis")
        return finished

    def _needed(self) -> set[SSAValue]:
        """The values that the kernel computes. It reads the others from memory."""
        needed: set[SSAValue] = set()
        work = [write.value for write in self.writes if write.value is not write.form]
        work += [write.index for write in self.writes if write.index]
        work += [op.operands[0] for op in self.partial]
        while work:
            value = work.pop()
            op = value.owner
            if value in needed or value in self.outliner.in_memory or op not in self.outliner.order:
                continue
            needed.add(value)
            if isinstance(op, epi.MatmulLikeOp):
                needed.update(self._operand_views(op))
            elif not isinstance(op, epi.IotaOp | epi.PrologueOp) and op not in self.outliner.partials:
                work += op.operands  # pyright: ignore[reportAttributeAccessIssue]
        return needed

    def _operand_views(self, op: epi.MatmulLikeOp) -> Iterator[SSAValue]:
        """The views and prologues between a GEMM's operands and the tensors that its mainloop reads."""
        for matmul in op.terms:
            for operand in matmul_operands(matmul, self.facts):
                yield from operand.views
                if operand.prologue:
                    yield from (
                        each for each in sources_of([operand.value]) if each.owner in self.outliner.order
                    )

    def _value(self, value: SSAValue) -> SSAValue:
        return self.copies.get(value) or self.outliner.in_memory.get(value) or value

    def _add(
        self,
        cls: type[PlainOp],
        operands: Sequence[SSAValue],
        at: Operation,
        *types: ValueType,
        **attrs: object,
    ) -> PlainOp:
        op = cls.build(operands, attrs, types or None, location=at.location, facts=self.facts)
        self.op.body.add_op(op)
        return op

    def _copy(self, op: Operation) -> Sequence[SSAValue]:
        if isinstance(op, epi.ReductionOp):
            return self._reduction(op).results
        operands = [self._value(value) for value in op.operands]
        if isinstance(op, epi.IotaOp) and op.operands[0] not in self.copies:  # it needs only the shape
            zero = self._add(epi.ConstantOp, [], op, value=0).result
            operands = [self._add(epi.BroadcastOp, [zero], op, type_of(op.result), kind="scalar").result]
        copy = op.create(
            operands=operands,
            result_types=op.result_types,
            attributes=dict(op.attributes),
            location=op.location,
        )
        self.op.body.add_op(copy)
        return copy.results

    def _reduction(self, op: epi.ReductionOp) -> PlainOp:
        """A GEMM holds it whole. A row kernel combines its partial results, or reduces it from memory."""
        if op in self.outliner.partials:
            shares, axis = self.outliner.partials[op]
            attrs = {"kind": op.kind, "group_size": op.group_size, "share_axis": axis}
            return self._add(epi.CombineOp, shares, op, op.reduced_type, **attrs)
        operand = self._value(op.operands[0])
        if self.kernel.matmuls:
            return self._add(
                epi.LocalReduceOp, [operand], op, **get_attrs(op) | {"index": self._operand_index(op)}
            )
        if not op.axes or len(op.grouped_shape) > MAX_RANK:  # `epi.reduce` cannot say that
            return self._add(type(op), [operand], op, **get_attrs(op))
        if type_of(operand).shape != op.grouped_shape:
            grouped = TensorType.of(type_of(operand).element, op.grouped_shape)
            operand = self._add(epi.ReshapeOp, [operand], op, grouped).result
        return self._add(epi.ReduceOp, [operand], op, kind=op.kind, axes=op.axes)

    def _operand_index(self, op: epi.ReductionOp) -> IndexAttr:
        grouped: Index = self.fusion.reductions[op].operand.index
        index = factors.reshaped(grouped, type_of(op.operands[0]).shape, self.facts)
        assert index is not None  # it only merges axes
        return IndexAttr.of(index, self.kernel.domain)

    def _written(self, write: Write) -> SSAValue:
        if write.form is None:
            return self._value(write.value)
        op = write.form.owner
        assert isinstance(op, PlainOp)
        operands = [self._value(each) for each in op.operands]
        if isinstance(op, epi.ScatterOp):
            operands[0] = self.outliner.in_memory.get(op.operands[0], op.operands[0])
        formed = self._add(type(op), operands, op, **get_attrs(op)).result
        formed.name_hint = write.form.name_hint
        return formed

    def _tile_count(self, axis: str, span: Dim) -> Dim:
        if (axis, span) not in self.spans:
            self.spans[axis, span] = next(self.outliner.tile_counts)
        return Dim.of(self.spans[axis, span])

    def _partial_reduce(self, op: epi.ReductionOp) -> PlainOp:
        reduction = self.fusion.reductions[op]
        assert reduction.group is not None
        index = reduction.operand.index
        shares = partial_shares(index, op.axes, reduction.group, self.kernel.domain, self._tile_count)
        attrs = get_attrs(op) | {
            "index": self._operand_index(op),
            "shares": factors.size_of(shares),
            # Neighbouring threads then write, and read, neighbouring elements.
            "share_axis": int(TileNumber("n") in factors.sources([shares])),
        }
        operands = [self._value(op.operands[0])]
        values, *positions = epi.PartialReduceOp.inferred(operands, attrs, self.facts)
        width = Element.i32 if has_narrow_positions(index, op.axes) else Element.i64
        built = self._add(
            epi.PartialReduceOp,
            operands,
            op,
            values,
            *(each.with_element(width) for each in positions),
            **attrs,
        )
        for result in built.results:
            result.name_hint = "partials"
        return built

    def _boundary(self, ops: Sequence[Operation]) -> str | None:
        """Why the kernel is not part of an earlier one. An op that is its own is blamed before any other."""
        boundaries, placements = self.fusion.boundaries, self.fusion.placements
        own = (
            op
            for op in ops
            if op.results[0] not in placements or placements[op.results[0]].kernel is self.kernel
        )
        for op in (*own, *ops):
            if op in boundaries and boundaries[op].ended in self.kernel.after:
                position = position_of(op.location)
                name = epi.ReduceOp.name if isinstance(op, epi.ReductionOp) else op.name
                return f"{name}{f' on line {position.line}' if position else ''}: {boundaries[op].reason}"
        return None
