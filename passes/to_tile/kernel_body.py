"""Builds one kernel's body by asking, from each store backwards, for a value's element at an index."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import Operation, SSAValue

from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, product
from ...dialects.core.factors import FREE, ONE, PART, Axis, Factor, Index
from ...dialects.core.index import IndexAttr
from ...dialects.core.types import Element, ScalarType, type_of
from ...dialects.epi.kernels import Store
from ..indexing import (
    accumulator_index,
    check_scales,
    crosses_batches,
    has_narrow_positions,
    partial_shares,
    reduced_group,
    scale_extents,
    without_axes,
)
from ..operands import Operand, matmul_operands
from ..schedule.tiling import Group
from . import reduce_kinds
from .elements import ElementBuilder, Request, stored
from .point_builder import PointBuilder
from .prologues import built_prologue


def _any_part(index: Index) -> Index:
    """The same index, whichever part it picks."""
    unpicked = (
        (Factor.of(PART, factor.size) if isinstance(factor.source, int) else factor for factor in axis)
        for axis in index
    )
    return tuple(factors.axis(*axis) for axis in unpicked)


class KernelBody(ElementBuilder):
    """With `fold`, a GEMM's batch becomes more rows."""

    def __init__(self, kernel: epi.KernelOp, memory: Mapping[SSAValue, SSAValue], fold: bool) -> None:
        self.kernel, self.fold = kernel, fold
        self.gemm, self.extents, self.domain = kernel.gemm, kernel.domain, kernel.domain
        if self.gemm and (fold or self.domain["b"] == ONE):
            self.domain["m"] *= self.domain.pop("b")
        kind = tile.GemmOp if self.gemm else tile.RowsOp
        self.op = kind.build(kernel.sym_name, attrs={"domain": self.domain}, location=kernel.location)
        super().__init__(PointBuilder(self.op, self.domain, kernel.facts), memory)
        self._prologues: dict[tuple[SSAValue, Index], tile.PrologueOp] = {}

    def _folded(self, index: Index) -> Index:
        def moved(factor: Factor) -> Factor:
            return (
                Factor("m", factor.step * self.extents["m"], factor.size) if factor.source == "b" else factor
            )

        return tuple(factors.axis(*map(moved, axis)) for axis in index) if self.fold else index

    def _loop(self, extent: Dim) -> str:
        """The name of a row kernel's loop of this extent."""
        name = next((name for name, each in self.domain.items() if name != "m" and each == extent), None)
        name = name or ("n" if len(self.domain) == 1 else f"n{len(self.domain) - 1}")
        self.domain[name] = extent
        return name

    def _looped(self, index: Index) -> Index:
        """The index with its free factors made the digits of one loop."""
        sizes = [factor.size for axis in index for factor in axis if factor.source == FREE]
        digits = iter(factors.row_major(self._loop(product(sizes)), sizes) if sizes else ())
        return tuple(tuple(next(digits)[0] if f.source == FREE else f for f in axis) for axis in index)

    def write(self, store: Store, buffer: SSAValue) -> None:
        if isinstance(store.value.owner, Operation):
            self.b.location = store.value.owner.location
        self._run(self._write(store, buffer))

    def _write(self, store: Store, buffer: SSAValue) -> Request:
        index = self._folded(store.index)
        if type_of(buffer).element.is_packed and (last := index[-1][-1]).source == FREE:
            pairs = factors.axis(*index[-1][:-1], Factor.of(FREE, last.size / 2), Factor.of(PART, 2))
            index = (*index[:-1], pairs)
        index = self._looped(index)
        last = index[-1][-1] if index and index[-1] else None
        keeps_last_axis = not store.blocked and not (store.scatter and len(type_of(buffer).shape) == 1)
        run = last.count if last and last.source == PART and keeps_last_axis else 1
        indices = list(factors.unrolled(index))
        for first in range(0, len(indices), run):
            values = []
            for each in indices[first : first + run]:
                values.append((yield store.value, each))
            if store.blocked:
                offset = self._blocked_offset(indices[first], type_of(store.value).shape[1])
                self.b.store(buffer, self.b.computed(offset, type_of(buffer).shape), values, indices[first])
            elif store.scatter:
                yield from self._scatter(store.scatter, buffer, indices[first], values)
            else:
                self.b.store(buffer, indices[first], values)

    def _scatter(self, op: epi.ScatterOp, buffer: SSAValue, index: Index, values: list[SSAValue]) -> Request:
        positions, rank = op.operands[1], len(type_of(op.operands[1]).shape)
        row = self.b.cast((yield positions, index[:rank]), Element.i64)
        at = self.b.checked_axis(row, type_of(buffer).shape[0]), *index[rank:]
        self.b.store(buffer, at, values, index, guarded=True)

    def _blocked_offset(self, index: Index, columns: Dim) -> SSAValue:
        b = self.b
        row, column = map(b.position, index)
        block = b("add", b("mul", b("shr", row, 7), b.size(columns.ceildiv(4))), b("shr", column, 2))
        within = b("add", b("shl", b("and", row, 31), 4), b("shl", b("and", b("shr", row, 5), 3), 2))
        return b("add", b("add", b("shl", block, 9), within), b("and", column, 3))

    def _element(self, value: SSAValue, index: Index) -> Request:
        match op := None if value in self.memory else value.owner:
            case epi.MatmulLikeOp():
                return self._accumulator(op, value, index)
            case epi.PrologueOp():
                return self._row_sum(op, value, index)
            case epi.CombineOp():
                return self._combined(op, index)
            case epi.ReductionOp():
                state = yield from self._state(op, index)
                return reduce_kinds.result(self.b, op.kind, state, op.group_size)
            case _:
                return (yield from super()._element(value, index))

    def _require_own(self, op: Operation, wanted: Index, held: Index) -> None:
        """A thread has only the elements at its own point."""
        if _any_part(wanted) != _any_part(held):
            at, own = (IndexAttr.of(each, self.domain) for each in (wanted, held))
            raise error(op, f"this kernel uses {op.name} at {at}, but each point holds it at {own}")

    def _accumulator(self, op: epi.MatmulLikeOp, value: SSAValue, index: Index) -> SSAValue:
        matmul = next(each for each in op.matmuls if value in each.results)
        check_scales(matmul)
        own = accumulator_index(matmul, factors.axis(Factor.of("n", self.domain["n"])))
        self._require_own(op, index, self._folded(own))
        for number, addend in enumerate(() if self.op.all(tile.AddendOp) else op.addends):
            scaled, depth = number == 0, type_of(addend.operands[0]).shape[-1]
            factor = op.attr("factor") if scaled and op.attr("factor") != 1 else None
            self._term(tile.AddendOp, addend, op.scale if scaled else None, (), depth=depth, factor=factor)
        number, part = matmul.results.index(value), None
        if isinstance(op, epi.GemmOp) and self._has_prologue(matmul.operands[1]):
            part, number = list(factors.unrolled((op.columns,)))[number][0], 0
        count = len(matmul.results) if part is None else 1
        built = self._term(
            tile.MatmulOp,
            matmul,
            matmul.ends,
            [ScalarType.of(matmul.type.element)] * count,
            part,
            columns=op.attr("columns") if count > 1 else None,
            grouped_axis=matmul.grouped_axis,
            fast_accum=op.attr("fast_accum") or None,
        )
        return built.results[number]

    def _has_prologue(self, operand: SSAValue) -> bool:
        return isinstance(operand.owner, epi.PrologueOp) and operand not in self.memory

    def _prologue(self, matmul: epi.Matmul, side: int, part: Axis | None = None) -> tile.PrologueOp:
        """That of A, or of B's columns `part`, with those of its sums that the kernel uses."""
        operand = list(matmul_operands(matmul, self.facts, self.fold))[side]
        op, index = operand.prologue, operand.index
        assert op is not None
        if part is not None:
            index = (*index[:-1], tuple(replace(f, source="j") if f.source == "n" else f for f in part))
        if (operand.value, index) not in self._prologues:
            extents = {"b": self.domain.get("b", ONE), **self._groups(matmul)}
            extents |= {"mj"[side]: self.domain[tile.AXES[side]], "k": self.domain["k"]}
            values = [given for given, result in zip(op.operands, op.results, strict=True) if result.uses]
            built = built_prologue(values, index, extents, self.memory, self.facts, op)
            built.results[0].name_hint = operand.value.name_hint
            self.op.body.add_op(self._prologues.setdefault((operand.value, index), built))
        return self._prologues[operand.value, index]

    def _row_sum(self, op: epi.PrologueOp, value: SSAValue, index: Index) -> SSAValue:
        matmul = self.gemm and self.gemm.matmuls[0]
        if not matmul or matmul.operands[0].owner is not op or value is op.results[0]:
            raise error(op, "only a matmul can use a prologue's operand, and only its epilogue the sums of A")
        self._require_own(op, index, self._folded(accumulator_index(matmul, ())))
        used: list[SSAValue] = [each for each in op.results if each.uses]
        return self._prologue(matmul, 0).results[used.index(value)]

    def _groups(self, matmul: epi.Matmul) -> dict[str, Dim]:
        return {"g": type_of(matmul.ends).shape[0]} if matmul.ends and matmul.grouped_axis == "m" else {}

    def _term(
        self,
        kind: type[tile.TermOp],
        matmul: epi.Matmul,
        third: SSAValue | None,
        types: Sequence[ScalarType],
        part: Axis | None = None,
        **attrs: Any,
    ) -> Operation:
        """`third` is the operand that follows A and B, if any does but the scales.

        With `part`, it takes only those columns of a B that has a prologue.
        """
        operands, memory = list(matmul_operands(matmul, self.facts, self.fold)), dict(self.memory)
        domain = self.domain | {"j": matmul.type.shape[-1], "k": type_of(matmul.operands[0]).shape[-1]}
        domain |= self._groups(matmul)
        for side in (side for side in range(2) if self._has_prologue(matmul.operands[side])):
            prologue = self._prologue(matmul, side, part)
            domain |= prologue.domain
            matrix = prologue.results[0]
            memory[matrix] = matrix
            whole = (factors.axis(Factor.of(name, domain[name])) for name in (prologue.row, "k"))
            operands[side] = Operand(matrix, tuple(whole))
        a, b, *scales = operands
        if matmul.scales:
            attrs = {name: matmul.attr(name) for name in ("block_a", "block_b")} | attrs
            domain |= scale_extents(matmul, self.facts) | ({"sm": domain["m"]} if self.fold else {})
        names = zip(("a", "b", "scale_a", "scale_b"), operands, strict=False)
        values = a.value, b.value, third, *(each.value for each in scales), a.positions, b.positions
        return self.b.op(
            kind,
            [stored(memory, each, matmul.op) for each in values if each],
            types,
            **{name: IndexAttr.of(each.index, domain) for name, each in names},
            **attrs,
            origin_a=a.origin,
            origin_b=b.origin,
            gather_a=a.gathered,
            gather_b=b.gathered,
        )

    def _combined(self, op: epi.CombineOp, index: Index) -> SSAValue:
        self._require_own(op, index, factors.row_major("m", type_of(op.result).shape))
        axis, kind = op.attr("share_axis"), op.attr("kind")
        count = type_of(op.operands[0]).shape[axis]
        loop = self._loop(count)
        at = (factors.flat(index), factors.axis(Factor.of(loop, count)))[:: 1 if axis else -1]
        terms = [tuple(self.b.load(stored(self.memory, shares, op), at) for shares in op.operands)]
        state = reduce_kinds.combine(self.b, kind, terms, self._across(over=loop))
        return reduce_kinds.result(self.b, kind, state, Dim.of(op.attr("group_size")))

    def _across(self, **attrs: Any) -> Callable[[str, SSAValue], SSAValue]:
        return lambda kind, value: (
            self.b.op(tile.ReduceOp, [value], kind=kind, **attrs).result if attrs else value
        )

    def _placed(self, op: epi.ReductionOp) -> tuple[Index, Group]:
        """Where a GEMM holds a reduction's operand, in the grouped shape, and the group that that makes."""
        index = factors.reshaped(
            self.kernel.placed(op, op.attr("index"), op.operands[0]), op.grouped_shape, self.facts
        )
        group = None if index is None else reduced_group(index, op.axes, self.extents)
        partial = isinstance(op, epi.PartialReduceOp)
        if index is None or group is None or (crosses_batches(index, op.axes) and not partial):
            raise error(
                op, f"the groups of this {op.name} are not runs of adjacent rows and columns of one batch"
            )
        if group.reduces(0) and self.gemm and self.gemm.matmuls[0].grouped_axis == "m":
            raise error(op, f"this {op.name} reduces rows, and a grouped GEMM's tiles begin at any row")
        return index, replace(group, partial=partial)

    def keeps_rows(self, op: epi.ReductionOp) -> bool:
        """Whether a GEMM's reduction leaves the batches and the rows apart."""
        index, _ = self._placed(op)
        return not {"b", "m"}.intersection(factors.sources(index[axis] for axis in op.axes))

    def _state(self, op: epi.ReductionOp, index: Index) -> Request:
        attrs: dict[str, Any] = {}
        if self.gemm:
            placed, group = self._placed(op)
            whole = self._folded(placed)
            self._require_own(op, index, without_axes(whole, op.axes))
            narrow = has_narrow_positions(placed, op.axes)
            if isinstance(op, epi.PartialReduceOp):
                narrow = type_of(op.results[-1]).element is Element.i32
            if group.size != group.step:
                size, step = (self._folded_rows(pair) for pair in (group.size, group.step))
                attrs = {
                    "group": size,
                    "step": None if step == (ONE, ONE) else step,
                    "partial": group.partial or None,
                }
        else:
            if set(factors.sources(index)) - {"m"}:
                raise error(op, f"a row kernel has one result of {op.name} for each of its rows, and no more")
            shape, narrow = op.grouped_shape, False
            whole = self._looped(
                tuple(
                    factors.axis(Factor.of(FREE, shape[i])) if i in op.axes else () for i in range(len(shape))
                )
            )
            attrs = {"over": loops[0]} if (loops := factors.sources(whole)) else {}
        terms = []
        for choice in factors.unrolled(tuple(whole[axis] for axis in op.axes)):
            chosen = dict(zip(op.axes, choice, strict=True))
            grouped = tuple(chosen.get(i, axis) for i, axis in enumerate(index))
            value = yield op.operands[0], self._ungrouped(op, grouped)
            position = functools.partial(self._position, factors.flat(choice), narrow)
            terms.append(reduce_kinds.term(self.b, op, value, position))
        return reduce_kinds.combine(self.b, op.kind, terms, self._across(**attrs))

    def _ungrouped(self, op: epi.ReductionOp, index: Index) -> Index:
        shape = type_of(op.operands[0]).shape
        return index if shape == op.grouped_shape else self.b.reshaped(index, shape)

    def _folded_rows(self, pair: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        return (ONE, pair[1]) if self.fold else pair

    def _position(self, axis: factors.Axis, narrow: bool) -> SSAValue:
        return self.b.cast(self.b.position(axis), Element.i32 if narrow else Element.i64)

    def write_partials(self, op: epi.PartialReduceOp, buffers: Sequence[SSAValue]) -> None:
        """Stores each tile's share of a reduction."""
        self.b.location = op.location
        counts = {(axis, Dim.of(span)): name for name, (axis, span) in self.kernel.attr("partials").items()}

        def tile_count(axis: str, span: Dim) -> Dim:
            if (axis, span) not in counts:
                raise error(op, f"the kernel's 'partials' needs a size for [\"{axis}\", {span}]")
            return Dim.of(counts[axis, span])

        placed, group = self._placed(op)
        shares = partial_shares(placed, op.axes, group, self.extents, tile_count)
        if (count := factors.size_of(shares)) != Dim.of(op.attr("shares")):
            raise error(op, f"each group has {count} shares here, not {op.attr('shares')}")
        for index in factors.unrolled(without_axes(self._folded(placed), op.axes)):
            at = (factors.flat(index), shares)[:: 1 if op.attr("share_axis") else -1]
            for buffer, value in zip(buffers, self._run(self._state(op, index)), strict=True):
                self.b.store(buffer, at, [value])
