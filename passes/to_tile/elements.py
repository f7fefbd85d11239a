"""Builds the scalar ops that give a value's element at an index, by asking for its operands' elements."""

from collections.abc import Generator, Mapping
from typing import Any, TypeAlias

from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import epi, tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE, PART, Axis, Factor, Index
from ...dialects.core.types import Element, ScalarType, type_of
from ..indexing import through_view
from .point_builder import PointBuilder

Request: TypeAlias = Generator[tuple[SSAValue, Index], SSAValue, Any]
"""Yields the elements that it needs and is sent their scalars, so that long programs need no recursion."""


def _choice(axis: factors.Axis) -> int:
    """The number that an axis's constant factors make."""
    joined = factors.axis(*(factor for factor in axis if isinstance(factor.source, int)))
    return next((factor.source for factor in joined if isinstance(factor.source, int)), 0)


def stored(memory: Mapping[SSAValue, SSAValue], value: SSAValue, user: Operation) -> SSAValue:
    if value not in memory:
        raise error(user, f"{user.name} reads this operand from memory; compute it outside the kernel")
    return memory[value]


class ElementBuilder:
    """For the ops that need no kernel of their own. `memory` has the tensor for each value from outside."""

    def __init__(self, b: PointBuilder, memory: Mapping[SSAValue, SSAValue]) -> None:
        self.b, self.memory, self.facts = b, memory, b.facts
        self._known: dict[tuple[SSAValue, Index], SSAValue] = {}

    def element(self, value: SSAValue, index: Index) -> SSAValue:
        def request() -> Request:
            return (yield value, index)

        return self._run(request())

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

    def _element(self, value: SSAValue, index: Index) -> Request:
        b, op = self.b, value.owner
        if (held := self.memory.get(value)) is not None:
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
            case epi.DimOp():
                return b.size(op.value)
            case epi.SliceOp() if self._has_origin(op, index):
                origin = [Dim.of(op.attr("start") if i == op.axis else 0) for i in range(len(index))]
                return b.load(self.memory[op.operands[0]], index, origin)
            case epi.SliceOp():
                at = b("add", b.position(index[op.axis]), b.size(Dim.of(op.attr("start"))))
                return (yield from self._moved(op.operands[0], index, op.axis, at))
            case epi.ConcatOp() if not op.is_even:
                return (yield from self._unevenly_joined(op, index))
            case epi.IotaOp():
                return b.cast(b.position(index[op.axis]), Element.i32)
            case epi.ReshapeOp():
                return (yield op.operands[0], b.reshaped(index, type_of(op.operands[0]).shape))
            case epi.BroadcastOp():
                return (yield op.operands[0], tuple(() if at is None else index[at] for at in op.axes))
            case epi.GroupIndexOp():
                return b.op(
                    tile.GroupOp, [stored(self.memory, op.operands[0], op), b.position(index[0])]
                ).result
            case epi.ConcatOp() | epi.JoinColumnsOp():
                return (yield from self._joined(op, index))
            case epi.GatherOp():
                return (yield from self._gathered(op, index))
            case epi.SpreadScalesOp():
                return (yield op.operands[0], self._scale_index(op, index))
            case epi.ToBlockedOp():
                return (yield from self._unblocked(op, index))
            case _:
                inner = through_view(value, index, self.facts)
                if inner is None:
                    raise error(op, f"{op.name} cannot be computed element by element, as a prologue must")
                return (yield op.operands[0], inner)

    def _has_origin(self, op: epi.SliceOp, index: Index) -> bool:
        """Whether a load can start at the slice. A prologue could not stage one at a computed position."""
        is_computed = any(isinstance(factor.source, SSAValue) for factor in index[op.axis])
        return (
            isinstance(self.b.kernel, tile.PrologueOp) and op.operands[0] in self.memory and not is_computed
        )

    def _joined(self, op: epi.ConcatOp | epi.JoinColumnsOp, index: Index) -> Request:
        columns = op.columns
        digits = list(
            zip(columns, self.b.reshaped([index[op.axis]], [each.size for each in columns]), strict=True)
        )
        part = factors.flat(digit for factor, digit in digits if factor.source == PART)
        rest = factors.flat(digit for factor, digit in digits if factor.source != PART)
        inner = factors.replaced(index, op.axis, rest)
        if not factors.sources([part]):
            return (yield op.operands[_choice(part)], inner)
        chosen = yield op.operands[0], inner
        for i, operand in enumerate(op.operands[1:], 1):
            other = yield operand, inner
            here = self.b("cmp", self.b.position(part), i, pred="eq")
            chosen = self.b.op(tile.PickOp, [here, other, chosen]).result
        return chosen

    def _moved(self, value: SSAValue, index: Index, axis: int, position: SSAValue) -> Request:
        """The element at a computed position along one axis."""
        (moved,) = self.b.computed(position, [type_of(value).shape[axis]])
        return (yield value, factors.replaced(index, axis, moved))

    def _unevenly_joined(self, op: epi.ConcatOp, index: Index) -> Request:
        """The last part that starts at or before the position is the one that holds it."""
        b, at, chosen = self.b, self.b.position(index[op.axis]), None
        for part in op.operands:
            if (size := type_of(part).shape[op.axis]).literal != 0:
                element = yield from self._moved(part, index, op.axis, at)
                reached = b("cmp", at, 0, pred="ge")
                chosen = b.op(tile.PickOp, [reached, element, chosen]).result if chosen else element
                at = b("sub", at, b.size(size))
        return chosen

    def _within(self, position: SSAValue, size: Dim) -> SSAValue:
        b = self.b
        return b("and", b("cmp", position, 0, pred="ge"), b("cmp", position, b.size(size), pred="lt"))

    def _gathered(self, op: epi.GatherOp, index: Index) -> Request:
        table, positions = op.operands
        rank, rows = len(type_of(positions).shape), type_of(table).shape[0]
        row = self.b.cast((yield positions, index[:rank]), Element.i64)
        value = yield table, self.b.computed(row, [rows]) + index[rank:]
        if table in self.memory and rows != ONE:
            return value  # the load itself gives zero
        return self.b.op(tile.PickOp, [self._within(row, rows), value]).result

    def _scale_index(self, op: epi.SpreadScalesOp, index: Index) -> Index:
        *leading, down, across = index
        sides = list(zip((down, across), op.attr("block"), strict=True))
        if op.attr("layout") == "plain":
            return (*leading, *(self._digit(axis, step) for axis, step in sides))
        (row, rows), (column, columns) = sides[:: 1 if op.attr("layout") == "blocked" else -1]
        digits = (
            (row, 128 * rows, None),
            (column, 4 * columns, None),
            (row, rows, 32),
            (row, 32 * rows, 4),
            (column, columns, 4),
        )
        return (*leading, factors.flat(self._digit(*each) for each in digits))

    def _digit(self, axis: Axis, step: int, size: int | None = None) -> Axis:
        """`position // step % size`, where `step` need not divide the axis. Only a `size` wraps it."""
        b, count = self.b, Dim.of(size or self.facts.simplify(factors.size_of(axis).ceildiv(step)))
        if (step, size) == (1, None) or count == ONE:
            return axis if count != ONE else ()
        if len(axis) == 1 and isinstance(name := axis[0].source, str) and axis[0].span == b.domain.get(name):
            return (Factor(name, axis[0].step * step, count),)
        position = b("div", b.position(axis), step)
        return b.computed(b("rem", position, size) if size else position, [count])[0]

    def _unblocked(self, op: epi.ToBlockedOp, index: Index) -> Request:
        b, (rows, columns) = self.b, type_of(op.operands[0]).shape
        shape = rows.ceildiv(128), columns.ceildiv(4), *map(Dim.of, (32, 4, 4))
        band, block, line, quarter, last = b.computed(b.position(index[0]), shape)
        row, column = b.position(band + quarter + line), b.position(block + last)
        value = yield op.operands[0], b.computed(row, [rows]) + b.computed(column, [columns])
        return b.op(
            tile.PickOp, [b("and", self._within(row, rows), self._within(column, columns)), value]
        ).result
