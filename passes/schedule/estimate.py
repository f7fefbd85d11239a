"""A schedule's cycles as a function of the GEMM's shape."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...backends.formula import Ops
from ...backends.variant import OperandLayouts
from .machine import H100
from .problem import Problem, Shape


class Copies(NamedTuple):
    """What the host copies because TMA cannot take it where it lies."""

    tensors: float = 0
    a: float = 0  # as a share of A
    b: float = 0  # as a multiple of one accumulator's B
    point_bytes: float = 0  # of the epilogue's tensors

    @staticmethod
    def of(problem: Problem, layouts: OperandLayouts) -> "Copies":
        a, b, epilogue = layouts.a_unaligned, layouts.b_unaligned, layouts.epilogue_unaligned
        count = a + b + epilogue * problem.transfers
        return Copies(count, a, b * problem.accumulators, epilogue * problem.bytes_moved)


class Estimate(NamedTuple):
    """`rates` are the numbers that follow from the schedule alone. `model` gives the cycles from them.

    They are a named tuple, whose `slowdown` is a factor on the result.
    """

    model: Callable[[Any, Shape, Ops], Any]
    rates: Any
    copies: Copies = Copies()

    def cycles(self, shape: Shape, ops: Ops) -> Any:
        return self.model(self.rates, shape, ops) + self._copying(shape, ops)

    def times(self, factor: float) -> "Estimate":
        return self._replace(rates=self.rates._replace(slowdown=self.rates.slowdown * factor))

    def _copying(self, shape: Shape, ops: Ops) -> Any:
        tensors, a, b, point_bytes = self.copies
        operands = (a * shape.m + b * ops.maximum(shape.groups, 1) * shape.n) * shape.k_bytes
        return copy_cycles(tensors, shape.batch * (operands + shape.m * shape.n * point_bytes))


def blend(power: Any, *limits: Any) -> Any:
    """The largest limit, or more where others come near it."""
    return sum(each**power for each in limits) ** (1 / power)


def copy_cycles(count: Any, size: Any) -> Any:
    """What it takes to copy `count` tensors, of `size` bytes in all, to or from aligned temporaries."""
    return 2 * size / H100.strided_copy_bytes_per_cycle + H100.launch_cycles * count


class Estimates:
    """Many estimates, to be evaluated at many shapes at once."""

    def __init__(self, estimates: Sequence[Estimate]) -> None:
        import numpy  # only now, so that a cached compile and most of `fgc-opt` do without it

        def columns(records: list[Any]) -> Any:
            return records[0]._make(numpy.array(records, float).T[..., None])

        self._count, self._groups = len(estimates), []
        for model in dict.fromkeys(each.model for each in estimates):
            rows = [i for i, each in enumerate(estimates) if each.model == model]
            rates, copies = (columns([estimates[i][part] for i in rows]) for part in (1, 2))
            self._groups.append((rows, Estimate(model, rates, copies)))

    def cycles(self, shapes: Sequence[Shape] | Shape) -> Any:
        """An array with a row for each estimate and a column for each shape. One `Shape` may hold arrays."""
        import numpy

        fields = numpy.broadcast_arrays(*shapes) if isinstance(shapes, Shape) else numpy.transpose(shapes)
        shape = Shape(*numpy.array(fields, float).reshape(len(Shape._fields), -1))
        table = numpy.empty((self._count, len(shape.m)))
        for rows, estimate in self._groups:
            table[rows] = estimate.cycles(shape, numpy)
        return table

    def means(self, shapes: Sequence[Shape]) -> list[float]:
        """Each estimate's geometric mean over the shapes."""
        return geometric_means(self.cycles(shapes))


def geometric_means(table: Any) -> list[float]:
    import numpy

    return numpy.exp(numpy.log(table).mean(axis=1)).tolist()
