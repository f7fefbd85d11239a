"""The kernel for work that no GEMM holds: finishing partial sums, wide reductions, permutations.

Its domain is rows, `m`, with any number of loops along each. `lanes` threads share a row. They loop
once for each reduction, then once for each extent along which something is stored, and compute
pointwise values afresh in every loop.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core import formats, ptx, scalar
from ..core.barriers import CTA_BARRIER
from ..core.dsl import Value, as_value, loop, shared_memory
from ..core.graph import Evaluator, KernelGraph, Load, Node, Position, Reduce, Store
from .shell import Kernel

_UNROLL = 4
_ENTRY_BYTES = 8
"""A thread's place in the table where a row's warps meet. It holds any type."""


@dataclass(frozen=True)
class RowKernel(Kernel):
    """With `down`, neighbouring threads take neighbouring rows; otherwise they share a row."""

    threads: int
    lanes: int
    down: bool

    def run(self, graph: KernelGraph) -> None:
        height = self.threads // self.lanes
        bands = (graph.extents["m"] + (height - 1)) // height
        ctas = ptx.special("nctaid.x")
        # With few rows, several CTAs repeat a band's reductions and share its stores.
        shares = (ctas // bands).binary("maxui", 1)

        def compute_band(work: Value) -> None:
            _Band(self, graph, work // shares * height, work % shares, shares).run()

        ptx.follow_previous_kernel()
        loop(ptx.special("ctaid.x"), bands * shares, ctas, compute_band)


@dataclass(frozen=True, eq=False)
class _Point:
    """A position along one of the loops."""

    name: str
    position: Value
    inside: Value


class _Band(Evaluator):
    """The rows that a CTA takes at once. Their stores divide into `shares`, of which it does one."""

    def __init__(
        self, kernel: RowKernel, graph: KernelGraph, first: Value, share: Value, shares: Value
    ) -> None:
        super().__init__()
        self.kernel, self.graph, self.share, self.shares = kernel, graph, share, shares
        self.thread, height = ptx.special("tid.x"), kernel.threads // kernel.lanes
        self.distance = height if kernel.down else 1  # between the threads of a row
        self.lane = self.thread // self.distance % kernel.lanes
        self.row = first + (self.thread % height if kernel.down else self.thread // kernel.lanes)
        self.inside = self.row < graph.extents["m"]

    def run(self) -> None:
        for node in self.graph.nodes:
            if self._loop_of(node) is None:
                self(node, None)
        loops: dict[str | None, list[Store]] = {}
        for store in self.graph.stores:
            loops.setdefault(self._loop_of(store), []).append(store)
        for name, stores in loops.items():
            if name is None:
                self._write(stores, [None])
            else:
                self._sweep(name, self.share, self.shares, functools.partial(self._write, stores))

    @staticmethod
    def _loop_of(item: Node | Store) -> str | None:
        return next((name for name in item.steps if name != "m"), None)

    def project(self, node: Node, point: _Point | None) -> _Point | None:
        return point if self._loop_of(node) else None

    def _place(self, point: _Point | None) -> tuple[dict[str, Value], Value]:
        if point is None:
            return {"m": self.row}, self.inside
        return {"m": self.row, point.name: point.position}, point.inside

    def source(self, node: Node, point: _Point | None, operands: Sequence[Value]) -> Value:
        at, inside = self._place(point)
        match node:
            case Load():
                return node.read(at, operands, inside)
            case Position():
                return as_value(node.locate(at)).to("i64")
            case _:
                assert isinstance(node, Reduce)
                return self._reduce(node)

    def _sweep(
        self,
        name: str,
        share: Value | int,
        shares: Value | int,
        body: Callable[..., Sequence[Value] | None],
        state: Sequence[Value] = (),
    ) -> list[Value]:
        """Calls `body(points, *state)` until this thread's positions along a loop are done."""
        lanes, extent = self.kernel.lanes, self.graph.extents[name]

        def visit(first: Value, *carried: Value) -> Sequence[Value] | None:
            positions = [first + self.lane + i * lanes for i in range(_UNROLL)]
            return body([_Point(name, p, (p < extent) & self.inside) for p in positions], *carried)

        return loop(share * (lanes * _UNROLL), extent, shares * (lanes * _UNROLL), visit, state)

    def _write(self, stores: list[Store], points: Sequence[_Point | None]) -> None:
        pending = [
            (store, point, [self(node, point) for node in store.values + store.computed])
            for point in points
            for store in stores
        ]
        for store, point, values in pending:
            at, inside = self._place(point)
            if point is None:
                inside &= self.lane.equals(0) & self.share.equals(0)
            count = len(store.values)
            store.tensor.write(store.locate(at, *values[count:]), values[:count], inside)

    def _reduce(self, node: Reduce) -> Value:
        combine, identity = scalar.COMBINE[node.kind], scalar.identity(node.kind, node.element)

        def accumulate(points: list[_Point], total: Value) -> list[Value]:
            values = [point.inside.select(self(node.operands[0], point), identity) for point in points]
            return [combine(total, functools.reduce(combine, values))]

        (name,) = node.over
        (total,) = self._sweep(name, 0, 1, accumulate, [identity])
        span, distance = self.distance * self.kernel.lanes, self.distance
        while distance < min(span, ptx.WARP_THREADS):
            total = combine(total, ptx.shuffle(total, "bfly", distance))
            distance *= 2
        if distance == span:
            return total

        # The row spans several warps. Every thread of the CTA arrives and waits at both barriers.
        table, first = shared_memory(), self.thread // span * span + self.thread % distance
        formats.write_shared(table + self.thread * _ENTRY_BYTES, total)
        ptx.sync(CTA_BARRIER, self.kernel.threads)  # the table is written
        totals = [
            formats.read_shared(table + (first + i) * _ENTRY_BYTES, node.element)
            for i in range(0, span, distance)
        ]
        ptx.sync(CTA_BARRIER, self.kernel.threads)  # the table is read, and free for the next reduction
        return functools.reduce(combine, totals)
