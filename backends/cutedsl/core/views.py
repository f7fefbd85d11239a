"""Part of a tensor as a few dimensions, for kernels that find their own addresses. Any strides will do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .dsl import Value, as_value, constant, wide
from .parameters import Index, Tensor


class Piece(NamedTuple):
    """`size` positions along one axis of the tensor, `step` apart: a mode, in a CuTe layout."""

    axis: int
    step: Value | int
    size: Value | int


@dataclass(frozen=True)
class StridedView:
    """Each dimension is a run of pieces, slowest first. Offsets and strides are in bytes."""

    tensor: Tensor
    origin: Index
    dims: Sequence[Sequence[Piece]]

    def room(self, dim: int, position: Value | int) -> Value:
        """How many positions lie from this one to the end. Past the end it is negative."""
        extent = math.prod(piece.size for piece in self.dims[dim])
        return as_value(extent).to("i32") - as_value(position).to("i32")

    def holds(self, at: Index) -> Value:
        """Whether the coordinates after the first two lie inside."""
        inside = as_value(1, "i1")
        for dim in range(2, len(at)):
            inside &= self.room(dim, at[dim]) > 0
        return inside

    def _split(self, dim: int, position: Value | int) -> Iterator[tuple[Piece, Value]]:
        """Each piece of a dimension, fastest first, with this position's coordinate in it."""
        rest = as_value(position).to("i32")
        for piece in self.dims[dim][:0:-1]:
            size = as_value(piece.size).to("i32").binary("maxui", 1)
            yield piece, rest % size
            rest //= size
        yield from ((piece, rest) for piece in self.dims[dim][:1])

    def index(self, at: Index) -> Index:
        index = [wide(start) for start in self.origin]
        for dim, position in enumerate(at):
            for piece, coordinate in self._split(dim, position):
                index[piece.axis] += wide(coordinate) * piece.step
        return index

    def address(self, at: Index) -> Value:
        return self.tensor.address(self.index(at))

    def _stride_of(self, piece: Piece) -> Value:
        return self.tensor.strides[piece.axis] * piece.step * self.tensor.element_bytes

    def offset(self, dim: int, position: Value | int) -> Value:
        """What a position adds to an address. It does not serve 4-bit elements."""
        terms = (self._stride_of(piece) * coordinate for piece, coordinate in self._split(dim, position))
        return sum(terms, constant(0, "i64"))

    def stride(self, dim: int) -> tuple[Value, Value]:
        """A dimension's stride, 0 if it has one position, and whether that stride serves all its pieces."""
        stride, regular, single = constant(0, "i64"), as_value(1, "i1"), as_value(1, "i1")
        for piece in self.dims[dim]:
            own, skipped = self._stride_of(piece), wide(piece.size).equals(1)
            regular &= skipped | single | stride.equals(own * piece.size)
            stride, single = skipped.select(stride, own), single & skipped
        return stride, regular

    def in_vectors(self, address: Value, inner: int, size: int = 16) -> Value:
        """Whether, from `address`, dimension `inner` (0 or 1) is contiguous and aligned to `size` bytes."""
        (along, regular), (across, also_regular) = self.stride(inner), self.stride(1 - inner)
        aligned = ((address | across).to("i32") % size).equals(0)
        return regular & also_regular & aligned & along.equals(self.tensor.element_bytes)
