"""The sweeps in which a GEMM's epilogue goes over its accumulator.

A reduction's result exists only once a sweep has visited the whole group. Whatever uses it therefore runs
in a later sweep. Only stores and reductions state their sweep; other ops run when one of those needs them.
"""

from xdsl.ir import Operation

from .base import KernelOp
from .points import ReduceOp, StoreOp


class Sweeps:
    """`ready` gives the first sweep in which each op has its result, or in which a store runs.

    `needed` gives the first sweep that uses the result. For a reduction or a store it equals `ready`.
    """

    def __init__(self, gemm: KernelOp) -> None:
        self.ready: dict[Operation, int] = {}
        for op in gemm.body.ops:
            given = op.attr("sweep") if isinstance(op, ReduceOp | StoreOp) else None
            self.ready[op] = (self.earliest(op) if given is None else given) + isinstance(op, ReduceOp)
        self.needed: dict[Operation, int] = {}
        for op in reversed(gemm.body.ops):
            if isinstance(op, ReduceOp) or op not in self.needed:
                self.needed[op] = self.ready[op]
            for source in self._sources(op):
                self.needed[source] = min(self.needed.get(source, self.of(op)), self.of(op))

    def _sources(self, op: Operation) -> list[Operation]:
        """The ops of this kernel that give `op` its operands."""
        owners = (value.owner for value in op.operands)
        return [owner for owner in owners if isinstance(owner, Operation) and owner in self.ready]

    def earliest(self, op: Operation) -> int:
        """The first sweep that has all of an op's operands."""
        return max((self.ready[source] for source in self._sources(op)), default=0)

    def of(self, op: Operation) -> int:
        """The sweep in which an op takes its operands."""
        return self.needed[op] - isinstance(op, ReduceOp)
