"""Kernel regions, as `partition-kernels` outlines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsTerminator

from ..core import factors
from ..core.diagnostics import CompileError, error, located
from ..core.dims import Dim, Facts, product
from ..core.factors import FREE, ONE, PART, Index
from ..core.index import IndexAttr
from ..core.kinds import DIM, STRING, dict_of, instance_of, list_of, one_of, tuple_of
from ..core.ops import MANY, BodyOp, OpInputs, PlainOp
from ..core.types import ValueType, type_of
from .base import EpiOp
from .matmul import MatmulLikeOp
from .reduce import CombineOp, PartialReduceOp, ReduceOp, TileReductionOp
from .scatter import ScatterOp
from .shape import ToBlockedOp

PARTIALS = dict_of(tuple_of('["m" or "n", group]', one_of("m", "n"), DIM)).optional({})
"""Names sizes that the schedule decides: how many tiles a group of that many rows or columns spans."""


class YieldOp(PlainOp):
    """What a kernel writes to memory. For each value, `indices` says which element each point writes.

    The kernel's own `to_blocked` may have the index of its operand, and the store then rearranges it. Its own
    `scatter` has the index of its rows, unless it adds them. The results of an `epi.partial_reduce` come
    last, and have no index.
    """

    name = "epi.yield"
    arity = range(MANY)
    attrs: ClassVar = {"indices": list_of(instance_of(IndexAttr)).optional(())}
    traits = traits_def(IsTerminator())

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        return ()

    def check(self) -> None:
        if not isinstance(self.parent_op(), KernelOp) or self.next_op is not None:
            raise CompileError("epi.yield must be the last op of an epi.kernel")


@dataclass(frozen=True)
class Store:
    """A kernel computes `value` at `index`, and writes it as `result`.

    It goes as it is, in the blocked layout, or as the rows of a `scatter`.
    """

    result: SSAValue
    value: SSAValue
    index: Index
    blocked: bool
    scatter: ScatterOp | None


class KernelOp(BodyOp):
    """One GPU kernel: a GEMM with its epilogue, or a row kernel over `rows`. Its results go to memory.

    It reads from memory whatever it uses from outside. `boundary` says why it is not part of an earlier one.
    """

    name = "epi.kernel"
    attrs: ClassVar = {"rows": DIM.optional(), "partials": PARTIALS, "boundary": STRING.optional()}

    @property
    def yielded(self) -> Sequence[SSAValue]:
        last = self.body.last_op
        return last.operands if isinstance(last, YieldOp) else ()

    @property
    def gemm(self) -> MatmulLikeOp | None:
        return next((op for op in self.body.ops if isinstance(op, MatmulLikeOp)), None)

    @property
    def domain(self) -> dict[str, Dim]:
        gemm = self.gemm
        return gemm_domain(gemm) if gemm else {"m": Dim.of(self.attr("rows"))}

    def placed(self, op: Operation, attribute: IndexAttr, value: SSAValue) -> Index:
        """The index that an attribute of `op` gives, once checked to reach every element of `value`."""
        extents = {name: extent for name, extent in self.domain.items() if name != "k"}
        with located(op):
            index = attribute.over({**extents, PART if self.gemm else FREE: None})
        sizes = tuple(self.facts.simplify(factors.size_of(axis)) for axis in index)
        varies = not any(isinstance(factor.source, int) for axis in index for factor in axis)
        covers = all(factors.granularity(index, *each) is not None for each in extents.items())
        whole = all(self.facts.is_whole(factor.size) for axis in index for factor in axis)
        if sizes != type_of(value).shape or not (varies and covers and whole):
            raise error(
                op, f"{attribute} does not reach each element of {value.type} from this kernel's points"
            )
        return index

    @property
    def stores(self) -> list[Store]:
        found, last = [], self.body.last_op
        assert isinstance(last, YieldOp)
        for result, value, attribute in zip(self.results, self.yielded, last.attr("indices"), strict=False):
            op, source = value.owner, value
            if isinstance(op, ToBlockedOp) and op.parent is self.body and len(attribute.data) == 2:
                source = op.operands[0]
            blocked = source is not value
            scatter = op if isinstance(op, ScatterOp) and op.parent is self.body else None
            if scatter and not scatter.adds:
                source = scatter.operands[2]
            found.append(Store(result, source, self.placed(last, attribute, source), blocked, scatter))
        return found

    def check(self) -> None:
        last = self.body.last_op
        if isinstance(self.parent_op(), KernelOp) or self.body.args or not isinstance(last, YieldOp):
            raise CompileError("epi.kernel stands in an epi.func, takes no arguments and ends with epi.yield")
        for op in self.body.ops:
            if not isinstance(op, EpiOp | YieldOp):
                raise error(op, f"{op.name} cannot be inside an epi.kernel")
        gemms = [op for op in self.body.ops if isinstance(op, MatmulLikeOp)]
        if len(gemms) + (self.attr("rows") is not None) != 1:
            raise CompileError("epi.kernel has either one matmul or epi.gemm, or the attribute 'rows'")
        if not gemms and self.attr("partials"):
            raise CompileError("only a GEMM's kernel has tiles for 'partials' to count")
        for op in self.body.ops:
            self._check_reduction(op, in_gemm=bool(gemms))
            if isinstance(op, ScatterOp):
                self._check_scatter(op)
        shares = [value for op in self.body.ops if isinstance(op, PartialReduceOp) for value in op.results]
        if list(last.operands[len(last.attr("indices")) :]) != shares or len(last.attr("indices")) > len(
            last.operands
        ):
            raise error(
                last, "epi.yield needs an index for each value, and then each epi.partial_reduce's results"
            )
        for store in self.stores:
            if type_of(store.value).element.is_packed and (
                store.blocked or not holds_pairs(store.index, bool(gemms), self.facts)
            ):
                raise error(
                    last, f"{store.result.type} goes to memory in pairs, and one thread must hold each pair"
                )

    def _check_scatter(self, op: ScatterOp) -> None:
        if op.result.get_user_of_unique_use() is not self.body.last_op:
            raise error(op, "a kernel can only yield the result of epi.scatter, once")
        if op.adds and (len(self.body.ops) > 2 or len(self.yielded) > 1):
            raise error(op, "an epi.scatter that adds needs a kernel of its own")

    def _check_reduction(self, op: Operation, in_gemm: bool) -> None:
        if isinstance(op, ReduceOp | CombineOp) and in_gemm:
            raise error(op, f"{op.name} runs in a row kernel; a GEMM's kernel takes epi.local_reduce")
        if isinstance(op, PartialReduceOp) or (isinstance(op, TileReductionOp) and in_gemm):
            if not in_gemm or op.attr("index") is None:
                raise error(op, f"inside a kernel, {op.name} needs a GEMM and the attribute 'index'")
            self.placed(op, op.attr("index"), op.operands[0])
        if isinstance(op, PartialReduceOp) and any(len(list(value.uses)) > 1 for value in op.results):
            raise error(op, "a kernel can only yield the results of epi.partial_reduce, once each")


def holds_pairs(index: Index, in_gemm: bool, facts: Facts) -> bool:
    """Whether one thread has both of the 4-bit values that share a byte along the last axis."""
    if not index or not index[-1]:
        return False
    last = index[-1][-1]
    adjacent = in_gemm and last.source == "n" and last.step == ONE
    return (adjacent or last.source in (PART, FREE)) and facts.quotient(last.size, 2) is not None


def gemm_domain(gemm: MatmulLikeOp) -> dict[str, Dim]:
    """A GEMM's batch, rows, depth, and the columns of each accumulator."""
    *batch, rows, columns = type_of(gemm.results[0]).shape
    return {"b": product(batch), "m": rows, "n": columns, "k": type_of(gemm.operands[0]).shape[-1]}
