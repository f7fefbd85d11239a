"""The NumPy meaning of `tile` functions, computed tile by tile as the GPU does.

Temporaries start as NaN, and so do elements past a ragged edge, so that a missing store or mask shows.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects import epi, evt, tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim
from ...dialects.core.factors import Axis, Computed, Index, TileNumber
from ...dialects.core.types import Element, type_of
from ...dialects.reference.arguments import bind_arguments, shape_of
from ...dialects.reference.functions import evaluate
from ...dialects.reference.matmul import clamped_ends, groups_of
from ...dialects.reference.reduce import reduce_last
from ...dialects.reference.scatter import scatter_added
from ...dialects.reference.types import DTYPES, Array, convert
from ...passes.schedule.mainloops import Destination, schedule_of
from ...passes.schedule.tiling import group_of, needs_of


def run(function: tile.FuncOp, args: Sequence[Any]) -> list[Array]:
    types = [type_of(argument) for argument in function.body.args]
    arrays, sizes = bind_arguments(function.arg_names, types, function.facts, args)
    memory: dict[SSAValue, Array] = dict(zip(function.body.args, arrays, strict=True))
    tiles = {kernel: _tile_of(kernel) for kernel in function.kernels if isinstance(kernel, tile.GemmOp)}
    sizes |= {name: Dim.of(size).evaluate(sizes) for name, size in function.attr("derived").items()}
    for kernel, (shape, _) in tiles.items():
        sizes |= {name: count.evaluate(sizes) for name, count in kernel.partial_counts(shape).items()}
    for op in function.body.ops:
        if isinstance(op, tile.BufferOp):
            held = type_of(op.result)
            filled = (
                _poison(held.element) if op.attr("written") is None else np.zeros((), DTYPES[held.element])
            )
            memory[op.result] = np.full(shape_of(held, sizes), filled)
        elif isinstance(op, tile.GemmOp):
            _run_gemm(op, memory, sizes, *tiles[op])
        elif isinstance(op, tile.RowsOp):
            extents = {name: extent.evaluate(sizes) for name, extent in op.domain.items()}
            _Points(op, memory, sizes, {name: range(extent) for name, extent in extents.items()}, {}).run()
        elif isinstance(op, tile.WholeTensorOp):
            _run_on_whole_tensors(op, memory, sizes)
        elif isinstance(op, tile.LaunchOp):
            raise error(op, "a printed kernel cannot be interpreted; stop before emit-cutedsl")
    return [memory[value] for value in function.returned]


def _run_on_whole_tensors(
    op: tile.WholeTensorOp, memory: dict[SSAValue, Array], sizes: dict[str, int]
) -> None:
    buffer, source, *others = (
        memory[value][(*(slice(size.evaluate(sizes)) for size in shape), ...)]
        for value, shape in zip(op.operands, op.shapes, strict=True)
    )
    buffer[...] = (
        scatter_added(source, others[0], others[1], type_of(op.buffer).element) if others else source
    )


def _poison(element: Element) -> Array:
    return convert(np.nan if element.is_float and element.bits > 4 else 5, element)


def _tile_of(gemm: tile.GemmOp) -> tuple[tuple[int, int], int]:
    """The points of a tile, and how many tiles of a cluster share rows. With no schedule, any tile serves."""
    needs = needs_of(gemm)
    if gemm.attr("schedule"):
        schedule = schedule_of(gemm, "interpret")
    else:
        destination = Destination.of(gemm)
        first, *others = destination.mainloops(gemm, gemm.matmul.widens)
        tiles = (
            s for each in (first, *others * first.gives_way) for s in each.tiles(needs, destination.target)
        )
        if (schedule := next(tiles, None)) is None:
            raise error(gemm, f"this kernel's epilogue {first.misfit(needs, destination.target)}")
    ctas = 1 if needs.axes[1].covers is None else schedule.cluster_n
    return (schedule.tile_m, schedule.tile_n // gemm.accumulators), ctas


def _run_gemm(
    gemm: tile.GemmOp,
    memory: dict[SSAValue, Array],
    sizes: dict[str, int],
    shape: tuple[int, int],
    ctas: int,
) -> None:
    extents = {name: extent.evaluate(sizes) for name, extent in gemm.domain.items()}
    spans = shape[0], shape[1] * ctas
    starts = [
        range(0, extents[name], span) if needs.covers is None else [0]
        for name, span, needs in zip(tile.AXES, spans, needs_of(gemm).axes, strict=True)
    ]
    tile_shape = dict[str, int](zip(tile.AXES, shape, strict=True))
    for matrix in _matrices(gemm, memory, extents):
        tops = matrix.rows[:: spans[0]] if gemm.grouped_rows else starts[0]
        for top, left in itertools.product(tops, starts[1]):
            ranges = {"m": range(top, top + spans[0]), "n": range(left, left + spans[1])}
            _Points(gemm, memory, sizes, ranges, tile_shape, matrix).run()


class _Matrix(NamedTuple):
    """A batch or a group of a GEMM, with its share of the rows and of K."""

    number: int
    rows: range
    depth: range | None  # None for the rows past the last group


def _matrices(gemm: tile.GemmOp, memory: dict[SSAValue, Array], extents: dict[str, int]) -> list[_Matrix]:
    matmul, rows, depth = gemm.all(tile.MatmulOp)[0], range(extents["m"]), range(extents["k"])
    if matmul.ends is None:
        return [_Matrix(batch, rows, depth) for batch in range(extents.get("b", 1))]
    ends = [0, *clamped_ends(memory[matmul.ends], extents[matmul.attr("grouped_axis")]).tolist()]
    shares = enumerate(itertools.starmap(range, itertools.pairwise(ends)))
    if not gemm.grouped_rows:
        return [_Matrix(group, rows, share) for group, share in shares]
    return [
        *(_Matrix(group, share, depth) for group, share in shares),
        _Matrix(0, rows[ends[-1] :], None),
    ]


class _Points:
    """A block of a kernel's domain. Each value is an array with one axis for each coordinate."""

    def __init__(
        self,
        kernel: tile.KernelOp,
        memory: dict[SSAValue, Array],
        sizes: Mapping[str, int],
        ranges: Mapping[str, range],
        tile_shape: Mapping[str, int],
        matrix: _Matrix | None = None,
    ) -> None:
        self.kernel, self.values, self.sizes, self.tile = kernel, dict(memory), sizes, tile_shape
        self.ranges, self.matrix = ranges, matrix
        self.names, self.shape = list(ranges), [len(each) for each in ranges.values()]
        grids = np.ix_(*(np.array(each, np.int64) for each in ranges.values()))
        self.at: dict[Any, Any] = {
            **dict.fromkeys("bg", matrix.number if matrix else 0),
            **dict(zip(ranges, grids, strict=True)),
        }
        self.at |= {TileNumber(name): self.at[name] // extent for name, extent in tile_shape.items()}
        self.inside = {name: self.at[name] < self._size(kernel.domain[name]) for name in ranges}
        self.depth = matrix.depth if matrix else None
        if matrix and "m" in ranges:
            self.inside["m"] &= self.at["m"] < matrix.rows.stop

    def _size(self, dim: Dim | int) -> int:
        return Dim.of(dim).evaluate(self.sizes)

    def _position(self, axis: Axis, at: Mapping[Any, Any]) -> Any:
        total = np.int64(0)
        for factor in axis:
            size = self._size(factor.size)
            if isinstance(factor.source, int):
                digit = factor.source
            elif isinstance(factor.source, Computed):
                digit = at[factor.source]
            else:
                digit = at[factor.source] // max(self._size(factor.step), 1) % max(size, 1)
            total = total * size + digit
        return total

    def _locate(self, op: tile.AccessOp, index: Index) -> tuple[list[Any], Any]:
        """The positions of an access, and where the coordinates that `index` uses are in range."""
        at = self.at | {Computed(i): self.values[value] for i, value in enumerate(op.computed)}
        inside: Any = np.True_
        for name in factors.sources(index):
            inside = inside & self.inside.get(str(factors.coordinate_of(name)), True)
        return [self._position(axis, at) for axis in op.index], inside

    def run(self) -> None:
        for op in self.kernel.body.ops:
            self.values.update(zip(op.results, self._results(op), strict=True))

    def _results(self, op: Operation) -> Sequence[Array]:
        operands = [self.values[value] for value in op.operands]
        match op:
            case tile.MatmulOp():
                return self._multiply(op)
            case tile.AddendOp() | tile.YieldOp():
                return []
            case tile.PrologueOp():
                return self._prologue(op)
            case tile.LoadOp():
                return self._load(op, operands[0])
            case tile.StoreOp():
                self._store(op, operands[0])
                return []
            case tile.IndexOp():
                return [np.asarray(self._position(op.index[0], self.at))]
            case tile.GroupOp():
                return [groups_of(*operands)]
            case tile.SizeOp():
                return [np.array(self._size(op.attr("value")), np.int64)]
            case evt.ScalarOp() | evt.NextSweepOp():
                return operands
            case tile.PickOp():
                return [np.where(*[*operands, np.zeros((), operands[1].dtype)][:3])]
            case tile.ReduceOp():
                return [convert(self._reduce(op, operands[0]), type_of(op.result).element)]
            case _:
                assert isinstance(op, epi.EpiOp)
                return [evaluate(op, operands)]

    def _prologue(self, op: tile.PrologueOp) -> list[Array]:
        """Of the matrix, it gives only this block's rows or columns."""
        ranges = {op.row: self.ranges[tile.AXES[op.side]], "k": range(self._size(op.domain["k"]))}
        (inner := _Points(op, self.values, self.sizes, ranges, {}, self.matrix)).run()
        matrix, *terms = (np.broadcast_to(inner.values[each], inner.shape) for each in op.yielded)
        return [matrix, *(convert(reduce_last("sum", each), Element.f32)[:, None] for each in terms)]

    def _in_range(self, op: tile.AccessOp, positions: Sequence[Any]) -> Any:
        valid: Any = np.True_
        for position, axis in zip(positions, op.index, strict=True):
            valid = valid & (position >= 0) & (position < self._size(factors.size_of(axis)))
        return valid

    def _load(self, op: tile.LoadOp, tensor: Array) -> list[Array]:
        positions, inside = self._locate(op, op.index)
        valid = self._in_range(op, positions)
        zero, results = np.zeros((), tensor.dtype), []
        for offset in range(len(op.results)):
            shifted = [np.where(valid, p + offset * (p is positions[-1]), 0) for p in positions]
            shifted = [p + self._size(start) for p, start in zip(shifted, op.origin, strict=True)]
            found = np.where(valid, tensor[tuple(shifted)] if tensor.size else zero, zero)
            results.append(np.where(inside, found, _poison(type_of(op.tensor).element)))
        return results

    def _store(self, op: tile.StoreOp, tensor: Array) -> None:
        positions, writes = self._locate(op, op.per)
        if op.attr("guarded"):
            writes = writes & self._in_range(op, positions)
        # The first point of those that share an element writes it.
        for i, name in enumerate(self.names if self.tile else ()):
            own = [f for f in factors.flat(op.per) if factors.coordinate_of(f.source) == name]
            key = np.broadcast_to(self._position(tuple(own), self.at), self.at[name].shape)
            writes = writes & (np.diff(key, axis=i, prepend=-1) != 0)
        for offset, value in enumerate(op.values):
            chosen, stored, *where = np.broadcast_arrays(writes, self.values[value], *positions)
            if where:
                where[-1] = where[-1] + offset
                tensor[tuple(each[chosen] for each in where)] = stored[chosen]
            elif chosen.any():
                tensor[...] = stored[chosen][0]

    def _multiply(self, op: tile.MatmulOp) -> list[Array]:
        element, inside = type_of(op.results[0]).element, self.inside["m"] & self.inside["n"]
        if not inside.any() or self.depth is None:
            return [np.where(inside, convert(0, element), _poison(element))] * len(op.results)
        results = []
        with np.errstate(all="ignore"):
            for (axis,) in factors.unrolled((op.columns,)):
                columns = self._position(axis, self.at)
                exact = self._product(op, columns, self.depth)
                for addend in self.kernel.all(tile.AddendOp):
                    scale = convert(self.values[addend.scale], element) if addend.scale else 1
                    term = self._product(addend, columns, range(self._size(addend.attr("depth"))))
                    exact = exact + term * convert(addend.attr("factor"), element) * scale
                result = convert(exact if element.is_float else exact.astype(np.int64), element)
                results.append(np.where(inside, result, _poison(element)))
        return results

    def _product(self, op: tile.TermOp, columns: Array, depth: range) -> Array:
        if not depth:
            return np.zeros(self.shape)
        k = np.array(depth, np.int64)
        a = self._operand(op, 0, {"m": self.at["m"], "k": k[None, :]})
        b = self._operand(op, 1, {"k": k[:, None], "j": columns})
        return np.broadcast_to(a, (self.shape[0], len(k))) @ np.broadcast_to(b, (len(k), self.shape[1]))

    def _operand(self, op: tile.TermOp, side: int, at: dict[str, Any]) -> Array:
        def read(tensor: SSAValue, index: Index, at: dict[str, Any], origin: Iterable[Dim | int]) -> Array:
            starts = zip(index, map(self._size, origin), strict=False)
            where = tuple(self._position(axis, self.at | at) + start for axis, start in starts)
            return self.values[tensor][where].astype(np.float64)

        if op.prologue(side):
            matrix = self.values[op.operands[side]].astype(np.float64)
            return matrix.T if side else matrix
        index, moved, present = op.indices[side], dict(at), np.True_
        if (positions := op.positions(side)) and (along := op.gathered[side]):
            moved[along] = rows = self.values[positions].astype(np.int64).take(at[along], mode="clip")
            present = (rows >= 0) & (rows < self._size(op.table_rows(side)))
        values = np.where(
            present, read(op.operands[side], index, moved, op.origin(side)) if present.any() else 0, 0
        )
        if op.scales:
            blocks = zip(at.items(), op.attr(f"block_{'ab'[side]}"), strict=True)
            numbers = {f"s{name}": position // size for (name, position), size in blocks}
            values = values * read(op.scales[side], op.scale_index(side)[0], numbers, itertools.repeat(0))
        return values

    def _reduce(self, op: tile.ReduceOp, values: Array) -> Array:
        kind = op.attr("kind")
        if not self.tile:
            position = self.names.index(op.attr("over"))
            along = np.broadcast_arrays(values, self.at[op.attr("over")])[0]
            return np.expand_dims(reduce_last(kind, np.moveaxis(along, position, -1)), position)
        group, counts, spans = group_of(op), np.ones(self.shape, bool), [1, 1]
        for i, name in enumerate(tile.AXES):
            if group.reduces(i):
                counts &= self.at[name] % self._size(group.step[i]) == 0
                spans[i] = self._size(group.size[i])
                if group.fills_tile(i, self.kernel.domain[name]):
                    spans[i] = self.tile[name] if group.partial else self.shape[i]
                    counts &= self.inside[name]
        identity = convert(reduce_last(kind, np.empty(0, values.dtype)), type_of(op.result).element)
        down, across = self.shape[0] // spans[0], self.shape[1] // spans[1]
        groups = np.where(counts, values, identity).reshape(down, spans[0], across, spans[1]).swapaxes(1, 2)
        return reduce_last(kind, groups.reshape(down, across, -1)).repeat(spans[0], 0).repeat(spans[1], 1)
