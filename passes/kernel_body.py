"""Builds one kernel's body by asking, from each store backwards, for a value's element at an index."""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xdsl.ir import BlockArgument, Operation, SSAValue

from ..dialects import epi, factors, tile
from ..dialects.dims import Dim, Facts, product
from ..dialects.factors import FREE, ONE, PART, Factor, Index
from ..dialects.types import Element, ScalarType, TensorType, type_of
from . import reduce_kinds
from .fusion import Fusion, Kernel, Write, matmul_operands, scale_extents, through_view
from .point_builder import PointBuilder

Request: TypeAlias = Generator[tuple[SSAValue, Index], SSAValue, Any]
"""Yields the elements that it needs and is sent their scalars, so that long programs need no recursion."""


@dataclass
class Memory:
    """What earlier kernels have left for later ones. `partials` holds each reduction's buffers."""

    new_buffer: Callable[[TensorType, str], SSAValue]
    new_size: Callable[[], Dim]
    values: dict[SSAValue, SSAValue]
    partials: dict[epi.ReduceOp, tuple[list[SSAValue], Dim, bool]] = field(default_factory=dict)


def _choice(axis: factors.Axis) -> int:
    """The number that an axis's constant factors make."""
    joined = factors.axis(*(factor for factor in axis if isinstance(factor.source, int)))
    return next((factor.source for factor in joined if isinstance(factor.source, int)), 0)


class KernelBody:
    """With `fold`, a GEMM's batch becomes more rows."""

    def __init__(
        self, fusion: Fusion, kernel: Kernel, memory: Memory, facts: Facts, name: str, fold: bool
    ) -> None:
        self.fusion, self.kernel, self.memory, self.facts, self.fold = fusion, kernel, memory, facts, fold
        self.domain = kernel.domain.copy() if kernel.matmuls else kernel.domain
        if kernel.matmuls and (fold or self.domain["b"] == ONE):
            self.domain["m"] *= self.domain.pop("b")
        kind = tile.GemmOp if kernel.matmuls else tile.RowsOp
        self.op = kind.build(name, attrs={"domain": self.domain}, location=kernel.anchor.location)
        self.b = PointBuilder(self.op, self.domain, facts)
        self.spans: dict[str, tuple[str, Dim]] = {}
        self._known: dict[tuple[SSAValue, Index], SSAValue] = {}

    def _folded(self, index: Index) -> Index:
        rows = self.kernel.domain["m"]

        def moved(factor: Factor) -> Factor:
            return Factor("m", factor.step * rows, factor.size) if factor.source == "b" else factor

        return tuple(factors.axis(*map(moved, axis)) for axis in index) if self.fold else index

    def _run(self, request: Request) -> Any:
        stack: list[tuple[Any, Any]] = [(request, None)]
        answer: Any = None
        location = self.b.location
        while stack:
            top, key = stack[-1]
            owner = key and key[0].owner
            self.b.location = owner.location if isinstance(owner, Operation) else location
            try:
                wanted = top.send(answer)
            except StopIteration as done:
                answer = done.value
                stack.pop()
                if key:
                    self._known[key] = answer
                    if answer.name_hint is None and not isinstance(answer, BlockArgument):
                        answer.name_hint = key[0].name_hint
                continue
            if (answer := self._known.get(wanted)) is None:
                stack.append((self._element(*wanted), wanted))
        return answer

    def write(self, write: Write, buffer: SSAValue) -> None:
        if isinstance(write.value.owner, Operation):
            self.b.location = write.value.owner.location
        self._run(self._write(write, buffer))

    def _write(self, write: Write, buffer: SSAValue) -> Request:
        index = self._folded(write.placement.index)
        if type_of(buffer).element is Element.f4E2M1FN and (last := index[-1][-1]).source == FREE:
            pairs = factors.axis(*index[-1][:-1], Factor.of(FREE, last.size / 2), Factor.of(PART, 2))
            index = (*index[:-1], pairs)
        index = self.kernel.looped(index)
        last = index[-1][-1] if index and index[-1] else None
        run = last.count if last and last.source == PART and not write.blocked else 1
        indices = list(factors.unrolled(index))
        for first in range(0, len(indices), run):
            values = []
            for each in indices[first : first + run]:
                values.append((yield write.value, each))
            if write.blocked:
                offset = self._blocked_offset(indices[first], type_of(write.value).shape[1])
                self.b.store(buffer, self.b.computed(offset, type_of(buffer).shape), values, indices[first])
            else:
                self.b.store(buffer, indices[first], values)

    def _blocked_offset(self, index: Index, columns: Dim) -> SSAValue:
        b = self.b
        row, column = map(b.position, index)
        block = b("add", b("mul", b("shr", row, 7), b.size(columns.ceildiv(4))), b("shr", column, 2))
        within = b("add", b("shl", b("and", row, 31), 4), b("shl", b("and", b("shr", row, 5), 3), 2))
        return b("add", b("add", b("shl", block, 9), within), b("and", column, 3))

    def _element(self, value: SSAValue, index: Index) -> Request:
        b, op = self.b, value.owner
        if (held := self.memory.values.get(value)) is not None:
            return held if isinstance(held.type, ScalarType) else b.load(held, index)
        assert isinstance(op, epi.EpiOp)
        match op:
            case epi.ConstantOp():
                return b.constant(op.attr("value"), type_of(value).element)
            case epi.PointwiseOp():
                operands = []
                for operand in op.operands:
                    operands.append((yield operand, factors.broadcast_from(index, type_of(operand).shape)))
                return b(op.mnemonic, *operands, **{name: op.attributes.get(name) for name in op.attrs})
            case epi.IotaOp():
                return b.cast(b.position(index[op.axis]), Element.i32)
            case epi.ReshapeOp():
                return (yield op.operands[0], b.reshaped(index, type_of(op.operands[0]).shape))
            case epi.ProductOp():
                return self._accumulator(op, index)
            case epi.GroupIndexOp():
                return b.op(tile.GroupOp, [self.memory.values[op.operands[0]], b.position(index[0])]).result
            case epi.ConcatOp():
                return (yield from self._joined(op, index))
            case epi.GatherOp():
                return (yield from self._gathered(op, index))
            case epi.ToBlockedOp():
                return (yield from self._unblocked(op, index))
            case epi.ReduceOp():
                return (yield from self._reduced(op, index))
            case _:
                inner = through_view(value, index, self.facts)
                assert inner is not None
                return (yield op.operands[0], inner)

    def _accumulator(self, op: epi.ProductOp, index: Index) -> SSAValue:
        values, indices = zip(*matmul_operands(op, self.facts, self.fold), strict=True)
        ends = [op.ends] if op.ends else []
        domain = self.domain | {"j": type_of(op.result).shape[-1]}
        if op.cut == "m":
            domain["g"] = type_of(ends[0]).shape[0]
        if op.scales:
            domain |= scale_extents(op, self.facts) | ({"sm": domain["m"]} if self.fold else {})
        attrs: dict[str, Any] = {name: op.attr(name) for name in ("block_a", "block_b") if op.scales}
        names = zip(("a", "b", "scale_a", "scale_b"), indices, strict=False)
        parts = factors.part_count(self.kernel.columns)
        built = self.b.op(
            tile.MatmulOp,
            [self.memory.values[value] for value in (*values[:2], *ends, *values[2:])],
            [ScalarType.of(type_of(op.result).element)] * parts,
            **{name: factors.encode(each, domain) for name, each in names},
            **attrs,
            columns=factors.encode((self.kernel.columns,), domain) if parts > 1 else None,
            cut=op.cut,
            fast_accum=op.attr("fast_accum") or None,
        )
        return built.results[_choice(index[-1])]

    def _joined(self, op: epi.ConcatOp, index: Index) -> Request:
        shape = Dim.of(len(op.operands)), type_of(op.operands[0]).shape[op.axis]
        part, rest = self.b.reshaped([index[op.axis]], shape)
        inner = factors.replaced(index, op.axis, rest)
        if not factors.sources([part]):
            return (yield op.operands[_choice(part)], inner)
        chosen = yield op.operands[0], inner
        for i, operand in enumerate(op.operands[1:], 1):
            other = yield operand, inner
            here = self.b("cmp", self.b.position(part), i, pred="eq")
            chosen = self.b.op(tile.PickOp, [here, other, chosen]).result
        return chosen

    def _within(self, position: SSAValue, size: Dim) -> SSAValue:
        b = self.b
        return b("and", b("cmp", position, 0, pred="ge"), b("cmp", position, b.size(size), pred="lt"))

    def _gathered(self, op: epi.GatherOp, index: Index) -> Request:
        table, positions = op.operands
        rank, rows = len(type_of(positions).shape), type_of(table).shape[0]
        row = self.b.cast((yield positions, index[:rank]), Element.i64)
        value = yield table, self.b.computed(row, [rows]) + index[rank:]
        if table in self.memory.values and rows != ONE:
            return value  # the load itself gives zero
        return self.b.op(tile.PickOp, [self._within(row, rows), value]).result

    def _unblocked(self, op: epi.ToBlockedOp, index: Index) -> Request:
        b, (rows, columns) = self.b, type_of(op.operands[0]).shape
        shape = rows.ceildiv(128), columns.ceildiv(4), *map(Dim.of, (32, 4, 4))
        band, block, line, quarter, last = b.computed(b.position(index[0]), shape)
        row, column = b.position(band + quarter + line), b.position(block + last)
        value = yield op.operands[0], b.computed(row, [rows]) + b.computed(column, [columns])
        return b.op(
            tile.PickOp, [b("and", self._within(row, rows), self._within(column, columns)), value]
        ).result

    def _reduced(self, op: epi.ReduceOp, index: Index) -> Request:
        if op in self.memory.partials:
            buffers, count, last = self.memory.partials[op]
            loop = self.kernel.loop(count)
            at = (factors.flat(index), factors.axis(Factor.of(loop, count)))[:: 1 if last else -1]
            terms = [tuple(self.b.load(buffer, at) for buffer in buffers)]
            state = reduce_kinds.combine(self.b, op.kind, terms, self._across(over=loop))
        else:
            state = yield from self._state(op, index)
        count = product(type_of(op.operands[0]).shape[axis] for axis in op.axes)
        return reduce_kinds.result(self.b, op.kind, state, count)

    def _across(self, **attrs: Any) -> Callable[[str, SSAValue], SSAValue]:
        return lambda kind, value: (
            self.b.op(tile.ReduceOp, [value], kind=kind, **attrs).result if attrs else value
        )

    def _state(self, op: epi.ReduceOp, index: Index) -> Request:
        reduction = self.fusion.reductions[op]
        whole = self.kernel.looped(self._folded(reduction.operand.index))
        removed = tuple(whole[axis] for axis in op.axes)
        # One coordinate of a GEMM fits 32 bits, and comparing those is much cheaper.
        narrow = reduction.group and len(set(factors.sources(removed)) - {PART}) < 2
        terms = []
        for choice in factors.unrolled(removed):
            chosen = dict(zip(op.axes, choice, strict=True))
            value = yield op.operands[0], tuple(chosen.get(i, axis) for i, axis in enumerate(index))
            position = functools.partial(self._position, factors.flat(choice), bool(narrow))
            terms.append(reduce_kinds.term(self.b, op, value, position))
        attrs: dict[str, Any] = {}
        if (group := reduction.group) is None:
            attrs = {"over": loops[0]} if (loops := factors.sources(removed)) else {}
        elif group.size != group.step:
            size, step = (self._folded_rows(pair) for pair in (group.size, group.step))
            attrs = {
                "group": size,
                "step": None if step == (ONE, ONE) else step,
                "partial": group.partial or None,
            }
        return reduce_kinds.combine(self.b, op.kind, terms, self._across(**attrs))

    def _folded_rows(self, pair: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        return (ONE, pair[1]) if self.fold else pair

    def _position(self, axis: factors.Axis, narrow: bool) -> SSAValue:
        return self.b.cast(self.b.position(axis), Element.i32 if narrow else Element.i64)

    def write_partials(self, op: epi.ReduceOp) -> tuple[list[SSAValue], Dim, bool]:
        """Stores each tile's share of a reduction. Gives the buffers, the shares a group, and their axis."""
        self.b.location = op.location
        reduction = self.fusion.reductions[op]
        group, whole = reduction.group, self._folded(reduction.operand.index)
        assert group is not None
        shares = [f for axis in op.axes for f in whole[axis] if f.source == "b"]
        for i, name in enumerate(tile.AXES):
            if group.reduces(i) and group.fills_tile(i, self.kernel.domain[name]):
                span = name, group.size[i]
                size = next((Dim.of(key) for key, each in self.spans.items() if each == span), None)
                size = size or self.memory.new_size()
                self.spans[str(size)] = span
                shares.append(Factor.of(f"t{name}", size))
        count, last = factors.size_of(shares), any(factor.source == "tn" for factor in shares)
        order = 1 if last else -1
        shape = (product(type_of(op.result).shape), count)[::order]
        buffers: list[SSAValue] = []
        for index in factors.unrolled(tuple(() if i in op.axes else axis for i, axis in enumerate(whole))):
            state = self._run(self._state(op, index))
            if not buffers:
                types = (TensorType.of(type_of(value).element, shape) for value in state)
                buffers = [self.memory.new_buffer(each, "partials") for each in types]
            for buffer, value in zip(buffers, state, strict=True):
                self.b.store(buffer, (factors.flat(index), tuple(shares))[::order], [value])
        return buffers, count, last
